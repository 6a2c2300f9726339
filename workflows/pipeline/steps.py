"""The steps of a study. To add one, insert a `Step` before `compare` and write its handler.

    describe -> training_cases -> train (after its teacher), search_constants -> choose_fixed
             -> test_cases     -> evaluate, extract -> rules_as_text
                                  with a `tradeoff`: extract -> test_front
                                  with an `opponent`: attack -> worst_case -> extract_opponent; final_pair
    all of these -> compare -> report

Every parse of the workflow imports this module, so it must not import handlers or slow libraries.
"""

from ...learner.training.objective import MAX_PARETO_FRONT_SIZE
from .. import result_paths
from ..config.study import BASELINES, Study
from ..execution.rule_budgets import (
    EDIT_METHOD,
    count_edit_test_episodes,
    count_extraction_episodes,
    count_front_extraction_episodes,
)
from ..execution.training_plan import count_training_episodes, get_trained_teacher
from ..provenance.source_code import PACKAGES
from . import paths
from .fingerprinter import StudyFingerprinter
from .jobs import Job
from .step_definition import InputFunction, Step

_CASE_SETTINGS = ("seed", "design", "replications")
_ROLLOUT_SETTINGS = (
    "decide_every",
    "objective",
    "constraints",
    "tradeoff",
    "learning",
    "playing",
    "failure_limits",
    "opponent_side",
)
_TRAINING_SETTINGS = (
    *_ROLLOUT_SETTINGS,
    "seed",
    "adapt",
    "reward",
    "roles",
    "opponent",
    "budget",
    "stages",
    "parallel_episodes",
)
_EXTRACTION_SETTINGS = (*_TRAINING_SETTINGS, "rule_episodes")
_MAX_WORST_REPLAYS = 3
_EXTRACTION_CODE = ("rules", "workflows/statistics.py")

_SIMULATOR_INPUT = {"simulator": result_paths.SIMULATOR}
_TRAINING_INPUTS = _SIMULATOR_INPUT | {"cases": result_paths.TRAINING_CASES}
_TEST_INPUTS = _SIMULATOR_INPUT | {"tests": result_paths.TEST_CASES}
_LEARNER_INPUTS = {"policy": result_paths.POLICY, "history": result_paths.TRAINING_HISTORY}


def _create_trained_input_function(pattern: str) -> InputFunction:
    """Return an input function that yields `pattern` for a trained policy, and no file for an untrained baseline."""
    return lambda study, job: [job.format_path(pattern)] if job.policy in study.trained_learners else []


def _list_teacher_files(study: Study, job: Job) -> list[str]:
    """Return the policy and the history of the learner that teaches `job.policy`, if there is one."""
    teacher = get_trained_teacher(study, job.policy)
    if teacher is None:
        return []
    # The policy `fixed` is selected after all learners are trained, so they imitate the constant search's result.
    pattern = paths.BEST_CONSTANT if teacher == "fixed" else result_paths.POLICY
    return [result_paths.format_path(path, teacher, job.repeat) for path in (pattern, result_paths.TRAINING_HISTORY)]


def _list_learner_histories(study: Study, job: Job) -> list[str]:
    # With an opponent, each learner's constants were evaluated against different opponents and are not comparable.
    learner_names = [] if study.opponent else study.learners
    return [result_paths.format_path(result_paths.TRAINING_HISTORY, name, job.repeat) for name in learner_names]


def _list_exploiter_files(study: Study, job: Job) -> list[str]:
    numbers = study.get_exploiter_numbers(job.policy)
    return [job._replace(number=number).format_path(paths.EXPLOITER) for number in numbers]


def _list_extractions(study: Study, job: Job) -> list[str]:
    """Return the extractions that approximate `job.policy` itself. The extractor `edit` keeps a user's rules."""
    methods = [method for method in study.rules if method != EDIT_METHOD]
    return [job._replace(method=method).format_path(result_paths.EXTRACTION) for method in methods]


def _list_baseline_evaluations(study: Study, job: Job) -> list[str]:
    return [job._replace(policy=name).format_path(result_paths.EVALUATION) for name in (*BASELINES, *study.baselines)]


def _is_main_adversarial_learner(study: Study, job: Job) -> bool:
    return study.opponent is not None and job.policy == study.main_learner


def _count_extraction_episodes(study: Study, job: Job, test_episode_count: int) -> int:
    test_count = 3 if study.opponent else 1  # with an opponent, the job also tests the policy and one more matchup
    episode_count = count_extraction_episodes(study, test_episode_count) + test_count * test_episode_count
    episode_count += count_edit_test_episodes(job.method, test_episode_count)
    return episode_count + study.get_ablation_budget(test_episode_count)


def count_worst_replays(job: Job) -> int:
    """Return the maximum number of worst test episodes that the `evaluate` job reruns in order to record them."""
    return _MAX_WORST_REPLAYS if job.repeat == 1 and job.policy != "untuned" else 0


def _count_worst_case_episodes(study: Study, job: Job, test_episode_count: int) -> int:
    opponent_count = len(study.get_exploiter_numbers(job.policy)) + 3  # the constant, final and default opponents
    return study.constant_response_budget + opponent_count * (
        study.get_worst_case_budget(test_episode_count) + test_episode_count
    )


STEPS = (
    Step(
        name="describe",
        description="Probe the simulator for its description, its source files, its determinism and its cost.",
        handler="handlers.preparation:describe_simulator",
        outputs={"simulator": result_paths.SIMULATOR},
        setting_keys=(*_CASE_SETTINGS, "training_factors", "unsized", "decide_every", "is_sweep"),
        fingerprint_functions=(StudyFingerprinter.fingerprint_simulator,),
        is_reusable=False,
    ),
    Step(
        name="training_cases",
        description="Sample the training and validation cases of a repeat.",
        handler="handlers.preparation:sample_training_cases",
        wildcards=("repeat",),
        condition=lambda study, job: study.opponent is not None or not study.is_sweep,
        inputs=_SIMULATOR_INPUT,
        outputs={"cases": result_paths.TRAINING_CASES},
        setting_keys=(*_CASE_SETTINGS, "training_factors", "stages", "cases"),
        priority=4,
        is_local=True,
    ),
    Step(
        name="test_cases",
        description="Sample the test episodes of a repeat, which all policies share.",
        handler="handlers.preparation:sample_test_cases",
        wildcards=("repeat",),
        inputs=_SIMULATOR_INPUT,
        outputs={"tests": result_paths.TEST_CASES},
        setting_keys=(*_CASE_SETTINGS, "factors", "test_episodes", "test_episode_cap"),
        priority=4,
        is_local=True,
    ),
    Step(
        name="train",
        description="Train a learner, and record its learning curve, its notes and the constant policies it found.",
        handler="handlers.training:train_policy",
        wildcards=("learner", "repeat"),
        inputs={**_TRAINING_INPUTS, "teacher": _list_teacher_files},
        outputs={"policy": result_paths.POLICY, "history": result_paths.TRAINING_HISTORY},
        setting_keys=(*_TRAINING_SETTINGS, "baselines"),
        fingerprint_functions=(StudyFingerprinter.fingerprint_learner,),
        count_episodes=lambda study, job, test_count: count_training_episodes(study),
        priority=3,
    ),
    Step(
        name="search_constants",
        description="Search for the best constant policy, with the budget of a learner.",
        handler="handlers.training:train_policy",
        wildcards=("repeat",),
        condition=lambda study, job: not study.is_sweep,
        inputs=_TRAINING_INPUTS,
        outputs={"policy": paths.BEST_CONSTANT, "history": paths.FIXED_TRAINING_HISTORY},
        setting_keys=_TRAINING_SETTINGS,
        count_episodes=lambda study, job, test_count: count_training_episodes(study),
        priority=2,
    ),
    Step(
        name="choose_fixed",
        description="On validation cases, select `fixed` among a repeat's constant policies.",
        handler="handlers.training:select_fixed_policy",
        wildcards=("repeat",),
        condition=lambda study, job: not study.is_sweep,
        inputs={**_TRAINING_INPUTS, "constant": paths.BEST_CONSTANT, "histories": _list_learner_histories},
        outputs={"policy": paths.FIXED_POLICY, "choice": result_paths.BASELINE_SELECTION},
        setting_keys=(*_TRAINING_SETTINGS, "baselines", "learner_names"),
        count_episodes=lambda study, job, test_count: study.selection_budget,
        priority=1,
    ),
    Step(
        name="evaluate",
        description="Run the test episodes of a repeat with one policy.",
        handler="handlers.evaluation:evaluate_policy",
        wildcards=("policy", "repeat"),
        inputs={**_TEST_INPUTS, "policy": _create_trained_input_function(result_paths.POLICY)},
        outputs={"outcomes": result_paths.EVALUATION},
        setting_keys=_ROLLOUT_SETTINGS,
        fingerprint_functions=(StudyFingerprinter.fingerprint_baseline,),
        count_episodes=lambda study, job, test_count: test_count + count_worst_replays(job),
    ),
    Step(
        name="extract",
        description="Extract rules from a learner's policy, and run the test episodes with them.",
        handler="handlers.extraction:extract_learner_rules",
        wildcards=("learner", "repeat", "method"),
        requires_policy_inputs=True,
        inputs=_TRAINING_INPUTS | _TEST_INPUTS | _LEARNER_INPUTS,
        outputs={"extraction": result_paths.EXTRACTION},
        setting_keys=_EXTRACTION_SETTINGS,
        fingerprint_functions=(StudyFingerprinter.fingerprint_extractors,),
        source_paths=_EXTRACTION_CODE,
        count_episodes=_count_extraction_episodes,
        priority=2,
    ),
    Step(
        name="rules_as_text",
        description="Write extracted rules as text, with a warning if they are worse than their policy or a baseline.",
        handler="handlers.extraction:write_rule_text",
        wildcards=("learner", "repeat", "method"),
        requires_policy_inputs=True,
        inputs={
            **_TEST_INPUTS,
            "extraction": result_paths.EXTRACTION,
            "evaluation": result_paths.EVALUATION,
            "baselines": _list_baseline_evaluations,
        },
        outputs={"text": paths.RULES_TEXT},
        setting_keys=(*_EXTRACTION_SETTINGS, *_CASE_SETTINGS, "baselines"),
        source_paths=_EXTRACTION_CODE,
        is_local=True,
    ),
    Step(
        name="test_front",
        description="Test each policy of a Pareto front and extract its rules. Both are written to front/.",
        handler="handlers.pareto_front:evaluate_pareto_front",
        wildcards=("policy", "repeat"),
        condition=lambda study, job: study.tradeoff is not None and job.policy in study.trained_learners,
        inputs={
            **_TRAINING_INPUTS,
            **_TEST_INPUTS,
            "history": result_paths.TRAINING_HISTORY,
            "policy": lambda study, job: [job.format_path(result_paths.POLICY)] if job.policy in study.learners else [],
            "extractions": _list_extractions,
        },
        extraction_roles=("extractions",),
        outputs={"front": result_paths.PARETO_FRONT},
        setting_keys=_EXTRACTION_SETTINGS,
        fingerprint_functions=(StudyFingerprinter.fingerprint_extractors,),
        source_paths=_EXTRACTION_CODE,
        count_episodes=lambda study, job, test_count: (
            count_front_extraction_episodes(study) + 2 * MAX_PARETO_FRONT_SIZE * test_count
        ),
        priority=2,
    ),
    Step(
        name="attack",
        description="Train a new opponent against a final policy, with the full budget of a learner.",
        handler="handlers.adversarial:train_exploiter",
        wildcards=("policy", "repeat", "number"),
        condition=lambda study, job: job.number in study.get_exploiter_numbers(job.policy),
        inputs={**_TRAINING_INPUTS, "policy": _create_trained_input_function(result_paths.POLICY)},
        outputs={"reply": paths.EXPLOITER},
        setting_keys=_TRAINING_SETTINGS,
        fingerprint_functions=(StudyFingerprinter.fingerprint_baseline,),
        count_episodes=lambda study, job, test_count: study.budget,
        priority=1,
    ),
    Step(
        name="worst_case",
        description="Find a policy's strongest opponent on validation cases, and test it against every opponent.",
        handler="handlers.adversarial:evaluate_worst_case",
        wildcards=("policy", "repeat"),
        condition=lambda study, job: study.opponent is not None,
        inputs={
            **_TRAINING_INPUTS,
            **_TEST_INPUTS,
            "policy": _create_trained_input_function(result_paths.POLICY),
            "history": _create_trained_input_function(result_paths.TRAINING_HISTORY),
            "replies": _list_exploiter_files,
        },
        outputs={"worst": result_paths.WORST_CASE, "response": result_paths.STRONGEST_OPPONENT},
        setting_keys=_TRAINING_SETTINGS,
        fingerprint_functions=(StudyFingerprinter.fingerprint_baseline,),
        count_episodes=_count_worst_case_episodes,
    ),
    Step(
        name="final_pair",
        description="Train a best response to the opponent's equilibrium policy, and record episodes at equilibrium.",
        handler="handlers.adversarial:evaluate_equilibrium_opponent",
        wildcards=("learner", "repeat"),
        condition=_is_main_adversarial_learner,
        inputs={**_TRAINING_INPUTS, **_TEST_INPUTS, **_LEARNER_INPUTS, "teacher": _list_teacher_files},
        outputs={"pair": result_paths.FINAL_PAIR},
        setting_keys=(*_TRAINING_SETTINGS, "baselines"),
        fingerprint_functions=(StudyFingerprinter.fingerprint_learner,),
        count_episodes=lambda study, job, test_count: study.budget + 2 * test_count,
        priority=1,
    ),
    Step(
        name="extract_opponent",
        description="Extract rules from a learner's best response, and run the test episodes with them.",
        handler="handlers.extraction:extract_opponent_rules",
        wildcards=("learner", "repeat", "method"),
        condition=lambda study, job: _is_main_adversarial_learner(study, job) and job.repeat == 1,
        inputs={
            **_TRAINING_INPUTS,
            **_TEST_INPUTS,
            "policy": result_paths.POLICY,
            "response": result_paths.STRONGEST_OPPONENT,
        },
        outputs={"text": paths.OPPONENT_RULES_TEXT, "extraction": result_paths.OPPONENT_EXTRACTION},
        setting_keys=_EXTRACTION_SETTINGS,
        fingerprint_functions=(StudyFingerprinter.fingerprint_extractors,),
        source_paths=_EXTRACTION_CODE,
        count_episodes=_count_extraction_episodes,
        priority=2,
    ),
    Step(
        name="compare",
        description="Verify that the simulator did not change during the study, and write the tables.",
        handler="publishing:write_tables",
        reads_all_results=True,
        outputs={
            name: f"{name}.csv"
            for name in ("episodes", "comparison", "rules", "effects", "outcomes", "pairwise", "front", "crossplay")
        },
        output_conditions={
            "front": lambda study: study.tradeoff is not None,
            "crossplay": lambda study: study.opponent is not None,
        },
        fingerprint_functions=(StudyFingerprinter.fingerprint_study, StudyFingerprinter.fingerprint_simulator),
        source_paths=PACKAGES,
        is_reusable=False,
    ),
    Step(
        name="report",
        description="Write the report, and the settings from which the study can be run again.",
        handler="publishing:write_report",
        reads_all_results=True,
        outputs={"page": "report.html", "record": "study.json"},
        fingerprint_functions=(StudyFingerprinter.fingerprint_study, StudyFingerprinter.fingerprint_simulator),
        source_paths=PACKAGES,
        is_reusable=False,
    ),
    # Whether the files below exist is known only after `train` or `extract` has run, so they cannot be declared as its
    # outputs. These steps make them available as targets and as inputs of a user's rules.
    Step(
        name="notes",
        description="Provide a table that a training method recorded.",
        handler="handlers.optional_outputs:restore_optional_output",
        wildcards=("learner", "repeat", "series"),
        is_on_demand=True,
        inputs={"producer": result_paths.TRAINING_HISTORY},
        outputs={"file": paths.NOTES},
        is_local=True,
    ),
    Step(
        name="policy_in_words",
        description="Provide the text form of a policy that has one.",
        handler="handlers.optional_outputs:restore_optional_output",
        wildcards=("learner", "repeat"),
        is_on_demand=True,
        inputs={"producer": result_paths.TRAINING_HISTORY},
        outputs={"file": paths.POLICY_TEXT},
        is_local=True,
    ),
    Step(
        name="rules_as_policy",
        description="Provide extracted rules as a policy file, if the extractor supports the policy.",
        handler="handlers.optional_outputs:restore_optional_output",
        wildcards=("learner", "repeat", "method"),
        is_on_demand=True,
        inputs={"producer": result_paths.EXTRACTION},
        outputs={"file": paths.RULES_POLICY},
        is_local=True,
    ),
)

STEPS_BY_NAME = {step.name: step for step in STEPS}
