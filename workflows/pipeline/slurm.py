"""The Snakemake options that depend on how a Slurm cluster is configured."""

import subprocess


def detect_slurm_arguments() -> list[str]:
    """Return the options for a cluster without accounting, where the executor would poll `sacct` in vain forever."""
    try:
        exit_code = subprocess.run(["sacct", "--noheader", "--starttime=now"], capture_output=True).returncode
    except OSError:  # the executor detects a missing `sacct` itself
        return []
    return ["--slurm-status-command", "squeue", "--slurm-no-account"] if exit_code else []
