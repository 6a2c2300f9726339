"""The check that an optional dependency is installed."""

from importlib.util import find_spec

from ..bridge.errors import TurnlinkError


def require_extra(module_name: str, extra_name: str, feature_name: str) -> None:
    """Raise TurnlinkError unless `module_name`, which `feature_name` needs, can be imported. It is not imported."""
    if find_spec(module_name) is None:
        raise TurnlinkError(
            f"{feature_name} requires the package {module_name}; install turnlink's extra `{extra_name}`, "
            f"by running `pip install '.[{extra_name}]'` in its directory"
        )
