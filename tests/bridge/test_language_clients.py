"""Tests of the precision, and the column and parameter types, of the C, Java and JavaScript clients."""

import os
import subprocess
import sys

import msgpack
import numpy as np
import pytest
import zmq

from tests.support.examples import BUILD_COMMANDS, JARS, build_example
from tests.support.paths import EXAMPLES
from tests.support.scenarios import make_schedule
from turnlink.bridge import LaunchConfig, SimulatorServer
from turnlink.learner import Constant
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.training.arena import build_signature

C_PROGRAM = """
#include "turnlink.h"
int main(void) {
    const turnlink_description description = {
        .agents = (const char *const[]){"now", "paid", NULL}, .outcomes = (const char *const[]){"score", NULL},
        .parameters = (const turnlink_parameter[]){{"stock", 0, 0, 2e9, 0}, {0}},
        .whole = (const char *const[]){"stock", NULL}, .reward = "paid"};
    double state[] = {1e9 + 0.25, 1}, stock;
    turnlink connection;
    turnlink_open(&connection, &description);
    while (turnlink_next(&connection) > 0 && !turnlink_decide(&connection, NULL, 1, state, &stock))
        turnlink_finish(&connection, &stock);
    turnlink_close(&connection);
}
"""
JAVA_PROGRAM = """
import java.util.*;
public class Small {
    public static void main(String[] arguments) throws Exception {
        try (Turnlink connection = new Turnlink(Map.of(
                "agents", List.of("id", "now"), "categories", Map.of("state", List.of("a", "b")),
                "masks", Map.of("gear", "fit"), "parameters", Map.of("gear", Map.of("choices", List.of(1, 2))),
                "factors", Map.of("grass", Map.of("choices", List.of(true, false))), "outcomes", List.of("score")))) {
            while (connection.next()) {
                double gear = connection.decide(Map.of(), Map.of("id", List.of("ann"), "now", new double[] {1e9 + 0.25},
                        "state", new String[] {"b"}, "fit", new boolean[][] {{false, true}})).get("gear")[0];
                connection.finish(Map.of("score", connection.factor("grass", false) ? gear : Double.NaN));
            }
        }
    }
}
"""
JAVASCRIPT_PROGRAM = """
import { episodes } from "./turnlink.mjs";
const description = {
  agents: ["id", "now"], world: ["paid"], reward: "paid", categories: { state: ["a", "b"] }, vectors: { lidar: 2 },
  masks: { gear: "fit" }, parameters: { gear: { choices: [1, 2] } }, factors: { grass: { choices: [true, false] } },
  outcomes: ["score"],
};
for await (const episode of episodes(description)) {
  const state = { lidar: new Int8Array([-3, 4]), id: ["ann"], now: new Float64Array([1e9 + 0.25]), state: "b" };
  const { gear } = await episode.decide({ ...state, fit: [[false, true]], paid: 1n });
  episode.finish({ score: episode.factors.grass === true ? gear[0] : null });
  if (episode.factors.grass === true) break; // the outcome must still be sent
}
"""
LAST_STATE_PROGRAMS = {
    "c": """
#include "turnlink.h"
int main(void) {
    const turnlink_description description = {
        .agents = (const char *const[]){"now", "paid", NULL}, .outcomes = (const char *const[]){"score", NULL},
        .parameters = (const turnlink_parameter[]){{"stock", 0, 0, 1, 0}, {0}}, .reward = "paid"};
    double state[] = {0, 0}, last_state[] = {1, 7}, stock;
    turnlink client;
    turnlink_open(&client, &description);
    while (turnlink_next(&client) > 0 && !turnlink_decide(&client, NULL, 1, state, &stock))
        turnlink_finish_with_state(&client, &stock, NULL, 1, last_state);
    turnlink_close(&client);
    return client.error[0] != 0;
}
""",
    "java": """
import java.util.*;
public class Small {
    public static void main(String[] arguments) throws Exception {
        try (Turnlink client = new Turnlink(Map.of(
                "agents", List.of("now", "paid"), "reward", "paid", "outcomes", List.of("score"),
                "parameters", Map.of("stock", Map.of("default", 0, "low", 0, "high", 1))))) {
            while (client.next()) {
                client.decide(Map.of(), Map.of("now", List.of(0), "paid", List.of(0)));
                client.finish(Map.of("score", 0), Map.of(), Map.of("now", List.of(1), "paid", List.of(7)));
            }
        }
    }
}
""",
    "javascript": """
import { episodes } from "./turnlink.mjs";
const parameters = { stock: { default: 0, low: 0, high: 1 } };
for await (const episode of episodes({ agents: ["now", "paid"], reward: "paid", parameters, outcomes: ["score"] })) {
  await episode.decide({ now: 0, paid: 0 });
  episode.finish({ score: 0 }, { now: 1, paid: 7 });
}
""",
}


@pytest.fixture(scope="module", params=["c", pytest.param("java", marks=pytest.mark.slow), "javascript"])
def last_state_client(request, tmp_path_factory):
    """Return the launch configuration of a client whose only reward, 7, is in its last state."""
    language = request.param
    directory = build_example(language, tmp_path_factory)
    file_name, command = {
        "c": ("skirmish.c", ["./skirmish"]),
        "java": ("Small.java", ["java", "-cp", ":".join(map(str, [*JARS, "classes"])), "Small.java"]),
        "javascript": ("small.mjs", ["node", "small.mjs"]),
    }[language]
    (directory / file_name).write_text(LAST_STATE_PROGRAMS[language])
    if language == "c":
        subprocess.run(BUILD_COMMANDS["c"], cwd=directory, check=True)
    return LaunchConfig(command, cwd=directory)


def run_against_replies(launch_config, replies):
    """Answer the client's requests with `replies`, and return its exit status."""
    with zmq.Context() as context, context.socket(zmq.REP) as socket:
        socket.rcvtimeo = 30_000
        socket.linger = 0
        endpoint = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        environment = os.environ | {"TURNLINK_ENDPOINT": endpoint, "TURNLINK_DEADLINE": "30"}
        with subprocess.Popen(launch_config.command, cwd=launch_config.cwd, env=environment) as process:
            for reply in replies:
                socket.recv()
                socket.send(msgpack.packb(reply))
        return process.returncode


def test_client_sends_last_state(last_state_client):
    with SimulatorServer(launch_config=last_state_client) as server:
        policy = Constant(build_signature(server.description, ("stock",), None))
        turns = EpisodeRunner(server).run_episodes(policy, make_schedule(2), "decisions").turns
    assert turns.reward.tolist() == [7, 7]


def test_client_ignores_message_key_and_nil_values(last_state_client):
    replies = [{"type": "orders", "message": "text", "start": None}, {"type": "stop", "message": "text"}]
    assert run_against_replies(last_state_client, replies) == 0


def test_bare_client_ignores_message_key_of_stop():
    launch_config = LaunchConfig([sys.executable, "bare.py"], cwd=EXAMPLES / "python")
    assert run_against_replies(launch_config, [{"type": "stop", "message": "text"}]) == 0


def run_client(command, directory, values, schedule):
    """Run `schedule` with constant parameter `values`. Return the description, the scores and the first inputs."""
    with SimulatorServer(launch_config=LaunchConfig(command, cwd=directory)) as server:
        signature = build_signature(server.description, tuple(server.description.parameters), None)
        outcomes, turns, _ = EpisodeRunner(server).run_episodes(
            Constant(signature, np.array(values)), schedule, "decisions"
        )
        return (
            server.description,
            outcomes["score"],
            dict(zip(signature.inputs, turns.inputs[:, 0].tolist(), strict=True)),
        )


def test_c_client_supports_integer_parameters_and_rewards(tmp_path_factory):
    directory = build_example("c", tmp_path_factory)
    (directory / "skirmish.c").write_text(C_PROGRAM)
    subprocess.run(BUILD_COMMANDS["c"], cwd=directory, check=True)
    description, scores, inputs = run_client(["./skirmish"], directory, [1e9 + 1], make_schedule(1))
    assert description.parameters["stock"].whole
    assert description.reward == "paid"
    assert scores.tolist() == [1e9 + 1]
    assert inputs == {"now": 1e9 + 0.25}


@pytest.mark.slow
def test_java_client_supports_strings_masks_and_booleans(tmp_path_factory):
    directory = build_example("java", tmp_path_factory)
    (directory / "Small.java").write_text(JAVA_PROGRAM)
    command = ["java", "-cp", ":".join(map(str, [*JARS, "classes"])), "Small.java"]
    _, scores, inputs = run_client(command, directory, [1.0], make_schedule(2, grass=[True, False]))
    np.testing.assert_equal(scores, [2, np.nan])
    assert inputs == {"now": 1e9 + 0.25, "state_is_a": 0, "state_is_b": 1}


def test_javascript_client_supports_typed_arrays_strings_masks_and_break(tmp_path_factory):
    directory = build_example("javascript", tmp_path_factory)
    (directory / "small.mjs").write_text(JAVASCRIPT_PROGRAM)
    _, scores, inputs = run_client(["node", "small.mjs"], directory, [1.0], make_schedule(2, grass=[False, True]))
    np.testing.assert_equal(scores, [np.nan, 2])
    assert inputs == {"now": 1e9 + 0.25, "state_is_a": 0, "state_is_b": 1, "lidar_0": -3, "lidar_1": 4}
