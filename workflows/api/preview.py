"""`turnlink preview`: a replay page of a few episodes, without training."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from ...bridge.errors import TurnlinkError, format_suggestion
from ...bridge.protocol.description import Description
from ...common.settings import list_built_in_files, read_settings
from ...learner.loading.controllers import Controller
from ...learner.policies import Constant, Policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.rollout.recording import Recording
from ...learner.trajectories.schedule import Schedule
from ...simulator.grid.settings import Squad
from ...simulator.scenarios import BUILT_IN_DIRECTORY as BUILT_IN_SCENARIO_DIRECTORY
from ...simulator.scenarios import load_scenario
from ..config.cases import draw_cases
from ..config.factories import build_objective
from ..config.loader import BUILT_IN_STUDY_DIRECTORY, load_study
from ..config.serialization import is_saved_study
from ..config.study import Study
from ..execution.episode_table import generate_seed_sequence
from ..execution.saved_policies import iter_policy_runners
from ..report.viewer.payload import MAX_REPLAY_EPISODES, render_replay_page


def preview(
    scenario: str | Path,
    episodes: int = 4,
    seed: int = 1,
    policies: Mapping[str, Policy | Controller] = {},
    overrides: Mapping[str, Any] = {},
) -> str:
    """Return an HTML page that replays a few episodes under `untuned`, `policies` and any baselines.

    Args:
        scenario: The file or built-in name of a scenario or study. A scenario's episodes are the first ones of
            `simulate` with the same seed. A study's are sampled from its training cases.
        episodes: The number of episodes, at most 8.
        seed: The seed from which the episodes are sampled.
        policies: Additional policies to show, by name.
        overrides: New values for settings, by dotted path.
    """
    if not 1 <= episodes <= MAX_REPLAY_EPISODES:
        raise TurnlinkError(f"episodes: expected 1 to {MAX_REPLAY_EPISODES}, got {episodes}")
    study = load_study(scenario, overrides) if _is_study(scenario) else _build_scenario_study(scenario, overrides)
    if study.scenario:
        study = study.model_copy(update={"coupling": "in-process"})
    baselines = {name: Controller(reference) for name, reference in study.baselines.items() if name not in policies}
    displayed_policies = {"untuned": Constant(), **policies, **baselines}
    runs = {}
    schedule = None
    with ExitStack() as stack:
        policy_runners = iter_policy_runners(study, displayed_policies.values(), stack)
        for name, (policy, _, runner) in zip(displayed_policies, policy_runners, strict=True):
            description = runner.coupling.description
            schedule = schedule or _sample_preview_schedule(study, description, episodes, seed)
            runs[name] = policy, _record_episodes_separately(runner, policy, schedule)
    labels = [f"episode {episode + 1}" for episode in range(episodes)]
    return render_replay_page(study, runs, build_objective(study, description).measure, labels)


def _is_study(name: str | Path) -> bool:
    """Return whether `name` refers to a study, not a scenario. An ambiguous built-in name resolves to the scenario."""
    if (path := Path(name).expanduser()).is_file():
        return is_saved_study(path) or any(str(key).lower() in ("scenario", "simulator") for key in read_settings(path))
    scenario_names = list_built_in_files(BUILT_IN_SCENARIO_DIRECTORY, "scenario")
    built_in_names = sorted({*scenario_names, *list_built_in_files(BUILT_IN_STUDY_DIRECTORY, "study")})
    if str(name).lower() not in built_in_names:
        suggestion = format_suggestion(name, built_in_names)
        raise TurnlinkError(f"{name}: not found; expected a file, built-in scenario or built-in study; {suggestion}")
    return str(name).lower() not in scenario_names


def _build_scenario_study(name: str | Path, overrides: Mapping[str, Any]) -> Study:
    """Build a study without factors from the scenario `name`."""
    settings = load_scenario(name, overrides).model_dump(mode="json", exclude_none=True)
    learning_squads = [
        squad_name
        for squad_name, squad_settings in settings.get("squads", {}).items()
        if Squad.model_validate(squad_settings).is_controlled
    ]
    title = Path(name).stem.removesuffix(".scenario")
    return Study.model_validate({"name": title, "scenario": {title: settings}, "learning": learning_squads or None})


def _sample_preview_schedule(study: Study, description: Description, episode_count: int, seed: int) -> Schedule:
    rng = np.random.default_rng(seed)
    cases = draw_cases(study, description, "train", 1)
    seeds = generate_seed_sequence(rng, episode_count)
    return Schedule(seeds, cases.select_rows(np.resize(rng.permutation(cases.size), episode_count)).factors)


def _record_episodes_separately(runner: EpisodeRunner, policy: Policy, schedule: Schedule) -> Recording:
    """Record each episode separately, because the episodes of one recording share its size limit."""
    recordings = (
        Recording.from_rollout(runner, policy, schedule.select_rows([episode_index]), "sample")
        for episode_index in range(len(schedule.seeds))
    )
    return reduce(Recording.concatenate_episodes, recordings)
