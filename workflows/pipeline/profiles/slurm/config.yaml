# Requires the `slurm` extra. Each job's threads, memory and time are derived from the simulator's measured cost.
executor: slurm
jobs: 100
cores: 100000 # otherwise no job would get more threads than the submitting host has cores
local-cores: 2
latency-wait: 60
retries: 3 # each retry doubles the time and memory limits, and resumes from the job's checkpoint
