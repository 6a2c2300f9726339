"""A pure-Python reference implementation of the base model in docs/grid-world.md, for testing the kernels."""

import math
import random
from dataclasses import dataclass
from typing import Any

MOVES = [(-1, -1), (0, -1), (1, -1), (-1, 0), (1, 0), (-1, 1), (0, 1), (1, 1), (0, 0)]


@dataclass(eq=False)
class Agent:
    squad: Any
    cell: tuple


def compute_squared_distance(a, b):
    return (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2


def is_within_range(a, b, radius):
    return compute_squared_distance(a, b) <= radius**2


class ReferenceGrid:
    """One episode of `scenario`. The squads are placed randomly unless `agents` is given."""

    def __init__(self, scenario, seed=0, agents=None):
        self.scenario = scenario
        self.rng = random.Random(seed)
        self.turn = 0
        self.flag = scenario.flag.x, scenario.flag.y
        self.agents = agents or []
        if not agents:
            for squad in scenario.squads.values():
                self.spawn_squad(squad)
        self.initial_counts = {team: len(self.get_team(team)) for team in ("blue", "red")}

    def spawn_squad(self, squad):
        start = squad.start
        free_cells = [
            (x, y)
            for x in range(start.x - start.spread, start.x + start.spread + 1)
            for y in range(start.y - start.spread, start.y + start.spread + 1)
            if self.is_free((x, y))
        ]
        self.agents += [Agent(squad, cell) for cell in self.rng.sample(free_cells, squad.count)]

    def get_team(self, team):
        return [agent for agent in self.agents if agent.squad.team == team]

    def is_free(self, cell):
        is_on_map = 0 <= cell[0] < self.scenario.map.width and 0 <= cell[1] < self.scenario.map.height
        return is_on_map and all(agent.cell != cell for agent in self.agents)

    def get_setting(self, squad, name):
        """Return the squad's setting `name`, or the scenario's if the squad does not override it."""
        return getattr(self.scenario, name) if getattr(squad, name) is None else getattr(squad, name)

    def compute_penalty(self, agent, destination, neighbors):
        """Compute the penalty Z for moving `agent`, which senses `neighbors`, to the cell `destination`."""
        squad = agent.squad
        goal = self.flag if squad.goal == "flag" else (squad.start.x, squad.start.y)
        enemy_cells = [neighbor.cell for neighbor in neighbors if neighbor.squad.team != squad.team]
        friend_cells = [neighbor.cell for neighbor in neighbors if neighbor.squad.team == squad.team]
        weighted_groups = [(squad.enemy_weight, enemy_cells), (squad.friend_weight, friend_cells)]

        def compute_mana_term(target):
            new_distance = math.dist(target, destination)
            old_distance = math.dist(target, agent.cell)
            direction = 1 if new_distance < self.get_setting(squad, "threshold") else -1
            return direction * (new_distance + 100 - old_distance) / 100

        def compute_power_term(target):
            if compute_squared_distance(target, destination) == compute_squared_distance(target, agent.cell):
                return 0
            old_distance = math.dist(target, agent.cell)
            change = (math.dist(target, destination) - old_distance) / max(old_distance, 1)
            return math.copysign(abs(change) ** squad.r, change)

        if self.get_setting(squad, "move_rule") == "mana":
            total = sum(weight * compute_mana_term(cell) for weight, cells in weighted_groups for cell in cells)
            return total / max(len(neighbors), 1) + squad.flag_weight * compute_mana_term(goal)
        total = sum(
            weight / len(cells) ** squad.alpha * sum(map(compute_power_term, cells))
            for weight, cells in weighted_groups
            if cells
        )
        return total + squad.flag_weight * compute_power_term(goal)

    def compute_move_probabilities(self, agent):
        """Return the probability of each cell to which `agent` can move, including its current cell."""
        squad = agent.squad
        move_rule = self.get_setting(squad, "move_rule")
        neighbors = [
            neighbor
            for neighbor in self.agents
            if neighbor is not agent and is_within_range(neighbor.cell, agent.cell, squad.sensor_range)
        ]
        cells = [(agent.cell[0] + dx, agent.cell[1] + dy) for dx, dy in MOVES]
        destinations = [cell for cell in cells if cell == agent.cell or self.is_free(cell)]
        penalties = {cell: self.compute_penalty(agent, cell, neighbors) for cell in destinations}
        baseline = 0 if move_rule == "acceptance" else min(penalties.values())
        if move_rule == "mana" or squad.tau == 0:
            margin = self.get_setting(squad, "precision") if move_rule == "mana" else 0
            weights = {cell: float(penalty - baseline <= margin + 1e-12) for cell, penalty in penalties.items()}
        else:
            weights = {cell: math.exp(-max(penalty - baseline, 0) / squad.tau) for cell, penalty in penalties.items()}
        return {cell: weight / sum(weights.values()) for cell, weight in weights.items()}

    def run_turn(self):
        for agent in self.rng.sample(self.agents, len(self.agents)):
            probabilities = self.compute_move_probabilities(agent)
            agent.cell = self.rng.choices(list(probabilities), list(probabilities.values()))[0]
        killed_agents = []
        for agent in self.agents:
            fire_radius = min(agent.squad.fire_range, agent.squad.sensor_range)
            enemies = self.get_team("red" if agent.squad.team == "blue" else "blue")
            if targets := [enemy for enemy in enemies if is_within_range(enemy.cell, agent.cell, fire_radius)]:
                target = self.rng.choice(targets)
                if self.rng.random() < agent.squad.kill_probability:
                    killed_agents.append(target)
        self.agents = [agent for agent in self.agents if agent not in killed_agents]
        self.turn += 1

    def evaluate_success(self):
        """Return whether the episode succeeded, or None if it has not ended."""
        scenario = self.scenario
        blue_agents = self.get_team("blue")
        red_agents = self.get_team("red")
        is_last_turn = self.turn == scenario.turns
        if not blue_agents:
            return False
        if scenario.success == "exchange_ratio":
            if red_agents and not is_last_turn:
                return None
            blue_losses = self.initial_counts["blue"] - len(blue_agents)
            red_losses = self.initial_counts["red"] - len(red_agents)
            return red_losses >= scenario.min_exchange * max(blue_losses, 1)
        is_at_flag = [is_within_range(agent.cell, self.flag, scenario.flag.radius) for agent in blue_agents]
        has_enough_survivors = len(blue_agents) >= scenario.min_survivors * self.initial_counts["blue"]
        is_success = {
            "any_at_flag": any(is_at_flag),
            "all_at_flag": all(is_at_flag) and has_enough_survivors,
            "destroy_enemy": not red_agents,
        }[scenario.success]
        return is_success if is_success or is_last_turn else None

    def run_episode(self):
        """Run to the end of the episode, and return its outcomes by name."""
        agent_steps = 0
        is_success = None
        while is_success is None:
            agent_steps += len(self.agents)
            self.run_turn()
            is_success = self.evaluate_success()
        distances = [math.dist(agent.cell, self.flag) for agent in self.get_team("blue")]
        distances = distances or [math.hypot(self.scenario.map.width, self.scenario.map.height)]
        return {
            "success": is_success,
            "blue_alive": len(self.get_team("blue")),
            "red_alive": len(self.get_team("red")),
            "turns": self.turn,
            "agent_steps": agent_steps,
            "nearest_distance": min(distances),
            "farthest_distance": max(distances),
            "mean_distance": sum(distances) / len(distances),
        }
