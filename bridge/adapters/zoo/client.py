"""A simulator client for PettingZoo and Gymnasium environments."""

import copy
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...client.episode import Episode, episodes
from ...errors import TurnlinkError, format_suggestion
from .environments import ParallelEnvAdapter, TimeStep, find_constructor_parameters, wrap_environment
from .factors import build_factor_specs
from .info_outcomes import BASE_OUTCOMES, InfoAccumulator, InfoOutcomes
from .seeding import CONSTRUCTION_SEED, seed_global_generators
from .spaces import ActionSpaceAdapter, flatten_observation, get_observation_size

log = logging.getLogger(__name__)

DEFAULT_ACTION_BOUND = 10.0
"""The magnitude that replaces an infinite action bound. Unbounded actions are usually of order 1."""

_MAX_ROLES = 32  # with more distinct name prefixes, the prefixes identify agents rather than roles

# Probe episodes find the keys of `info`. Their limits are counts, so that every process finds the same keys.
_MAX_PROBE_EPISODES = 8
_PROBE_STEP_BUDGET = 200  # no further probe episode starts after this many steps
_MAX_PROBE_EPISODE_STEPS = 10_000  # for environments that never end under random actions

_BASE_MEANINGS = {
    "id": "the agent's index in the environment",
    "controlled": "1 if the agent acts in this step, else 0",
    "reward": "the agent's reward since its previous action",
    "score": "the episode's return, averaged over the learning agents",
    "turns": "the number of steps in the episode",
    "truncated": "1 if a time limit ended the episode, else 0",
}


@dataclass(frozen=True)
class ClientOptions:
    """The settings of an environment's client.

    Attributes:
        control: A regular expression. Agents whose names match share one policy, and the others act randomly.
        limit: The magnitude that replaces an infinite action bound.
        max_episode_steps: The number of steps after which an episode is truncated.
        arguments: The keyword arguments of the environment's constructor.
        reset_options: The `options` of `reset`.
        factors: A list of choices, or a declaration in the protocol's format, for an argument or a `reset` option.
        info_keys: The keys of `info` that become outcomes. If empty, probe episodes find them.
        about: A summary of the environment, for reports.
        meanings: The documentation of names, as in the protocol.
        labels: The names of the choices of a discrete action, by parameter name.
    """

    control: str = ""
    limit: float = DEFAULT_ACTION_BOUND
    max_episode_steps: int | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    reset_options: Mapping[str, Any] = field(default_factory=dict)
    factors: Mapping[str, Any] = field(default_factory=dict)
    info_keys: Sequence[str] = ()
    about: str = ""
    meanings: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, Any] = field(default_factory=dict)


def _find_group_representatives(key_by_agent: dict[Any, Any]) -> dict[Any, Any]:
    """Map each agent to the first agent that has the same key in `key_by_agent`."""
    first_agent_by_key: dict[Any, Any] = {}
    return {agent: first_agent_by_key.setdefault(key, agent) for agent, key in key_by_agent.items()}


class _ControlledAgents:
    """The agents whose names match `agent_pattern`. They share one policy.

    If they differ in role, action space or observation space, the column `kind` gives the policy each agent's type.
    """

    def __init__(self, adapter: ParallelEnvAdapter, agent_pattern: str, default_bound: float) -> None:
        self.ids_by_agent = {
            agent: index for index, agent in enumerate(adapter.agents) if re.search(agent_pattern, str(agent))
        }
        if not self.ids_by_agent:
            raise TurnlinkError(f"--control {agent_pattern} matches no agent; the agents include {adapter.agents[:12]}")
        self._observation_spaces = {agent: adapter.get_spaces(agent)[0] for agent in self.ids_by_agent}
        self._observation_size = max(map(get_observation_size, self._observation_spaces.values()))
        action_spaces = {agent: adapter.get_spaces(agent)[1] for agent in self.ids_by_agent}
        action_keys = {
            agent: repr(ActionSpaceAdapter(space, "", default_bound).parameters)
            for agent, space in action_spaces.items()
        }
        action_representatives = _find_group_representatives(action_keys)
        has_distinct_action_spaces = len(set(action_representatives.values())) > 1
        prefixes = {
            agent: f"{representative}_" if has_distinct_action_spaces else ""
            for agent, representative in action_representatives.items()
        }
        self.action_adapters = {
            agent: ActionSpaceAdapter(action_spaces[agent], f"{prefixes[agent]}action", default_bound)
            for agent in self.ids_by_agent
        }
        self._choice_counts = {
            name: len(choices)
            for action_adapter in self.action_adapters.values()
            for name, choices in action_adapter.choices.items()
        }
        roles = {
            agent: re.sub(r"\d+$", "", str(agent)) for agent in self.ids_by_agent
        }  # PettingZoo's names are ROLE_NUMBER
        roles = roles if len(set(roles.values())) <= _MAX_ROLES else dict.fromkeys(roles, "")
        type_keys = {
            agent: (roles[agent], action_representatives[agent], repr(self._observation_spaces[agent]))
            for agent in self.ids_by_agent
        }
        type_representatives = _find_group_representatives(type_keys)
        self._agent_types: dict[Any, str] = {}
        if len(set(type_representatives.values())) > 1:
            self._agent_types = {agent: str(representative) for agent, representative in type_representatives.items()}

    def build_declaration(self) -> dict[str, Any]:
        """Return the keyword arguments of `episodes` that declare the columns and parameters.

        Masks are always declared, because an environment may first provide one in the middle of an episode.
        """
        return {
            "agents": ["id", "controlled", "reward"],
            "reward": "reward",
            "vectors": {"observation": self._observation_size},
            "categories": {"kind": list(dict.fromkeys(self._agent_types.values()))} if self._agent_types else {},
            "masks": {name: f"{name}_mask" for name in self._choice_counts},
            "parameters": {
                name: spec
                for action_adapter in self.action_adapters.values()
                for name, spec in action_adapter.parameters.items()
            },
        }

    def build_state(
        self,
        time_step: TimeStep,
        active_agents: list[Any],
        inactive_agents: list[Any],
        pending_rewards: dict[Any, float],
    ) -> dict[str, Any]:
        """Return the state columns, with rows for `active_agents` followed by rows for `inactive_agents`.

        Inactive agents do not act; their rows only deliver rewards. These are removed from `pending_rewards`.
        """
        agents = active_agents + inactive_agents
        observations = np.zeros((len(agents), self._observation_size))
        masks = {
            f"{name}_mask": np.ones((len(agents), choice_count)) for name, choice_count in self._choice_counts.items()
        }
        for row, agent in enumerate(agents):
            if agent in time_step.observations:
                observation = time_step.observations[agent]
                flat_observation = flatten_observation(self._observation_spaces[agent], observation)
                observations[row, : len(flat_observation)] = flat_observation
            elif row < len(active_agents):
                raise TurnlinkError(f"the environment returned no observation for the active agent {agent}")
            if row < len(active_agents) and (mask := time_step.get_action_mask(agent)) is not None:
                for name, parameter_mask in self.action_adapters[agent].split_mask(mask).items():
                    masks[f"{name}_mask"][row] = parameter_mask
        return {
            "id": [self.ids_by_agent[agent] for agent in agents],
            "controlled": [1] * len(active_agents) + [0] * len(inactive_agents),
            "reward": [pending_rewards.pop(agent, 0.0) for agent in agents],
            "observation": observations,
            **masks,
            **({"kind": [self._agent_types[agent] for agent in agents]} if self._agent_types else {}),
        }


def _sample_random_action(adapter: ParallelEnvAdapter, time_step: TimeStep, agent: Any, default_bound: float) -> Any:
    space = adapter.get_spaces(agent)[1]
    mask = time_step.get_action_mask(agent)
    return space.sample() if mask is None else ActionSpaceAdapter(space, "action", default_bound).sample_action(mask)


class _EnvironmentClient:
    """Runs episodes on an environment, which it recreates whenever a factor changes a constructor argument."""

    def __init__(self, create_environment: Callable[[dict[str, Any]], Any], options: ClientOptions) -> None:
        self._create_environment = create_environment
        self._options = options
        self._environment: Any = None

    def load_environment(self, argument_factors: dict[str, Any]) -> None:
        """Replace the environment with one whose constructor also receives `argument_factors`."""
        self.close()
        options = self._options
        seed_global_generators(CONSTRUCTION_SEED)
        self._environment = self._create_environment(copy.deepcopy({**options.arguments, **argument_factors}))
        self._argument_factors = argument_factors
        self.adapter = wrap_environment(self._environment)
        try:
            self.controlled_agents = _ControlledAgents(self.adapter, options.control, options.limit)
        except re.error as error:
            raise TurnlinkError(f"--control {options.control} is not a valid regular expression: {error}") from None

    def close(self) -> None:
        environment, self._environment = self._environment, None
        if environment is not None:
            environment.close()

    def find_info_outcomes(self) -> InfoOutcomes:
        """Return the outcomes of `info_keys`, or else of the keys that occur in episodes with random actions."""
        options = self._options
        if options.info_keys:
            return InfoOutcomes(options.info_keys)
        accumulators = []
        step_count = 0
        for seed in range(_MAX_PROBE_EPISODES):
            accumulators.append(infos := InfoAccumulator(self.controlled_agents.ids_by_agent))
            max_steps = options.max_episode_steps or _MAX_PROBE_EPISODE_STEPS
            time_steps = self.adapter.run_episode(seed, self._build_reset_options({}), max_steps)
            try:
                time_step = next(time_steps)
                infos.add_infos(time_step.infos, time_step.active_agents)
                while time_step.active_agents:
                    time_step = time_steps.send(self._sample_actions(time_step, time_step.active_agents))
                    infos.add_infos(time_step.infos, time_step.active_agents)
                    step_count += 1
            except Exception as error:  # the study's own episodes may still succeed, or have `on_failure`
                log.warning("the probe episode with seed %d and random actions raised %r", seed, error)
            if step_count >= _PROBE_STEP_BUDGET:
                break
        outcomes: InfoOutcomes = InfoOutcomes.from_probe_episodes(accumulators)  # on Python 3.10, `Self` is `Any`
        return outcomes

    def apply_argument_factors(self, factors: Mapping[str, Any]) -> None:
        """Recreate the environment if the constructor arguments among `factors` have changed."""
        argument_factors = {name: value for name, value in factors.items() if name not in self._options.reset_options}
        if argument_factors != self._argument_factors:
            expected_declaration = self.controlled_agents.build_declaration()
            self.load_environment(argument_factors)
            if self.controlled_agents.build_declaration() != expected_declaration:
                raise TurnlinkError(
                    f"the factors {argument_factors} change the observation size, the action space or the agent types "
                    f"of {self.adapter.name}; expected the same in every episode, because one policy plays them all"
                )

    def _build_reset_options(self, factors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: copy.deepcopy(factors.get(name, value)) for name, value in self._options.reset_options.items()}

    def _sample_actions(self, time_step: TimeStep, agents: list[Any]) -> dict[Any, Any]:
        return {agent: _sample_random_action(self.adapter, time_step, agent, self._options.limit) for agent in agents}

    def run_episode(self, episode: Episode, info_outcomes: InfoOutcomes) -> None:
        """Run `episode` to its end. The learner chooses the controlled agents' actions; other agents act randomly."""
        controlled_agents = self.controlled_agents
        controlled_ids = controlled_agents.ids_by_agent
        reset_options = self._build_reset_options(episode.factors)
        time_steps = self.adapter.run_episode(episode.seed, reset_options, self._options.max_episode_steps)
        time_step = next(time_steps)
        infos = InfoAccumulator(controlled_ids)
        total_reward = 0.0
        turn_count = 0
        is_truncated = False
        pending_rewards: dict[Any, float] = {}  # not yet sent to the learner
        while True:
            infos.add_infos(time_step.infos, time_step.active_agents)
            is_truncated |= any(agent in controlled_ids for agent in time_step.truncated_agents)
            for agent, reward in time_step.rewards.items():
                if agent in controlled_ids:
                    scalar_reward = float(np.asarray(reward).item())
                    pending_rewards[agent] = pending_rewards.get(agent, 0.0) + scalar_reward
                    total_reward += scalar_reward
            if not time_step.active_agents:
                break
            random_agents = [agent for agent in time_step.active_agents if agent not in controlled_ids]
            actions = self._sample_actions(time_step, random_agents)
            if active_agents := [agent for agent in time_step.active_agents if agent in controlled_ids]:
                is_truncated = False  # only the agents that remain until the last decision count
                inactive_agents = [agent for agent in pending_rewards if agent not in time_step.active_agents]
                state = controlled_agents.build_state(time_step, active_agents, inactive_agents, pending_rewards)
                parameter_values = episode.decide(**state)
                actions |= {
                    agent: controlled_agents.action_adapters[agent].build_action(parameter_values, row)
                    for row, agent in enumerate(active_agents)
                }
            time_step = time_steps.send(actions)
            turn_count += 1
        episode.finish(
            controlled_agents.build_state(time_step, [], list(pending_rewards), pending_rewards),
            score=total_reward / len(controlled_ids),
            turns=turn_count,
            truncated=is_truncated,
            **info_outcomes.compute_outcomes(infos),
        )


def _label_choices(parameters: dict[str, Any], labels: Mapping[str, Any]) -> dict[str, Any]:
    """Return the specifications `parameters`, with the entry of `labels` added to each that has one."""
    for name in labels:
        if name not in parameters:
            raise TurnlinkError(f"--labels {name}: no such action; {format_suggestion(name, parameters)}")
    return parameters | {name: parameters[name] | {"labels": names} for name, names in labels.items()}


def run_client(
    create_environment: Callable[[dict[str, Any]], Any],
    options: ClientOptions,
    environment_name: str | None = None,
    **connection: Any,
) -> None:
    """Run episodes of an environment for a learner until the learner stops.

    Args:
        create_environment: A function that creates the environment from a dictionary of keyword arguments.
        options: The client's settings.
        environment_name: The name from which the environment is created. If given, its constructor's numeric and
            boolean parameters are factors.
        **connection: Keyword arguments for `turnlink.bridge.episodes`.

    Raises:
        TurnlinkError: If `options` are invalid, or a space is unsupported or depends on a factor.
    """
    with closing(_EnvironmentClient(create_environment, options)) as client:
        client.load_environment({})
        environment = client.adapter.environment
        parameters = find_constructor_parameters(environment_name, environment) if environment_name else {}
        factors = build_factor_specs(parameters, options.arguments, options.reset_options, options.factors)
        info_outcomes = client.find_info_outcomes()
        description: dict[str, Any] = client.controlled_agents.build_declaration() | {
            "name": client.adapter.name,
            "factors": factors,
            "outcomes": [*BASE_OUTCOMES, *info_outcomes.names],
            "about": options.about,
            "meanings": {**_BASE_MEANINGS, **options.meanings, **connection.pop("meanings", {})},
        }
        description["parameters"] = _label_choices(description["parameters"], options.labels)
        for episode in episodes(**description | connection):
            client.apply_argument_factors(episode.factors)
            client.run_episode(episode, info_outcomes)


def couple(environment: Any, control: str = "", limit: float = DEFAULT_ACTION_BOUND, **connection: Any) -> None:
    """Run episodes of `environment` for a learner until the learner stops, then close the environment.

    Observations become the inputs `observation_0`, `observation_1` and so on. The outcome `score` is the mean return
    of the controlled agents, and the numbers in `info` are further outcomes.

    Args:
        environment: A Gymnasium, PettingZoo parallel or PettingZoo AEC environment.
        control: A regular expression. Agents whose names match share one policy, and the others act randomly.
        limit: The magnitude that replaces an infinite action bound.
        **connection: Keyword arguments for `turnlink.bridge.episodes`.

    Raises:
        TurnlinkError: If `control` is invalid or matches no agent, or a space is unsupported.
    """
    run_client(lambda _: environment, ClientOptions(control, limit), **connection)
