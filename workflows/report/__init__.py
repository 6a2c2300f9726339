"""The HTML report of a study, and the replay viewer."""
