"""Tests that the report can describe every built-in field, method and extractor."""

import pytest

from turnlink.common import plugins
from turnlink.learner.views import create_view
from turnlink.simulator import load_scenario
from turnlink.simulator.scenarios import BUILT_IN_DIRECTORY
from turnlink.workflows.report.descriptions import evasion, grid, methods, views

SCENARIO_NAMES = sorted(path.name.split(".")[0] for path in BUILT_IN_DIRECTORY.glob("*.scenario.yaml"))


@pytest.mark.parametrize("scenario_name", SCENARIO_NAMES)
def test_every_field_of_a_built_in_scenario_is_documented(scenario_name):
    description = load_scenario(scenario_name).build_description()
    is_grid = not scenario_name.startswith("evasion")
    docs = grid.VARIABLE_DOCS if is_grid else evasion.VARIABLE_DOCS
    assert not (description.observable_columns | description.parameters.keys()) - docs.keys()
    undocumented_outcomes = {name for name in description.outcomes if not {name, f"outcomes.{name}"} & docs.keys()}
    # On the grid, the description of `success` is generated from the scenario's criterion.
    assert undocumented_outcomes == ({"success"} if is_grid else set())
    assert not [name for name in description.factors if not (grid.describe_factor(name) or f"factors.{name}" in docs)]
    for view in ("agent", "team") if is_grid else ():
        assert not set(create_view(view, description).inputs) - views.INPUT_DOCS[view].keys() - docs.keys()


def test_every_built_in_method_and_extractor_is_described():
    assert set(plugins.list_plugin_names("method")) == methods.METHOD_DESCRIPTIONS.keys()
    assert set(plugins.list_plugin_names("extractor")) == methods.EXTRACTOR_DESCRIPTIONS.keys()
