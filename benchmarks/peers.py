"""Third-party optimizers as turnlink methods, with turnlink's view, input scaling, network, budget and selection."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from turnlink.learner import Network, Scaling, pilot
from turnlink.learner.optimization.selection import rank_by_successive_halving


@dataclass
class ExternalOptimizerMethod(ABC):
    """Optimizes a network without hidden units. The last 5% of the budget selects a candidate on validation cases."""

    episodes_per_candidate: int = 30

    def train(self, arena):
        self.scaling = Scaling.of(pilot(arena, arena.signature).turns.inputs)
        self.signature = arena.signature
        search_arena = arena.limit_budget(arena.remaining * 19 // 20)
        networks = self.build_networks(self.optimize_weights(search_arena, Network.weight_count(self.signature, 0)))
        return networks.select(
            rank_by_successive_halving(arena, networks, arena.remaining, use_validation_cases=True)[:1]
        )

    @abstractmethod
    def optimize_weights(self, arena, weight_count):
        """Search until the budget of `arena` is spent, and return the final candidates' weight vectors."""

    def build_networks(self, weight_vectors):
        return Network.from_vectors(self.signature, self.scaling, 0, np.array(weight_vectors))

    def evaluate_candidates(self, arena, weight_vectors):
        """Return the mean score of each of `weight_vectors`, on common episodes."""
        return arena.compare(self.build_networks(weight_vectors), self.episodes_per_candidate).mean(axis=1)


class CmaEsMethod(ExternalOptimizerMethod):
    """CMA-ES, from the `cma` package."""

    def optimize_weights(self, arena, weight_count):
        import cma

        options = {"seed": int(arena.rng.integers(1, 2**31)), "verbose": -9}
        optimizer = cma.CMAEvolutionStrategy(np.zeros(weight_count), 1.0, options)
        while arena.remaining >= optimizer.popsize * self.episodes_per_candidate:
            weight_vectors = optimizer.ask()
            optimizer.tell(weight_vectors, (-self.evaluate_candidates(arena, weight_vectors)).tolist())
        return [optimizer.mean, *weight_vectors]


class Nsga2Method(ExternalOptimizerMethod):
    """pymoo's NSGA-II. It maximizes the score and minimizes the mean absolute weight, by analogy with `pareto-de`."""

    def optimize_weights(self, arena, weight_count):
        from pymoo.algorithms.moo.nsga2 import NSGA2
        from pymoo.core.problem import Problem

        population_size = 50
        optimizer = NSGA2(pop_size=population_size)
        optimizer.setup(Problem(n_var=weight_count, n_obj=2, xl=-5, xu=5), seed=int(arena.rng.integers(2**31)))
        while arena.remaining >= population_size * self.episodes_per_candidate:
            population = optimizer.ask()
            weight_vectors = population.get("X")
            scores = self.evaluate_candidates(arena, weight_vectors)
            optimizer.tell(population.set("F", np.column_stack([-scores, np.abs(weight_vectors).mean(axis=1)])))
        return optimizer.pop.get("X")
