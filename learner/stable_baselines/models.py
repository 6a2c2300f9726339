"""The construction of a Stable-Baselines3 model from a study's options, and its conversion to a policy."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
from pydantic import ConfigDict, TypeAdapter, ValidationError
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from ...bridge.errors import TurnlinkError, format_suggestion, prefix_errors
from ..policies import DeepNetwork, Signature
from ..policies.deep_network import Activation
from ..policies.network import Scaling
from ..rollout.action_codec import ActionCodec

_ACTIVATION_CLASSES: dict[Activation, type[nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh}
_POLICY_KEYWORDS = ("net_arch", "activation_fn", "log_std_init", "ortho_init", "n_critics", "optimizer_kwargs")
# The study determines these constructor parameters, or they select a feature that the trainers do not implement.
_RESERVED_OPTIONS = frozenset(
    {
        *("policy", "env", "seed", "device", "verbose", "tensorboard_log", "stats_window_size", "_init_setup_model"),
        *("use_sde", "sde_sample_freq", "use_sde_at_warmup", "optimize_memory_usage"),
        *("replay_buffer_class", "replay_buffer_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs"),
    }
)
_TD3_ACTION_NOISE = 0.1  # as in Fujimoto et al. (2018); without noise, TD3 would not explore


class _SpaceProvider(gymnasium.Env[Any, Any]):
    """An environment that only supplies the spaces. It is never stepped, since its number of agents would be fixed."""

    def __init__(self, signature: Signature) -> None:
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(signature.inputs),))
        self.action_space = ActionCodec(signature).build_space()


def create_model(algorithm: str, options: Mapping[str, Any], signature: Signature, seed: int | None) -> Any:
    """Return an untrained model on the CPU, whose environment is a `VecNormalize` that does not clip.

    Args:
        algorithm: The name of the model's class.
        options: Keyword arguments for that class, as written in a study.
        signature: The model's inputs and outputs.
        seed: If not None, the seed for the global generators of Python, NumPy and PyTorch, which the library uses.

    Raises:
        TurnlinkError: If an option is unknown or invalid.
    """
    model_class = getattr(stable_baselines3, algorithm)
    with prefix_errors("options"):
        keywords = _parse_options(model_class, options, len(signature.outputs))
        environment = VecNormalize(
            DummyVecEnv([lambda: _SpaceProvider(signature)]), clip_obs=np.inf, clip_reward=np.inf, epsilon=0
        )
        try:
            model = model_class("MlpPolicy", environment, seed=seed, device="cpu", **keywords)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise TurnlinkError(f"{algorithm} rejected {dict(options)}: {error}") from error
        if len(_list_actor_layers(model)) < 2:
            raise TurnlinkError("policy_kwargs.net_arch must give the actor at least one hidden layer")
    model.set_logger(Logger(None, []))
    return model


def _parse_options(model_class: type, options: Mapping[str, Any], output_count: int) -> dict[str, Any]:
    """Validate `options` against the annotations of `model_class`, and convert them to its keyword arguments."""
    parameters = inspect.signature(model_class).parameters
    option_types = {name: entry.annotation for name, entry in parameters.items() if name not in _RESERVED_OPTIONS}
    if "action_noise" in option_types:
        option_types["action_noise"] = float | None
    keywords: dict[str, Any] = {"action_noise": _TD3_ACTION_NOISE} if model_class is stable_baselines3.TD3 else {}
    for name, value in options.items():
        if name in parameters and name not in option_types:
            raise TurnlinkError(f"{name} cannot be set in a study; expected one of {', '.join(option_types)}")
        if name not in option_types:
            raise TurnlinkError(
                f"{model_class.__name__} has no option {name!r}; {format_suggestion(name, option_types)}"
            )
        try:
            adapter = TypeAdapter(option_types[name], config=ConfigDict(arbitrary_types_allowed=True))
            keywords[name] = adapter.validate_python(value)
        except ValidationError as error:
            raise TurnlinkError(f"{name}: {error.errors()[0]['msg'].lower()}; got {value!r}") from None
        if name in ("gamma", "gae_lambda", "tau") and not 0 <= keywords[name] <= 1:
            raise TurnlinkError(f"{name} must be from 0 to 1; got {value!r}")
        if name in ("batch_size", "buffer_size", "n_steps", "n_epochs") and keywords[name] < 1:
            raise TurnlinkError(f"{name} must be at least 1; got {value!r}")
    if (noise_scale := keywords.get("action_noise")) is not None:
        keywords["action_noise"] = NormalActionNoise(np.zeros(output_count), np.full(output_count, noise_scale))
    policy_keywords = keywords["policy_kwargs"] = dict(keywords.get("policy_kwargs") or {})
    for name in policy_keywords.keys() - _POLICY_KEYWORDS:
        raise TurnlinkError(f"policy_kwargs: unsupported key {name!r}; {format_suggestion(name, _POLICY_KEYWORDS)}")
    if "activation_fn" in policy_keywords:
        activation: Any = str(policy_keywords["activation_fn"]).lower().removeprefix("nn.")
        if activation not in _ACTIVATION_CLASSES:
            raise TurnlinkError(f"policy_kwargs.activation_fn must be relu or tanh; got {activation!r}")
        policy_keywords["activation_fn"] = _ACTIVATION_CLASSES[activation]
    return keywords


def _list_actor_layers(model: Any) -> list[nn.Linear]:
    """Return the linear layers that compute the deterministic action of `model`, in order."""
    match model:
        case stable_baselines3.PPO():
            modules = [*model.policy.mlp_extractor.policy_net, model.policy.action_net]
        case stable_baselines3.SAC():
            modules = [*model.actor.latent_pi, model.actor.mu]
        case stable_baselines3.TD3():
            modules = list(model.actor.mu)
        case _:
            modules = list(model.q_net.q_net)
    return [module for module in modules if isinstance(module, nn.Linear)]


def convert_model(model: Any, signature: Signature, scaling: Scaling) -> DeepNetwork:
    """Return a policy that decides as `model.predict(deterministic=True)` does on inputs normalized by `scaling`."""
    layers = [
        (layer.weight.detach().numpy().astype(np.float64), layer.bias.detach().numpy())
        for layer in _list_actor_layers(model)
    ]
    # Narrower layers are padded with units whose weights are 0.
    width = max(len(biases) for _, biases in layers[:-1])
    padded_layers = []
    for index, (weights, biases) in enumerate(layers):
        row_count = width if index < len(layers) - 1 else len(biases)
        padded_layer = np.zeros((row_count, (width if index else len(signature.inputs)) + 1))
        padded_layer[: len(biases), : weights.shape[1]] = weights
        padded_layer[: len(biases), -1] = biases
        padded_layers.append(padded_layer)
    *hidden_layers, output_weights = padded_layers
    is_continuous = isinstance(model.action_space, gymnasium.spaces.Box)
    is_clipped = is_continuous and isinstance(model, stable_baselines3.PPO)
    if is_clipped:  # the fraction of the range is (x + 1) / 2
        output_weights /= 2
        output_weights[:, -1] += 0.5
    elif is_continuous:  # it is (tanh(x) + 1) / 2, which equals sigmoid(2 x)
        output_weights *= 2
    activation = next(name for name, module in _ACTIVATION_CLASSES.items() if module is model.policy.activation_fn)
    return DeepNetwork(signature, scaling, hidden_layers, output_weights[None], activation, is_clipped)
