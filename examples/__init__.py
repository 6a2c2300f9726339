"""Example projects, one per directory, that `turnlink init` copies."""
