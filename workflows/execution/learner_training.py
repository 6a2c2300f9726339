"""Training one of a study's learners. The step `train` and `turnlink train` both call `train_learner`."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ...bridge import Description
from ...common.storage import to_relative_path
from ...learner.multi_objective.constraint_check import ConstraintCheck
from ...learner.policies import Policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.training.arena import build_signature
from ...learner.training.progress import TrainingProgress
from ...learner.trajectories.checkpoint import StaleCheckpointError
from ..config.adapted_parameters import get_adapted_parameters
from ..config.cases import draw_training_cases
from ..config.sections import LearnerConfig
from ..config.sides import build_two_sided_study
from ..config.study import Study, get_tuned_reference
from ..config.validation import validate_against_simulator
from ..provenance.fingerprints import hash_reference
from ..provenance.simulator_outputs import SimulatorSources
from ..provenance.user_code import UserCodeTracker
from .baseline_scores import measure_baseline_scores
from .baselines import find_kept_baseline
from .connection import CheckpointOptions, SimulatorConnectionOptions, open_episode_runner
from .constraint_messages import log_constraint_checks
from .dask_cluster.connection import probe_simulator_locally
from .double_oracle import DoubleOracleResult, train_by_double_oracle
from .launcher import count_usable_workers, limit_workers, run_first_copy
from .sizing import resolve_episode_counts
from .stable_sources import run_probe_episode, run_with_stable_sources
from .training import StageCases, TrainingResult, read_phase_policies, run_training
from .training_monitor import ProgressOutputs, TrainingMonitor
from .training_plan import get_learner, get_teacher_chain

log = logging.getLogger(__name__)


def train_learner(
    study: Study,
    learner_name: str,
    repeat_number: int,
    runner: EpisodeRunner,
    stage_cases: StageCases,
    teachers: Sequence[Policy],
    on_constraints_checked: Callable[[list[ConstraintCheck]], None] | None = None,
    progress: TrainingProgress | None = None,
) -> tuple[TrainingResult, DoubleOracleResult | None]:
    """Train a learner: with the double oracle algorithm if the study has an opponent, and in a single run otherwise.

    `runner` must be connected to the simulator of `build_two_sided_study(study)`. `teachers`,
    `on_constraints_checked` and `progress` are as in `run_training`.

    Returns:
        The learner's result and, with an opponent, the result for both sides. If the learner's policy is one of the
        user's controllers, the history has its name under `kept_baseline`.
    """
    double_oracle_result = None
    if not study.opponent:
        result = run_training(
            study,
            learner_name,
            repeat_number,
            runner,
            stage_cases,
            teachers,
            on_constraints_checked=on_constraints_checked,
            progress=progress,
        )
    else:
        with runner.coupling.limit_running_episodes(study.parallel_episodes):  # for the matchups too
            double_oracle_result = train_by_double_oracle(
                study, learner_name, repeat_number, runner, stage_cases, teachers, progress
            )
        result = double_oracle_result.training_result
    if learner_name != "fixed" and (name := find_kept_baseline(study, runner.coupling.description, result.policy)):
        result.history["kept_baseline"] = name
    if get_tuned_reference(learner := get_learner(study, learner_name)):
        _tabulate_tuned_numbers(study, learner, runner.coupling.description, result)
    return result, double_oracle_result


def _tabulate_tuned_numbers(
    study: Study, learner: LearnerConfig, description: Description, result: TrainingResult
) -> None:
    """Replace the search's notes in `result` by a table of the tuned numbers, with their values in its final policy."""
    from ...learner.methods.tune import NUMBERS_SERIES, TuneMethod  # imports SciPy's optimizers, which is slow

    signature = build_signature(description, get_adapted_parameters(study, description), learner.view)
    notes = result.history["notes"]
    notes[NUMBERS_SERIES] = TuneMethod(**learner.options).tabulate_numbers(
        result.policy, notes.get(NUMBERS_SERIES, []), signature, description
    )


def train_with_teachers(
    study: Study,
    learner_name: str,
    repeat_number: int,
    connection_options: SimulatorConnectionOptions,
    checkpoint_path: Path | None,
    outputs: ProgressOutputs,
    baseline_episode_count: int | None,
) -> Policy:
    """Connect to the simulator, and train the teacher chain of `learner_name`, ending with that learner.

    If the simulator no longer reproduces the episodes in `checkpoint_path`, delete that file and restart training.
    `outputs` receives the progress, and `baseline_episode_count` is passed to `measure_baseline_scores`.
    """
    teacher_chain = get_teacher_chain(study, learner_name)
    launched_study = study.model_copy(update={"simulator": None}) if connection_options.bind_endpoint else study
    if checkpoint_path and launched_study.simulator and launched_study.simulator.command:
        # The simulator's outputs must be known beforehand, or they would invalidate the checkpoint of a killed run.
        if cluster := connection_options.cluster:
            run_with_stable_sources(study, partial(probe_simulator_locally, study, cluster))
        elif launched_study.simulator.workers == 1:
            run_with_stable_sources(study, partial(run_probe_episode, study))
        else:
            first_run = run_with_stable_sources(study, partial(run_first_copy, study))
            connection_options = connection_options._replace(serial_runs=[first_run])

    def discard_checkpoint() -> None:
        if checkpoint_path:
            checkpoint_path.unlink(missing_ok=True)

    with UserCodeTracker(study) as tracker:
        train = partial(
            _train_teacher_chain,
            study,
            teacher_chain,
            repeat_number,
            connection_options,
            checkpoint_path,
            tracker,
            outputs,
            baseline_episode_count,
        )
        try:
            return run_with_stable_sources(launched_study, train, discard_checkpoint, tracker.list_written_paths)
        except StaleCheckpointError as error:
            log.warning("%s; discarding the checkpoint and restarting training", error)
            discard_checkpoint()
            return run_with_stable_sources(launched_study, train, discard_checkpoint, tracker.list_written_paths)


def _hash_simulator_sources(study: Study, policy_path: Path | None) -> dict[str, str]:
    """Return the digests of the simulator's sources. An earlier result at `policy_path` is one only if it is named."""
    sources = SimulatorSources(study)
    policy_name = policy_path and to_relative_path(policy_path.resolve(), sources.files.directory)
    return {
        name: digest for name, digest in sources.digests.items() if name != policy_name or sources.files.is_named(name)
    }


def _train_teacher_chain(
    study: Study,
    teacher_chain: list[str],
    repeat_number: int,
    connection_options: SimulatorConnectionOptions,
    checkpoint_path: Path | None,
    source_tracker: UserCodeTracker,
    outputs: ProgressOutputs,
    baseline_episode_count: int | None,
) -> Policy:
    learners = {name: get_learner(study, name) for name in teacher_chain}
    checkpoint_options = None
    if checkpoint_path:
        first_teacher = learners[teacher_chain[0]].teacher or ""
        policy_references = [*study.controller_references, *map(str, study.playing.values()), first_teacher]
        # No probe precedes this run, so an episode is repeated to reveal a change that no file shows.
        is_external = bool(study.simulator or connection_options.bind_endpoint)
        source_digests = study.simulator and _hash_simulator_sources(study, outputs.policy_path)
        dependencies = [*map(hash_reference, policy_references), source_digests]
        checkpoint_options = CheckpointOptions(checkpoint_path, dependencies, verify_first_entry=is_external)
    label = f"train {teacher_chain[-1]}"
    two_sided_study = limit_workers(build_two_sided_study(study), count_usable_workers(study, teacher_chain))
    phase_policies: list[Policy] = []
    checks_by_stage: list[list[ConstraintCheck]] = []
    with open_episode_runner(
        two_sided_study, label, 0, checkpoint_options, connection_options, source_tracker
    ) as runner:
        description = runner.coupling.description
        validate_against_simulator(study.model_copy(update={"learners": learners}), description)
        study = resolve_episode_counts(study, runner.coupling, "budget")
        stage_cases = draw_training_cases(study, description, repeat_number)
        scores = measure_baseline_scores(study, repeat_number, runner, stage_cases[-1][0], baseline_episode_count)
        for name in teacher_chain:
            run_outputs = outputs if name == teacher_chain[-1] else ProgressOutputs(show_status=outputs.show_status)
            with TrainingMonitor(
                study, name, f"train {name}", runner, run_outputs, scores.copy
            ).track_run() as progress:
                training_result, _ = train_learner(
                    study, name, repeat_number, runner, stage_cases, phase_policies, checks_by_stage.append, progress
                )
            phase_policies = read_phase_policies(training_result.history, training_result.policy)
    if baseline_name := training_result.history.get("kept_baseline"):
        log.warning("%s found nothing better than your controller %r, which is the result", name, baseline_name)
    if checks_by_stage:
        log_constraint_checks(teacher_chain[-1], checks_by_stage[-1], "validation")
    return training_result.policy
