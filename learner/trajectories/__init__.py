"""Trajectory data: schedules, recorded decisions and states, rewards, and checkpoints."""
