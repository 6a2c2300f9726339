"""The functions that run the jobs of each step. `steps.py` names them, and each takes a `JobContext`.

They import the learner's modules after opening the episode runner, so that the imports overlap with the simulator's
startup.
"""
