"""Measurement of extracted rules on held-out episodes: how often each rule fires, and their fidelity to the policy."""

from typing import Any, NamedTuple

import numpy as np

from ..learner.imitation.targets import compute_agreement_mask
from ..learner.loading.rule_text import format_signature_directives, format_warnings, join_paragraphs, renumber_rules
from ..learner.policies import Network, Policy, RuleList
from ..learner.policies.base import format_number, round_to_significant_digits
from ..learner.policies.composite import is_exact_rule_form
from ..learner.rollout.episode_runner import EpisodeRunner
from ..learner.trajectories.schedule import Schedule
from ..learner.trajectories.turns import Turns
from .proofs import NetworkVerifier

_BATCH_SIZE = 100  # episodes
_SUFFICIENT_TURN_COUNT = 50_000  # no further batch is run after this many turns
# With fewer turns, the observed input ranges would exclude many states that the policy visits.
_MIN_TURNS_FOR_PROOFS = 100


class MeasuredEdit(NamedTuple):
    """An edit to the user's rules, and its `gain` in the measure after all earlier edits, with 95% limits."""

    description: str
    gain: float
    ci_low: float
    ci_high: float


class ExtractionResult(NamedTuple):
    """Extracted rules and their evaluation on held-out episodes.

    Attributes:
        policy: The rules.
        fidelity: The fraction of the teacher's turns on which every output agrees.
        firing_fractions: For each rule, the fraction of the list's own decisions that it made.
        notes: Lines from the extractor, followed by any proven statements.
        warnings: A sentence for each policy that is significantly better than the rules.
        edits: For the extractor `edit`, the edits in order. Otherwise None.
    """

    policy: RuleList
    fidelity: float
    firing_fractions: tuple[float, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    edits: tuple[MeasuredEdit, ...] | None = None

    @property
    def text(self) -> str:
        """The rules in the text format. Notes are comments, so that the text still parses after rules are deleted.

        Edited rules are the user's text, without notes or warnings.
        """
        if self.edits is not None:
            return str(self.policy.source_text)
        rule_fractions = zip(renumber_rules(self.policy.lines()), self.firing_fractions, strict=True)
        lines = [f"{line}   ({_format_percentage(fraction)} of turns)" for line, fraction in rule_fractions]
        notes = [f"# {note}" for note in self.notes]
        return format_warnings(self.warnings) + join_paragraphs(lines, format_signature_directives(self.policy), notes)

    def format_summary(self) -> str:
        """Return comment lines to print after `text`: the fidelity, or else the warnings, edits and notes."""
        if self.edits is None:
            return f"# Fidelity: {self.fidelity:.0%}"
        lines = []
        for number, (description, gain, ci_low, ci_high) in enumerate(self.edits, 1):
            lines += [f"{number}. {description}", f"   gain {format_gain_interval(gain, ci_low, ci_high)}"]
        return format_warnings(self.warnings) + "\n".join(f"# {line}" for line in (*lines, *self.notes))


def format_gain_interval(gain: float, ci_low: float, ci_high: float) -> str:
    """Format `gain` and its confidence limits, with three significant digits."""
    gain_text, low_text, high_text = (
        format_number(round_to_significant_digits(value, 3)) for value in (gain, ci_low, ci_high)
    )
    return f"{gain_text} (95% interval: {low_text} to {high_text})"


def compute_teacher_agreement(rules: Policy, teacher: Policy, turns: Turns) -> Any:
    """Return the mask, indexed [output, row], of the outputs on which `rules` and `teacher` agree in `turns`."""
    if isinstance(rules, RuleList) and rules.signature.outputs != teacher.signature.outputs:
        rules = rules.extend_signature(teacher.signature)
    rule_outputs = turns.query_policy(rules, teacher.signature.inputs).outputs
    return compute_agreement_mask(teacher.signature, rule_outputs, turns.outputs)


def measure_rules(
    rules: RuleList, notes: tuple[str, ...], teacher: Policy, runner: EpisodeRunner, schedule: Schedule
) -> ExtractionResult:
    """Measure `rules`, which were extracted from `teacher` with `notes`, on the first episodes of `schedule`.

    The episodes of `schedule` must be in random order, and must have had no influence on `rules`.
    """
    firing_counts = np.zeros(len(rules.rules), np.int64)
    teacher_batches = []
    for start in range(0, len(schedule.seeds), _BATCH_SIZE):
        batch = schedule.select_rows(slice(start, start + _BATCH_SIZE))
        firing_counts += np.bincount(_record_turns(runner, rules, batch).rule, minlength=len(firing_counts))
        if not is_exact_rule_form(rules, teacher):
            teacher_batches.append(_record_turns(runner, teacher, batch))
        if max(int(firing_counts.sum()), sum(turns.row_count for turns in teacher_batches)) >= _SUFFICIENT_TURN_COUNT:
            break
    fidelity = 1.0
    if teacher_batches:
        agreement_masks = [compute_teacher_agreement(rules, teacher, turns).all(axis=0) for turns in teacher_batches]
        turn_count = sum(map(len, agreement_masks))
        fidelity = float(sum(mask.sum() for mask in agreement_masks) / max(turn_count, 1))
        if isinstance(teacher, Network) and turn_count >= _MIN_TURNS_FOR_PROOFS:
            notes = (*notes, *_format_proofs(teacher, rules, teacher_batches))
    return ExtractionResult(rules, fidelity, tuple((firing_counts / max(int(firing_counts.sum()), 1)).tolist()), notes)


def _record_turns(runner: EpisodeRunner, policy: Policy, schedule: Schedule) -> Turns:
    turns = runner.run_episodes(policy, schedule, "decisions").turns
    assert turns is not None
    return turns


def _format_proofs(network: Network, rules: RuleList, batches: list[Turns]) -> list[str]:
    """Format the proven output bounds of `network` under each rule's conditions, omitting uninformative bounds.

    The proofs assume the input ranges of `batches`, which are turns of `network`.
    """
    verifier = NetworkVerifier(network, np.hstack([turns.inputs for turns in batches]))
    guarantees = {rule_number: verifier.format_rule_guarantee(rule) for rule_number, rule in enumerate(rules.rules, 1)}
    lines = [
        f"  where rule {rule_number}'s conditions hold: {guarantee}"
        for rule_number, guarantee in guarantees.items()
        if guarantee
    ]
    heading = "Proven of the network, with all inputs in the ranges that they took while it played"
    has_masks = any(turns.allowed.size for turns in batches)
    return [heading + (" and no choice masked:" if has_masks else ":"), *lines] if lines else []


def _format_percentage(fraction: float) -> str:
    return "under 1%" if fraction <= 0.005 else f"{fraction:.0%}"
