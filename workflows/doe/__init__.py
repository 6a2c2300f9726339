"""Design of experiments: orthogonal Latin hypercubes, and design tables in CSV or xlsx files."""

MAX_CASES = 1_000_000
