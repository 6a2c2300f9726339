"""`turnlink serve`: a server that runs a trained policy for connecting simulators."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...bridge import Description, ProtocolError, SimulatorServer, State, TurnlinkError
from ...bridge.protocol.step_data import FloatArray
from ...bridge.server.episode_queue import EpisodeQueue
from ...learner.loading.controllers import Controller, resolve_policy
from ...learner.policies import Policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.rollout.policy_executor import PolicyExecutor
from ...learner.trajectories.schedule import Schedule
from ..execution.episode_table import ColumnTable, generate_seed_sequence, run_episodes_to_table
from ..execution.progress import ProgressLogger

log = logging.getLogger(__name__)


class _ServingPolicyExecutor(PolicyExecutor):
    """An executor that reports errors as `ProtocolError`, which closes only the offending connection."""

    def compute_parameters(self, state: State) -> FloatArray:
        try:
            return super().compute_parameters(state)
        except ProtocolError:
            raise
        except TurnlinkError as error:
            raise ProtocolError(str(error), "runs") from error


def serve(
    policy: Policy | Controller,
    endpoint: str,
    episodes: int | None = None,
    seed: int = 1,
    decide_every: int | None = None,
    deadline: float | None = None,
    keys: Path | None = None,
    record: Path | None = None,
    factors: Mapping[str, Any] = {},
) -> ColumnTable:
    """Serve `policy` to the simulators that connect to `endpoint`.

    Args:
        policy: The policy or controller that computes the parameters.
        endpoint: The ZeroMQ endpoint to bind.
        episodes: The number of episodes to run. By default, serve until interrupted.
        seed: The seed from which the episodes' seeds are generated.
        decide_every: The number of turns between decisions. The default is the value that `policy` was trained with.
        deadline: The response timeout in seconds.
        keys: The learner's CURVE key directory.
        record: The .npz file in which to record every turn.
        factors: Factor values for every episode. Other factors keep the simulator's defaults.

    Returns:
        A table with a row for each episode.
    """
    from ..config.cases import parse_factor_column  # deferred, because it imports the study models

    rng = np.random.default_rng(seed)

    def prepare_policy(description: Description) -> tuple[Policy, int]:
        loaded_policy = resolve_policy(policy, description)
        return loaded_policy, decide_every or loaded_policy.signature.decide_every or 1

    def create_schedule(description: Description, episode_count: int) -> Schedule:
        columns = (
            parse_factor_column(description, name, [value] * episode_count, "--set") for name, value in factors.items()
        )
        return Schedule(generate_seed_sequence(rng, episode_count), dict(columns))

    def create_episode_queue(description: Description) -> EpisodeQueue:
        schedule = create_schedule(description, 8192)
        loaded_policy, decision_interval = prepare_policy(description)
        executor = _ServingPolicyExecutor(loaded_policy, description, schedule, decision_interval)
        return EpisodeQueue(schedule.seeds, schedule.factors, executor, len(description.outcomes))

    with SimulatorServer(endpoint, deadline=deadline, keys_directory=keys) as server:
        log.info("waiting for a simulator at %s", server.endpoint)
        if episodes is None:
            server.serve_forever(create_episode_queue)
        loaded_policy, decision_interval = prepare_policy(server.description)
        runner = EpisodeRunner(server, decision_interval, on_progress=ProgressLogger("serve", episodes))
        return run_episodes_to_table(runner, loaded_policy, create_schedule(server.description, episodes), record)
