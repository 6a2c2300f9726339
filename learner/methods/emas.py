"""`emas`: the evolutionary multi-agent system of Froelich and others.

Each agent learns a rule base during its lifetime, and its energy determines whether it reproduces or is removed.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from ...bridge.protocol.step_data import Float64Array, FloatArray
from ..optimization.pilot import pilot
from ..optimization.selection import best_of, select_by_successive_halving
from ..policies import Policy, Signature
from ..policies.base import PREVIOUS_PREFIX
from ..policies.classifier_system import ClassifierSystemPolicy
from ..policies.input_encoding import EncodedInput
from ..training.arena import Arena
from ..training.episodes import EpisodeResults
from .base import Method
from .emas_agent import EmasAgent
from .fixed import find_best_constant
from .option_types import LevelCount, PositiveCount
from .signatures import add_lagged_inputs, discretize_outputs

EPISODE_ENERGY_COST = 0.5  # for an episode of average length
ROUND_ENERGY_REWARD = 5.0
REPRODUCTION_THRESHOLD = 80.0
OFFSPRING_ENERGY = 40.0
MUTATION_SIGMA = 0.15
_LONG_EPISODE_DECISIONS = 100  # in longer episodes every rule is credited with every reward, so a constant may win
_CONSTANT_BUDGET_FRACTION = 0.1  # to find that constant
_SELECTION_BUDGET_DIVISOR = 12  # 1/12 of the budget selects the final policy
_MIN_EPISODES_PER_AGENT = 300  # an agent learns little from fewer
_MAX_NEW_RULES_PER_EPISODE = 6  # a long episode with many agents would otherwise add hundreds
_MAX_MAGNITUDE_TO_RANGE_RATIO = 16  # exceeds the ratio of every count and distance in the built-in simulators
_LOG_INTERVAL_EPISODES = 50  # minimum width of an age bin in the logged history


@dataclass
class EmasMethod(Method):
    """Evolves a population of agents that each learn a classifier system.

    Attributes:
        memory: The number of earlier observations and decisions in a rule's pattern.
        evolve: Whether agents reproduce and are removed according to their energy.
        founders: The maximum initial population size.
        most_agents: The population size at which reproduction stops.
        steps: The number of values into which each continuous output is discretized.
        rounds_at_once: The number of episodes per agent in each batch.
    """

    memory: Annotated[int, Interval(ge=0, le=8)] = 0
    evolve: bool = True
    founders: PositiveCount = 15
    most_agents: PositiveCount = 40
    steps: LevelCount = 3
    rounds_at_once: PositiveCount = 10

    def train(self, arena: Arena) -> Policy:
        signature = self._build_signature(arena)
        rng = arena.rng
        sample_turns = pilot(arena, signature).turns
        self._input_scales = _compute_input_scales(sample_turns.inputs)
        self._mean_decision_count = (
            max(sample_turns.row_count / len(np.unique(sample_turns.episode)), 1) if sample_turns.row_count else 1
        )
        inputs = (EncodedInput.from_name(name.replace(PREVIOUS_PREFIX, "")) for name in signature.inputs)
        base_names = [entry.name if entry.is_indicator else entry.source_name for entry in inputs]
        periods = np.array([arena.description.column_periods.get(name, 0) for name in base_names], np.float64)
        has_long_episodes = self._mean_decision_count > _LONG_EPISODE_DECISIONS
        constants = []
        if has_long_episodes:
            constants.append(find_best_constant(arena.limit_budget(int(_CONSTANT_BUDGET_FRACTION * arena.remaining))))
        training_arena = arena.limit_budget(arena.remaining - arena.remaining // _SELECTION_BUDGET_DIVISOR)
        initial_agent_count = min(self.founders, max(training_arena.remaining // _MIN_EPISODES_PER_AGENT, 1))
        agents = [self._create_initial_agent(rng, signature) for _ in range(initial_agent_count)]
        if isinstance(start_policy := arena.start, ClassifierSystemPolicy) and start_policy.signature == signature:
            for agent in agents[::2]:
                agent.load_rule_base(start_policy.rule_bases[0], self._input_scales)
        while round_count := min(self.rounds_at_once, training_arena.remaining // len(agents)):
            exploration_rates = np.array([agent.exploration_rate for agent in agents])
            population = ClassifierSystemPolicy(
                signature, periods, [agent.build_rule_base(self._input_scales) for agent in agents], exploration_rates
            )
            member_indices = np.repeat(np.arange(len(agents)), round_count)
            results = training_arena.play(population, len(member_indices), member_indices, record=True)
            rewarded_mask = self._update_agents(arena, signature, agents, results)
            if self.evolve:
                agents = self._evolve_population(rng, agents, rewarded_mask, signature)
        frozen_population = ClassifierSystemPolicy(
            signature, periods, [agent.build_rule_base(self._input_scales, apply_pruning=True) for agent in agents]
        )
        selection_budget = arena.remaining // (1 + len(constants))
        best_index = select_by_successive_halving(arena, frozen_population, selection_budget)
        _log_agent_histories(arena, agents, agents[best_index])
        return best_of(arena, [frozen_population.select([best_index]), *constants], arena.remaining)

    def _build_signature(self, arena: Arena) -> Signature:
        signature = discretize_outputs(arena.signature, self.steps)
        return add_lagged_inputs(signature, (*signature.inputs, *signature.outputs), self.memory)

    def _create_initial_agent(self, rng: np.random.Generator, signature: Signature) -> EmasAgent:
        genes = rng.uniform([[0.2], [0.1]], 1, (2, len(signature.inputs)))
        return EmasAgent(genes, rng.uniform(20, 60), len(signature.outputs))

    def _update_agents(
        self, arena: Arena, signature: Signature, agents: list[EmasAgent], results: EpisodeResults
    ) -> Any:
        """Update each agent's rules and energy, and return the rewarded episodes as a mask indexed [agent, round]."""
        objective = arena.objective
        turns = results.turns
        rewarded_mask = (
            objective.compute_win_mask(results.outcomes)
            if objective.is_success_measure
            else results.score > np.median(results.score)
        )
        rewarded_mask = rewarded_mask.reshape(len(agents), -1)
        round_count = rewarded_mask.shape[1]
        decision_counts = np.bincount(turns.episode, minlength=rewarded_mask.size)
        exploration_counts = np.bincount(turns.episode, turns.rule < 0, rewarded_mask.size)
        is_new_rule = arena.rng.random(turns.row_count) * exploration_counts[turns.episode] < _MAX_NEW_RULES_PER_EPISODE
        turns = turns.select_rows((turns.rule >= 0) | is_new_rule)
        decision_rows = np.vstack([turns.inputs, turns.outputs]).T.astype(np.float64)
        output_values = decision_rows[:, len(turns.inputs) :]
        # Restore the exact choice values, which recording may have rounded.
        output_values[:] = signature.at(signature.to_fractions(output_values))
        row_offsets = np.searchsorted(turns.episode, round_count * np.arange(len(agents) + 1))
        for index, agent in enumerate(agents):
            agent_rows = slice(row_offsets[index], row_offsets[index + 1])
            rule_indices = turns.rule[agent_rows]
            agent.update_rules(
                rewarded_mask[index],
                turns.episode[agent_rows] % round_count,
                rule_indices,
                decision_rows[agent_rows][rule_indices < 0],
            )
            decision_count = decision_counts[index * round_count :][:round_count].sum()
            agent.energy -= EPISODE_ENERGY_COST * decision_count / self._mean_decision_count
        return rewarded_mask

    def _evolve_population(
        self, rng: np.random.Generator, agents: list[EmasAgent], rewarded_mask: Any, signature: Signature
    ) -> list[EmasAgent]:
        """Divide each round's energy among its rewarded agents, and return the survivors and their offspring."""
        reward_fractions = rewarded_mask / np.maximum(rewarded_mask.sum(axis=0), 1)
        energy_gains: Float64Array = ROUND_ENERGY_REWARD * reward_fractions.sum(axis=1)
        for agent, energy_gain in zip(agents, energy_gains, strict=True):
            agent.energy += energy_gain
        # If no agent has positive energy, keep the one with the most, so that the population is never empty.
        survivors = [agent for agent in agents if agent.energy > 0] or [max(agents, key=lambda agent: agent.energy)]
        for parent in list(survivors):
            if parent.energy >= REPRODUCTION_THRESHOLD and len(survivors) < self.most_agents:
                parent.energy -= OFFSPRING_ENERGY
                genes = parent.genes * np.exp(MUTATION_SIGMA * rng.standard_normal(parent.genes.shape))
                survivors.append(EmasAgent(genes, OFFSPRING_ENERGY, len(signature.outputs)))
        return survivors


def _compute_input_scales(inputs: FloatArray) -> Float64Array:
    """Return the scale of each input's sensitivity: its observed range, independent of its offset.

    The float32 inputs of the built-in simulators start at 0, so their scale is the largest magnitude, even if the pilot
    episodes covered a smaller range.
    """
    if not inputs.shape[1]:
        return np.ones(len(inputs))
    max_magnitudes = np.abs(inputs).max(axis=1).astype(np.float64)
    value_ranges = np.ptp(inputs, axis=1)
    is_zero_based = (inputs.dtype == np.float32) & (max_magnitudes <= _MAX_MAGNITUDE_TO_RANGE_RATIO * value_ranges)
    scales = np.where(is_zero_based | (value_ranges == 0), max_magnitudes, value_ranges)
    return np.where(scales > 0, scales, 1)


def _log_agent_histories(arena: Arena, agents: list[EmasAgent], best_agent: EmasAgent) -> None:
    """Log the best agent's reward rate and rule count by age, with their standard deviations over all agents.

    This is the data of figure 4 in Froelich and others.
    """

    def aggregate_history_by_age(agent: EmasAgent) -> Float64Array:
        history = np.array(agent.history).reshape(-1, 3)
        bin_indices = ((history[:, 0] - 1) // max(_LOG_INTERVAL_EPISODES, best_agent.age // 200)).astype(int)
        return np.array(
            [
                history[bin_indices == bin_index].mean(axis=0)
                for bin_index in range(bin_indices.max(initial=-1) + 1)
                if bin_index in bin_indices
            ]
        )

    histories = [aggregate_history_by_age(agent) for agent in agents]
    best_history = aggregate_history_by_age(best_agent).tolist()
    # Omit the last age bin, which is incomplete.
    for index, (age, reward_rate, rule_count) in enumerate(best_history[:-1] or best_history):
        std = np.std([history[index] for history in histories if index < len(history)], axis=0).tolist()
        arena.note("life", age=age, rewarded=reward_rate, rules=rule_count, rewarded_spread=std[1], rules_spread=std[2])
