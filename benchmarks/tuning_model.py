"""An inventory with heavy-tailed demand, slow regular orders and expensive express orders, for tuning.py."""

import numpy as np

from turnlink.bridge import episodes

DAY_COUNT = 40
LEAD_TIME_DAYS = 4
ORDER_COST = 40
EXPRESS_UNIT_COST = 4
HOLDING_UNIT_COST = 0.2
SHORTAGE_UNIT_COST = 15

for episode in episodes(
    name="reorder",
    agents=["stock", "position"],
    parameters={name: {"default": 0, "low": 0, "high": 200} for name in ("order", "express")},
    outcomes=["cost"],
):
    rng = np.random.default_rng(episode.seed)
    demands = rng.lognormal(2, 0.25) * rng.lognormal(0, 0.7, DAY_COUNT)
    stock, cost = 50.0, 0.0
    pending_orders = [0.0] * LEAD_TIME_DAYS
    for demand in demands:
        decision = episode.decide(stock=stock, position=stock + sum(pending_orders))
        order, express = float(decision["order"][0]), float(decision["express"][0])
        stock += pending_orders.pop(0) + express
        pending_orders.append(order)
        cost += ORDER_COST * (order > 0) + EXPRESS_UNIT_COST * express + SHORTAGE_UNIT_COST * max(demand - stock, 0)
        stock = max(stock - demand, 0)
        cost += HOLDING_UNIT_COST * stock
    episode.finish(cost=cost)
