"""Creation of Gymnasium and PettingZoo environments, and a common stepping interface for them."""

import inspect
import sys
from collections.abc import Callable, Collection, Generator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator

from ...errors import TurnlinkError, format_suggestion
from .factors import get_keyword_parameters
from .seeding import seed_global_generators

_SINGLE_AGENT_NAME = "agent"
_SPACE_SEED_STRIDE = 2**31  # the number of episode seeds


class TimeStep(NamedTuple):
    """The result of a reset or a step.

    Attributes:
        active_agents: The agents that act next. Empty once the episode has ended.
        observations: The observation of each agent.
        infos: The environment's `info` dictionary for each agent.
        rewards: The reward of each agent.
        truncated_agents: The agents that have just ended by truncation rather than termination.
    """

    active_agents: list[Any]
    observations: Mapping[Any, Any]
    infos: Mapping[Any, Any]
    rewards: Mapping[Any, Any]
    truncated_agents: Collection[Any] = ()

    def get_action_mask(self, agent: Any) -> Any:
        """Return the `action_mask` in the observation or the info of `agent`, or None if neither has one."""
        for source in (self.observations.get(agent), self.infos.get(agent)):
            if isinstance(source, Mapping) and source.get("action_mask") is not None:
                return source["action_mask"]
        return None


TimeStepGenerator = Generator[TimeStep, dict[Any, Any], None]
"""An episode as a generator: it yields time steps, and is sent a dictionary of the active agents' actions."""


class ParallelEnvAdapter:
    """An adapter for a PettingZoo parallel environment, whose agents act simultaneously."""

    def __init__(self, environment: Any) -> None:
        self.environment = environment
        self.name = str(getattr(environment, "metadata", {}).get("name", "environment"))

    @property
    def agents(self) -> list[Any]:
        if not hasattr(self.environment, "possible_agents"):
            raise TurnlinkError(f"the environment {self.name} must have the attribute possible_agents")
        return list(self.environment.possible_agents)

    def get_spaces(self, agent: Any) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        """Return the observation space and the action space of `agent`."""
        return self.environment.observation_space(agent), self.environment.action_space(agent)

    def run_episode(self, seed: int, options: dict[str, Any], max_steps: int | None) -> TimeStepGenerator:
        """Reset the environment, then yield a time step and receive actions on each turn.

        Args:
            seed: The seed of the environment, its spaces and the global generators.
            options: The options of `reset`.
            max_steps: The number of steps after which the episode is truncated, or None for no limit.
        """
        seed_global_generators(seed)
        self._seed_spaces(seed)  # `reset` may sample from the spaces
        time_steps = self._iter_time_steps({"seed": seed} | ({"options": options} if options else {}))
        time_step = next(time_steps)
        for index, agent in enumerate(agents := self.agents):  # `reset` may also replace the spaces
            self.get_spaces(agent)[1].seed(seed * len(agents) + index)
        step_count = 0
        while time_step.active_agents and step_count != max_steps:
            time_step = time_steps.send((yield time_step))
            step_count += 1
        yield self._truncate_episode(time_step) if time_step.active_agents else time_step

    def _seed_spaces(self, seed: int) -> None:
        spaces = (space for agent in self.agents for space in self.get_spaces(agent))
        for index, space in enumerate({id(space): space for space in spaces}.values(), 1):
            space.seed(seed + index * _SPACE_SEED_STRIDE)

    def _truncate_episode(self, time_step: TimeStep) -> TimeStep:
        """Return `time_step` as the last time step of an episode that has reached its step limit."""
        truncated_agents = [*time_step.truncated_agents, *time_step.active_agents]
        return time_step._replace(active_agents=[], truncated_agents=truncated_agents)

    def _iter_time_steps(self, reset_arguments: dict[str, Any]) -> TimeStepGenerator:
        observations, infos = self.environment.reset(**reset_arguments)
        time_step = TimeStep(list(self.environment.agents), observations, infos or {}, {})
        while True:
            observations, rewards, terminations, truncations, infos = self.environment.step((yield time_step))
            truncated_agents = [agent for agent in truncations if truncations[agent] and not terminations.get(agent)]
            time_step = TimeStep(list(self.environment.agents), observations, infos or {}, rewards, truncated_agents)


class AecEnvAdapter(ParallelEnvAdapter):
    """An adapter for a PettingZoo agent-environment cycle (AEC) environment, whose agents act sequentially."""

    def _truncate_episode(self, time_step: TimeStep) -> TimeStep:
        environment = self.environment
        agents = environment.agents
        # `last` reports only the selected agent, so the others still have undelivered rewards.
        return TimeStep(
            [],
            {**time_step.observations, **{agent: environment.observe(agent) for agent in agents}},
            {**time_step.infos, **environment.infos},
            {**time_step.rewards, **{agent: environment._cumulative_rewards[agent] for agent in agents}},
            [*time_step.truncated_agents, *(agent for agent in agents if not environment.terminations[agent])],
        )

    def _iter_time_steps(self, reset_arguments: dict[str, Any]) -> TimeStepGenerator:
        self.environment.reset(**reset_arguments)
        observations, infos, rewards, truncated_agents = {}, {}, {}, []
        for agent in self.environment.agent_iter():
            observations[agent], rewards[agent], is_terminated, is_truncated, infos[agent] = self.environment.last()
            if is_truncated and not is_terminated:
                truncated_agents.append(agent)
            if is_terminated or is_truncated:
                self.environment.step(None)
            else:
                actions = yield TimeStep([agent], observations, infos, rewards, truncated_agents)
                self.environment.step(actions[agent])
                observations, infos, rewards, truncated_agents = {}, {}, {}, []
        yield TimeStep([], observations, infos, rewards, truncated_agents)


class GymnasiumEnvAdapter(ParallelEnvAdapter):
    """An adapter that presents a Gymnasium environment as a parallel environment with one agent."""

    def __init__(self, environment: Any) -> None:
        self.environment = environment
        self.name = environment.spec.id if environment.spec else type(environment.unwrapped).__name__

    @property
    def agents(self) -> list[Any]:
        return [_SINGLE_AGENT_NAME]

    def get_spaces(self, agent: Any) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        return self.environment.observation_space, self.environment.action_space

    def _iter_time_steps(self, reset_arguments: dict[str, Any]) -> TimeStepGenerator:
        agent = _SINGLE_AGENT_NAME
        # This seeds `np_random` even if the environment's `reset` does not call `super().reset`.
        gymnasium.Env.reset(self.environment.unwrapped, seed=reset_arguments["seed"])
        observation, info = self.environment.reset(**reset_arguments)
        time_step = TimeStep([agent], {agent: observation}, {agent: info}, {})
        while True:
            observation, reward, is_terminated, is_truncated, info = self.environment.step((yield time_step)[agent])
            active_agents = [] if is_terminated or is_truncated else [agent]
            truncated_agents = [agent] if is_truncated and not is_terminated else []
            time_step = TimeStep(active_agents, {agent: observation}, {agent: info}, {agent: reward}, truncated_agents)


def wrap_environment(environment: Any) -> ParallelEnvAdapter:
    """Return the adapter for a Gymnasium, PettingZoo AEC or PettingZoo parallel `environment`."""
    if isinstance(environment, gymnasium.Env):
        return GymnasiumEnvAdapter(environment)
    return AecEnvAdapter(environment) if hasattr(environment, "agent_iter") else ParallelEnvAdapter(environment)


def find_constructor_parameters(name: str, environment: Any) -> dict[str, inspect.Parameter]:
    """Return the keyword parameters of the class or function that created `environment` from `name`."""
    module_name, _, attribute_name = name.rpartition(":")
    constructor: Callable[..., Any] | None
    if isinstance(environment, gymnasium.Env):
        constructor = getattr(sys.modules.get(module_name.removesuffix(".py")), attribute_name, None)
        if environment.spec and (constructor is None or attribute_name in gymnasium.registry):
            entry_point = environment.spec.entry_point
            constructor = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    else:
        module = sys.modules.get(name.removesuffix(".py"))
        constructor = getattr(module, "parallel_env", None) or getattr(module, "env", None)
    return get_keyword_parameters(constructor, type(getattr(environment, "unwrapped", environment)))


def _import_user_module(name: str) -> Any:
    """Import the module `name`, searching the working directory first, as `python -m` does."""
    working_directory = str(Path.cwd())
    if sys.path[:1] != [working_directory]:
        sys.path.insert(0, working_directory)
    try:
        return import_module(name.removesuffix(".py"))
    except (ImportError, ValueError, TypeError) as error:
        raise TurnlinkError(
            f"{name} cannot be imported from {working_directory} or the installed packages: {error}"
        ) from None


def make_pettingzoo_env(name: str, arguments: dict[str, Any]) -> Any:
    """Create a PettingZoo environment: the parallel version if there is one, and otherwise the AEC version.

    Args:
        name: A module with a function `parallel_env` or `env`, such as `mpe2.simple_v3`; an id in PettingZoo's
            registry, such as `classic/rps-v2`; or `MODULE:ID`, for an id that importing the module registers.
        arguments: Keyword arguments for the environment.

    Raises:
        TurnlinkError: If the environment cannot be found or created.
    """
    module_name, _, environment_id = name.rpartition(":")
    if module_name:
        _import_user_module(module_name)
    # All ids that PettingZoo itself registers are NAMESPACE/NAME, and no module name contains a slash.
    if module_name or "/" in environment_id:
        return _make_pettingzoo_env_from_registry(environment_id, arguments)
    return _make_pettingzoo_env_from_module(name, arguments)


def _make_pettingzoo_env_from_registry(environment_id: str, arguments: dict[str, Any]) -> Any:
    import pettingzoo  # optional: Gymnasium environments work without it

    if not hasattr(pettingzoo, "make"):
        raise TurnlinkError(
            f"{environment_id} is an environment id, but PettingZoo {pettingzoo.__version__} has no registry; "
            "specify a module with a function parallel_env or env, such as pettingzoo.classic.rps_v2"
        )
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    for environment_type in ("parallel", "aec"):
        try:
            spec = pettingzoo.spec(environment_type, environment_id)
        except PettingZooRegistryError:
            continue
        try:
            return pettingzoo.make(environment_type, spec, **arguments)
        except (PettingZooRegistryError, ImportError, AttributeError, TypeError) as error:
            raise TurnlinkError(f"the environment {environment_id} cannot be created: {error}") from None
    suggestion = format_suggestion(environment_id, pettingzoo.parallel_registry | pettingzoo.aec_registry)
    raise TurnlinkError(f"{environment_id} is neither a module name nor a registered PettingZoo id; {suggestion}")


def _make_pettingzoo_env_from_module(module_name: str, arguments: dict[str, Any]) -> Any:
    module = _import_user_module(module_name)
    factory_name = next((name for name in ("parallel_env", "env") if hasattr(module, name)), None)
    if factory_name is None:
        raise TurnlinkError(f"{module_name} has no environment factory; expected a function parallel_env or env")
    try:
        return getattr(module, factory_name)(**arguments)
    except (ImportError, AttributeError, TypeError) as error:
        raise TurnlinkError(f"{module_name}.{factory_name} cannot be called: {error}") from None


def make_gymnasium_env(name: str, arguments: dict[str, Any], max_steps: int | None = None) -> Any:
    """Create a Gymnasium environment.

    Args:
        name: A registered id, or `MODULE:NAME`, where NAME is an id that the module registers, a class or a function.
        arguments: Keyword arguments for the environment.
        max_steps: A step limit that replaces that of a registered id.

    Raises:
        TurnlinkError: If the environment cannot be found or created.
    """
    module_name, _, environment_id = name.rpartition(":")
    factory = getattr(_import_user_module(module_name), environment_id, None) if module_name else None
    try:
        if factory and environment_id not in gymnasium.registry:
            return factory(**arguments)
        make_arguments: dict[str, Any] = {"max_episode_steps": max_steps, **arguments}
        return gymnasium.make(environment_id, **make_arguments)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise TurnlinkError(f"the environment {name} cannot be created: {error}") from None
