"""Conversion of Gymnasium spaces to turnlink parameters and columns."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from ...errors import TurnlinkError

_MAX_CHOICES = 4096  # a larger Discrete space becomes an integer range
_MAX_INPUTS = 4096
_UNBOUNDED_FLOAT = 1e30  # a larger bound, such as the float32 maximum, is treated as infinite
_UNBOUNDED_INTEGER = 2**53


def get_observation_size(space: Space[Any]) -> int:
    """Return the length of a flattened observation from `space`."""
    try:
        size = spaces.flatdim(space)
    except (ValueError, NotImplementedError):
        raise TurnlinkError(f"the observation space must flatten to a fixed length, but {space} does not") from None
    if size > _MAX_INPUTS:
        raise TurnlinkError(
            f"a flattened observation has {size:,} values; wrap the environment to reduce it to at most {_MAX_INPUTS:,}"
        )
    return size


def _get_subspaces(space: Space[Any]) -> dict[Any, Space[Any]]:
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def flatten_observation(space: Space[Any], observation: Any) -> NDArray[Any]:
    """Flatten `observation` like `gymnasium.spaces.flatten`, but with NaN for every part that is None or NaN."""
    if observation is None or (isinstance(observation, float) and math.isnan(observation)):
        return np.full(spaces.flatdim(space), np.nan)
    if subspaces := _get_subspaces(space):
        return np.concatenate([flatten_observation(subspace, observation[key]) for key, subspace in subspaces.items()])
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        values = np.asarray(observation, np.float64).ravel()
        if not np.isfinite(values).all():  # an integer dtype could not hold them
            return values.astype(space.dtype) if np.dtype(space.dtype).kind == "f" else values
    return np.asarray(spaces.flatten(space, observation))


def _build_discrete_spec(first_value: int, choice_count: int) -> dict[str, Any]:
    if choice_count > _MAX_CHOICES:
        return {"default": first_value, "low": first_value, "high": first_value + choice_count - 1, "whole": True}
    return {"default": first_value, "choices": list(range(first_value, first_value + choice_count))}


def _iter_box_specs(box: spaces.Box, default_bound: float) -> Iterator[dict[str, Any]]:
    """Yield a parameter specification for each element of `box`. `default_bound` replaces infinite bounds."""
    is_integer = box.dtype is not None and box.dtype.kind != "f"
    number_type, unbounded_threshold = (int, _UNBOUNDED_INTEGER) if is_integer else (float, _UNBOUNDED_FLOAT)
    bounds = (array.ravel().tolist() for array in (box.low, box.high, box.bounded_below, box.bounded_above))
    for low, high, is_bounded_below, is_bounded_above in zip(*bounds, strict=True):
        is_bounded_below = is_bounded_below and low > -unbounded_threshold
        is_bounded_above = is_bounded_above and high < unbounded_threshold
        lower_bound = number_type(low if is_bounded_below else max(low, min(high, 0) - default_bound))
        upper_bound = number_type(high if is_bounded_above else min(high, max(low, 0) + default_bound))
        if lower_bound == upper_bound:
            yield {"default": lower_bound, "choices": [lower_bound]}
        else:
            default = min(max(0, lower_bound), upper_bound)
            yield {"default": default, "low": lower_bound, "high": upper_bound, "whole": is_integer}


def _iter_parameter_specs(space: Space[Any], name: str, default_bound: float) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and specification of a parameter for each scalar of `space`. `name` prefixes the names."""
    if isinstance(space, spaces.Discrete):
        yield name, _build_discrete_spec(int(space.start), int(space.n))
        return
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, subspace in _get_subspaces(space).items():
            yield from _iter_parameter_specs(subspace, f"{name}_{key}", default_bound)
        return
    if isinstance(space, spaces.MultiDiscrete):
        ranges = zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)
        specs = [_build_discrete_spec(first_value, choice_count) for first_value, choice_count in ranges]
    elif isinstance(space, spaces.MultiBinary):
        specs = [_build_discrete_spec(0, 2)] * spaces.flatdim(space)
    elif isinstance(space, spaces.Box):
        specs = list(_iter_box_specs(space, default_bound))
    else:
        raise TurnlinkError(
            f"unsupported action space {space}; expected Discrete, MultiDiscrete, MultiBinary, Box, Dict or Tuple"
        )
    yield from ((f"{name}_{index}", spec) for index, spec in enumerate(specs))


def _unflatten_action(space: Space[Any], values: Iterator[Any]) -> Any:
    """Build an action of `space`, consuming one item of `values` for each scalar."""
    if isinstance(space, spaces.Discrete):
        return int(next(values))
    if isinstance(space, spaces.Dict | spaces.Tuple):
        subactions = {key: _unflatten_action(subspace, values) for key, subspace in _get_subspaces(space).items()}
        return subactions if isinstance(space, spaces.Dict) else tuple(subactions.values())
    action = np.empty(space.shape or (), space.dtype)
    action.ravel()[:] = [next(values) for _ in range(action.size)]
    return action


def _flatten_nested_mask(mask: Any) -> list[Any]:
    if isinstance(mask, tuple | list) or (isinstance(mask, np.ndarray) and mask.dtype == object):
        return [entry for submask in mask for entry in _flatten_nested_mask(submask)]
    return list(np.ravel(mask).tolist())


def _count_choices(space: Space[Any]) -> int:
    return sum(len(spec.get("choices", ())) for _, spec in _iter_parameter_specs(space, "", 1))


def _flatten_action_mask(space: Space[Any], mask: Any) -> list[Any]:
    """Flatten `mask` to one entry for each choice of each parameter, nonzero where the choice is allowed.

    `mask` is None, already flat, or in the format that `Space.sample` takes.
    """
    if mask is None:
        return [1] * _count_choices(space)
    subspaces = _get_subspaces(space)
    if subspaces and (isinstance(mask, Mapping) or (isinstance(mask, tuple | list) and len(mask) == len(subspaces))):
        submasks = mask if isinstance(mask, Mapping) else dict(zip(subspaces, mask, strict=True))
        return [
            entry for key, subspace in subspaces.items() for entry in _flatten_action_mask(subspace, submasks.get(key))
        ]
    entries = _flatten_nested_mask(mask)
    if isinstance(space, spaces.MultiBinary) and len(entries) == spaces.flatdim(space):
        # In a MultiBinary mask, 0 and 1 allow only that value, and 2 allows both.
        return [entry in (bit, 2) for entry in entries for bit in (0, 1)]
    return entries


class ActionSpaceAdapter:
    """A mapping between an action space and turnlink parameters.

    Args:
        space: The action space.
        name: The prefix of the parameter names.
        default_bound: The magnitude that replaces an infinite bound.
    """

    def __init__(self, space: Space[Any], name: str, default_bound: float) -> None:
        self._space = space
        named_specs = [
            (re.sub(r"\W", "_", name), spec) for name, spec in _iter_parameter_specs(space, name, default_bound)
        ]
        self.parameters = dict(named_specs)
        if len(self.parameters) < len(named_specs):
            raise TurnlinkError(
                f"two subspaces of the action space {space} map to the same parameter name; expected unique names"
            )
        self.choices = {name: spec["choices"] for name, spec in named_specs if "choices" in spec}

    def build_action(self, values: Mapping[str, Any], row_index: int) -> Any:
        """Build the action at `row_index` of `values`, which maps each parameter name to a column."""
        return _unflatten_action(self._space, (values[name][row_index] for name in self.parameters))

    def split_mask(self, mask: Any) -> dict[str, NDArray[np.bool_]]:
        """Split the action `mask` into a boolean array of allowed choices for each parameter that has choices."""
        flat_mask = np.array(_flatten_action_mask(self._space, mask)) != 0
        offsets = np.cumsum([0, *map(len, self.choices.values())])
        if len(flat_mask) != offsets[-1]:
            raise TurnlinkError(
                f"an action_mask has {len(flat_mask)} entries, but {self._space} has {offsets[-1]} choices"
            )
        return dict(zip(self.choices, np.split(flat_mask, offsets[1:])[:-1], strict=True))

    def sample_action(self, mask: Any) -> Any:
        """Sample an action that `mask` allows, using the random generator of the space."""
        rng = self._space.np_random
        masks = self.split_mask(mask)
        values = {}
        for name, spec in self.parameters.items():
            if name in masks:
                values[name] = rng.choice(np.extract(masks[name], spec["choices"]).tolist() or [spec["default"]], 1)
            elif spec["whole"]:
                values[name] = rng.integers(spec["low"], spec["high"], 1, endpoint=True)
            else:
                values[name] = rng.uniform(spec["low"], spec["high"], 1)
        return self.build_action(values, 0)
