"""Tests of the keys `about` and `meanings` of a simulator's description."""

import pytest

from turnlink.bridge import Description, ProtocolError
from turnlink.bridge.conformance.message_checks import iter_unknown_key_warnings
from turnlink.bridge.protocol.codec import HelloMessage
from turnlink.bridge.protocol.field_documentation import FieldDocumentation

DESCRIPTION = {"agents": ["x"], "parameters": {"r": {"default": 1, "low": 0, "high": 1}}, "outcomes": ["score"]}
DOCUMENTATION = {
    "about": "A walk\n   in a line.",
    "meanings": {"x": {"meaning": "position", "unit": "m", "low": 0}, "r": "speed"},
}


def test_documentation_is_sent_in_the_hello_but_excluded_from_comparisons():
    undocumented = Description.from_dict(DESCRIPTION)
    documented = Description.from_dict(DESCRIPTION | DOCUMENTATION)
    received = HelloMessage.from_message(HelloMessage(documented).to_message()).description
    assert received.about == "A walk in a line."
    assert received.meanings == {"x": FieldDocumentation("position", "m", 0), "r": FieldDocumentation("speed")}
    assert received.to_dict() == undocumented.to_dict()
    assert not received.find_differing_keys(undocumented)


@pytest.mark.parametrize(
    ("documentation", "message"),
    [
        ({"about": 3}, "description.about must be a string"),
        ({"about": "x" * 2001}, "at most 2000 characters"),
        ({"meanings": ["x"]}, "description.meanings must be a map"),
        ({"meanings": {"x": 3}}, "description.meanings.x must be a string, or a map"),
        ({"meanings": {"x": {"unit": 1}}}, "description.meanings.x.unit must be a string"),
        ({"meanings": {"x": {"low": 2, "high": 1}}}, "description.meanings.x.high must be at least low"),
    ],
)
def test_invalid_documentation_is_rejected_with_its_key(documentation, message):
    with pytest.raises(ProtocolError, match=message):
        Description.from_dict(DESCRIPTION | documentation)


def test_misspelled_documentation_keys_produce_warnings():
    meanings = {"scor": "a", "outcomes.score": "b", "x": {"units": "m"}}
    warnings = list(iter_unknown_key_warnings(DESCRIPTION | {"meanings": meanings}))
    assert len(warnings) == 2
    assert "scor is not declared" in warnings[0]
    assert "x.units is ignored" in warnings[1]
