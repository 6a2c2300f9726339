"""Training of several policies together: roles on one side, and opposing sides by the double oracle algorithm."""
