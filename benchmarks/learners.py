"""Test success rates of the learners: `python learners.py [default | peers | methods | quadrants]...`."""

from itertools import product
from pathlib import Path

import numpy as np
from quality import (
    ENEMY_WEIGHT_STUDIES,
    GRID_STUDIES,
    REPEATS,
    evaluate_success_rate,
    load_grid_study,
    load_or_train,
    run_in_parallel,
)

from common import print_table, select_benchmarks
from turnlink.learner import Constant

PEERS_PATH = Path(__file__).with_name("peers.py")
LEARNERS = {
    "report": {"method": "pareto-de", "view": "team"},
    "team-strategy": {"method": "strategy", "view": "team"},
    "cma": {"method": f"{PEERS_PATH}:CmaEsMethod"},
    "nsga2": {"method": f"{PEERS_PATH}:Nsga2Method"},
    **{name: {"method": name} for name in ("q-learning", "emas", "specialists")},
    **{name: {"method": name, "teacher": "adaptive"} for name in ("tree", "mlp", "hmm")},
}
HALF_BUDGET_LABEL = "adaptive, half the budget"
COMPARISONS = {  # the studies, learners and repeats of each table
    "default": ([*GRID_STUDIES, *ENEMY_WEIGHT_STUDIES], ["adaptive"], REPEATS),
    "peers": (GRID_STUDIES, ["cma", "nsga2", HALF_BUDGET_LABEL], REPEATS),
    "methods": (
        GRID_STUDIES,
        ["untuned", "fixed", "adaptive", "specialists", "report", "tree", "mlp", "hmm", "q-learning", "emas"],
        [1],
    ),
    "quadrants": (["quadrants"], ["untuned", "fixed", "report", "team-strategy", "adaptive"], REPEATS),
}


def measure_learner(learner_name, study_name, repeat):
    """Return the test success rate and the CPU seconds of training."""
    if learner_name == "untuned":
        return evaluate_success_rate(load_grid_study(study_name), Constant(), repeat), 0
    if learner_name == HALF_BUDGET_LABEL:
        run = load_or_train(load_grid_study(study_name, budget=30_000), "adaptive", repeat)
    else:
        budget = 6000 if learner_name == "emas" else 60_000  # emas is slow on the grid, where it has hundreds of rules
        run = load_or_train(load_grid_study(study_name, LEARNERS, budget=budget), learner_name, repeat)
    return run.success_rate, run.cpu_seconds


def compare_learners(study_names, learner_names, repeats):
    results = run_in_parallel(measure_learner, product(learner_names, study_names, repeats))
    rows = []
    for learner_name in learner_names:
        metrics = np.array([[results[learner_name, name, repeat] for repeat in repeats] for name in study_names])
        success_rates, cpu_seconds = metrics.mean(axis=1).T
        rows.append((learner_name, *(f"{rate:.3f}" for rate in success_rates), f"{cpu_seconds.mean():.0f}"))
    print_table(("learner", *study_names, "CPU s"), rows)


def main():
    for comparison in select_benchmarks(COMPARISONS):
        compare_learners(*comparison)


if __name__ == "__main__":
    main()
