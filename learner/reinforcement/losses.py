"""The losses of a soft actor-critic for continuous, discrete and hybrid actions.

A continuous action is a logit `u`, whose parameter is at the fraction `(1 + tanh(u)) / 2` of its range. Given the
features and the continuous actions, a critic outputs a base value and an advantage for each choice. The action value
is the sinh of the base value plus the advantages of the selected choices, so that errors in large values are relative.
A second head of the same form predicts the reward, which is often unknown for an agent's last decision.

With logged data, a critic has one more input, which is 1 for logged rows. It is set only while the critic is fitted, so
it absorbs any difference between the logged system and the simulator, whose values the targets and the actor use.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .action_space import ActionLayout
from .minibatches import Minibatch
from .networks import Layers, apply_layers

_ADVANTAGE_SHARPNESS = 5.0  # the actor's target logit for an advantage of typical magnitude
_GREEDY_SHARPNESS = 5.0  # sharpens the actor's softmax in the critics' targets, because the final policy is greedy
_TARGET_NOISE_SCALE = 0.5  # of the actor's noise: enough to smooth narrow peaks of the critics
_MAX_CRITIC_OUTPUT = 12.0  # sinh(12) is about 80,000
_MAX_CRITIC_GRADIENT = 30.0  # a tighter limit would underestimate rare, large losses
_REWARD_LOSS_WEIGHT = 0.5
_MASKED_LOGIT = -1e9
_SQUASHING_RATE = 0.3  # a critic's features grow as a square root beyond about 1 / this
_IMITATION_TOLERANCE = 0.1  # in logits; larger errors have a linear loss, so that the actor can copy a discontinuity
_IMITATION_GAIN = 100.0  # of the continuous actions' loss, in units of the entropy
_IMITATION_ADVANTAGE = 4.0  # the bonus of the guide's choice, in typical advantages


class Actor(NamedTuple):
    """A network whose outputs are the mean continuous actions and then the logits of the choices.

    The noise of the continuous actions does not depend on the state.
    """

    layers: Layers
    log_stds: jax.Array


class LossSettings(NamedTuple):
    """The weights in the losses that change during a run.

    Attributes:
        pessimism: From 0 for the mean of the critics to 1 for their minimum.
        individual_weight: From 1 if each agent of a team has its own reward to 0 if only their mean value is fitted.
        imitation_weight: The weight of the guide's actions in the actor's loss, from 0 to 1.
        value_weight: The weight of the critics in the actor's loss: 1, or 0 for pure imitation.
    """

    pessimism: float
    individual_weight: float
    imitation_weight: float
    value_weight: float = 1.0


def compute_targets(
    layout: ActionLayout, actor: Actor, critics: list[Layers], batch: Minibatch, settings: LossSettings
) -> jax.Array:
    """Return each row's multistep return, bootstrapped from the value of `actor` according to `critics`."""
    _, actions, logits = _run_actor(layout, actor, batch.next_features, _TARGET_NOISE_SCALE * batch.noise[::-1])
    probabilities = _apply_to_choices(jax.nn.softmax, layout, _GREEDY_SHARPNESS * logits, batch.next_action_mask)
    outputs, _ = _evaluate_actions(layout, critics, batch.next_features, actions, probabilities, settings)
    # Without bounds, sinh could turn an overestimate in a few states into divergence.
    return jnp.asarray(batch.returns + batch.discounts * jnp.sinh(_clip_outputs(outputs)).clip(*batch.value_bounds))


def compute_critic_loss(
    critics: list[Layers], layout: ActionLayout, batch: Minibatch, targets: jax.Array, settings: LossSettings
) -> tuple[jax.Array, jax.Array]:
    """Return a loss that is minimal where the values equal the mean of `targets`, and the mean advantages.

    The residual of each agent is shrunk toward the mean of its team, which is value decomposition (VDN).
    """
    losses, all_advantages = [], []
    group_mask = batch.group_mask
    for critic in critics:
        value_head, reward_head = _run_critic(
            layout, critic, batch.features, batch.continuous_actions, batch.logged_flags
        )
        outputs = _select_choices(value_head, batch.choices)
        reward_outputs = _select_choices(reward_head, batch.choices)
        predicted_rewards = jnp.sinh(_clip_outputs(reward_outputs))
        is_unknown = jnp.isnan(batch.rewards)
        residuals = (jnp.sinh(_clip_outputs(outputs)) - targets - is_unknown * predicted_rewards).reshape(
            group_mask.shape
        )
        team_residuals = residuals.mean(axis=1, keepdims=True, where=group_mask)
        residuals = group_mask * (team_residuals + settings.individual_weight * (residuals - team_residuals))
        losses.append(_compute_sinh_loss(outputs, residuals.ravel()))
        reward_residuals = jnp.where(is_unknown, 0, predicted_rewards - batch.rewards)
        losses.append(_REWARD_LOSS_WEIGHT * _compute_sinh_loss(reward_outputs, reward_residuals))
        if batch.logged_flags is not None:
            value_head, _ = _run_critic(layout, critic, batch.features, batch.continuous_actions)
        all_advantages.append(value_head[:, 1:])
    return jnp.stack(losses).sum(), jnp.stack(all_advantages).mean(axis=0)


def compute_actor_loss(
    actor: Actor,
    layout: ActionLayout,
    critics: list[Layers],
    batch: Minibatch,
    advantages: jax.Array,
    temperature: jax.Array,
    settings: LossSettings,
) -> jax.Array:
    """Return the actor's loss: SAC's for the continuous actions, and a cross-entropy for the choices.

    `advantages` are those at the recorded actions. They are used only if there are no continuous actions.
    """
    means, actions, logits = _run_actor(layout, actor, batch.features, batch.noise)
    loss = jnp.zeros(())
    if layout.continuous_count:
        # Every choice keeps some weight, or its continuous actions would stay untrained and it could never win.
        probabilities = _apply_to_choices(jax.nn.softmax, layout, logits / _ADVANTAGE_SHARPNESS, batch.action_mask)
        values, advantages = _evaluate_actions(
            layout, critics, batch.features, actions, jax.lax.stop_gradient(probabilities), settings
        )
        entropies = actor.log_stds - 2 * (actions + jax.nn.softplus(-2 * actions))  # up to a constant
        loss -= settings.value_weight * (values.mean() / temperature + entropies.sum(axis=1).mean())
        errors = optax.huber_loss(means, batch.guide_actions, delta=_IMITATION_TOLERANCE)
        loss += _IMITATION_GAIN * settings.imitation_weight * errors.sum(axis=1).mean()
    if layout.choice_counts:
        mask = batch.action_mask
        advantages = mask * _center_choices(layout, jax.lax.stop_gradient(advantages), mask)
        preferences = settings.value_weight * advantages / (jnp.abs(advantages).mean(where=mask) + 1e-8)
        preferences += _IMITATION_ADVANTAGE * settings.imitation_weight * batch.guide_choices
        target_probabilities = _apply_to_choices(jax.nn.softmax, layout, _ADVANTAGE_SHARPNESS * preferences, mask)
        loss -= (target_probabilities * _apply_to_choices(jax.nn.log_softmax, layout, logits, mask)).sum(axis=1).mean()
    return loss


def _run_actor(
    layout: ActionLayout, actor: Actor, features: jax.Array, noise: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the mean continuous actions, those actions with scaled `noise`, and the logits of the choices."""
    means, logits = jnp.split(apply_layers(actor.layers, features), [layout.continuous_count], axis=1)
    return means, means + jnp.exp(actor.log_stds) * noise, logits


def _run_critic(
    layout: ActionLayout, critic: Layers, features: jax.Array, actions: jax.Array, logged_flags: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Return the value head and the reward head. Each has a column of base values and then one per choice."""
    squashed_features = features * jax.lax.rsqrt(1 + _SQUASHING_RATE * jnp.abs(features))
    # The second encoding of the actions resolves values near the bounds of a range, such as a nearly closed valve.
    encodings = [squashed_features, 1.5 * jnp.tanh(actions), 3.0 * jnp.tanh(actions / 3)]
    inputs = jnp.concatenate(encodings if logged_flags is None else [*encodings, logged_flags], axis=1)
    (weights, biases), *other_layers = critic
    outputs = apply_layers([(weights[: inputs.shape[1]], biases), *other_layers], inputs)  # an omitted flag is 0
    value_head, reward_head = jnp.split(outputs, 2, axis=1)
    return jnp.hstack([value_head[:, :1], _center_choices(layout, value_head[:, 1:])]), reward_head


def _select_choices(head: jax.Array, choice_weights: jax.Array) -> jax.Array:
    return head[..., 0] + (head[..., 1:] * choice_weights).sum(axis=-1)


def _compute_sinh_loss(outputs: jax.Array, residuals: jax.Array) -> jax.Array:
    """Return a loss whose gradient is 0 where the `residuals` of sinh(`outputs`) have a mean of 0."""
    gradients = (residuals / jnp.cosh(_clip_outputs(outputs))).clip(-_MAX_CRITIC_GRADIENT, _MAX_CRITIC_GRADIENT)
    return (jax.lax.stop_gradient(gradients) * outputs).mean()


def _evaluate_actions(
    layout: ActionLayout,
    critics: list[Layers],
    features: jax.Array,
    actions: jax.Array,
    probabilities: jax.Array,
    settings: LossSettings,
) -> tuple[jax.Array, jax.Array]:
    """Return the critics' combined output for choices drawn with `probabilities`, and their mean advantages."""
    value_heads = jnp.stack([_run_critic(layout, critic, features, actions)[0] for critic in critics])
    outputs = _select_choices(value_heads, probabilities)
    mean_outputs = outputs.mean(axis=0)
    return mean_outputs + settings.pessimism * (outputs.min(axis=0) - mean_outputs), value_heads[..., 1:].mean(axis=0)


def _clip_outputs(outputs: jax.Array) -> jax.Array:
    return outputs.clip(-_MAX_CRITIC_OUTPUT, _MAX_CRITIC_OUTPUT)


def _center_choices(layout: ActionLayout, values: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Subtract from `values` ([row, choice]) each discrete action's mean over the choices that `mask` allows."""
    groups = [
        values[:, group] - values[:, group].mean(axis=1, keepdims=True, where=None if mask is None else mask[:, group])
        for group in layout.choice_slices
    ]
    return jnp.concatenate(groups, axis=1) if groups else values


def _apply_to_choices(
    function: Callable[[jax.Array], jax.Array], layout: ActionLayout, logits: jax.Array, mask: jax.Array
) -> jax.Array:
    """Apply `function`, such as a softmax, to each discrete action's `logits` for the choices that `mask` allows."""
    groups = [function(jnp.where(mask, logits, _MASKED_LOGIT)[:, group]) for group in layout.choice_slices]
    return jnp.concatenate(groups, axis=1) if groups else logits
