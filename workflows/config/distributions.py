"""The quantile functions of factors that are not uniform: normal, lognormal, triangular and log-uniform."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Factor
from ...bridge.protocol.step_data import Float64Array
from ..doe import MAX_CASES
from .factor_domains import FactorDomain

_MIN_TAIL_PROBABILITY = 1 / MAX_CASES  # keeps samples finite; no design has a smaller stratum
_MAX_IMPLICIT_TRUNCATION = 0.01  # the probability that a simulator's range may remove without `low` or `high`
_MIN_RETAINED_PROBABILITY = 1e-6  # `low` and `high` that retain less are assumed to be a mistake


class FactorDistribution(NamedTuple):
    """The distribution of a numeric factor whose domain is not uniform.

    Attributes:
        domain: The factor's settings in the study.
        low: The lower bound from `domain` or else from the simulator, which may be infinite.
        high: The corresponding upper bound.
        is_integer: Whether samples are rounded to the nearest integer.
    """

    domain: FactorDomain
    low: float
    high: float
    is_integer: bool

    def compute_quantiles(self, probabilities: ArrayLike) -> Float64Array:
        """Return the factor's values at the cumulative `probabilities`."""
        from scipy import stats  # deferred, because uniform factors do not need it

        domain = self.domain
        probabilities = np.clip(probabilities, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)
        if self.low == self.high:
            values = np.full(probabilities.shape, self.low)
        elif domain.mode is not None:
            width = self.high - self.low
            values = stats.triang.ppf(probabilities, (domain.mode - self.low) / width, self.low, width)
        elif domain.scale == "log":
            values = stats.loguniform.ppf(probabilities, *self._continuous_bounds)
        else:
            location, scale = self._normal_parameters
            values = stats.truncnorm.ppf(probabilities, *self._z_bounds, location, scale)
            values = np.exp(values) if domain.distribution == "lognormal" else values
        return np.asarray(np.clip(np.rint(values) if self.is_integer else values, self.low, self.high), np.float64)

    def compute_retained_probability(self) -> float:
        """Return the probability of the range from `low` to `high` under the untruncated normal or lognormal."""
        z_low, z_high = self._z_bounds
        return (math.erf(z_high / math.sqrt(2)) - math.erf(z_low / math.sqrt(2))) / 2

    @property
    def _continuous_bounds(self) -> tuple[float, float]:
        """The bounds before rounding, which give the first and last integer a whole unit interval each."""
        return self.low - self.is_integer / 2, self.high + self.is_integer / 2

    @property
    def _normal_parameters(self) -> tuple[float, float]:
        """The mean and standard deviation of the factor or, if it is lognormal, of its logarithm."""
        mean, sd = self.domain.mean or 0, self.domain.sd or 0
        if self.domain.distribution == "normal":
            return mean, sd
        log_variance = float(np.logaddexp(0, 2 * (math.log(sd) - math.log(mean))))  # log(1 + (sd / mean)^2)
        return math.log(mean) - log_variance / 2, math.sqrt(log_variance) or sd / mean

    @property
    def _z_bounds(self) -> list[float]:
        """`_continuous_bounds` as z-scores of the underlying normal distribution."""
        location, scale = self._normal_parameters
        bounds = list(self._continuous_bounds)
        if self.domain.distribution == "lognormal":
            bounds = [math.log(bound) if bound > 0 else -math.inf for bound in bounds]
        return [(bound - location) / scale for bound in bounds]


def build_distribution(name: str, domain: FactorDomain, factor: Factor) -> FactorDistribution:
    """Build the distribution of `domain`, truncated to the range that the simulator declares for `factor`.

    Raises:
        TurnlinkError: If the truncation is probably unintended, or the values overflow. The message has `name`.
    """
    declared_low, declared_high = factor.low, factor.high
    if factor.whole:
        declared_low, declared_high = float(np.ceil(declared_low)), float(np.floor(declared_high))
    low = declared_low if domain.low is None else domain.low
    high = declared_high if domain.high is None else domain.high
    distribution = FactorDistribution(domain, low, high, factor.whole)
    if domain.sd is None or low == high:
        return distribution
    requested_probability = distribution._replace(
        low=-math.inf if domain.low is None else low, high=math.inf if domain.high is None else high
    ).compute_retained_probability()
    label = f"the {domain.distribution} distribution with mean {domain.mean:g} and sd {domain.sd:g}"
    if requested_probability < _MIN_RETAINED_PROBABILITY:
        raise TurnlinkError(
            f"factors.{name}: {label} has almost no probability from {low:g} to {high:g}; check `low` and `high`"
        )
    truncated_fraction = 1 - distribution.compute_retained_probability() / requested_probability
    if truncated_fraction > _MAX_IMPLICIT_TRUNCATION:
        raise TurnlinkError(
            f"factors.{name}: {truncated_fraction:.1%} of {label} lies outside the simulator's range, "
            f"{factor.low:g} to {factor.high:g}; set `low` or `high` to truncate it, or change `mean` or `sd`"
        )
    with np.errstate(all="ignore"):
        extreme_values = np.abs(distribution.compute_quantiles([0, 1]))
    if not (extreme_values < (2**63 if factor.whole else math.inf)).all():
        raise TurnlinkError(f"factors.{name}: {label} has values that are too large for a 64-bit number")
    return distribution


def compute_factor_range(name: str, domain: FactorDomain, factor: Factor, tail_probability: float = 0) -> list[float]:
    """Return `domain.low` and `domain.high`, replacing a missing one by the quantile at `tail_probability`."""
    if domain.low is not None and domain.high is not None:
        return [domain.low, domain.high]
    distribution = build_distribution(name, domain, factor)
    low, high = distribution.compute_quantiles([tail_probability, 1 - tail_probability]).tolist()
    return [low if domain.low is None else domain.low, high if domain.high is None else domain.high]
