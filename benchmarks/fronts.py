"""Multi-objective and constrained training, on test cases: `python fronts.py [hypervolume | constraints | peer]...`.

`hypervolume` compares the default learner's Pareto front with NSGA-II's. `constraints` counts the runs that satisfy
a constraint. `peer` compares settings of NSGA-II, on a repeat that no other table uses.
Results are cached in results/benchmarks.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from quality import REPEATS, cache_on_disk, load_grid_study, run_in_parallel, run_test_episodes, train_learner

from common import print_table, select_benchmarks
from turnlink.learner import Arena, Network, Scaling, pilot
from turnlink.learner.methods.evolution_strategy import compute_hidden_unit_count
from turnlink.learner.policies.serialization import deserialize_policy
from turnlink.learner.training.arena import build_signature
from turnlink.workflows.config.adapted_parameters import get_adapted_parameters
from turnlink.workflows.config.cases import create_rng, draw_training_cases
from turnlink.workflows.config.factories import build_objective
from turnlink.workflows.execution.connection import open_episode_runner

FRONT_STUDIES = ("assault", "crossing")
FRONT_BUDGET = 60_000
OBJECTIVES = ["success", "blue_alive"]
IDEAL_POINT = np.array([1, 12])  # every episode won without casualties, which has hypervolume 1 from the origin
TUNING_REPEAT = 11

CONSTRAINED_PROBLEMS = {  # the objective and the constraint of each study
    "assault": ("blue_alive", "success >= 0.7"),
    "crossing": ("blue_alive", "success >= 0.7"),
    "standoff": ("success", "blue_alive >= 11.3"),
    "breakthrough": ("success", "blue_alive >= 3"),
}
CONSTRAINED_BUDGET = 20_000
CONSTRAINED_REPEATS = range(1, 11)


class Nsga2Config(NamedTuple):
    population_size: int = 50
    episodes_per_candidate: int = 30
    weight_bound: float = 5


NSGA2_CONFIGS = (Nsga2Config(), Nsga2Config(50, 15), Nsga2Config(24, 60), Nsga2Config(100, 15), Nsga2Config(50, 30, 2))


def compute_hypervolume(front):
    """Return the hypervolume of `front`, indexed [policy, objective], as a fraction of that of `IDEAL_POINT`."""
    from pymoo.indicators.hv import HV

    return float(HV(ref_point=np.zeros(len(OBJECTIVES)))(-np.array(front) / IDEAL_POINT))


def evaluate_front(study, runner, policies, repeat):
    """Return the test means of `policies`, indexed [policy, objective]."""
    policy_outcomes = (run_test_episodes(study, runner, policy, repeat) for policy in policies)
    return [[outcomes[objective].mean() for objective in OBJECTIVES] for outcomes in policy_outcomes]


@cache_on_disk
def measure_turnlink_front(study_name, learner_name, repeat):
    study = load_grid_study(study_name, {"report": {"method": "pareto-de"}}, tradeoff=OBJECTIVES, budget=FRONT_BUDGET)
    with open_episode_runner(study, learner_name, 0) as runner:
        front = train_learner(study, runner, learner_name, repeat).history["front"]
        return evaluate_front(study, runner, [deserialize_policy(member["policy"]) for member in front], repeat)


@cache_on_disk
def measure_nsga2_front(study_name, config, repeat):
    """Run NSGA-II with twice turnlink's budget, all spent on search, and return the test means of its final population.

    Testing the whole population can only increase its hypervolume.
    """
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.core.problem import Problem

    population_size, episode_count, weight_bound = config
    study = load_grid_study(study_name, tradeoff=OBJECTIVES, budget=FRONT_BUDGET)
    with open_episode_runner(study, "nsga2", 0) as runner:
        description = runner.coupling.description
        signature = build_signature(description, get_adapted_parameters(study, description), None)
        cases = draw_training_cases(study, description, repeat)[-1]
        rng = create_rng(study, repeat, "training", "nsga2")
        arena = Arena(runner, signature, 2 * study.budget, rng, *cases, build_objective(study, description))
        scaling = Scaling.of(pilot(arena, signature).turns.inputs)
        hidden_unit_count = compute_hidden_unit_count(signature, study.budget)
        weight_count = Network.weight_count(signature, hidden_unit_count)
        problem = Problem(n_var=weight_count, n_obj=len(OBJECTIVES), xl=-weight_bound, xu=weight_bound)
        optimizer = NSGA2(pop_size=population_size)
        optimizer.setup(problem, seed=int(rng.integers(2**31)))
        while arena.remaining >= population_size * episode_count:
            population = optimizer.ask()
            networks = Network.from_vectors(signature, scaling, hidden_unit_count, population.get("X"))
            # Common random numbers: every candidate runs the same episodes.
            member_indices, episode_indices = np.divmod(np.arange(len(networks) * episode_count), episode_count)
            outcomes = arena.play(networks, arena.draw(episode_count).take(episode_indices), member_indices).outcomes
            means = [outcomes[objective].reshape(len(networks), -1).mean(axis=1) for objective in OBJECTIVES]
            optimizer.tell(population.set("F", -np.column_stack(means)))
        networks = Network.from_vectors(signature, scaling, hidden_unit_count, optimizer.pop.get("X"))
        return evaluate_front(study, runner, [networks.select([index]) for index in range(len(networks))], repeat)


@cache_on_disk
def measure_constrained_training(study_name, learner_name, repeat):
    """Return whether training reported feasibility, then the test objective, slack and standard error of the slack."""
    objective, constraint = CONSTRAINED_PROBLEMS[study_name]
    study = load_grid_study(study_name, objective=objective, constraints=[constraint], budget=CONSTRAINED_BUDGET)
    with open_episode_runner(study, learner_name, 0) as runner:
        result = train_learner(study, runner, learner_name, repeat)
        outcomes = run_test_episodes(study, runner, result.policy, repeat)
        slack = build_objective(study, runner.coupling.description).constraints[0].compute_slack(outcomes)
    standard_error = slack.std() / len(slack) ** 0.5
    return [result.history["within_bounds"], outcomes[objective].mean(), slack.mean(), standard_error]


def benchmark_hypervolume():
    learner_names = ("fixed", "report", "adaptive")
    fronts = run_in_parallel(measure_turnlink_front, product(FRONT_STUDIES, learner_names, REPEATS))
    fronts |= run_in_parallel(measure_nsga2_front, product(FRONT_STUDIES, [Nsga2Config()], REPEATS))
    labels = {name: name for name in learner_names} | {Nsga2Config(): "NSGA-II, twice the episodes"}
    rows = []
    for learner, label in labels.items():
        cells = []
        for study_name in FRONT_STUDIES:
            hypervolumes = [compute_hypervolume(fronts[study_name, learner, repeat]) for repeat in REPEATS]
            cells.append(f"{np.mean(hypervolumes):.3f} ({min(hypervolumes):.3f} to {max(hypervolumes):.3f})")
        rows.append((label, *cells))
    print_table(("learner", *FRONT_STUDIES), rows)


def benchmark_constraints():
    learner_names = ("fixed", "adaptive")
    tasks = product(CONSTRAINED_PROBLEMS, learner_names, CONSTRAINED_REPEATS)
    results = run_in_parallel(measure_constrained_training, tasks)
    rows = []
    for study_name, learner_name in product(CONSTRAINED_PROBLEMS, learner_names):
        metrics = np.array([results[study_name, learner_name, repeat] for repeat in CONSTRAINED_REPEATS], float)
        feasible_mask, objective_means, slacks, standard_errors = metrics.T
        run_counts = [int(mask.sum()) for mask in (feasible_mask, slacks >= 0, slacks >= -1.96 * standard_errors)]
        mean_cells = f"{slacks.mean():+.3f}", f"{objective_means.mean():.3f}"
        rows.append((study_name, *CONSTRAINED_PROBLEMS[study_name], learner_name, *run_counts, *mean_cells))
    count_header = ("feasible in training", "feasible in test", "within error")
    print_table(("study", "objective", "constraint", "policy", *count_header, "slack", "mean"), rows)


def benchmark_nsga2_configs():
    fronts = run_in_parallel(measure_nsga2_front, product(FRONT_STUDIES, NSGA2_CONFIGS, [TUNING_REPEAT]))
    rows = [
        (*config, *(f"{compute_hypervolume(fronts[name, config, TUNING_REPEAT]):.3f}" for name in FRONT_STUDIES))
        for config in NSGA2_CONFIGS
    ]
    print_table((*Nsga2Config._fields, *FRONT_STUDIES), rows)


def main():
    benchmarks = {
        "hypervolume": benchmark_hypervolume,
        "constraints": benchmark_constraints,
        "peer": benchmark_nsga2_configs,
    }
    for benchmark in select_benchmarks(benchmarks):
        benchmark()


if __name__ == "__main__":
    main()
