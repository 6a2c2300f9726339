# A study, from its settings to its report. Each `Step` in steps.py becomes one rule.
#
# As a module, it takes `study`, `out`, `set` and `scheduler` from its config. Outputs are marked update(), so that
# Snakemake keeps the previous result until a job has written a complete new one.

from snakemake.utils import min_version

from turnlink.workflows.pipeline.paths import LOG_DIRECTORY, RUN_MARKER, SETTINGS_STAMP
from turnlink.workflows.pipeline.steps import STEPS
from turnlink.workflows.pipeline.workflow import SnakemakeAdapter, read_config

min_version("9.17")

adapter = SnakemakeAdapter(
    config if "study" in config else read_config(workflow.configfiles, workflow.config_settings.config_args),
    workflow,
)

# The marker is requested only when there is work, and is deleted when the run ends. It forces the rule `settings`.
STUDY_TARGETS = {"report": adapter.to_file_pattern("report.html"), "marker": adapter.get_run_marker}


wildcard_constraints:
    **adapter.get_wildcard_constraints(),


rule whole_study:
    default_target: True
    input:
        **STUDY_TARGETS,


rule settings:
    """Lock the output directory, check that the simulator is unchanged, and write the settings that all jobs read."""
    localrule: True
    output:
        settings=update(touch(adapter.to_file_pattern(SETTINGS_STAMP))),
        marker=touch(adapter.to_file_pattern(RUN_MARKER)),
    params:
        command=adapter.create_command_function("settings"),
        run=adapter.get_run_token,  # changes whenever there is work, so that this rule runs for any target
    log:
        adapter.to_file_pattern(f"{LOG_DIRECTORY}/settings.log"),
    shell:
        "{params.command} {log:q}"


for step in STEPS:

    rule:
        name:
            step.name
        localrule: step.is_local
        input:
            **adapter.get_inputs(step),
        output:
            **{role: update(pattern) for role, pattern in adapter.get_outputs(step).items()},
        params:
            command=adapter.create_command_function(step.name),
            depends_on=adapter.create_dependency_function(step),  # Snakemake reruns a job when this changes
        log:
            adapter.get_log_pattern(step),
        priority: adapter.create_priority_function(step)
        threads: adapter.create_threads_function(step)
        resources:
            **adapter.get_resources(step),
        shell:
            "{params.command} {log:q}"

    # The docstring in a rule's body must be a literal.
    getattr(rules, step.name).rule.docstring = step.description


onstart:
    adapter.console.handle_start(logger)
    adapter.start_fork_server()


onsuccess:
    adapter.console.handle_success()


onerror:
    adapter.console.handle_error()
