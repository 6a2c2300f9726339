"""Look-up of the units and meanings of a policy's inputs and outputs, which a policy file does not store."""

from contextlib import suppress
from pathlib import Path

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.field_documentation import FieldDocumentation
from ...learner.policies import Signature
from ...learner.policies.input_encoding import InputEncoder
from ..config.study import WORK_DIRECTORY, Study
from ..report.glossary import Glossary


def find_policy_meanings(signature: Signature, policy_path: Path, study: Study | None) -> dict[str, FieldDocumentation]:
    """Return the documentation of the inputs and outputs of `signature`, as the `meanings` argument of `to_onnx`.

    It comes from the simulator of `study`, or else from the finished study whose output directory contains
    `policy_path`. Without either, the result is empty.
    """
    if (glossary := _load_glossary(policy_path, study)) is None:
        return {}
    input_names = InputEncoder(signature.inputs).source_names
    return {name: glossary.describe_input(name, signature.view) for name in input_names} | {
        f"parameters.{name}": glossary.describe_parameter(name) for name in signature.outputs
    }


def _load_glossary(policy_path: Path, study: Study | None) -> Glossary | None:
    if study:
        from ..execution.saved_policies import fetch_description

        return Glossary(study, fetch_description(study))
    if ((output_directory := policy_path.resolve().parent.parent) / WORK_DIRECTORY).is_dir():
        from ..pipeline.result_loading import load_finished_study

        with suppress(TurnlinkError):  # the study has not finished
            return Glossary.from_results(load_finished_study(output_directory))
    return None
