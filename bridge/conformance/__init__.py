"""The conformance test behind `turnlink check`."""

from .checker import check_simulator

__all__ = ["check_simulator"]
