"""The public functions of `turnlink.workflows`, one per module."""
