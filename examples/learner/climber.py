"""A custom training method: hill climbing on the weights of a network with no hidden units."""

from dataclasses import dataclass

import numpy as np

from turnlink.learner import Arena, Network, Scaling, pilot

POPULATION_SIZE = 10
GENERATION_COUNT = 40


@dataclass
class Climber:
    """Each field is an option that a study can set."""

    step: float = 1.0  # standard deviation of the weight perturbations

    def train(self, arena: Arena) -> Network:
        signature = arena.signature
        scaling = Scaling.of(pilot(arena, signature).turns.inputs)
        best_weights = np.zeros(Network.weight_count(signature, hidden_units=0))
        episodes_per_member = max(arena.remaining // (POPULATION_SIZE * GENERATION_COUNT), 1)
        while arena.remaining >= POPULATION_SIZE * episodes_per_member:
            candidates = best_weights + self.step * arena.rng.standard_normal((POPULATION_SIZE, len(best_weights)))
            candidates[0] = best_weights
            population = Network.from_vectors(signature, scaling, 0, candidates)
            scores = arena.compare(population, episodes_per_member)  # [member, episode], on shared cases and seeds
            best_weights = candidates[scores.mean(axis=1).argmax()]
        return Network.from_vectors(signature, scaling, 0, best_weights)
