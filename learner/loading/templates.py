"""Users' controllers with tunable numbers, from which a policy can be built for any values of those numbers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...bridge.errors import TurnlinkError, prefix_errors
from ...bridge.protocol.description import Description, Parameter
from ...bridge.protocol.step_data import Float64Array
from ..policies.base import Policy, Signature
from ..policies.function import FunctionPolicy
from ..policies.rule_list import RuleList
from ..policies.user_function import UserFunction
from .controllers import Controller
from .markers import build_domain, replace_marker_values
from .rule_text import RuleTextParser

type Bounds = Mapping[str, Sequence[float | str]]
"""For each keyword argument: its lower bound, its upper bound, and optionally `integer` and `log`."""

_PROBE_FRACTIONS = (0, 0.382, 0.618, 1)  # of each range; the inner two are unlikely to give integers by chance


class PolicyTemplate(ABC):
    """A controller that is bound to a simulator, and whose numbers can be replaced.

    Attributes:
        numbers: Has an output for each tunable number, whose default is the user's value.
    """

    numbers: Signature

    @abstractmethod
    def build_policy(self, values: Float64Array) -> Policy:
        """Return a population with a member for each row of `values`, indexed [member, number]."""

    @abstractmethod
    def read_values(self, policy: Policy | None) -> Float64Array | None:
        """Return the values from which `build_policy` built `policy`, or None if it has another origin."""


class _RuleTemplate(PolicyTemplate):
    def __init__(self, parser: RuleTextParser, signature: Signature) -> None:
        self._parser = parser
        self._signature = signature
        self.numbers = Signature({marker.name: marker.domain for marker in parser.markers})
        for index, (name, domain) in enumerate(self.numbers.outputs.items()):
            values = np.tile(self.numbers.defaults, (len(_PROBE_FRACTIONS), 1))
            values[:, index] = domain.denormalize_values(np.array(_PROBE_FRACTIONS))
            try:
                self.build_policy(values)
            except TurnlinkError as error:
                raise TurnlinkError(
                    f"{error}; narrow the bounds of the tuned number ({name}), or add `integer` after them"
                ) from None

    def _format_text(self, values: Float64Array) -> str:
        values_by_name = dict(zip(self.numbers.outputs, values.tolist(), strict=True))
        return replace_marker_values(self._parser.text, self._parser.markers, values_by_name)

    def build_policy(self, values: Float64Array) -> Policy:
        texts = list(map(self._format_text, values))
        policies = [RuleTextParser(text).build_policy(self._signature) for text in texts]
        members = [policy.rules for policy in policies]
        source_text = texts[0] if len(texts) == 1 else None
        return RuleList(policies[0].signature, members, policies[0].requires_float64, source_text)

    def read_values(self, policy: Policy | None) -> Float64Array | None:
        if not (isinstance(policy, RuleList) and policy.source_text):
            return None
        values = {marker.name: marker.domain.default for marker in RuleTextParser(policy.source_text).markers}
        return np.array(list(values.values())) if list(values) == list(self.numbers.outputs) else None


class _FunctionTemplate(PolicyTemplate):
    def __init__(self, function: UserFunction, signature: Signature, domains: dict[str, Parameter]) -> None:
        self._function = function
        # A tuned argument takes precedence over an input of the same name.
        self._signature = replace(signature, inputs=tuple(name for name in signature.inputs if name not in domains))
        self.numbers = Signature(domains)

    def build_policy(self, values: Float64Array) -> Policy:
        domains = self.numbers.outputs.items()
        arguments = [
            {name: int(value) if domain.whole else value for (name, domain), value in zip(domains, row, strict=True)}
            for row in values.tolist()
        ]
        return FunctionPolicy(self._signature, self._function.reference, self._function, arguments)

    def read_values(self, policy: Policy | None) -> Float64Array | None:
        if isinstance(policy, FunctionPolicy) and list(policy.arguments[0]) == list(self.numbers.outputs):
            return np.array(list(policy.arguments[0].values()), np.float64)
        return None


def _build_argument_domains(function: UserFunction, bounds: Bounds) -> dict[str, Parameter]:
    if not bounds:
        raise TurnlinkError("a Python function requires `bounds`, such as {start_level: [10, 25]}")
    domains = {}
    for name, entry in bounds.items():
        with prefix_errors(f"bounds.{name}"):
            match entry:
                case [int() | float() as low, int() | float() as high, *flags]:
                    domains[name] = build_domain(function.get_numeric_default(name), low, high, list(map(str, flags)))
                case _:
                    raise TurnlinkError(f"expected [LOW, HIGH], optionally followed by integer or log, got {entry}")
    return domains


def load_template(reference: str, bounds: Bounds, signature: Signature, description: Description) -> PolicyTemplate:
    """Load the typed rules or the `file.py:function` at `reference`, for a learner with `signature`.

    Raises:
        TurnlinkError: If the controller has no tunable number, or if its numbers allow an invalid parameter value.
    """
    controller = Controller(reference)
    policy = controller.build_policy_for_simulator(description, tuple(signature.outputs), signature.view)
    with prefix_errors(reference):
        if isinstance(controller.source, UserFunction):
            domains = _build_argument_domains(controller.source, bounds)
            return _FunctionTemplate(controller.source, policy.signature, domains)
        if not isinstance(controller.source, RuleTextParser):
            raise TurnlinkError("a policy file cannot be tuned; expected typed rules (.txt) or FILE.py:FUNCTION")
        if bounds:
            raise TurnlinkError("`bounds` applies only to a Python function; in rules, write tune(VALUE, LOW, HIGH)")
        if not controller.source.markers:
            raise TurnlinkError("the rules have no number to tune; mark one as tune(VALUE, LOW, HIGH)")
        return _RuleTemplate(controller.source, policy.signature)
