"""Loading of user-supplied controllers: text rules, policy files and Python functions."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...bridge.errors import TurnlinkError, format_suggestion, prefix_errors
from ...bridge.protocol.description import Description
from ...common import plugins
from ..policies.base import PREVIOUS_PREFIX, Policy, Signature
from ..policies.function import FunctionPolicy
from ..policies.input_encoding import InputEncoder
from ..policies.rule_list import RuleList
from ..policies.user_function import UserFunction, trust_function
from ..rollout.input_builder import FACTOR_PREFIX
from ..training.arena import build_signature
from ..views import get_default_view_name
from .policy_files import load_policy, read_rule_text
from .rule_text import RuleTextParser, format_policy


def get_controller_path(reference: Path | str) -> Path:
    """Return the path in `reference`, without the `:function` suffix of `file.py:function`."""
    return Path(plugins.split_reference(str(reference))[0])


class Controller:
    """A user-supplied controller that is not yet bound to a simulator.

    The constructor reads the file, so that an invalid file is rejected before any simulator starts. Rules and functions
    become a policy once their inputs and outputs are known. Saved policies may call a function that is named here.

    Args:
        reference: The path of a rule file (`.txt`) or a policy file, or `file.py:function`.

    Attributes:
        source: The loaded policy, the parser of the rules, or the function.
    """

    def __init__(self, reference: Path | str) -> None:
        self.reference = str(reference)
        path = get_controller_path(reference)
        self.source: Policy | RuleTextParser | UserFunction
        if path.suffix == ".py":
            if path == Path(reference):
                raise TurnlinkError(f"missing function name after {path}; expected {path}:FUNCTION")
            self.source = UserFunction(path, plugins.split_reference(self.reference)[1])
            trust_function(self.reference)
        elif path.suffix.lower() == ".txt":
            self.source = read_rule_text(path)
        else:
            self.source = load_policy(path)

    def build_policy(self, target_signature: Signature | None = None) -> Policy:
        """Return the controller as a policy. A policy file is returned unchanged.

        Args:
            target_signature: The view and the available inputs and outputs. If None, rules must define their own
                signature, and a Python function is rejected.

        Raises:
            TurnlinkError: If the controller is invalid, or uses an input or output that is not available.
        """
        if isinstance(self.source, Policy):
            return self.source
        with prefix_errors(self.reference):
            if isinstance(self.source, RuleTextParser):
                policy: Policy = self.source.build_policy(target_signature)
            elif target_signature is None:
                raise TurnlinkError(
                    "a Python function cannot be loaded without a simulator; convert it with `turnlink extract`"
                )
            else:
                policy = FunctionPolicy.from_function(self.source, target_signature)
            if target_signature and target_signature.view == policy.signature.view:
                _validate_input_names(policy.signature.inputs, target_signature)
        return policy

    def format_text(self) -> str:
        """Return a human-readable description. For rules, the text is itself a valid rule file."""
        if isinstance(self.source, RuleTextParser):
            return self.source.format_text()
        return format_policy(self.build_policy())

    def build_policy_for_simulator(
        self, description: Description, adapted_parameters: Sequence[str] = (), preferred_view_name: str | None = None
    ) -> Policy:
        """Return the controller as a policy for the first view that provides all its inputs.

        Args:
            description: The simulator's description.
            adapted_parameters: The parameters that a Python function sets, by default all. Unused for rules.
            preferred_view_name: The view to try first, before the simulator's default view and then all others.
        """
        source = self.source
        if isinstance(source, Policy):
            return source
        view_names = [
            preferred_view_name or get_default_view_name(description),
            get_default_view_name(description),
            *plugins.list_plugin_names("view"),
        ]
        if isinstance(source, RuleTextParser):
            view_names = [source.view] if source.view else view_names
            adapted_parameters = ()

        def build_policy_for_view(view_name: str) -> Policy:
            return self.build_policy(
                build_signature(description, tuple(adapted_parameters or description.parameters), view_name)
            )

        for view_name in dict.fromkeys(view_names):
            with suppress(TurnlinkError):
                return build_policy_for_view(view_name)
        # Every view has failed, so raise the error of the preferred view.
        return build_policy_for_view(view_names[0])


def _validate_input_names(input_names: Sequence[str], target_signature: Signature) -> None:
    """Raise TurnlinkError unless each of `input_names` reads a factor, a lag or `target_signature`."""
    for name in InputEncoder(input_names, target_signature.inputs).source_names:
        base_name = re.sub(f"^(?:{PREVIOUS_PREFIX})+", "", name)
        is_lagged = base_name != name and base_name in (*target_signature.inputs, *target_signature.outputs)
        if name not in target_signature.inputs and not is_lagged and not base_name.startswith(FACTOR_PREFIX):
            hint = format_suggestion(name, target_signature.inputs)
            raise TurnlinkError(f"the {target_signature.view} view has no input {name!r}; {hint}")


def load_controller(reference: Path | str, target_signature: Signature | None = None) -> Policy:
    """Load a rule file (`.txt`), a policy file or `file.py:function` as a policy. See `Controller.build_policy`."""
    return Controller(reference).build_policy(target_signature)


def resolve_policy(
    source: Policy | Controller,
    description: Description,
    adapted_parameters: Sequence[str] = (),
    preferred_view_name: str | None = None,
) -> Policy:
    """Return `source` as a policy for the simulator of `description`. See `Controller.build_policy_for_simulator`.

    Typed rules that were loaded without a simulator take its definitions of the outputs that they do not declare.
    """
    if isinstance(source, Controller):
        return source.build_policy_for_simulator(description, adapted_parameters, preferred_view_name)
    signature = source.signature
    if not (isinstance(source, RuleList) and signature.inferred_outputs):
        return source
    outputs = {name: description.parameters.get(name, signature.outputs[name]) for name in signature.inferred_outputs}
    signature = replace(signature, outputs=signature.outputs | outputs, inferred_outputs=())
    try:
        return RuleList(signature, source.members, source.requires_float64, source.source_text)
    except ValueError as error:
        raise TurnlinkError(f"the rules do not suit {description.name}: {error}") from None
