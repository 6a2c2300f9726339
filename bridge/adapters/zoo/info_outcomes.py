"""Conversion of the numbers in an environment's `info` dictionaries to outcomes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...compatibility import Self

BASE_OUTCOMES = ("score", "turns", "truncated")
"""The outcomes of every environment."""


def _to_identifier(key: object) -> str:
    """Return `key` as a name that an expression can contain."""
    return re.sub(r"\W|^(?=\d)|^$", "_", str(key))


def _iter_numbers(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the name and value of each scalar in `info`. The keys of nested dictionaries are joined by `_`."""
    for key, value in info.items():
        if isinstance(value, np.generic | np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, int | float) and key != "action_mask":
            yield _to_identifier(f"{prefix}{key}"), value
        # RecordEpisodeStatistics repeats `score` and `turns`, and adds the wall-clock time, which is not reproducible.
        elif isinstance(value, Mapping) and value.keys() != {"r", "l", "t"}:
            yield from _iter_numbers(value, f"{prefix}{key}_")


class InfoAccumulator:
    """Accumulates the numbers in the `info` dictionaries of `agents` over one episode.

    Attributes:
        last_values: The last value of each key, by key and then by agent.
    """

    def __init__(self, agents: Collection[Any]) -> None:
        self.last_values: defaultdict[str, dict[Any, float]] = defaultdict(dict)
        self._agents = agents
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._acting_agents: set[Any] = set()

    def add_infos(self, infos: Mapping[Any, Any], active_agents: Iterable[Any]) -> None:
        """Add the `infos` of a time step, after which `active_agents` act. Sums count one `info` per action."""
        for agent, info in infos.items():
            if agent in self._agents and isinstance(info, Mapping):
                for key, value in _iter_numbers(info):
                    self.last_values[key][agent] = value
                    self._sums[key] += value if agent in self._acting_agents else 0
                self._acting_agents.discard(agent)
        self._acting_agents.update(active_agents)

    def compute_last_value(self, key: str, is_flag: bool) -> float | None:
        """Return the mean over agents of the last value of `key`. An absent value is 0 if `is_flag`, else omitted."""
        values = self.last_values.get(key, {}).values()
        agent_count = len(self._agents) if is_flag else len(values)
        return sum(values) / agent_count if agent_count else None

    def compute_sum(self, key: str) -> float:
        """Return the mean over agents of the sum of `key` over the episode."""
        return self._sums.get(key, 0.0) / len(self._agents)


class InfoOutcomes:
    """The outcomes of the `info` entries `keys`: `KEY` is the last value, and `KEY_sum` is the sum over all steps.

    Args:
        keys: The keys, with those of nested dictionaries joined by `_`.
        flag_keys: The keys whose absence means 0.
        reserved_names: Names that take the prefix `info_`, in addition to `BASE_OUTCOMES`.
    """

    def __init__(
        self, keys: Iterable[str], flag_keys: Collection[str] = (), reserved_names: Iterable[str] = ()
    ) -> None:
        self._keys = sorted(set(map(_to_identifier, keys)))
        self._flag_keys = {"success", *flag_keys}
        used_names = {*BASE_OUTCOMES, *reserved_names}
        self.names: list[str] = []
        for name in (*self._keys, *(f"{key}_sum" for key in self._keys)):
            while name in used_names:
                name = f"info_{name}"
            used_names.add(name)
            self.names.append(name)

    @classmethod
    def from_probe_episodes(cls, accumulators: Sequence[InfoAccumulator]) -> Self:
        """Return the outcomes of every key that occurs in `accumulators`."""
        values_by_key: defaultdict[str, list[float]] = defaultdict(list)
        for accumulator in accumulators:
            for key, values_by_agent in accumulator.last_values.items():
                values_by_key[key] += values_by_agent.values()
        flag_keys = [key for key, values in values_by_key.items() if all(type(value) is bool for value in values)]
        # The learner requires an outcome named `success` to be 0 or 1.
        is_success_binary = all(
            accumulator.compute_last_value("success", is_flag=True) in (0, 1) for accumulator in accumulators
        )
        return cls(values_by_key, flag_keys, () if is_success_binary else ["success"])

    def compute_outcomes(self, accumulator: InfoAccumulator) -> dict[str, float | None]:
        """Return the value of each of `names` in the episode of `accumulator`, or None if it is missing."""
        last_values = [accumulator.compute_last_value(key, key in self._flag_keys) for key in self._keys]
        values = [*last_values, *map(accumulator.compute_sum, self._keys)]
        return dict(zip(self.names, values, strict=True))
