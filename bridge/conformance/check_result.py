"""The conformance rules of `turnlink check`, and the formatting of its results."""

from typing import NamedTuple

from ..compatibility import Self
from ..protocol.serialization import MAX_MESSAGE_BYTES, PROTOCOL_VERSION

CONFORMANCE_RULES = {  # rule name: (requirement, fix hint)
    "runs": (
        "The simulator connects, and responds until it receives 'stop'",
        "Fix the error above. Connect a REQ socket to TURNLINK_ENDPOINT, and follow every reply with a turn message.",
    ),
    "token": (
        "The hello message contains the token",
        "Send the value of the environment variable TURNLINK_TOKEN as 'token'.",
    ),
    "version": ("The protocol version is supported", f"Send 'version': {PROTOCOL_VERSION} in the hello message."),
    "description": (
        "The description is valid",
        "Declare 'agents', 'parameters' and 'outcomes' as in docs/protocol.md.",
    ),
    "messages": ("Messages are maps of a known type", "Send one msgpack map per frame: first 'hello', then 'turn'."),
    "size": (
        "Messages are within the size limits",
        f"Reduce 'capacity' to keep each message under {MAX_MESSAGE_BYTES >> 20} MiB.",
    ),
    "episodes": ("Each episode is reported once per turn", "List every started episode in 'running' or in 'ended'."),
    "shapes": (
        "Every column has a value for each row",
        "Send every declared column, with the length that 'agent_count' specifies.",
    ),
    "types": (
        "Columns have their declared types",
        "Send plain lists, or bytes of the declared type. Declare strings in 'categories', and arrays in 'vectors'.",
    ),
    "byte order": (
        "Binary columns are little-endian",
        "In Java, call order(ByteOrder.LITTLE_ENDIAN). Alternatively, send plain lists.",
    ),
    "finite": (
        "Every id, team, squad, `controlled` flag and action mask is finite",
        "Send a finite value in these columns. Any other column may be nil, NaN or infinite.",
    ),
    "ids": (
        "Agent ids are unique within an episode",
        "Give each agent a unique number or string that does not change during the episode.",
    ),
    "ends": ("Every episode ends", "End each episode after a fixed number of turns, or increase --max-turns."),
    "outcomes": (
        "Ended episodes report all declared outcomes",
        "Send every declared outcome, using nil or NaN for a missing value; 'success' must otherwise be 0 or 1.",
    ),
    "seed": (
        "The seed determines the episode, in any process",
        "Seed every random generator from the episode's seed and reset all state, or declare 'seeded': false.",
    ),
    "parameters": (
        "Each parameter affects the episode",
        "Apply the values in each reply to the controlled agents, in order.",
    ),
    "factors": (
        "Episodes run with every choice and both bounds of each factor",
        "Handle that value, or declare only the supported values.",
    ),
    "stops": ("The simulator exits on 'stop'", "On a reply of type 'stop', close the socket and exit with status 0."),
}


class CheckResult(NamedTuple):
    """The result of checking one rule.

    Attributes:
        rule_name: A key of `CONFORMANCE_RULES`.
        passed: Whether the check passed, or None if it was skipped.
        detail: The failure message, a warning, or the reason for skipping the check.
    """

    rule_name: str
    passed: bool | None
    detail: str = ""

    @classmethod
    def from_failure_message(cls, rule_name: str, failure_message: str) -> Self:
        """Return a result that has passed if `failure_message` is empty, and has failed otherwise."""
        return cls(rule_name, not failure_message, failure_message)

    def __str__(self) -> str:
        requirement, fix_hint = CONFORMANCE_RULES[self.rule_name]
        if self.passed is False:
            return f"BROKEN   {self.rule_name}: {requirement}.\n         {self.detail}\n         To fix it: {fix_hint}"
        if self.passed is None:
            return f"untried  {self.rule_name}: {self.detail}"
        return f"ok       {self.rule_name}: {requirement}." + f"\n         {self.detail}" * bool(self.detail)
