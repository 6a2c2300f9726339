"""The replay viewer: its templates and scripts, and the payload that they display."""
