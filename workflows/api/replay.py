"""`turnlink replay`: rerun one row of a study's episodes.csv and show it in the viewer."""

from pathlib import Path

import numpy as np

from ...bridge.errors import TurnlinkError
from ...learner.rollout.recording import Recording
from ..analysis.study_results import StudyResults
from ..config.factories import trust_study_controllers
from ..execution.connection import open_episode_runner
from ..pipeline.result_loading import load_finished_study
from ..report.viewer.payload import render_replay_page


def replay(directory: Path | str, row: int) -> str:
    """Rerun one test episode of a finished study, and return an HTML page that shows it.

    The page shows the row's policy and its rule sets beside the baseline, on the same case and seed. For a row of
    `fixed`, it shows the main learner (or `untuned`, if there is none) beside the baseline.

    Args:
        directory: The study's output directory.
        row: The row of episodes.csv, counted from 1 without the header.

    Raises:
        TurnlinkError: If `row` is out of range, or if the simulator does not reproduce the episode.
    """
    results = load_finished_study(Path(directory))
    policy_name, repeat, case_index = _locate_episode_row(results, row)
    study = results.study
    if not results.is_paired:
        raise TurnlinkError(
            f"cannot replay row {row}: the simulator {results.description.name!r} is not reproducible from a seed; "
            "see the recorded episodes in report.html"
        )
    compared_name = policy_name if policy_name != "fixed" else study.main_learner or "untuned"
    schedule = results.test_schedules[repeat].select_rows([case_index])
    trust_study_controllers(study)
    runs = {}
    with open_episode_runner(study, "replay", 0) as runner:
        for policy_ref in results.get_policy_refs(repeat, [compared_name]):
            policy = results.load_policy(policy_ref)
            recording = Recording.from_rollout(runner, policy, schedule, "sample")
            stored_outcomes = results.store.get_test_outcomes(policy_ref)
            expected_values = [values[case_index : case_index + 1] for values in stored_outcomes.values()]
            actual_values = [recording.outcomes[outcome] for outcome in stored_outcomes]
            if not np.array_equal(expected_values, actual_values, equal_nan=True):
                raise TurnlinkError(
                    f"the outcomes of {policy_ref.label!r} in the case of row {row} differ from those in the study; "
                    "expected the same simulator version and the same outcomes for the same seed"
                )
            runs[policy_ref.label] = policy, recording
    labels = [f"{policy_name}, repeat {repeat}, case {case_index + 1}"]
    return render_replay_page(study, runs, results.objective.measure, labels)


def _locate_episode_row(results: StudyResults, row_number: int) -> tuple[str, int, int]:
    """Return the policy name, repeat and case index of the 1-based `row_number` of episodes.csv."""
    repeat_count = results.study.repeats
    row_count = len(results.policy_names) * repeat_count * results.test_episode_count
    if not 1 <= row_number <= row_count:
        raise TurnlinkError(
            f"row {row_number} of episodes.csv is out of range; expected 1 to {row_count:,}, excluding the header"
        )
    run_index, case_index = divmod(row_number - 1, results.test_episode_count)
    return results.policy_names[run_index // repeat_count], run_index % repeat_count + 1, case_index
