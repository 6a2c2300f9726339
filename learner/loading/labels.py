"""The labels of choices in typed rules, as in `IF previous_route == "slow" THEN route = "fast"`."""

import json
import re
from collections.abc import Sequence

from ...bridge.errors import TurnlinkError, format_suggestion
from ..policies.base import Signature, find_lagged_output, format_number
from .clause_parser import LABEL_PATTERN

_LABEL_CLAUSE_PATTERN = re.compile(
    rf"(?P<prefix>(?P<name>`[^`]*`|[\w.]+)\s*(?:[=!:]?=|:)\s*)?(?P<label>{LABEL_PATTERN})|`[^`]*`"
)


def resolve_labels(text: str, signatures: Sequence[Signature]) -> str:
    """Return `text` with each label replaced by its choice, from the first of `signatures` that has that label."""

    def replace_label(match: re.Match[str]) -> str:
        if not match["label"]:
            return match[0]
        if not match["name"]:
            raise TurnlinkError(f"the label {match['label']} must follow NAME =, NAME == or NAME !=")
        return match["prefix"] + format_number(_find_choice(match["name"].strip("`"), match["label"], signatures))

    return _LABEL_CLAUSE_PATTERN.sub(replace_label, text)


def _find_choice(name: str, quoted_label: str, signatures: Sequence[Signature]) -> float:
    """Return the choice that `quoted_label` denotes for `name`, which is an output or its previous value."""
    try:
        label = json.loads(quoted_label)
    except ValueError as error:
        raise TurnlinkError(f"the label {quoted_label} must be a JSON string: {error}") from None
    choices_by_label: dict[str, float] = {}
    for signature in reversed(signatures):
        if output := signature.outputs.get(name) or find_lagged_output(name, signature.outputs):
            choices_by_label |= zip(output.labels, output.choices, strict=False)
    if not choices_by_label:
        raise TurnlinkError(
            f"cannot resolve the label {quoted_label}, because neither the simulator nor a WITH outputs line "
            f"declares labels for {name}"
        )
    if label not in choices_by_label:
        raise TurnlinkError(f"{name} has no label {quoted_label}; {format_suggestion(label, choices_by_label)}")
    return choices_by_label[label]
