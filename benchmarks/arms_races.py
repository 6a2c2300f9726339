"""Exploitability of the policies that double oracle training finds.

Usage:
    python arms_races.py grid [STUDY...] [REPEAT...]
    python arms_races.py games [REPEAT...]
"""

import json
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
from quality import REPEATS, cache_on_disk, load_grid_study, run_in_parallel, run_test_episodes

from common import print_table
from tests.support.paths import SIMULATORS
from tests.support.simulators.matrix_games import GAMES
from turnlink.learner import Constant
from turnlink.learner.multi_agent.payoff_matrix import LEARNER_SIDE, OPPONENT_SIDE
from turnlink.workflows import load_study
from turnlink.workflows.config.cases import build_test_schedule, draw_training_cases
from turnlink.workflows.config.sides import build_two_sided_study
from turnlink.workflows.execution.connection import open_episode_runner
from turnlink.workflows.execution.double_oracle import DoubleOracle, train_by_double_oracle

GAME_BUDGET = 6000
GAME_TEST_EPISODES = 10_000


@cache_on_disk
def measure_grid_exploitability(study_name, repeat):
    """Return the table cells of one double oracle run. All success rates are on the test episodes.

    The reported worst case is selected as in a study, with three new best responses. Three more serve to check it.
    """
    study = load_grid_study(study_name, opponent={})
    start_time = time.process_time()
    with open_episode_runner(build_two_sided_study(study), study_name, 0) as runner:
        description = runner.coupling.description
        cases = draw_training_cases(study, description, repeat)
        oracle = DoubleOracle(study, repeat, runner, cases)
        test_schedule = build_test_schedule(study, description, repeat)
        (our_policy, history, _), opponent_policy, _ = train_by_double_oracle(study, "adaptive", repeat, runner, cases)
        cpu_seconds = time.process_time() - start_time

        def evaluate_against(opponent, policy=our_policy, schedule=test_schedule):
            return oracle.compute_payoffs(policy, opponent, schedule)[LEARNER_SIDE].mean()

        exploiters = [
            oracle.train_best_response(OPPONENT_SIDE, "adaptive", our_policy, f"fresh {number}").policy
            for number in range(1, 7)
        ]
        validation_budget = study.get_worst_case_budget(len(test_schedule.seeds))
        validation_schedule = oracle.sample_validation_schedule(validation_budget, "worst case")
        strongest_opponent = min(
            [*exploiters[:3], opponent_policy, Constant()],
            key=lambda opponent: evaluate_against(opponent, schedule=validation_schedule),
        )
        reported_worst_case = evaluate_against(strongest_opponent)
        equilibrium_value = evaluate_against(opponent_policy)
        held_out_worst_case = min(map(evaluate_against, exploiters[3:]))
        our_response = oracle.train_best_response(LEARNER_SIDE, "adaptive", opponent_policy, "fresh").policy
        our_gain = evaluate_against(opponent_policy, policy=our_response) - equilibrium_value
        default_opponent_value = evaluate_against(Constant())
    opponent_gain = equilibrium_value - held_out_worst_case
    metrics = (
        default_opponent_value,
        equilibrium_value,
        reported_worst_case,
        held_out_worst_case,
        opponent_gain,
        our_gain,
    )
    round_count = history["arms_race"]["steps"][-1]["round"]
    return [round_count, *(f"{metric:.3f}" for metric in metrics), f"{cpu_seconds:.0f}"]


def benchmark_grid(*arguments):
    study_names = [argument for argument in arguments if not argument.isdigit()] or ["assault", "standoff", "crossing"]
    repeats = [int(argument) for argument in arguments if argument.isdigit()] or REPEATS
    results = run_in_parallel(measure_grid_exploitability, product(study_names, repeats))
    header = (
        "study",
        "repeat",
        "rounds",
        "default opponent",
        "final pair",
        "reported worst case",
        "held-out best responses",
        "opponent's gain",
        "our gain",
        "CPU s",
    )
    print_table(header, ([*task, *cells] for task, cells in results.items()))


def measure_equilibrium_error(game_name, repeat):
    """Return the errors of the final pair's value, worst case and move probabilities, against the exact equilibrium."""
    payoffs, game_value, *exact_strategies = GAMES[game_name]
    settings = {
        "simulator": {"command": [sys.executable, str(SIMULATORS / "matrix_games.py"), game_name]},
        "budget": GAME_BUDGET,
        "opponent": {"learning": [1]},
    }
    with tempfile.TemporaryDirectory() as directory:
        study_path = Path(directory, "study.json")
        study_path.write_text(json.dumps(settings), encoding="utf-8")
        study = load_study(study_path, {"test_episodes": GAME_TEST_EPISODES})
        with open_episode_runner(study, game_name, 0) as runner:
            cases = draw_training_cases(study, runner.coupling.description, repeat)
            oracle = DoubleOracle(study, repeat, runner, cases)
            training_result, opponent_policy, _ = train_by_double_oracle(study, "adaptive", repeat, runner, cases)
            our_runner = oracle.create_runner(LEARNER_SIDE, opponent_policy)
            outcomes = run_test_episodes(study, our_runner, training_result.policy, repeat)
    strategies = [
        np.bincount(outcomes[side].astype(int), minlength=len(payoffs)) / GAME_TEST_EPISODES
        for side in ("ours", "theirs")
    ]
    worst_case_value = (strategies[LEARNER_SIDE] @ np.array(payoffs)).min()
    errors = (
        abs(outcomes["success"].mean() - game_value),
        game_value - worst_case_value,
        np.abs(np.subtract(strategies, exact_strategies)).max(),
    )
    return [f"{error:.3f}" for error in errors]


def benchmark_games(*arguments):
    repeats = list(map(int, arguments)) or REPEATS
    results = run_in_parallel(measure_equilibrium_error, product(("penalty", "rock"), repeats))
    header = ("game", "repeat", "value error", "worst-case error", "max probability error")
    print_table(header, ([*task, *cells] for task, cells in results.items()))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["grid", *arguments]:
            benchmark_grid(*arguments)
        case ["games", *arguments]:
            benchmark_games(*arguments)
        case _:
            sys.exit(__doc__)
