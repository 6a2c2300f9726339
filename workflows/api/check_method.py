"""The contract test for training methods."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...bridge import InProcess
from ...bridge.errors import TurnlinkError, prefix_errors
from ...learner.policies.serialization import deserialize_policy, serialize_policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.trajectories.schedule import Schedule
from ...simulator import ScenarioSet
from ..config.cases import draw_training_cases
from ..config.factories import create_training_method
from ..config.loader import load_study
from ..config.sections import LearnerConfig
from ..execution.training import run_training


def check_method(method: str, **options: Any) -> list[str]:
    """Check that a training method meets the contract, by training it on both built-in games.

    Args:
        method: A plugin name or `file.py:Class`, as in a study.
        **options: The method's options.

    Returns:
        A description of each requirement that was checked.

    Raises:
        TurnlinkError: At the first requirement that the method violates.
    """
    learner = LearnerConfig(method=method, **options)
    create_training_method(learner)
    return [requirement for game in ("assault", "evasion") for requirement in _check_method_on_game(game, learner)]


def _check_method_on_game(game_name: str, learner: LearnerConfig) -> Iterator[str]:
    study = load_study(game_name).model_copy(update={"learners": {"tried": learner}})
    scenarios = ScenarioSet(study.scenario or {})

    def train_policy(episode_budget: int, batch_size: int | None = None) -> tuple[Any, EpisodeRunner]:
        runner = EpisodeRunner(InProcess(scenarios.create_simulator(batch_size)))
        budgeted_study = study.copy_with_budget(episode_budget)
        training_cases = draw_training_cases(study, scenarios.build_description(), 1)
        return run_training(budgeted_study, "tried", 1, runner, training_cases).policy, runner

    with prefix_errors(f"training on {game_name} with a budget of 20 episodes"):
        train_policy(20)
    with prefix_errors(f"training on {game_name} with a budget of 400 episodes"):
        policy, runner = train_policy(400)
    yield f"On {game_name}, the method returns one policy within budgets of 20 and 400 episodes"
    policy_json = json.dumps(serialize_policy(policy))
    schedule = Schedule(np.arange(20, dtype=np.int32))
    original_outcomes = runner.run_episodes(policy, schedule).outcomes
    reloaded_outcomes = runner.run_episodes(deserialize_policy(json.loads(policy_json)), schedule).outcomes
    if not all((original_outcomes[name] == reloaded_outcomes[name]).all() for name in original_outcomes):
        raise TurnlinkError(f"on {game_name}, the policy's outcomes changed after a serialization round trip")
    yield f"On {game_name}, the policy gives the same outcomes after saving and loading"
    if json.dumps(serialize_policy(train_policy(400, 7)[0])) != policy_json:
        raise TurnlinkError(
            f"training on {game_name} is not deterministic: two runs with the same seed returned different policies; "
            "draw random numbers only from arena.rng"
        )
    yield f"On {game_name}, the same seed gives the same policy"
