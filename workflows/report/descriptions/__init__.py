"""Reader-facing descriptions of the built-in simulators, views, methods and extractors.

They are part of the report package so that rewording one does not invalidate any trained policy.
"""
