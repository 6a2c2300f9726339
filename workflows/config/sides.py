"""Assignment of agents to policies: the learning side, its roles, the opponent, and squads with saved policies."""

import logging
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ...bridge.errors import TurnlinkError, prefix_errors
from ...bridge.protocol.description import Description
from .adapted_parameters import get_adapted_parameters
from .factories import build_objective, load_referenced_policy
from .sections import ObjectiveConfig, RoleConfig
from .study import Study

if TYPE_CHECKING:
    from ...learner.multi_agent import role_training
    from ...learner.policies import Policy
    from ...learner.rollout.agent_groups import AgentGroup
    from ...learner.rollout.policy_assignment import PolicyAssignment

log = logging.getLogger(__name__)

OPPONENT_LEARNER_NAME = "opponent"
"""The name of the only learner in the opponent's study."""
DEFAULT_OPPONENT = "usual"
"""The opponent that keeps the simulator's default parameters."""
FINAL_OPPONENT = "final"
"""The opponent from the end of a policy's own double oracle run."""
CONSTANT_OPPONENT = "constant reply"
"""The best response among constant policies."""


class Side(NamedTuple):
    """One side of a two-sided study.

    Attributes:
        study: The study with this side's squads, `adapt`, roles and objective, and no opponent.
        group: This side's agents.
        neutral_assignment: The policies of the agents on neither side.
    """

    study: Study
    group: AgentGroup
    neutral_assignment: PolicyAssignment

    def build_assignment(self, opponent_policy: Policy) -> PolicyAssignment:
        """Build the assignment of all other agents, in which the other side runs `opponent_policy`."""
        from ...learner.rollout.policy_assignment import GroupPolicy

        return (*self.neutral_assignment, GroupPolicy(self.group.complement, opponent_policy))


def _build_group(names: list[str], description: Description) -> AgentGroup:
    """Build the agent group for `names`, which select teams if they are team names or there are no squads."""
    from ...learner.rollout.agent_groups import AgentGroup
    from ...learner.trajectories.squads import has_squads

    if not has_squads(description) and "team" not in description.columns:
        raise TurnlinkError(f"{description.name} must send a column `squad` or `team` to distinguish the sides")
    uses_team_column = not has_squads(description) or set(names) <= set(description.categories.get("team", ()))
    return AgentGroup.from_column_values(description, "team" if uses_team_column else "squad", names)


def _build_role_group(name: str, role: RoleConfig, description: Description) -> AgentGroup:
    from ...learner.rollout.agent_groups import AgentGroup

    ((column, values),) = role.get_selector(name).items()
    with prefix_errors(f"roles.{name}"):
        return AgentGroup.from_column_values(description, column, values)


def build_roles(study: Study, description: Description, view: str | None) -> dict[str, role_training.RoleSpec]:
    """Build each role's agent group, and the signature of its policy for `view`."""
    from ...learner.multi_agent import role_training
    from ...learner.training.arena import build_signature

    return {
        name: role_training.RoleSpec(
            _build_role_group(name, role, description),
            build_signature(description, get_adapted_parameters(build_role_study(study, name), description), view),
        )
        for name, role in study.roles.items()
    }


def build_role_study(study: Study, name: str) -> Study:
    """Return a copy of `study` in which only the role `name` learns."""
    role = study.roles[name]
    squads = role.get_selector(name).get("squad", study.learning) if study.scenario else None
    return study.model_copy(update={"adapt": role.adapt or study.adapt, "learning": squads, "roles": {}})


def _load_frozen_policies(study: Study, description: Description) -> PolicyAssignment:
    """Load the saved policy of each squad in `study.playing`."""
    from ...learner.rollout.policy_assignment import GroupPolicy

    entries = []
    for squad_name, path in study.playing.items():
        with prefix_errors(f"playing.{squad_name}"):
            group = _build_group([squad_name], description)
            policy = load_referenced_policy(str(path), study, description)
        entries.append(GroupPolicy(group, policy))
        trained_squads = policy.signature.squads
        if trained_squads and squad_name not in map(str, trained_squads):
            # Not an error: self-play deliberately assigns a policy to another squad.
            _warn_squad_mismatch(squad_name, trained_squads)
    return tuple(entries)


@cache
def _warn_squad_mismatch(squad: str, trained_squads: tuple[str | int, ...]) -> None:
    log.warning("the squad %s is assigned a policy trained for %s", squad, ", ".join(map(str, trained_squads)))


def build_policy_assignment(study: Study, description: Description) -> PolicyAssignment:
    """Assign saved policies to the squads in `study.playing`, and default parameters to other non-learning agents."""
    from ...learner.policies import Constant
    from ...learner.rollout.policy_assignment import GroupPolicy

    if study.scenario or not (study.learning or study.opponent):  # the simulator already filters the agents
        return _load_frozen_policies(study, description)
    with prefix_errors("learning"):
        learning_group = _build_group(study.learning, description) if study.learning else None
    non_learning_group = learning_group.complement if learning_group else _build_opponent_group(study, description)
    return (*_load_frozen_policies(study, description), GroupPolicy(non_learning_group, Constant()))


def _build_opponent_group(study: Study, description: Description) -> AgentGroup:
    from ...learner.rollout.agent_groups import AgentGroup

    assert study.opponent
    with prefix_errors("opponent"):
        if study.opponent.learning:
            return _build_group(study.opponent.learning, description)
        if study.opponent.team:
            return AgentGroup.from_column_values(description, "team", [study.opponent.team])
        if not study.learning:
            raise TurnlinkError(
                "`learning` or `team` is required, for example `opponent: {learning: [1]}` or `opponent: {team: 1}`"
            )
        return _build_group(study.learning, description).complement


def build_two_sided_study(study: Study) -> Study:
    """Return `study` with scenarios in which the opponent's squads, if any, are also controlled."""
    if not study.opponent:
        return study
    scenarios = _build_controlled_scenarios(study, study.learning, study.opponent.learning)
    return study.model_copy(update={"scenario": scenarios})


def _build_controlled_scenarios(study: Study, *squad_lists: list[str] | None) -> dict[str, dict[str, Any]] | None:
    """Return the study's scenarios with exactly the squads in `study.playing` and `squad_lists` controlled."""
    if not study.scenario:
        return study.scenario
    controlled_names = {*study.playing, *(name for squad_names in squad_lists for name in squad_names or ())}
    scenarios = {}
    for scenario_name, scenario in study.scenario.items():
        squads = {name: squad | {"controlled": name in controlled_names} for name, squad in scenario["squads"].items()}
        scenarios[scenario_name] = scenario | {"squads": squads}
    return scenarios


def build_sides(study: Study, description: Description) -> tuple[Side, Side]:
    """Build (learning side, opponent side). `description` is that of `build_two_sided_study(study)`."""
    from ...learner.policies import Constant
    from ...learner.rollout.policy_assignment import GroupPolicy

    opponent_group = _build_opponent_group(study, description)
    neutral_assignment = _load_frozen_policies(study, description)
    learning_group = _build_group(study.learning, description) if study.learning else opponent_group.complement
    if not learning_group.is_negated and not opponent_group.is_negated:
        if shared_labels := set(learning_group.labels) & set(opponent_group.labels):
            raise TurnlinkError(f"opponent: {min(shared_labels).replace('_is_', ' ', 1)} is also in `learning`")
        if not study.scenario:
            combined_group = learning_group._replace(labels=learning_group.labels + opponent_group.labels)
            neutral_assignment += (GroupPolicy(combined_group.complement, Constant()),)
    learners = study.learners | study.tuned_baselines
    learner_study = study.model_copy(update={"opponent": None, "baselines": {}, "learners": learners})
    learning_side = Side(learner_study, learning_group, neutral_assignment)
    opponent_side = Side(_build_opponent_study(study, description), opponent_group, neutral_assignment)
    return learning_side, opponent_side


def _build_opponent_study(study: Study, description: Description) -> Study:
    """Build the study in which the opponent learns. By default it reverses the learner's objective."""
    opponent = study.opponent
    assert opponent
    objective_config = opponent.objective
    learner_objective = build_objective(study, description)
    if objective_config is None:
        objective_config = ObjectiveConfig(
            outcome=learner_objective.outcome,
            direction="minimise" if learner_objective.is_maximized else "maximise",
            success=learner_objective.success,
        )
    overrides = {
        "scenario": _build_controlled_scenarios(study, opponent.learning),
        "learners": {OPPONENT_LEARNER_NAME: opponent.learner},
        "objective": objective_config,
        "reward": opponent.reward or _derive_opponent_reward(study, description),
    }
    opponent_fields = {key: getattr(opponent, key) for key in ("learning", "adapt", "roles")}
    return study.model_copy(update=overrides | opponent_fields | {"opponent": None, "baselines": {}, "stages": []})


def _derive_opponent_reward(study: Study, description: Description) -> str | None:
    """Return the opponent's default reward: the learner's, negated if it reads only world columns.

    A reward that reads per-agent or per-squad columns already refers to the agent that receives it.
    """
    from ...bridge.expressions import Expression

    reward_expression = study.reward or (description.reward and f"`{description.reward}`")
    if not reward_expression:
        return None
    is_global_reward = all(description.columns[name][0] == 0 for name in Expression(reward_expression).names)
    return f"-({reward_expression})" if is_global_reward else reward_expression
