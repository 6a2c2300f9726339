"""The handlers that extract rules from a policy, test them, and write their text."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...config.study import BASELINES
from ...execution.rule_budgets import EDIT_METHOD
from ...result_paths import get_arrays_path
from ..job_cache import read_job_result
from ..job_context import JobContext
from ..paths import RULES_POLICY
from .adversarial import create_double_oracle, load_final_opponent
from .evaluation import evaluate_and_record_policy

if TYPE_CHECKING:
    from ....learner.policies import Policy, RuleList
    from ....learner.rollout.episode_runner import EpisodeRunner
    from ...execution.rule_extraction import ExtractionTask

_RECORDED_REPEAT_COUNT = 3  # the report describes the effect of each rule from the recordings of these repeats


def extract_learner_rules(context: JobContext) -> None:
    """Extract rules from a learner's policy, using the turns that its training recorded."""
    with context.open_episode_runner(include_opponent=True) as runner:
        from ....learner.trajectories.sample import load_turns
        from ...execution.rule_edits import find_typed_baseline, load_start_rules

        task = _create_task(context, context.load_input_policy("policy"), runner)
        turns_path = context.output_directory / get_arrays_path(context.get_file_name("history"))
        if turns_path.exists():
            task = replace(task, turns=load_turns(turns_path))
        if context.job.method == EDIT_METHOD and (reference := find_typed_baseline(context.study)):
            task = replace(task, start=load_start_rules(reference, runner.coupling.description))
        if context.study.opponent:
            task = task.assign_learner_side(create_double_oracle(context, runner), load_final_opponent(context))
        rules, result = _extract_and_test_rules(context, task)
    context.write_result("extraction", result)
    if rules:
        context.write_policy(context.job.format_path(RULES_POLICY), rules)


def write_rule_text(context: JobContext) -> None:
    """Write the text of a learner's rules, after comparing their test outcomes with the policy's and the baselines'."""
    from ...execution.rule_comparison import RuleComparison

    extraction = context.read_result("extraction")
    warnings = []
    if "policy" in extraction:
        baseline_files = zip((*BASELINES, *context.study.baselines), context.files_by_role["baselines"], strict=True)
        baseline_outcomes = {
            name: read_job_result(context.output_directory / file_name)["outcomes"]
            for name, file_name in baseline_files
        }
        comparison = RuleComparison(context.study, context.description, context.load_test_schedule())
        warnings = comparison.review_extraction(
            extraction, context.read_result("evaluation")["outcomes"], baseline_outcomes
        )
    _write_text(context, extraction, warnings)


def extract_opponent_rules(context: JobContext) -> None:
    """Extract rules from the best response behind a learner's worst case, in episodes against that learner's policy."""
    with context.open_episode_runner(include_opponent=True) as runner:
        from ....learner.loading.rule_text import format_policy
        from ....learner.policies import Constant
        from ....learner.policies.composite import convert_to_rule_list

        task = _create_task(context, context.load_input_policy("response"), runner)
        task = task.assign_opponent_side(create_double_oracle(context, runner), context.load_input_policy("policy"))
        rules, result = _extract_and_test_rules(context, task)
        if rules:
            test_schedule = context.load_test_schedule()
            result["warnings"] = task.compare_rules(rules, result["outcomes"], {"untuned": Constant()}, test_schedule)
    context.write_result("extraction", result)
    # No extractor supports a constant, which is a common best response and is itself one rule.
    if not rules and task.policy.signature.outputs and (rules := convert_to_rule_list(task.policy)):
        context.write_file(context.get_file_name("text"), format_policy(rules))
    else:
        _write_text(context, result, result.get("warnings", []))
    if rules:
        context.write_policy(context.get_file_name("text").removesuffix(".txt") + ".json", rules)


def _create_task(context: JobContext, policy: Policy, runner: EpisodeRunner) -> ExtractionTask:
    """Return the task that extracts rules from `policy` with `runner`, on the cases of the job's last stage."""
    from ...execution.rule_extraction import ExtractionTask

    return ExtractionTask(context.study, policy, context.job.repeat, context.load_stage_cases()[-1], runner, runner)


def _extract_and_test_rules(context: JobContext, task: ExtractionTask) -> tuple[RuleList | None, dict[str, Any]]:
    """Return the rules of `task`, or None if the job's extractor does not support it, and the job's result."""
    from ....learner.policies.composite import is_exact_rule_form
    from ....learner.policies.serialization import serialize_policy
    from ....rules import UnsupportedPolicyError
    from ...execution.rule_ablation import compute_ablation_losses

    test_schedule = context.load_test_schedule()
    try:
        extraction = task.extract_rules(context.job.method, test_schedule)
    except UnsupportedPolicyError as error:
        return None, {"reason": str(error)}
    rules = extraction.policy
    result = {
        "policy": serialize_policy(rules),
        "exact": is_exact_rule_form(rules, task.policy),
        "fidelity": extraction.fidelity,
        "text": extraction._replace(warnings=()).text,
        "shares": extraction.firing_fractions,
        "notes": extraction.notes,
        "warnings": extraction.warnings,
    }
    if extraction.edits:
        result["edits"] = [
            {"edit": edit.description, "gain": edit.gain, "low": edit.ci_low, "high": edit.ci_high}
            for edit in extraction.edits
        ]
    should_record = context.job.repeat <= _RECORDED_REPEAT_COUNT
    test_result = evaluate_and_record_policy(context, task.test_runner, rules, "extraction", should_record)
    losses = compute_ablation_losses(task.study, task.test_runner, rules, test_schedule, test_result["outcomes"])
    return rules, result | test_result | {"worth": losses}


def _write_text(context: JobContext, extraction: dict[str, Any], warnings: list[str]) -> None:
    """Write the output `text`: `warnings` and the rules of `extraction`, or the reason why it has no rules."""
    from ....learner.loading.rule_text import format_warnings

    if "policy" in extraction:
        text = format_warnings(warnings) + extraction["text"]
    else:
        text = f"{context.job.method} does not fit this policy: {extraction['reason']}\n"
    context.write_file(context.get_file_name("text"), text)
