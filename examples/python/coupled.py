"""Couples the skirmish simulator to a learner through turnlink's Python client."""

from skirmish import ABOUT, FLAG, MEANINGS, Skirmish

from turnlink.bridge import episodes

for episode in episodes(
    agents=["id", "team", "controlled", "x", "y", "sensor_range"],
    world=["flag_x", "flag_y"],
    parameters={
        "r": {"default": 1, "low": 0, "high": 1},
        "alpha": {"default": 1, "low": 0, "high": 1},
        "tau": {"default": 0.02, "low": 0.001, "high": 1, "scale": "log"},
    },
    factors={"guards": {"low": 0, "high": 20, "whole": True}},
    outcomes=["score", "success"],
    about=ABOUT,
    meanings=MEANINGS,
):
    model = Skirmish(episode.seed, **episode.factors)
    while not model.over:
        agents = model.runners + model.guards
        state = {name: [getattr(agent, name) for agent in agents] for name in ("id", "team", "x", "y", "sensor_range")}
        parameters = episode.decide(
            **state, controlled=[agent.team == 0 for agent in agents], flag_x=FLAG[0], flag_y=FLAG[1]
        )
        for row, runner in enumerate(model.runners):
            runner.r, runner.alpha, runner.tau = (float(parameters[name][row]) for name in ("r", "alpha", "tau"))
        model.step()
    episode.finish(score=model.arrived / 4, success=model.arrived >= 3)
