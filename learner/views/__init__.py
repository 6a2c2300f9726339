"""Views, which compute a policy's named inputs from the simulator's state."""

from ...bridge.protocol.description import Description
from ...common import plugins
from .base import ObservationBatch, View

__all__ = ["ObservationBatch", "View", "create_view", "get_default_view_name"]


def create_view(view_name: str, description: Description) -> View:
    """Instantiate the view registered as `view_name` for the simulator that `description` describes."""
    view: View = plugins.load_plugin("view", view_name)(description)
    return view


def get_default_view_name(description: Description) -> str:
    """Return `agent` if the simulator sends positions, teams and sensor ranges, and `features` otherwise."""
    return "agent" if description.columns.keys() >= {"x", "y", "team", "sensor_range"} else "features"
