"""A `budget` that is a list: training continues in phases, and restores the earlier ones from a checkpoint."""

from contextlib import closing

import numpy as np
import pytest

from tests.support.contextual_bandit import ContextualBandit
from tests.support.counting_simulator import CountingSimulator
from turnlink.bridge import InProcess, TurnlinkError
from turnlink.learner import Constant
from turnlink.learner.policies.serialization import serialize_policy
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.trajectories.checkpoint import Checkpoint
from turnlink.simulator.scenarios import ScenarioSet
from turnlink.workflows import load_study
from turnlink.workflows.config.cases import build_test_schedule, draw_training_cases
from turnlink.workflows.config.sides import build_two_sided_study
from turnlink.workflows.config.study import Study
from turnlink.workflows.execution.evaluation import run_test_episodes
from turnlink.workflows.execution.learner_training import train_learner
from turnlink.workflows.execution.training import read_phase_policies
from turnlink.workflows.execution.training_plan import count_training_episodes, get_teacher_chain

SHORT_GRID = {"turns": 8, "learners": {"adaptive": "strategy"}}


def create_bandit():
    return ContextualBandit(lambda a, b, push, gear: -((push - a) ** 2) + 0.1 * (gear == 1), agent_count=4)


def create_bandit_study(learner, **settings):
    return Study.model_validate({"simulator": {"command": ["unused"]}, "learners": {"adaptive": learner}} | settings)


def train_with_checkpoint(study, budget, checkpoint_path, learner_name="adaptive"):
    """Return the `TrainingResult` of the learner, and the number of episodes that it and its teachers played."""
    study = Study.model_validate(study.dump_settings() | {"budget": budget})
    scenario = build_two_sided_study(study).scenario
    simulator = CountingSimulator(ScenarioSet(scenario).create_simulator(None) if scenario else create_bandit())
    cases = draw_training_cases(study, simulator.description, 1)
    teachers = []
    with closing(Checkpoint(checkpoint_path, "simulator")) as checkpoint:
        runner = EpisodeRunner(InProcess(simulator), checkpoint=checkpoint, reward=study.reward)
        for name in get_teacher_chain(study, learner_name):
            result, _ = train_learner(study, name, 1, runner, cases, teachers)
            teachers = read_phase_policies(result.history, result.policy)
    return result, simulator.episode_count


def check_extension(study, tmp_path, budgets, learner_name="adaptive"):
    """Assert that extending a run replays no episode and equals a fresh run, and return its result."""
    first_result, first_count = train_with_checkpoint(study, budgets[0], tmp_path / "extended", learner_name)
    result, added_count = train_with_checkpoint(study, budgets, tmp_path / "extended", learner_name)
    fresh_result, total_count = train_with_checkpoint(study, budgets, tmp_path / "fresh", learner_name)
    assert result.history["earlier_policies"] == [serialize_policy(first_result.policy)]
    assert serialize_policy(result.policy) == serialize_policy(fresh_result.policy)
    assert added_count > 0
    assert first_count + added_count == total_count
    return result


@pytest.mark.parametrize(
    "method",
    ["fixed", "strategy", "auto", "q-learning", "pareto-de"]
    + [
        pytest.param(method, marks=[pytest.mark.slow, pytest.mark.extended])
        for method in ("actor-critic", "cycle", "emas", "hmm", "mlp", "specialists", "tree")
    ],
)
def test_method_plays_only_the_added_episodes(method, tmp_path):
    result = check_extension(create_bandit_study(method), tmp_path, [100, 160])
    assert result.history["episodes"] <= 160


def test_fixed_baseline_continues_its_search(tmp_path):
    result = check_extension(create_bandit_study("auto"), tmp_path, [100, 120], "fixed")
    np.testing.assert_allclose(result.policy.values, [[1, 0.5]], atol=0.1)


@pytest.mark.parametrize("method", ["fixed", "strategy", "auto"])
def test_one_added_episode_keeps_the_policy(method, tmp_path):
    result, _ = train_with_checkpoint(create_bandit_study(method), [100, 101], tmp_path / "checkpoint")
    earlier_policy, _ = read_phase_policies(result.history, result.policy)
    assert earlier_policy.compute_fingerprint() == result.policy.compute_fingerprint()


def test_tune_continues_its_search(tmp_path):
    (tmp_path / "rules.txt").write_text("otherwise push = tune(0.05, 0, 1), gear = 1", encoding="utf-8")
    study = create_bandit_study({"method": "tune", "policy": str(tmp_path / "rules.txt")})
    result = check_extension(study, tmp_path, [40, 60])
    assert result.history["notes"]["numbers"][0]["after"] == pytest.approx(0.5, abs=0.15)


def test_student_imitates_the_teacher_of_each_phase(tmp_path):
    learners = {"teacher": "strategy", "adaptive": {"method": "tree", "teacher": "teacher"}}
    check_extension(create_bandit_study(None, learners=learners), tmp_path, [100, 160])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"constraints": ["blue_alive >= 1"]},
        {"tradeoff": ["score", "blue_alive"]},
        {"stages": [{"budget": 40}]},
        {"roles": {"movers": ["r", "tau"]}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_study_with_several_runs_is_extended(settings, tmp_path):
    check_extension(load_study("assault", SHORT_GRID | settings), tmp_path, [150, 200])


@pytest.mark.slow
def test_double_oracle_is_extended_by_further_rounds(tmp_path):
    settings = SHORT_GRID | {"opponent": {"learner": "fixed", "rounds": 2}, "budget": [40, 80]}
    study = load_study("assault", settings)
    result = check_extension(study, tmp_path, study.budgets)
    assert [step["round"] for step in result.history["arms_race"]["steps"]] == [1, 1, 2, 2, 3, 3]
    assert train_with_checkpoint(study, study.budgets, tmp_path / "count")[1] <= count_training_episodes(study)


@pytest.mark.parametrize(
    ("budget", "message"),
    [([500, 400], "must exceed the one before"), ([], "at least 1"), ([5, 400], "20"), ([100, "x"], "integer")],
)
def test_invalid_budget_list_is_refused(budget, message):
    with pytest.raises(TurnlinkError, match=f"budget.*{message}"):
        load_study("assault", {"budget": budget})


def test_budget_list_of_one_number_equals_that_number():
    assert load_study("assault", {"budget": [400]}) == load_study("assault", {"budget": 400})


@pytest.mark.parametrize(
    ("design", "counts", "expected_count"),
    [("sobol", (20, 50), 30), ("sobol", (50, 70), 20), ("factorial", (12, 30), 18), ("latin-hypercube", (20, 50), 50)],
)
def test_longer_test_plays_only_the_episodes_that_its_design_adds(design, counts, expected_count, tmp_path):
    def run_test(episode_count, checkpoint_name):
        factors = {"squads.guards.start.x": {"low": 26.0, "high": 36.0}}
        study = load_study(
            "assault", SHORT_GRID | {"design": design, "test_episodes": episode_count, "factors": factors}
        )
        simulator = CountingSimulator(ScenarioSet(study.scenario).create_simulator(None))
        with closing(Checkpoint(tmp_path / checkpoint_name, "simulator")) as checkpoint:
            runner = EpisodeRunner(InProcess(simulator), checkpoint=checkpoint)
            schedule = build_test_schedule(study, simulator.description, 1)
            outcomes, recording = run_test_episodes(runner, Constant(), schedule, should_record=True)
        return simulator.episode_count, (outcomes, recording.frames.states.agents)

    _, short_results = run_test(counts[0], "extended")
    played_count, results = run_test(counts[1], "extended")
    assert played_count == expected_count
    np.testing.assert_equal(results, run_test(counts[1], "fresh")[1])
    np.testing.assert_equal(run_test(counts[0], "extended"), (0, short_results))
