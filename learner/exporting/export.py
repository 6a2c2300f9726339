"""Export of a policy as one dependency-free source file or as an ONNX model, which a simulator can embed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.field_documentation import FieldDocumentation
from ..policies import Constant, Policy
from ..policies.composite import convert_to_rule_list
from ..policies.serialization import deserialize_policy, serialize_policy
from .ir.program import PolicyProgram
from .ir.rule_function import build_rule_function
from .languages.base import CodeGenerator
from .languages.c import CGenerator
from .languages.java import JavaGenerator
from .languages.javascript import EsModuleGenerator, JavaScriptGenerator
from .languages.python import PythonGenerator
from .languages.rule_functions import (
    EsModuleRuleGenerator,
    JavaRuleGenerator,
    JavaScriptRuleGenerator,
    PythonRuleGenerator,
    RuleFunctionGenerator,
)

ONNX_SUFFIX = ".onnx"
GENERATORS_BY_SUFFIX: dict[str, tuple[type[CodeGenerator], type[RuleFunctionGenerator] | None]] = {
    ".c": (CGenerator, None),
    ".h": (CGenerator, None),
    ".py": (PythonGenerator, PythonRuleGenerator),
    ".java": (JavaGenerator, JavaRuleGenerator),
    ".js": (JavaScriptGenerator, JavaScriptRuleGenerator),
    ".mjs": (EsModuleGenerator, EsModuleRuleGenerator),
}
"""For each language, the generator for any policy, and the one that writes a rule list as one function by name."""


def to_source(policy: Policy, file: PurePath | str, doubles: bool | None = None) -> str:
    """Return source code that implements `policy`, with a self-test against turnlink's decisions.

    Args:
        policy: The policy to export.
        file: The name of the target file, which is not written. Its suffix selects the language, and its stem names the
            Java class.
        doubles: Whether the simulator uses float64, which determines how an input that equals a threshold is compared.
            By default, C and the grid world's views use float32 if that is precise enough, and all other exports use
            float64.

    Raises:
        TurnlinkError: If the suffix is unknown, the policy cannot be exported, or `doubles` is False and the policy
            needs float64.
    """
    path = PurePath(file)
    if (suffix := path.suffix.lower()) not in GENERATORS_BY_SUFFIX:
        raise TurnlinkError(
            f"unsupported file extension in {path.name}; expected one of {', '.join(GENERATORS_BY_SUFFIX)} for source "
            f"code, or {ONNX_SUFFIX} for a model (in Python, to_onnx)"
        )
    generator_class, rule_generator_class = GENERATORS_BY_SUFFIX[suffix]
    defaults_to_float32 = generator_class is CGenerator or policy.signature.view not in (None, "features")
    with _report_deep_nesting(path.name):
        program = _build_program(policy, doubles, defaults_to_float32)
        if rule_generator_class and (rule_function := build_rule_function(program)):
            lines = rule_generator_class(program, path.stem, rule_function).emit_file()
        else:
            lines = generator_class(program, path.stem).emit_file()
    return "\n".join(line.rstrip() for line in lines) + "\n"


def to_c(policy: Policy) -> str:
    """Return C89 source code that implements `policy`."""
    return to_source(policy, "policy.c")


def to_onnx(policy: Policy, doubles: bool | None = None, meanings: Mapping[str, FieldDocumentation] = {}) -> bytes:
    """Return the content of an `.onnx` file that implements `policy`.

    Args:
        policy: A network, a rule list or a constant.
        doubles: Whether the inputs and outputs are float64. By default, they are float32 if that is precise enough.
        meanings: The units, meanings and ranges for the metadata, by the name of an input or output, as in
            `Description.meanings`. For an output, the key `parameters.NAME` takes precedence.

    Raises:
        TurnlinkError: If `policy` is of another kind, or `doubles` is False and the policy needs float64.
    """
    from .onnx.model import build_model

    with _report_deep_nesting("an ONNX model"):
        return build_model(_build_program(policy, doubles, defaults_to_float32=True), meanings)


@contextmanager
def _report_deep_nesting(target_name: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise TurnlinkError(
            f"cannot export {target_name}: an expression is nested too deeply; "
            "shorten it, or group its operands with parentheses"
        ) from None


def _build_program(policy: Policy, doubles: bool | None, defaults_to_float32: bool) -> PolicyProgram:
    """Translate the first member of `policy` to the IR, with float64 if `doubles` or its values require that."""
    # The serialization round trip leaves one population member, without exploration.
    inferred_outputs = policy.signature.inferred_outputs
    policy = deserialize_policy(serialize_policy(policy))
    policy.signature = replace(policy.signature, inferred_outputs=inferred_outputs)
    if isinstance(policy, Constant):
        policy = convert_to_rule_list(policy) or policy
    program = PolicyProgram(policy, is_float32=defaults_to_float32 if doubles is None else not doubles)
    if program.builder.is_float32 and program.builder.requires_float64:
        if doubles is False:
            raise TurnlinkError(
                "float32 is not precise enough for this policy's values; export it with --doubles (doubles=True)"
            )
        program = PolicyProgram(policy, is_float32=False)
    return program
