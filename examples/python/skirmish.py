"""An example simulator with no dependency on turnlink: runners cross a grid to a flag, past guards that shoot."""

import math
import random
from dataclasses import dataclass

GRID_SIZE = 20
FLAG = (18, 18)
FLAG_RADIUS = 2
MAX_TURNS = 26
RUNNER_COUNT = 4
RUNNER_TEAM, GUARD_TEAM = 0, 1
FIRE_RANGE = 2.5
MISS_PROBABILITY = 0.6  # per turn, for each guard within FIRE_RANGE
GUARD_WEIGHT = 0.6  # repulsion from guards, relative to attraction to the flag
MOVES = [(dx, dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)]

# The documentation of the model, for reports.
ABOUT = (
    "Four runners cross a grid to a flag, past stationary guards that shoot at them. "
    "A policy sets the parameters with which each runner weighs its moves."
)
MEANINGS = {
    "id": "the agent's number",
    "team": "0 for a runner and 1 for a guard",
    "controlled": "1 for a runner and 0 for a guard",
    "x": {"meaning": "the agent's column", "unit": "cells"},
    "y": {"meaning": "the agent's row", "unit": "cells"},
    "sensor_range": {"meaning": "how far a runner sees guards", "unit": "cells"},
    "flag_x": {"meaning": "the flag's column", "unit": "cells"},
    "flag_y": {"meaning": "the flag's row", "unit": "cells"},
    "r": "the exponent of a move's relative change in distance: at 0 only its sign counts",
    "alpha": "at 0 the repulsions of visible guards are summed, and at 1 they are averaged",
    "tau": "the softmax temperature of the move selection: higher is more random",
    "guards": "the number of guards",
    "score": "the fraction of runners that reach the flag",
    "success": "at least three runners reach the flag",
}

Cell = tuple[int, int]


@dataclass
class Agent:
    id: int
    team: int
    x: int
    y: int
    sensor_range: float = 5
    r: float = 1  # exponent of the relative change in distance
    alpha: float = 1  # 0 sums over the visible guards, and 1 averages over them
    tau: float = 0.02  # softmax temperature of the move selection

    @property
    def position(self) -> Cell:
        return self.x, self.y


def compute_distance_change(runner: Agent, destination: Cell, target: Cell) -> float:
    """Return the relative change in distance to `target`, raised to the power `runner.r` with its sign preserved."""
    distance = math.dist(target, runner.position)
    change = (math.dist(target, destination) - distance) / max(distance, 1)
    return math.copysign(abs(change) ** runner.r, change) if change else 0


def compute_penalty(runner: Agent, destination: Cell, visible_guards: list[Agent]) -> float:
    """Return the penalty of moving to `destination`. It is lowest towards the flag and away from `visible_guards`."""
    guard_weight = GUARD_WEIGHT / max(len(visible_guards), 1) ** runner.alpha
    guard_change_sum = sum(compute_distance_change(runner, destination, guard.position) for guard in visible_guards)
    return compute_distance_change(runner, destination, FLAG) - guard_weight * guard_change_sum


class Skirmish:
    """One episode, with `guards` stationary guards. `arrived` counts the runners that have reached the flag."""

    def __init__(self, seed: int, guards: int = 4):
        self.rng = random.Random(seed)
        self.turn = 0
        self.arrived = 0
        self.runners = [self.create_agent(i, RUNNER_TEAM, 0, 4) for i in range(RUNNER_COUNT)]
        self.guards = [self.create_agent(RUNNER_COUNT + i, GUARD_TEAM, 6, 15) for i in range(guards)]

    def create_agent(self, agent_id: int, team: int, low: int, high: int) -> Agent:
        """Return an agent with random coordinates in [`low`, `high`)."""
        return Agent(agent_id, team, self.rng.randrange(low, high), self.rng.randrange(low, high))

    @property
    def over(self) -> bool:
        """Whether the episode has ended."""
        return self.turn == MAX_TURNS or not self.runners

    def step(self) -> None:
        """Move each runner, and remove the runners that arrive or are hit."""
        self.turn += 1
        for runner in list(self.runners):
            self.move_runner(runner)
            has_arrived = math.dist(runner.position, FLAG) <= FLAG_RADIUS
            survival_probability = MISS_PROBABILITY ** len(self.find_guards_in_range(runner, FIRE_RANGE))
            if has_arrived or self.rng.random() > survival_probability:
                self.runners.remove(runner)
                self.arrived += has_arrived

    def find_guards_in_range(self, runner: Agent, max_distance: float) -> list[Agent]:
        return [guard for guard in self.guards if math.dist(guard.position, runner.position) <= max_distance]

    def move_runner(self, runner: Agent) -> None:
        """Sample a move with probability proportional to exp(-penalty / tau), and apply it."""
        visible_guards = self.find_guards_in_range(runner, runner.sensor_range)
        neighborhood = [(runner.x + dx, runner.y + dy) for dx, dy in MOVES]
        destinations = [(x, y) for x, y in neighborhood if 0 <= x < GRID_SIZE and 0 <= y < GRID_SIZE]
        penalties = [compute_penalty(runner, destination, visible_guards) for destination in destinations]
        weights = [math.exp((min(penalties) - penalty) / runner.tau) for penalty in penalties]
        runner.x, runner.y = self.rng.choices(destinations, weights)[0]


if __name__ == "__main__":
    for seed in range(5):
        model = Skirmish(seed)
        while not model.over:
            model.step()
        print(f"seed {seed}: {model.arrived} arrived")
