"""The learning curve of a training run."""

import numpy as np

from ...learner.training.history import TrainingHistory

_MAX_POINTS = 40
_MIN_EPISODES_PER_POINT = 50
_MIN_POINTS = 8  # A run that is too short for this many has up to `_MAX_POINTS` smaller bins.


def compute_learning_curve(history: TrainingHistory) -> dict[str, list[float]]:
    """Return the mean measure over consecutive bins of training episodes, with the middle episode of each bin.

    Validation episodes are skipped. They also evaluate a constant policy, which would bias the last bins.
    """
    values = np.concatenate([[], *history.measure_batches])
    batch_indices = np.arange(len(history.measure_batches))
    is_training_batch = ~np.isin(batch_indices, list(history.validation_batch_indices))
    training_indices = np.flatnonzero(is_training_batch.repeat([len(batch) for batch in history.measure_batches]))
    if (bin_count := len(training_indices) // _MIN_EPISODES_PER_POINT) >= _MIN_POINTS:
        bins = np.array_split(training_indices, min(bin_count, _MAX_POINTS))
    else:
        group_ends = np.cumsum([0, *_list_group_sizes(history, batch_indices[is_training_batch].tolist())])
        target_ends = np.linspace(0, len(training_indices), _MAX_POINTS + 1)
        bin_ends = group_ends[np.searchsorted(group_ends, target_ends)]
        bins = [indices for indices in np.split(training_indices, bin_ends) if len(indices)]
    with np.errstate(invalid="ignore"):  # a bin with infinities of both signs has no mean
        means = {int(indices[len(indices) // 2]) + 1: float(values[indices].mean()) for indices in bins}
    means = {episode: mean for episode, mean in means.items() if not np.isnan(mean)}
    return {"episodes": list(means), "measure": list(means.values())}


def _list_group_sizes(history: TrainingHistory, batch_indices: list[int]) -> list[int]:
    """Split batches into the smallest groups of consecutive episodes that share no seed, and so are independent.

    A batch whose seeds are unknown is one group.
    """
    sizes = []
    for batch_index in batch_indices:
        seeds = history.batch_seeds.get(batch_index, np.zeros(len(history.measure_batches[batch_index]))).tolist()
        last_indices = {seed: index for index, seed in enumerate(seeds)}
        is_group_end = np.maximum.accumulate([last_indices[seed] for seed in seeds]) == np.arange(len(seeds))
        sizes += np.diff(np.flatnonzero(is_group_end), prepend=-1).tolist()
    return sizes
