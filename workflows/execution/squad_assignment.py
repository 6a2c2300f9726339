"""A policy's training metadata, its decision interval and its squads: recording it, and applying it to a study."""

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any

from ...bridge.errors import TurnlinkError
from ...learner.policies import Policy, Signature
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.trajectories.squads import decode_controlled_squads
from ...simulator.grid.settings import Squad

if TYPE_CHECKING:
    from ..config.study import Study

_TEAM_NAMES = ("blue", "red")  # indexed by the value of the column `team`


def attach_training_metadata(policy: Policy, study: Study, runner: EpisodeRunner) -> Policy:
    """Return `policy` with the `decide_every`, squads and team with which `runner` trained it in `study`."""
    if not study.scenario:
        squads = decode_controlled_squads(runner.observed_control_flags)
        return policy.copy_with_training_metadata(study.decide_every, squads)
    squad_team_pairs = [
        pair
        for scenario_settings in study.scenario.values()
        for pair in _get_learning_squad_teams(scenario_settings, study.playing).items()
    ]
    team_indices = {_TEAM_NAMES.index(team) for _, team in squad_team_pairs}
    team_index = team_indices.pop() if len(team_indices) == 1 else None
    return policy.copy_with_training_metadata(study.decide_every, tuple(dict(squad_team_pairs)) or None, team_index)


def _get_learning_squad_teams(
    scenario_settings: Mapping[str, Any], preassigned_squads: Container[str]
) -> dict[str, str]:
    """Return the team of each controlled squad of a scenario that is not in `preassigned_squads`."""
    squads = scenario_settings.get("squads", {})
    return {
        name: squad["team"]
        for name, squad in squads.items()
        if name not in preassigned_squads and Squad.model_validate(squad).is_controlled
    }


def select_policy_squads(
    signature: Signature, scenario_settings: Mapping[str, Any], preassigned_squads: Container[str] = ()
) -> list[str]:
    """Return the squads that should use a policy: those that `signature` names, or else those of its team."""
    learning_squads = _get_learning_squad_teams(scenario_settings, preassigned_squads)
    team = None if signature.team is None else _TEAM_NAMES[signature.team != 0]
    team_squads = [name for name, squad in scenario_settings["squads"].items() if team in (None, squad["team"])]
    if not team_squads:
        raise TurnlinkError(f"the policy was trained for {team}, but the scenario has no {team} squad")
    signature_squads = [name for name in team_squads if name in (signature.squads or ())]
    return signature_squads or [name for name in team_squads if name in learning_squads] or team_squads


def adapt_study_to_policy(study: Study, signature: Signature) -> Study:
    """Return `study` with the squads of `signature`, and its `decide_every` unless the study sets one explicitly."""
    updates: dict[str, Any] = {}
    if signature.decide_every and "decide_every" not in study.model_fields_set:
        updates["decide_every"] = signature.decide_every
    if study.scenario and study.learning and signature.squads and set(study.learning) != set(signature.squads):
        scenarios = {
            title: _reassign_controlled_squads(scenario_settings, signature, study.playing)
            for title, scenario_settings in study.scenario.items()
        }
        learning_squads = dict.fromkeys(
            name
            for scenario_settings in scenarios.values()
            for name in _get_learning_squad_teams(scenario_settings, study.playing)
        )
        updates |= {"scenario": scenarios, "learning": list(learning_squads)}
    return study.model_copy(update=updates)


def _reassign_controlled_squads(
    scenario_settings: dict[str, Any], signature: Signature, preassigned_squads: Mapping[str, Any]
) -> dict[str, Any]:
    policy_squads = select_policy_squads(signature, scenario_settings, preassigned_squads)
    if conflicting_squads := [name for name in policy_squads if name in preassigned_squads]:
        raise TurnlinkError(
            f"the policy was trained for the squad {conflicting_squads[0]}, but `playing` assigns it another policy"
        )
    squads = {
        name: squad | {"controlled": name in policy_squads or name in preassigned_squads}
        for name, squad in scenario_settings["squads"].items()
    }
    return scenario_settings | {"squads": squads}


def check_agents_controlled(runner: EpisodeRunner) -> None:
    """Raise TurnlinkError if no episode of `runner` has had a controlled agent."""
    if not runner.has_controlled_agent:
        raise TurnlinkError(
            f"{runner.coupling.description.name} reported no controlled agent in any episode; "
            "expected the state of at least one agent, with `controlled` = 1 if that column exists"
        )
