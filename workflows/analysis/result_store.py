"""Read access to the files that a study's jobs wrote."""

from collections.abc import Callable, Container
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ...common.storage import read_json
from ...learner.trajectories.schedule import Schedule
from .. import result_paths
from ..result_paths import format_path, get_arrays_path
from ..tables import convert_columns_to_arrays

if TYPE_CHECKING:
    from ...learner.rollout.recording import Recording


class PolicyRef(NamedTuple):
    """A reference to the policy of one repeat, or to a rule set extracted from it.

    Attributes:
        name: The policy's name in the study.
        repeat: The 1-based repeat number.
        method: The name of the rule extractor, or "" for the policy itself.
    """

    name: str
    repeat: int
    method: str = ""

    @property
    def label(self) -> str:
        """The display name, which omits the repeat."""
        return f"{self.name}, as rules by {self.method}" if self.method else self.name


class ResultStore:
    """A reader of job results, with one method for each kind of file in `result_paths`.

    The `get_` methods cache what they return, so callers must not modify it. The `load_` methods read on every call.

    Args:
        resolve_path: Maps a result's path, relative to the output directory, to the file that holds its content.
        stored_paths: The relative paths of the results that exist.
    """

    def __init__(self, resolve_path: Callable[[str], Path], stored_paths: Container[str]) -> None:
        self._resolve_path = resolve_path
        self._stored_paths = stored_paths
        self._result_cache: dict[str, dict[str, Any]] = {}
        self._policy_cache: dict[str, dict[str, Any]] = {}
        self._outcome_cache: dict[PolicyRef, dict[str, Float64Array]] = {}

    def get_simulator_probe(self) -> dict[str, Any]:
        """Return the simulator's description and the results of the seed and determinism checks."""
        return self._get_result(result_paths.SIMULATOR)

    def get_field_documentation(self) -> dict[str, Any]:
        """Return the `about` and `meanings` keys of the simulator's description, or {} if none were stored."""
        return self._get_optional_result(result_paths.FIELD_DOCUMENTATION)

    def load_test_schedule(self, repeat_number: int) -> Schedule:
        """Load the seeds and factor values of the test episodes of `repeat_number`."""
        cases = self._read_result(format_path(result_paths.TEST_CASES, repeat_number=repeat_number))
        return Schedule(np.array(cases["seeds"], np.int32), convert_columns_to_arrays(cases["factors"]))

    def get_training_history(self, policy_name: str, repeat_number: int) -> dict[str, Any]:
        """Return the learning curve, episode count and notes of one training run."""
        return self._get_result(format_path(result_paths.TRAINING_HISTORY, policy_name, repeat_number))

    def get_baseline_selection(self, repeat_number: int) -> dict[str, Any]:
        """Return the episode and failure counts of the selection of `fixed` in `repeat_number`."""
        return self._get_result(format_path(result_paths.BASELINE_SELECTION, repeat_number=repeat_number))

    def has_test_result(self, policy_ref: PolicyRef) -> bool:
        return _get_test_result_path(policy_ref) in self._stored_paths

    def get_test_result(self, policy_ref: PolicyRef) -> dict[str, Any]:
        """Return the result of the job that evaluated a policy, or that extracted and evaluated its rules."""
        return self._get_result(_get_test_result_path(policy_ref))

    def get_test_outcomes(self, policy_ref: PolicyRef) -> dict[str, Float64Array]:
        """Return each outcome's value in each test episode, with NaN for a missing value."""
        if policy_ref not in self._outcome_cache:
            columns = self.get_test_result(policy_ref)["outcomes"]
            self._outcome_cache[policy_ref] = {name: np.array(column, np.float64) for name, column in columns.items()}
        return self._outcome_cache[policy_ref]

    def get_policy_dict(self, policy_ref: PolicyRef) -> dict[str, Any]:
        """Return a trained policy or an extracted rule set in serialized form."""
        if policy_ref.method:
            return dict(self.get_test_result(policy_ref)["policy"])
        path = format_path(result_paths.POLICY, *policy_ref)
        if path not in self._policy_cache:
            self._policy_cache[path] = self._read_policy(path)
        return self._policy_cache[path]

    def has_recording(self, policy_ref: PolicyRef) -> bool:
        return get_arrays_path(_get_test_result_path(policy_ref)) in self._stored_paths

    def load_recording(self, policy_ref: PolicyRef) -> Recording:
        """Load the recording of the first test episodes. Use `has_recording` to check that it exists."""
        return self._load_recording(_get_test_result_path(policy_ref))

    def load_worst_episodes(self, policy_ref: PolicyRef) -> Recording:
        """Load the recording of the worst test episodes, which exists if the test result has `worst_episodes`."""
        from ...learner.rollout.recording import Recording

        return Recording.load(self._resolve_path(format_path(result_paths.WORST_EPISODES, *policy_ref)))

    def get_sobol_results(self) -> dict[str, Any]:
        """Return the output of `SensitivityAnalysis.to_dict`, or {} if the `compare` step has not stored it."""
        return self._get_optional_result(result_paths.SOBOL_INDICES)

    def get_pareto_front(self, policy_name: str, repeat_number: int) -> list[dict[str, Any]]:
        """Return the members of a Pareto front, as evaluated by the `test_front` step."""
        return list(self._get_result(format_path(result_paths.PARETO_FRONT, policy_name, repeat_number))["members"])

    def load_front_member_dict(self, front_member: dict[str, Any]) -> dict[str, Any]:
        """Load the policy of `front_member`, an item of `get_pareto_front`, in serialized form."""
        return self._read_policy(front_member["file"])

    def get_worst_case_result(self, policy_name: str, repeat_number: int) -> dict[str, Any]:
        """Return a policy's test outcomes against each opponent, and which opponent is the best response."""
        return self._get_result(format_path(result_paths.WORST_CASE, policy_name, repeat_number))

    def load_best_response_dict(self, policy_name: str, repeat_number: int) -> dict[str, Any]:
        """Load the opponent behind a policy's worst case, in serialized form."""
        return self._read_policy(format_path(result_paths.STRONGEST_OPPONENT, policy_name, repeat_number))

    def load_worst_case_recording(self, policy_name: str) -> Recording:
        """Load the first test episodes of repeat 1 against the policy's best response."""
        return self._load_recording(format_path(result_paths.WORST_CASE, policy_name, 1))

    def get_final_opponent_result(self, policy_name: str, repeat_number: int) -> dict[str, Any]:
        """Return the evaluation of a double oracle run's final policy and final opponent."""
        return self._get_result(format_path(result_paths.FINAL_PAIR, policy_name, repeat_number))

    def load_final_opponent_recording(self, policy_name: str) -> Recording:
        """Load the first test episodes of repeat 1 against the policy's final opponent."""
        return self._load_recording(format_path(result_paths.FINAL_PAIR, policy_name, 1))

    def get_opponent_extraction(self, policy_name: str, extractor_name: str) -> dict[str, Any]:
        """Return the rules that `extractor_name` extracted from the policy's best response in repeat 1."""
        return self._get_result(format_path(result_paths.OPPONENT_EXTRACTION, policy_name, 1, extractor_name))

    def _get_result(self, path: str) -> dict[str, Any]:
        if path not in self._result_cache:
            self._result_cache[path] = self._read_result(path)
        return self._result_cache[path]

    def _get_optional_result(self, path: str) -> dict[str, Any]:
        return self._get_result(path) if path in self._stored_paths else {}

    def _read_result(self, path: str) -> dict[str, Any]:
        return dict(read_json(self._resolve_path(path), "results")["result"])

    def _read_policy(self, path: str) -> dict[str, Any]:
        return read_json(self._resolve_path(path), "policy")

    def _load_recording(self, result_path: str) -> Recording:
        from ...learner.rollout.recording import Recording

        return Recording.load(self._resolve_path(get_arrays_path(result_path)))


def _get_test_result_path(policy_ref: PolicyRef) -> str:
    return format_path(result_paths.EXTRACTION if policy_ref.method else result_paths.EVALUATION, *policy_ref)
