"""The results of the shared shop study, with an added controller that usually wins but has rare large losses."""

import numpy as np

from turnlink.workflows import result_paths
from turnlink.workflows.analysis.result_store import ResultStore
from turnlink.workflows.analysis.study_results import StudyResults
from turnlink.workflows.pipeline.result_loading import load_finished_study

WIN_RATE = 0.71


class _ControllerStore(ResultStore):
    """A store in which the policy `mine` has the test result `mine_result`, and otherwise the files of `untuned`."""

    def __init__(self, store, mine_result):
        super().__init__(lambda path: store._resolve_path(path.replace("/mine-", "/untuned-")), store._stored_paths)
        self._result_cache[result_paths.format_path(result_paths.EVALUATION, "mine", 1)] = mine_result


def load_rare_loss_results(output_directory, controller_path):
    """Add the controller `mine`, which has a quarter of the median cost of `adaptive` but the highest mean cost."""
    results = load_finished_study(output_directory)
    costs = results.get_outcome_values("adaptive")[0]
    # It loses in the episodes with the highest costs, so its median is that of the episodes that it wins.
    loss_mask = costs.argsort().argsort() >= round(WIN_RATE * len(costs))
    mine_costs = np.where(loss_mask, 40 * costs, costs / 4)
    controller_path.write_text("def decide(stock):\n    return 4\n", encoding="utf-8")
    study = results.study.model_copy(update={"baselines": {"mine": f"{controller_path}:decide"}})
    outcomes = {"cost": mine_costs.tolist(), "missed": loss_mask.tolist()}
    return StudyResults(study, _ControllerStore(results.store, {"outcomes": outcomes}))
