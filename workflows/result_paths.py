"""The paths of the files that jobs exchange, relative to a study's output directory.

They are part of the stored results format. Each `{field}` is a Snakemake wildcard, which `format_path` fills.
"""

from .config.study import WORK_DIRECTORY, slugify

SIMULATOR = WORK_DIRECTORY + "/simulator.json"
FIELD_DOCUMENTATION = WORK_DIRECTORY + "/words.json"
TRAINING_CASES = WORK_DIRECTORY + "/cases/training-{repeat}.json"
TEST_CASES = WORK_DIRECTORY + "/cases/test-{repeat}.json"

POLICY = "policies/{policy}-{repeat}.json"
POLICY_SOURCE_TEXT = "policies/{policy}-{repeat}.txt"
TRAINING_HISTORY = WORK_DIRECTORY + "/training/{policy}-{repeat}.json"
BASELINE_SELECTION = WORK_DIRECTORY + "/choices/{repeat}.json"
EVALUATION = WORK_DIRECTORY + "/tests/{policy}-{repeat}.json"
WORST_EPISODES = WORK_DIRECTORY + "/tests/{policy}-{repeat}.worst.npz"
EXTRACTION = WORK_DIRECTORY + "/extractions/{policy}-{repeat}-{method}.json"
PARETO_FRONT = WORK_DIRECTORY + "/fronts/{policy}-{repeat}.json"

WORST_CASE = WORK_DIRECTORY + "/worst/{policy}-{repeat}.json"
FINAL_PAIR = WORK_DIRECTORY + "/pairs/{policy}-{repeat}.json"
OPPONENT_EXTRACTION = WORK_DIRECTORY + "/opponents/{policy}-{repeat}-{method}.json"
STRONGEST_OPPONENT = "opponents/{policy}-{repeat}-best.json"

SOBOL_INDICES = WORK_DIRECTORY + "/effects.json"


def format_path(pattern: str, policy_name: str = "", repeat_number: int = 0, extractor_name: str = "") -> str:
    """Fill in the wildcards of `pattern`, converting `policy_name` and `extractor_name` to slugs."""
    return pattern.format(policy=slugify(policy_name), repeat=repeat_number, method=slugify(extractor_name))


def get_arrays_path(result_path: str) -> str:
    """Return the path of the `.npz` file that accompanies the JSON result at `result_path`."""
    return result_path.removesuffix(".json") + ".npz"
