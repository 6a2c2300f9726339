"""An in-process simulator whose episodes are generators."""

import numpy as np

from turnlink.bridge import Description, InProcess
from turnlink.bridge.protocol.step_data import EndedEpisodes, State, StepResponse
from turnlink.learner import Arena
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.training.arena import build_signature
from turnlink.learner.training.objective import Objective


class ScriptedSimulator:
    """A simulator that runs one `script(rng)` generator per episode.

    The generator yields the columns of each state, receives the parameter values by name, and returns the score (or
    a tuple of all outcomes) and the columns of the final state, or None.
    """

    def __init__(self, script, capacity=64, **description):
        self.description = Description.from_dict({"outcomes": ["score"]} | description)
        self.capacity = capacity
        self._script = script
        self._running = []

    def step(self, request):
        pending = []
        offset = 0
        for episode, generator, state in self._running:
            controlled_count = state.get_controlled_mask(self.description).sum()
            values = request.values[:, offset : offset + controlled_count]
            pending.append((episode, generator, dict(zip(request.parameters, values, strict=True))))
            offset += controlled_count
        for episode, seed in zip(*request.start[:2], strict=True) if request.start else ():
            pending.append((episode, self._script(np.random.default_rng(seed)), None))
        self._running = []
        ended = []
        for episode, generator, parameters in pending:
            try:
                self._running.append((episode, generator, self._build_state(episode, generator.send(parameters))))
            except StopIteration as stop:
                ended.append((episode, *stop.value))
        running_states = State.concatenate_states([state for *_, state in self._running]) if self._running else None
        return StepResponse(running_states, self._build_ended_episodes(ended, request.last_state) if ended else None)

    def _build_ended_episodes(self, ended, needs_last_state):
        episodes, scores, final_columns = zip(*ended, strict=True)
        last_states = None
        if needs_last_state and final_columns[0] is not None:
            last_states = State.concatenate_states(list(map(self._build_state, episodes, final_columns, strict=True)))
        return EndedEpisodes(
            np.array(episodes, np.int32), np.array(scores, float).reshape(len(episodes), -1).T, last_states
        )

    def _build_state(self, episode, columns):
        dtype = self.description.precision
        world_names, _, agent_names = self.description.expanded_columns
        agents = np.array([columns[name] for name in agent_names], dtype)
        world = np.array([columns[name] for name in world_names], dtype).reshape(-1, 1)
        index_arrays = (np.array([value], np.int32) for value in (episode, 1, agents.shape[1]))
        return State(*index_arrays, world, np.empty((0, 1), dtype), agents)


def make_simulator_arena(simulator, budget, seed=0, reward=None, **options):
    """Return an arena that adapts all parameters of the in-process `simulator` to maximize its score."""
    description = simulator.description
    signature = build_signature(description, tuple(description.parameters), None)
    runner = EpisodeRunner(InProcess(simulator), reward=reward)
    rng = np.random.default_rng(seed)
    return Arena(runner, signature, budget, rng, objective=Objective(success=None), **options)
