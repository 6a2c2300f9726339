"""A simulator with one outcome and no turns. `demand` interacts with `rate`, and `width` has no effect of its own."""

import math

from turnlink.bridge import episodes

for episode in episodes(factors=["length", "width", "demand", "rate", "size"], outcomes=["y"]):
    factors = episode.factors
    interaction = (factors["demand"] - 5) * math.log10(factors["rate"])
    episode.finish(y=2 * factors["length"] + interaction + 0.5 * factors["size"])
