"""Tests of `turnlink fmu`, with FMUs from PythonFMU3 (the tank) and OpenModelica (the example's room)."""

import contextlib
import re
import shutil
import subprocess

import numpy as np
import pytest
from fmpy.fmi1 import FMICallException
from fmpy.fmi2 import FMU2Slave, fmi2Discard

from tests.support.fmus import build_room_fmu, build_tank_fmu, copy_fmu
from tests.support.paths import ROOT
from tests.support.processes import ADAPTERS_COMMAND, TURNLINK_COMMAND, run_turnlink
from tests.support.scenarios import make_schedule
from turnlink.bridge import Description, Factor, LaunchConfig, Parameter, SimulatorServer, TurnlinkError
from turnlink.bridge.adapters.fmu.client import open_client
from turnlink.bridge.adapters.fmu.interface import FmuOptions
from turnlink.bridge.conformance.checker import check_simulator
from turnlink.learner import Constant
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.workflows import evaluate, load_study
from turnlink.workflows.provenance.simulator_outputs import SimulatorSources

pytestmark = pytest.mark.xdist_group("fmu")  # so that each FMU is built once

TANK_RANGES = {"pumps": "0:3", "leaks": "0:1"}
TANK_ARGUMENTS = ["--range", "pumps=0:3", "--range", "leaks=0:1"]


@pytest.fixture(scope="module")
def tank(tmp_path_factory):
    return build_tank_fmu(tmp_path_factory.mktemp("tank"))


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    return build_room_fmu(tmp_path_factory.mktemp("room"))


def open_tank(path, **options):
    """Open the tank's client. The FMU embeds Python, so it is isolated from the process of the tests."""
    return open_client(FmuOptions(path, **{"ranges": TANK_RANGES, "is_isolated": True} | options))


def run_episode(client, inputs=None, factors=None, seed=0):
    """Run an episode with constant `inputs`, and return all its states and its outcomes."""
    defaults = {name: spec["default"] for name, spec in client.interface.description["parameters"].items()}
    states = []

    def decide(**state):
        states.append(state)
        return {name: [value] for name, value in (defaults | (inputs or {})).items()}

    final_state, outcomes = client.run_episode(seed, factors or {}, decide)
    return [*states, final_state], outcomes


def get_column(states, name):
    return [state[name] for state in states]


def test_description_has_types_ranges_and_units_of_model_description(tank):
    with open_tank(tank) as client:
        description = Description.from_dict(client.interface.description)
    assert description.parameters == {
        "flow": Parameter(1, 0, 2),
        "mode": Parameter(1, -1, 1, choices=(-1, 1)),
        "pumps": Parameter(1, 0, 3, whole=True),
        "is_open": Parameter(1, 0, 1, choices=(0, 1)),
        "leaks[1]": Parameter(0, 0, 1),
        "leaks[2]": Parameter(0, 0, 1),
    }
    assert description.parameters["mode"].labels == ("drain", "fill")
    assert description.factors["initial_mode"] == Factor(choices=("fill", "drain"))
    assert description.factors["is_doubled"] == Factor(choices=(False, True))
    assert description.factors["noise_seed"] == Factor(whole=True)
    assert {"last_mode_is_drain", "fmu_id", "level", "time"} <= description.observable_columns
    assert description.meanings["flow"] == ("Inflow", "m3/s", 0, 2)
    assert description.meanings["outcomes.level"].unit == "m3"
    assert description.about == "A tank"


def test_range_of_unsigned_integer_is_read(tank, tmp_path):
    path = copy_fmu(tank, tmp_path / "a.fmu", {'<Int32 name="pumps"': '<UInt32 min="1" max="5" name="pumps"'})
    with open_tank(path, ranges={"leaks": "0:1"}) as client:
        assert client.interface.description["parameters"]["pumps"] == {"default": 1, "low": 1, "high": 5, "whole": True}


def test_values_of_every_type_reach_the_fmu(tank):
    options = {"start_values": {"label": "007", "leaks[1]": "0.25"}, "seed_parameter": "noise_seed"}
    with open_tank(tank, **options, final_cost="noise_seed") as client:
        inputs = {"flow": 0.5, "pumps": 3, "mode": -1, "leaks[2]": 0.5}
        states, outcomes = run_episode(client, inputs, {"is_doubled": True, "initial_mode": "drain"}, seed=12)
        _, closed_outcomes = run_episode(client, {"is_open": 0})
    assert outcomes["level"] == 4 * (-0.5 * 3 * 2 - 0.25 - 10 * 0.5)
    assert get_column(states, "last_mode") == ["drain", "fill", "fill", "fill", "fill"]
    assert outcomes["fmu_id"] == len("007")
    assert outcomes["total_cost"] == 12
    assert closed_outcomes["level"] == -1


def test_costs_are_integrated_over_time_and_rewards_sum_to_their_negative(tank):
    options = {"cost": "level + flow", "final_cost": "10 * level", "integrals": {"elapsed": "1"}}
    with open_tank(tank, step_size=0.5, stop_time=1.5, **options) as client:
        states, outcomes = run_episode(client, {"flow": 2})
    assert get_column(states, "reward") == [0, -11.5, -12, -12.5]
    assert outcomes["total_cost"] == 36
    assert outcomes["elapsed"] == 1.5
    assert (outcomes["terminated"], outcomes["truncated"]) == (False, True)


@pytest.mark.parametrize(
    "options", [{"start_values": {"capacity": "2"}}, {"until": "level >= 2"}], ids=["fmu", "until"]
)
def test_episode_terminates_early(tank, options):
    with open_tank(tank, final_cost="100 * terminated", **options) as client:
        states, outcomes = run_episode(client)
    assert get_column(states, "reward") == [0, 0, -100]
    assert outcomes["end_time"] == 2
    assert (outcomes["terminated"], outcomes["truncated"]) == (True, False)


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"failure_time": 2}, r"failed at time 2: fmi3DoStep failed .* the solver diverged"),
        ({"crash_time": 1}, "process exited with the status 7"),
        ({"noise_seed": 2**31}, r"factors\.noise_seed: '2147483648' is not an integer from"),
    ],
)
def test_failed_episode_names_the_cause(tank, factors, message):
    with open_tank(tank) as client, pytest.raises(TurnlinkError, match=message):
        run_episode(client, factors=factors)


@pytest.mark.slow
@pytest.mark.parametrize(("is_single_use", "expected_counts"), [("false", [1, 2, 3]), ("true", [1, 1, 1])])
def test_single_use_fmu_gets_a_process_per_episode(tank, tmp_path, is_single_use, expected_counts):
    replacements = {'OncePerProcess="false"': f'OncePerProcess="{is_single_use}"'}
    command = [*TURNLINK_COMMAND, "fmu", str(copy_fmu(tank, tmp_path / "a.fmu", replacements)), *TANK_ARGUMENTS]
    with SimulatorServer(launch_config=LaunchConfig(command)) as server:
        outcomes = EpisodeRunner(server).run_episodes(Constant(), make_schedule(3)).outcomes
    assert outcomes["instance_count"].tolist() == expected_counts
    assert outcomes["level"].tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": {}}, "the input pumps has no finite range; add --range pumps=LOW:HIGH"),
        ({"ranges": {"flow": "0:3"}}, "--range flow: '3' is not a number from 0 to 2"),
        ({"ranges": {"flow": "2:1"}}, "lower bound"),
        ({"ranges": {"flow": "1"}}, "expected LOW:HIGH"),
        ({"input_patterns": ["flwo"]}, "--input: .*did you mean 'flow'"),
        ({"input_patterns": ["capacity"]}, "no free input or tunable parameter 'capacity'"),
        ({"start_values": {"level": "1"}}, "no settable variable 'level'"),
        ({"start_values": {"mode": "idle"}}, "'idle' is not one of fill, drain"),
        ({"start_values": {"pumps": "1.5"}}, "'1.5' is not an integer"),
        ({"cost": "levl"}, "--cost: .*did you mean 'level'"),
        ({"integrals": {"level": "1"}}, "--integral level: the name is reserved"),
        ({"step_size": 3}, "must be a positive multiple of --step 3"),
    ],
)
def test_invalid_option_is_rejected(tank, options, message):
    with pytest.raises(TurnlinkError, match=message), open_tank(tank, **options):
        pass


def test_options_select_variables(tank):
    with open_tank(tank, input_patterns=["leaks"], output_patterns=["l*l"], factor_patterns=["*_time"]) as client:
        description = client.interface.description
    assert list(description["parameters"]) == ["leaks[1]", "leaks[2]"]
    assert description["agents"] == ["time", "level"]
    assert list(description["factors"]) == ["failure_time", "crash_time", "start_time"]


def test_unsupported_file_is_rejected(tank, tmp_path):
    path = copy_fmu(tank, tmp_path / "a.fmu", {"<CoSimulation": "<ModelExchange"})
    with pytest.raises(TurnlinkError, match="does not support co-simulation"), open_tank(path):
        pass
    path.write_text("model Tank")
    with pytest.raises(TurnlinkError, match=r"a\.fmu: cannot be read as an FMU"), open_tank(path):
        pass


@pytest.mark.parametrize(
    "content",
    [
        b"time,flow,mode,is_open\n0,0.5,1,1\n120,1.5,-1,1\n120,0,-1,1\n300,1.5,1,0\n",
        "Plan\r\n\r\nTime (min);Flow [m3/s];mode;is_open;Remarks\r\n0;0,5;fill;TRUE;start\r\n2;1,5;Drain;yes;\r\n"
        "2;0;drain;on;\r\n5;1,5;fill;FALSE;\r\n;;;;\r\n".encode("utf-16"),
    ],
    ids=["plain", "spreadsheet"],
)
def test_series_is_interpolated_or_held(tank, tmp_path, content):
    (path := tmp_path / "series.csv").write_bytes(content)
    with open_tank(tank, series_path=path, step_size=60, stop_time=240, start_values={"capacity": "1e9"}) as client:
        states, outcomes = run_episode(client, factors={"start_time": 60})
        description = client.interface.description
    assert get_column(states, "flow") == pytest.approx([1, 0, 0.5, 1, 1.5])
    assert get_column(states, "mode") == ["fill", "drain", "drain", "drain", "fill"]
    assert get_column(states, "is_open") == [1, 1, 1, 1, 0]
    assert outcomes["level"] == pytest.approx(60 * (1 - 0 - 0.5 - 1))
    assert description["factors"]["start_time"] == {"low": 0, "high": 60}
    assert "flow" not in description["parameters"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,flow\n0,1\n4,1", "no column is named 'time'"),
        ("time,flwo\n0,1\n4,1", "column flwo: .*did you mean 'flow'"),
        ("time,flow,state\n0,1,fill\n4,1,fill", "column state: the FMU has no such input"),
        ("time,flow [l/s]\n0,1\n4,1", "the unit is l/s, but the FMU expects flow in m3/s"),
        ("time [weeks],flow\n0,1\n4,1", "unknown unit 'weeks'"),
        ("time,flow,Flow\n0,1,1\n4,1,1", "flow already has a column"),
        ("time,flow\n0,1\n3,1", "the times span 0 to 3 s"),
        ("time,flow\n4,1\n0,1", "line 3, column time: '0' is earlier"),
        ("time,flow\n0,1\n4,", "line 3, column flow: '' is not a number"),
        ("time,flow\n0,1\n4,3", "line 3, column flow: '3' is not a number from 0 to 2"),
        ("time,mode\n0,1\n4,0", "line 3, column mode: '0' is not one of fill, drain"),
    ],
)
def test_invalid_series_is_rejected(tank, tmp_path, text, message):
    (path := tmp_path / "series.csv").write_text(text)
    with pytest.raises(TurnlinkError, match=message), open_tank(tank, series_path=path):
        pass


@pytest.mark.slow
def test_written_study_runs_and_depends_on_fmu_and_series(tank, tmp_path):
    (tmp_path / "model files").mkdir()
    shutil.copy(tank, tmp_path / "model files")
    (tmp_path / "flow.csv").write_text("time,flow\n0,2\n4,2\n")
    arguments = ["fmu", "model files/Tank.fmu", *TANK_ARGUMENTS, "--series", "flow.csv", "--set", "label=#1, 2"]
    arguments += ["--cost", "max(level, 3)", "--vary", "capacity=50:60", "--write-study", "studies/tank.yaml"]
    run_turnlink(*arguments, cwd=tmp_path)
    study = load_study(tmp_path / "studies/tank.yaml")
    table = evaluate(study, {"untuned": Constant()}, 2)
    assert table["total_cost"].tolist() == [21, 21]
    assert table["fmu_id"].tolist() == [5, 5]
    assert np.ptp(table["capacity"]) > 0
    digests = SimulatorSources(study).digests
    copy_fmu(tank, tmp_path / "model files/Tank.fmu", {'max="2"': 'max="3"'})
    (tmp_path / "flow.csv").write_text("time,flow\n0,1\n4,2\n")
    assert SimulatorSources(study).find_changed_names(digests, True) == ["../flow.csv", "../model files/Tank.fmu"]
    assert "already exists" in run_turnlink(*arguments, cwd=tmp_path, expect_failure=True).stderr


@pytest.mark.slow
def test_openmodelica_fmu_matches_analytic_solution(room):
    options = FmuOptions(room, step_size=20, stop_time=3600, start_values={"occupied": "false", "outside": "0"})
    with open_client(options) as client:
        _, outcomes = run_episode(client, {"heating": 2, "fan": 3}, {"conductance": 128.0})
        description = Description.from_dict(client.interface.description)
    conductance = 128 + 1200 * 0.06
    equilibrium = 2000 / conductance
    expected = equilibrium + (17 - equilibrium) * np.exp(-conductance * 3600 / 2e6)
    assert outcomes["temperature"] == pytest.approx(expected, abs=0.005)
    assert outcomes["energy"] == pytest.approx(2)
    assert outcomes["co2"] == 420
    assert description.parameters == {"heating": Parameter(1.5, 0, 4), "fan": Parameter(2, 1, 3, choices=(1, 2, 3))}
    assert description.meanings["fan"].meaning == "Fan speed (1 = off, 2 = low, 3 = high)"


@pytest.mark.slow
@pytest.mark.parametrize("is_terminated", [True, False])
def test_discarded_fmi2_step_terminates_or_fails(room, monkeypatch, is_terminated):
    def discard_step(*arguments):
        raise FMICallException("fmi2DoStep", fmi2Discard)

    # OpenModelica's FMUs never discard a step.
    monkeypatch.setattr(FMU2Slave, "doStep", discard_step)
    monkeypatch.setattr(FMU2Slave, "getBooleanStatus", lambda *_: is_terminated)
    monkeypatch.setattr(FMU2Slave, "getRealStatus", lambda *_: 0.25)
    expectation = contextlib.nullcontext() if is_terminated else pytest.raises(TurnlinkError, match="discard")
    options = FmuOptions(room, step_size=1, stop_time=2, start_values={"outside": "0"}, cost="8")
    with open_client(options) as client, expectation:
        assert run_episode(client)[1]["total_cost"] == 2


@pytest.mark.slow
@pytest.mark.faulty
def test_solver_error_gets_outcomes_of_on_failure(room):
    overrides = {"on_failure": {"total_cost": 1e6}, "factors": {"conductance": {"choices": [80, 1e5]}}}
    table = evaluate(load_study(room.with_name("room.study.yaml"), overrides), {"untuned": Constant()}, 2)
    assert (table["total_cost"] == 1e6).tolist() == (table["conductance"] == 1e5).tolist()
    assert len(set(table["total_cost"])) == 2


@pytest.mark.slow
def test_standalone_fmu_adapter_passes_conformance_checks(room):
    arguments = ["fmu", room.name, "--step", "900", "--stop", "7200", "--series", "weather.csv", "--cost", "heating"]
    results = check_simulator(LaunchConfig([*ADAPTERS_COMMAND, *arguments, "--factor", "people"], cwd=room.parent))
    assert all(result.passed for result in results), results


@pytest.mark.slow
@pytest.mark.extended
def test_documented_commands_produce_report_and_controller(room, tmp_path):
    for name in (room.name, "weather.csv"):
        shutil.copy(room.with_name(name), tmp_path)
    script = re.findall(r"```text\n(.*?)```", (ROOT / "docs/fmu.md").read_text("utf-8"), re.S)[0]
    script = script.replace("budget=300", "budget=30 --set repeats=1").replace("test_episodes=100", "test_episodes=10")
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True)
    assert "Heater power" in (tmp_path / "results/report.html").read_text("utf-8")
    assert "heating" in (tmp_path / "results/controller.c").read_text("utf-8")
