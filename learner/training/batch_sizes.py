"""The batch and window sizes of an off-policy run. A forecast can import this module without the training code."""

_MAX_ITERATIONS = 150
_MIN_BATCH_SIZE = 2  # episodes between updates
_MAX_SEQUENTIAL_BUDGET = 300  # up to here, a lag would be a large fraction of the run
_WINDOW_GROWTH = 0.25  # episodes in flight for each further episode of the budget
_MAX_DEFAULT_WINDOW_SIZE = 128
_MIN_WINDOW_COUNT = 3  # in a run; the first window is played before anything is learned
_MAX_BATCHES_PER_WINDOW = 16  # each series of updates has a fixed cost


def compute_window_size(budget: int, parallel_episodes: int | None) -> int:
    """Return the number of episodes to keep in flight during updates, or 0 to play and update in turn."""
    if parallel_episodes:
        window_size = min(parallel_episodes, budget // _MIN_WINDOW_COUNT)
    else:
        window_size = min(int(_WINDOW_GROWTH * (budget - _MAX_SEQUENTIAL_BUDGET)), _MAX_DEFAULT_WINDOW_SIZE)
    return window_size if window_size > compute_batch_size(budget) else 0


def compute_batch_size(budget: int, window_size: int = 0) -> int:
    """Return the number of episodes between updates."""
    return max(budget // _MAX_ITERATIONS, window_size // _MAX_BATCHES_PER_WINDOW, _MIN_BATCH_SIZE)
