"""The fraction of a network's gain that its extracted rules retain: `python extractors.py [METHOD...]`.

The two `tree` methods are scikit-learn trees with twice as many leaves as an extracted list has rules.
"""

import sys
import time
from itertools import product

import numpy as np
from quality import GRID_STUDIES, REPEATS, evaluate_success_rate, load_grid_study, load_or_train, run_in_parallel
from sklearn.tree import DecisionTreeRegressor  # noqa: F401  imported early, so that no method's time includes it

from common import print_table
from turnlink.learner import Arena, RuleList
from turnlink.learner.imitation.dataset import ImitationDataset
from turnlink.learner.imitation.decision_tree import build_identity_features, convert_tree_to_rules, fit_tree
from turnlink.learner.imitation.targets import encode_targets
from turnlink.learner.optimization.selection import rank_by_successive_halving
from turnlink.workflows import extract
from turnlink.workflows.config.cases import draw_training_cases
from turnlink.workflows.execution.connection import open_episode_runner

TREE_ITERATION_COUNTS = {"tree, fitted once": 1, "tree, refitted": 10}
DEFAULT_METHODS = ("distil", *TREE_ITERATION_COUNTS, "boolean", "via", "rulex", "c-net")


def fit_reference_tree(study, network, repeat, iteration_count):
    """Fit `iteration_count` trees of 16 leaves to `network`, and return the best on validation cases as a rule list.

    As in VIPER, each iteration adds the latest tree's own turns to the dataset.
    """
    with open_episode_runner(study, "tree", 0) as runner:
        cases = draw_training_cases(study, runner.coupling.description, repeat)[-1]
        arena = Arena(runner, network.signature, study.extraction_budget, np.random.default_rng(repeat), *cases)
        dataset = ImitationDataset(network, arena)
        signature = dataset.signature
        members = []
        for _ in range(iteration_count):
            targets = encode_targets(signature, dataset.turns.outputs)
            tree = fit_tree(signature, dataset.turns.inputs.T, targets, max_leaves=16)
            members.append(convert_tree_to_rules(tree, build_identity_features(signature)))
            dataset.collect_turns(RuleList(signature, members[-1:]))
        population = RuleList(signature, members)
        return population.select(
            rank_by_successive_halving(arena, population, arena.remaining, use_validation_cases=True)[:1]
        )


def measure_extractor(method, study_name, repeat):
    """Return the success rates of the rules, the network and `fixed`, then the rule count and the CPU seconds."""
    study = load_grid_study(study_name)
    network_run = load_or_train(study, "adaptive", repeat)
    fixed_run = load_or_train(study, "fixed", repeat)
    start_time = time.process_time()
    if method in TREE_ITERATION_COUNTS:
        rule_list = fit_reference_tree(study, network_run.policy, repeat, TREE_ITERATION_COUNTS[method])
    else:
        rule_list = extract(study, network_run.policy, method, repeat).policy
    cpu_seconds = time.process_time() - start_time
    success_rate = evaluate_success_rate(study, rule_list, repeat)
    return success_rate, network_run.success_rate, fixed_run.success_rate, len(rule_list.rules), cpu_seconds


def main():
    methods = sys.argv[1:] or DEFAULT_METHODS
    results = run_in_parallel(measure_extractor, product(methods, GRID_STUDIES, REPEATS))
    rows = []
    for method in methods:
        # Indexed [study, repeat, metric].
        metrics = np.array([[results[method, name, repeat] for repeat in REPEATS] for name in GRID_STUDIES])
        cells = [
            f"{rule_rate:.2f} ({(rule_rate - fixed_rate) / (network_rate - fixed_rate):.0%})"
            for rule_rate, network_rate, fixed_rate, _, _ in metrics.mean(axis=1)
        ]
        *_, rule_counts, cpu_seconds = metrics.T
        rows.append((method, *cells, f"{rule_counts.mean():.1f}", f"{cpu_seconds.max():.0f}"))
    print_table(("method", *GRID_STUDIES, "rules", "max CPU s"), rows)


if __name__ == "__main__":
    main()
