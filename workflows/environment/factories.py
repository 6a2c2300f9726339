"""The public functions that present a study's simulator as an environment."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

from ...bridge.errors import TurnlinkError
from ...common.extras import require_extra
from ...learner.policies import Policy
from ...learner.training.arena import build_signature
from ..config.adapted_parameters import get_adapted_parameters
from ..config.cases import create_rng, draw_cases
from ..config.factories import build_objective, create_training_method, select_learner_inputs, select_view
from ..config.loader import load_study
from ..config.sections import LearnerConfig
from ..config.sides import build_sides, build_two_sided_study
from ..config.study import Study
from ..execution.connection import SimulatorConnectionOptions, open_episode_runner
from ..execution.launcher import limit_workers
from ..execution.training_plan import get_learner

if TYPE_CHECKING:
    from .gymnasium_environments import SimulatorEnvironment, SimulatorVectorEnvironment
    from .parallel import SimulatorParallelEnvironment
    from .session import EnvironmentSession

_DEFAULT_BUILT_IN_ENV_COUNT = 8


class EnvironmentOptions(TypedDict, total=False):
    """The keyword arguments of `make_env`, `make_vector_env` and `make_parallel_env`.

    Attributes:
        learner: The learner whose `view`, `history` and `exclude_inputs` apply. The default is the main learner.
        repeat: The number of the repeat whose training cases are drawn, by default 1.
        agent_count: The maximum number of controlled agents in an episode. By default, probe episodes measure it.
        opponent: The policy of the study's `opponent`. By default, that side keeps the simulator's default values.
        bind: An endpoint at which to wait for a simulator, instead of launching the study's.
        keys: The directory of the encryption keys for `bind`.
    """

    learner: str | None
    repeat: int
    agent_count: int | None
    opponent: Policy | None
    bind: str | None
    keys: Path | None


def make_env(study: Study | str | Path, **options: Unpack[EnvironmentOptions]) -> SimulatorEnvironment:
    """Connect to a study's simulator, and return it as a `gymnasium.Env`. Call its `close` to stop the simulator.

    Args:
        study: A study from `load_study`, the path of a study file, or the name of a built-in study.
        **options: See `EnvironmentOptions`.
    """
    require_extra("gymnasium", "gymnasium", "make_env")
    from .gymnasium_environments import SimulatorEnvironment

    return SimulatorEnvironment(_open_session(_resolve_study(study), 1, options))


def make_vector_env(
    study: Study | str | Path, num_envs: int | None = None, **options: Unpack[EnvironmentOptions]
) -> SimulatorVectorEnvironment:
    """Return a study's simulator as a `gymnasium.vector.VectorEnv`, whose episodes run concurrently.

    Args:
        study: As in `make_env`.
        num_envs: The number of concurrent episodes. The default is the simulator's `workers`, or 8 if it is built in.
        **options: See `EnvironmentOptions`.
    """
    require_extra("gymnasium", "gymnasium", "make_vector_env")
    from .gymnasium_environments import SimulatorVectorEnvironment

    study = _resolve_study(study)
    if num_envs is None:
        num_envs = study.simulator.workers if study.simulator else _DEFAULT_BUILT_IN_ENV_COUNT
    _validate_count("num_envs", num_envs)
    return SimulatorVectorEnvironment(_open_session(study, num_envs, options), num_envs)


def make_parallel_env(study: Study | str | Path, **options: Unpack[EnvironmentOptions]) -> SimulatorParallelEnvironment:
    """Return a study's simulator as a `pettingzoo.ParallelEnv`. The arguments are those of `make_env`."""
    require_extra("pettingzoo", "pettingzoo", "make_parallel_env")
    from .parallel import SimulatorParallelEnvironment

    return SimulatorParallelEnvironment(_open_session(_resolve_study(study), 1, options))


def _resolve_study(study: Study | str | Path) -> Study:
    return study if isinstance(study, Study) else load_study(study)


def _validate_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise TurnlinkError(f"{name} must be a positive integer; got {value!r}")


def _open_session(study: Study, episode_count: int, options: EnvironmentOptions) -> EnvironmentSession:
    from ...learner.rollout.stepper import validate_capacity
    from .session import EnvironmentSession

    known_names = EnvironmentOptions.__optional_keys__
    for name in options.keys() - known_names:
        raise TypeError(f"unexpected keyword argument {name!r}; expected one of {', '.join(sorted(known_names))}")
    if (agent_count := options.get("agent_count")) is not None:
        _validate_count("agent_count", agent_count)
    if (opponent := options.get("opponent")) is not None and not study.opponent:
        raise TurnlinkError("`opponent` requires a study with an `opponent`; `playing` assigns a policy to any squad")
    if study.is_sweep:
        raise TurnlinkError("the study is a sweep, which adapts no parameter; an environment requires at least one")
    learner_name = options.get("learner") or study.main_learner
    learner = get_learner(study, learner_name) if learner_name else LearnerConfig()
    repeat_number = options.get("repeat", 1)
    connection_options = SimulatorConnectionOptions(
        None, options.get("bind"), options.get("keys"), has_other_writers=True
    )
    connected_study = _adapt_connection(study if opponent is None else build_two_sided_study(study), episode_count)
    with ExitStack() as stack:
        runner = stack.enter_context(open_episode_runner(connected_study, "environment", 0, None, connection_options))
        description = runner.coupling.description
        if opponent is not None:
            runner = runner.copy_with_assignment(build_sides(study, description)[0].build_assignment(opponent))
        validate_capacity(runner, episode_count, shares_connections=True)
        view = select_view(learner, create_training_method(learner), description)
        signature = build_signature(description, get_adapted_parameters(study, description), view)
        session = EnvironmentSession(
            runner,
            select_learner_inputs(learner, signature),
            draw_cases(study, description, "train", repeat_number),
            build_objective(study, description),
            create_rng(study, repeat_number, "environment"),
            agent_count,
            drains_on_close=bool(options.get("bind") or (study.simulator and study.simulator.endpoint)),
        )
        session.resources.push(stack.pop_all())
    return session


def _adapt_connection(study: Study, episode_count: int) -> Study:
    """Return `study` with the connection settings that suit `episode_count` concurrent episodes."""
    if not study.simulator:
        # The learner and the simulator would only alternate, so a second process gains nothing.
        return study.model_copy(update={"coupling": "in-process", "batch": 2 * episode_count})
    # With two workers the concurrency probe runs, after which other processes may launch copies too.
    return limit_workers(study, max(episode_count, 2))
