"""Missing and infinite readings in controllers, views, training and rule extraction."""

import math

import numpy as np
import pytest

from tests.learner.test_views import compute_inputs, make_state
from tests.support.export_policies import make_policies
from tests.support.faulty_sensor import OFFSET, make_faulty_sensor
from tests.support.policies import load_rule_text, make_random_network, query_policy
from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import make_simulator_arena
from turnlink.bridge import InProcess, TurnlinkError
from turnlink.learner import Constant
from turnlink.learner.imitation.encoded_teacher import imitate_with_encoded_inputs
from turnlink.learner.loading.controllers import load_controller
from turnlink.learner.policies.base import Decision, validate_output_values
from turnlink.learner.policies.input_encoding import EncodedInput
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.trajectories.checkpoint import Checkpoint
from turnlink.learner.trajectories.schedule import CaseTable
from turnlink.rules import extract_rules
from turnlink.workflows.config.study import Study
from turnlink.workflows.execution.training import run_training

NAN, INF = math.nan, math.inf
CASES = (CaseTable(), CaseTable())
CONTROLLER = f"""
import math
def decide(reading):
    return 2 if math.isnan(reading) else reading > {OFFSET + 0.5}
"""


def compute_mean_score(policy, fault_value=NAN):
    runner = EpisodeRunner(InProcess(make_faulty_sensor(fault_value)))
    return runner.run_episodes(policy, make_schedule(100)).outcomes["score"].mean()


def create_study(budget, learner="auto"):
    settings = {"simulator": {"command": ["unused"]}, "budget": budget}
    return Study.model_validate(settings | {"learners": {"adaptive": learner}})


def train_policy(simulator, budget, learner="auto", teacher=None, checkpoint=None):
    runner = EpisodeRunner(InProcess(simulator), checkpoint=checkpoint)
    result = run_training(create_study(budget, learner), "adaptive", 1, runner, [CASES], [teacher] if teacher else [])
    assert result.history["episodes"] <= budget
    assert np.isfinite(result.turns.inputs).all()
    return result.policy


@pytest.fixture
def signature():
    return make_simulator_arena(make_faulty_sensor(), 0).signature


@pytest.fixture
def controller(tmp_path, signature):
    (tmp_path / "mine.py").write_text(CONTROLLER)
    return load_controller(f"{tmp_path}/mine.py:decide", signature)


@pytest.mark.parametrize("fill_value", [0, 2.5, -3, 1e-12, 1e20])
def test_fill_value_round_trips_through_the_input_name(fill_value):
    encoded_input = EncodedInput("factor.a.missing_b", "filled", fill_value)
    assert EncodedInput.from_name(encoded_input.name) == encoded_input


def test_python_controller_receives_nan(controller):
    assert compute_mean_score(controller) == 1


@pytest.mark.parametrize(
    ("condition", "fault_value"),
    [
        ("reading.missing", NAN),
        ("NOT reading > 0", NAN),
        ("reading.or_minus_1 < 0", NAN),
        ("reading.infinite == -1", -INF),
        ("reading > 1e30", INF),
    ],
)
def test_typed_rule_detects_a_faulty_reading(tmp_path, signature, condition, fault_value):
    text = f"IF {condition} THEN guess = 2\nIF reading > {OFFSET + 0.5} THEN guess = 1\nOTHERWISE guess = 0"
    assert compute_mean_score(load_rule_text(tmp_path, text, signature), fault_value) == 1


def test_indicator_of_an_unknown_input_is_rejected(tmp_path, signature):
    with pytest.raises(TurnlinkError, match="no input 'raeding'; did you mean 'reading'"):
        load_rule_text(tmp_path, "IF raeding.missing THEN guess = 2", signature)


def test_network_treats_an_unencoded_reading_as_its_mean(signature):
    network = make_random_network(signature)
    outputs = query_policy(network, [[network.scaling.center[0], NAN, INF, -INF]]).outputs
    assert np.ptp(outputs) == 0


@pytest.mark.slow
def test_every_policy_kind_decides_validly_without_an_encoding(tmp_path):
    rng = np.random.default_rng(0)
    for policy in make_policies(tmp_path).values():
        names = policy.signature.inputs
        inputs = rng.choice([NAN, INF, -INF, 1], (len(names), 30))
        inputs[[name.startswith(("usual.", "previous_", "episode.")) for name in names]] = 0.5
        assert np.isfinite(query_policy(policy, inputs).outputs).all(), policy.kind


def test_policy_kind_that_propagates_nan_is_named(signature):
    class EchoPolicy(Constant):
        kind = "echo"

        def compute_decisions(self, policy_input):
            return Decision(policy_input.inputs[:, : policy_input.row_count])

    with pytest.raises(TurnlinkError, match="kind echo returned a non-finite value after a missing"):
        compute_mean_score(EchoPolicy(signature))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault_value", "first_faulty_episode"), [(INF, 0), pytest.param(NAN, 300, marks=pytest.mark.extended)]
)
def test_default_learner_tells_a_faulty_reading_from_a_real_one(fault_value, first_faulty_episode):
    policy = train_policy(make_faulty_sensor(fault_value, first_faulty_episode), 1000)
    assert compute_mean_score(policy, fault_value) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("first_faulty_episode", [0, 80])
@pytest.mark.parametrize(
    "method", ["actor-critic", "emas", "hmm", "mlp", "pareto-de", "q-learning", "specialists", "strategy", "tree"]
)
def test_every_method_trains_with_missing_readings(method, first_faulty_episode):
    policy = train_policy(make_faulty_sensor(NAN, first_faulty_episode), 120, method)
    turns = make_simulator_arena(make_faulty_sensor(), 20).play(policy, 20, record=True).turns
    validate_output_values(policy.signature, turns.outputs.T)


@pytest.mark.slow
def test_q_learning_accepts_the_name_of_an_encoded_input():
    policy = train_policy(make_faulty_sensor(), 300, {"method": "q-learning", "inputs": ["reading"]})
    assert "reading.missing" in policy.signature.inputs


@pytest.mark.slow
def test_student_imitates_a_controller_that_tests_for_nan(controller):
    assert compute_mean_score(train_policy(make_faulty_sensor(), 400, "tree", controller)) > 0.95


@pytest.mark.slow
def test_extracted_rules_imitate_a_controller_that_tests_for_nan(controller):
    rules = imitate_with_encoded_inputs(
        extract_rules, controller, make_simulator_arena(make_faulty_sensor(), 400)
    ).policy
    assert compute_mean_score(rules) > 0.95


def test_recorded_raw_inputs_are_encoded_for_a_queried_policy(tmp_path, signature, controller):
    rules = load_rule_text(tmp_path, "IF reading.missing THEN guess = 2", signature)
    turns = EpisodeRunner(InProcess(make_faulty_sensor())).run_episodes(controller, make_schedule(9), "decisions").turns
    np.testing.assert_array_equal(turns.query_policy(rules, ["reading"]).outputs == 2, turns.outputs == 2)


@pytest.mark.slow
def test_policy_depends_on_neither_capacity_nor_a_checkpoint(tmp_path):
    policies = [train_policy(make_faulty_sensor(capacity=1), 60, "actor-critic")]
    for _ in range(2):
        checkpoint = Checkpoint(tmp_path / "checkpoint", "test")
        policies.append(train_policy(make_faulty_sensor(), 60, "actor-critic", checkpoint=checkpoint))
        checkpoint.close()
    assert policies[0].kind == "deep-network"
    assert len({(policy.signature.inputs, policy.compute_fingerprint()) for policy in policies}) == 1


AGENTS = {"controlled": [1, 1, 0, 0], "team": [0, 0, 1, 1], "x": [0, 1, 3, 4], "y": 0, "sensor_range": 9, "fuel": 5}


def compute_agent_inputs(**columns):
    return compute_inputs("agent", *make_state(AGENTS | columns))


def test_agent_without_a_position_is_counted_but_not_sensed():
    inputs = compute_agent_inputs(x=[NAN, 1, NAN, 4], fuel=[5, NAN, 5, 5], turn=2, turns=8)
    np.testing.assert_array_equal(inputs["nearest_enemy"], [NAN, 3])
    np.testing.assert_array_equal(inputs["enemies_seen"], [NAN, 1])
    np.testing.assert_array_equal(inputs["enemies_alive"], [2, 2])
    np.testing.assert_array_equal(inputs["fuel"], [5, NAN])
    np.testing.assert_array_equal(inputs["time_used"], [0.25, 0.25])


def test_missing_column_affects_only_the_inputs_that_read_it():
    expected = compute_agent_inputs(goal_x=7, goal_y=0, fire_range=2)
    inputs = compute_agent_inputs(goal_x=[7, 7, NAN, NAN], goal_y=0, fire_range=[2, 2, 2, NAN])
    np.testing.assert_equal(inputs, expected | dict.fromkeys(["threats", "under_fire", "range_advantage"], (NAN, NAN)))


def test_infinite_sensor_range_is_unlimited():
    assert compute_agent_inputs(x=[0, 1, 3, 1e6], sensor_range=INF)["enemies_seen"].tolist() == [2, 2]
    assert compute_agent_inputs(seen=0, sensor_range=INF)["nearest_enemy"].tolist() == [INF, INF]


def test_team_view_has_only_the_team_sizes_if_a_position_is_missing():
    geometry = {"fire_range": 2, "kill_probability": 0.5, "width": 9, "height": 9, "flag_x": 4, "flag_y": 4}
    inputs = compute_inputs("team", *make_state(AGENTS | geometry | {"x": [0, 1, NAN, 4]}))
    assert {name: value for name, (value,) in inputs.items() if not np.isnan(value)} == {
        "friends_alive": 2,
        "enemies_alive": 2,
    }
