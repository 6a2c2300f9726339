"""The mutable state of a training run, which all of its arenas share."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...bridge.protocol.step_data import Float64Array, IntArray
from ..policies import Constant, Policy, Signature
from ..rollout.episode_runner import EpisodeRunner, PendingBatch
from ..trajectories.sample import TurnSample
from ..trajectories.schedule import CaseTable
from .episodes import EpisodeResults, Episodes
from .infinite_values import InfinityReplacer
from .input_encodings import InputEncodings
from .objective import Objective
from .progress import TrainingProgress


class ScoredBatch(NamedTuple):
    """Played episodes and their scores, which are comparable only for the same runner, objective and cases."""

    episodes: Episodes
    scores: Float64Array
    runner: EpisodeRunner
    objective: Objective
    training_cases: CaseTable


class SavedSearch(NamedTuple):
    """A method's `search` state, which can be resumed only with the same runner, cases and signature."""

    search: Any
    runner: EpisodeRunner
    training_cases: CaseTable
    signature: Signature


class ParetoFrontMember(NamedTuple):
    """A policy on a Pareto front, its validation mean in each objective, and the front's range in each.

    Values are signed so that higher is better.
    """

    policy: Policy
    criterion_means: Float64Array
    criterion_ranges: Float64Array
    mean_score: float
    """The policy's validation mean in the study's primary objective."""


@dataclass
class TrainingHistory:
    """The episodes, notes and intermediate results that a training run has accumulated.

    Attributes:
        measure_batches: The value of `Objective.measure` in each episode, as one array per batch.
        notes: The rows logged by `Arena.note`, by table name.
        consumed_episode_count: The number of episodes deducted from the budget.
        turn_sample: A sample of the recorded turns.
        pareto_front: The result of multi-objective training, otherwise empty.
    """

    measure_batches: list[Float64Array] = field(default_factory=list)
    notes: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    consumed_episode_count: int = 0
    constants: list[Constant] = field(default_factory=list)
    """The best constant policies found so far, which are also candidates for the `fixed` baseline."""
    turn_sample: TurnSample = field(default_factory=TurnSample)
    validation_batch_indices: set[int] = field(default_factory=set)
    """The indices in `measure_batches` of validation batches, which are used for selection and not for learning."""
    batch_seeds: dict[int, IntArray] = field(default_factory=dict)
    """The seeds of the episodes of each batch for which they are known, by index in `measure_batches`."""
    pareto_front: list[ParetoFrontMember] = field(default_factory=list)
    meets_constraints: bool = True
    """Whether the trained policy satisfied the constraints on validation cases with statistical significance."""
    input_encodings: InputEncodings = field(default_factory=InputEncodings)
    infinity_replacer: InfinityReplacer = field(default_factory=InfinityReplacer)
    scored_batches: list[ScoredBatch] = field(default_factory=list)
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    searches: dict[type, SavedSearch] = field(default_factory=dict)
    """The latest search of each type that `Arena.save_search` received in this phase."""
    earlier_searches: dict[type, SavedSearch] = field(default_factory=dict)
    pending_batches: list[PendingBatch[EpisodeResults]] = field(default_factory=list)
    """The submitted batches whose results are not in this history yet, oldest first."""
    reserved_episode_count: int = 0
    """The episodes that only `Arena.claim_reserved_episodes` makes available."""

    @property
    def committed_episode_count(self) -> int:
        return self.consumed_episode_count + self.reserved_episode_count

    def finish_pending_batches(self) -> None:
        """Wait for the batches that a method has abandoned, and return its reserved episodes to the budget."""
        while self.pending_batches:
            self.pending_batches[0].wait_for_result()
        self.reserved_episode_count = 0

    def start_phase(self) -> None:
        """Begin the episodes that extend a finished run, which may resume its `searches`."""
        self.earlier_searches, self.searches = self.searches, {}
