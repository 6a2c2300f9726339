"""A greedy baseline controller for the workshop."""


def choose_route(size, urgent, fast_hours, slow_hours):
    """Return the route with the lowest estimated cost for this job, ignoring future jobs."""
    hourly_cost = 4 if urgent else 1
    fast_cost = hourly_cost * (fast_hours + size)
    slow_cost = hourly_cost * (slow_hours + size / 0.4)
    contractor_cost = 9
    costs = [fast_cost, slow_cost, contractor_cost]
    return costs.index(min(costs))
