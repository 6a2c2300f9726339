"""The implementation of `turnlink check`, which tests a simulator against each conformance rule."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import PeerError, ProtocolError, TurnlinkError
from ..protocol.description import Description, Factor
from ..protocol.serialization import Message
from ..protocol.step_data import Columns, State
from ..server.episode_queue import EpisodeQueue
from ..server.simulator_server import SimulatorServer
from ..server.worker import LaunchConfig
from .check_result import CONFORMANCE_RULES, CheckResult
from .message_checks import check_byte_order, iter_unknown_key_warnings
from .tracing import TraceRecorder

_EPISODES_PER_BATCH = 4
_MAX_FACTOR_VALUE_COUNT = 40


class _ConformanceChecker:
    """Runs small batches of episodes on the simulator under test, and compares their traces."""

    def __init__(self, server: SimulatorServer, max_turns: int) -> None:
        self._server = server
        self._max_turns = max_turns
        self._description = server.description
        self._defaults = {name: parameter.default for name, parameter in self._description.parameters.items()}

    def _trace_batch(
        self, parameter_values: dict[str, float], batch_index: int = 0, factors: Columns | None = None
    ) -> list[str]:
        """Run a batch with constant `parameter_values`, and return each episode's trace.

        `batch_index` selects the seeds. If `factors` is given, the batch has a single episode.
        """
        outcome_names = self._description.outcomes
        seeds = np.arange(1 if factors else _EPISODES_PER_BATCH, dtype=np.int32) + 1 + batch_index * _EPISODES_PER_BATCH
        recorder = TraceRecorder(
            self._description, parameter_values, len(seeds), self._max_turns, self._check_unique_ids
        )
        self._server.run_episodes(queue := EpisodeQueue(seeds, factors or {}, recorder, len(outcome_names)))
        for name, outcomes in zip(outcome_names, queue.outcomes, strict=True):
            if name == "success" and not np.isin(outcomes[~np.isnan(outcomes)], (0, 1)).all():
                raise ProtocolError(f"the outcome success must be 0, 1 or missing, not {outcomes.tolist()}", "outcomes")
        return recorder.compute_traces(queue)

    def _check_unique_ids(self, state: State) -> None:
        ids = state.get_column(self._description, "id") if "id" in self._description.columns else np.empty(0)
        if len(set(ids.tolist())) < len(ids):
            unique_ids, counts = np.unique(ids, return_counts=True)
            first_row, second_row = np.flatnonzero(ids == unique_ids[np.argmax(counts)])[:2]
            raise ProtocolError(
                f"the agents in rows {first_row} and {second_row} of an episode have the same id; expected unique ids",
                "ids",
            )

    def _get_parameters_at_fraction(self, fraction: float) -> dict[str, float]:
        """Return the value of each parameter at `fraction` of its range."""
        return {
            name: float(parameter.denormalize_values(np.array(fraction)))
            for name, parameter in self._description.parameters.items()
        }

    def trace_midpoint_batch(self, batch_index: int = 0) -> list[str]:
        """Return the traces of batch `batch_index`, with every parameter at the midpoint of its range."""
        return self._trace_batch(self._get_parameters_at_fraction(0.5), batch_index)

    def check_seed_and_parameters(self, other_process_traces: list[str] | None) -> list[CheckResult]:
        """Check the `seed` and `parameters` rules.

        `other_process_traces` holds the traces of batch 1 from another process, which ran that batch first.
        """
        first_traces = self.trace_midpoint_batch()
        is_reproducible = first_traces == self.trace_midpoint_batch()
        if not self._description.seeded:
            seed_result = CheckResult("seed", None, "the description declares 'seeded': false")
        elif not is_reproducible:
            seed_result = CheckResult("seed", False, "the same seeds and parameters produced different traces")
        elif other_process_traces != self.trace_midpoint_batch(1):
            detail = "the same seeds and parameters produced different traces in a second process"
            seed_result = CheckResult("seed", False, detail)
        elif self._description.uses_seed and len(set(first_traces)) == 1:
            detail = f"{_EPISODES_PER_BATCH} different seeds produced identical traces"
            seed_result = CheckResult("seed", False, f"{detail}; without randomness, declare 'uses_seed': false")
        else:
            seed_result = CheckResult("seed", True)
        if not is_reproducible:
            detail = "episodes are not reproducible, so the effect of a parameter cannot be detected"
            return [seed_result, CheckResult("parameters", None, detail)]
        ineffective_names = ", ".join(name for name in self._description.parameters if self._has_no_effect(name))
        failure_message = ineffective_names and f"episodes were identical at both bounds of {ineffective_names}"
        return [seed_result, CheckResult.from_failure_message("parameters", failure_message)]

    def _has_no_effect(self, parameter_name: str) -> bool:
        """Return whether both bounds of `parameter_name` give equal traces, at three values of other parameters."""
        parameter = self._description.parameters[parameter_name]
        base_settings = self._get_parameters_at_fraction(0.5), self._defaults, self._get_parameters_at_fraction(0.7)
        return all(
            self._trace_batch(base_values | {parameter_name: parameter.low}, batch_index)
            == self._trace_batch(base_values | {parameter_name: parameter.high}, batch_index)
            for batch_index, base_values in enumerate(base_settings)
        )

    def check_factors(self) -> CheckResult:
        """Run one episode for every choice and every finite bound of each factor."""
        test_cases = [
            (name, value)
            for name, factor in self._description.factors.items()
            for value in _get_boundary_values(factor)[:, None]
        ]
        if len(test_cases) > _MAX_FACTOR_VALUE_COUNT:
            detail = (
                f"the factors have {len(test_cases)} choices and bounds, over the limit of {_MAX_FACTOR_VALUE_COUNT}"
            )
            return CheckResult("factors", None, detail)
        for name, value in test_cases:
            try:
                self._trace_batch(self._defaults, factors={name: value})
            except TurnlinkError as error:
                raise ProtocolError(f"with {name} = {value[0]}: {error}", "factors") from None
        return CheckResult("factors", True)


def _get_boundary_values(factor: Factor) -> NDArray[Any]:
    bounds = [bound for bound in (factor.low, factor.high) if math.isfinite(bound)]
    return factor.levels if factor.choices else np.array([int(bound) if factor.whole else bound for bound in bounds])


def check_simulator(
    launch_config: LaunchConfig, deadline: float | None = None, max_turns: int = 10_000
) -> list[CheckResult]:
    """Launch a simulator, and test it against each rule of the protocol.

    Args:
        launch_config: How to start the simulator.
        deadline: The timeout for each of the simulator's messages, in seconds. The default is that of a study.
        max_turns: The number of turns after which an episode is reported as non-terminating.

    Returns:
        One result per rule. An invalid message or a crash aborts the test, and only that failure is returned.
    """
    key_warnings: set[str] = set()

    def inspect_message(message: Message, description: Description) -> None:
        if message["type"] == "hello":
            key_warnings.update(iter_unknown_key_warnings(message["description"]))
        check_byte_order(message, description)

    def start_server() -> SimulatorServer:
        return SimulatorServer(launch_config=launch_config, deadline=deadline, inspect_message=inspect_message)

    other_process_traces = None
    try:
        with start_server() as reference_server:
            if reference_server.description.seeded:
                other_process_traces = _ConformanceChecker(reference_server, max_turns).trace_midpoint_batch(1)
        with start_server() as server:
            checker = _ConformanceChecker(server, max_turns)
            results = [*checker.check_seed_and_parameters(other_process_traces), checker.check_factors()]
    except TurnlinkError as error:
        cause = error.__cause__ if isinstance(error, PeerError) else error
        violated_rule = cause.rule if isinstance(cause, ProtocolError) else "runs"
        return [CheckResult(violated_rule, False, str(error))]
    results.append(CheckResult.from_failure_message("stops", "; ".join(server.shutdown_errors)))
    results.append(CheckResult("description", True, " ".join(sorted(key_warnings))))
    results_by_rule = {result.rule_name: result for result in results}
    return [results_by_rule.get(rule, CheckResult(rule, True)) for rule in CONFORMANCE_RULES]
