"""Utilities shared by all packages: file storage, locks, YAML settings, plugins, expressions and process setup."""
