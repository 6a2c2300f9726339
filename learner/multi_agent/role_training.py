"""Training of one policy per role on a side, with any method.

The constants of all roles are first optimized jointly, to find settings that work only in combination. Each role is
then trained in turn, while the other roles play their latest policies.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...bridge.errors import TurnlinkError, prefix_errors
from ..methods.fixed import find_best_constant
from ..optimization.final_selection import train_against_start
from ..policies import Constant, Policy, Signature
from ..policies.roles import RoleBasedPolicy
from ..rollout.agent_groups import AgentGroup
from ..rollout.policy_assignment import GroupPolicy, PolicyAssignment
from ..training.arena import Arena

_CONSTANT_SEARCH_FRACTION = 0.1  # of the budget
_MIN_EPISODES_FOR_TWO_PASSES = 4000  # per role; with fewer, a single longer run per role performs better


class RoleSpec(NamedTuple):
    """The agents that have a role, and the signature of the role's policy."""

    group: AgentGroup
    signature: Signature


def build_team_policy(roles: Mapping[str, RoleSpec], policies: list[Policy]) -> RoleBasedPolicy:
    return RoleBasedPolicy(policies, {name: role.group.labels for name, role in roles.items()})


def build_teammate_assignment(team: RoleBasedPolicy, role_index: int) -> PolicyAssignment:
    """Return the assignment in which `team` controls all agents except those with the role at `role_index`.

    An agent that matches several roles belongs to the first.
    """
    groups = [AgentGroup(tuple(labels)) for labels in team.roles.values()]
    earlier_roles = map(GroupPolicy, groups[:role_index], team.policies[:role_index], strict=True)
    return (*earlier_roles, GroupPolicy(groups[role_index].complement, team))


@dataclass(frozen=True)
class _JointArena(Arena):
    """An arena for constant policies whose outputs are the concatenated outputs of all `roles`."""

    roles: Mapping[str, RoleSpec] = field(default_factory=dict)

    def split_by_role(self, joint_policy: Policy) -> RoleBasedPolicy:
        """Convert the constant `joint_policy` to a team policy with one constant policy per role."""
        assert isinstance(joint_policy, Constant)
        role_signatures = [Signature(role.signature.outputs) for role in self.roles.values()]
        role_values = np.split(
            joint_policy.values, np.cumsum([len(signature.outputs) for signature in role_signatures])[:-1], axis=1
        )
        return build_team_policy(self.roles, list(map(Constant, role_signatures, role_values, strict=True)))

    def _prepare_policy(self, policy: Policy) -> Policy:
        return self.split_by_role(policy)

    def recommend_policy(self, policy: Policy) -> None:
        super().recommend_policy(self.split_by_role(policy))


def optimize_role_constants(arena: Arena, roles: Mapping[str, RoleSpec]) -> RoleBasedPolicy:
    """Optimize the constant policies of all `roles` jointly, and return them as a team policy."""
    outputs = {
        f"{role_name}.{output_name}": output
        for role_name, role in roles.items()
        for output_name, output in role.signature.outputs.items()
    }
    signature = Signature(outputs)
    initial_policy = None
    if isinstance(arena.start, RoleBasedPolicy):
        constants = [policy for policy in arena.start.policies if isinstance(policy, Constant)]
        if len(constants) == len(arena.start.policies):
            initial_policy = Constant(signature, np.hstack([constant.values for constant in constants]))
    arena_fields: dict[str, Any] = {arena_field.name: getattr(arena, arena_field.name) for arena_field in fields(Arena)}
    joint_arena = replace(_JointArena(**arena_fields, roles=roles), signature=signature, start=initial_policy)
    return joint_arena.split_by_role(find_best_constant(joint_arena))


def _replace_role_policy(team: RoleBasedPolicy, role_index: int, policy: Policy) -> RoleBasedPolicy:
    return team.copy_with_policies([*team.policies[:role_index], policy, *team.policies[role_index + 1 :]])


def train_roles(arena: Arena, roles: Mapping[str, RoleSpec], train_policy: Callable[[Arena], Policy]) -> Policy:
    """Train each of `roles` in turn with `train_policy`, continuing from `arena.start` if it has the same roles.

    Any other initial policy controls the whole side, and is a finalist against the trained team.
    """
    teacher = arena.teacher
    if isinstance(arena.start, RoleBasedPolicy) and list(arena.start.roles) == list(roles):
        team = arena.start
    elif arena.start:
        return train_against_start(arena, partial(train_roles, roles=roles, train_policy=train_policy))
    else:
        team = optimize_role_constants(arena.limit_budget(int(_CONSTANT_SEARCH_FRACTION * arena.remaining)), roles)
    pass_count = 2 if arena.remaining >= _MIN_EPISODES_FOR_TWO_PASSES * len(roles) and len(roles) > 1 else 1
    schedule = list(enumerate(roles.items())) * pass_count
    for completed_count, (role_index, (name, role)) in enumerate(schedule):
        runner = arena.runner.copy_with_assignment(
            (*arena.runner.assignment, *build_teammate_assignment(team, role_index))
        )
        role_budget = arena.remaining // (len(schedule) - completed_count)
        complete_policy = partial(_replace_role_policy, team, role_index)
        role_arena = arena.limit_budget(
            role_budget, runner=runner, signature=role.signature, complete_policy=complete_policy
        )
        role_teacher = teacher.policies[role_index] if isinstance(teacher, RoleBasedPolicy) else teacher
        with prefix_errors(f"roles.{name}"):
            episodes_before = arena.history.consumed_episode_count
            policy = train_policy(replace(role_arena, start=team.policies[role_index], teacher=role_teacher))
            if arena.history.consumed_episode_count > episodes_before and not runner.has_controlled_agent:
                labels = " or ".join(role.group.labels)
                raise TurnlinkError(f"the role selector ({labels}) matched no controlled agent in any episode")
        team = _replace_role_policy(team, role_index, policy)
    return team
