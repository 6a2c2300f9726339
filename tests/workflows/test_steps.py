"""The step declarations, and the job graph that is derived from them."""

import re
import subprocess
import sys
from itertools import chain

import pytest

from tests.support.paths import ROOT
from turnlink.workflows import load_study
from turnlink.workflows.pipeline.jobs import Job
from turnlink.workflows.pipeline.plan import ExecutionPlan
from turnlink.workflows.pipeline.steps import STEPS

OPPONENT = {"learning": ["guards"], "replies": 2}
STUDY_OVERRIDES = {
    "default": {},
    "sweep": {"adapt": []},
    "teachers": {"learners": {"c": {"method": "tree", "teacher": "b"}, "b": {"method": "mlp", "teacher": "fixed"}}},
    "tradeoff": {"tradeoff": ["success", "blue_alive"]},
    "opponent": {"opponent": OPPONENT},
    "sweep with opponent": {"adapt": [], "opponent": OPPONENT},
}


@pytest.fixture(params=STUDY_OVERRIDES)
def plan(request, tmp_path):
    return ExecutionPlan(load_study("assault", STUDY_OVERRIDES[request.param]), tmp_path)


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.name)
class TestDeclaration:
    def test_handler_exists(self, step):
        assert callable(step.load_handler())

    def test_every_output_has_all_wildcards(self, step):
        expected = {"policy" if wildcard == "learner" else wildcard for wildcard in step.wildcards}
        for pattern in step.outputs.values():
            assert set(re.findall(r"\{(\w+)\}", pattern)) == expected

    def test_wildcards_are_ordered_as_in_job_names(self, step):
        field_names = ["policy" if wildcard == "learner" else wildcard for wildcard in step.wildcards]
        assert field_names == sorted(field_names, key=Job._fields.index)

    def test_rule_is_documented(self, step):
        assert f"`{step.name}`" in (ROOT / "docs/workflow.md").read_text(encoding="utf-8")


def test_every_input_is_written_by_one_earlier_job(plan):
    written_files = set()
    for job in plan.jobs:
        assert written_files.issuperset(chain(*plan.get_input_files(job).values())), job
        assert written_files.isdisjoint(plan.output_files_by_job[job]), job
        written_files.update(plan.output_files_by_job[job])


def test_report_reads_the_outputs_of_all_other_jobs(plan):
    *earlier_jobs, last_job = plan.jobs
    expected = {name for job in earlier_jobs for name in plan.output_files_by_job[job]}
    assert last_job == Job("report")
    assert set(plan.get_input_files(last_job)["results"]) == expected


def test_dependencies_of_every_job_exclude_the_installation_path(plan):
    for job in plan.jobs:
        assert ROOT.as_posix() not in str(plan.get_dependencies(job))


def test_importing_the_workflow_imports_no_handler_or_slow_library():
    program = "import sys, turnlink.workflows.pipeline.workflow; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert modules.isdisjoint(step.handler_module for step in STEPS)
    assert modules.isdisjoint({"numba", "pandas", "scipy", "sklearn", "matplotlib"})
