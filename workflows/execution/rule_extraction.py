"""A single rule extraction. The step `extract` and `turnlink extract` both use `ExtractionTask`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from threadpoolctl import threadpool_limits

from ...learner.imitation.encoded_teacher import imitate_with_encoded_inputs
from ...learner.multi_agent.payoff_matrix import LEARNER_SIDE, OPPONENT_SIDE
from ...learner.policies import Constant, Policy, RuleList
from ...learner.policies.composite import CompositePolicy, is_exact_rule_form
from ...learner.policies.mixture import MixturePolicy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.training.arena import Arena
from ...learner.training.multipliers import LagrangeMultipliers
from ...learner.trajectories.schedule import CaseTable, Schedule
from ...learner.trajectories.turns import Turns
from ...rules import ExtractionResult, ExtractorOutput, fit_rules, measure_rules
from ...rules.editing.search import RuleEditor, adapt_teacher
from ..config.cases import build_test_schedule, create_rng
from ..config.factories import build_objective
from ..config.study import Study
from .composite_rules import extract_composite_rules
from .double_oracle import DoubleOracle
from .rule_budgets import EDIT_METHOD, count_measurement_episodes, split_extraction_budget
from .rule_comparison import Outcomes, RuleComparison
from .rule_edits import measure_edits

_OPPONENT_WEIGHTS = (0.75, 0.25)  # of the adaptive opponent and the default opponent, during extraction


@dataclass(frozen=True)
class ExtractionTask:
    """The extraction of rules from one policy.

    Attributes:
        study: The study of the policy's side, which provides the episode budget and the objective.
        policy: The policy to approximate.
        repeat_number: The 1-based number of the repeat, which selects the random streams.
        cases: The training and validation cases.
        runner: The runner of the episodes that fit and measure the rules.
        test_runner: The runner of the test episodes. It differs from `runner` only in the opponent.
        turns: A sample of the turns recorded while `policy` was trained.
        start: The user's rules, which the extractor `edit` starts from.
    """

    study: Study
    policy: Policy
    repeat_number: int
    cases: tuple[CaseTable, CaseTable]
    runner: EpisodeRunner
    test_runner: EpisodeRunner
    turns: Turns | None = None
    start: RuleList | None = None

    def assign_learner_side(self, double_oracle: DoubleOracle, opponent: Policy) -> Self:
        """Return a task that extracts against a mixture of `opponent` and the default, and tests against the latter."""
        mixture = MixturePolicy([opponent, Constant()], _OPPONENT_WEIGHTS)
        runner, test_runner = (double_oracle.create_runner(LEARNER_SIDE, other) for other in (mixture, Constant()))
        return replace(self, runner=runner, test_runner=test_runner)

    def assign_opponent_side(self, double_oracle: DoubleOracle, learner_policy: Policy) -> Self:
        """Return a task in which `policy` is the opponent's, and plays against `learner_policy`."""
        runner = double_oracle.create_runner(OPPONENT_SIDE, learner_policy)
        return replace(self, study=double_oracle.sides[OPPONENT_SIDE].study, runner=runner, test_runner=runner)

    def fit_rules(self, extractor_name: str, multipliers: LagrangeMultipliers | None = None) -> ExtractorOutput:
        """Fit rules on training and validation episodes. `multipliers` scalarize a Pareto front member's objective.

        Raises:
            UnsupportedPolicyError: If the extractor does not support the policy.
        """
        arena = self._create_arena(extractor_name, multipliers)
        validation_fraction = split_extraction_budget(self.study.extraction_budget)[1] / arena.budget
        fit_policy = partial(
            imitate_with_encoded_inputs, fit_rules, method=extractor_name, validation_fraction=validation_fraction
        )
        with threadpool_limits(1):
            if isinstance(self.policy, CompositePolicy):
                return ExtractorOutput(extract_composite_rules(self.policy, arena, fit_policy))
            return fit_policy(self.policy, arena, turns=self.turns)

    def extract_rules(self, extractor_name: str, test_schedule: Schedule) -> ExtractionResult:
        """Call `fit_rules`, and measure the rules on held-out episodes.

        If `test_runner` has a different opponent, the result's warnings compare the rules with the policy on
        `test_schedule` against the opponents of `runner`.
        """
        schedule = self._build_measurement_schedule(count_measurement_episodes(len(test_schedule.seeds)))
        with threadpool_limits(1):
            if extractor_name == EDIT_METHOD:
                result = self._edit_rules(schedule, test_schedule)
            else:
                rules, notes, _ = self.fit_rules(extractor_name)
                result = measure_rules(rules, notes, self.policy, self.runner, schedule)
        rules = result.policy
        if self.runner is self.test_runner or is_exact_rule_form(rules, self.policy):
            return result
        outcomes, policy_outcomes = (
            self.runner.run_episodes(policy, test_schedule).outcomes for policy in (rules, self.policy)
        )
        label = "their policy when both face the mixture of opponents"
        warnings = self._create_comparison(test_schedule).describe_losses(outcomes, policy_outcomes, label)
        return result._replace(warnings=(*result.warnings, *warnings))

    def compare_rules(
        self, rules: RuleList, outcomes: Outcomes, baselines: dict[str, Policy], test_schedule: Schedule
    ) -> list[str]:
        """Run `test_schedule` with the policy and `baselines`, and return warnings about `rules` with `outcomes`."""

        def run_test(policy: Policy) -> Outcomes:
            return self.test_runner.run_episodes(policy, test_schedule).outcomes

        policy_outcomes = None if is_exact_rule_form(rules, self.policy) else run_test(self.policy)
        baseline_outcomes = {name: run_test(baseline) for name, baseline in baselines.items()}
        return self._create_comparison(test_schedule).build_warnings(outcomes, policy_outcomes, baseline_outcomes)

    def _create_arena(self, extractor_name: str, multipliers: LagrangeMultipliers | None = None) -> Arena:
        rng = create_rng(self.study, self.repeat_number, "rules", extractor_name)
        objective = build_objective(self.study, self.runner.coupling.description)._replace(multipliers=multipliers)
        budget = sum(split_extraction_budget(self.study.extraction_budget))
        return Arena(self.runner, self.policy.signature, budget, rng, *self.cases, objective)

    def _edit_rules(self, measurement_schedule: Schedule, test_schedule: Schedule) -> ExtractionResult:
        """Edit `start`, measure the result on `measurement_schedule`, and each edit's gain on `test_schedule`."""
        edited_rules = RuleEditor().edit_rules(self.policy, replace(self._create_arena(EDIT_METHOD), start=self.start))
        teacher = adapt_teacher(self.policy, edited_rules.versions[0])
        result = measure_rules(edited_rules.rules, (), teacher, self.runner, measurement_schedule)
        return measure_edits(self.study, self.test_runner, edited_rules, test_schedule, result)

    def _create_comparison(self, test_schedule: Schedule) -> RuleComparison:
        return RuleComparison(self.study, self.runner.coupling.description, test_schedule)

    def _build_measurement_schedule(self, episode_count: int) -> Schedule:
        """Return test episodes in random order. They are not replications, so that as many cases as possible occur."""
        study = self.study.model_copy(update={"test_episodes": episode_count, "replications": None})
        schedule = build_test_schedule(study, self.runner.coupling.description, self.repeat_number)
        order = create_rng(study, self.repeat_number, "rule measurement").permutation(len(schedule.seeds))
        return schedule.select_rows(order[:episode_count])
