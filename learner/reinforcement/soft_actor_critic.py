"""The networks of an actor-critic run and their compiled update. Importing this module imports JAX."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from ...bridge.protocol.step_data import Float64Array
from ..policies import DeepNetwork, Network, Policy
from .action_space import ActionLayout, HybridActionSpace
from .features import FeatureMap
from .losses import Actor, LossSettings, compute_actor_loss, compute_critic_loss, compute_targets
from .minibatches import Minibatch, MinibatchSampler
from .networks import (
    CPU_DEVICE,
    Layers,
    apply_gradients,
    initialize_deep_layers,
    initialize_moments,
    initialize_shallow_layers,
)
from .returns import ValueNormalizer

_CRITIC_COUNT = 2
_BATCH_SIZE = 128
_CRITIC_UPDATES_PER_ACTOR_UPDATE = 2
_ACTOR_UPDATES_PER_CALL = 16  # amortizes the overhead of calling compiled code
_CRITIC_LEARNING_RATE = 1e-3
_ACTOR_LEARNING_RATE = 2e-3
_SHALLOW_LEARNING_RATE = 6e-3  # sigmoid units need larger weights than normalized ones
_TARGET_POLYAK_RATE = 0.04  # per actor update
_ACTOR_POLYAK_RATE = 0.04  # the policy is the average of about 25 actors
_INITIAL_LOG_STD = -0.7
_LOG_STD_BOUNDS = (-5.0, 0.0)
_INITIAL_TEMPERATURE = 0.02
_LOG_TEMPERATURE_RATE = 0.003
_LOG_TEMPERATURE_BOUNDS = (-14.0, 3.0)
_MAX_RESCALE_FACTOR = 2  # limits the compensation for a change of value scale, which would make weights too large


class _TrainState(NamedTuple):
    actor: Actor
    average_actor: Actor
    actor_moments: Any
    critics: list[Layers]
    target_critics: list[Layers]
    critic_moments: Any
    log_temperature: Any


class UpdateSettings(NamedTuple):
    """The settings of a series of updates.

    Attributes:
        learning_rate_scale: A multiplier of the learning rate.
        target_std: The standard deviation of the continuous actions, toward which the temperature is tuned.
        losses: The weights in the losses.
    """

    learning_rate_scale: float
    target_std: float
    losses: LossSettings


class SoftActorCritic:
    """An actor and two critics, each with two hidden layers of `width` units.

    With `shallow_width`, the actor has one hidden layer of that size instead, and becomes a `Network`. With
    `has_logged_rows`, the critics also read `Minibatch.logged_flags`.
    """

    def __init__(
        self,
        action_space: HybridActionSpace,
        width: int,
        shallow_width: int | None,
        rng: np.random.Generator,
        has_logged_rows: bool = False,
    ) -> None:
        layout = action_space.layout
        feature_count = len(action_space.signature.inputs)
        unit_count = len(action_space.unit_order)
        actor = Actor(
            initialize_deep_layers([feature_count, width, width, unit_count], rng)
            if shallow_width is None
            else initialize_shallow_layers(feature_count, shallow_width, unit_count, rng),
            np.full(layout.continuous_count, _INITIAL_LOG_STD, np.float32),  # type: ignore[arg-type]
        )
        critic_sizes = [feature_count + 2 * layout.continuous_count, width, width, 2 + 2 * sum(layout.choice_counts)]
        critics = [initialize_deep_layers(critic_sizes, rng) for _ in range(_CRITIC_COUNT)]
        if has_logged_rows:  # with zero weights, logged and played rows have equal values until the data show otherwise
            critics = [[(np.pad(weights, ((0, 1), (0, 0))), biases), *layers] for (weights, biases), *layers in critics]
        log_temperature = np.log(_INITIAL_TEMPERATURE, dtype=np.float32)
        self._state = _TrainState(
            actor, actor, initialize_moments(actor), critics, critics, initialize_moments(critics), log_temperature
        )
        self._action_space = action_space
        self._normalizer: ValueNormalizer | None = None

    @property
    def noise_stds(self) -> Float64Array:
        """The standard deviation of each continuous action, in logits of the fraction of its range."""
        return 2 * np.exp(np.asarray(self._state.actor.log_stds, np.float64))

    def update_networks(self, sampler: MinibatchSampler, update_count: float, settings: UpdateSettings) -> int:
        """Make at least `update_count` critic updates, and return their exact number."""
        self._rescale_critics(sampler.value_normalizer, sampler.has_terminal_steps)
        shape = (_ACTOR_UPDATES_PER_CALL, _CRITIC_UPDATES_PER_ACTOR_UPDATE)
        call_count = max(int(-(-update_count // np.prod(shape))), 0)
        state, settings = jax.device_put((self._state, jax.tree.map(np.float32, settings)), CPU_DEVICE)
        for _ in range(call_count):
            minibatches = sampler.sample_minibatches(shape, _BATCH_SIZE)
            state.log_temperature.block_until_ready()  # otherwise the queued minibatches would fill the memory
            state = _run_updates(state, self._action_space.layout, minibatches, settings)
        self._state = jax.device_get(state)
        return call_count * int(np.prod(shape))

    def build_policy(self, feature_map: FeatureMap) -> Policy:
        """Return the averaged actor as a policy that needs no JAX."""
        space = self._action_space
        layers = [np.vstack(layer).astype(np.float64) for layer in self._state.average_actor.layers]
        # The fraction (1 + tanh(u)) / 2 is sigmoid(2u).
        layers[-1][:, : space.layout.continuous_count] *= 2
        layers[-1] = layers[-1][:, np.argsort(space.unit_order)]
        first_layer = feature_map.convert_layer(layers[0]).T
        if len(layers) == 2:
            output_layer = feature_map.convert_layer(layers[1]).T
            return Network(space.signature, feature_map.input_scaling, first_layer[None], output_layer[None])
        return DeepNetwork(space.signature, feature_map.input_scaling, [first_layer, layers[1].T], layers[2].T[None])

    def _rescale_critics(self, normalizer: ValueNormalizer, has_terminal_steps: bool) -> None:
        """Adjust the critics' output layers, so that a new `normalizer` barely changes their values (PopArt).

        Without terminal steps, only differences between values matter, so the values follow the center instead.
        """
        old_normalizer, self._normalizer = self._normalizer or normalizer, normalizer
        scale = np.float32(
            np.clip(old_normalizer.scale / normalizer.scale, 1 / _MAX_RESCALE_FACTOR, _MAX_RESCALE_FACTOR)
        )
        shift = has_terminal_steps * np.clip((old_normalizer.center - normalizer.center) / normalizer.scale, -1, 1)

        def rescale_critic(layers: Layers) -> Layers:
            weights, biases = (scale * array for array in layers[-1])
            biases[0] += shift
            return [*layers[:-1], (weights, biases)]

        self._state = self._state._replace(
            critics=list(map(rescale_critic, self._state.critics)),
            target_critics=list(map(rescale_critic, self._state.target_critics)),
        )


@partial(jax.jit, static_argnames="layout", compiler_options={"xla_cpu_multi_thread_eigen": False})
def _run_updates(
    state: _TrainState, layout: ActionLayout, minibatches: Minibatch, settings: UpdateSettings
) -> _TrainState:
    """Update the critics on each of `minibatches`, and the actor once for each index of their first axis."""
    critic_learning_rate = _CRITIC_LEARNING_RATE * settings.learning_rate_scale
    is_shallow = len(state.actor.layers) == 2
    actor_learning_rate = (
        _SHALLOW_LEARNING_RATE if is_shallow else _ACTOR_LEARNING_RATE
    ) * settings.learning_rate_scale

    def update_critics(state: _TrainState, batch: Minibatch) -> tuple[_TrainState, jax.Array]:
        targets = compute_targets(layout, state.actor, state.target_critics, batch, settings.losses)
        gradients, advantages = jax.grad(compute_critic_loss, has_aux=True)(
            state.critics, layout, batch, targets, settings.losses
        )
        critics, moments = apply_gradients(state.critics, gradients, state.critic_moments, critic_learning_rate)
        return state._replace(critics=critics, critic_moments=moments), advantages

    def update_all_networks(state: _TrainState, batches: Minibatch) -> tuple[_TrainState, None]:
        state, advantages = jax.lax.scan(update_critics, state, batches)
        batch = jax.tree.map(lambda array: array[-1], batches)
        temperature = jax.numpy.exp(state.log_temperature)
        gradients = jax.grad(compute_actor_loss)(
            state.actor, layout, state.critics, batch, advantages[-1], temperature, settings.losses
        )
        actor, moments = apply_gradients(state.actor, gradients, state.actor_moments, actor_learning_rate)
        actor = actor._replace(log_stds=actor.log_stds.clip(*_LOG_STD_BOUNDS))
        std_error = (jax.numpy.log(settings.target_std) - actor.log_stds).sum() / max(layout.continuous_count, 1)
        return state._replace(
            actor=actor,
            actor_moments=moments,
            average_actor=optax.incremental_update(actor, state.average_actor, _ACTOR_POLYAK_RATE),
            target_critics=optax.incremental_update(state.critics, state.target_critics, _TARGET_POLYAK_RATE),
            log_temperature=(state.log_temperature + _LOG_TEMPERATURE_RATE * std_error).clip(*_LOG_TEMPERATURE_BOUNDS),
        ), None

    return jax.lax.scan(update_all_networks, state, minibatches)[0]
