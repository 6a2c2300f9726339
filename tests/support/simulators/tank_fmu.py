"""The source of an FMI 3 FMU with every supported variable type. Its level rises at a constant rate in each step."""

import os
from enum import Enum

import numpy as np
import pythonfmu3 as fmi
from pythonfmu3 import Fmi3Causality as Causality
from pythonfmu3 import Fmi3Slave
from pythonfmu3 import Fmi3Variability as Variability


class Mode(Enum):
    fill = 1
    drain = -1


class Enumeration(fmi.Enumeration):
    """An enumeration with the attributes that PythonFMU3 0.3.4 reads but does not define."""

    dimensions = ()

    def size(self, variables):
        return 1


class Tank(Fmi3Slave):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.description = "A tank"
        self.default_experiment = fmi.DefaultExperiment(start_time=0, stop_time=4, step_size=1)
        self.flow, self.pumps, self.is_open, self.mode = 1.0, 1, True, 1
        self.leaks = np.array([0.0, 0.0])
        self.capacity, self.failure_time, self.crash_time, self.noise_seed = 100.0, 1e9, 1e9, 0
        self.is_doubled, self.initial_mode, self.label = False, 1, "a"
        self.level = 0.0
        # The environment outlives both the instance and the FMU's library.
        self.instance_count = int(os.environ.get("TANK_INSTANCE_COUNT", 0)) + 1
        os.environ["TANK_INSTANCE_COUNT"] = str(self.instance_count)
        mode_type = fmi.EnumerationType("Mode", Mode)
        discrete_input = {"causality": Causality.input, "variability": Variability.discrete}
        parameter = {"causality": Causality.parameter, "variability": Variability.fixed}
        discrete_output = {"causality": Causality.output, "variability": Variability.discrete}
        flow_type = fmi.Float64Type("Flow", unit="m3/s", min=0, max=2)
        self.register_variable(fmi.Float64("flow", causality=Causality.input, description="Inflow"), var_type=flow_type)
        self.register_variable(Enumeration("mode", **discrete_input), var_type=mode_type)
        self.register_variable(Enumeration("initial_mode", **parameter), var_type=mode_type)
        self.register_variable(
            Enumeration("last_mode", getter=lambda: self.mode * self.initial_mode, **discrete_output),
            var_type=mode_type,
        )
        for variable in (
            fmi.Int32("pumps", **discrete_input),
            fmi.Boolean("is_open", **discrete_input),
            fmi.Float64(
                "leaks",
                causality=Causality.input,
                dimensions=[fmi.Dimension(start="2")],
                setter=lambda values: np.copyto(self.leaks, values),
            ),
            *(fmi.Float64(name, **parameter) for name in ("capacity", "failure_time", "crash_time")),
            fmi.Int32("noise_seed", **parameter),
            fmi.Boolean("is_doubled", **parameter),
            fmi.String("label", **parameter),
            fmi.Float64("level", causality=Causality.output, unit="m3", description="Stored volume"),
            fmi.Int32("instance_count", **discrete_output),
            fmi.Int32("id", getter=lambda: len(self.label), **discrete_output),
        ):
            self.register_variable(variable)

    def do_step(self, current_time, step_size):
        if current_time >= self.crash_time:
            os._exit(7)
        if current_time >= self.failure_time:
            self.log("the solver diverged", fmi.Fmi3Status.error)
            return fmi.Fmi3StepResult(status=fmi.Fmi3Status.error)
        inflow = self.flow * self.pumps * self.is_open * self.mode * (1 + self.is_doubled)
        self.level += step_size * (inflow - self.leaks[0] - 10 * self.leaks[1])
        return fmi.Fmi3StepResult(terminateSimulation=bool(self.level >= self.capacity))
