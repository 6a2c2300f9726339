"""Study configuration: loading, validation, serialization and sampling of cases."""
