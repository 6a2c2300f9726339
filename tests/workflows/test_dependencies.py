"""Which settings and files each job depends on."""

import subprocess
import sys

import pytest

from tests.support.file_trees import write_files
from tests.support.paths import ROOT
from turnlink.workflows import load_study
from turnlink.workflows.pipeline.jobs import Job
from turnlink.workflows.pipeline.plan import ExecutionPlan

FACTOR = "squads.guards.start.x"
METHOD_SOURCE = "class A:\n def train(self, arena): import direct"
BASE_STUDY = f"""
factors: {{{FACTOR}: {{low: 26, high: 42}}}}
learners: {{a: , b: 'method.py:A', c: {{method: tree, teacher: a}}}}
"""
TERRAIN_IMAGE = (ROOT / "simulator/built_in/valley.png").read_bytes()
PRINT_DEPENDENCIES = """
from pathlib import Path
from turnlink.workflows import load_study
from turnlink.workflows.pipeline.jobs import Job
from turnlink.workflows.pipeline.plan import ExecutionPlan

plan = ExecutionPlan(load_study("evasion", {"learners": {"a": "plugin"}}), Path())
print(plan.get_dependencies(Job("train", "a", 1)))
"""


def compute_dependencies(directory, study_text, extra_files=None):
    """Return the dependencies of each job of a study, whose scenario defaults to assault."""
    study_text = study_text if "scenario" in study_text else f"scenario: assault\n{study_text}"
    files = {"method.py": METHOD_SOURCE, "direct.py": "from indirect import x", "study.yaml": study_text}
    write_files(directory, files | (extra_files or {}))
    plan = ExecutionPlan(load_study(directory / "study.yaml"), directory / "out")
    return {job: plan.get_dependencies(job) for job in plan.jobs}


def find_changed_jobs(directory, study_text, extra_files=None):
    """Return the jobs before `compare` whose dependencies differ from those in `BASE_STUDY`."""
    before = compute_dependencies(directory, BASE_STUDY)
    after = compute_dependencies(directory, study_text, extra_files)
    return {job for job in after if after[job] != before.get(job)} - {Job("compare"), Job("report")}


@pytest.mark.parametrize(
    ("study_text", "expected"),
    [
        (BASE_STUDY + "coupling: in-process\nbatch: 3\ndeadline: 9\nname: other", set()),
        (
            BASE_STUDY.replace("a: ,", "a: , d: ,"),
            {("train", "d"), ("evaluate", "d"), ("extract", "d"), ("rules_as_text", "d"), ("choose_fixed", "")},
        ),
        (BASE_STUDY.replace("a: ,", "a: {hidden_units: 1},"), {("train", "a")}),
        (BASE_STUDY.replace("42}", "42, test: {low: 20, high: 50}}"), {("test_cases", "")}),
    ],
    ids=["result-independent", "new learner", "learner option", "test range"],
)
def test_study_edit_changes_only_the_affected_jobs(tmp_path, study_text, expected):
    assert {(job.step, job.policy) for job in find_changed_jobs(tmp_path, study_text)} == expected


def test_method_edit_changes_only_its_training_jobs(tmp_path):
    changed_jobs = find_changed_jobs(tmp_path, BASE_STUDY, {"method.py": METHOD_SOURCE + "\n# edited"})
    assert {(job.step, job.policy) for job in changed_jobs} == {("train", "b")}


@pytest.mark.parametrize(
    ("setting", "steps"),
    [
        ("test_episodes: 9", {"test_cases"}),
        ("rules: [via]", {"extract", "rules_as_text"}),
        ("set: {turns: 99}", {"describe"}),
    ],
)
def test_setting_changes_only_its_steps(tmp_path, setting, steps):
    assert {job.step for job in find_changed_jobs(tmp_path, BASE_STUDY + setting)} == steps


def test_design_changes_both_case_steps(tmp_path):
    changed_jobs = find_changed_jobs(tmp_path, BASE_STUDY + "design: factorial")
    assert {job.step for job in changed_jobs} >= {"training_cases", "test_cases"}


@pytest.mark.parametrize(
    "setting",
    ["seed: 2", "adapt: [r]", "decide_every: 2", "budget: 99", "objective: turns", "reward: x", "parallel_episodes: 8"],
)
def test_training_setting_changes_all_training_steps(tmp_path, setting):
    changed_jobs = find_changed_jobs(tmp_path, BASE_STUDY + setting)
    assert {job.step for job in changed_jobs} >= {"train", "search_constants", "choose_fixed", "extract"}


@pytest.mark.parametrize(
    ("enabling_setting", "setting", "job"),
    [
        ("on_failure: {score: 0}", "max_turns: 9", Job("evaluate", "a", 1)),
        ("on_failure: {score: 0}", "deadline: 9", Job("train", "a", 1)),
        ("baselines: {m: 'm.py:f'}", "adapt: [r]", Job("evaluate", "m", 1)),
    ],
)
def test_setting_becomes_a_dependency_in_combination_with_another(tmp_path, enabling_setting, setting, job):
    files = {"m.py": "def f(): return {}"}
    before = compute_dependencies(tmp_path, BASE_STUDY + enabling_setting, files)
    after = compute_dependencies(tmp_path, f"{BASE_STUDY}{enabling_setting}\n{setting}", files)
    assert after[job] != before[job]


def test_added_repeat_changes_only_its_jobs_and_the_aggregate_jobs(tmp_path):
    before = compute_dependencies(tmp_path, BASE_STUDY)
    after = compute_dependencies(tmp_path, BASE_STUDY + "repeats: 4")
    changed_jobs = {job for job in after if after[job] != before.get(job)}
    assert {job for job in changed_jobs if job.repeat != 4} == {Job("compare"), Job("report")}
    assert Job("train", "a", 4) in changed_jobs


@pytest.mark.parametrize(
    ("study_text", "file_name", "original", "edited", "job"),
    [
        ("scenario: v.yaml", "valley.png", TERRAIN_IMAGE, TERRAIN_IMAGE + b"\0", Job("describe")),
        ("design: d.csv", "d.csv", f"{FACTOR}\n30", f"{FACTOR}\n31", Job("training_cases", repeat=1)),
        ("learners: {a: 'method.py:A'}", "indirect.py", "1", "2", Job("train", "a", 1)),
        ("learners: {a: {files: d.txt}}", "d.txt", "1", "2", Job("train", "a", 1)),
        ("baselines: {b: b.txt}", "b.txt", "ALWAYS r = 0", "ALWAYS r = 1", Job("evaluate", "b", 1)),
    ],
    ids=["terrain", "design", "indirect import", "learner files", "baseline"],
)
def test_content_of_a_referenced_file_is_a_dependency(tmp_path, study_text, file_name, original, edited, job):
    scenario_file = {"v.yaml": (ROOT / "simulator/built_in/valley.scenario.yaml").read_text()}
    before, after_rewrite, after_edit = (
        compute_dependencies(tmp_path, study_text, scenario_file | {file_name: content})[job]
        for content in (original, original, edited)
    )
    assert after_rewrite == before
    assert after_edit != before


@pytest.mark.slow
def test_source_and_version_of_an_installed_method_are_dependencies(tmp_path):
    outputs = set()
    for version, helper_source in ((1, "x = 1"), (1, "x = 2"), (2, "x = 2")):
        files = {
            "plugin/__init__.py": "class A:\n def train(self, arena): pass",
            "plugin/helper.py": helper_source,
            "plugin.dist-info/entry_points.txt": "[turnlink.methods]\nplugin = plugin:A",
            "plugin.dist-info/METADATA": f"Name: plugin\nVersion: {version}",
        }
        write_files(tmp_path, files)
        outputs.add(subprocess.check_output([sys.executable, "-c", PRINT_DEPENDENCIES], cwd=tmp_path))
    assert len(outputs) == 3
