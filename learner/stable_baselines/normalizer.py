"""The running statistics with which a model's `VecNormalize` scales observations and rewards."""

from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd

from ...bridge.protocol.step_data import FloatArray
from ..policies.network import Scaling


class Normalizer:
    """Keeps the statistics of `environment`, a `VecNormalize`, up to date for any number of agents.

    Observations are scaled as by `Scaling.of`, which bounds outliers without clipping and does not depend on their
    units. Rewards are divided by the standard deviation of the discounted return, as `VecNormalize` itself does.

    Attributes:
        scaling: The current observation scaling. It is the identity unless `is_enabled`.
    """

    def __init__(self, environment: Any, is_enabled: bool) -> None:
        (input_count,) = environment.observation_space.shape
        self.scaling = Scaling.create_identity(input_count)
        self._environment = environment
        self._is_enabled = is_enabled
        self._observation_moments = RunningMeanStd(0, (input_count,))
        self._return_moments = RunningMeanStd(0)
        self._minima = np.full(input_count, np.inf)
        self._maxima = np.full(input_count, -np.inf)

    def add_observations(self, observations: FloatArray) -> None:
        """Update the scaling with `observations`, indexed [row, input]."""
        self._minima = np.minimum(self._minima, observations.min(axis=0))
        self._maxima = np.maximum(self._maxima, observations.max(axis=0))
        input_ranges = np.column_stack([self._minima, self._maxima])
        if not self._is_enabled:
            self.scaling = self.scaling._replace(input_ranges=input_ranges)
            return
        moments = self._observation_moments
        moments.update(observations.astype(np.float64))
        self.scaling = Scaling.from_statistics(moments.mean, np.sqrt(moments.var), input_ranges, observations.dtype)
        self._environment.obs_rms.mean = self.scaling.center
        self._environment.obs_rms.var = self.scaling.scale**2

    def add_returns(self, discounted_returns: list[float]) -> None:
        if self._is_enabled:
            moments = self._return_moments
            moments.update(np.array(discounted_returns))
            # While all returns are equal, their variance is 0 or a rounding error.
            self._environment.ret_rms.var = max(moments.var, 1e-4 * moments.mean**2) or 1.0

    def normalize_observations(self, observations: FloatArray) -> FloatArray:
        return np.asarray(self._environment.normalize_obs(observations))

    def normalize_rewards(self, rewards: FloatArray) -> FloatArray:
        return np.asarray(self._environment.normalize_reward(rewards))
