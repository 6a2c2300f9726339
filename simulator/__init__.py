"""The built-in simulators."""

from .scenarios import Scenario, ScenarioSet, load_scenario

__all__ = ["Scenario", "ScenarioSet", "load_scenario"]
