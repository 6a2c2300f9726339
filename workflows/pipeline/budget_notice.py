"""The notice that a raised `budget` discards training episodes that a list of budgets would keep."""

from .. import result_paths
from ..config.study import Study
from .episode_archive import EpisodeArchive
from .jobs import Job
from .plan import SETTINGS_FILE, ExecutionPlan


def format_budget_notice(plan: ExecutionPlan) -> str:
    """Return how to keep the episodes of the previous run, or "" unless its budget was raised without them."""
    previous_settings = plan.read_stored_result(SETTINGS_FILE)
    simulator_info = plan.read_stored_result(result_paths.SIMULATOR)
    job = Job("train", plan.study.main_learner or "", 1)
    if not (previous_settings and simulator_info and EpisodeArchive(plan.output_directory).list_files(job)):
        return ""
    previous_study = Study.model_validate(previous_settings["study"])
    previous_budgets = previous_study.resolve_episode_counts(simulator_info["decisions"]).budgets
    study = plan.study.resolve_episode_counts(simulator_info["decisions"])
    if study.budget <= previous_budgets[-1] or study.budgets[: len(previous_budgets)] == previous_budgets:
        return ""
    return (
        f"A `budget` of {study.budget:,} trains from the start. To keep the {previous_budgets[-1]:,} episodes of each "
        f"finished run and play only the rest, set `budget: {[*previous_budgets, study.budget]}`."
    )
