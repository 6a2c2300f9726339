"""Greedy search for edits: successive halving on training episodes, then a paired test on validation episodes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ...bridge.protocol.step_data import Float64Array
from ...learner.imitation.dataset import ImitationDataset, SignatureAdapter
from ...learner.policies import Policy, RuleList
from ...learner.training.arena import Arena, build_signature
from ...learner.training.episodes import Episodes
from ...learner.views import get_default_view_name
from ..base import UnsupportedPolicyError
from .edits import EditableRules, Edits
from .proposals import Candidate, EditProposer

_MAX_ROUNDS = 10
_ROUND_BUDGET_DIVISOR = 5  # a round plans for this fraction of the remaining episodes
_MIN_ROUND_EPISODES = 40
# Fractions of a round's episodes. The test may take more from later rounds.
_RECORDING_FRACTION = 0.1
_RANKING_FRACTION = 0.6
_MAX_RECORDED_EPISODES = 100
_RANKING_EPISODES_PER_CANDIDATE = 4
_MAX_CANDIDATES = 48
_MIN_TEST_EPISODES = 4
_MAX_TEST_BATCHES = 3  # each doubles the sample, while the result is inconclusive
_CONFIDENCE_LEVEL = 0.975  # one-sided
_MIN_GAIN_FRACTION = 0.02  # of the gain so far, below which a further edit is not worth reading


class EditedRules(NamedTuple):
    """The `descriptions` of the edits in order, and the `versions` of the rules: the user's, and after each edit."""

    descriptions: list[str]
    versions: list[RuleList]

    @property
    def rules(self) -> RuleList:
        return self.versions[-1]


def adapt_teacher(teacher: Policy, rules: RuleList) -> Policy:
    """Return `teacher` under a signature that also has the inputs and outputs of the user's `rules`."""
    signature = replace(
        rules.signature,
        outputs=teacher.signature.outputs | rules.signature.outputs,
        inputs=tuple(dict.fromkeys((*teacher.signature.inputs, *rules.signature.inputs))),
    )
    return SignatureAdapter(teacher, signature)


class RuleEditor:
    """The extractor `edit`. The teacher only suggests edits, and episodes decide which are kept."""

    def edit_rules(self, teacher: Policy, arena: Arena) -> EditedRules:
        """Edit `arena.start`, a rule list with its `source_text`, within the budget of `arena`.

        Raises:
            UnsupportedPolicyError: If there are no such rules, or `teacher` cannot be queried on their inputs.
        """
        start = arena.start
        if not (isinstance(start, RuleList) and start.source_text):
            raise UnsupportedPolicyError("there are no typed rules to start from; expected a .txt file in `baselines`")
        view = start.signature.view
        if not teacher.signature.outputs:
            raise UnsupportedPolicyError("the policy sets no parameters, so it suggests no edits")
        if teacher.signature.inputs and teacher.signature.view != view:
            raise UnsupportedPolicyError(
                f"the rules to start from read the {view} view, but the policy reads the {teacher.signature.view} "
                f"view; expected the same view, which a line `WITH view: {teacher.signature.view}` selects"
            )
        text = start.source_text
        signature = build_signature(arena.description, tuple(arena.description.parameters), view)
        editable_rules = EditableRules(text, signature)
        if view != get_default_view_name(arena.description) and not editable_rules.layout.parser.view:
            # Otherwise, dropping the last input of this view would select the default view.
            editable_rules = EditableRules(f"{text.rstrip()}\nWITH view: {view}\n", signature)
        dataset = ImitationDataset(adapt_teacher(teacher, start), arena)
        edits = _EditSearch(editable_rules, dataset).find_edits()
        versions = [editable_rules.build_policy(edits[: index + 1]) for index in range(len(edits))]
        return EditedRules([edit.description for edit in edits], [start, *versions])


def _compute_margins(samples: Float64Array) -> Float64Array:
    """Return the one-sided margin of error of the mean of each row of `samples`, or 0 for a single column."""
    if (count := samples.shape[1]) < 2:
        return np.zeros(len(samples))
    return np.asarray(stdtrit(count - 1, _CONFIDENCE_LEVEL) * samples.std(axis=1, ddof=1) / count**0.5)


class _EditSearch:
    """The state of one search. A criterion is the score or, after it, the slack of a constraint."""

    def __init__(self, editable_rules: EditableRules, dataset: ImitationDataset) -> None:
        self._editable_rules = editable_rules
        self._dataset = dataset
        self._arena = dataset.arena
        self._edits: Edits = ()
        self._rules = editable_rules.build_policy(())
        self._total_gain = 0.0
        # The slack of the current rules in all of their episodes, indexed [constraint, episode].
        self._slack = np.empty((len(self._arena.objective.constraints), 0))

    def find_edits(self) -> Edits:
        """Run rounds, each of which may add, revise or revert one edit, and return the accepted edits."""
        arena = self._arena
        tried_texts: set[str | None] = set()
        for remaining_rounds in range(_MAX_ROUNDS, 0, -1):
            budget = max(arena.remaining // min(remaining_rounds, _ROUND_BUDGET_DIVISOR), _MIN_ROUND_EPISODES)
            if budget > arena.remaining:
                break
            recorded_count = min(int(_RECORDING_FRACTION * budget), _MAX_RECORDED_EPISODES)
            student = self._rules.extend_signature(self._dataset.signature)
            self._dataset.collect_turns(student, episodes=arena.draw(recorded_count))
            ranking_budget = int(_RANKING_FRACTION * budget)
            candidate_count = min(ranking_budget // _RANKING_EPISODES_PER_CANDIDATE, _MAX_CANDIDATES)
            proposer = EditProposer(self._editable_rules, self._edits, self._dataset)
            candidates = proposer.propose_candidates(candidate_count, tried_texts)
            tried_texts.update(candidate.rules.source_text for candidate in candidates)
            if best_candidate := self._select_candidate(candidates, ranking_budget):
                self._test_candidate(best_candidate, (budget - recorded_count - ranking_budget) // 2)
        return self._edits

    def _play_differences(self, candidates: Sequence[Candidate], episodes: Episodes) -> Float64Array:
        """Return the change in each criterion from the current rules, indexed [candidate, criterion, episode].

        Lists that set different outputs play separately, because an output that no rule names is the simulator's.
        """
        rule_lists = [self._rules, *(candidate.rules for candidate in candidates)]
        constraints = self._arena.objective.constraints
        values = np.empty((len(rule_lists), 1 + len(constraints), episodes.size))
        output_names = [tuple(rules.signature.outputs) for rules in rule_lists]
        for group_names in dict.fromkeys(output_names):
            indices = [index for index, names in enumerate(output_names) if names == group_names]
            inputs = dict.fromkeys(name for index in indices for name in rule_lists[index].signature.inputs)
            signature = replace(rule_lists[indices[0]].signature, inputs=tuple(inputs))
            population = RuleList(signature, [rule_lists[index].rules for index in indices])
            scores, outcomes, _ = self._arena.play(population, *episodes.tile_for_members(len(indices)))
            criteria = np.array([scores, *(constraint.compute_slack(outcomes) for constraint in constraints)])
            values[indices] = criteria.reshape(len(criteria), len(indices), -1).swapaxes(0, 1)
        self._slack = np.hstack([self._slack, values[0, 1:]])
        return np.asarray(values[1:] - values[0])

    def _compute_violation_change(self, slack_changes: Float64Array) -> Float64Array:
        """Return the increase in the constraint violation for `slack_changes`, indexed [..., constraint].

        A violation is measured from the lower confidence limit of the slack. It decreases only if the current rules
        are infeasible, so that feasible rules do not give up score for a larger margin.
        """
        mean_slack = self._slack.mean(axis=1)
        min_slack = mean_slack - _compute_margins(self._slack)
        scales = np.abs(self._slack).mean(axis=1)
        changes = (np.minimum(min_slack, 0) - np.minimum(min_slack + slack_changes, 0)) / np.where(scales, scales, 1)
        return np.asarray(np.where(mean_slack < 0, changes, changes.clip(0)).sum(axis=-1))

    def _select_candidate(self, candidates: list[Candidate], budget: int) -> Candidate | None:
        """Return the best of `candidates` by successive halving in about `budget` episodes, if it appears to gain."""
        if not candidates:
            return None
        rung_count = max(math.ceil(math.log2(len(candidates))), 1)
        differences = np.empty((len(candidates), 1 + len(self._slack), 0))
        for _ in range(rung_count):
            episode_count = max(budget // rung_count // (len(candidates) + 1), 1)
            rung_differences = self._play_differences(candidates, self._arena.draw(episode_count))
            differences = np.concatenate([differences, rung_differences], axis=2)
            means = differences.mean(axis=2)
            gains = means[:, 0] * [candidate.length_discount for candidate in candidates]
            violation_changes = self._compute_violation_change(means[:, 1:])
            survivors = np.lexsort([-gains, violation_changes])[: math.ceil(len(candidates) / 2)]
            candidates, differences = [candidates[index] for index in survivors], differences[survivors]
        return candidates[0] if gains[survivors[0]] > 0 or violation_changes[survivors[0]] < 0 else None

    def _test_candidate(self, candidate: Candidate, episode_count: int) -> None:
        """Accept `candidate` if it significantly reduces a violation, or gains without increasing one."""
        arena = self._arena
        min_gain = _MIN_GAIN_FRACTION * max(self._total_gain, 0) if len(candidate.edits) > len(self._edits) else 0
        differences = np.empty((1 + len(self._slack), 0))

        def is_improvement(changes: Float64Array) -> bool:
            violation_change = self._compute_violation_change(changes[1:])
            return bool(violation_change < 0 or (violation_change == 0 and changes[0] > min_gain))

        for _ in range(_MAX_TEST_BATCHES):
            batch_size = min(max(episode_count, differences.shape[1]), arena.remaining // 2)
            if batch_size < _MIN_TEST_EPISODES:
                return
            episodes = arena.draw(batch_size, validation=True)
            differences = np.hstack([differences, self._play_differences([candidate], episodes)[0]])
            means = differences.mean(axis=1)
            if is_improvement(means - _compute_margins(differences)):
                self._edits, self._rules = candidate.edits, candidate.rules
                self._total_gain += means[0]
                self._slack = self._slack[:, -differences.shape[1] :] + differences[1:]
                return
            if not is_improvement(means):
                return
