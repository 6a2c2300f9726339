"""Loading, overriding and validation of study files."""

import numpy as np
import pytest

from tests.support.paths import ROOT
from tests.support.processes import run_turnlink
from turnlink.bridge import TurnlinkError
from turnlink.common.settings import list_built_in_files
from turnlink.simulator import ScenarioSet, load_scenario
from turnlink.workflows import init, load_study
from turnlink.workflows.config.adapted_parameters import get_adapted_parameters
from turnlink.workflows.config.cases import draw_cases
from turnlink.workflows.config.loader import BUILT_IN_STUDY_DIRECTORY

START_X = "squads.guards.start.x"
KILL_PROBABILITY = "squads.movers.kill_probability"
BUILT_IN_STUDIES = list_built_in_files(BUILT_IN_STUDY_DIRECTORY, "study")


def load_study_text(directory, text, design_csv=None):
    """Write `text` to my.yaml and load it. The scenario defaults to assault, and `design_csv` goes in cases.csv."""
    if design_csv is not None:
        (directory / "cases.csv").write_bytes(design_csv.encode())
    has_simulator = "simulator:" in text or "scenario" in text
    (directory / "my.yaml").write_text(text if has_simulator else f"scenario: assault\n{text}")
    return load_study(directory / "my.yaml")


def draw_factors(study, split="train", **options):
    return draw_cases(study, ScenarioSet(study.scenario).build_description(), split, 1, **options).factors


@pytest.mark.parametrize("name", BUILT_IN_STUDIES)
def test_every_built_in_study_loads(name):
    assert load_study(name).name == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("budjet: 100", "unknown setting 'budjet'; did you mean 'budget'"),
        ("budget: 100\nbudget: 200", 'line 3: .*duplicate key "budget"'),
        ("budget: 100\nBudget: 200", "duplicate key 'budget'"),
        ("budget: lots\nrepeats: 0", "(?s)budget: should be a valid integer.*'lots'.*repeats: should be greater"),
        (f"factors: {{{KILL_PROBABILITY}: {{low: 0,05, high: 0,25}}}}", "use a decimal point"),
        ("repeats: true", "repeats: invalid value true"),
        ("adapt: [r, tua]", "adapt: grid world has no parameter 'tua'; did you mean 'tau'"),
        ("factors: {squads.gaurds.count: {low: 1, high: 2}}", "did you mean 'squads.guards.count'"),
        (f"factors: {{{START_X}: {{low: 26, high: 64}}}}", "start.x: 64 is out of bounds"),
        (f"factors: {{{START_X}: {{low: 2.5, high: 9}}}}", "2.5 is not an integer"),
        (f"factors: {{{KILL_PROBABILITY}: {{low: 0.5, high: 0.1}}}}", r"`low` \(0.5\) must not exceed `high`"),
        (
            f"factors: {{{KILL_PROBABILITY}: {{low: 0, high: 1, test: {{low: 0, high: 2}}}}}}",
            "2.0 is not a number from 0 to 1",
        ),
        ("factors: {squads.movers.count: {low: 1, high: 170}}", "170 agents exceed"),
        ("factors: {move_rule: {choices: [mana, manna]}}", "'manna' is not one of"),
        ("learners: {a: {method: pareto}}", "learners.a: unknown method 'pareto'; did you mean 'pareto-de'"),
        ("learners: {a: {hiden_units: 2}}", "no option 'hiden_units'; did you mean 'hidden_units'"),
        ("learners: {a: {hidden_units: -1}}", "hidden_units: should be greater"),
        ("learners: {a: {method: 'no.py:X'}}", "file not found: .*no.py"),
        ("learners: {a: {method: tree, teacher: a}}", "circular dependency: a learns from a"),
        ("learners: {a: {method: tree, teacher: b}, b: {view: team}}", "learners.a: teacher: .*team view"),
        ("learners: {fixed: {}}", "reserved for a built-in baseline"),
        ("scenario: evasion\nlearners: {a: {view: team}}", "the team view requires the columns"),
        ("rules: [distill]", "did you mean 'distil'"),
        ("objective: scor", "did you mean 'score'"),
        ("set: {squads.movers.tua: 1}", "assault: squads.movers: unknown setting 'tua'"),
        ("set: {squads.mover.tau: 1}", "unknown squad 'mover'; did you mean 'movers'"),
        ("set: {terrain.legend.wood: {colour: #228b22}}", 'expected "#228b22" in quotes'),
        ("learners: {a: own.py}", "the class name is missing, expected own.py:CLASS"),
        ("learners: {a: {files: no.txt}}", "learners.a: files: the file .* does not exist"),
        ("scenario: asault", "did you mean 'assault'"),
        ("scenario: [assault, evasion]", "declare different state"),
        ("learning: [movers, guards]", "squads of both teams.*opponent"),
        ("set: {squads.guards.controlled: true}", "squads of both teams"),
        ("factors: {squads.movers.tau: {choices: [0.1, 1]}}\nadapt: [tau]", "sets tau on every turn"),
        ("stages: [{budget: 9, factors: {Squads.Movers.R: 1}}]\nadapt: [r]", "sets r on every turn"),
        ("set: {move_rule: mana}", "the move rule mana ignores r"),
        ("factors: {squads.movers.move_rule: mana}\nadapt: [enemy_weight, tau]", "mana ignores tau"),
        ("on_failure: {turns: 3}", "missing a value for score"),
        ("reward: -blue_aliv", "reward: no column"),
        ("baselines: {mine: no.txt}", "baselines.mine: .*no.txt cannot be read"),
        ("baselines: {adaptive: a.txt}", "the name is already used in `learners`"),
        ("learning: [gaurds]", "did you mean 'guards'"),
        ("simulator: {command: [no-such-program]}", "'no-such-program' was not found on the PATH"),
        ("simulator: {endpoint: 'tcp://0.0.0.0:5555'}", "requires CURVE keys"),
    ],
)
def test_invalid_study_error_names_file_and_cause(tmp_path, text, message):
    with pytest.raises(TurnlinkError, match=message) as error_info:
        load_study_text(tmp_path, text)
    assert str(error_info.value).startswith(str(tmp_path / "my.yaml"))


def test_invalid_study_is_rejected_before_output_directory_is_created(tmp_path):
    result = run_turnlink(
        "study", "assault", "--out", tmp_path / "out", "--set", "squads.movers.count=-1", expect_failure=True
    )
    assert result.stderr.count("\n") == 1
    assert "squads.movers.count" in result.stderr
    assert not (tmp_path / "out").exists()


def test_scenario_accepts_bom_utf16_crlf_and_any_letter_case(tmp_path):
    original_text = (ROOT / "simulator/built_in/assault.scenario.yaml").read_text()
    variant_text = (
        original_text.replace("0.01", "1e-2")
        .replace("team: blue", "Team: Blue")
        .replace("destroy_enemy", "DESTROY_ENEMY")
    )
    for encoding in ("utf-8-sig", "utf-16"):
        (path := tmp_path / "mon scénario.yaml").write_bytes(variant_text.replace("\n", "\r\n").encode(encoding))
        assert load_scenario(path) == load_scenario("assault")


def test_study_keys_and_names_are_case_insensitive(tmp_path):
    study = load_study_text(
        tmp_path,
        f"Adapt: [R, Tau]\nFactors: {{{START_X.upper()}: {{Low: 26, High: 42}}}}\n"
        "Learners: {a: {Method: Pareto-DE}}",
    )
    assert list(draw_factors(study)) == [START_X]
    assert study.learners["a"].method == "pareto-de"


def test_overrides_apply_to_study_factors_learners_and_scenario():
    overrides = {
        "budget": 99,
        f"factors.{START_X}.high": 30,
        "learners.adaptive.hidden_units": 1,
        "squads.guards.count": 3,
    }
    study = load_study("assault", overrides | {f"factors.{KILL_PROBABILITY}": 0.5})
    assert study.budget == 99
    assert draw_factors(study)[START_X].max() == 30
    assert set(draw_factors(study)[KILL_PROBABILITY]) == {0.5}
    assert list(study.learners) == ["report", "adaptive"]
    assert study.learners["adaptive"].options == {"hidden_units": 1}
    assert study.scenario["assault"]["squads"]["guards"]["count"] == 3


def test_scenario_override_removes_factor_from_factors_stages_and_design(tmp_path):
    assert list(draw_factors(load_study("assault", {START_X: 10}))) == ["squads.guards.start.y"]
    assert not draw_factors(load_study("assault", {"Squads.guards.start": {"x": 30, "y": 30, "spread": 9}}))
    text = f"design: cases.csv\nstages: [{{budget: 9, factors: {{{START_X}: 28}}}}]"
    load_study_text(tmp_path, text, design_csv=f"{START_X},{KILL_PROBABILITY}\n30,0.5")
    study = load_study(tmp_path / "my.yaml", {START_X: 10})
    assert list(draw_factors(study)) == [KILL_PROBABILITY]
    assert not draw_factors(study, stage_index=0)
    assert study.scenario["assault"]["squads"]["guards"]["start"]["x"] == 10


def test_method_path_in_built_in_study_is_relative_to_working_directory(monkeypatch):
    monkeypatch.chdir(ROOT / "examples/learner")
    study = load_study("assault", {"learners.adaptive.method": "climber.py:Climber"})
    assert study.learners["adaptive"].method == f"{ROOT}/examples/learner/climber.py:Climber"


def test_loaders_reject_swapped_study_and_scenario_files(tmp_path):
    study_path, scenario_path = init(tmp_path)
    with pytest.raises(TurnlinkError, match="is a scenario, not a study"):
        load_study(scenario_path)
    with pytest.raises(TurnlinkError, match="is a study file; expected a scenario"):
        load_scenario(study_path)


@pytest.mark.parametrize(
    "text",
    [
        f"{START_X},{KILL_PROBABILITY},move_rule\n30,0.125,mana\n31,0.001,boltzmann\n",
        f"\ufeff{START_X},{KILL_PROBABILITY},move_rule\r\n\r\n30, 0.125 ,Mana\r\n,,\r\n31.0,1e-3,boltzmann",
        f"My cases, May;;\n\n{START_X.upper()};{KILL_PROBABILITY};move_rule;\n"
        "30;0,125;mana;\n31;1,00E-03;boltzmann;\n;;;\n",
        f'Cases\n"{START_X}"\t"{KILL_PROBABILITY}"\tmove_rule\n30\t0,125\tmana\n31\t0,001\tboltzmann\n',
        f'{START_X},{KILL_PROBABILITY},move_rule\n"30","0,125",mana\n31,"0,001",boltzmann\n',
    ],
)
def test_design_cases_are_independent_of_csv_dialect(tmp_path, text):
    factors = draw_factors(load_study_text(tmp_path, "design: cases.csv", design_csv=text))
    assert sorted(zip(*factors.values(), strict=True)) == [(30, 0.125, "mana"), (31, 0.001, "boltzmann")]
    assert list(factors) == [START_X, KILL_PROBABILITY, "move_rule"]


def test_latin_hypercube_is_stratified_and_uses_test_range(tmp_path):
    text = f"cases: {{train: 170}}\nfactors: {{{START_X}: {{low: 26, high: 42}}, "
    text += f"{KILL_PROBABILITY}: {{low: 0, high: 0.5, test: {{low: 0.5, high: 1}}}}}}"
    train_factors, test_factors = (draw_factors(load_study_text(tmp_path, text), split) for split in ("train", "test"))
    assert np.bincount(train_factors[START_X]).tolist() == [0] * 26 + [10] * 17
    assert sorted((train_factors[KILL_PROBABILITY] * 340).astype(int)) == list(range(170))
    assert test_factors[KILL_PROBABILITY].min() >= 0.5


def test_factorial_crosses_levels_choices_and_scenarios(tmp_path):
    text = "scenario: [assault, standoff]\ndesign: factorial\n"
    text += f"factors: {{{START_X}: {{low: 30, high: 40}}, move_rule: {{choices: [mana, Acceptance]}}}}"
    rows = set(zip(*draw_factors(load_study_text(tmp_path, text)).values(), strict=True))
    assert rows == {
        (x, rule, name) for x in (30, 35, 40) for rule in ("mana", "acceptance") for name in ("assault", "standoff")
    }


def test_default_adapted_parameters_exclude_factors(tmp_path):
    study = load_study_text(tmp_path, "factors: {squads.movers.tau: {choices: [0.1, 1]}, squads.guards.r: 1}")
    assert get_adapted_parameters(study, ScenarioSet(study.scenario).build_description()) == ("r", "alpha")


@pytest.mark.parametrize("path", ["learners.adaptve.hidden_units", "learners.adaptve.method", "learners.other.view"])
def test_override_of_unknown_learner_is_rejected(path):
    with pytest.raises(TurnlinkError, match="unknown learner"):
        load_study("assault", {path: "team"})


def test_method_override_with_new_name_adds_learner():
    assert list(load_study("assault", {"learners.blind.method": "random"}).learners)[-1] == "blind"


def test_file_overrides_of_built_in_study_are_relative_to_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "valley").write_text("not the scenario")
    (tmp_path / "mine.png").write_bytes((ROOT / "simulator/built_in/valley.png").read_bytes())
    (tmp_path / "cases.csv").write_text("squads.reserve.start.x\n150")
    study = load_study(BUILT_IN_STUDIES["valley"], {"terrain.image": "mine.png", "design": "cases.csv"})
    assert study.scenario["valley"]["terrain"]["image"] == str(tmp_path / "mine.png")
    assert len(study.design) == 1


@pytest.mark.parametrize(
    ("extra_settings", "decision_count", "expected_budget", "expected_test_episodes"),
    [("", 1, 60_000, 2000), ("", 6000, 30, 10), ("budget: 50", 1, 50, 50)],
)
def test_default_episode_counts_scale_with_decisions_per_episode(
    tmp_path, extra_settings, decision_count, expected_budget, expected_test_episodes
):
    study = load_study_text(tmp_path, f"simulator: {{command: [python]}}\n{extra_settings}")
    resolved_study = study.resolve_episode_counts(decision_count)
    assert resolved_study.budget == expected_budget
    assert resolved_study.test_episodes == expected_test_episodes
