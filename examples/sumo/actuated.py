"""Actuated signal control, as a baseline."""

MAX_GREEN_SECONDS = 40


def should_switch(green_time, green_near, next_coming, next_waiting):
    """Return whether to end the green phase: it is unused or at its time limit, and the next phase has demand."""
    return (green_near == 0 and next_coming > 0) or (green_time >= MAX_GREEN_SECONDS and next_waiting > 0)
