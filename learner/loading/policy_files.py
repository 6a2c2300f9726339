"""Reading and writing of policy files, as JSON or as text rules."""

import json
from pathlib import Path

from ...bridge.errors import TurnlinkError, prefix_errors
from ...common.plugins import split_reference
from ...common.storage import read_json, write_json, write_text
from ...common.usage_hints import explain_misuse
from ..policies.base import Policy
from ..policies.serialization import deserialize_policy, serialize_policy
from ..policies.user_function import trust_function
from .rule_text import RuleTextParser, serialize_policy_text


def save_policy(policy: Policy, path: Path | str) -> None:
    """Save the first member of `policy`.

    Args:
        policy: The policy to save.
        path: The destination. The suffix `.txt` selects text rules, and any other suffix selects JSON.

    Raises:
        TurnlinkError: If the policy cannot be represented in that format.
    """
    if Path(path).suffix.lower() == ".txt":
        write_text(Path(path), serialize_policy_text(policy))
    else:
        write_json(Path(path), "policy", serialize_policy(policy), indent=1)


def read_rule_text(path: Path) -> RuleTextParser:
    """Read the UTF-8 or UTF-16 rule file at `path` and return its parser."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise TurnlinkError(f"{path} cannot be read: {error.strerror}") from None
    with prefix_errors(str(path)):
        return RuleTextParser(content.decode(json.detect_encoding(content), "replace"))


def trust_controller(controller: str) -> None:
    """Let saved policies call `controller`. Raise TurnlinkError unless it is `file.py:function` and the file exists."""
    file_name, function_name = split_reference(controller)
    if not function_name:
        raise TurnlinkError(f"invalid controller {controller!r}; expected FILE.py:FUNCTION")
    if not Path(file_name).is_file():
        raise TurnlinkError(f"controller file not found: {file_name}")
    trust_function(controller)


def load_policy(path: Path | str, controller: str | None = None) -> Policy:
    """Load a policy file. This runs no code.

    Args:
        path: A JSON policy file, or a `.txt` file of rules that can be parsed without a simulator's description.
        controller: The `file.py:function` that the policy may call. Those of a loaded study need not be repeated.

    Raises:
        TurnlinkError: If the file cannot be read or is invalid.
    """
    if controller is not None:
        trust_controller(controller)
    if Path(path).suffix.lower() == ".txt":
        parser = read_rule_text(Path(path))
        with prefix_errors(str(path)):
            return parser.build_policy(None)
    with explain_misuse("policy", path):
        data = read_json(Path(path), "policy")
    with prefix_errors(str(path)):
        return deserialize_policy(data)
