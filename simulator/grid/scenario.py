"""The `Scenario` implementation of the grid world."""

from ...bridge.protocol.step_data import Columns, Simulator
from .settings import GridSettings


class GridScenario(GridSettings):
    """A scenario of the grid world. Its methods import the kernels lazily, because numba is slow to import."""

    def validate_cases(self, factors: Columns, case_count: int) -> None:
        from .cases import CaseBuilder
        from .feasibility import validate_feasibility

        validate_feasibility(self, CaseBuilder(self).build_cases(factors, case_count))

    def create_simulator(self, capacity: int | None = None) -> Simulator:
        from .simulator import GridSimulator

        return GridSimulator(self, capacity)
