"""Statistics and tables computed from the stored results of a study."""
