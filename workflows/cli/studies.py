"""Commands that run a study or one of its steps."""

from pathlib import Path
from typing import Any

import click

from ... import workflows as api
from ..execution.progress import BEST_POLICY_SUFFIX
from .interruption import report_interruption
from .options import (
    DIRECTORY_TYPE,
    controller_option,
    create_output_option,
    deadline_option,
    keys_option,
    repeat_option,
    scheduler_option,
    seed_option,
    set_option,
    write_output,
    write_table,
)


@click.command("study")
@click.argument("study")
@click.argument("snakemake", nargs=-1, metavar="[-- SNAKEMAKE ARGUMENTS]")
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY_TYPE,
    default="results",
    show_default=True,
    help="Directory for the results.",
)
@click.option("--cores", type=click.IntRange(1), help="[default: all]")
@click.option("--dry-run", is_flag=True, help="Only print the remaining episode count and estimated run time.")
@click.option("--slurm", is_flag=True, help="Submit the jobs to Slurm.")
@scheduler_option
@set_option
def run_study(study: str, snakemake: tuple[str, ...], output_directory: Path, dry_run: bool, **options: Any) -> None:
    """Run a study and write its report. The same command resumes an interrupted study."""
    if dry_run:
        click.echo(api.dry_run(api.load_study(study, options["overrides"]), output_directory))
        return
    with report_interruption("the study", study, lambda: output_directory.glob(f"progress/*{BEST_POLICY_SUFFIX}")):
        report_path = api.run_study(study, output_directory, snakemake=snakemake, **options)
    if report_path.exists():
        click.echo(report_path)


@click.command("init")
@click.argument("directory", metavar="[DIRECTORY]", type=DIRECTORY_TYPE, default=".")
@click.option(
    "--example",
    default="starter",
    help="One of starter (the default), c, java, javascript, python, command, mesa, pettingzoo, gymnasium, "
    "fmu, simpy, sumo, learner, sweep.",
)
def initialize_project(directory: Path, example: str) -> None:
    """Write a commented starter study, or another example."""
    click.echo("\n".join(map(str, api.init(directory, example))))


@click.command("train")
@click.argument("study")
@click.option("--learner", help="[default: adaptive, or else the first]")
@create_output_option("File for the policy.", is_required=True)
@click.option("--bind", metavar="ENDPOINT", help="Wait for a simulator at this endpoint instead of launching one.")
@click.option(
    "--keep-episodes",
    is_flag=True,
    help="Keep the checkpoint next to --out, so that a later run with a list as its budget plays only new episodes.",
)
@click.option(
    "--baseline-episodes",
    type=click.IntRange(0, 1_000_000),
    help="Extra episodes for each baseline, to show its score.  [default: 5% of the budget on a terminal, else 0]",
)
@repeat_option
@deadline_option
@keys_option
@scheduler_option
@set_option
def train_policy(
    study: str,
    output_path: Path,
    overrides: dict[str, Any],
    deadline: float | None,
    keep_episodes: bool,
    **options: Any,
) -> None:
    """Train one of a study's learners, once. The same command resumes an interrupted run."""
    from ...learner.loading.policy_files import save_policy

    loaded_study = api.load_study(study, overrides | ({} if deadline is None else {"deadline": deadline}))
    is_stream = output_path.is_char_device() or output_path.is_fifo()
    checkpoint_path = None if is_stream else output_path.with_name(f".{output_path.name}.checkpoint")
    with report_interruption("training", study, lambda: [output_path.with_suffix(BEST_POLICY_SUFFIX)], options["bind"]):
        policy = api.train(
            loaded_study,
            checkpoint=checkpoint_path,
            progress=None if is_stream else output_path,
            **options,
        )
    save_policy(policy, output_path)
    if checkpoint_path and not keep_episodes:
        checkpoint_path.unlink()


@click.command("evaluate")
@click.argument("study")
@click.argument("policies", nargs=-1, required=True)
@click.option("--episodes", type=click.IntRange(1, 1_000_000), help="[default: the study's test_episodes]")
@seed_option
@create_output_option("CSV file for the outcomes.  [default: standard output]")
@set_option
@controller_option
def evaluate_policies(
    study: str,
    policies: tuple[str, ...],
    output_path: Path | None,
    overrides: dict[str, Any],
    episodes: int | None,
    seed: int,
) -> None:
    """Evaluate saved policies on new cases, and print each outcome's mean and confidence interval."""
    from ...learner.loading.controllers import Controller
    from ..api.evaluate import evaluate_with_statistics
    from .formatting import format_evaluation

    controllers = {reference: Controller(reference) for reference in policies}
    result = evaluate_with_statistics(api.load_study(study, overrides), controllers, episodes, seed)
    write_table(result.episode_table, output_path)
    # If the table may be going to standard output, the summary goes to standard error.
    click.echo(format_evaluation(result), err=output_path is None or not output_path.is_file())


@click.command("compare")
@click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=DIRECTORY_TYPE)
@create_output_option("CSV file for the table.")
def compare_results(directories: tuple[Path, ...], output_path: Path | None) -> None:
    """Compare finished studies, and list the settings in which they differ."""
    from ..analysis.study_comparison import compare_studies
    from ..api.compare import load_finished_studies
    from .formatting import format_comparison

    studies = load_finished_studies(*directories)
    table = compare_studies(studies)
    if output_path:
        write_table({str(name): table[name].to_numpy() for name in table}, output_path)
    click.echo(format_comparison(studies, table), err=output_path is not None and not output_path.is_file())


@click.command("prune")
@click.argument("directory", metavar="DIR", type=DIRECTORY_TYPE, default="results")
@click.option("--episodes", is_flag=True, help="Also delete the episodes that a larger budget or test would reuse.")
@click.option("--dry-run", is_flag=True, help="Only print how much would be deleted.")
def prune_results(directory: Path, episodes: bool, dry_run: bool) -> None:
    """Delete the results of earlier settings from DIR/.turnlink. The current results stay up to date."""
    megabytes = api.prune(directory, episodes, dry_run) / 1e6
    click.echo(f"{'Would delete' if dry_run else 'Deleted'} {megabytes:,.1f} MB.")


@click.command("extract")
@click.argument("study")
@click.argument("policy")
@click.option("--method", help="One of distil, edit, boolean, via, rulex, c-net.  [default: distil; edit with --start]")
@click.option("--start", metavar="RULES", help="Your typed rules, or a baseline's name. Prints what to change in them.")
@create_output_option("Policy file for the extracted rules.")
@repeat_option
@set_option
@controller_option
def extract_rules(study: str, policy: str, output_path: Path | None, overrides: dict[str, Any], **options: Any) -> None:
    """Extract rules from a policy, a logged table or a recording, and print them."""
    from ...learner.loading.policy_files import save_policy

    extraction = api.extract(api.load_study(study, overrides), policy, **options)
    click.echo(f"{extraction.text}\n{extraction.format_summary()}")
    if output_path and output_path.suffix.lower() == ".txt":
        write_output(extraction.text, output_path)
    elif output_path:
        save_policy(extraction.policy, output_path)


@click.command("replay")
@click.argument("directory", metavar="DIR", type=DIRECTORY_TYPE)
@click.argument("row", type=int)
@create_output_option("HTML file for the page.  [default: DIR/replays/ROW.html]")
def replay_episode(directory: Path, row: int, output_path: Path | None) -> None:
    """Replay a row of a study's episodes.csv next to the fixed baseline. ROW 1 is the first below the header."""
    from ..pipeline.job_cache import JobCache
    from ..pipeline.legacy_results import import_legacy_files

    page = api.replay(directory, row)
    if output_path:
        write_output(page, output_path)
    else:
        job_cache = JobCache(directory)
        import_legacy_files(job_cache)
        job_cache.publish_file(f"replays/{row}.html", page.encode())
    click.echo(output_path or directory / f"replays/{row}.html")


@click.command("check-method")
@click.argument("method")
def check_method(method: str) -> None:
    """Run the contract test on a training method. METHOD is a name, or FILE.py:CLASS."""
    for requirement in api.check_method(method):
        click.echo(f"ok  {requirement}")
