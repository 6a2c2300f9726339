"""Hints for a name or file that is given where another kind is expected, such as a CSV file as a policy.

A hint only replaces an error, so it never rejects a value that works.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Literal

from ..bridge.errors import TurnlinkError

type Role = Literal["method", "policy", "study", "scenario", "simulator", "command"]

_ROLE_DESCRIPTIONS: dict[Role, str] = {
    "method": "a turnlink method",
    "policy": "a turnlink policy file",
    "study": "a study file or a built-in study",
    "scenario": "a scenario file or a built-in scenario",
    "simulator": "a valid setting here",
    "command": "an executable",
}
_SIMULATOR_ROLES = ("study", "scenario", "simulator", "command")
_SB3_HINT = "a learner {method: sb3, algorithm: PPO}, or SAC, TD3 or DQN"

# (roles, pattern, hint). The first pattern that matches the whole value applies. In a hint, $VALUE is the value, and
# $GROUP is the pattern's first group in upper case.
_HINTS: tuple[tuple[tuple[str, ...], str, str], ...] = (
    (("method", "policy"), r"(?:.*[-_.: /\\])?(ppo|sac|td3|dqn)", "use a learner {method: sb3, algorithm: $GROUP}"),
    (("method",), r".*(stable.?baselines|sb3[-_.: ]).*|a[23]c|ddpg|trpo", f"use {_SB3_HINT}"),
    (("method",), r"cma(.?es)?|es|evolution\w*|genetic|ga", "for an evolution strategy, use `method: strategy`"),
    (("method",), r"optuna|bayes\w*|pid", "to tune a controller's numbers, use {method: tune, policy: FILE}"),
    (
        ("method",),
        r".*\.(json|txt)",
        "list a policy under `baselines` to test it, or tune it with {method: tune, policy: FILE}",
    ),
    (
        ("method", "policy", "study"),
        r".*\.(csv|tsv|xls[xmb]?|ods|npz)",
        "to learn from logged decisions, set `data: FILE` on a learner in a study file; "
        "to turn them into rules, run `turnlink extract STUDY FILE`",
    ),
    (
        ("method", "policy"),
        r".*\.zip",
        f"to train a Stable-Baselines3 model in a study, use {_SB3_HINT}; "
        "to run this one, call it from a Python function, and give FILE.py:FUNCTION as the policy",
    ),
    (
        ("method", "policy"),
        r".*\.(onnx|pth?|pkl|pickle|joblib|h5|keras|ckpt|safetensors|tflite)",
        "to run another library's model, call it from a Python function, and give FILE.py:FUNCTION as the policy",
    ),
    (("method",), r".*:\w+", "expected FILE.py:CLASS for a class with train(self, arena), or a method's name"),
    (
        ("policy",),
        r".*\.ya?ml",
        "if it is a study, run `turnlink train $VALUE --out policy.json`, or use a file in its results' policies/",
    ),
    (("policy",), r".*\.(c|h|java|m?js)", "use the .json or .txt file from which it was exported"),
    (("policy",), r".*\.(rules?|md)|.*:\w+", "expected a .json file, typed rules in a .txt file, or FILE.py:FUNCTION"),
    (
        ("method", "policy", *_SIMULATOR_ROLES),
        r".*\.fmu",
        'set `simulator: {command: "turnlink fmu $VALUE --step SECONDS --stop SECONDS"}` in a study file',
    ),
    (
        _SIMULATOR_ROLES,
        r"[\w./:-]+-v\d+",
        'if it is a Gymnasium id, set `simulator: {command: "turnlink gymnasium $VALUE"}` in a study file',
    ),
    (
        _SIMULATOR_ROLES,
        r"[\w./:]+_v\d+",
        'if it is a PettingZoo module, set `simulator: {command: "turnlink pettingzoo $VALUE"}` in a study file',
    ),
    (
        ("study", "scenario", "simulator"),
        r".*\.(py|m?js|jar|java|c)",
        "set `simulator: {command: ...}` in a study file to the command that runs it; `turnlink init` writes a study",
    ),
    (("study", "scenario"), r".*\.txt", "if it is a policy, give it after the study: `turnlink evaluate STUDY POLICY`"),
)


def describe_misuse(role: Role, value: str | PurePath) -> str | None:
    """Return an error message that says what would work, or None if `value` is no known mistake for `role`."""
    text = str(value)
    if role == "method":  # a study makes a reference with a colon absolute
        text = PurePath(text).name
    for roles, pattern, hint in _HINTS:
        if role in roles and (match := re.fullmatch(pattern, text, re.IGNORECASE)):
            hint = hint.replace("$GROUP", "".join(match.groups("")).upper()).replace("$VALUE", text)
            return f"{text} is not {_ROLE_DESCRIPTIONS[role]}; {hint}"
    return None


@contextmanager
def explain_misuse(role: Role, value: str | PurePath) -> Iterator[None]:
    """Replace a `TurnlinkError` raised in the block by the result of `describe_misuse`, if there is one."""
    try:
        yield
    except TurnlinkError:
        if message := describe_misuse(role, value):
            raise TurnlinkError(message) from None
        raise
