"""Policy gradient training from episode scores, with new parameter noise in each segment of an episode.

Each perturbation is credited with the change in the team's state value over its segment. An episode therefore yields
several gradient samples, each specific to the inputs of its segment, where the evolution strategy yields one.
"""

from collections import deque
from typing import Any, NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..optimization.network_space import add_linear_offsets
from ..policies import Decision, Network, PolicyInput
from ..policies.transient import TransientPolicy
from ..training.arena import Arena
from ..training.batch_sizes import compute_window_size
from ..training.pipeline import EpisodePipeline
from ..trajectories.turns import Turns
from .lstd import EpisodeSegments, LstdValueFunction

_SEGMENTS_PER_EPISODE = 8  # on average; over shorter segments, the change in value is below the estimation error
_PERTURBATIONS_PER_EPISODE = 24  # a longer episode cycles through them
# Noise is in units of preactivation. Smaller noise has almost no measurable effect.
_TEAM_NOISE_STD = 1.8  # shared by all agents
_AGENT_NOISE_STD = 1.5  # along the inputs in which agents differ
_FINAL_NOISE_SCALE = 0.4  # noise decays, because the optimum under large noise differs from the noiseless optimum
_AGENT_GRADIENT_WEIGHT = 3  # inputs vary much less between agents than over time
_EIGENVALUE_FLOOR = 0.05  # directions with less variance between agents get almost no noise
_WHITENING_EXPONENT = 1.4  # the other directions get about equal noise
_BATCH_SIZE_FACTOR = 0.85  # episodes per batch, divided by the square root of the budget
_TRACE_DECAY = 0.3  # the fraction of a segment's advantage that is added to the previous segment's
_MAX_STORED_BATCHES = 8  # their advantages are recomputed with the latest value function
_BATCH_WEIGHT_DECAY = 0.6  # per iteration of age
_INITIAL_STEP_SIZE = 0.45  # the typical change in a preactivation per iteration
_FINAL_STEP_SIZE = 0.27
_DAMPING = 1.0  # limits steps in directions in which the inputs barely vary
_WEIGHT_DECAY = 0.02  # per iteration; keeps input weight offsets that only drift near 0
_POLYAK_RATE = 0.3  # of the averaged weights, which are returned


class _PerturbedPolicy(TransientPolicy):
    """A policy whose members switch to the next of their perturbed `networks` every `segment_length` turns."""

    kind = "nudged"  # part of the keys in stored checkpoints

    def __init__(self, networks: Network, segment_length: int) -> None:
        self.signature = networks.signature
        self._networks = networks
        self._segment_length = segment_length

    def __len__(self) -> int:
        return len(self._networks) // _PERTURBATIONS_PER_EPISODE

    def select(self, member_indices: Any) -> Self:
        network_indices = np.arange(len(self._networks)).reshape(-1, _PERTURBATIONS_PER_EPISODE)[member_indices]
        return type(self)(self._networks.select(network_indices.ravel()), self._segment_length)

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        perturbation_indices = policy_input.turn_indices // self._segment_length % _PERTURBATIONS_PER_EPISODE
        network_indices = policy_input.member_indices * _PERTURBATIONS_PER_EPISODE + perturbation_indices
        return self._networks.compute_decisions(policy_input._replace(member_indices=network_indices))

    def compute_fingerprint(self) -> bytes:
        return b"%d " % self._segment_length + self._networks.compute_fingerprint()


class _PerturbationBatch(NamedTuple):
    """The segments of one iteration, and the preactivation noise that was applied in each."""

    segments: EpisodeSegments
    feature_differences: Float64Array  # [segment, feature]
    team_noise: Float64Array  # [segment, output unit]: the noise in the team's mean preactivation
    agent_noise: Float64Array  # [initial decision, output unit]: each agent's additional noise

    @classmethod
    def from_segments(
        cls, segments: EpisodeSegments, feature_differences: Float64Array, perturbations: Float64Array
    ) -> Self:
        """Project `perturbations`, indexed [episode, perturbation, output unit, weight], onto the segments' inputs."""
        segment_perturbations = perturbations[
            segments.episode_indices, segments.segment_indices % _PERTURBATIONS_PER_EPISODE
        ]
        decision_counts = segments.initial_decision_counts
        agent_noise = [
            (unit_perturbations.repeat(decision_counts, axis=0) * segments.agent_deviations).sum(axis=1)
            for unit_perturbations in segment_perturbations.swapaxes(0, 1)
        ]
        return cls(
            segments,
            feature_differences,
            np.einsum("luw,lw->lu", segment_perturbations, segments.mean_inputs),
            np.column_stack(agent_noise),
        )

    def estimate_gradient(self, value_function: LstdValueFunction) -> Float64Array:
        """Estimate the gradient of the score with respect to the input-to-output weights and output biases."""
        segments = self.segments
        td_errors = segments.terminal_scores - self.feature_differences @ value_function.weights
        advantages = td_errors
        for _ in range(_SEGMENTS_PER_EPISODE):
            advantages = td_errors + _TRACE_DECAY * np.roll(advantages, -1) * segments.successor_mask
        advantages = advantages - advantages.mean()
        decision_counts = segments.initial_decision_counts
        agent_advantages = _AGENT_GRADIENT_WEIGHT * (advantages / decision_counts).repeat(decision_counts)
        return np.asarray(
            (self.team_noise.T * advantages) @ segments.mean_inputs
            + (self.agent_noise.T * agent_advantages) @ segments.agent_deviations
        )


def _compute_noise_transform(agent_deviations: Float64Array) -> Float64Array:
    """Return a matrix that maps standard normal noise to weights whose preactivations vary by about 1 in a team."""
    eigenvalues, eigenvectors = np.linalg.eigh(agent_deviations.T @ agent_deviations / len(agent_deviations))
    scales = eigenvalues.clip(0) / (eigenvalues.clip(0) + _EIGENVALUE_FLOOR) ** _WHITENING_EXPONENT
    return np.asarray((eigenvectors * scales) @ eigenvectors.T / max(np.sqrt(scales**2 @ eigenvalues.clip(0)), 1))


def _sample_perturbations(
    rng: np.random.Generator, episode_count: int, output_unit_count: int, noise_transform: Float64Array
) -> Float64Array:
    """Return weight noise, indexed [episode, perturbation, output unit, weight]. The last weight is the bias."""
    shape = episode_count, _PERTURBATIONS_PER_EPISODE, output_unit_count, len(noise_transform)
    perturbations = _AGENT_NOISE_STD * rng.standard_normal(shape) @ noise_transform
    perturbations[..., -1] = _TEAM_NOISE_STD * rng.standard_normal(shape[:-1])
    return perturbations


def train_network_by_perturbation(arena: Arena, network: Network, sample_turns: Turns) -> Network:
    """Train the output biases and input-to-output weights of `network` within the budget of `arena`.

    `sample_turns` is used to estimate the episode length.
    """
    decision_interval = arena.runner.decide_every
    output_unit_count = network.output_weights.shape[1]
    input_count = len(network.signature.inputs)
    if not sample_turns.row_count or not arena.remaining:
        return network
    mean_episode_length = float(np.mean(sample_turns.turn + sample_turns.left + 1))
    segment_length = decision_interval * max(round(mean_episode_length / _SEGMENTS_PER_EPISODE / decision_interval), 1)
    iteration_count = max(int(arena.remaining**0.5 / _BATCH_SIZE_FACTOR), 1)
    value_function = LstdValueFunction(input_count, arena.rng)
    recent_batches = deque[_PerturbationBatch](maxlen=_MAX_STORED_BATCHES)
    offset, average_offset = np.zeros((2, output_unit_count, input_count + 1))
    noise_transform = np.zeros((input_count + 1, input_count + 1))
    step_sizes = np.geomspace(_INITIAL_STEP_SIZE, _FINAL_STEP_SIZE, iteration_count)
    # A lag biases an on-policy gradient, so there is none by default.
    window_size = compute_window_size(arena.remaining, arena.parallel_episodes) if arena.parallel_episodes else 0
    pipeline = EpisodePipeline[Float64Array](window_size)
    submitted_count = 0
    for step_size in step_sizes:
        while submitted_count < iteration_count and pipeline.has_capacity(
            batch_size := arena.remaining // (iteration_count - submitted_count)
        ):
            noise_scale = _FINAL_NOISE_SCALE ** (submitted_count / iteration_count)
            perturbations = (
                _sample_perturbations(arena.rng, batch_size, output_unit_count, noise_transform) * noise_scale
            )
            population = add_linear_offsets(network, (offset + perturbations).reshape(-1, *offset.shape))
            arena.recommend_policy(add_linear_offsets(network, average_offset[None]))
            pipeline.submit_batch(arena, _PerturbedPolicy(population, segment_length), batch_size, perturbations)
            submitted_count += 1
        results, perturbations = pipeline.consume_oldest_batch()
        if not results.turns.row_count:
            continue
        segments = EpisodeSegments.from_results(results, network.scaling, segment_length)
        recent_batches.appendleft(
            _PerturbationBatch.from_segments(segments, value_function.update_weights(segments), perturbations)
        )
        noise_transform = _compute_noise_transform(segments.agent_deviations)
        gradient = sum(
            _BATCH_WEIGHT_DECAY**age * batch.estimate_gradient(value_function)
            for age, batch in enumerate(recent_batches)
        )
        observed_inputs = np.vstack([batch.segments.initial_inputs for batch in recent_batches], dtype=np.float64)
        second_moments = observed_inputs.T @ observed_inputs / len(observed_inputs)
        direction = np.linalg.solve(second_moments + _DAMPING * np.eye(input_count + 1), np.transpose(gradient)).T
        offset[:, :-1] *= 1 - _WEIGHT_DECAY
        preactivation_rms = np.sqrt(np.trace(direction @ second_moments @ direction.T) / output_unit_count)
        offset += step_size * direction / (preactivation_rms or 1)
        average_offset += _POLYAK_RATE * (offset - average_offset)
    return add_linear_offsets(network, average_offset[None])
