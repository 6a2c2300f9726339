"""Loading of text rules and Python functions as policies."""

import pytest

from tests.support.paths import ROOT
from tests.support.policies import (
    DEPOT_SIGNATURE,
    MIXED_RULES,
    MIXED_SIGNATURE,
    REORDER_RULE,
    load_rule_text,
    query_policy,
)
from tests.support.processes import run_turnlink
from tests.support.scenarios import are_columns_equal, make_runner, make_scenario_arena, play_scenario
from turnlink.bridge import TurnlinkError
from turnlink.learner import RuleList, load_policy, save_policy
from turnlink.learner.loading.controllers import Controller, load_controller
from turnlink.learner.loading.rule_text import format_policy
from turnlink.learner.policies import Condition, Rule
from turnlink.rules import ExtractionResult

DEPOT_INPUTS = {"life": [9, 9, 9, 4, 9], "position": [11, 11.5, 0, 0, -9], "rate": [3, 3, 60, 3, -1]}
EXPECTED_OUTPUTS = [[1, 0, 1, 0, 1], [pytest.approx(200**0.5), 0, 40, 0, 0]]


def compute_depot_outputs(policy):
    return query_policy(policy, [DEPOT_INPUTS[name] for name in policy.signature.inputs]).outputs.tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        REORDER_RULE,
        f"{REORDER_RULE}   (31% of turns)\nOTHERWISE mode = 0, quantity = 0   (under 1% of turns)\n\n"
        "Proven sufficient: IF life = 1 THEN mode is 2\n  where rule 1's conditions hold: mode is 1\nFidelity: 9%\n",
        "# mine\r\n1. if not (life ≤ 4 or position - 2 > rate*3)  # low\r\n   then mode == 1 and\r\n"
        "   quantity\xa0= SQRT(20*rate/0.3).\r\n\r\nElse: mode=0\r\n",
        "If life = 4 Or position > 2 + 3 * rate Then mode = false\nElse quantity = (rate / 0.015) ** 0.5; mode = 1",
    ],
)
def test_text_rules_give_the_same_outputs_after_saving_and_formatting(tmp_path, text, encoding):
    policy = load_rule_text(tmp_path, text, encoding=encoding)
    assert compute_depot_outputs(policy) == EXPECTED_OUTPUTS
    save_policy(policy, tmp_path / "mine.json")
    assert compute_depot_outputs(load_policy(tmp_path / "mine.json")) == EXPECTED_OUTPUTS
    assert compute_depot_outputs(load_rule_text(tmp_path, format_policy(policy), None)) == EXPECTED_OUTPUTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("IF life > 4 THEN quantity = 41", "line 1: quantity must be from 0 to 40, not 41"),
        ("\nALWAYS mode = 0.5", "line 2: mode must be one of"),
        ("IF lief > 4 THEN mode = 1", "no input 'lief'; did you mean 'life'"),
        ("IF life > 4 THEN mdoe = 1", "unknown parameter 'mdoe'; did you mean 'mode'"),
        ("IF life > 4 THEN quantity = 1,5", "with a point as the decimal separator"),
        ("IF life > 4 THEN mode = 1\nFI life > 2 THEN mode = 2", "line 2: expected IF, OTHERWISE, ALWAYS"),
        ("OTHERWISE mode = 1\n\nIF life > 2 THEN mode = 2", "line 3: this rule is unreachable"),
        ("ALWAYS mode = 1\n\nquantity = 3", "line 3: expected IF, OTHERWISE, ALWAYS"),
        ("IF life > 4 mode = 1", "IF conditions THEN values"),
        ("ALWAYS mode = 1, mode = 2", "mode is assigned twice"),
        ("ALWAYS quantity = 0 / 0", "quantity must be from 0 to 40, not nan"),
        ("ALWAYS mode = 1\nWITH veiw: agent", "did you mean 'view'"),
        ("IF life ~ 3 THEN mode = 1   (weight 14)", "use its .json policy file"),
        ("# nothing", "contains no rules"),
    ],
)
def test_invalid_rules_raise_a_descriptive_error(tmp_path, text, message):
    with pytest.raises(TurnlinkError, match=f"mine.txt: .*{message}"):
        load_rule_text(tmp_path, text)


def test_formatted_rules_parse_to_the_same_rules(tmp_path):
    conditions = (
        Condition((("speed", 1), ("Speed", -0.3)), "<", 0),
        Condition((("speed", 1), ("Speed", -1), ("fuel */ level", 1e-15)), "<", -1e9 - 0.1),
        Condition((("Speed", -1),), "<", 2),
    )
    policy = RuleList(MIXED_SIGNATURE, [[Rule(conditions, (0.1, 0.25, 4)), *MIXED_RULES.rules]])
    assert load_rule_text(tmp_path, "\n".join(policy.lines()), MIXED_SIGNATURE).rules == policy.rules
    assert load_rule_text(tmp_path, format_policy(policy), None).rules == policy.rules


def test_rule_order_follows_line_order_and_ignores_numbering(tmp_path):
    policy = load_rule_text(tmp_path, "IF life > 4 THEN mode = 1\nIF rate > 0 THEN mode = 2\nOTHERWISE mode = 1")
    text = ExtractionResult(policy, 1.0, (0.5, 0.5, 0.0), ("Proven: never mode = 0",)).text
    first_rule, second_rule, default_rule, *trailing_lines = text.splitlines()
    assert first_rule == "1. IF life > 4 THEN mode = 1   (50% of turns)"
    assert default_rule.startswith("3. OTHERWISE")
    expected_modes_by_lines = {
        (second_rule, first_rule, default_rule): [2, 2, 2, 2, 1],
        (first_rule, second_rule): [1, 1, 1, 2, 1],
        (second_rule,): [2, 2, 2, 2, 0],
        ("1a. IF rate > 9 THEN mode = 0", first_rule, "  10 if rate > 0 then mode = 0", default_rule): [1, 1, 0, 0, 1],
    }
    for lines, expected_modes in expected_modes_by_lines.items():
        assert compute_depot_outputs(load_rule_text(tmp_path, "\n".join([*lines, *trailing_lines]), None)) == [
            expected_modes
        ]
    formatted_lines = Controller(tmp_path / "mine.txt").format_text().splitlines()
    assert [line[:5] for line in formatted_lines[:4]] == ["1. IF", "2. IF", "3. if", "4. OT"]


def test_formatted_decision_table_gives_the_same_outcomes(tmp_path):
    table = load_policy(ROOT / "tests/data/version_1/table.json")
    rules = load_rule_text(tmp_path, "\n".join(table.lines()), table.signature)
    assert are_columns_equal(play_scenario("evasion", 50, rules).outcomes, play_scenario("evasion", 50, table).outcomes)


def test_rules_infer_their_view_and_set_only_assigned_parameters(tmp_path):
    signature = make_scenario_arena("assault", 1, ("tau",), "team").signature
    policy = RuleList(signature, [[Rule((Condition.on(signature.inputs[1], ">", 0.5),), (1,)), Rule((), (0.01,))]])
    (tmp_path / "mine.txt").write_text("\n".join(policy.lines()))
    loaded_policy = Controller(tmp_path / "mine.txt").build_policy_for_simulator(
        make_runner("assault").coupling.description
    )
    assert loaded_policy.signature == policy.drop_unused_inputs().signature
    assert are_columns_equal(
        play_scenario("assault", 20, loaded_policy).outcomes, play_scenario("assault", 20, policy).outcomes
    )


def test_rules_without_a_default_rule_can_be_shown_but_not_exported(tmp_path):
    (path := tmp_path / "mine.txt").write_text(f"# mine\n{REORDER_RULE}")
    assert run_turnlink("show", path).stdout == f"{REORDER_RULE}\n"
    assert "end with OTHERWISE" in run_turnlink("export", path, expect_failure=True).stderr


FUNCTION_SOURCE = """
def read_arguments(position, rate, life, safety=2):
    if position <= 3 * rate + safety and life > 4:
        return {"mode": True, "quantity": (20 * max(rate, 0) / 0.3) ** 0.5}
def read_input_dict(inputs):
    outputs = read_arguments(**inputs) or {"mode": 0, "quantity": 0}
    return outputs["mode"], outputs["quantity"]
def read_kwargs(life, **kwargs): return read_arguments(life=life, **kwargs)
def return_unknown_name(life): return {"mdoe": 1}
def return_invalid_choice(life): return {"mode": 0.5}
def return_nan(life): return {"quantity": float("nan")}
def return_scalar(life): return 1
def divide_by_zero(life): return life / 0
"""


def load_function_policy(tmp_path, function_name, source=FUNCTION_SOURCE):
    (tmp_path / "mine.py").write_text(source)
    return load_controller(f"{tmp_path / 'mine.py'}:{function_name}", DEPOT_SIGNATURE)


@pytest.mark.parametrize("function_name", ["read_arguments", "read_input_dict", "read_kwargs"])
def test_function_policy_supports_each_calling_convention(tmp_path, function_name):
    assert compute_depot_outputs(load_function_policy(tmp_path, function_name)) == EXPECTED_OUTPUTS


@pytest.mark.parametrize(
    ("function_name", "message"),
    [
        ("return_unknown_name", "did you mean 'mode'"),
        ("return_invalid_choice", "mode must be one of"),
        ("return_nan", "not nan"),
        ("return_scalar", "expected a dictionary"),
        ("divide_by_zero", "ZeroDivision"),
        ("read_argument", "did you mean 'read_arguments'"),
    ],
)
def test_invalid_function_raises_a_descriptive_error(tmp_path, function_name, message):
    with pytest.raises(TurnlinkError, match=message):
        compute_depot_outputs(load_function_policy(tmp_path, function_name))


def test_editing_a_function_changes_its_fingerprint_and_outputs(tmp_path):
    original_fingerprint = load_function_policy(tmp_path, "read_arguments").compute_fingerprint()
    edited_policy = load_function_policy(tmp_path, "read_arguments", FUNCTION_SOURCE.replace("safety=2", "safety=3"))
    assert edited_policy.compute_fingerprint() != original_fingerprint
    assert compute_depot_outputs(edited_policy)[0][1] == 1
