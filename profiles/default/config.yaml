# Snakemake's lock outlives a killed run, and does not see a run from another working folder. The rule `settings`
# claims the results folder in its place.
nolock: true
rerun-incomplete: true
scheduler: greedy
