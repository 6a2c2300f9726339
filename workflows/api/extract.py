"""`turnlink extract`: rule extraction outside a study."""

import json
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from threadpoolctl import threadpool_limits

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...common import plugins
from ...learner.loading.controllers import Controller
from ...learner.loading.policy_files import load_policy
from ...learner.multi_agent.payoff_matrix import OPPONENT_SIDE
from ...learner.policies import Constant, Policy, RuleList
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.training.arena import build_signature
from ...learner.trajectories.sample import load_turns
from ...learner.trajectories.turns import Turns
from ...rules import ExtractionResult
from ...rules.logged_extraction import extract_logged_rules
from ..config.adapted_parameters import get_adapted_parameters
from ..config.cases import build_test_schedule, create_rng, draw_training_cases
from ..config.logged_data import is_logged_data, load_logged_episodes
from ..config.sides import build_two_sided_study
from ..config.study import Study, slugify
from ..execution.baselines import load_untrained_baselines
from ..execution.connection import open_episode_runner
from ..execution.double_oracle import DoubleOracle
from ..execution.progress import ProgressLogger
from ..execution.rule_budgets import EDIT_METHOD, count_edit_test_episodes, count_extraction_episodes
from ..execution.rule_edits import find_typed_baseline, load_start_rules
from ..execution.rule_extraction import ExtractionTask
from ..execution.saved_policies import fetch_description, iter_policy_runners
from ..execution.sizing import measure_decisions_per_episode
from ..execution.squad_assignment import adapt_study_to_policy
from ..execution.stable_sources import run_with_stable_sources
from ..pipeline import paths
from ..pipeline.job_cache import JobCache
from ..pipeline.jobs import Job
from ..provenance.fingerprints import hash_file
from ..result_paths import POLICY

_RESULT_STEM_PATTERN = re.compile(r"(.+)-(\d+)(?:-best|-reply\d+)?")


def extract(
    study: Study,
    policy: Policy | Controller | Path | str,
    method: str | None = None,
    repeat: int = 1,
    start: Path | str | None = None,
) -> ExtractionResult:
    """Extract rules from a policy on the study's training and validation cases, and test them on its test cases.

    Args:
        study: The study, from `load_study`.
        policy: The policy, or a reference to a policy file or a Python function. The path of a logged table or a
            recording yields rules for its decisions, for which no episode is played.
        method: The name of the extractor. The default is `edit` if there is a `start`, and otherwise `distil`.
        repeat: The number of the repeat, which selects the cases and the random stream.
        start: The rules that `edit` starts from, as a path or the name of a baseline. The default is the first file of
            typed rules in the study's `baselines`.
    """
    method = method or ("distil" if start is None else EDIT_METHOD)
    plugins.get_entry_point("extractor", method)
    start_reference = _resolve_start_reference(study, method, start)
    if isinstance(policy, Path | str) and is_logged_data(Path(policy)):
        return _extract_logged_rules(study, Path(policy), method, repeat)
    source = Controller(policy) if isinstance(policy, Path | str) else policy
    return run_with_stable_sources(study, lambda: _extract_rules(study, source, method, repeat, start_reference))


def _resolve_start_reference(study: Study, method: str, start: Path | str | None) -> str | None:
    """Return the reference to the rules that `method` starts from, or None if it starts from none."""
    if method != EDIT_METHOD:
        if start is not None:
            raise TurnlinkError(f"the extractor {method} cannot start from rules; omit `start`, or use {EDIT_METHOD}")
        return None
    reference = find_typed_baseline(study) if start is None else study.baselines.get(str(start), str(start))
    if reference is None:
        raise TurnlinkError(f"the extractor {method} needs rules; expected --start FILE, or a .txt file in `baselines`")
    return reference


def _extract_logged_rules(study: Study, path: Path, method: str, repeat: int) -> ExtractionResult:
    if method != "distil":
        raise TurnlinkError(f"the extractor {method} needs a policy; expected distil for the logged data in {path}")
    description = fetch_description(study)
    signature = build_signature(description, get_adapted_parameters(study, description), None)
    episodes = load_logged_episodes(path, description, tuple(signature.outputs), study.decide_every)
    with threadpool_limits(1):
        result = extract_logged_rules(episodes, signature, create_rng(study, repeat, "rules", method))
    return result._replace(policy=result.policy.copy_with_training_metadata(study.decide_every, None))


def _extract_rules(
    study: Study, policy: Policy | Controller, method: str, repeat: int, start_reference: str | None
) -> ExtractionResult:
    policy_path = Path(policy.reference).resolve() if isinstance(policy, Controller) else None
    with ExitStack() as stack:
        loaded_policy, policy_study, runner = next(iter_policy_runners(study, [policy], stack))
        if policy_study.unsized:
            decision_count = measure_decisions_per_episode(policy_study, runner.coupling)
            policy_study = policy_study.resolve_episode_counts(decision_count)
        start = _load_compatible_start(start_reference, study, policy_study, runner) if start_reference else None
        is_opponent = _is_opponent_policy(study, loaded_policy, policy_path)
        is_learner = not is_opponent and policy_study.learning == study.learning
        if is_opponent:  # `double_oracle` derives the opponent's study from the learning side's
            policy_study = policy_study.model_copy(update={"scenario": study.scenario, "learning": study.learning})
        study = policy_study
        has_other_side = study.opponent and (is_learner or is_opponent)
        if has_other_side and study.scenario:
            runner = stack.enter_context(open_episode_runner(build_two_sided_study(study), "", 0))
        description = runner.coupling.description
        test_schedule = build_test_schedule(study, description, repeat)
        episode_count = count_extraction_episodes(study, len(test_schedule.seeds))
        episode_count += count_edit_test_episodes(method, len(test_schedule.seeds))
        runner.on_progress = ProgressLogger(f"extract {method}", episode_count)
        stage_cases = draw_training_cases(study, description, repeat)
        task = ExtractionTask(study, loaded_policy, repeat, stage_cases[-1], runner, runner, start=start)
        baselines: dict[str, Policy] = {"untuned": Constant()}
        if is_learner:
            task = replace(task, turns=_load_training_turns(policy))
            baselines = _load_baselines(study, description, policy_path)
        if has_other_side:
            double_oracle = DoubleOracle(study, repeat, runner, stage_cases)
            if is_learner:
                task = task.assign_learner_side(double_oracle, _obtain_opponent(task, double_oracle, policy_path))
            else:
                task = task.assign_opponent_side(double_oracle, _load_attacked_policy(study, description, policy_path))
        result = task.extract_rules(method, test_schedule)
        outcomes = task.test_runner.run_episodes(result.policy, test_schedule).outcomes
        warnings = task.compare_rules(result.policy, outcomes, baselines, test_schedule)
        return result._replace(warnings=(*warnings, *result.warnings))


def _load_compatible_start(reference: str, study: Study, policy_study: Study, runner: EpisodeRunner) -> RuleList:
    """Load the rules at `reference`. Raise TurnlinkError unless `study` plays them with the settings `policy_study`."""
    rules = load_start_rules(reference, runner.coupling.description)
    rules_study = adapt_study_to_policy(study, rules.signature)
    for key, directive in (("decide_every", "decide_every"), ("learning", "squads")):
        if (value := getattr(rules_study, key)) != (expected := getattr(policy_study, key)):
            raise TurnlinkError(
                f"{reference} has {directive} {value}, but the policy has {expected}; expected the same value, "
                f"which a line `WITH {directive}: {json.dumps(expected)}` sets"
            )
    return rules


class _ResultFile(NamedTuple):
    """A policy file in a study's output directory, and the slug and the repeat of the policy that it belongs to."""

    output_directory: Path
    policy_slug: str
    repeat_number: int

    @classmethod
    def from_path(cls, path: Path | None, directory_name: str) -> Self | None:
        """Parse `path`, or return None unless it is named like a study's file in the directory `directory_name`."""
        if path and path.parent.name == directory_name and (match := _RESULT_STEM_PATTERN.fullmatch(path.stem)):
            return cls(path.parent.parent, match[1], int(match[2]))
        return None

    def load_related_policy(self, pattern: str) -> Policy | None:
        """Load the policy at the result path `pattern` for the same policy and repeat, if it exists."""
        path = self.output_directory / pattern.format(policy=self.policy_slug, repeat=self.repeat_number)
        return load_policy(path) if path.exists() else None


def _is_opponent_policy(study: Study, policy: Policy, policy_path: Path | None) -> bool:
    """Return whether `policy` is in a study's opponents/ directory, or was trained for the squads of its opponent."""
    if not study.opponent:
        return False
    squads = set(map(str, policy.signature.squads or ()))
    has_opponent_squads = bool(squads) and squads <= set(study.opponent.learning or ())
    return has_opponent_squads or _ResultFile.from_path(policy_path, "opponents") is not None


def _load_baselines(study: Study, description: Description, policy_path: Path | None) -> dict[str, Policy]:
    """Return the untrained baselines and, if a study wrote `policy_path`, the `fixed` policy of the same repeat."""
    baselines = load_untrained_baselines(study, description)
    result_file = _ResultFile.from_path(policy_path, "policies")
    fixed_policy = result_file and result_file.load_related_policy(paths.FIXED_POLICY)
    return {"untuned": baselines["untuned"]} | ({"fixed": fixed_policy} if fixed_policy else {}) | baselines


def _obtain_opponent(task: ExtractionTask, double_oracle: DoubleOracle, policy_path: Path | None) -> Policy:
    """Load the final opponent of the study that wrote `policy_path`, or else train a best response to the policy."""
    result_file = _ResultFile.from_path(policy_path, "policies")
    if opponent := result_file and result_file.load_related_policy(paths.FINAL_OPPONENT):
        return opponent
    episode_budget = task.study.best_response_budgets[OPPONENT_SIDE]
    return double_oracle.train_best_response(OPPONENT_SIDE, "", task.policy, "rules", episode_budget).policy


def _load_attacked_policy(study: Study, description: Description, opponent_path: Path | None) -> Policy:
    """Return the policy against which the opponent at `opponent_path` was trained, or the default if it is unknown."""
    if not (result_file := _ResultFile.from_path(opponent_path, "opponents")):
        return Constant()
    baselines = {slugify(name): policy for name, policy in load_untrained_baselines(study, description).items()}
    return baselines.get(result_file.policy_slug) or result_file.load_related_policy(POLICY) or Constant()


def _load_training_turns(policy: Policy | Controller) -> Turns | None:
    """Load the turns recorded during training, if `policy` refers to a policy file that a study wrote."""
    if not isinstance(policy, Controller):
        return None
    policy_path = Path(policy.reference).resolve()
    job_cache = JobCache(policy_path.parent.parent)
    entry = job_cache.get_latest_entry(Job(f"train-{policy_path.stem}"))  # the stem is "LEARNER-REPEAT"
    if not entry or hash_file(policy_path) not in entry.output_digests.values():
        return None
    sample_paths = (job_cache.output_directory / name for name in entry.output_digests if name.endswith(".npz"))
    return next((load_turns(sample_path) for sample_path in sample_paths if sample_path.exists()), None)
