"""Handling of episodes that crash, hang or lack an outcome."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ...bridge.conformance.tracing import ABANDONED_TRACE, trace_episodes
from ...bridge.errors import PeerError, TurnlinkError
from ...bridge.expressions import Expression
from ...bridge.protocol.step_data import Float64Array
from ...bridge.server.coupling import Coupling
from ..trajectories.schedule import Schedule, sample_seeds

_PROBE_EPISODE_COUNT = 6  # each is run twice to test for determinism
_ON_FAILURE_HINT = "To continue, set the outcomes of failed episodes in the study, as in `on_failure: {%s}`"


@dataclass
class FailureHandler:
    """The failure settings of a run, and its failure counts.

    Attributes:
        fallback_outcomes: The outcomes of a failed episode (the study's `on_failure`). If None, a failure is an error.
        required_outcomes: The names of the outcomes that must not be NaN.
        retried_count: The number of episodes that were run more than once.
        failed_count: The number of episodes that were given fallback outcomes.
        is_deterministic: Whether the simulator repeats an episode from its seed, or None if not yet tested.
        derived_expressions: Expressions of outcomes, each added as an outcome that is named by its text.
    """

    fallback_outcomes: Mapping[str, float] | None = None
    required_outcomes: tuple[str, ...] = ()
    retried_count: int = 0
    failed_count: int = 0
    is_deterministic: bool | None = None
    derived_expressions: tuple[Expression, ...] = ()

    def get_failure_outcomes(self, outcome_names: tuple[str, ...], error_message: str) -> Float64Array:
        """Return the fallback value (or NaN) of each outcome. Without fallbacks, raise PeerError(`error_message`)."""
        if self.fallback_outcomes is None:
            hint = _ON_FAILURE_HINT % ", ".join(f"{name}: ..." for name in self.required_outcomes)
            raise PeerError(error_message + (f"\n{hint}" if self.required_outcomes else ""))
        return np.array([self.fallback_outcomes.get(name, np.nan) for name in outcome_names])

    def get_fallback_value(self, outcome_name: str, episode_label: str) -> float:
        """Return the fallback for a missing required outcome, or raise TurnlinkError that names `episode_label`."""
        if self.fallback_outcomes is None or outcome_name not in self.fallback_outcomes:
            hint = _ON_FAILURE_HINT % f"{outcome_name}: ..."
            raise TurnlinkError(f"{episode_label} is missing the required outcome {outcome_name}. {hint}")
        return self.fallback_outcomes[outcome_name]

    def compute_derived_outcomes(
        self, outcomes: Mapping[str, Float64Array], describe_episode: Callable[[int], str]
    ) -> dict[str, Float64Array]:
        """Evaluate `derived_expressions` on `outcomes`, and raise TurnlinkError if a result is undefined (NaN).

        `describe_episode` maps a row index to the episode's label in the error message.
        """
        derived_outcomes = {expression.text: expression(outcomes) for expression in self.derived_expressions}
        for expression in self.derived_expressions:
            if (is_undefined := np.isnan(derived_outcomes[expression.text])).any():
                row = int(is_undefined.argmax())
                values_text = " and ".join(f"{name} = {outcomes[name][row]:g}" for name in expression.names)
                raise TurnlinkError(
                    f"{expression} is undefined in {describe_episode(row)}, which ended with {values_text}. "
                    "Rewrite the expression to be defined in every episode, as in a / max(b, 1)"
                )
        return derived_outcomes

    def is_retry_reproducible(self, coupling: Coupling, schedule: Schedule, max_turns: int) -> bool:
        """Return whether a retry reproduces a crashed episode. Otherwise, retrying would bias the outcomes.

        A simulator that declares itself seeded is verified once, by running probe episodes twice. `schedule` holds the
        episodes whose retry succeeded, and supplies their cases. A probe episode that fails is no evidence either way.
        """
        if not coupling.description.seeded:
            self.is_deterministic = False
        if self.is_deterministic is None:
            seeds = sample_seeds(np.random.default_rng(0), _PROBE_EPISODE_COUNT, "train")
            factors = schedule.select_rows(np.arange(_PROBE_EPISODE_COUNT) % len(schedule.seeds)).factors
            traces = (trace_episodes(coupling, seeds, factors, max_turns, tolerate_failures=True) for _ in range(2))
            self.is_deterministic = all(
                first == second or ABANDONED_TRACE in (first, second) for first, second in zip(*traces, strict=True)
            )
        return self.is_deterministic
