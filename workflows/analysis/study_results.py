"""Test means, gains and training diagnostics of a finished study."""

import itertools
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import Float64Array
from ...learner.multi_objective.constraint_check import ConstraintCheck
from ..config.adapted_parameters import get_adapted_parameters
from ..config.cases import count_fixed_cases, get_block_size
from ..config.factories import build_objective, has_objective
from ..config.study import Study
from ..execution.clusters import EpisodeClusters, PolicyOutcomes
from ..execution.constraint_checks import check_constraints
from ..statistics import (
    TAIL_PROBABILITY,
    GainEstimate,
    MeanEstimate,
    compute_finite_std,
    estimate_gain,
    estimate_mean,
    is_binary_outcome,
    subtract_outcomes,
)
from .baseline_selection import estimate_gain_over_baselines, rank_baselines
from .convergence import ConvergenceStatus, GainPrecision, assess_convergence, assess_precision
from .result_store import PolicyRef, ResultStore

if TYPE_CHECKING:
    from ...learner.policies import Policy
    from ...learner.rollout.recording import Recording

_MIN_VALUES_FOR_BOUNDS = 30  # Fewer values can all be nonnegative by chance.


class LearnerComparison(NamedTuple):
    """A comparison of two learners, whose `gain` is positive if the first learner is better."""

    first_learner_name: str
    second_learner_name: str
    gain: GainEstimate


class StudyResults:
    """The test means, gains and training diagnostics of a study, computed lazily from a `ResultStore`.

    Attributes:
        description: The simulator's description, including its field documentation.
        is_paired: Whether the simulator is reproducible from its seed, so that policies ran identical test episodes.
        is_deterministic: Whether the simulator gave the same outcomes for different seeds in its probe episodes.
        main_policy: The name of the main learner or, if there is none, of the default baseline.
        block_size: The number of consecutive test episodes that replicate one case.
        test_episode_count: The number of test episodes in each repeat.
        duplicate_episode_count: The number of further episodes in each repeat of a sweep that are omitted, because
            they repeated a row of the design with exactly the same outcomes.
        clusters: Finds the groups of test episodes that count as one sample.
        objective_sign: 1 if the measure is maximized, and -1 if it is minimized.
    """

    def __init__(self, study: Study, store: ResultStore) -> None:
        self.study = study
        self.store = store
        probe_result = store.get_simulator_probe()
        self.description = Description.from_dict(probe_result["description"] | store.get_field_documentation())
        self.is_paired: bool = probe_result["follows_seed"]
        self.is_deterministic: bool = probe_result.get("noiseless", False)
        self.objective = build_objective(study, self.description)
        self.has_objective = has_objective(study, self.description)
        self.main_policy = study.main_learner or ("untuned" if study.is_sweep else "fixed")
        self.block_size = get_block_size(study)
        self.adapted_parameters = get_adapted_parameters(study, self.description)
        self.repeat_numbers = range(1, study.repeats + 1)
        self.policy_names = study.policy_names
        self.test_schedules = {repeat: store.load_test_schedule(repeat) for repeat in self.repeat_numbers}
        self.test_episode_count = len(self.test_schedules[1].seeds)
        self.duplicate_episode_count = 0
        self._cluster_id_cache: dict[tuple[str, ...], NDArray[np.intp] | None] = {}
        self.clusters = EpisodeClusters(study, list(self.test_schedules.values()))
        if study.is_sweep and not study.opponent and study.replications is None:
            self._omit_duplicate_episodes()
        self.is_success_measure = self.objective.is_success_measure
        self.objective_sign = 1 if self.objective.is_maximized else -1

    def _omit_duplicate_episodes(self) -> None:
        """Keep one episode for each row of the design, if repeating the rows changed no outcome."""
        if not self.clusters.is_deterministic(*map(self.get_policy_outcomes, self.policy_names)):
            return
        row_count = count_fixed_cases(self.study, self.description)
        self.duplicate_episode_count = self.test_episode_count - row_count
        self.test_episode_count = row_count
        self.test_schedules = {
            repeat: schedule.select_rows(slice(row_count)) for repeat, schedule in self.test_schedules.items()
        }
        self.clusters = EpisodeClusters(self.study, list(self.test_schedules.values()))

    @property
    def learner_names(self) -> list[str]:
        """The names of the study's learners, with the main learner first."""
        return sorted(self.study.learners, key=lambda name: name != self.study.main_learner)

    @cached_property
    def baseline_names(self) -> list[str]:
        """The names of the baselines that a gain must exceed, starting with the strongest."""
        return rank_baselines(
            self.study, lambda name: self.compute_score(self.get_outcome_values(name)), self.check_constraints
        )

    @property
    def baseline_name(self) -> str:
        """The name of the reference policy for gains: the strongest baseline on the test episodes."""
        return self.baseline_names[0]

    def compute_score(self, values: Float64Array) -> tuple[float, float]:
        """Return a sort key for `values` of the measure, where higher is better. Infinite values take precedence."""
        scores = self.objective_sign * values
        return float(np.sign(scores[np.isinf(scores)]).sum()), float(scores[np.isfinite(scores)].sum())

    def check_constraints(self, policy_name: str) -> list[ConstraintCheck]:
        """Compare a policy's test means with the bound of each constraint."""
        is_trained = self.is_trained(policy_name)
        outcomes = self.get_policy_outcomes(policy_name)
        return check_constraints(self.objective.constraints, outcomes, self.clusters, is_trained)

    def load_policy(self, policy_ref: PolicyRef) -> Policy:
        """Load a trained policy, an extracted rule set or an untrained baseline."""
        from ...learner.policies.serialization import deserialize_policy
        from ..execution.baselines import load_untrained_baselines

        if policy_ref.name not in self.study.trained_learners:
            return load_untrained_baselines(self.study, self.description)[policy_ref.name]
        return deserialize_policy(self.store.get_policy_dict(policy_ref))

    @cached_property
    def recordings(self) -> dict[str, Recording]:
        """The recorded test episodes of repeat 1 for each trained policy, or for all policies if none was trained."""
        policy_names = self.study.trained_learners or self.policy_names
        return {name: self.store.load_recording(PolicyRef(name, 1)) for name in policy_names}

    @cached_property
    def extractions(self) -> dict[PolicyRef, dict[str, Any]]:
        """The result of each rule extraction. It has the key `policy`, or `reason` if the extractor did not apply."""
        combinations = itertools.product(self.study.learners, self.repeat_numbers, self.study.rules)
        return {
            policy_ref: self.store.get_test_result(policy_ref)
            for policy_ref in itertools.starmap(PolicyRef, combinations)
            if self.store.has_test_result(policy_ref)
        }

    @cached_property
    def rule_set_refs(self) -> list[PolicyRef]:
        """The extractions that produced a rule set."""
        return [policy_ref for policy_ref, extraction in self.extractions.items() if "policy" in extraction]

    def get_policy_refs(self, repeat_number: int, policy_names: list[str]) -> list[PolicyRef]:
        """Return unique references for `repeat_number`: the baseline, then each of `policy_names` and its rule sets."""
        policy_refs = [PolicyRef(self.baseline_name, repeat_number)]
        for name in policy_names:
            policy_refs.append(PolicyRef(name, repeat_number))
            policy_refs += [ref for ref in self.rule_set_refs if ref.name == name and ref.repeat == repeat_number]
        return list(dict.fromkeys(policy_refs))

    def get_factor_values(self, factor: str) -> NDArray[Any]:
        """Return the values of `factor` in the test episodes, indexed [repeat, episode]."""
        return np.array([schedule.factors[factor] for schedule in self.test_schedules.values()])

    def get_outcome_values(self, policy_name: str, outcome: str | None = None) -> Float64Array:
        """Return a policy's test values of `outcome` (default: the measure), indexed [repeat, episode]."""
        outcome = outcome or self.objective.measure
        policy_refs = (PolicyRef(policy_name, repeat) for repeat in self.repeat_numbers)
        return np.array([self.store.get_test_outcomes(ref)[outcome][: self.test_episode_count] for ref in policy_refs])

    def get_policy_outcomes(self, policy_name: str) -> PolicyOutcomes:
        """Return a policy's test values of every outcome."""
        return {outcome: self.get_outcome_values(policy_name, outcome) for outcome in self.outcome_names}

    def get_cluster_ids(self, outcome: str, *policy_names: str) -> NDArray[np.intp] | None:
        """Return the clusters for an estimate of `outcome` that involves `policy_names`; see `EpisodeClusters`."""
        key = outcome, *policy_names
        if key not in self._cluster_id_cache:
            self._cluster_id_cache[key] = self.clusters.find_ids(outcome, *map(self.get_policy_outcomes, policy_names))
        return self._cluster_id_cache[key]

    def compute_episode_gains(self, policy_name: str) -> Float64Array:
        """Compute by how much a policy's measure is better than the baseline's, indexed [repeat, episode]."""
        values, baseline_values = map(self.get_outcome_values, (policy_name, self.baseline_name))
        return self.objective_sign * subtract_outcomes(values, baseline_values)

    @cached_property
    def outcome_names(self) -> list[str]:
        """The names of the simulator's outcomes and of those that the study derives from them."""
        return list(self.store.get_test_outcomes(PolicyRef(self.main_policy, 1)))

    @cached_property
    def binary_outcomes(self) -> set[str]:
        """The names of the outcomes whose values are all 0 or 1."""
        binary_outcomes = set()
        for outcome in self.outcome_names:
            values = np.array([self.get_outcome_values(policy_name, outcome) for policy_name in self.policy_names])
            if is_binary_outcome(values, outcome == self.objective.success):
                binary_outcomes.add(outcome)
        return binary_outcomes

    @property
    def is_binary_measure(self) -> bool:
        return self.objective.measure in self.binary_outcomes

    @cached_property
    def _outcome_bounds(self) -> dict[str, tuple[float, float]]:
        """The bounds of each outcome's mean: 0 if no test episode was negative, and also 1 if none exceeded 1."""
        bounds = {}
        for outcome in self.outcome_names:
            values = np.array([self.get_outcome_values(policy_name, outcome) for policy_name in self.policy_names])
            is_nonnegative = (values >= 0).sum() >= _MIN_VALUES_FOR_BOUNDS and not (values < 0).any()
            is_fraction = is_nonnegative and not (values > 1).any()
            bounds[outcome] = 0 if is_nonnegative else -np.inf, 1 if is_fraction else np.inf
        return bounds

    def is_trained(self, *policy_names: str) -> bool:
        """Return whether any of `policy_names` is trained, so that it differs between repeats."""
        return any(name in self.study.trained_learners for name in policy_names)

    def estimate_mean(self, policy_name: str, outcome: str | None = None, mask: Any = True) -> MeanEstimate:
        """Estimate a policy's mean of `outcome` (default: the measure) over the episodes in `mask`."""
        is_trained = self.is_trained(policy_name)
        outcome = outcome or self.objective.measure
        values = self.get_outcome_values(policy_name, outcome)
        cluster_ids = self.get_cluster_ids(outcome, policy_name)
        estimate = estimate_mean(values, mask, is_trained, outcome in self.binary_outcomes, cluster_ids=cluster_ids)
        ci_low, ci_high = np.clip([estimate.ci_low, estimate.ci_high], *self._outcome_bounds[outcome]).tolist()
        return estimate._replace(ci_low=ci_low, ci_high=ci_high)

    @cached_property
    def means(self) -> dict[str, dict[str, MeanEstimate]]:
        """The test means, indexed [policy name][outcome]."""
        return {
            name: {outcome: self.estimate_mean(name, outcome) for outcome in self.outcome_names}
            for name in self.policy_names
        }

    def estimate_gain(self, policy_name: str, mask: Any = True) -> GainEstimate:
        """Estimate a policy's gain over the strongest baseline alone, in the episodes in `mask`."""
        if policy_name == self.baseline_name:
            return GainEstimate(0, 0, 0)
        return self.estimate_difference(policy_name, self.baseline_name, mask=mask)

    def estimate_difference(
        self, policy_name: str, reference_name: str, tail_probability: float = TAIL_PROBABILITY, mask: Any = True
    ) -> GainEstimate:
        """Estimate the difference in the measure, signed so that it is positive if `policy_name` is better."""
        values, reference_values = map(self.get_outcome_values, (policy_name, reference_name))
        cluster_ids = self.get_cluster_ids(self.objective.measure, policy_name, reference_name)
        return self.compare_values(values, reference_values, cluster_ids, tail_probability, mask)

    def compare_values(
        self,
        values: Float64Array,
        reference_values: Float64Array,
        cluster_ids: NDArray[np.intp] | None,
        tail_probability: float = TAIL_PROBABILITY,
        mask: Any = True,
    ) -> GainEstimate:
        """Estimate by how much `values` of the measure are better than `reference_values`, on the test episodes."""
        is_binary = self.is_success_measure or is_binary_outcome(np.append(values, reference_values))
        scores, reference_scores = self.objective_sign * values, self.objective_sign * reference_values
        return estimate_gain(scores, reference_scores, self.is_paired, mask, is_binary, cluster_ids, tail_probability)

    @cached_property
    def gains(self) -> dict[str, GainEstimate]:
        """Each policy's gain over the strongest baseline, with a lower limit that holds against every baseline."""
        return {
            name: estimate_gain_over_baselines(name, self.baseline_names, self.estimate_difference)
            for name in self.policy_names
        }

    @cached_property
    def learner_comparisons(self) -> list[LearnerComparison]:
        """The comparison of every pair of learners, with simultaneous (Bonferroni) confidence intervals."""
        pairs = list(itertools.combinations(self.learner_names, 2))
        return [
            LearnerComparison(*pair, self.estimate_difference(*pair, TAIL_PROBABILITY / len(pairs))) for pair in pairs
        ]

    @cached_property
    def convergence(self) -> dict[str, ConvergenceStatus]:
        """Whether the learning curve of each trained policy had reached a plateau."""
        if self.study.opponent or self.study.tradeoff:
            # These curves concatenate several optimization runs, so their slope is meaningless.
            return dict.fromkeys(self.study.trained_learners, ConvergenceStatus("unknown"))
        statuses = {}
        for name in self.study.trained_learners:
            curves = [self.store.get_training_history(name, repeat)["curve"] for repeat in self.repeat_numbers]
            measure_std = compute_finite_std(self.get_outcome_values(name))
            statuses[name] = assess_convergence(curves, self.objective_sign, measure_std)
        return statuses

    @cached_property
    def gain_precision(self) -> dict[str, GainPrecision]:
        """Whether each learner's gain is significant, and what limits its precision."""
        return {
            name: assess_precision(self.compute_episode_gains(name), self.gains[name], self.block_size)
            for name in self.learner_names
        }

    def count_constant_repeats(self, learner_name: str) -> int:
        """Count the repeats in which a learner's final policy is a constant policy."""
        from ...learner.policies.composite import is_constant_policy

        policies = (self.load_policy(PolicyRef(learner_name, repeat)) for repeat in self.repeat_numbers)
        return sum(map(is_constant_policy, policies))

    def list_kept_baselines(self, learner_name: str) -> list[str]:
        """Return the name of the user's controller for each repeat in which one is a learner's final policy."""
        histories = (self.store.get_training_history(learner_name, repeat) for repeat in self.repeat_numbers)
        return [history["kept_baseline"] for history in histories if "kept_baseline" in history]

    def count_training_episodes(self, policy_name: str | None, repeat_number: int) -> int:
        """Count a policy's training episodes in `repeat_number`, including those of its teacher."""
        if policy_name not in self.study.trained_learners:
            return 0
        episode_count = int(self.store.get_training_history(policy_name, repeat_number)["episodes"])
        return episode_count + self.count_training_episodes(
            self.study.trained_learners[policy_name].teacher, repeat_number
        )

    def count_failures(self, policy_name: str) -> dict[str, int]:
        """Count a policy's retried and failed episodes over all repeats.

        Returns:
            The counts `test_retried` and `test_failed` for its test episodes, and `other_retried` and `other_failed`
            for its training, its rule extraction and, for `fixed`, the baseline selection.
        """
        test_results = [self.store.get_test_result(PolicyRef(policy_name, repeat)) for repeat in self.repeat_numbers]
        other_results = [result for policy_ref, result in self.extractions.items() if policy_ref.name == policy_name]
        if policy_name in self.study.trained_learners:
            other_results += [self.store.get_training_history(policy_name, repeat) for repeat in self.repeat_numbers]
        if policy_name == "fixed":
            other_results += [self.store.get_baseline_selection(repeat) for repeat in self.repeat_numbers]
        return {
            f"{phase}_{kind}": sum(job_result.get(kind, 0) for job_result in job_results)
            for phase, job_results in (("test", test_results), ("other", other_results))
            for kind in ("retried", "failed")
        }
