"""Errors that turnlink reports to the user as a single message, without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MAX_LISTED_NAMES = 20


class TurnlinkError(Exception):
    """An error that the user can fix. The message states the cause."""


class ProtocolError(TurnlinkError):
    """A message violated the protocol. `rule` names the violated conformance rule of `turnlink check`."""

    def __init__(self, message: str, rule: str = "messages") -> None:
        super().__init__(message)
        self.rule = rule


class PeerError(TurnlinkError):
    """The peer process exited, timed out or reported an error."""


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix`, usually the name of a setting, to any `TurnlinkError` raised in the block."""
    try:
        yield
    except TurnlinkError as error:
        raise TurnlinkError(f"{prefix}: {error}") from error.__cause__


def format_suggestion(name: object, known_names: Iterable[object]) -> str:
    """Return a hint for the unknown `name`: the closest match in `known_names`, or else a list of them."""
    names_by_lowercase = {str(known_name).lower(): str(known_name) for known_name in known_names}
    if matches := difflib.get_close_matches(str(name).lower(), names_by_lowercase, n=1):
        return f"did you mean {names_by_lowercase[matches[0]]!r}?"
    candidates = list(names_by_lowercase.values())
    if not candidates:
        return "no names are defined"
    ellipsis = ", ..." if len(candidates) > _MAX_LISTED_NAMES else ""
    return f"expected one of {', '.join(candidates[:_MAX_LISTED_NAMES])}{ellipsis}"
