"""`q-learning`: Peng's Q(lambda) on a table of discretized inputs (section 2.3 of Abbass and Barlow's report)."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from annotated_types import Interval

from ...bridge.errors import TurnlinkError, format_suggestion
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import Float64Array, FloatArray, IntArray
from ...compiled.jit import compile_kernel
from ..optimization.pilot import pilot
from ..optimization.selection import select_by_successive_halving
from ..policies import Signature
from ..policies.base import round_value_for_range
from ..policies.decision_table import DecisionTablePolicy
from ..policies.input_encoding import EncodedInput, InputEncoder
from ..training.arena import Arena
from ..training.episodes import EpisodeResults
from .base import Method
from .option_types import LevelCount, UnitFraction
from .signatures import discretize_outputs

_MAX_TABLE_ENTRIES = 1_000_000
_MAX_GENERATIONS = 50
_MAX_REBINNED_FRACTION = 0.1  # of the decisions, whose bin may change when a bin edge is rounded
_FORGETTING_FACTOR = 0.85  # per generation, because older returns came from a different policy


@dataclass
class QLearningMethod(Method):
    """Learns a decision table by tabular Q-learning.

    Attributes:
        inputs: The inputs of the table. By default they are selected for high correlation with the score and low
            correlation with each other.
        most_inputs: The maximum number of automatically selected inputs.
        bands: The number of bins for each input.
        steps: The number of values into which each continuous output is discretized.
        trace: The trace decay, lambda.
    """

    inputs: list[str] | None = None
    most_inputs: Annotated[int, Interval(ge=1, le=8)] = 3
    bands: LevelCount = 3
    steps: LevelCount = 3
    trace: UnitFraction = 0.98

    def validate_signature(self, signature: Signature, description: Description) -> None:
        for name in set(self.inputs or ()) - {*signature.inputs, *InputEncoder(signature.inputs).source_names}:
            raise TurnlinkError(f"inputs: the view has no input {name!r}; {format_suggestion(name, signature.inputs)}")
        outputs = discretize_outputs(signature, self.steps).outputs
        action_count = math.prod(len(output.choices) for output in outputs.values())
        entry_count = action_count * self.bands ** (len(self.inputs or ()) or self.most_inputs)
        if entry_count > _MAX_TABLE_ENTRIES:
            raise TurnlinkError(
                f"the Q-table size {entry_count:,} exceeds the maximum of {_MAX_TABLE_ENTRIES:,} entries; "
                f"reduce `bands` ({self.bands}), `steps` ({self.steps}) or the number of inputs"
            )

    def train(self, arena: Arena) -> DecisionTablePolicy:
        start_policy = arena.start if isinstance(arena.start, DecisionTablePolicy) else None
        rng = arena.rng
        if start_policy:
            signature = start_policy.signature
            bin_edges = start_policy.bin_edges
        else:
            signature, bin_edges = self._discretize_inputs(arena)
        output_choices = [output.choices for output in signature.outputs.values()]
        actions = np.array(list(itertools.product(*output_choices)), np.float64)
        table_shape = math.prod(len(edges) + 1 for edges in bin_edges), len(actions)
        return_sums = np.zeros(table_shape)
        visit_counts = np.zeros(table_shape)
        q_values = np.zeros(table_shape)
        batch_size = arena.remaining * 9 // 10 // _MAX_GENERATIONS or 1
        greedy_tables = [start_policy.action_indices[0] if start_policy else np.zeros(table_shape[0], np.intp)]
        for generation in range(min(_MAX_GENERATIONS, arena.remaining // batch_size)):
            # Exploration is per state and episode, because one random action among hundreds has no measurable effect.
            epsilon = max(0 if start_policy else 0.85**generation, 0.15)
            exploration_mask = rng.random((batch_size, table_shape[0])) < epsilon
            random_actions = rng.integers(len(actions), size=exploration_mask.shape)
            action_indices = np.where(exploration_mask, random_actions, greedy_tables[-1])
            population = DecisionTablePolicy(signature, bin_edges, actions, action_indices)
            results = arena.play(population, batch_size, range(batch_size), record=True)
            return_sums = _FORGETTING_FACTOR * return_sums
            visit_counts = _FORGETTING_FACTOR * visit_counts
            state_values = q_values.max(axis=1) if generation else np.full(table_shape[0], results.score.mean())
            self._update_return_statistics(results, action_indices, state_values, return_sums, visit_counts)
            state_visit_counts = np.maximum(visit_counts.sum(axis=1, keepdims=True), 1e-9)
            mean_returns = return_sums.sum(axis=1, keepdims=True) / state_visit_counts
            # Shrink the values of rarely tried actions toward the mean return of their state.
            q_values = (return_sums + 5 * mean_returns) / (visit_counts + 5)
            is_unvisited = (visit_counts.sum(axis=1) == 0) if start_policy else False
            greedy_tables.append(np.where(is_unvisited, greedy_tables[-1], q_values.argmax(axis=1)))
        candidates = DecisionTablePolicy(
            signature, bin_edges, actions, np.array(greedy_tables[:-9:-1] + greedy_tables[:1] * bool(start_policy))
        )
        return candidates.select([select_by_successive_halving(arena, candidates, arena.remaining)])

    def _update_return_statistics(
        self,
        results: EpisodeResults,
        action_indices: IntArray,
        state_values: Float64Array,
        return_sums: Float64Array,
        visit_counts: Float64Array,
    ) -> None:
        """Add each episode's mean lambda-return from each state, so that all episodes have equal weight."""
        turns = results.turns
        (episode_count, state_count) = action_indices.shape
        episode_return_sums = np.zeros((episode_count, state_count))
        episode_visit_counts = np.zeros((episode_count, state_count))
        next_returns = np.empty((2, int(turns.agent.max(initial=0)) + 1))
        next_returns[0] = -1
        _accumulate_lambda_returns(
            turns.episode,
            turns.agent,
            turns.rule,
            np.array(results.score),
            state_values,
            self.trace,
            next_returns,
            episode_return_sums,
            episode_visit_counts,
        )
        episode_indices, state_indices = np.nonzero(episode_visit_counts)
        np.add.at(
            return_sums,
            (state_indices, action_indices[episode_indices, state_indices]),
            episode_return_sums[episode_indices, state_indices] / episode_visit_counts[episode_indices, state_indices],
        )
        np.add.at(visit_counts, (state_indices, action_indices[episode_indices, state_indices]), 1)

    def _discretize_inputs(self, arena: Arena) -> tuple[Signature, list[Float64Array]]:
        """Select the inputs from pilot episodes, and return the table's signature and each input's bin edges."""
        scores, _, turns = pilot(arena, arena.signature)
        input_names = arena.signature.inputs
        inputs = turns.inputs

        def compute_bin_edges(values: FloatArray) -> Float64Array:
            if not len(values) or values.min() == values.max():
                return np.empty(0)
            quantiles = np.quantile(values, np.arange(1, self.bands) / self.bands, method="lower")
            edges = np.minimum(quantiles, values[values < values.max()].max())
            return np.unique([_round_bin_edge(edge, values) for edge in edges])

        varying_indices = [
            input_index for input_index in range(len(input_names)) if len(compute_bin_edges(inputs[input_index]))
        ]
        selected_indices = [
            input_index
            for name in dict.fromkeys(self.inputs or ())
            for input_index in varying_indices
            if name in (input_names[input_index], EncodedInput.from_name(input_names[input_index]).source_name)
        ]
        if not self.inputs and varying_indices:
            with np.errstate(all="ignore"):
                correlations = np.nan_to_num(np.abs(np.corrcoef(inputs[varying_indices], scores[turns.episode])))
            relevance = correlations[-1, :-1] + 0.05
            for _ in range(min(self.most_inputs, len(varying_indices))):
                selected_indices.append(varying_indices[best_index := int(relevance.argmax())])
                relevance = relevance * (1 - correlations[best_index, :-1]) ** 2
                relevance[[varying_indices.index(input_index) for input_index in selected_indices]] = -1
        signature = replace(
            discretize_outputs(arena.signature, self.steps),
            inputs=tuple(input_names[input_index] for input_index in selected_indices),
        )
        return signature, [compute_bin_edges(inputs[input_index]) for input_index in selected_indices]


def _round_bin_edge(edge: float, values: FloatArray) -> float:
    """Round `edge`, unless that empties a bin or moves more than `_MAX_REBINNED_FRACTION` of `values` across it."""
    rounded_edge = round_value_for_range(float(edge), float(np.ptp(values)))
    rebinned_fraction = np.mean((values > edge) != (values > values.dtype.type(rounded_edge)))
    splits_values = values.min() <= values.dtype.type(rounded_edge) < values.max()
    return float(edge) if rebinned_fraction > _MAX_REBINNED_FRACTION or not splits_values else rounded_edge


@compile_kernel
def _accumulate_lambda_returns(
    episode_indices: IntArray,
    agent_indices: IntArray,
    state_indices: IntArray,
    scores: Float64Array,
    state_values: Float64Array,
    trace_decay: float,
    next_returns: Float64Array,
    return_sums: Float64Array,
    visit_counts: Float64Array,
) -> None:
    """Accumulate lambda-returns in `return_sums` and `visit_counts`, indexed [episode, state], in reverse order.

    `next_returns` is scratch space for each agent's current episode (row 0) and next return (row 1).
    """
    for row in range(len(episode_indices) - 1, -1, -1):
        episode = episode_indices[row]
        agent = agent_indices[row]
        state = state_indices[row]
        lambda_return = next_returns[1, agent] if next_returns[0, agent] == episode else scores[episode]
        return_sums[episode, state] += lambda_return
        visit_counts[episode, state] += 1
        next_returns[0, agent] = episode
        next_returns[1, agent] = trace_decay * lambda_return + (1 - trace_decay) * state_values[state]
