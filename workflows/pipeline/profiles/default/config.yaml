# Snakemake's lock survives a killed run, and does not detect a run from another working directory. The rule
# `settings` locks the output directory instead.
nolock: true
rerun-incomplete: true
scheduler: greedy
