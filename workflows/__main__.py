"""Entry point of `python -m turnlink.workflows`."""

from .cli.main import main

main()
