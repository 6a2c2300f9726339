"""Conversion between policies and the dictionaries in policy files."""

from typing import Any

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Parameter
from ...common import plugins
from .base import Policy, Signature


def serialize_signature(signature: Signature) -> dict[str, Any]:
    """Return the policy file entries for `signature`, omitting training metadata that is None."""
    outputs = {name: output.to_dict() for name, output in signature.outputs.items()}
    metadata = {
        "decide_every": signature.decide_every,
        "squads": signature.squads and list(signature.squads),
        "team": signature.team,
    }
    defined_metadata = {key: value for key, value in metadata.items() if value is not None}
    return {"view": signature.view, "inputs": list(signature.inputs), "outputs": outputs} | defined_metadata


def deserialize_signature(data: dict[str, Any]) -> Signature:
    """Parse and validate the signature entries of a policy file. This inverts `serialize_signature`."""
    outputs = {name: Parameter.from_dict(output, f"outputs.{name}") for name, output in data["outputs"].items()}
    view = data["view"]
    inputs = tuple(data["inputs"])
    if not all(isinstance(name, str) for name in inputs) or not (isinstance(view, str) or (view, inputs) == (None, ())):
        raise ValueError(f"expected a list of strings for inputs and a string for view, got {list(inputs)}, {view!r}")
    decide_every = data.get("decide_every")
    squads = data.get("squads")
    team = data.get("team")
    if decide_every is not None and (type(decide_every) is not int or not 0 < decide_every < 2**31):
        raise ValueError(f"decide_every must be a positive 32-bit integer, not {decide_every!r}")
    if squads is not None and (type(squads) is not list or not set(map(type, squads)) <= {str, int}):
        raise ValueError(f"squads must be a list of names or integers, not {squads!r}")
    if team is not None and type(team) is not int:
        raise ValueError(f"team must be an integer, not {team!r}")
    return Signature(outputs, view, inputs, decide_every, tuple(squads) if squads else None, team)


def serialize_policy(policy: Policy) -> dict[str, Any]:
    """Return the policy file entries for the first member of `policy`, without the format header."""
    return {"kind": policy.kind} | serialize_signature(policy.signature) | policy.to_dict()


def deserialize_policy(data: dict[str, Any]) -> Policy:
    """Create a policy of the registered kind `data["kind"]`. Raise TurnlinkError if `data` is invalid."""
    try:
        policy_class = plugins.load_plugin("policy kind", str(data["kind"]))
        policy: Policy = policy_class.from_dict(deserialize_signature(data), data)
    except KeyError as error:
        raise TurnlinkError(f"the required key {error} is missing") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise TurnlinkError(str(error)) from None
    return policy
