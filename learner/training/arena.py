"""The interface through which a training method plays episodes within a budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import Columns, Float64Array
from ..policies import Policy, Signature
from ..policies.base import PREVIOUS_PREFIX
from ..rollout.episode_runner import EpisodeRunner, PendingBatch, RolloutResult
from ..rollout.logged_episodes import LoggedEpisodes
from ..trajectories.schedule import CaseTable, Schedule, sample_seeds
from ..trajectories.turns import Turns
from ..views import create_view, get_default_view_name
from .criterion import evaluate_outcome
from .episodes import EpisodeResults, Episodes
from .history import SavedSearch, ScoredBatch, TrainingHistory
from .input_encodings import impute_inputs
from .objective import Objective


class SignatureChanged(BaseException):
    """Interrupts a method whose signature lacks a newly required encoding. `except Exception` does not catch it."""


def build_signature(description: Description, parameter_names: tuple[str, ...], view_name: str | None) -> Signature:
    """Return the signature of a policy that sets `parameter_names` from all inputs of the view `view_name`."""
    view_name = view_name or get_default_view_name(description)
    view = create_view(view_name, description)
    input_names = (
        *view.inputs,
        *(PREVIOUS_PREFIX + name for name in parameter_names if view.includes_previous_outputs),
    )
    return Signature({name: description.parameters[name] for name in parameter_names}, view_name, input_names)


@dataclass(frozen=True)
class Arena:
    """Plays training and validation episodes for a method, within a budget. It has no access to test cases.

    Attributes:
        runner: Runs the episodes on the simulator.
        signature: The inputs and outputs of the policy to train.
        budget: The maximum value of `history.consumed_episode_count`.
        rng: The only source of randomness that a method may use.
        train: The training cases.
        validation: The validation cases.
        objective: Converts outcomes to scores.
        start: The initial policy, from an earlier stage or from the user.
        teacher: The policy to imitate, if the study names one.
        history: Shared with every arena derived from this one.
        restart_limit: The consumed episode count up to which `play` may raise `SignatureChanged`.
        may_add_history: Whether the method may add `previous_` inputs to `signature`, as the study sets no `history`.
        data: The logged episodes to learn from, if the study names any. They are outside the budget.
        complete_policy: Converts a policy of this arena to one for the whole side, as the best policy so far.
        parallel_episodes: The number of episodes that may be in flight, if the study sets it.
        concurrent_task: Called once in each `play` or `evaluate_policies`, while its episodes run.
    """

    runner: EpisodeRunner
    signature: Signature
    budget: int
    rng: np.random.Generator
    train: CaseTable = CaseTable()  # noqa: RUF009
    validation: CaseTable = CaseTable()  # noqa: RUF009
    objective: Objective = Objective()  # noqa: RUF009
    start: Policy | None = None
    teacher: Policy | None = None
    history: TrainingHistory = field(default_factory=TrainingHistory)
    restart_limit: int = -1
    may_add_history: bool = True
    data: LoggedEpisodes | None = None
    complete_policy: Callable[[Policy], Policy] = lambda policy: policy
    parallel_episodes: int | None = None
    concurrent_task: Callable[[], None] | None = None

    @property
    def description(self) -> Description:
        return self.runner.coupling.description

    @property
    def rewarded(self) -> bool:
        """Whether recorded turns have rewards. False with Lagrange multipliers, which the reward does not reflect."""
        return self.runner.reward_expression is not None and self.objective.multipliers is None

    @property
    def kept(self) -> list[Policy]:
        """The finalists that need no training: the initial policy `start`, if there is one."""
        return [self.start] if self.start else []

    @property
    def remaining(self) -> int:
        """The number of episodes remaining in the budget."""
        return self.budget - self.history.committed_episode_count

    @property
    def has_unencoded_columns(self) -> bool:
        """Whether a column has been missing or infinite since `history.input_encodings` was last updated."""
        return not self.runner.nonfinite_columns <= self.history.input_encodings.known_columns

    def limit_budget(self, max_episode_count: int, **overrides: Any) -> Self:
        """Return an arena that may play at most `max_episode_count` more episodes, with `overrides` applied."""
        episode_count = min(max(max_episode_count, 0), self.remaining)
        overrides["signature"] = self.history.input_encodings.encode_signature(
            overrides.get("signature", self.signature)
        )
        return replace(self, budget=self.history.committed_episode_count + episode_count, **overrides)

    def reserve_episodes(self, max_episode_count: int) -> None:
        """Deduct up to `max_episode_count` episodes from `remaining`, for a search that is interleaved with another."""
        self.history.reserved_episode_count += self.limit_budget(max_episode_count).remaining

    def claim_reserved_episodes(self, episode_count: int) -> Self:
        """Return an arena whose budget is `episode_count` of the reserved episodes, which it must play next."""
        arena = replace(self, budget=self.history.committed_episode_count)
        self.history.reserved_episode_count -= episode_count
        return arena

    def compute_batch_size(self, default_size: int, min_batch_count: int) -> int:
        """Return `default_size`, raised toward `parallel_episodes` if that leaves `min_batch_count` batches."""
        return max(default_size, min(self.parallel_episodes or 0, self.remaining // min_batch_count))

    def save_search(self, search: object) -> None:
        """Store `search`, an object that holds a method's state, for `take_earlier_search` in the run's next phase."""
        self.history.searches[type(search)] = SavedSearch(search, self.runner, self.train, self.signature)

    def take_earlier_search[SearchT](self, search_type: type[SearchT]) -> SearchT | None:
        """Return, once, the search of `search_type` that the previous phase saved, if it solved the same problem."""
        if not (saved_search := self.history.earlier_searches.pop(search_type, None)):
            return None
        search, runner, training_cases, signature = saved_search
        is_same_problem = runner is self.runner and training_cases is self.train and signature == self.signature
        return search if is_same_problem else None

    def draw(self, count: int, validation: bool = False) -> Episodes:
        """Sample `count` episodes with new seeds. A case repeats only after all cases have been sampled."""
        case_count = (self.validation if validation else self.train).size
        distinct_cases = self.rng.choice(case_count, min(count, case_count), replace=False)
        case_indices = np.resize(distinct_cases, count).astype(np.int32)
        seeds = sample_seeds(self.rng, count, "validation" if validation else "train")
        return Episodes(case_indices, seeds, validation)

    def play(
        self, policy: Policy, episodes: Episodes | int, members: Any = None, record: bool = False
    ) -> EpisodeResults:
        """Play episodes with `policy` and deduct them from the budget.

        Args:
            policy: A policy with one or more members.
            episodes: The episodes to play, or the number of new training episodes to sample.
            members: The index of the member that plays each episode. Defaults to member 0.
            record: Whether to record each decision in the result's `turns`.

        Raises:
            TurnlinkError: If the episode count exceeds `remaining`.
        """
        if self.concurrent_task or self.history.pending_batches:
            return self._wait_for_batches([self.submit_episodes(policy, episodes, members, record)])[0]
        policy = self._prepare_policy(policy)
        episodes, schedule = self.schedule_episodes(episodes, members)
        rollout = self.runner.run_episodes(policy, schedule, "decisions" if record else False)
        return self._add_rollout(rollout, policy, episodes, members)

    def submit_episodes(
        self, policy: Policy, episodes: Episodes | int, members: Any = None, record: bool = False
    ) -> PendingBatch[EpisodeResults]:
        """Start the episodes that `play` would, and return at once. `policy` must not change until they are awaited.

        They are deducted from the budget now, and added to the history when they are awaited.
        """
        policy = self._prepare_policy(policy)
        episodes, schedule = self.schedule_episodes(episodes, members)
        rollout = self.runner.submit_episodes(policy, schedule, "decisions" if record else False)

        def wait_for_result() -> EpisodeResults:
            self.history.pending_batches.remove(batch)
            result = rollout.wait_for_result()
            with self.runner.coupling.pause_submissions():  # running episodes report progress too
                return self._add_rollout(result, policy, episodes, members)

        self.history.pending_batches.append(batch := PendingBatch(cache(wait_for_result)))
        return batch

    def _wait_for_batches(self, batches: list[PendingBatch[EpisodeResults]]) -> list[EpisodeResults]:
        if self.concurrent_task:
            self.concurrent_task()
        return [batch.wait_for_result() for batch in batches]

    def _prepare_policy(self, policy: Policy) -> Policy:
        """Return the policy that the runner plays for a method's `policy`."""
        return policy

    def schedule_episodes(self, episodes: Episodes | int, members: Any = None) -> tuple[Episodes, Schedule]:
        """Deduct `episodes` from the budget, and return them with their schedule. The arguments are as in `play`."""
        if self.has_unencoded_columns and self.history.consumed_episode_count <= self.restart_limit:
            raise SignatureChanged
        episodes = episodes if isinstance(episodes, Episodes) else self.draw(episodes)
        return episodes, Schedule(episodes.seed, self.consume_budget(episodes), members)

    def _add_rollout(self, rollout: RolloutResult, policy: Policy, episodes: Episodes, members: Any) -> EpisodeResults:
        """Add `rollout` to the history, and return its results."""
        self.history.progress.add_episodes(rollout.outcomes, policy, members, self.complete_policy)
        turns = Turns.create_empty(policy.signature) if rollout.turns is None else rollout.turns
        if self.runner.nonfinite_columns:
            turns = turns._replace(inputs=impute_inputs(turns.inputs))
        turns = self.history.infinity_replacer.replace_in_rewards(turns)
        self.history.turn_sample.add_turns(policy.signature, turns)
        if self.objective.multipliers:
            turns = turns._replace(reward=np.full_like(turns.reward, np.nan))
            members = np.zeros(episodes.size, int) if members is None else members
        if episodes.validation:
            self.history.validation_batch_indices.add(len(self.history.measure_batches))
        self.history.batch_seeds[len(self.history.measure_batches)] = episodes.seed
        outcomes = self._add_outcomes(rollout.outcomes, episodes.validation)
        scores = self.objective.compute_scores(outcomes, members)
        self.record_scores(episodes, scores)
        return EpisodeResults(scores, outcomes, turns)

    def consume_budget(self, episodes: Episodes) -> Columns:
        """Deduct `episodes` from the budget before they are played, and return their factor values."""
        if episodes.size > self.remaining:
            raise TurnlinkError(
                f"the method requested {episodes.size} episodes, but `arena.remaining` is {self.remaining}"
            )
        self.history.consumed_episode_count += episodes.size
        return (self.validation if episodes.validation else self.train).select_rows(episodes.case).factors

    def record_outcomes(self, outcomes: dict[str, Float64Array], member_indices: Any = None) -> Float64Array:
        """Add `outcomes` to the history and return the scores. `member_indices` gives the member of each episode."""
        self.history.progress.add_episodes(outcomes)
        return self.objective.compute_scores(self._add_outcomes(outcomes, is_validation=False), member_indices)

    def record_scores(self, episodes: Episodes, scores: Float64Array) -> None:
        """Add `episodes` and their `scores` to the history, so that a selection can replay those that failed."""
        self.history.scored_batches.append(
            ScoredBatch(episodes, scores.copy(), self.runner, self.objective, self.train)
        )

    def _add_outcomes(self, outcomes: dict[str, Float64Array], is_validation: bool) -> dict[str, Float64Array]:
        """Add the true `outcomes` to the history, and return them with finite surrogates for infinite values."""
        self.history.measure_batches.append(evaluate_outcome(outcomes, self.objective.measure))
        return self.history.infinity_replacer.replace_in_outcomes(outcomes, self.objective.constraints, is_validation)

    def evaluate_population(self, policy: Policy, episodes: Episodes) -> Float64Array:
        """Play every member of `policy` on all `episodes`, and return scores indexed [member, episode]."""
        tiled_episodes, member_indices = episodes.tile_for_members(len(policy))
        return self.play(policy, tiled_episodes, member_indices).score.reshape(len(policy), episodes.size)

    def evaluate_policies(self, policies: Sequence[Policy], episodes: Episodes) -> Float64Array:
        """Play all single-member `policies` on `episodes` concurrently, and return scores indexed [policy, episode]."""
        batches = [self.submit_episodes(policy, episodes) for policy in policies]
        return np.array([results.score for results in self._wait_for_batches(batches)])

    def compare(self, policy: Policy, count: int, validation: bool = False) -> Float64Array:
        """Play every member of `policy` on `count` new episodes, and return scores indexed [member, episode]."""
        return self.evaluate_population(policy, self.draw(count, validation))

    def recommend_policy(self, policy: Policy) -> None:
        """Declare that the next episodes explore around `policy`, whose first member may be saved after Ctrl-C."""
        self.history.progress.recommend_policy(self.complete_policy(policy.select([0])))

    def note(self, series: str, **values: Any) -> None:
        """Append a row of numbers or strings to the table `series`, which a study writes to its notes/ directory."""
        native_values = {key: np.asarray(value).tolist() for key, value in values.items()}
        row = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in native_values.items()
        }
        self.history.notes.setdefault(series, []).append(row)
