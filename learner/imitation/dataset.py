"""The dataset for imitation learning: turns labeled with a teacher policy's decisions."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.step_data import Float64Array
from ..policies import Decision, Policy, PolicyInput, RuleList, Signature
from ..policies.input_encoding import InputConverter, InputEncoder
from ..policies.precision import needs_float64
from ..policies.transient import TransientPolicy
from ..training.arena import Arena
from ..training.episodes import Episodes
from ..trajectories.turns import Turns
from .decision_tree import build_identity_features, convert_tree_to_rules, fit_tree
from .discrete_inputs import compute_categorical_mask
from .simplification import simplify_rules
from .targets import apply_power_scaling, encode_targets

_MAX_ROWS_PER_ITERATION = 6000


def is_compatible_teacher(teacher_signature: Signature, student_signature: Signature) -> bool:
    """Return whether the teacher's outputs are a nonempty subset of the student's, on the same view.

    The view is not compared if `teacher_signature` has no inputs.
    """
    has_output_subset = set() < teacher_signature.outputs.keys() <= student_signature.outputs.keys()
    return has_output_subset and (not teacher_signature.inputs or teacher_signature.view == student_signature.view)


def validate_teacher_signature(teacher_signature: Signature, student_signature: Signature) -> None:
    """Raise `TurnlinkError` unless `is_compatible_teacher` holds."""
    if not is_compatible_teacher(teacher_signature, student_signature):
        raise TurnlinkError(
            f"the teacher has outputs {list(teacher_signature.outputs)} on the {teacher_signature.view} view; "
            f"expected a nonempty subset of the student's outputs {list(student_signature.outputs)} "
            f"on the {student_signature.view} view"
        )


class SignatureAdapter(TransientPolicy):
    """A wrapper that runs `policy` under a wider `signature`, so that the additional inputs are recorded.

    Outputs that `policy` does not set have their default values. An input that `signature` encodes is decoded for it.
    """

    kind = "observed"

    def __init__(self, policy: Policy, signature: Signature) -> None:
        inner_signature = policy.signature
        validate_teacher_signature(inner_signature, signature)
        outer_inputs = InputEncoder(signature.inputs).inputs
        encoded_sources = {entry.source_name for entry in outer_inputs if entry.encoding == "filled"}
        extra_inputs = [
            entry.name
            for entry in InputEncoder(inner_signature.inputs).inputs
            if entry.source_name not in encoded_sources
        ]
        self.signature = replace(signature, inputs=tuple(dict.fromkeys((*signature.inputs, *extra_inputs))))
        self._policy = policy
        self.memory_size = policy.memory_size
        self.shared_memory_size = policy.shared_memory_size
        self._input_converter = InputConverter(self.signature.inputs, inner_signature.inputs)
        self._is_identity = (self.signature.inputs, [*signature.outputs.items()]) == (
            inner_signature.inputs,
            [*inner_signature.outputs.items()],
        )
        self._output_indices = [list(signature.outputs).index(name) for name in inner_signature.outputs]
        self._choice_indices = [
            signature.choices.index(choice) for choice in inner_signature.choices if choice in signature.choices
        ]

    def __len__(self) -> int:
        return len(self._policy)

    def select(self, member_indices: Any) -> Self:
        return type(self)(self._policy.select(member_indices), self.signature)

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        if self._is_identity:
            return Decision(self._policy.compute_decisions(policy_input).outputs)
        allowed = None if policy_input.action_mask is None else policy_input.action_mask[self._choice_indices]
        inner_inputs = self._input_converter.convert_inputs(policy_input.inputs)
        inner_input = policy_input._replace(inputs=inner_inputs, action_mask=allowed)
        inner_outputs = self._policy.compute_decisions(inner_input).outputs
        outputs = np.tile(self.signature.defaults.astype(inner_outputs.dtype)[:, None], policy_input.row_count)
        outputs[self._output_indices] = inner_outputs
        return Decision(outputs)

    def compute_fingerprint(self) -> bytes:
        return repr(self._policy.signature).encode() + self._policy.compute_fingerprint()


class ImitationDataset:
    """Turns labeled by a teacher, starting with the teacher's own turns and growing by dataset aggregation (DAgger).

    Args:
        teacher: The policy that labels the turns.
        arena: The arena that runs the episodes and deducts them from its budget.
        signature: The student's signature, by default the teacher's. Any other inputs of the teacher are appended.
        use_elite_episodes_only: Whether the initial turns come only from episodes that score at least the median.
        training_turns: Previously recorded turns with the same inputs, which supplement a small initial dataset.

    Attributes:
        turns: The aggregated turns, whose outputs are the teacher's.
        latest_turns: All turns from the last call of `collect_turns`, before subsampling.
        targets: The labels of `turns`, encoded with `target_signature` and indexed [row, unit].
        target_signature: `signature`, with power scaling on any skewed outputs.
        categorical_input_mask: The mask of the inputs that may be categories, and so must not be terms of a sum.
        turns_per_episode: The mean number of turns in the teacher's own episodes.
        teacher_input_ranges: The minimum and maximum of each input in the teacher's own episodes.
    """

    def __init__(
        self,
        teacher: Policy,
        arena: Arena,
        signature: Signature | None = None,
        use_elite_episodes_only: bool = False,
        training_turns: Turns | None = None,
    ) -> None:
        self.teacher = teacher if signature is None else SignatureAdapter(teacher, signature)
        self.arena = arena
        self.signature = self.teacher.signature
        self._episodes_per_iteration = min(max(arena.remaining // 60, 2), 200)
        self.turns = Turns.create_empty(self.signature)
        self.target_signature = self.signature
        self.collect_turns(self.teacher, use_elite_episodes_only)
        teacher_inputs = self.latest_turns.inputs
        self.turns_per_episode = self.latest_turns.row_count / self._episodes_per_iteration
        self.teacher_input_ranges = (
            np.column_stack([teacher_inputs.min(axis=1), teacher_inputs.max(axis=1)])
            if teacher_inputs.size
            else teacher_inputs
        )
        missing_row_count = _MAX_ROWS_PER_ITERATION - self.turns.row_count
        # A teacher with memory can label only complete episodes, which a sample of turns does not contain.
        can_label_sample = not teacher.memory_size
        if training_turns is not None and training_turns.row_count and can_label_sample and missing_row_count > 0:
            self._append_turns(self._label_turns(training_turns.sample_rows(missing_row_count, arena.rng)))
        if not self.turns.row_count:
            raise TurnlinkError("the imitation dataset is empty: no teacher episode contained a controlled agent")
        inputs = self.turns.inputs.astype(np.float64)
        self.input_centers = np.median(inputs, axis=1)
        has_variance = np.ptp(inputs, axis=1) > 0
        self.input_scales = np.where(
            has_variance, inputs.std(axis=1), np.where(self.input_centers, np.abs(self.input_centers), 1)
        )
        self._set_target_signature(apply_power_scaling(self.signature, self.turns.outputs))

    def collect_turns(
        self, student: Policy, use_elite_episodes_only: bool = False, episodes: Episodes | None = None
    ) -> Float64Array:
        """Run `student`, label the turns that it visits, and add a sample of them to the dataset.

        A student's errors are largest in states that the teacher never visits, so those states need labels.

        Args:
            student: The policy to run.
            use_elite_episodes_only: Whether to keep only the turns of episodes that score at least the median.
            episodes: The episodes to run. By default, new ones are drawn.

        Returns:
            The score of each episode.
        """
        self.latest_turns = Turns.create_empty(self.signature)  # frees memory before recording
        scores, _, turns = self.arena.play(
            student, episodes or min(self._episodes_per_iteration, self.arena.remaining), record=True
        )
        turns = turns._replace(inputs=turns.inputs[: len(self.signature.inputs)])  # an adapter may append inputs
        if use_elite_episodes_only and len(scores):
            turns = turns.select_rows(scores[turns.episode] >= np.median(scores))
        self.latest_turns = self._label_turns(turns)
        self._append_turns(self.latest_turns.sample_rows(_MAX_ROWS_PER_ITERATION, self.arena.rng))
        return scores

    def _label_turns(self, turns: Turns) -> Turns:
        return turns._replace(outputs=turns.query_policy(self.teacher).outputs)

    def _append_turns(self, turns: Turns) -> None:
        self.turns = Turns.concatenate_rows([self.turns, turns])
        self.integer_input_mask = (self.turns.inputs == self.turns.inputs.round()).all(axis=1)
        self.categorical_input_mask = compute_categorical_mask(self.signature, self.turns.inputs)
        self._set_target_signature(self.target_signature)

    def _set_target_signature(self, target_signature: Signature) -> None:
        self.target_signature = target_signature
        self.targets: Float64Array = encode_targets(target_signature, self.turns.outputs)

    def standardize_inputs(self, turns: Turns) -> Float64Array:
        """Return the inputs of `turns`, indexed [input, row], centered and scaled to be independent of their units."""
        return np.asarray((turns.inputs - self.input_centers[:, None]) / self.input_scales[:, None])

    def compute_error(self, student: Policy) -> float:
        """Return the mean squared difference between the encoded outputs of `student` and the teacher on `turns`."""
        outputs = self.turns.query_policy(student, self.signature.inputs).outputs
        targets, teacher_targets = (encode_targets(self.signature, values) for values in (outputs, self.turns.outputs))
        return float(((targets - teacher_targets) ** 2).mean())

    def finalize_rules(self, rules: RuleList) -> RuleList:
        """Simplify `rules`, drop their unused inputs, and mark them if a remaining input needs float64."""
        rules = RuleList(self.signature, [simplify_rules(rules.rules, self.signature, self.turns)])
        requires_float64 = needs_float64(self.input_centers, self.input_scales)
        trimmed_signature = rules.drop_unused_inputs().signature
        use_float64 = (
            self.turns.inputs.dtype == np.float64
            and requires_float64[np.isin(self.signature.inputs, trimmed_signature.inputs)].any()
        )
        return RuleList(trimmed_signature, rules.members, bool(use_float64))

    def select_target_signature(self) -> None:
        """Keep power scaling only if a tree fitted with it scores higher than a tree fitted without it."""
        candidates = (self.signature, self.target_signature)
        features = build_identity_features(self.signature)
        if self.target_signature == self.signature:
            return
        best_index = 0
        if episode_count := self.arena.remaining // 50:
            trees = (
                fit_tree(candidate, self.turns.inputs.T, encode_targets(candidate, self.turns.outputs), 12)
                for candidate in candidates
            )
            population = RuleList(self.signature, [convert_tree_to_rules(tree, features) for tree in trees])
            best_index = int(self.arena.compare(population, episode_count).mean(axis=1).argmax())
        self._set_target_signature(candidates[best_index])
