"""Users' Python functions, and the references to them that policy files store.

A reference identifies a function by its name and a digest, and contains no path. It resolves only to a function that
the user has named in this process, so a policy file can never cause other code to run.
"""

import hashlib
import inspect
import numbers
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

from ...bridge.errors import TurnlinkError, format_suggestion
from ...common.plugins import format_user_traceback, split_reference
from ...common.script_files import collect_local_imports, run_script

INPUT_DICT_ARGUMENT = "inputs"
"""A function whose first and only required parameter has this name receives all inputs in one dictionary."""

_trusted_functions: dict[tuple[Path, str], None] = {}
"""The path and name of each function that the user has named, with the most recent last."""


def trust_function(reference: str) -> None:
    """Let saved policies call the function `file.py:function`. Any other kind of `reference` is ignored.

    `reference` must come from the user or from a study, never from a policy file.
    """
    file_name, function_name = split_reference(reference)
    if function_name:
        key = Path(file_name).absolute(), function_name
        _trusted_functions.pop(key, None)
        _trusted_functions[key] = None


class FunctionReference(NamedTuple):
    """The identity of a user's function, independent of its location.

    Attributes:
        file_name: The base name of its file, used only in messages.
        function_name: Its name in that file.
        digest: The SHA-256 digest of that file, the local modules that it imports and the local data that it loads.
    """

    file_name: str
    function_name: str
    digest: str

    def __str__(self) -> str:
        return f"{self.file_name}:{self.function_name}"

    def to_dict(self) -> dict[str, Any]:
        return {"file": self.file_name, "name": self.function_name, "sha256": self.digest}

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        match data:
            case {"file": str(file_name), "name": str(function_name), "sha256": str(digest), **extra} if not extra:
                return cls(file_name, function_name, digest)
        raise ValueError(f"function must have exactly the strings file, name and sha256, not {data!r}")

    def load_function(self) -> UserFunction:
        """Load the trusted function that has this name and digest. Raise TurnlinkError if there is none."""
        errors = []
        for path, function_name in reversed(list(_trusted_functions)):
            if function_name != self.function_name:
                continue
            try:
                function = UserFunction(path, function_name)
                if function.reference.digest == self.digest:
                    return function
                cause = f"{path}, or a file that it loads, has changed since the policy was saved"
                cause += "; restore that version or train again"
            except TurnlinkError as error:
                cause = str(error)
            if path.name == self.file_name:
                errors.append(cause)
        errors.append(
            "a policy file cannot run code by itself; if you trust that function, "
            f"list it in the study's `baselines` or pass `--controller {self}` (`controller` in `load_policy`)"
        )
        raise TurnlinkError(f"the policy calls the Python function {self}, but {errors[0]}")


def _hash_files(paths: list[Path]) -> str:
    """Return one digest of the files' contents. Line endings are ignored, because a checkout may convert them."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).digest())
    return digest.hexdigest()


class UserFunction:
    """A function loaded from a user's Python file. The constructor executes the file.

    Args:
        path: The path of the Python file.
        function_name: The name of a function that the file defines.
    """

    def __init__(self, path: Path, function_name: str) -> None:
        if not path.is_file():
            raise TurnlinkError(f"controller file not found: {path}")
        if (directory := str(path.resolve().parent)) not in sys.path:
            sys.path.append(directory)
        try:
            namespace, data_paths = run_script(path)
        except Exception as error:
            raise TurnlinkError(f"{path} cannot be imported:{format_user_traceback(error)}") from error
        if not callable(namespace.get(function_name)):
            function_names = [key for key, value in namespace.items() if inspect.isfunction(value)]
            raise TurnlinkError(
                f"{path} has no function {function_name!r}; {format_suggestion(function_name, function_names)}"
            )
        digest = _hash_files([*collect_local_imports(path), *data_paths])
        self.reference = FunctionReference(path.name, function_name, digest)
        self.function: Callable[..., Any] = namespace[function_name]
        self._parameters = inspect.signature(self.function).parameters
        parameters = list(self._parameters.values())
        self.accepts_input_dict = (
            list(self._parameters)[:1] == [INPUT_DICT_ARGUMENT]
            and all(parameter.default is not parameter.empty for parameter in parameters[1:])
            and not self._accepts_kwargs()
        )

    def get_numeric_default(self, argument_name: str) -> float:
        """Return the default value of a keyword argument. Raise TurnlinkError unless it is a number."""
        parameter = self._parameters.get(argument_name)
        if parameter is None or parameter.kind == parameter.POSITIONAL_ONLY:
            suggestion = format_suggestion(argument_name, self._parameters)
            raise TurnlinkError(f"the function has no keyword argument {argument_name!r}; {suggestion}")
        if not isinstance(parameter.default, numbers.Real):
            raise TurnlinkError(f"the argument {argument_name} must have a number as its default, from which to start")
        return float(parameter.default)

    def _accepts_kwargs(self) -> bool:
        return any(parameter.kind == parameter.VAR_KEYWORD for parameter in self._parameters.values())

    def select_inputs(self, available_input_names: tuple[str, ...]) -> tuple[str, ...]:
        """Return the names of the inputs that the function takes.

        A parameter with a default value is an input only if it is in `available_input_names`. A function that takes
        `**kwargs` or the input dictionary receives all of `available_input_names`.
        """
        if self.accepts_input_dict:
            return available_input_names
        named_inputs = [
            name
            for name, parameter in self._parameters.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and (parameter.default is parameter.empty or name in available_input_names)
        ]
        return tuple(dict.fromkeys([*named_inputs, *available_input_names] if self._accepts_kwargs() else named_inputs))
