"""Rule extraction, which approximates a trained policy by a short rule list that is itself a policy."""

from .base import Extractor, ExtractorOutput, UnsupportedPolicyError
from .extraction import extract_rules, fit_rules
from .measurement import ExtractionResult, measure_rules

__all__ = [
    "ExtractionResult",
    "Extractor",
    "ExtractorOutput",
    "UnsupportedPolicyError",
    "extract_rules",
    "fit_rules",
    "measure_rules",
]
