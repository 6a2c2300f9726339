"""Labels of choices: their declaration, and their use in printed and typed rules."""

import re
from dataclasses import replace

import numpy as np
import pytest

from turnlink.bridge import Parameter, ProtocolError, TurnlinkError
from turnlink.learner import Signature
from turnlink.learner.loading.rule_text import RuleTextParser, format_policy
from turnlink.learner.policies import Constant
from turnlink.learner.policies.serialization import deserialize_policy, serialize_policy
from turnlink.rules.editing.edits import EditableRules

NUMERIC_RULES = "IF queue > 4 AND previous_route != 2 THEN route = -1, rate = 2\nOTHERWISE route = 0, rate = 1"
LABELED_RULES = (
    'IF queue > 4 AND previous_route != "outside" THEN route = "slow", rate = 2\nOTHERWISE route = "fast", rate = 1'
)


def make_signature(labels=("fast", "slow", "outside")):
    route = Parameter(0, -1, 2, choices=(0, -1, 2), labels=labels)
    return Signature({"route": route, "rate": Parameter(0, 0, 9)}, "features", ("queue", "obs[0]", "previous_route"))


def parse_rules(text, signature=None):
    return RuleTextParser(text).build_policy(signature)


def test_labels_are_serialized_but_ignored_by_equality():
    declaration = {"default": False, "choices": [False, True], "labels": ["off", "on"]}
    parameter = Parameter.from_dict(declaration, "pump")
    assert parameter.to_dict() == declaration
    assert parameter.get_label(1.0) == "on"
    assert parameter == Parameter.from_dict({"choices": [False, True]}, "pump")
    assert "labels" not in replace(parameter, labels=()).to_dict()


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"choices": [0, 1], "labels": ["a"]}, "one string per choice"),
        ({"choices": [0, 1], "labels": "ab"}, "must be a list"),
        ({"choices": [0, 1], "labels": ["a", "a"]}, "'a' is repeated"),
        ({"choices": [0, 1], "labels": ["a", "b\nc"]}, "printable"),
        ({"choices": [0, 1], "labels": ["a", 1]}, "printable"),
        ({"default": 0, "low": 0, "high": 1, "labels": ["a"]}, "omitted without `choices`"),
    ],
)
def test_invalid_labels_are_rejected(declaration, message):
    with pytest.raises(ProtocolError, match=f"route.labels.*{message}"):
        Parameter.from_dict(declaration, "route")


def test_labels_change_the_text_of_rules_but_not_their_decisions():
    policy = parse_rules(NUMERIC_RULES, make_signature())
    unlabeled_policy = parse_rules(NUMERIC_RULES, make_signature(()))
    assert policy.lines() == LABELED_RULES.splitlines()
    assert unlabeled_policy.lines() == NUMERIC_RULES.splitlines()
    assert deserialize_policy(serialize_policy(policy)).lines() == policy.lines()
    assert parse_rules(LABELED_RULES, make_signature()).rules == unlabeled_policy.rules
    assert Constant(make_signature(), np.array([2.0, 2.0])).lines() == ['ALWAYS route = "outside", rate = 2']


@pytest.mark.parametrize(
    "label",
    [
        "queue",
        "obs[0]",
        "a, b; c",
        "x # y // z",
        "IF a THEN b AND",
        '5" \\ pipe',
        "(",
        "`",
        "tune(1",
        "a ~ b",
        "2",
        "é",
    ],
)
@pytest.mark.parametrize("has_simulator", [False, True])
def test_printed_rules_with_any_label_are_parsed_to_the_same_rules(label, has_simulator):
    for labels in ((label, "b", "c"), ("a", label, "c"), ("a", "b", label)):
        signature = make_signature(labels)
        policy = parse_rules(NUMERIC_RULES.replace("queue", "obs[0]"), signature)
        parsed_policy = parse_rules(format_policy(policy), signature if has_simulator else None)
        assert parsed_policy.rules == policy.rules
        assert parsed_policy.lines() == policy.lines()


def test_a_label_is_looked_up_in_the_simulator_and_then_in_the_with_line():
    text = format_policy(parse_rules(NUMERIC_RULES, make_signature()))
    assert parse_rules(text, make_signature(("slow", "fast", "outside"))).rules[0].values == (0, 2)
    assert parse_rules(text, make_signature(())).rules[0].values == (-1, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('ALWAYS route = "fsat"', "route has no label \"fsat\"; did you mean 'fast'"),
        ('ALWAYS rate = "fast"', "declares labels for rate"),
        ('IF previous_route < "slow" THEN rate = 1', "must follow NAME ="),
        ('ALWAYS route = "\\x"', "must be a JSON string"),
    ],
)
def test_an_invalid_label_in_a_rule_is_reported_with_its_line(text, message):
    with pytest.raises(TurnlinkError, match=f"line 1: .*{re.escape(message)}"):
        parse_rules(text, make_signature())


def test_labeled_rules_admit_the_same_number_edits():
    editable_rules = EditableRules(LABELED_RULES, make_signature())
    edits = editable_rules.list_number_edits()
    numeric_edits = EditableRules(NUMERIC_RULES, make_signature()).list_number_edits()
    assert [(edit.content, edit.clause_template) for edit in edits] == [
        (edit.content, edit.clause_template) for edit in numeric_edits
    ]
    edit = edits[2]._replace(content="2")
    assert edit.description == 'line 1: change "route = "slow"" to "route = 2"'
    assert editable_rules.build_policy((edit,)).source_text == LABELED_RULES.replace('"slow"', "2")
