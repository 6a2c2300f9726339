"""Policies: mappings from named inputs to simulator parameters, which can be trained, saved and executed."""

from .base import Decision, Policy, PolicyInput, Signature
from .constant import Constant
from .deep_network import DeepNetwork
from .network import Network
from .rule_list import Condition, Rule, RuleList

__all__ = [
    "Condition",
    "Constant",
    "Decision",
    "DeepNetwork",
    "Network",
    "Policy",
    "PolicyInput",
    "Rule",
    "RuleList",
    "Signature",
]
