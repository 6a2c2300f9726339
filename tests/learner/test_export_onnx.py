"""Exported ONNX models, run with onnxruntime."""

import math
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from tests.learner.test_export_agents import generate_depot_episode, list_depot_turns
from tests.learner.test_export_missing import ENCODED_RULES
from tests.support.export_policies import LAGGED_RULES, make_extreme_network, make_policies
from tests.support.onnx_models import read_metadata, run_model
from tests.support.paths import ROOT
from tests.support.policies import (
    DEPOT_SIGNATURE,
    MIXED_SIGNATURE,
    load_rule_text,
    make_random_deep_network,
    make_random_network,
)
from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from tests.support.studies import run_study_once
from turnlink.bridge import Parameter, TurnlinkError
from turnlink.bridge.protocol.field_documentation import FieldDocumentation
from turnlink.learner import Constant, Signature, load_policy, to_onnx
from turnlink.learner.exporting.ir.program import PolicyProgram
from turnlink.learner.exporting.ir.self_test import generate_test_vectors
from turnlink.learner.policies.action_masks import iter_output_masks
from turnlink.workflows.cli.policies import export_policy

ENCODED_SIGNATURE = replace(MIXED_SIGNATURE, inputs=("x.or_minus_2.5", "x.missing", "x.infinite", "y"))


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    directory = tmp_path_factory.mktemp("policies")
    return make_policies(directory) | {
        "encoded_rules": load_rule_text(directory, ENCODED_RULES, None),
        "encoded_network": make_random_network(ENCODED_SIGNATURE),
        "encoded_deep_network": make_random_deep_network(ENCODED_SIGNATURE),
        "linear_network": make_random_network(MIXED_SIGNATURE, 0),
        "inputless_network": make_random_network(Signature(MIXED_SIGNATURE.outputs)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("doubles", [False, True])
def test_models_decide_as_turnlink_does(policies, doubles):
    """The vectors of the self-test cover thresholds, missing and infinite inputs, and empty masks."""
    tested_count = 0
    for name, policy in policies.items():
        if policy.kind not in ("constant", "rules", "network", "deep-network") or ("extreme" in name and not doubles):
            continue
        program = PolicyProgram(policy, is_float32=not doubles)
        vectors = generate_test_vectors(program)
        inputs = dict(zip(program.signature.inputs, vectors.inputs, strict=True)) or {"batch_size": [64]}
        for lag in program.lagged_inputs:  # an intermediate lag is not read by the policy
            inputs.setdefault(lag.name, np.zeros(64))
        for index, _, mask in iter_output_masks(policy.signature, vectors.masks):
            if (output_name := list(policy.signature.outputs)[index]) in program.declared_choices:
                inputs[f"allowed.{output_name}"] = mask.T
        outputs = run_model(to_onnx(policy, doubles), inputs).values()
        for actual, expected, output in zip(outputs, vectors.outputs, policy.signature.outputs.values(), strict=False):
            tolerance = 1e-4 * (output.high - output.low) if "network" in policy.kind else 0
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name, strict=True)
        tested_count += 1
    assert tested_count >= 20


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rules", "network"])
def test_history_that_is_fed_back_matches_the_episode_runner(tmp_path, kind):
    simulator = ScriptedSimulator(
        generate_depot_episode,
        agents=dict.fromkeys([*DEPOT_SIGNATURE.inputs, "open"], "float32"),
        parameters={"mode": {"choices": [0, 1, 2], "default": 1}, "quantity": {"default": 3, "low": 0, "high": 40}},
        masks={"mode": "open"},
    )
    arena = make_simulator_arena(simulator, 0)
    if kind == "rules":
        policy = load_rule_text(tmp_path, LAGGED_RULES, arena.signature)
    else:
        policy = make_random_deep_network(replace(arena.signature, inputs=DEPOT_SIGNATURE.inputs).add_history(2))
    schedule = make_schedule(4)
    expected = arena.runner.run_episodes(policy, schedule, "everything").frames.outputs.reshape(2, 4, -1)
    model = to_onnx(policy)
    history = {name: np.full(4, np.nan) for name in read_metadata(model)["inputs"] if name.startswith("previous_")}
    for turn, states in enumerate(zip(*map(list_depot_turns, schedule.seeds), strict=True)):
        inputs = {name: [values[name] for values, _ in states] for name in DEPOT_SIGNATURE.inputs}
        inputs["allowed.mode"] = [np.isin(range(3), modes) for _, modes in states]
        outputs = run_model(model, inputs | history | ({} if turn else {"episode.start": [True] * 4}))
        history = {name: outputs[f"next.{name}"] for name in history}
        actual = [outputs["mode"], outputs["quantity"]]
        np.testing.assert_allclose(actual, expected[:, :, turn], rtol=0, atol=0 if kind == "rules" else 1e-3)


@pytest.mark.parametrize("row_count", [0, 1, 5])
def test_masks_are_optional_at_any_batch_size(tmp_path, row_count):
    policy = load_rule_text(tmp_path, "IF life ** 1.5 >= 27 THEN mode = 2\nOTHERWISE mode = 1")
    assert run_model(to_onnx(policy), {"life": [9] * row_count})["mode"].tolist() == [2] * row_count


def test_constant_needs_no_input():
    policy = Constant(Signature(MIXED_SIGNATURE.outputs), np.array([2.5, 0.5, 9]))
    assert run_model(to_onnx(policy), {}) == {"gain": [2.5], "heat": [0.5], "gear": [9]}


def test_output_with_the_name_of_an_input_is_prefixed(tmp_path):
    model = to_onnx(load_rule_text(tmp_path, "ALWAYS speed = 2 * speed", None))
    assert run_model(model, {"speed": [3]}) == {"next.speed": [6]}


def test_duplicate_tensor_name_is_rejected():
    with pytest.raises(TurnlinkError, match="two inputs or outputs would have the name 'batch_size'"):
        to_onnx(Constant(Signature({"batch_size": Parameter(1, 0, 9)})))


def test_precision_follows_the_policy():
    assert run_model(to_onnx(make_extreme_network()), {"now": [1.8e9], "leak": [0]})["wake"].dtype == np.float64
    with pytest.raises(TurnlinkError, match="float32 is not precise enough"):
        to_onnx(make_extreme_network(), doubles=False)


def test_metadata_has_ranges_and_units():
    policy = make_random_network(ENCODED_SIGNATURE).copy_with_training_metadata(3, None)
    meanings = {"x": FieldDocumentation("the level", "m", 0), "parameters.heat": FieldDocumentation(unit="kW")}
    metadata = read_metadata(to_onnx(policy, meanings=meanings))
    assert metadata["decide_every"] == 3
    assert metadata["inputs"]["x"] == {"meaning": "the level", "unit": "m", "low": 0, "training_range": [-9, 9]}
    assert metadata["outputs"]["heat"] == {"unit": "kW", "default": 1, "low": 0.001, "high": 1, "scale": "log"}
    assert metadata["outputs"]["gear"] == {"default": 1, "choices": [1, 9, 4]}


def test_command_takes_units_from_a_study(tmp_path):
    load_rule_text(tmp_path, "IF enemies_seen > 2 THEN r = 0.1\nOTHERWISE r = 1\nWITH view: agent", None)
    arguments = [str(tmp_path / "mine.txt"), "--study", "assault", "--out", str(tmp_path / "mine.onnx")]
    assert CliRunner().invoke(export_policy, arguments, catch_exceptions=False).exit_code == 0
    model = (tmp_path / "mine.onnx").read_bytes()
    assert read_metadata(model)["inputs"]["enemies_seen"]["unit"] == "agents"
    assert run_model(model, {"enemies_seen": [3, math.nan]})["r"].tolist() == [np.float32(0.1), 1]


@pytest.mark.slow
def test_command_takes_units_from_the_results_that_contain_the_policy(tmp_path, tmp_path_factory):
    policy_path = run_study_once("shop", tmp_path_factory) / "policies/adaptive-1.json"
    arguments = [str(policy_path), "--out", str(tmp_path / "shop.onnx")]
    assert CliRunner().invoke(export_policy, arguments, catch_exceptions=False).exit_code == 0
    metadata = read_metadata((tmp_path / "shop.onnx").read_bytes())
    assert metadata["inputs"]["stock"]["unit"] == "crates"
    assert metadata["outputs"]["order"]["unit"] == "crates"


def test_other_policy_kind_is_rejected():
    with pytest.raises(TurnlinkError, match=r"a table policy cannot be exported to ONNX.*turnlink extract"):
        to_onnx(load_policy(ROOT / "tests/data/version_1/table.json"))
