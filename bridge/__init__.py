"""The simulator-learner protocol, with its client and server. Its core needs only pyzmq, msgpack and NumPy.

A simulator that runs one episode at a time uses `episodes`. A batched simulator implements `Simulator` and is run by
`run_batch_client`. A learner uses a `Coupling`: either `SimulatorServer` or `InProcess`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .client.batch_client import run_batch_client
    from .client.episode import Episode, episodes
    from .errors import PeerError, ProtocolError, TurnlinkError
    from .protocol.description import Description, Factor, Parameter
    from .protocol.step_data import EndedEpisodes, EpisodeStarts, Simulator, State, StepRequest, StepResponse
    from .server.coupling import Coupling, InProcess
    from .server.simulator_server import SimulatorServer
    from .server.worker import LaunchConfig

__all__ = [
    "Coupling",
    "Description",
    "EndedEpisodes",
    "Episode",
    "EpisodeStarts",
    "Factor",
    "InProcess",
    "LaunchConfig",
    "Parameter",
    "PeerError",
    "ProtocolError",
    "Simulator",
    "SimulatorServer",
    "State",
    "StepRequest",
    "StepResponse",
    "TurnlinkError",
    "episodes",
    "run_batch_client",
]

_EXPORTING_MODULES = (
    ".errors",
    ".protocol.description",
    ".protocol.step_data",
    ".client.episode",
    ".client.batch_client",
    ".server.coupling",
    ".server.worker",
    ".server.simulator_server",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import `name` on first use, so that the command line can load `adapters.commands` without NumPy."""
        for module_name in _EXPORTING_MODULES if name in __all__ else ():
            if hasattr(module := import_module(module_name, __name__), name):
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
