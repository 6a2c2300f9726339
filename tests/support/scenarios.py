"""Helpers that build small scenarios and run the built-in simulators in process."""

import numpy as np

from turnlink.bridge import InProcess
from turnlink.learner import Arena, Constant
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.training.arena import build_signature
from turnlink.learner.trajectories.schedule import Schedule
from turnlink.simulator import load_scenario
from turnlink.simulator.scenarios import make_scenario

DEFAULT_PARAMETERS = ("r", "alpha", "tau")


def make_squad(team, x, y, count=1, spread=0, **settings):
    """Return the settings of a squad that starts around (`x`, `y`), and is unarmed by default."""
    defaults = {"sensor_range": 6, "fire_range": 0, "kill_probability": 0}
    return defaults | {"team": team, "count": count, "start": {"x": x, "y": y, "spread": spread}} | settings


def make_stationary_squad(team, x, y, **settings):
    """Return the settings of a squad whose greedy goal is its start cell."""
    return make_squad(team, x, y, **({"goal": "start", "tau": 0} | settings))


def make_grid_scenario(*squads, **settings):
    """Build a grid scenario, by default on a 20 x 20 map. The `squads` are named s0, s1 and so on."""
    defaults = {"map": {"width": 20, "height": 20}, "turns": 30, "flag": {"x": 17, "y": 17}, "success": "destroy_enemy"}
    return make_scenario(defaults | {"squads": {f"s{i}": squad for i, squad in enumerate(squads)}} | settings, "test")


def make_runner(scenario, batch_size=None, **options):
    """Create an in-process runner for `scenario`, which is a `Scenario` or the name of a built-in one."""
    scenario = load_scenario(scenario) if isinstance(scenario, str) else scenario
    return EpisodeRunner(InProcess(scenario.create_simulator(batch_size)), **options)


def make_schedule(episode_count, **factors):
    """Create a schedule with the seeds 0 to `episode_count - 1`."""
    seeds = np.arange(episode_count, dtype=np.int32)
    return Schedule(seeds, {name: np.asarray(column) for name, column in factors.items()})


def play_scenario(scenario, episode_count, policy=None, record=False, **factors):
    return make_runner(scenario).run_episodes(policy or Constant(), make_schedule(episode_count, **factors), record)


def make_scenario_arena(scenario, budget, adapt=DEFAULT_PARAMETERS, view=None, seed=0, **options):
    runner = make_runner(scenario)
    signature = build_signature(runner.coupling.description, adapt, view)
    return Arena(runner, signature, budget, np.random.default_rng(seed), **options)


def are_columns_equal(first, second):
    return first.keys() == second.keys() and all(
        np.array_equal(first[name], second[name], equal_nan=True) for name in first
    )
