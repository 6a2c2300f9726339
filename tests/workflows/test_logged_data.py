"""Logged tables and recordings: reading, playback, rule extraction and the study key `data`."""

import re

import numpy as np
import pytest
from openpyxl import Workbook

from tests.support.policies import make_random_network
from turnlink.bridge import Description, InProcess, TurnlinkError
from turnlink.learner import Recording
from turnlink.learner.loading.controllers import Controller
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.training.arena import build_signature
from turnlink.learner.trajectories.schedule import Schedule
from turnlink.rules.logged_extraction import extract_logged_rules
from turnlink.simulator import load_scenario
from turnlink.workflows import extract, load_study, playback
from turnlink.workflows.config.logged_data import load_logged_episodes
from turnlink.workflows.config.serialization import serialize_study
from turnlink.workflows.pipeline.fingerprinter import StudyFingerprinter

TANK = {"agents": ["water_level"], "parameters": {"pump": {"low": 0, "high": 1, "default": 0}}, "outcomes": ["score"]}
TANK_TABLE = "episode,water_level,pump\n1,2.5,0.25\n1,3,1\n1,1,\n2,4,0.5\n2,6,0\n"


def load_table(path, content, **description_entries):
    """Return the episodes of a table for the tank, and the signature of its default view."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    description = Description.from_dict(TANK | description_entries)
    signature = build_signature(description, tuple(description.parameters), None)
    return load_logged_episodes(path, description, tuple(signature.outputs), 1), signature


def read_turns(path, content, reward="previous_water_level - water_level", **description_entries):
    episodes, signature = load_table(path, content, **description_entries)
    return episodes.record_decisions(signature, reward)


@pytest.mark.parametrize(
    "content",
    [
        TANK_TABLE,
        TANK_TABLE.encode("utf-8-sig"),
        TANK_TABLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        TANK_TABLE.replace(",", ";").replace(".", ","),
        "Plant 4,May\n\n Episode ,Water Level,PUMP,note\n"
        "mon,2.5,0.25,ok\ntue,4,0.5,\n\nmon,3,1,7\ntue,6,0,\nmon,1,NA,\nTotal,16.5,1.75,\n",
        "episode,turn,water_level,pump\n1,20,1,\n1,10,3,1\n1,0,2.5,0.25\n2,0,4,0.5\n2,10,6,0\n",
    ],
)
def test_table_yields_inputs_decisions_and_rewards(tmp_path, content):
    turns = read_turns(tmp_path / "log.csv", content)
    assert turns.inputs[0].tolist() == [2.5, 3, 4, 6]
    assert turns.outputs.tolist() == [[0.25, 1, 0.5, 0]]
    np.testing.assert_equal(turns.reward, [-0.5, 2, -2, np.nan])


def test_workbook_is_read_from_the_sheet_named_data(tmp_path):
    workbook = Workbook()
    workbook.active.append(["notes"])
    sheet = workbook.create_sheet("Data")
    for row in [("episode", "water_level", "pump"), (1, 2.5, True), (1, 1, None)]:
        sheet.append(row)
    workbook.save(tmp_path / "log.xlsx")
    assert read_turns(tmp_path / "log.xlsx", None).reward.tolist() == [1.5]


def test_no_transition_spans_a_gap(tmp_path):
    rows = ["0,0,0", "1,1,0", "2,,0", "3,3,0", "4,4,", "5,5,0", "6,6,0", "9,9,0", "10,10,0"]
    turns = read_turns(tmp_path / "log.csv", "episode,turn,water_level,pump" + "".join(f"\n1,{row}" for row in rows))
    assert turns.inputs[0].tolist() == [0, 1, 3, 5, 6, 9, 10]
    assert turns.successors().tolist() == [1, -1, -1, 4, -1, 6, -1]


@pytest.mark.parametrize("rows", ["a,1 b,2 a,3 b,5", "a,1 a,3 b,2 b,5"])
def test_agents_may_be_listed_by_turn_or_one_after_another(tmp_path, rows):
    content = "episode,id,water_level,pump" + "".join(f"\n1,{row},0" for row in rows.split())
    turns = read_turns(tmp_path / "log.csv", content, agents=["id", "water_level"])
    assert turns.agent.tolist() == [0, 1, 0, 1]
    assert turns.reward[:2].tolist() == [-2, -3]


def test_single_agent_needs_no_id_column(tmp_path):
    turns = read_turns(tmp_path / "log.csv", TANK_TABLE, agents=["id", "water_level"])
    np.testing.assert_equal(turns.reward, [-0.5, 2, -2, np.nan])
    with pytest.raises(TurnlinkError, match="line 3: its turn has several agents; add the column 'id'"):
        read_turns(
            tmp_path / "log.csv", "episode,turn,water_level,pump\n1,0,1,0\n1,0,2,0", agents=["id", "water_level"]
        )


def test_absent_mask_allows_every_choice(tmp_path):
    entries = {"parameters": {"pump": {"choices": [0, 1]}}, "masks": {"pump": "can"}}
    turns = read_turns(tmp_path / "log.csv", "episode,water_level,pump\n1,0,0\n1,0,1\n", **entries)
    assert turns.allowed.tolist() == [[True, True], [True, True]]


def test_categories_and_masks_are_expanded(tmp_path):
    turns = read_turns(
        tmp_path / "log.csv",
        "episode,water_level,sky,can_0,can_1,pump\n1,0,Rain,1,0,0\n1,0,dry,1,0,1\n1,0,dry,TRUE,TRUE,1\n",
        categories={"sky": ["dry", "rain"]},
        parameters={"pump": {"choices": [0, 1]}},
        masks={"pump": "can"},
    )
    assert turns.inputs[:2].tolist() == [[0, 1], [1, 0]]
    assert turns.allowed.tolist() == [[True, True], [False, True]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("water_level,pump\n1,1\n", "no column is named 'episode'"),
        ("episode,water_levl,pump\n1,1,1\n", "line 1: missing the column 'water_level'; did you mean 'water_levl'"),
        ("episode,water_level,pump,pump\n1,1,1,1\n", "line 1: duplicate column 'pump'"),
        ("episode,water_level,pump\n1,1,1\n1,high,1\n", "line 3, column water_level: 'high' is not a number"),
        ("episode,water_level,pump\n1,1,80\n", "line 2, column pump: '80' is not a number from 0 to 1"),
        ("episode,water_level,pump\n1,1,1\n,1,1\n", "line 3, column episode: '' is empty"),
        ("episode,water_level,pump\n1,1,0,5\n", "line 2: the row has more cells"),
        ("episode;water_level;pump\n1;1.500;1\n", "line 2, column water_level: 1.500 is ambiguous"),
        ("episode,turn,id,water_level,pump\n1,0,a,1,1\n1,0,a,1,1\n", "line 3, column id: 'a' has another row"),
        ("episode,water_level,pump\n1,,1\n", "water_level has the most missing values"),
    ],
)
def test_bad_column_or_row_is_named(tmp_path, content, message):
    with pytest.raises(TurnlinkError, match=re.escape(message)):
        read_turns(tmp_path / "log.csv", content)


def test_playback_lists_a_policys_decisions_beside_the_logged_ones(tmp_path):
    (tmp_path / "log.csv").write_text(TANK_TABLE)
    (tmp_path / "rules.txt").write_text("if water_level > 3.5 then pump = 0.75\notherwise pump = 0.5\n")
    table = playback(tmp_path / "log.csv", Controller(tmp_path / "rules.txt"))
    assert table["row"].tolist() == [2, 3, 5, 6]
    assert table["pump"].tolist() == [0.5, 0.5, 0.75, 0.75]
    assert table["logged.pump"].tolist() == [0.25, 1, 0.5, 0]


def test_rules_recover_a_logged_threshold(tmp_path):
    levels = np.random.default_rng(0).uniform(0, 10, 400)
    rows = (f"\n{index // 20},{level:.4f},{int(level > 6)}" for index, level in enumerate(levels))
    episodes, signature = load_table(tmp_path / "log.csv", "episode,water_level,pump" + "".join(rows))
    result = extract_logged_rules(episodes, signature, np.random.default_rng(0))
    assert len(result.policy.rules) == 2
    assert result.fidelity > 0.97


def save_recording(path, scenario_name, view_name=None, decide_every=1, reward=None):
    simulator = load_scenario(scenario_name).create_simulator(None)
    signature = build_signature(simulator.description, tuple(simulator.description.parameters), view_name)
    runner = EpisodeRunner(InProcess(simulator), decide_every, reward=reward)
    recording = Recording.from_rollout(runner, make_random_network(signature), Schedule(np.arange(2, dtype=np.int32)))
    recording.save(path)
    return recording


@pytest.mark.parametrize(("view_name", "decide_every"), [("agent", 1), ("team", 3)])
def test_recording_yields_its_own_turns(tmp_path, view_name, decide_every):
    recording = save_recording(tmp_path / "run.npz", "standoff", view_name, decide_every, "x - previous_x")
    signature = recording.signature
    episodes = load_logged_episodes(tmp_path / "run.npz", recording.description, tuple(signature.outputs), decide_every)
    np.testing.assert_equal(episodes.record_decisions(signature, "x - previous_x"), recording.turns)


def test_study_depends_on_the_content_of_its_data(tmp_path):
    path = tmp_path / "run.npz"
    settings = {"reward": "distance", "learners": {"adaptive": {"data": str(path)}}}
    save_recording(path, "evasion")
    study = load_study("evasion", settings)
    fingerprint = StudyFingerprinter(study).fingerprint_study(None)
    assert serialize_study(study, tmp_path)["learners"]["adaptive"]["data"] == "run.npz"
    assert extract(study, path).policy.rules
    save_recording(path, "evasion", decide_every=2)
    assert StudyFingerprinter(study).fingerprint_study(None) != fingerprint
    with pytest.raises(TurnlinkError, match="decide_every is 2, but the study has 1"):
        load_study("evasion", settings)


@pytest.mark.parametrize(
    ("method", "file_name", "message"),
    [
        ("strategy", "log.csv", "the method strategy cannot use it"),
        ("auto", "other.csv", "other.csv does not exist"),
        ("auto", "log.csv", "set the study's `reward`"),
    ],
)
def test_unusable_data_is_rejected(tmp_path, method, file_name, message):
    (tmp_path / "log.csv").write_text(TANK_TABLE)
    with pytest.raises(TurnlinkError, match=message):
        load_study("evasion", {"learners": {"adaptive": {"method": method, "data": str(tmp_path / file_name)}}})
