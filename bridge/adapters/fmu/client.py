"""A simulator client that runs each episode on a new instance of an FMU."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import fmpy

from ...client.episode import episodes
from ...errors import TurnlinkError, prefix_errors
from .instance import Sample, SimulationConfig, run_simulation, run_simulation_in_subprocess
from .interface import FmuInterface, FmuOptions
from .variables import read_variables

_MAX_SEED = 2**31 - 1

DecideFunction = Callable[..., Mapping[str, Any]]
"""A function like `Episode.decide`."""


class FmuClient:
    """Runs episodes of the FMU that is extracted in `directory`."""

    def __init__(self, options: FmuOptions, directory: Path, model_description: Any) -> None:
        self.interface = FmuInterface(options, model_description, read_variables(model_description, directory))
        self._directory = directory
        self._model_description = model_description
        is_isolated = options.is_isolated or model_description.coSimulation.canBeInstantiatedOnlyOncePerProcess
        self._run_simulation = run_simulation_in_subprocess if is_isolated else run_simulation

    def run_episodes(self, endpoint: str | None) -> None:
        """Run episodes for the learner at `endpoint`, or at TURNLINK_ENDPOINT, until it stops."""
        for episode in episodes(endpoint, **self.interface.description):
            final_state, outcomes = self.run_episode(episode.seed, episode.factors, episode.decide)
            episode.finish(final_state, **outcomes)

    def run_episode(
        self, seed: int, factors: Mapping[str, Any], decide: DecideFunction
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """Run one episode with the inputs that `decide` returns, and return its final state and its outcomes.

        The reward is the decrease of the value that `total_cost` would have if the episode ended. An episode's rewards
        therefore sum to minus `total_cost`, plus a constant that no decision affects.
        """
        interface = self.interface
        config = self._build_config(seed, factors)
        integrals = dict.fromkeys(interface.integrands, 0.0)
        with closing(self._run_simulation(config)) as simulation:
            sample = next(simulation)
            total_cost = previous_cost = self._compute_final_cost(sample)
            for _ in range(interface.step_count):
                inputs = self._interpolate_series(sample.time)
                if interface.inputs:
                    parameters = decide(**self._build_state(sample, previous_cost - total_cost))
                    inputs |= {name: float(values[0]) for name, values in parameters.items()}
                previous_time, previous_cost = sample.time, total_cost
                sample = simulation.send(inputs)
                if interface.until is not None and interface.until(_get_operands(sample)):
                    sample = sample._replace(is_terminated=True)
                for name, integrand in interface.integrands.items():
                    integrals[name] += float(integrand(_get_operands(sample))) * (sample.time - previous_time)
                total_cost = integrals.get("total_cost", 0.0) + self._compute_final_cost(sample)
                if sample.is_terminated:
                    break
        outcomes = integrals | {name: sample.values[name] for name in interface.outputs}
        outcomes |= {"end_time": sample.time, "terminated": sample.is_terminated, "truncated": not sample.is_terminated}
        outcomes |= {"total_cost": total_cost} if interface.has_cost else {}
        return self._build_state(sample, previous_cost - total_cost), outcomes

    def _build_config(self, seed: int, factors: Mapping[str, Any]) -> SimulationConfig:
        interface = self.interface
        start_time = float(factors.get("start_time", interface.start_time))
        start_values = interface.start_values | self._interpolate_series(start_time)
        start_values |= {name: spec["default"] for name, spec in interface.description["parameters"].items()}
        for name, variable in interface.seed_variables.items():
            low, high = int(max(variable.low, 0)), int(min(variable.high, _MAX_SEED))
            start_values[name] = low + seed % (high - low + 1)
        for name in (name for name in factors if name != "start_time"):
            with prefix_errors(f"factors.{name}"):
                start_values[name] = interface.factors[name].parse_value(str(factors[name]))
        return SimulationConfig(
            directory=self._directory,
            model_description=self._model_description,
            variables={name: interface.variables[name] for name in (*start_values, *interface.sampled_names)},
            sampled_names=interface.sampled_names,
            start_values=start_values,
            start_time=start_time,
            step_size=interface.step_size,
            step_count=interface.step_count,
            tolerance=interface.tolerance,
        )

    def _interpolate_series(self, time: float) -> dict[str, float]:
        return self.interface.series.interpolate_values(time) if self.interface.series else {}

    def _compute_final_cost(self, sample: Sample) -> float:
        final_cost = self.interface.final_cost
        return 0.0 if final_cost is None else float(final_cost(_get_operands(sample)))

    def _build_state(self, sample: Sample, reward: float) -> dict[str, Any]:
        interface = self.interface
        state: dict[str, Any] = {name: sample.values[name] for name in interface.outputs}
        state |= self._interpolate_series(sample.time)
        for name in interface.description["categories"]:
            items = interface.variables[name].items
            item_name = next((item_name for item_name, value in items.items() if value == state[name]), None)
            if item_name is None:
                raise TurnlinkError(f"{name} is {state[name]:g} at time {sample.time:.15g}; expected one of {items}")
            state[name] = item_name
        return state | {"time": sample.time} | ({"reward": reward} if interface.has_cost else {})


def _get_operands(sample: Sample) -> dict[str, float]:
    return sample.values | {"time": sample.time, "terminated": sample.is_terminated}


@contextmanager
def open_client(options: FmuOptions) -> Iterator[FmuClient]:
    """Extract the FMU to a temporary directory, and yield its client.

    Raises:
        TurnlinkError: If the file is not a co-simulation FMU for this platform, or `options` do not fit it.
    """
    # The learner deletes its scratch directory even if this process is killed.
    scratch_directory = os.environ.get("TURNLINK_SCRATCH_DIRECTORY")
    with tempfile.TemporaryDirectory(prefix="fmu-", dir=scratch_directory, ignore_cleanup_errors=True) as directory:
        with prefix_errors(str(options.path)):
            model_description = _extract_fmu(options.path, directory)
        yield FmuClient(options, Path(directory).resolve(), model_description)


def _extract_fmu(path: Path, directory: str) -> Any:
    """Extract the FMU at `path` to `directory`, check that it can run here, and return its model description."""
    try:
        fmpy.extract(path, directory)
        # Many FMUs that run correctly violate the schema in some detail.
        model_description = fmpy.read_model_description(path, validate=False)
    except Exception as error:  # FMPy raises the base class
        raise TurnlinkError(f"cannot be read as an FMU: {error}") from None
    if model_description.fmiVersion.startswith("1"):
        raise TurnlinkError("FMI 1 is not supported; export the model for FMI 2 or 3")
    if model_description.coSimulation is None:
        raise TurnlinkError("the FMU does not support co-simulation; export the model for co-simulation, with a solver")
    if fmpy.platform not in (platforms := fmpy.supported_platforms(path)):
        hint = f", or run `fmpy compile {path}`" if "c-code" in platforms else ""
        raise TurnlinkError(
            f"the FMU has no binary for {fmpy.platform} (it has: {', '.join(platforms) or 'none'}); "
            f"export it for this platform{hint}"
        )
    return model_description
