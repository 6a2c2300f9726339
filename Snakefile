# `snakemake -c2` runs the default study into results/. For another, add `--configfile STUDY.yaml --config out=DIR`.
# The steps are declared in workflows/pipeline/steps.py.

from turnlink.workflows.pipeline.workflow import read_config

config = read_config(workflow.configfiles, workflow.config_settings.config_args)


include: "workflows/pipeline/study.smk"


rule all:
    default_target: True
    input:
        **STUDY_TARGETS,
