"""Entry point of `python -m turnlink.bridge.adapters`, which runs an adapter where only the bridge is installed."""

import sys

from ..errors import TurnlinkError

try:
    from .commands import adapter_commands

    adapter_commands(prog_name=f"python -m {__package__}")
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("click", "ruamel"):
        raise
    sys.exit(f"Error: {error}; install the bridge with its extra `adapters`: pip install './bridge[adapters]'")
except (TurnlinkError, OSError) as error:
    sys.exit(f"Error: {error}")
