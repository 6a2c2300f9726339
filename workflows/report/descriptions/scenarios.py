"""The documentation that a built-in simulator sends when it runs as an external command."""

from ....bridge.protocol.field_documentation import FieldDocumentation
from ....simulator.grid.settings import GridSettings
from ....simulator.scenarios import Scenario
from . import evasion, grid


def build_scenario_documentation(scenario: Scenario) -> tuple[str, dict[str, FieldDocumentation]]:
    """Return the `about` and the `meanings` of the description of `scenario`."""
    if not isinstance(scenario, GridSettings):
        return evasion.SUMMARY, evasion.VARIABLE_DOCS
    description = scenario.build_description()
    declared_names = {*description.columns, *description.parameters}
    declared_names.update(f"outcomes.{name}" for name in description.outcomes)
    meanings = {name: entry for name, entry in grid.VARIABLE_DOCS.items() if name in declared_names}
    meanings |= {f"factors.{name}": entry for name in description.factors if (entry := grid.describe_factor(name))}
    criterion = grid.describe_success_criterion(scenario, ()) + ", unless a factor changes these settings"
    return grid.SUMMARY, meanings | {"outcomes.success": FieldDocumentation(criterion)}
