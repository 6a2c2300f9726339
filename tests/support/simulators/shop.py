"""An external inventory simulator with a cost objective and no agent positions: a shop that orders stock daily."""

import numpy as np

from turnlink.bridge import episodes

DAY_COUNT = 12

for episode in episodes(
    name="shop",
    about="A shop orders <i>stock</i> each day, and pays for what it holds and for sales that it misses.",
    agents={"stock": "float32", "forecast": "float32", "day": "float32"},
    parameters={"order": {"choices": [0, 4, 30], "default": 4}},
    factors={"demand": {"low": 0, "high": 20}, "rent": {"low": 0}, "sign": {"choices": ["red", "green"]}},
    outcomes=["cost", "missed"],
    meanings={
        "stock": {"meaning": "what is on the shelf", "unit": "crates", "low": 0, "high": 400},
        "forecast": {"meaning": "today's expected sales", "unit": "crates"},
        "order": {"meaning": "what is ordered today", "unit": "crates"},
        "factors.demand": {"meaning": "the mean of a day's demand", "unit": "crates a day"},
        "cost": {"meaning": "what holding stock and missing sales cost", "unit": "pounds"},
    },
):
    rng = np.random.default_rng(episode.seed)
    stock = cost = missed = 0.0
    for day in range(DAY_COUNT):
        forecast = episode.factors.get("demand", 8) * rng.uniform(0.5, 1.5)
        stock += episode.decide(stock=stock, forecast=forecast, day=day)["order"][0]
        demand = rng.poisson(forecast)
        missed += max(demand - stock, 0)
        stock = max(stock - demand, 0)
        cost += episode.factors.get("rent", 1) * stock
    episode.finish(cost=cost + 10 * missed, missed=missed)
