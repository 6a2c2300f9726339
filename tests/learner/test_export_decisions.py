"""Exported policies against the live policy, with empty masks, at thresholds, and for long expressions."""

import itertools
import math
import re
import runpy
import sys
from decimal import Decimal

import numpy as np
import pytest

from tests.support.export_policies import make_policies
from tests.support.onnx_models import run_model
from tests.support.policies import load_rule_text
from tests.support.toolchains import (
    C_BUILD_OPTIONS,
    SELF_TEST_SUCCESS,
    run_c_source,
    run_command,
    run_self_tests,
)
from turnlink.bridge import Parameter, TurnlinkError
from turnlink.bridge.expressions import Expression
from turnlink.learner import Condition, Rule, RuleList, Signature, to_onnx, to_source
from turnlink.learner.policies.rule_list import evaluate_rule_expression

SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 1e308, -1e308, math.inf, -math.inf, math.nan]


def export_to_python(directory, policy):
    (directory / "policy.py").write_text(to_source(policy, "policy.py"))
    return runpy.run_path(str(directory / "policy.py"))


def make_threshold_policy(condition, input_names=("x",)):
    signature = Signature({"y": Parameter(0, 0, 1)}, "features", input_names)
    return RuleList(signature, [[Rule((condition,), (1,)), Rule((), (0,))]], requires_float64=True)


def compute_live_values(text, operands):
    return evaluate_rule_expression(Expression(text), dict(zip("xy", np.transpose(operands), strict=True)))


def test_empty_mask_gives_the_default(tmp_path):
    signature = Signature({"gear": Parameter(1, 0, 5, choices=(0, 1, 5))}, "features", ("x",))
    policy = load_rule_text(tmp_path, "IF x > 0 THEN gear = 5\nOTHERWISE gear = 0", signature)
    assert export_to_python(tmp_path, policy)["decide"]({"x": 1}, {"gear": []}) == {"gear": 1}


@pytest.mark.slow
def test_empty_mask_gives_the_default_for_every_policy_kind(tmp_path):
    for policy_name, policy in make_policies(tmp_path).items():
        defaults = {name: output.default for name, output in policy.signature.outputs.items() if output.choices}
        if defaults and not policy.signature.inferred_outputs:
            module = export_to_python(tmp_path, policy)
            decide = module["Agent"]().decide if "Agent" in module else module["decide"]
            outputs = decide(dict.fromkeys(module["INPUT_NAMES"], 0.9), dict.fromkeys(defaults, ()))
            assert {name: outputs[name] for name in defaults} == defaults, policy_name


def test_self_test_detects_a_wrong_choice_for_an_empty_mask(tmp_path):
    source = to_source(load_rule_text(tmp_path, "IF life > 0 THEN mode = 2\nOTHERWISE mode = 1"), "policy.py")
    (tmp_path / "policy.py").write_text(source.replace("value == DEFAULTS[index]", "value == 1"))
    run_command(tmp_path, sys.executable, "policy.py", expected_status=1)


@pytest.mark.slow
def test_self_test_detects_a_rounding_error_at_an_expression_threshold(tmp_path):
    source = to_source(make_threshold_policy(Expression("x ** 1.5 >= 27")), "policy.py")
    (tmp_path / "policy.py").write_text(source.replace("return sign * compute", "return (1 - 2e-16) * sign * compute"))
    run_command(tmp_path, sys.executable, "policy.py", expected_status=1)


@pytest.mark.slow
def test_power_is_correctly_rounded():
    rng = np.random.default_rng(0)
    operands = [
        *zip(10 ** rng.uniform(-30, 30, 1000), rng.uniform(-10, 10, 1000), strict=True),
        *zip(rng.uniform(0.999, 1.001, 200), rng.uniform(-1e5, 1e5, 200), strict=True),
        *((float(root**4), exponent / 4) for root in range(1, 30) for exponent in range(-6, 8)),
    ]
    expected = [float(Decimal(x) ** Decimal(y)) for x, y in operands]
    assert compute_live_values("x ** y", operands).tolist() == expected


@pytest.mark.slow
def test_power_has_the_special_cases_of_c99():
    operands = list(itertools.product(SPECIAL_VALUES, repeat=2))
    with np.errstate(all="ignore"):
        expected = np.float_power(*np.transpose(operands))
    np.testing.assert_array_max_ulp(compute_live_values("x ** y", operands), expected, 1)


def run_exported_expressions(directory, suffix, texts, operands, *c_options):
    """Return the exported value of each of `texts` for each (x, y) of `operands`, indexed [expression, operands]."""
    outputs = {f"z{index}": Parameter(-7, -1e38, 1e38) for index in range(len(texts))}
    policy = RuleList(Signature(outputs, "features", ("x", "y")), [[Rule((), tuple(map(Expression, texts)))]], True)
    if suffix == "onnx":
        return np.array(list(run_model(to_onnx(policy), dict(zip("xy", np.transpose(operands), strict=True))).values()))
    source = to_source(policy, f"Policy.{suffix}")
    (directory / f"Policy.{suffix}").write_text(source)
    lines = (f"{float(x)} {float(y)}".replace("inf", "Infinity").replace("nan", "NaN") for x, y in operands)
    (directory / "operands.txt").write_text("\n".join(lines))
    if suffix == "c":
        main_source = """#include <stdio.h>
            int main(void) {
                double inputs[2], outputs[TURNLINK_OUTPUTS];
                FILE *file = fopen("operands.txt", "r");
                int i;
                while (fscanf(file, "%lf %lf", inputs, inputs + 1) == 2) {
                    turnlink_policy(inputs, outputs);
                    for (i = 0; i < TURNLINK_OUTPUTS; i++) printf("%.17g ", outputs[i]);
                }
                return 0;
            }\n"""
        output = run_c_source(directory, source + main_source, *c_options)
    elif suffix == "java":
        (directory / "Main.java").write_text("""class Main { public static void main(String[] args) throws Exception {
            for (String line : java.nio.file.Files.readAllLines(java.nio.file.Path.of("operands.txt"))) {
                Double x = Double.valueOf(line.split(" ")[0]), y = Double.valueOf(line.split(" ")[1]);
                Policy.decide(java.util.Map.of("x", x, "y", y)).values().forEach(System.out::println);
            } } }""")
        run_command(directory, "javac", "Main.java")
        output = run_command(directory, "java", "Main")
    elif suffix == "js":
        script = """for (const line of require("fs").readFileSync("operands.txt", "utf8").split("\\n")) {
            const [x, y] = line.split(" ").map(Number);
            console.log(Object.values(require("./Policy.js").decide({x, y})).join(" "));
        }"""
        output = run_command(directory, "node", "-e", script)
    else:
        script = """import Policy\nfor line in open("operands.txt"):
            print(*Policy.decide(dict(zip("xy", line.split()))).values())"""
        output = run_command(directory, sys.executable, "-c", script)
    return np.array(output.split(), float).reshape(len(operands), -1).T


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "c_options"),
    [("py", []), ("js", []), ("java", []), ("onnx", []), *(("c", options) for options in C_BUILD_OPTIONS[:2])],
)
def test_exported_functions_equal_the_live_ones_in_every_bit(tmp_path, suffix, c_options):
    rng = np.random.default_rng(0)
    operands = [
        *itertools.product(SPECIAL_VALUES, repeat=2),
        *zip(rng.uniform(0, 100, 1000), rng.uniform(-8, 8, 1000), strict=True),
        *((square * (1 + step * 2.0**-53), 1.5) for square in (1, 4, 9) for step in range(-6, 7)),
        (1.79e308, 0.1),
        (5e-324, 0.1),
    ]
    texts = ["x ** y", "x ** 7", "x ** -0.5", "sqrt(x)", "1 / sqrt(x)", "1 / abs(x)", "1 / min(x, y)", "1 / max(x, y)"]
    texts += ["1 / x * y", "x ** 2 + 0 * y"]
    expected = np.nan_to_num([compute_live_values(text, operands).clip(-1e38, 1e38) for text in texts], nan=-7)
    np.testing.assert_array_equal(run_exported_expressions(tmp_path, suffix, texts, operands, *c_options), expected)


@pytest.mark.slow
@pytest.mark.parametrize("c_options", C_BUILD_OPTIONS)
def test_c_meets_a_threshold_that_a_power_equals(tmp_path, c_options):
    operands = [(9, 27), (np.nextafter(9, 0), 27), (25, 125), (100, 1000), (0.25, 0.125)]
    outputs = run_exported_expressions(tmp_path, "c", ["x ** 1.5 >= y"], operands, *c_options)
    assert outputs.tolist() == [[1, 0, 1, 1, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["c", "py"])
def test_long_expressions_are_exported(tmp_path, suffix):
    input_names = tuple(f"x{index}" for index in range(250))
    policies = {
        "product": make_threshold_policy(Expression("*".join(["x"] * 190) + " > 2")),
        "longer_product": make_threshold_policy(Expression("*".join(["x"] * 300) + " > 2")),
        "minimum": make_threshold_policy(Expression(f"min({', '.join(['x'] * 300)}) > 2")),
        "sum": make_threshold_policy(Condition(tuple((name, 0.3) for name in input_names), ">", 2), input_names),
    }
    for name, policy in policies.items():
        path = tmp_path / f"{name}_policy.{suffix}"
        path.write_text(to_source(policy, path))
        if suffix == "c":
            assert run_c_source(tmp_path, path.read_text(), "-DTURNLINK_SELF_TEST") == SELF_TEST_SUCCESS
    if suffix != "c":
        assert list(run_self_tests(tmp_path, suffix).values()) == ["0 mismatches"] * len(policies)


def test_expression_beyond_the_recursion_limit_is_rejected():
    policy = make_threshold_policy(Expression("not " * 190 + "x * x"))
    recursion_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(500)
    try:
        with pytest.raises(
            TurnlinkError, match=re.escape("cannot export policy.c: an expression is nested too deeply")
        ):
            to_source(policy, "policy.c")
    finally:
        sys.setrecursionlimit(recursion_limit)
