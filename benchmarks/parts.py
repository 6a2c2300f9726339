"""Wall seconds of each learner, view and extractor through the Python API.

In parentheses is the ratio to the time spent in the simulator, which is a lower bound for any method.
"""

import logging

from common import print_table, profile_simulator
from turnlink.common.plugins import list_plugin_names
from turnlink.workflows import extract, load_study, train

BUDGETS = {"ambush": 4000, "valley": 400}  # 20 and 200 agents: no learner was tuned for either size
LEARNERS = {
    name: {"method": name} for name in list_plugin_names("method") if name not in ("fixed", "random", "sb3", "tune")
}
LEARNERS |= {f"strategy, {view} view": {"method": "strategy", "view": view} for view in ("team", "features")}


def profile_call(function, *arguments):
    """Call `function`, and return a table cell with its wall seconds and their ratio to the simulator's."""
    with profile_simulator() as profile:
        function(*arguments)
    return f"{profile.total_seconds:.1f} ({profile.total_seconds / profile.simulator_seconds:.1f})"


def load_benchmark_study(name, budget):
    overrides = {"budget": budget, "rule_episodes": budget, "coupling": "in-process", "adapt": ["r", "alpha", "tau"]}
    return load_study(name, overrides | {"learners": LEARNERS})


def warm_up():
    """Load the libraries and the compiled kernels, so that no measurement includes them."""
    for study_name in BUDGETS:
        study = load_benchmark_study(study_name, 40)
        policies = {learner_name: train(study, learner_name) for learner_name in LEARNERS}
        extract(study, policies["mlp"], "via")


def main():
    logging.disable()
    warm_up()
    studies = [load_benchmark_study(name, budget) for name, budget in BUDGETS.items()]
    header = [f"{name}, {budget:,} episodes" for name, budget in BUDGETS.items()]
    learner_rows = (
        (learner_name, *(profile_call(train, study, learner_name) for study in studies))
        for learner_name in studies[0].trained_learners
    )
    print_table(("learner", *header), learner_rows)
    study_networks = [(study, train(study, "mlp")) for study in studies]
    extractor_rows = (
        (method, *(profile_call(extract, study, network, method) for study, network in study_networks))
        for method in list_plugin_names("extractor")
        if method != "edit"  # it requires typed rules to start from
    )
    print_table(("extractor", *header), extractor_rows)


if __name__ == "__main__":
    main()
