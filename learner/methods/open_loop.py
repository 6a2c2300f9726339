"""`random` and `cycle`: open-loop baselines, which read no inputs."""

from dataclasses import dataclass

import numpy as np

from ...bridge.errors import TurnlinkError, format_suggestion
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import Float64Array
from ..optimization.selection import rank_by_successive_halving, select_by_successive_halving
from ..policies import Signature
from ..policies.base import validate_output_values
from ..policies.open_loop import CyclicPolicy, RandomPolicy
from ..training.arena import Arena
from .base import Method
from .option_types import PositiveCount


@dataclass
class RandomMethod(Method):
    """Returns a policy that samples its outputs at random. It plays no training episodes."""

    uses_inputs = False

    def train(self, arena: Arena) -> RandomPolicy:
        return RandomPolicy(Signature(arena.signature.outputs))


@dataclass
class CycleMethod(Method):
    """Returns a policy that repeats a fixed sequence of output values.

    Attributes:
        steps: The sequence, as output values by name. If omitted, a genetic algorithm searches for one.
        length: The length of the sequence to search for.
    """

    uses_inputs = False

    steps: list[dict[str, float]] | None = None
    length: PositiveCount = 12

    def validate_signature(self, signature: Signature, description: Description) -> None:
        self._parse_steps(signature)

    def _parse_steps(self, signature: Signature) -> Float64Array:
        """Validate `steps` against `signature`, and return their values indexed [step, output]."""
        steps = self.steps or []
        for name in {name for step in steps for name in step} - signature.outputs.keys():
            raise TurnlinkError(
                f"steps: {name!r} is not an adapted parameter; {format_suggestion(name, signature.outputs)}"
            )
        values = np.array(
            [[step.get(name, output.default) for name, output in signature.outputs.items()] for step in steps]
        )
        try:
            validate_output_values(signature, values.reshape(len(steps), len(signature.outputs)))
        except ValueError as error:
            raise TurnlinkError(f"steps: {error}") from None
        return values

    def train(self, arena: Arena) -> CyclicPolicy:
        signature = Signature(arena.signature.outputs)
        rng = arena.rng
        budget = arena.remaining
        if self.steps:
            return CyclicPolicy(signature, self._parse_steps(signature)[None])
        child_count = max(int(budget**0.5 / 2), 4)
        elite_count = 4
        shape = (self.length, len(signature.outputs))
        # The initial sequences repeat short patterns, which single-step mutations would rarely produce.
        normalized_sequences = np.array(
            [np.resize(rng.random((rng.integers(1, 7), shape[1])), shape) for _ in range(4 * child_count)]
        )
        for _ in range(12):
            population = CyclicPolicy(signature, signature.at(normalized_sequences))
            ranking = rank_by_successive_halving(arena, population, budget // 13, elite_count)
            elites = normalized_sequences[ranking[:elite_count]]
            children = elites[rng.integers(elite_count, size=child_count)]
            mutation_mask = rng.random(children.shape) < 0.1
            normalized_sequences = np.vstack([elites, np.where(mutation_mask, rng.random(children.shape), children)])
        population = CyclicPolicy(signature, signature.at(elites))
        return population.select([select_by_successive_halving(arena, population, arena.remaining)])
