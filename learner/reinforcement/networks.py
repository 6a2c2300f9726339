"""Multilayer perceptrons as JAX functions, and their optimizer."""

import itertools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ...common.storage import get_user_cache_directory
from ..policies.deep_network import RMS_EPSILON

type Layers = list[tuple[Any, Any]]
"""The weights, indexed [input, unit], and the biases of each layer."""

_OUTPUT_WEIGHT_GAIN = 0.1  # initial outputs are near 0
_WEIGHT_DECAY = 0.02  # keeps a network smooth where data is sparse
_ADAMW = optax.chain(optax.scale_by_adam(), optax.add_decayed_weights(_WEIGHT_DECAY))

# XLA sizes its thread pool when it starts. At these matrix sizes, more threads only add CPU time.
# `os.environ` is left unchanged, because another thread may be copying it to launch a simulator.
os.putenv("PJRT_NPROC", "1")
CPU_DEVICE = jax.devices("cpu")[0]
if "PJRT_NPROC" in os.environ:
    os.putenv("PJRT_NPROC", os.environ["PJRT_NPROC"])
else:
    os.unsetenv("PJRT_NPROC")

# The update takes seconds to compile for each shape of network, during which the simulators run out of episodes.
if not jax.config.jax_compilation_cache_dir:
    jax.config.update("jax_compilation_cache_dir", str(get_user_cache_directory() / "jax"))  # type: ignore[no-untyped-call]


def initialize_deep_layers(sizes: list[int], rng: np.random.Generator) -> Layers:
    """Return random layers with `sizes` units, from the inputs to the outputs."""
    first_layer, *other_layers = (_sample_weights(*shape, rng) for shape in itertools.pairwise(sizes))
    other_layers[-1] *= _OUTPUT_WEIGHT_GAIN
    # With zero biases, RMS normalization would discard the magnitude of the inputs.
    return [
        (first_layer, rng.standard_normal(sizes[1], np.float32)),
        *((weights, np.zeros(weights.shape[1], np.float32)) for weights in other_layers),
    ]


def initialize_shallow_layers(input_count: int, width: int, output_count: int, rng: np.random.Generator) -> Layers:
    """Return a random hidden layer of `width` units, and an output layer that also reads the inputs."""
    output_weights = _OUTPUT_WEIGHT_GAIN * _sample_weights(input_count + width, output_count, rng)
    return [
        (_sample_weights(input_count, width, rng), rng.standard_normal(width, np.float32)),
        (output_weights, np.zeros(output_count, np.float32)),
    ]


def _sample_weights(input_count: int, unit_count: int, rng: np.random.Generator) -> Any:
    return rng.standard_normal((input_count, unit_count), np.float32) / max(input_count, 1) ** 0.5


def apply_layers(layers: Layers, inputs: jax.Array) -> jax.Array:
    """Return the outputs for `inputs`, both indexed [row, unit].

    With one hidden layer this is the forward pass of `Network`, and with more it is that of `DeepNetwork`.
    """
    *hidden_layers, (output_weights, output_biases) = layers
    for weights, biases in hidden_layers:
        preactivations = inputs @ weights + biases
        if len(hidden_layers) == 1:
            inputs = jnp.concatenate([inputs, jax.nn.sigmoid(preactivations)], axis=1)
        else:
            mean_squares = jnp.square(preactivations).mean(axis=1, keepdims=True)
            inputs = jax.nn.relu(preactivations * jax.lax.rsqrt(mean_squares + RMS_EPSILON))
    return jnp.asarray(inputs @ output_weights + output_biases)


def initialize_moments(parameters: Any) -> Any:
    """Return the optimizer's initial state. Building it in NumPy avoids compiling a function for each shape."""
    return jax.tree.map(lambda moment: np.zeros(moment.shape, moment.dtype), jax.eval_shape(_ADAMW.init, parameters))


def apply_gradients(parameters: Any, gradients: Any, moments: Any, learning_rate: Any) -> tuple[Any, Any]:
    """Take one AdamW step, and return the new parameters and moments."""
    updates, moments = _ADAMW.update(gradients, moments, parameters)
    return optax.apply_updates(parameters, optax.tree.scale(-learning_rate, updates)), moments
