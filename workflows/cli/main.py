"""The `turnlink` command group and its entry point."""

import sys

import click

from ...common.process import initialize_process
from . import editor_support, policies, simulators, studies


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="turnlink")
def turnlink() -> None:
    """Let the agents of a simulation learn.

    STUDY and SCENARIO are files, or built-in names such as assault.
    """


for _module_member in (vars(editor_support) | vars(policies) | vars(simulators) | vars(studies)).values():
    if isinstance(_module_member, click.Command):
        editor_support.enable_argument_completion(_module_member)
        turnlink.add_command(_module_member)


def main() -> None:
    """Run the command line, and report user errors without a traceback."""
    initialize_process()
    try:
        turnlink(prog_name="turnlink")
    except Exception as error:
        from ...bridge.errors import TurnlinkError

        if not isinstance(error, TurnlinkError | OSError):
            raise
        sys.exit(f"Error: {error}")
