"""The `Scenario` implementation of the evasion game."""

from ...bridge.protocol.step_data import Columns, Simulator
from .settings import EvasionSettings


class EvasionScenario(EvasionSettings):
    """A scenario of the evasion game."""

    def validate_cases(self, factors: Columns, case_count: int) -> None:
        """Accept all cases: any combination of individually valid settings is feasible."""

    def create_simulator(self, capacity: int | None = None) -> Simulator:
        from .simulator import EvasionSimulator  # deferred, because numba is slow to import

        return EvasionSimulator(self, capacity or 4096)
