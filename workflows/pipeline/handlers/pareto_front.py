"""The handler that tests the Pareto front that `train` or `search_constants` selected on validation cases."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...execution.rule_budgets import get_member_budget
from ..job_cache import read_job_result
from ..job_context import JobContext, get_failure_counts
from ..paths import FRONT_MEMBER_STEM

if TYPE_CHECKING:
    from ....learner.policies import Policy, RuleList
    from ....learner.rollout.episode_runner import EpisodeRunner


class _LearnerRules(NamedTuple):
    """The rules that the step `extract` fitted to a learner's policy, which is also a member of its Pareto front.

    Attributes:
        member_index: The index of that member.
        rules: The rule list.
        outcomes: The outcomes of the rule list in the test episodes.
    """

    member_index: int
    rules: RuleList
    outcomes: dict[str, Any]


def evaluate_pareto_front(context: JobContext) -> None:
    """Run the test episodes with each member of a Pareto front and with its rules, and write both."""
    members = context.read_result("history")["front"]
    with context.open_episode_runner() as runner:
        from ....learner.loading.rule_text import format_policy, format_warnings, get_source_text
        from ....learner.policies.composite import is_exact_rule_form
        from ....learner.policies.mixture import MixturePolicy
        from ....learner.policies.serialization import deserialize_policy, serialize_policy
        from ...execution.rule_comparison import RuleComparison

        comparison = RuleComparison(context.study, context.description, context.load_test_schedule())
        policies = [deserialize_policy(member["policy"]) for member in members]
        fingerprints = [policy.compute_fingerprint() for policy in policies]
        member_results = []
        learner_rules = _load_learner_rules(context, fingerprints)
        known_rules = {fingerprints[learner_rules.member_index]: learner_rules.rules} if learner_rules else {}
        rule_lists = _extract_front_rules(context, runner, policies, members, known_rules)
        for member_number, (policy, rule_list) in enumerate(zip(policies, rule_lists, strict=True), 1):
            stem = context.job._replace(number=member_number).format_path(FRONT_MEMBER_STEM)
            context.write_policy(f"{stem}.json", policy)
            member_result: dict[str, Any] = {"file": f"{stem}.json", "kind": policy.kind}
            outcomes = runner.run_episodes(policy, context.load_test_schedule()).outcomes
            member_result |= _estimate_test_means(context, outcomes)
            if isinstance(policy, MixturePolicy):
                component_numbers = [
                    fingerprints.index(component.compute_fingerprint()) + 1 for component in policy.policies
                ]
                member_result["mixes"] = list(zip(component_numbers, policy.weights.tolist(), strict=True))
            if rule_list:
                member_result["rules"] = {"file": f"{stem}.txt", "policy": serialize_policy(rule_list)}
                warnings = []
                if not is_exact_rule_form(rule_list, policy):
                    if learner_rules and learner_rules.member_index == member_number - 1:
                        rule_outcomes = learner_rules.outcomes
                    else:
                        rule_outcomes = runner.run_episodes(rule_list, context.load_test_schedule()).outcomes
                    criteria = comparison.objective.tradeoff
                    warnings = comparison.describe_losses(rule_outcomes, outcomes, "their policy", criteria)
                    member_result["rules"] |= _estimate_test_means(context, rule_outcomes) | {"warnings": warnings}
                text = get_source_text(policy) or format_warnings(warnings) + format_policy(rule_list)
                context.write_file(f"{stem}.txt", text)
            member_results.append(member_result)
    context.write_result("front", {"members": member_results} | get_failure_counts(runner))


def _load_learner_rules(context: JobContext, fingerprints: list[bytes]) -> _LearnerRules | None:
    """Load the first rule list extracted from the job's policy, whose fingerprint is one of `fingerprints`.

    Return None if there is none, or if the policy converts to a rule list exactly.
    """
    from ....learner.policies import RuleList
    from ....learner.policies.composite import convert_to_rule_list
    from ....learner.policies.serialization import deserialize_policy

    extractions = (read_job_result(context.output_directory / name) for name in context.files_by_role["extractions"])
    if not (extraction := next((result for result in extractions if "policy" in result), None)):
        return None
    policy = context.load_input_policy("policy")
    if convert_to_rule_list(policy) or (fingerprint := policy.compute_fingerprint()) not in fingerprints:
        return None
    rules = deserialize_policy(extraction["policy"])
    assert isinstance(rules, RuleList)
    outcomes = {name: np.array(column, np.float64) for name, column in extraction["outcomes"].items()}
    return _LearnerRules(fingerprints.index(fingerprint), rules, outcomes)


def _estimate_test_means(context: JobContext, outcomes: dict[str, Any]) -> dict[str, Any]:
    """Return the mean and confidence interval of each outcome, over the test episodes that report it."""
    from ...execution.clusters import EpisodeClusters
    from ...statistics import estimate_mean, is_binary_outcome

    outcomes = {name: column[None] for name, column in outcomes.items()}
    clusters = EpisodeClusters(context.study, [context.load_test_schedule()])
    means = {
        name: estimate_mean(
            values,
            is_binary=is_binary_outcome(values, name == "success"),
            cluster_ids=clusters.find_ids(name, outcomes),
        )
        for name, values in outcomes.items()
    }
    return {
        "means": {name: [None if math.isnan(value) else value for value in mean[:3]] for name, mean in means.items()}
    }


def _extract_front_rules(
    context: JobContext,
    runner: EpisodeRunner,
    policies: list[Policy],
    front_members: list[dict[str, Any]],
    known_rules: dict[bytes, RuleList],
) -> list[RuleList | None]:
    """Return the rules of each of `policies`, or None where no extractor supports the policy.

    The policies that need extraction share the extraction budget. A mixture's rules combine those of its components.
    `known_rules` holds the rule lists that already exist, by the fingerprint of their policy.
    """
    from ....learner.policies.composite import convert_to_rule_list
    from ....learner.policies.mixture import MixturePolicy

    indices_to_extract = [
        index
        for index, candidate in enumerate(policies)
        if not isinstance(candidate, MixturePolicy) and not convert_to_rule_list(candidate)
    ]
    episodes_per_policy = get_member_budget(context.study, len(indices_to_extract))
    rules_by_fingerprint = {
        policies[index].compute_fingerprint(): _extract_member_rules(
            context, runner, policies[index], front_members[index], episodes_per_policy
        )
        for index in indices_to_extract
        if policies[index].compute_fingerprint() not in known_rules
    }

    def get_rules(policy: Policy) -> RuleList | None:
        if rules := known_rules.get(policy.compute_fingerprint()):
            return rules
        if not isinstance(policy, MixturePolicy):
            return convert_to_rule_list(policy) or rules_by_fingerprint[policy.compute_fingerprint()]
        component_rules = [rule_list for component in policy.policies if (rule_list := get_rules(component))]
        if len(component_rules) < len(policy.policies):
            return None
        return policy.copy_with_policies(component_rules).flatten_to_rule_list()

    rule_lists = []
    for policy in policies:
        rules = get_rules(policy)
        signature = policy.signature
        rule_lists.append(
            rules and rules.copy_with_training_metadata(signature.decide_every, signature.squads, signature.team)
        )
    return rule_lists


def _extract_member_rules(
    context: JobContext, runner: EpisodeRunner, policy: Policy, front_member: dict[str, Any], episode_count: int
) -> RuleList | None:
    """Extract rules from `policy` with the first of the study's extractors that supports it."""
    from ....rules import UnsupportedPolicyError
    from ...config.factories import build_objective
    from ...execution.multi_objective import build_member_multipliers
    from ...execution.rule_extraction import ExtractionTask

    study = context.study.model_copy(update={"rule_episodes": episode_count})
    multipliers = build_member_multipliers(front_member, build_objective(study, context.description))
    task = ExtractionTask(study, policy, context.job.repeat, context.load_stage_cases()[-1], runner, runner)
    for method in study.rules:
        try:
            return task.fit_rules(method, multipliers).rules
        except UnsupportedPolicyError:
            continue
    return None
