"""Extraction of rules from logged decisions, where no teacher can label other states."""

import numpy as np

from ..bridge.protocol.step_data import Float64Array, State
from ..bridge.server.coupling import InProcess
from ..learner.imitation.dataset import ImitationDataset
from ..learner.policies import Constant, Policy, Signature
from ..learner.rollout.episode_runner import EpisodeRunner
from ..learner.rollout.logged_episodes import LoggedEpisodes
from ..learner.rollout.playback_simulator import PlaybackSimulator
from ..learner.training.arena import Arena
from ..learner.training.episodes import Episodes
from ..learner.trajectories.turns import Turns
from .extractors.distil import DistilExtractor
from .measurement import ExtractionResult, compute_teacher_agreement

_HELD_OUT_PERIOD = 5  # every fifth episode measures the fidelity, or else the last fifth of the decisions
_MAX_FITTED_ROWS = 20_000


class _LoggedDataset(ImitationDataset):
    """A dataset of `logged_turns` alone. Its teacher is a placeholder that only provides the signature."""

    def __init__(self, logged_turns: Turns, arena: Arena) -> None:
        self._logged_turns = logged_turns
        super().__init__(Constant(arena.signature), arena)

    def collect_turns(
        self, student: Policy, use_elite_episodes_only: bool = False, episodes: Episodes | None = None
    ) -> Float64Array:
        self.latest_turns = self._logged_turns
        if not self.turns.row_count:
            self._append_turns(self._logged_turns)
        return np.empty(0)


def extract_logged_rules(episodes: LoggedEpisodes, signature: Signature, rng: np.random.Generator) -> ExtractionResult:
    """Fit rules over `signature` to most decisions of `episodes`, and measure them on the others."""
    turns = episodes.record_decisions(signature)
    is_held_out = turns.episode % _HELD_OUT_PERIOD == _HELD_OUT_PERIOD - 1
    if is_held_out.all() or not is_held_out.any():
        is_held_out = np.arange(turns.row_count) >= turns.row_count - turns.row_count // _HELD_OUT_PERIOD
    # The arena has no budget, so its simulator is never stepped.
    simulator = PlaybackSimulator(episodes.description, State.create_empty(episodes.description), 0, {})
    arena = Arena(EpisodeRunner(InProcess(simulator)), signature, 0, rng)
    dataset = _LoggedDataset(turns.select_rows(~is_held_out).sample_rows(_MAX_FITTED_ROWS, rng), arena)
    output = DistilExtractor().extract(dataset)
    rules = dataset.finalize_rules(min((output.rules, *output.alternatives), key=dataset.compute_error))
    held_out_turns = turns.select_rows(is_held_out) if is_held_out.any() else turns
    fidelity = float(compute_teacher_agreement(rules, dataset.teacher, held_out_turns).all(axis=0).mean())
    rule_indices = turns.query_policy(rules, signature.inputs).rule_indices
    assert rule_indices is not None
    firing_fractions = np.bincount(rule_indices, minlength=len(rules.rules)) / turns.row_count
    note = f"Fitted to {dataset.turns.row_count:,} logged decisions, with {is_held_out.sum():,} others held out."
    return ExtractionResult(rules, fidelity, tuple(firing_fractions.tolist()), (note,))
