"""Exported agents over whole episodes, with masks, memory and decision intervals."""

import itertools
import json
import sys

import numpy as np
import pytest

from tests.support.export_policies import LAGGED_RULES
from tests.support.policies import (
    DEPOT_SIGNATURE,
    load_rule_text,
)
from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from tests.support.toolchains import run_c_source, run_command
from turnlink.learner import (
    to_c,
    to_source,
)
from turnlink.learner.trajectories.turns import Turns


def generate_depot_episode(rng):
    """Yield twelve states of one agent, with random inputs and random masks of its choices."""
    for _ in range(12):
        mask = rng.permutation([1, *rng.integers(2, size=2)])
        mask_columns = {f"open_{mode}": [is_allowed] for mode, is_allowed in enumerate(mask)}
        yield {name: [rng.integers(30) / 10] for name in DEPOT_SIGNATURE.inputs} | mask_columns
    return 0, None


def list_depot_turns(seed):
    """Return the inputs and the allowed modes for each turn of the episode with `seed`."""
    turns = []
    for columns in generate_depot_episode(np.random.default_rng(seed)):
        inputs = {name: float(columns[name][0]) for name in DEPOT_SIGNATURE.inputs}
        turns.append((inputs, [mode for mode in range(3) if columns[f"open_{mode}"][0]]))
    return turns


PYTHON_DRIVER = """import json, depot
for episode in json.load(open("episodes.json")):
    agent = depot.Agent()
    for inputs, modes in episode:
        print(*agent.decide(inputs, {"mode": modes}).values())"""
JAVASCRIPT_DRIVER = """for (const episode of require("./episodes.json")) {
    const agent = new (require(process.argv[1]).Agent)();
    for (const [inputs, mode] of episode) console.log(Object.values(agent.decide(inputs, {mode})).join(" "));
}"""


def run_java_agent(directory, episodes):
    calls = ""
    for episode in episodes:
        calls += "agent = new depot.Agent();"
        for inputs, modes in episode:
            input_map = f"Map.of({json.dumps(list(itertools.chain(*inputs.items())))[1:-1]})"
            mode_map = f'Map.of("mode", new double[] {{{str(modes)[1:-1]}}})'
            calls += f"agent.decide({input_map}, {mode_map}).values().forEach(System.out::println);"
    main_method = f"public static void main(String[] args) {{ depot.Agent agent; {calls} }}"
    (directory / "Main.java").write_text(f"import java.util.Map; class Main {{ {main_method} }}")
    run_command(directory, "javac", "Main.java")
    return run_command(directory, "java", "Main")


def run_c_agent(directory, episodes, real_type):
    calls = ""
    for episode in episodes:
        calls += "memset(memory, 0, sizeof memory);"
        for inputs, modes in episode:
            calls += "".join(f"inputs[TURNLINK_IN_{name.upper()}] = {value};" for name, value in inputs.items())
            calls += "".join(f"mask[{mode}] = {int(mode in modes)};" for mode in range(3))
            calls += 'turnlink_step(memory, inputs, mask, outputs); printf("%g %g ", outputs[0], outputs[1]);\n'
    arrays = f"double memory[TURNLINK_MEMORY]; {real_type} inputs[TURNLINK_INPUTS], outputs[2]; unsigned char mask[3];"
    main_source = f"#include <stdio.h>\n#include <string.h>\nint main(void) {{ {arrays} {calls} return 0; }}\n"
    return run_c_source(directory, (directory / "depot.c").read_text() + main_source)


def run_exported_agent(path, episodes, dtype):
    """Run `episodes` through the agent exported at `path`, and return all of its outputs in order."""
    directory = path.parent
    (directory / "episodes.json").write_text(json.dumps(episodes))
    match path.suffix:
        case ".java":
            output = run_java_agent(directory, episodes)
        case ".c":
            output = run_c_agent(directory, episodes, "float" if dtype == "float32" else "double")
        case ".py":
            output = run_command(directory, sys.executable, "-c", PYTHON_DRIVER)
        case _:
            output = run_command(directory, "node", "-e", JAVASCRIPT_DRIVER, path)
    return list(map(float, output.split()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "dtype"), [*itertools.product(["py", "js", "mjs", "c"], ["float32", "float64"]), ("java", "float32")]
)
def test_exported_agent_matches_the_episode_runner(tmp_path, suffix, dtype):
    """Cover masks, a decision interval, lagged inputs, integer outputs, and inputs that equal thresholds."""
    parameters = {"mode": {"choices": [0, 1, 2]}, "quantity": {"default": 3, "low": 0, "high": 40, "whole": True}}
    simulator = ScriptedSimulator(
        generate_depot_episode,
        agents=dict.fromkeys([*DEPOT_SIGNATURE.inputs, "open"], dtype),
        parameters=parameters,
        masks={"mode": "open"},
    )
    arena = make_simulator_arena(simulator, 0)
    arena.runner.decide_every = 3
    policy = load_rule_text(tmp_path, LAGGED_RULES, arena.signature).copy_with_training_metadata(3, None)
    schedule = make_schedule(8)
    frames = arena.runner.run_episodes(policy, schedule, "everything").frames
    path = tmp_path / f"depot.{suffix}"
    path.write_text(to_source(policy, path, doubles=dtype == "float64"))
    outputs = run_exported_agent(path, [list_depot_turns(seed) for seed in schedule.seeds], dtype)
    assert outputs == frames.outputs.T.ravel().tolist()
    assert len(set(outputs)) > 10


@pytest.fixture
def fallback_rules(tmp_path):
    text = "IF life > 4 THEN mode = 2\nIF POSSIBLE THEN mode = 0\nELSE mode = 1\nWITH decide_every: 2"
    return load_rule_text(tmp_path, text)


def test_c_skips_masked_rules_as_turnlink_does(tmp_path, fallback_rules):
    main_source = """#include <stdio.h>
        int main(void) {
            const unsigned char masks[][3] = {{1, 1, 1}, {1, 1, 0}, {0, 1, 0}};
            float life = 9, mode;
            int i;
            for (i = 0; i < 3; i++) turnlink_masked(&life, masks[i], &mode), printf("%g ", mode);
            return 0;
        }
        """
    assert run_c_source(tmp_path, to_c(fallback_rules) + main_source).split() == ["2", "0", "1"]
    zeros = np.zeros(3, np.int32)
    inputs = np.full((1, 3), 9.0)
    masks = np.array([[1, 1, 0], [1, 1, 1], [1, 0, 0]], bool)
    turns = Turns(zeros, zeros, zeros, inputs, inputs, zeros, allowed=masks)
    assert turns.query_policy(fallback_rules).outputs.tolist() == [[2, 0, 1]]


def test_c_keeps_the_outputs_between_decisions(tmp_path, fallback_rules):
    main_source = """#include <stdio.h>
        int main(void) {
            float life = 9, mode = -1;
            int i;
            for (i = 0; i < 4; i++, life = 0) turnlink_turn(i, &life, &mode), printf("%g ", mode);
            return 0;
        }
        """
    assert run_c_source(tmp_path, to_c(fallback_rules) + main_source).split() == ["2", "2", "0", "0"]
