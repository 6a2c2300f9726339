"""`turnlink train`: one training run outside a study, with the same result as inside it."""

import secrets
from contextlib import ExitStack, closing
from pathlib import Path

from ...bridge.errors import TurnlinkError
from ...learner.policies import Policy
from ..config.study import Study
from ..execution.connection import SimulatorConnectionOptions
from ..execution.dask_cluster.connection import ClusterOptions, acquire_lease
from ..execution.learner_training import train_with_teachers
from ..execution.progress_bars import is_interactive_terminal, open_progress_bars
from ..execution.training_monitor import ProgressOutputs


def train(
    study: Study,
    learner: str | None = None,
    repeat: int = 1,
    bind: str | None = None,
    keys: Path | None = None,
    checkpoint: Path | None = None,
    progress: Path | None = None,
    baseline_episodes: int | None = 0,
    scheduler: str | None = None,
) -> Policy:
    """Train one of the study's learners, after any learners that teach it, and return its policy.

    Logs whether each of the study's constraints held on the validation episodes. A violation is a warning.

    Args:
        study: The study, from `load_study`.
        learner: The name of the learner, or `fixed`. The default is the study's main learner.
        repeat: The number of the repeat, which selects the cases and the random streams.
        bind: An endpoint at which to wait for a simulator. By default the study's simulator is launched.
        keys: The directory of the encryption keys for `bind`.
        checkpoint: A file from which the same call resumes after an interruption, and from which a run with a
            further number in its `budget` restores the earlier episodes. It is not deleted.
        progress: A path such as `policy.json`, for which `policy.progress.csv` and `policy.best-so-far.json` are
            written as training runs. On a terminal, it also enables a progress bar.
        baseline_episodes: The number of episodes, outside the budget, that each baseline plays so that progress
            messages can show its score. None selects a number if there is a progress bar and the simulator is launched.
        scheduler: The address of a Dask scheduler, whose workers then run the episodes.
    """
    learner_name = learner or study.main_learner
    if learner_name is None:
        raise TurnlinkError("`learner` is not set and the study's `learners` is empty; pass `fixed` or add a learner")
    if scheduler is not None and bind:
        raise TurnlinkError("`scheduler` and `bind` cannot be combined, because Dask workers launch the simulators")
    cluster = None if scheduler is None else ClusterOptions(scheduler, secrets.token_hex(8))
    connection_options = SimulatorConnectionOptions(bind_endpoint=bind, key_directory=keys, cluster=cluster)
    outputs = ProgressOutputs.for_policy_file(progress) if progress else ProgressOutputs()
    with ExitStack() as stack:
        if cluster:
            stack.enter_context(closing(acquire_lease(study, cluster)))
        if progress and is_interactive_terminal():
            outputs = outputs._replace(show_status=stack.enter_context(open_progress_bars()).show_status)
        is_manually_started = bind or (study.simulator and study.simulator.endpoint)
        if baseline_episodes is None and (is_manually_started or not outputs.show_status):
            baseline_episodes = 0
        return train_with_teachers(
            study, learner_name, repeat, connection_options, checkpoint, outputs, baseline_episodes
        )
