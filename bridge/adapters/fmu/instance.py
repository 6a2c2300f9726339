"""One simulation of an FMU, in this process or in a new one."""

import contextlib
import multiprocessing
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fmpy.fmi1 import FMICallException
from fmpy.fmi2 import fmi2Discard, fmi2Fatal, fmi2LastSuccessfulTime, fmi2Terminated, fmi2Warning
from fmpy.simulation import instantiate_fmu

from ...errors import TurnlinkError
from .variables import Variable

_MAX_LOG_MESSAGES = 5


@dataclass(frozen=True)
class SimulationConfig:
    """The settings of one simulation.

    Attributes:
        directory: The extracted FMU.
        model_description: FMPy's model description.
        variables: The variables that are read or set, by name.
        sampled_names: The variables that each `Sample` contains.
        start_values: The values to set before the simulation starts, by name.
    """

    directory: Path
    model_description: Any
    variables: Mapping[str, Variable]
    sampled_names: list[str]
    start_values: Mapping[str, Any]
    start_time: float
    step_size: float
    step_count: int
    tolerance: float | None

    def get_time(self, step_index: int) -> float:
        return self.start_time + step_index * self.step_size


class Sample(NamedTuple):
    """The `values` of variables at `time`, and whether the FMU has terminated the simulation."""

    time: float
    values: dict[str, float]
    is_terminated: bool = False


Simulation = Generator[Sample, Mapping[str, float], None]
"""A generator that yields a sample after initialization and after each step, and is sent the inputs for each step."""


class _Instance:
    """An instance of an FMU, with one interface for FMI 2 and 3."""

    def __init__(self, config: SimulationConfig) -> None:
        self._config = config
        self._is_fmi2 = config.model_description.fmiVersion.startswith("2")
        self._assigned_arrays: dict[tuple[str, int], list[Any]] = {}
        self.log_messages: deque[str] = deque(maxlen=_MAX_LOG_MESSAGES)
        self.time = config.start_time
        try:
            self.fmu = instantiate_fmu(
                str(config.directory), config.model_description, "CoSimulation", logger=self._store_log_message
            )
        except Exception as error:  # FMPy raises the base class
            raise TurnlinkError(" ".join([f"the FMU cannot be instantiated: {error}", *self.log_messages])) from None
        self._sampled_groups = self._group_by_accessor(config.sampled_names)

    def _store_log_message(self, *arguments: Any) -> None:
        """Receive a message from the FMU. The callbacks of FMI 2 and 3 end in the same three `arguments`."""
        status, _, message = arguments[-3:]
        if status >= fmi2Warning and message:
            self.log_messages.append(message.decode(errors="replace").strip())

    def _group_by_accessor(self, names: Iterable[str]) -> dict[str, list[Variable]]:
        """Group variables by the type in the name of FMPy's methods for them, such as `getReal`."""
        enumeration_type = "Integer" if self._is_fmi2 else "Int64"
        groups = defaultdict(list)
        for variable in (self._config.variables[name] for name in names):
            groups[enumeration_type if variable.type_name == "Enumeration" else variable.type_name].append(variable)
        return groups

    def set_values(self, values: Mapping[str, Any]) -> None:
        """Set variables by name. FMI sets whole arrays, so their other elements get their last assigned values."""
        for type_name, variables in self._group_by_accessor(values).items():
            arrays = {}
            for variable in variables:
                reference, value = variable.value_reference, values[variable.name]
                array = self._assigned_arrays.setdefault((type_name, reference), list(variable.start_values))
                array[variable.index] = round(value) if variable.is_numeric and not variable.is_float else value
                arrays[reference] = array
            getattr(self.fmu, f"set{type_name}")(list(arrays), [value for array in arrays.values() for value in array])

    def read_sample(self, is_terminated: bool = False) -> Sample:
        values = {}
        for type_name, variables in self._sampled_groups.items():
            offsets: dict[int, int] = {}
            value_count = 0
            for variable in variables:
                if variable.value_reference not in offsets:
                    offsets[variable.value_reference] = value_count
                    value_count += len(variable.start_values)
            flat_values = getattr(self.fmu, f"get{type_name}")(list(offsets), *([] if self._is_fmi2 else [value_count]))
            for variable in variables:
                value = flat_values[offsets[variable.value_reference] + variable.index]
                values[variable.name] = float(value != 0 if type_name == "Boolean" else value)
        return Sample(self.time, values, is_terminated)

    def initialize_model(self) -> None:
        config = self._config
        experiment = {"tolerance": config.tolerance, "startTime": self.time}
        experiment["stopTime"] = config.get_time(config.step_count)
        inputs = {
            name: value for name, value in config.start_values.items() if config.variables[name].causality == "input"
        }
        self.set_values({name: value for name, value in config.start_values.items() if name not in inputs})
        if self._is_fmi2:
            self.fmu.setupExperiment(**experiment)
        self.fmu.enterInitializationMode(**({} if self._is_fmi2 else experiment))
        self.set_values(inputs)  # FMI 2 does not allow this earlier
        self.fmu.exitInitializationMode()

    def advance_time(self, target_time: float) -> bool:
        """Simulate until `target_time`, and return whether the FMU has terminated the simulation."""
        is_terminated = False
        try:
            result = self.fmu.doStep(self.time, target_time - self.time)
        except FMICallException as error:
            if not (self._is_fmi2 and error.status == fmi2Discard and self._has_fmi2_terminated()):
                raise
            is_terminated, target_time = True, self.fmu.getRealStatus(fmi2LastSuccessfulTime)
        else:
            if not self._is_fmi2:
                _, is_terminated, _, last_successful_time = result
                if is_terminated and self.time < last_successful_time < target_time:
                    target_time = last_successful_time
        self.time = target_time
        return is_terminated

    def _has_fmi2_terminated(self) -> bool:
        try:
            return bool(self.fmu.getBooleanStatus(fmi2Terminated))
        except FMICallException:  # the FMU does not provide this status
            return False


def run_simulation(config: SimulationConfig) -> Simulation:
    """Simulate a new instance of the FMU. Closing the generator frees the instance.

    Raises:
        TurnlinkError: If the FMU cannot be instantiated, reports an error or discards a step.
    """
    instance = _Instance(config)
    is_fatal = False
    try:
        instance.initialize_model()
        sample = instance.read_sample()
        with contextlib.suppress(GeneratorExit):
            for step_index in range(config.step_count):
                instance.set_values((yield sample))
                sample = instance.read_sample(instance.advance_time(config.get_time(step_index + 1)))
            yield sample
        if not sample.is_terminated:
            instance.fmu.terminate()
    except FMICallException as error:
        is_fatal = error.status == fmi2Fatal  # after which FMI allows no further call
        message = " ".join([f"the FMU failed at time {instance.time:.15g}: {error}", *instance.log_messages])
        raise TurnlinkError(message) from None
    finally:
        if not is_fatal:
            instance.fmu.freeInstance()


def run_simulation_in_subprocess(config: SimulationConfig) -> Simulation:
    """Run `run_simulation` in a new process, for an FMU whose global state outlives its instance."""
    context: Any = multiprocessing.get_context("spawn")
    if "forkserver" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
    connection, child_connection = context.Pipe()
    process = context.Process(target=_serve_simulation, args=(config, child_connection))
    with child_connection:
        process.start()
    try:
        while isinstance(reply := connection.recv(), Sample):
            connection.send((yield reply))
        raise reply
    except (EOFError, ConnectionError):
        process.join()
        raise TurnlinkError(f"the FMU's process exited with the status {process.exitcode}") from None
    finally:
        connection.close()
        process.join()


def _serve_simulation(config: SimulationConfig, connection: Any) -> None:
    """Send each sample, or the error, over `connection`, until the parent process closes it."""
    with contextlib.suppress(EOFError, ConnectionError), contextlib.closing(run_simulation(config)) as simulation:
        try:
            connection.send(next(simulation))
            while True:
                connection.send(simulation.send(connection.recv()))
        except TurnlinkError as error:
            connection.send(error)
