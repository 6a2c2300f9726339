"""The path patterns that only the pipeline uses. Those that the analysis reads too are in `result_paths`.

All are relative to the output directory, and `Job.format_path` fills in their fields.
"""

from .. import result_paths
from ..config.study import INTERNAL_DIRECTORY, WORK_DIRECTORY
from ..execution.progress import BEST_POLICY_SUFFIX, EVENT_FILE_NAME

LOG_DIRECTORY = INTERNAL_DIRECTORY + "/logs"
CHECKPOINT_DIRECTORY = INTERNAL_DIRECTORY + "/checkpoints"
RUN_MARKER = WORK_DIRECTORY + "/begun"
EDIT_MARKER = WORK_DIRECTORY + "/edited"
"""The empty file that shows that the latest run stopped because a source changed."""
SETTINGS_STAMP = WORK_DIRECTORY + "/settings.stamp"
"""The empty file that represents the settings file in Snakemake's graph.

The settings file contains the simulator's `env`, and Snakemake copies its outputs to a world-readable backup directory.
"""

BEST_CONSTANT = WORK_DIRECTORY + "/constants/{repeat}.json"
FIXED_POLICY = result_paths.POLICY.replace("{policy}", "fixed")
FIXED_TRAINING_HISTORY = result_paths.TRAINING_HISTORY.replace("{policy}", "fixed")

PROGRESS_TABLE = "progress/{policy}-{repeat}.csv"
PROGRESS_EVENTS = "progress/{policy}-{repeat}/" + EVENT_FILE_NAME
BEST_POLICY_SO_FAR = "progress/{policy}-{repeat}" + BEST_POLICY_SUFFIX

NOTES = "notes/{policy}-{repeat}-{series}.csv"
POLICY_TEXT = "rules/{policy}-{repeat}.txt"
RULES_TEXT = "rules/{policy}-{repeat}-{method}.txt"
RULES_POLICY = "rules/{policy}-{repeat}-{method}.json"
FRONT_MEMBER_STEM = "front/{policy}-{repeat}-{number}"

FINAL_OPPONENT = "opponents/{policy}-{repeat}.json"
EXPLOITER = "opponents/{policy}-{repeat}-reply{number}.json"
OPPONENT_RULES_TEXT = "opponents/{policy}-{repeat}-rules-{method}.txt"
POPULATION_MEMBER = "pools/{policy}-{repeat}-{series}-{number}.json"
