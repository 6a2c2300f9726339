"""Digests of the settings, code and files that determine a result, and the detection of those files."""
