"""A study as a Snakemake workflow. `steps.py` declares the steps, and everything else is derived from it."""
