"""`turnlink simulate`: in-process episodes of a built-in scenario."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...bridge import InProcess
from ...learner.loading.controllers import Controller, resolve_policy
from ...learner.policies import Constant, Policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.trajectories.schedule import Schedule
from ...simulator import load_scenario
from ..execution.episode_table import ColumnTable, generate_seed_sequence, run_episodes_to_table
from ..execution.progress import ProgressLogger
from ..execution.squad_assignment import select_policy_squads


def simulate(
    scenario: str | Path,
    episodes: int = 100,
    seed: int = 1,
    policy: Policy | Controller | None = None,
    overrides: Mapping[str, Any] = {},
    batch: int | None = None,
    record: Path | None = None,
    decide_every: int | None = None,
) -> ColumnTable:
    """Run episodes of `scenario` in this process.

    Args:
        scenario: The file or built-in name of a scenario.
        episodes: The number of episodes.
        seed: The seed from which the episodes' seeds are generated.
        policy: The policy to run instead of the scenario's parameters. It controls the squads that it was trained for,
            unless `overrides` sets a squad's `controlled`.
        overrides: New values for the scenario's settings, by dotted path.
        batch: The batch size, which is the number of concurrent episodes.
        record: The .npz file in which to record every turn.
        decide_every: The number of turns between decisions. The default is the value that `policy` was trained with.

    Returns:
        A table with a row for each episode.
    """
    settings = load_scenario(scenario, overrides)
    policy = resolve_policy(policy or Constant(), settings.build_description())
    signature = policy.signature
    settings_dict = settings.model_dump(mode="json", exclude_none=True)
    if signature.squads and "squads" in settings_dict:
        policy_squads = select_policy_squads(signature, settings_dict)
        overridden_paths = {path.lower() for path in overrides}
        control_overrides = {f"squads.{name}.controlled": name in policy_squads for name in settings_dict["squads"]}
        default_overrides = {
            path: value for path, value in control_overrides.items() if path.lower() not in overridden_paths
        }
        settings = load_scenario(scenario, {**overrides, **default_overrides})
        # The scenario now determines the controlled squads, so the policy's own list must not be checked again.
        policy = policy.copy_with_training_metadata(signature.decide_every, None)
    coupling = InProcess(settings.create_simulator(batch))
    progress = ProgressLogger("simulate", episodes)
    runner = EpisodeRunner(coupling, decide_every or signature.decide_every or 1, on_progress=progress)
    schedule = Schedule(generate_seed_sequence(np.random.default_rng(seed), episodes))
    return run_episodes_to_table(runner, policy, schedule, record)
