"""`pareto-de`: Pareto differential evolution (section 5.4.2 of Abbass and Barlow's report).

It maximizes a network's score and minimizes its number of hidden units.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array, IntArray
from ..optimization.pareto import normalize_points, select_points_by_nondominated_sorting
from ..optimization.pilot import pilot
from ..optimization.selection import select_by_successive_halving
from ..optimization.trainer import Trainer
from ..policies import Network, Policy
from ..policies.network import Scaling
from ..training.arena import Arena
from ..training.episodes import Episodes
from .base import Method
from .option_types import HiddenUnitCount, PositiveCount, UnitFraction
from .signatures import add_lagged_inputs

_PARENT_COUNT = 3
# In a trade-off, the episodes per member grow by this factor, because small samples miss rare failures.
_FINAL_EPISODE_FACTOR = 6
_CHILDREN_PER_SLOT = 2  # per vacancy in the population; the report's loop is unbounded


def compute_dominance_mask(score: Any, unit_count: Any, other_score: Any, other_unit_count: Any) -> NDArray[np.bool_]:
    """Return the mask of the elements where (`score`, `unit_count`) dominates (`other_score`, `other_unit_count`).

    A higher score and a lower hidden unit count are better.
    """
    return np.asarray(
        (score >= other_score)
        & (unit_count <= other_unit_count)
        & ((score > other_score) | (unit_count < other_unit_count))
    )


def select_parents(scores: Float64Array, unit_counts: IntArray, max_parent_count: int) -> IntArray:
    """Return the indices of successive non-dominated fronts, until at least three parents are selected.

    The result is truncated to `max_parent_count`, with priority for one network of each hidden unit count. This
    implements steps (a) to (c) in section 5.4.2 of Abbass and Barlow.
    """
    remaining_indices = np.argsort(-scores, kind="stable")
    parent_indices = np.empty(0, np.intp)
    while len(parent_indices) < _PARENT_COUNT and len(remaining_indices):
        is_dominated = compute_dominance_mask(
            scores[remaining_indices, None],
            unit_counts[remaining_indices, None],
            scores[remaining_indices],
            unit_counts[remaining_indices],
        ).any(axis=0)
        parent_indices = np.concatenate([parent_indices, remaining_indices[~is_dominated]])
        remaining_indices = remaining_indices[is_dominated]
    is_duplicate_size = np.ones(len(parent_indices), bool)
    is_duplicate_size[np.unique(unit_counts[parent_indices], return_index=True)[1]] = False
    parent_indices = parent_indices[np.argsort(is_duplicate_size, kind="stable")]
    return parent_indices[: max(max_parent_count, _PARENT_COUNT)].astype(np.int32)


@dataclass
class ParetoDEMethod(Method):
    """Evolves networks whose genome is the weights followed by a binary switch for each hidden unit.

    Attributes:
        hidden_units: The maximum number of hidden units.
        population: The population size. By default it grows with the budget, up to 30.
        episodes: The episode count per member and generation. By default it grows with the budget, up to 30.
        switch_mutation: The probability of flipping each switch.
    """

    preferred_view = "team"

    hidden_units: HiddenUnitCount = 8
    population: PositiveCount | None = None
    episodes: PositiveCount | None = None
    switch_mutation: UnitFraction = 0.02

    def train(self, arena: Arena) -> Network:
        self._initialize_encoding(arena)
        search_arena = arena.limit_budget(arena.remaining - arena.remaining // 10)
        population, episodes_per_member = self._initialize_population(search_arena)
        population_size = len(population)
        self._best_genome_by_size: dict[int, Float64Array] = {}
        if search_arena.remaining >= population_size * episodes_per_member:
            scores = self._evaluate_fitness(search_arena, population, search_arena.draw(episodes_per_member))
            while search_arena.remaining >= _CHILDREN_PER_SLOT * population_size * episodes_per_member:
                population, scores = self._run_generation(
                    search_arena, population, scores, population_size, search_arena.draw(episodes_per_member)
                )
        return self._select_best_network(arena, population)

    def create_trainer(self, arena: Arena) -> Trainer:
        return Trainer(self.train, train_pareto_front=self._evolve_pareto_front)

    def _evolve_pareto_front(self, arena: Arena) -> list[Policy]:
        """Evolve networks for the objectives in `arena.objective.tradeoff`, with non-dominated sorting."""
        self._initialize_encoding(arena)
        population, episodes_per_member = self._initialize_population(arena)
        population_size = len(population)
        budget = arena.remaining
        min_episodes = episodes_per_member
        while arena.remaining >= 2 * population_size * episodes_per_member:
            _, children = self._generate_offspring(arena.rng, population, population_size)
            combined_population = np.vstack([population, children])
            objective_values = self._evaluate_objectives(arena, combined_population, arena.draw(episodes_per_member))
            population = combined_population[select_points_by_nondominated_sorting(objective_values, population_size)]
            episodes_per_member = round(min_episodes * _FINAL_EPISODE_FACTOR ** (1 - arena.remaining / budget))
        return [self._build_pruned_network(genome) for genome in population]

    def _evaluate_objectives(self, arena: Arena, genomes: Float64Array, episodes: Episodes) -> Float64Array:
        """Return normalized scores indexed [genome, objective]. Infeasible genomes rank last, by their violation."""
        tiled_episodes, member_indices = episodes.tile_for_members(len(genomes))
        outcomes = arena.play(self._decode_genomes(genomes), tiled_episodes, member_indices).outcomes
        objective = arena.objective
        objective_values = np.column_stack(
            [np.bincount(member_indices, criterion.compute_scores(outcomes)) for criterion in objective.tradeoff]
        )
        violations = np.zeros(len(genomes))
        for slack in (constraint.compute_slack(outcomes) for constraint in objective.constraints):
            violations -= np.bincount(member_indices, slack).clip(max=0) / (slack.std() or 1)
        return np.where(violations[:, None] > 0, -violations[:, None], normalize_points(objective_values.astype(float)))

    def _initialize_encoding(self, arena: Arena) -> None:
        self._signature = add_lagged_inputs(arena.signature, arena.signature.outputs)
        self._scaling = Scaling.of(pilot(arena, self._signature).turns.inputs)
        self._weight_count = Network.weight_count(self._signature, self.hidden_units)

    def _initialize_population(self, arena: Arena) -> tuple[Float64Array, int]:
        """Return the initial genomes and the number of episodes per member in each generation."""
        population_size = max(self.population or min(int(arena.remaining**0.5 / 9), 30), 2 * _PARENT_COUNT)
        unit_mask = arena.rng.random((population_size, self.hidden_units)) < 0.5
        population = np.hstack([arena.rng.standard_normal((population_size, self._weight_count)), unit_mask])
        if (start_genome := self._encode_initial_policy(arena)) is not None:
            population[0] = start_genome
        return population, self.episodes or int(np.clip(arena.remaining**0.5 / 9, 1, 30))

    def _encode_initial_policy(self, arena: Arena) -> Float64Array | None:
        """Return the genome of `arena.start` and adopt its input scaling, or return None if it is incompatible."""
        start_policy = arena.start
        if (
            not isinstance(start_policy, Network)
            or start_policy.signature != self._signature
            or start_policy.hidden_unit_count > self.hidden_units
        ):
            return None
        self._scaling = start_policy.scaling
        padding_unit_count = self.hidden_units - start_policy.hidden_unit_count
        hidden_weights = np.pad(start_policy.hidden_weights[0], ((0, padding_unit_count), (0, 0)))
        output_weights = (
            np.insert(start_policy.output_weights[0], [-1] * padding_unit_count, 0, axis=1)
            if padding_unit_count
            else start_policy.output_weights[0]
        )
        return np.concatenate(
            [
                hidden_weights.ravel(),
                output_weights.ravel(),
                np.arange(self.hidden_units) < start_policy.hidden_unit_count,
            ]
        )

    def _run_generation(
        self, arena: Arena, population: Float64Array, scores: Float64Array, population_size: int, episodes: Episodes
    ) -> tuple[Float64Array, Float64Array]:
        """Return the next population and its scores. Parents are re-evaluated, so that no noisy score persists."""
        for index in np.argsort(scores, kind="stable"):
            self._best_genome_by_size[int(self._count_active_units(population)[index])] = population[index]
        parents = population[select_parents(scores, self._count_active_units(population), population_size // 2)]
        base_indices, children = self._generate_offspring(
            arena.rng, parents, _CHILDREN_PER_SLOT * (population_size - len(parents))
        )
        combined_population = np.vstack([parents, children])
        parent_count = len(parents)
        scores = self._evaluate_fitness(arena, combined_population, episodes)
        unit_counts = self._count_active_units(combined_population)
        dominates_parent = compute_dominance_mask(
            scores[parent_count:], unit_counts[parent_count:], scores[base_indices], unit_counts[base_indices]
        )
        survivor_indices = np.flatnonzero(np.append(np.ones(parent_count, bool), dominates_parent))[:population_size]
        return combined_population[survivor_indices], scores[survivor_indices]

    def _generate_offspring(
        self, rng: np.random.Generator, parents: Float64Array, child_count: int
    ) -> tuple[Any, Float64Array]:
        """Apply differential evolution crossover and mutation to `parents` (Abbass and Barlow, equations 5.1 to 5.4).

        Returns the index of each child's base parent, and the `child_count` child genomes.
        """
        base_indices, first_donor_indices, second_donor_indices = (
            rng.random((child_count, len(parents))).argsort(axis=1).T[:_PARENT_COUNT]
        )
        crossover_mask = rng.random((child_count, parents.shape[1])) < rng.random((child_count, 1))
        crossover_mask[np.arange(child_count), rng.integers(self._weight_count, size=child_count)] = True
        differences = parents[first_donor_indices] - parents[second_donor_indices]
        children = parents[base_indices] + crossover_mask * rng.standard_normal(crossover_mask.shape) * differences
        mutation_mask = rng.random((child_count, self.hidden_units)) < self.switch_mutation
        children[:, self._weight_count :] = (children[:, self._weight_count :] > 0.5) ^ mutation_mask
        return base_indices, children.clip(-1e6, 1e6)

    def _select_best_network(self, arena: Arena, population: Float64Array) -> Network:
        """Log the Pareto front on validation cases, and return the best network without its inactive units.

        The latest best genome for each hidden unit count is included, so that every count has a logged score.
        """
        population = np.unique(np.vstack([population, *self._best_genome_by_size.values()]), axis=0)
        if episodes_per_member := arena.remaining // (2 * len(population)):
            scores = arena.compare(self._decode_genomes(population), episodes_per_member, True).mean(axis=1)
            unit_counts = self._count_active_units(population)
            for score, unit_count in zip(scores, unit_counts, strict=True):
                is_nondominated = not compute_dominance_mask(scores, unit_counts, score, unit_count).any()
                arena.note("front", hidden_units=int(unit_count), score=float(score), on_front=is_nondominated)
            population = population[np.argsort(-scores, kind="stable")[:4]]
        best_index = select_by_successive_halving(arena, self._decode_genomes(population), arena.remaining)
        return self._build_pruned_network(population[best_index])

    def _build_pruned_network(self, genome: Float64Array) -> Network:
        """Return the network of `genome` without its inactive hidden units."""
        network = self._decode_genomes(genome[None])
        unit_mask = genome[self._weight_count :] > 0
        column_mask = np.concatenate([np.ones(len(self._signature.inputs), bool), unit_mask, [True]])
        return Network(
            self._signature,
            self._scaling,
            network.hidden_weights[:, unit_mask],
            network.output_weights[:, :, column_mask],
        )

    def _count_active_units(self, genomes: Float64Array) -> IntArray:
        return np.asarray(genomes[:, self._weight_count :].sum(axis=1), np.int32)

    def _decode_genomes(self, genomes: Float64Array) -> Network:
        weights, unit_mask = np.split(genomes, [self._weight_count], axis=1)
        networks = Network.from_vectors(self._signature, self._scaling, self.hidden_units, weights)
        networks.output_weights[:, :, len(self._signature.inputs) : -1] *= unit_mask[:, None, :]
        return networks

    def _evaluate_fitness(self, arena: Arena, genomes: Float64Array, episodes: Episodes) -> Float64Array:
        return np.asarray(arena.evaluate_population(self._decode_genomes(genomes), episodes).mean(axis=1))
