"""Running a method on encoded inputs, starting it again if it meets a new kind of missing or infinite reading."""

from collections.abc import Callable

import numpy as np

from ...bridge.protocol.step_data import FloatArray
from ..policies import Constant
from ..trajectories.schedule import Schedule
from .arena import Arena, SignatureChanged

_MAX_PROBE_EPISODES = 50
_PROBE_BUDGET_DIVISOR = 50


def run_with_encoded_inputs[ResultT](run: Callable[[Arena], ResultT], arena: Arena) -> ResultT:
    """Return `run(arena)`, with a signature that encodes every input that has been missing or infinite.

    A simulator does not declare such inputs, and a method cannot add inputs as it runs. When one is discovered, `run`
    is therefore interrupted and called again with the remaining budget. In the second half of the budget, that would
    discard more than it could regain, so `run` continues and receives imputed values.
    """
    encodings = arena.history.input_encodings
    if arena.start:
        encodings.adopt_fill_values(arena.start.signature.inputs)
    restart_limit = arena.budget - (arena.remaining + 1) // 2
    while True:
        if arena.has_unencoded_columns:
            _probe_inputs(arena)
        try:
            return run(arena.limit_budget(arena.remaining, restart_limit=restart_limit))
        except SignatureChanged:
            arena.history.finish_pending_batches()


def _probe_inputs(arena: Arena) -> None:
    """Sample the unencoded inputs under random constant policies, and add them to the arena's encodings."""
    signature = arena.signature
    inputs: FloatArray = np.empty((len(signature.inputs), 0))
    if episode_count := min(arena.remaining // _PROBE_BUDGET_DIVISOR + 1, _MAX_PROBE_EPISODES, arena.remaining // 2):
        episodes = arena.draw(episode_count)
        population = Constant(signature, signature.at(arena.rng.random((episode_count, len(signature.outputs)))))
        schedule = Schedule(episodes.seed, arena.consume_budget(episodes), np.arange(episode_count, dtype=np.int32))
        outcomes, turns, _ = arena.runner.run_episodes(population, schedule, "decisions")
        assert turns is not None
        arena.record_outcomes(outcomes)
        inputs = turns.inputs
    arena.history.input_encodings.add_samples(signature.inputs, inputs, arena.runner.nonfinite_columns)
