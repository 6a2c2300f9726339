"""Running saved policies and users' controllers with the squads and decision interval that they were trained for."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from ...bridge.protocol.description import Description
from ...learner.loading.controllers import Controller, resolve_policy
from ...learner.policies import Policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...simulator import ScenarioSet
from ..config.adapted_parameters import get_adapted_parameters
from ..config.study import Study
from .connection import open_episode_runner
from .squad_assignment import adapt_study_to_policy


def fetch_description(study: Study) -> Description:
    """Return the description of the study's simulator, which is started if it is external."""
    if study.scenario:
        return ScenarioSet(study.scenario).build_description()
    with open_episode_runner(study, "", 0) as runner:
        return runner.coupling.description


def iter_policy_runners(
    study: Study, policies: Iterable[Policy | Controller], stack: ExitStack
) -> Iterator[tuple[Policy, Study, EpisodeRunner]]:
    """Yield each of `policies` as a `Policy`, with `study` adapted to it and a runner, which `stack` closes."""
    open_runners: list[tuple[object, EpisodeRunner]] = []

    def get_or_open_runner(policy_study: Study) -> EpisodeRunner:
        """Return the open runner for the scenario of `policy_study`, or open a new one if there is none."""
        for scenario, runner in open_runners:
            if scenario == policy_study.scenario:
                return runner
        runner = stack.enter_context(open_episode_runner(policy_study, "", 0))
        open_runners.append((policy_study.scenario, runner))
        return runner

    if study.scenario:
        description = ScenarioSet(study.scenario).build_description()
    else:
        description = get_or_open_runner(study).coupling.description
    for policy_or_controller in policies:
        policy = resolve_policy(policy_or_controller, description, get_adapted_parameters(study, description))
        policy_study = adapt_study_to_policy(study, policy.signature)
        runner = get_or_open_runner(policy_study)
        runner.decide_every = policy_study.decide_every
        yield policy, policy_study, runner
