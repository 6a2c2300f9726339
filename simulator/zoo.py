"""The adapter for PettingZoo and Gymnasium environments, which `turnlink.bridge.adapters.zoo` implements."""

from ..bridge.adapters.zoo.client import couple

__all__ = ["couple"]
