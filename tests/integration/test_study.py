"""Complete studies, run through Snakemake."""

import io
import re
import shutil
import subprocess
import tarfile

import numpy as np
import pandas as pd
import psutil
import pytest

from tests.support.paths import ROOT
from tests.support.processes import (
    SNAKEMAKE_COMMAND,
    TINY_STUDY_SETTINGS,
    TOY_COMMAND,
    TURNLINK_COMMAND,
    filter_live_processes,
    find_free_endpoint,
    posix_only,
    read_published_files,
    run_turnlink,
    start_process,
    wait_until,
    write_toy_study,
)
from tests.support.scenarios import are_columns_equal, make_schedule, play_scenario
from tests.support.studies import GRID_STUDY, HOSTILE_NAME, run_study_once
from turnlink.learner import Constant, load_policy, save_policy
from turnlink.workflows import load_study, simulate, train
from turnlink.workflows.config.study import slugify
from turnlink.workflows.execution.connection import open_episode_runner

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return run_study_once("grid", tmp_path_factory)


@pytest.mark.xdist_group("small")
class TestSmallStudy:
    def test_tables_are_consistent(self, output_directory):
        episodes, comparison, rules = (
            pd.read_csv(output_directory / f"{name}.csv") for name in ("episodes", "comparison", "rules")
        )
        assert ",".join(episodes).startswith("policy,repeat,case,seed,squads.guards.start.x,move_rule,success,")
        assert comparison["policy"].tolist() == ["untuned", "fixed", "adaptive", "'" + HOSTILE_NAME]
        rates = episodes.groupby("policy", sort=False)["success"].mean()
        assert comparison["success_rate"].tolist() == pytest.approx(rates.tolist())
        assert comparison["gain"].tolist() == pytest.approx((rates - rates[comparison["against"][0]]).tolist())
        assert comparison["training_episodes"].between(0, 400).all()
        assert (comparison["gain_low"] <= comparison["gain_high"]).all()
        assert (episodes.groupby(["repeat", "case"])["seed"].nunique() == 1).all()
        assert episodes["seed"].nunique() == 120
        has_significant_gain = comparison.set_index("policy")["gain_low"] > 0
        assert len(rules) == 4
        assert rules["gain_kept"].notna().tolist() == has_significant_gain[rules["policy"]].tolist()
        assert not list(output_directory.parent.rglob("oops"))
        notes = pd.read_csv(output_directory / f"notes/{slugify(HOSTILE_NAME)}-1-front.csv")
        assert list(notes) == ["hidden_units", "score", "on_front"]

    def test_saved_policies_and_rules_reproduce_their_rows(self, output_directory):
        episodes = pd.read_csv(output_directory / "episodes.csv")
        rules = pd.read_csv(output_directory / "rules.csv")
        rows = episodes[(episodes["policy"] == "adaptive") & (episodes["repeat"] == 2)]
        factors = {name: rows[name].tolist() for name in ("squads.guards.start.x", "move_rule")}
        schedule = make_schedule(0, **factors)._replace(seeds=rows["seed"])
        study = load_study(output_directory.parent / "small.yaml", {"coupling": "in-process"})
        policy = load_policy(output_directory / "policies/adaptive-2.json")
        rule_list = load_policy(output_directory / "rules/adaptive-2-distil.json")
        with open_episode_runner(study, "", 0) as runner:
            policy_outcomes = runner.run_episodes(policy, schedule).outcomes
            rule_outcomes = runner.run_episodes(rule_list, schedule).outcomes
        assert policy_outcomes["turns"].tolist() == rows["turns"].tolist()
        assert rule_outcomes["success"].mean() == pytest.approx(rules["success_rate"][1])

    def test_results_do_not_depend_on_launcher_coupling_cores_or_batch_size(self, output_directory, tmp_path):
        (tmp_path / "small.yaml").write_text(GRID_STUDY + "batch: 7")
        first_repeat = shutil.ignore_patterns("*-1", "*-1-*", "*-1.json")  # the second repeat is kept, to save time
        shutil.copytree(output_directory / ".turnlink", tmp_path / "results/.turnlink", ignore=first_repeat)
        options = ["--configfile", "small.yaml", "--config", "coupling=in-process"]
        result = subprocess.run(
            [*SNAKEMAKE_COMMAND, "-c1", "-s", ROOT / "Snakefile", *options], cwd=tmp_path, capture_output=True
        )
        assert result.returncode == 0, result.stderr
        assert b"train adaptive, repeat 1: done" in result.stderr, result.stderr
        assert read_published_files(tmp_path / "results") == read_published_files(output_directory)

    def test_standalone_commands_reproduce_the_study(self, output_directory, tmp_path):
        study = output_directory.parent / "small.yaml"
        policy = tmp_path / "policy.json"
        run_turnlink("train", study, "--learner", HOSTILE_NAME, "--repeat", 2, "--out", policy)
        assert policy.read_bytes() == (output_directory / f"policies/{slugify(HOSTILE_NAME)}-2.json").read_bytes()
        stdout = run_turnlink("extract", study, output_directory / "policies/adaptive-1.json").stdout
        assert stdout.startswith((output_directory / "rules/adaptive-1-distil.txt").read_text())
        fixed_policy = output_directory / "policies/fixed-1.json"
        evaluation_csv = run_turnlink("evaluate", study, policy, fixed_policy, "--episodes", 9).stdout
        evaluation = pd.read_csv(io.StringIO(evaluation_csv))
        assert len(evaluation) == 18
        assert not set(evaluation["seed"]) & set(pd.read_csv(output_directory / "episodes.csv")["seed"])

    def test_dry_run_counts_only_pending_jobs(self, output_directory):
        arguments = "study", output_directory.parent / "small.yaml", "--out", output_directory, "--dry-run"
        assert run_turnlink(*arguments).stdout == "All results are up to date.\n"
        assert re.match(
            r"16 jobs will run up to 3,000 episodes. At .* s each, expect about",
            run_turnlink(*arguments, "--set", "repeats=3").stdout,
        )


@pytest.mark.extended
def test_killed_study_resumes_and_concurrent_run_is_rejected(tmp_path):
    log = tmp_path / "log"
    out = tmp_path / "out"
    study = write_toy_study(
        tmp_path,
        f"log={log}",
        "slow=0.002",
        extra_settings=TINY_STUDY_SETTINGS.replace("test_episodes: 20", "test_episodes: 40")
        + "factors: {level: {low: 0, high: 0.4, test: {low: 0.5, high: 1}}}",
    )
    run_turnlink("study", study, "--out", tmp_path / "uninterrupted")
    episode_log = pd.read_csv(log, sep=" ", names=["seed", "level"])
    test_episodes = pd.read_csv(tmp_path / "uninterrupted/episodes.csv")
    # No test seed or case is used in training or selection. Each is run once by each of the four policies, twice
    # to measure the rules' shares and fidelity, and those in the ablation sample once more for each rule.
    assert episode_log["seed"].isin(test_episodes["seed"]).tolist() == (episode_log["level"] >= 0.5).tolist()
    (rule_count,) = pd.read_csv(tmp_path / "uninterrupted/rules.csv")["rules"]
    run_counts = episode_log[episode_log["level"] >= 0.5]["seed"].value_counts()
    sample_size = test_episodes["seed"].nunique() // rule_count
    assert run_counts.tolist() == [6 + rule_count] * sample_size + [6] * (test_episodes["seed"].nunique() - sample_size)
    turnlink_command = [*TURNLINK_COMMAND, "study", study, "--out", out]
    snakemake_command = [
        *SNAKEMAKE_COMMAND,
        "-c2",
        "-s",
        ROOT / "Snakefile",
        "--configfile",
        study,
        "--config",
        "out=out",
    ]
    for step, command in (("train", turnlink_command), ("extract", snakemake_command), ("report", turnlink_command)):
        with start_process(*command, cwd=tmp_path) as process:
            wait_until(lambda step=step: list(out.glob(f".turnlink/logs/{step}*")))
            descendants = psutil.Process(process.pid).children(recursive=True)
            if step == "train":
                second_run = run_turnlink("study", study, "--out", out, expect_failure=True)
                assert "another study is running" in second_run.stderr
        wait_until(lambda descendants=descendants: not filter_live_processes(descendants), 30)
    run_turnlink("study", study, "--out", out)
    assert read_published_files(out) == read_published_files(tmp_path / "uninterrupted")


def test_user_files_are_kept_and_obsolete_outputs_are_removed(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "comparison.csv").write_text("user content")
    study = write_toy_study(
        tmp_path,
        "errors",
        "unseeded",
        env={"KEY": "s3cret"},
        extra_settings=TINY_STUDY_SETTINGS + "rules: []\nobjective: {outcome: error, direction: minimize}",
    )
    rejected_run = run_turnlink("study", study, "--out", out, expect_failure=True)
    assert "comparison.csv: it was not written by turnlink" in rejected_run.stderr
    (out / "comparison.csv").rename(out / "notes.csv")
    assert "episodes. At" in run_turnlink("study", study, "--out", out).stderr
    comparison = pd.read_csv(out / "comparison.csv")
    report = (out / "report.html").read_text()
    means = comparison.set_index("policy")["mean"]
    assert comparison["success_rate"].isna().all()
    assert comparison["gain"].tolist() == pytest.approx((means[comparison["against"][0]] - means).tolist())
    assert "the spread of training is unmeasured" in report
    assert "takes no seed" in report
    assert not any(b"s3cret" in content for content in read_published_files(out).values())
    run_turnlink("study", study, "--out", out, "--set", "learners={other: random}")
    assert {name for name in read_published_files(out) if "/" in name} == {
        "policies/fixed-1.json",
        "policies/other-1.json",
        "progress/fixed-1.csv",
        "progress/fixed-1/events.out.tfevents.0.turnlink",
        "progress/other-1.csv",
        "progress/other-1/events.out.tfevents.0.turnlink",
    }
    assert (out / "notes.csv").read_text() == "user content"


@posix_only("a limit on the size of files")
def test_failed_write_keeps_the_previous_file(tmp_path):
    out = tmp_path / "episodes.csv"
    arguments = ["simulate", "evasion", "--out", out, "--episodes"]
    run_turnlink(*arguments, 2)
    before = out.read_text()
    limited_command = [
        "bash",
        "-c",
        'ulimit -f 9 && exec "$@"',
        "bash",
        *TURNLINK_COMMAND,
        *map(str, arguments),
        "5000",
    ]
    failed_run = subprocess.run(limited_command, capture_output=True, text=True)
    assert failed_run.returncode == 1
    assert "cannot be written" in failed_run.stderr
    assert out.read_text() == before
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("name", [pytest.param("opponent", marks=pytest.mark.extended), "front"])
def test_study_reruns_in_a_version_2_output_directory_without_losing_a_file(name, tmp_path):
    with tarfile.open(ROOT / f"tests/data/version_2/{name}.tar.xz") as archive:
        archive.extractall(tmp_path)
    out = tmp_path / name
    before = read_published_files(out)
    blobs_before = {path.name for path in out.glob(".turnlink/kept/*")}
    (out / "policies/notes.txt").write_text("user content")
    arguments = ["study", tmp_path / f"{name}.yaml", "--out", out]
    assert "train adaptive, repeat 1: done" in run_turnlink(*arguments).stderr
    after = read_published_files(out)
    blobs_after = {path.name: path.read_bytes() for path in out.glob(".turnlink/kept/*")}
    assert after.pop("policies/notes.txt") == b"user content"
    assert blobs_after.keys() >= blobs_before
    assert [file_name for file_name, content in before.items() if content not in blobs_after.values()] == []
    # The members of a Pareto front, like any trained result, may differ on another CPU type.
    assert after.keys() >= {file_name for file_name in before if not file_name.startswith("front/")}
    assert run_turnlink(*arguments).stderr.startswith("All results are up to date.")


def test_manually_started_simulator_serves_all_jobs_of_a_module(tmp_path):
    endpoint = find_free_endpoint()
    (tmp_path / "toy.yaml").write_text(f"simulator: {{endpoint: '{endpoint}'}}\n{TINY_STUDY_SETTINGS}")
    (tmp_path / "Snakefile").write_text("""
import shutil
from turnlink.workflows import SNAKEFILE

module turnlink:
    snakefile: SNAKEFILE
    config: {"study": "toy.yaml", "out": "module_results"}

use rule * from turnlink as turnlink_*

rule all:
    default_target: True
    input: "module_results/comparison.csv"
    output: "copy.csv"
    run:
        shutil.copy(input[0], output[0])
""")
    with start_process(*TOY_COMMAND, env={"TURNLINK_ENDPOINT": endpoint}) as simulator:
        result = subprocess.run([*SNAKEMAKE_COMMAND, "-c2", "all"], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert simulator.wait(30) == 0
    assert pd.read_csv(tmp_path / "copy.csv")["policy"].tolist() == ["untuned", "fixed", "adaptive"]


def test_train_and_serve_accept_a_manually_started_simulator(tmp_path):
    endpoint = find_free_endpoint()
    policy = tmp_path / "policy.json"
    with start_process(
        *TURNLINK_COMMAND, "train", "evasion", "--set", "budget=2000", "--bind", endpoint, "--out", policy
    ) as learner:
        run_turnlink("simulator", "evasion", "--connect", endpoint, "--batch", 33)
        assert learner.wait(60) == 0
    with start_process(
        *TURNLINK_COMMAND, "serve", policy, "--bind", endpoint, "--episodes", 50, "--out", tmp_path / "served.csv"
    ) as learner:
        run_turnlink("simulator", "evasion", "--connect", endpoint)
        assert learner.wait(60) == 0
    expected = run_turnlink("simulate", "evasion", "--episodes", 50, "--policy", policy).stdout
    assert (tmp_path / "served.csv").read_text() == expected


def test_policy_trained_on_stages_runs_in_mixed_scenarios():
    stages = [{"budget": 200, "factors": {"scenario": "assault", "squads.guards.count": 3}}]
    study = load_study("assault", {"scenario": ["assault", "standoff"], "stages": stages, "budget": 500, "batch": 50})
    policy = train(study)
    with open_episode_runner(study, "", 0) as runner:
        scores = runner.run_episodes(policy, make_schedule(20, scenario=["assault", "standoff"] * 10)).outcomes["score"]
    assert scores.tolist() == [
        play_scenario(["assault", "standoff"][i % 2], 20, policy).outcomes["score"][i] for i in range(20)
    ]


def test_red_learns_against_a_saved_blue_policy(tmp_path):
    blue = train(load_study("assault", {"budget": 3000, "coupling": "in-process"}))
    save_policy(blue, tmp_path / "blue.json")
    overrides = {
        "learning": "guards",
        "playing": {"movers": str(tmp_path / "blue.json")},
        "adapt": ["enemy_weight", "tau"],
        "budget": 1500,
    }
    study = load_study("assault", overrides)
    baseline_outcomes = play_scenario("assault", 600, blue).outcomes
    red = train(study)
    with open_episode_runner(study, "", 0) as runner:
        assert are_columns_equal(runner.run_episodes(Constant(), make_schedule(600)).outcomes, baseline_outcomes)
        assert (
            runner.run_episodes(red, make_schedule(600)).outcomes["success"].mean()
            < baseline_outcomes["success"].mean() - 0.15
        )


def test_shorter_simulation_is_a_prefix_of_a_longer_one():
    assert np.array_equal(simulate("assault", 30, 5)["score"][:10], simulate("assault", 10, 5, batch=3)["score"])
