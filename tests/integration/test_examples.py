"""End-to-end tests of the example clients and of the examples that couple third-party simulators."""

import sys
import time
from importlib.util import find_spec

import numpy as np
import pytest
import zmq

from tests.support.paths import EXAMPLES
from tests.support.processes import start_process
from tests.support.scenarios import are_columns_equal, make_schedule
from turnlink.bridge import LaunchConfig, SimulatorServer
from turnlink.bridge.conformance.checker import check_simulator
from turnlink.bridge.conformance.tracing import trace_episodes
from turnlink.learner import Constant
from turnlink.learner.loading.controllers import Controller
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.workflows import evaluate, init, load_study, train
from turnlink.workflows.execution.connection import open_episode_runner
from turnlink.workflows.statistics import estimate_gain

pytestmark = pytest.mark.slow

WORKSHOP_JOB_COUNT = 60


def estimate_gain_over_fixed(study, episode_count):
    """Train the learners `adaptive` and `fixed`, and estimate the difference between their test scores."""
    policies = {name: train(study, name) for name in ("adaptive", "fixed")}
    adaptive_scores, fixed_scores = evaluate(study, policies, episode_count)["score"].reshape(2, 1, -1)
    return estimate_gain(adaptive_scores, fixed_scores)


def start_client(study, endpoint, deadline_seconds):
    """Start the simulator of `study`, and return a context manager for its process."""
    environment = {"TURNLINK_ENDPOINT": endpoint, "TURNLINK_DEADLINE": str(deadline_seconds)}
    return start_process(*study.simulator.command, cwd=study.simulator.cwd, env=environment)


def run_python_example(*arguments, use_pipe=False):
    """Run 40 episodes of a script in examples/python on two workers, and return the outcomes."""
    launch_config = LaunchConfig(
        [sys.executable, *arguments], worker_count=2, cwd=EXAMPLES / "python", use_pipe=use_pipe
    )
    with SimulatorServer(launch_config=launch_config) as server:
        return EpisodeRunner(server).run_episodes(Constant(), make_schedule(40, guards=np.arange(40) % 3)).outcomes


def test_client_passes_conformance_checks(client):
    results = check_simulator(LaunchConfig(client.simulator.command, cwd=client.simulator.cwd))
    assert all(result.passed for result in results), results


@pytest.mark.parametrize(
    "client",
    ["python", *(pytest.param(language, marks=pytest.mark.extended) for language in ("c", "java", "javascript"))],
    indirect=True,
)
def test_trained_policy_outperforms_default_parameters(client):
    policies = {"untuned": Constant(), "trained": train(client)}
    untuned_scores, trained_scores = evaluate(client, policies, 120)["score"].reshape(2, 1, -1)
    assert estimate_gain(trained_scores, untuned_scores).ci_low > 0


def test_client_exits_when_learner_disconnects(client):
    with SimulatorServer() as server, start_client(client, server.endpoint, deadline_seconds=600) as process:
        assert "tau" in server.description.parameters
        server._listener.close()
        server.close = lambda error_message: None  # `close` would send `stop` on the closed socket
        assert process.wait(30) == 1
        assert f"the learner at {server.endpoint} disconnected" in process.stdout.read()


def test_idle_client_stays_connected_past_its_deadline(client):
    with SimulatorServer() as server, start_client(client, server.endpoint, deadline_seconds=2) as process:
        assert "tau" in server.description.parameters
        idle_end_time = time.monotonic() + 3
        server._run_event_loop(lambda: time.monotonic() < idle_end_time)
        # `EpisodeRunner` could block on JIT compilation for longer than the client's deadline.
        assert len(trace_episodes(server, make_schedule(2).seeds, {}, 10_000)) == 2
        assert process.poll() is None


def test_client_times_out_when_learner_does_not_reply(client):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as learner_socket:
        endpoint = f"tcp://127.0.0.1:{learner_socket.bind_to_random_port('tcp://127.0.0.1')}"
        with start_client(client, endpoint, deadline_seconds=2) as process:
            assert learner_socket.poll(60_000)
            assert process.wait(30) == 1
            assert f"the learner at {endpoint} did not respond" in process.stdout.read()


def test_python_client_raw_socket_and_pipe_give_equal_outcomes():
    expected_outcomes = run_python_example("coupled.py")
    assert expected_outcomes["score"].any()
    assert are_columns_equal(run_python_example("bare.py"), expected_outcomes)
    assert are_columns_equal(run_python_example("bare.py", "--pipe", use_pipe=True), expected_outcomes)


def test_pipe_ignores_log_lines_and_rejects_invalid_json():
    program = "print('starting'); print({'type': 'hello'}); input()"
    (result,) = check_simulator(LaunchConfig([sys.executable, "-c", program], use_pipe=True))
    assert "must be one JSON message" in result.detail


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="mpe2 needs a PettingZoo that has no build for Python 3.15")
@pytest.mark.extended
def test_pettingzoo_adaptive_policy_outperforms_fixed():
    study = load_study(
        EXAMPLES / "pettingzoo/spread.study.yaml",
        {"simulator.command": "turnlink pettingzoo mpe2.simple_v3 --set continuous_actions=true", "budget": 250},
    )
    assert estimate_gain_over_fixed(study, 60).ci_low > 0


def test_mesa_example_passes_conformance_checks():
    results = check_simulator(LaunchConfig([sys.executable, "wolf_sheep.py"], cwd=EXAMPLES / "mesa"))
    assert all(result.passed for result in results), results


@pytest.mark.extended
def test_mesa_trained_policy_outperforms_default_parameters():
    study = load_study(EXAMPLES / "mesa/wolf_sheep.study.yaml", {"budget": 40})
    policies = {"untuned": Constant(), "trained": train(study)}
    untuned_turns, trained_turns = evaluate(study, policies, 20)["turns_together"].reshape(2, -1)
    assert trained_turns.mean() > untuned_turns.mean()


@pytest.mark.extended
def test_cartpole_adaptive_policy_outperforms_fixed(tmp_path):
    study = load_study(init(tmp_path, "gymnasium")[0], {"budget": 40})
    assert estimate_gain_over_fixed(study, 30).ci_low > 10


def test_simpy_baseline_costs_less_than_fixed(tmp_path):
    study = load_study(init(tmp_path, "simpy")[0])
    policies = {"fixed": train(study, "fixed"), "foreman": Controller(study.baselines["foreman"])}
    fixed_costs, baseline_costs = evaluate(study, policies, 20)["cost"].reshape(2, 1, -1)
    assert estimate_gain(fixed_costs, baseline_costs).ci_low > 0


def test_simpy_rewards_sum_to_negative_total_cost(tmp_path):
    study = load_study(init(tmp_path, "simpy")[0])
    with open_episode_runner(study, "test", 0) as runner:
        rollout = runner.run_episodes(Constant(), make_schedule(1), "decisions")
    assert rollout.turns.reward.sum() == pytest.approx(-WORKSHOP_JOB_COUNT * rollout.outcomes["cost"][0])


@pytest.mark.skipif(not find_spec("libsumo"), reason="needs the sumo extra")
def test_sumo_actuated_control_has_less_delay_than_never_switching(tmp_path):
    overrides = {"simulator.command": "python signals.py cologne1 300", "simulator.workers": 1}
    study = load_study(init(tmp_path, "sumo")[0], overrides)
    policies = {"never_switch": Constant(), "actuated": Controller(study.baselines["actuated"])}
    never_switch_delays, actuated_delays = evaluate(study, policies, 2)["delay"].reshape(2, -1)
    assert actuated_delays.max() < never_switch_delays.min()
