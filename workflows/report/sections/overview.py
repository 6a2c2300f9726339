"""The section that describes what was studied."""

import inspect
from pathlib import PurePath
from typing import Any, override

import numpy as np
from markupsafe import Markup

from ....bridge.errors import TurnlinkError
from ....common import plugins
from ....simulator.grid.settings import GridSettings, Squad
from ...analysis.result_store import PolicyRef
from ...analysis.study_results import StudyResults
from ...config.cases import get_factor_domains
from ...config.sections import LearnerConfig
from ...config.study import Study
from ..descriptions.methods import METHOD_DESCRIPTIONS
from ..descriptions.views import VIEW_DESCRIPTIONS
from ..factor_descriptions import format_factor_domain
from ..glossary import Glossary, format_choices, format_parameter_range
from ..number_format import format_number
from .base import ReportSection

_MAX_ROWS = 100
_MAX_SCENARIOS = 6
_MAX_REPEATS = 3  # The number of repeats for which the values of `fixed` are listed.
_DESIGN_DESCRIPTIONS = {
    "latin-hypercube": "a Latin hypercube, which spreads each factor evenly over its range or distribution",
    "factorial": "a full factorial design, which has every combination of the factors' levels",
    "sobol": "a Sobol sequence, which fills the factors' ranges or distributions evenly",
    "orthogonal": "a nearly orthogonal Latin hypercube, in which the factors hardly correlate",
    "table": "a table of cases that the study gives",
}


class OverviewSection(ReportSection):
    """The report section that describes the simulator, objective, factors, parameters and policies."""

    name = "overview"
    title = "What was studied"

    @override
    def build_context(self) -> dict[str, Any]:
        results = self.results
        glossary = Glossary.from_results(results)
        objective = results.objective
        design = self.study.design
        grid_scenarios = list(glossary.grid_scenarios.items())[:_MAX_SCENARIOS]
        factors = list(results.test_schedules[1].factors)[:_MAX_ROWS]
        parameters = results.adapted_parameters[:_MAX_ROWS]
        return {
            "simulator_summary": glossary.simulator_summary,
            "scenarios": [
                (name, _describe_map(settings), _build_squad_rows(self.study, settings))
                for name, settings in grid_scenarios
            ],
            "success_criterion": glossary.describe_outcome(objective.success).meaning if objective.success else None,
            "measure_docs": glossary.describe_outcome(objective.measure),
            "objective_docs": glossary.describe_outcome(objective.outcome),
            "factor_rows": [_build_factor_row(results, glossary, name) for name in factors],
            "design_description": _DESIGN_DESCRIPTIONS["table" if isinstance(design, dict) else design],
            "parameter_rows": [_build_parameter_row(results, glossary, name) for name in parameters],
            "policy_descriptions": {name: _describe_policy(results, name) for name in results.policy_names},
        }

    @override
    def build_header_notes(self) -> list[str]:
        """Warn that the opponent did not adapt, if the simulator has an opposing side and the study no `opponent`."""
        if self.study.opponent:
            return []
        if Glossary.from_results(self.results).game == "evasion":
            return [
                "The opponent did not adapt: the rocket always steers in the same way, "
                "and this game cannot let it learn."
            ]
        if not (setting := _suggest_opponent_setting(self.results)):
            return []
        effect = "change the result" if self.study.is_sweep else "undo any gain"
        note = "The opponent did not adapt, and one that does may {}. To try that, add <code>{}</code> to the study."
        return [Markup(note).format(effect, setting)]


def _suggest_opponent_setting(results: StudyResults) -> str | None:
    """Return the YAML setting that would make the opposing side adapt, or None if there is no such side."""
    if grid_scenarios := Glossary.from_results(results).grid_scenarios:
        learning_team = "red" if results.study.is_red_learning else "blue"
        opponent_squads = [
            name for name, squad in next(iter(grid_scenarios.values())).squads.items() if squad.team != learning_team
        ]
        return f"opponent: {{learning: [{', '.join(opponent_squads)}]}}" if opponent_squads else None
    description = results.description
    if "team" not in description.columns or not results.recordings:
        return None
    states = next(iter(results.recordings.values())).frames.states
    teams = states.get_column(description, "team")
    if not len(other_teams := np.setdiff1d(teams, teams[states.get_controlled_mask(description)])):
        return None
    team_names = description.categories.get("team")
    team = team_names[int(other_teams[0])] if team_names else f"{other_teams[0]:g}"
    return f"opponent: {{team: {team}}}"


def _describe_map(settings: GridSettings) -> str:
    terrain_text = f" Its terrain types are {', '.join(settings.terrain.legend)}." if settings.terrain else ""
    links = [f"{name} to {receivers}" for name, squad in settings.squads.items() for receivers in squad.links]
    links_text = f" Sightings are passed on from {', from '.join(links[:_MAX_ROWS])}." if links else ""
    return (
        f"The map is {settings.map.width} by {settings.map.height} cells, "
        f"with a flag at ({settings.flag.x}, {settings.flag.y}).{terrain_text}{links_text}"
    )


def _build_squad_rows(study: Study, settings: GridSettings) -> list[list[Any]]:
    rows = []
    for name, squad in settings.squads.items():
        name_cell = name, ", ".join(filter(None, [squad.team, _describe_squad_control(study, name, squad)]))
        start_cell = f"({squad.start.x}, {squad.start.y})", f"± {squad.start.spread}" if squad.start.spread else ""
        goal_cell = "the flag" if squad.goal == "flag" else "its start", "by waypoints" if squad.waypoints else ""
        combat_cells = map(format_number, (squad.sensor_range, squad.fire_range, squad.kill_probability))
        rows.append([name_cell, squad.count, start_cell, goal_cell, *combat_cells])
    return rows


def _describe_squad_control(study: Study, squad_name: str, squad: Squad) -> str:
    """Describe the controller of `squad`, or return "" if it uses the scenario's parameters."""
    if squad_name in study.playing:
        return "plays a saved policy"
    if study.opponent and (squad_name in (study.opponent.learning or ()) or squad.team == study.opponent.team):
        return "learns to oppose"
    if study.is_sweep:
        return ""
    return "learns" if (squad_name in study.learning if study.learning else squad.is_controlled) else ""


def _build_factor_row(results: StudyResults, glossary: Glossary, name: str) -> list[Any]:
    """Build the row of a factor with its test values, and its training values too if they differ."""
    study = results.study
    documentation = glossary.describe_factor(name)
    cells = [name, documentation.meaning, documentation.unit]
    training_domain = get_factor_domains(study, results.description, "train").get(name)
    test_domain = get_factor_domains(study, results.description, "test").get(name)
    if test_domain is None:
        return [*cells, format_choices(np.unique(results.test_schedules[1].factors[name]).tolist())]
    factor = results.description.factors[name]
    test_text = format_factor_domain(name, test_domain, factor)
    training_text = (
        format_factor_domain(name, training_domain, factor) if training_domain and not study.is_sweep else test_text
    )
    return [*cells, (test_text, f"in training, {training_text}" if training_text != test_text else "")]


def _build_parameter_row(results: StudyResults, glossary: Glossary, name: str) -> list[Any]:
    documentation = glossary.describe_parameter(name)
    range_text = format_parameter_range(results.description.parameters[name])
    return [name, documentation.meaning, documentation.unit, range_text]


def _describe_policy(results: StudyResults, policy_name: str) -> str:
    """Describe a policy's source and, for a learner, its method, teacher and view."""
    study = results.study
    if policy_name == "untuned":
        return "The simulator as it comes, with its own settings."
    if policy_name == "fixed":
        origin_text = "that was found, by a search with a learner's budget or by any learner on its way"
        if study.opponent:
            origin_text = "that an arms race like a learner's found, or a mixture of such settings"
        return (
            f"The best constant setting of those parameters {origin_text}. "
            f"It shows what tuning gives without adapting.{_describe_fixed_values(results)}"
        )
    if policy_name in study.baselines:
        return f"The study's own controller, from {PurePath(study.baselines[policy_name]).name}. It does not learn."
    if policy_name in study.tuned_baselines:
        file_name = PurePath(study.tuned_baselines[policy_name].options["policy"]).name
        return f"The study's own controller, from {file_name}, with its marked numbers tuned in a learner's budget."
    learner = study.learners[policy_name]
    signature = results.load_policy(PolicyRef(policy_name, 1)).signature
    view = signature.view if signature.inputs else None
    view_text = VIEW_DESCRIPTIONS.get(view, f"It decides from the view {view}.") if view else ""
    teacher_text = f"Its teacher was {PurePath(learner.teacher).name}." if learner.teacher else ""
    is_mixture = any(
        results.store.get_policy_dict(PolicyRef(policy_name, repeat))["kind"] == "mixture"
        for repeat in results.repeat_numbers
    )
    mixture_text = (
        "It ended with a mixture of such policies, of which one is drawn for each episode." if is_mixture else ""
    )
    kept_names = results.list_kept_baselines(policy_name)
    kept_text = " ".join(
        f"In {kept_names.count(name)} of {study.repeats} repeats, its result is the study's own controller “{name}”."
        for name in dict.fromkeys(kept_names)
    )
    return " ".join(filter(None, [_describe_method(learner), teacher_text, view_text, mixture_text, kept_text]))


def _describe_fixed_values(results: StudyResults) -> str:
    """Return a sentence that lists the parameter values of `fixed` in the first repeats, or "" if it has none."""
    descriptions = []
    for repeat in results.repeat_numbers[:_MAX_REPEATS]:
        values = results.store.get_policy_dict(PolicyRef("fixed", repeat)).get("values", {})
        parameters = results.description.parameters
        resolutions = {name: (parameters[name].high - parameters[name].low) / 10 for name in values}
        if 0 < len(values) <= _MAX_ROWS:
            assignments = ", ".join(
                f"{name} = {parameters[name].get_label(value) or format_number(value, resolutions[name], 3)}"
                for name, value in values.items()
            )
            descriptions.append(f"{assignments} in repeat {repeat}" if results.study.repeats > 1 else assignments)
    return f" It was {'; '.join(descriptions)}." if descriptions else ""


def _describe_method(learner: LearnerConfig) -> str:
    """Describe a learner's method. A plugin method is described by the first paragraph of its docstring."""
    name = PurePath(learner.method).name
    if ":" in learner.method:
        return f"Trained by the study's own method, {name}."
    try:
        description = (
            METHOD_DESCRIPTIONS.get(name)
            or (inspect.getdoc(plugins.load_plugin("method", learner.method)) or "").partition("\n\n")[0]
        )
    except TurnlinkError:  # The plugin has been uninstalled since the study ran.
        description = ""
    return f"{description.removesuffix('.')} (method {name})." if description else f"Trained by the method {name}."
