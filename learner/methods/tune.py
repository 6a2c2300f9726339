"""`tune`: optimization of the marked numbers of a user's typed rules, or of keyword arguments of a Python function."""

from dataclasses import dataclass, field
from typing import Any, override

import numpy as np

from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import Float64Array
from ..loading.templates import PolicyTemplate, load_template
from ..optimization.bayesian_optimizer import drop_duplicate_rows
from ..optimization.selection import select_by_successive_elimination
from ..optimization.trainer import Trainer
from ..optimization.trust_region import TrustRegionSearch
from ..policies import Policy, Signature
from ..training.arena import Arena
from .base import Method

NUMBERS_SERIES = "numbers"
"""The name of the notes that have a row for each tuned number."""

_SELECTION_BUDGET_FRACTION = 0.15
_MIN_SELECTION_EPISODES = 6
_MIN_EPISODES_PER_FINALIST = 10  # with fewer, the search supplies only its best finalist
# The standard errors by which a finalist must beat the search's best, which is supported by many more episodes.
_INCUMBENT_MARGIN = 1.5


def _collect_known_values(arena: Arena, template: PolicyTemplate) -> Float64Array:
    """Return the values of `arena.start` if it was built from `template`, and then the user's values."""
    start_values = template.read_values(arena.start)
    return drop_duplicate_rows(
        np.vstack([*([] if start_values is None else [start_values]), template.numbers.defaults])
    )


def _search_finalists(arena: Arena, template: PolicyTemplate) -> Float64Array:
    """Spend the budget of `arena`, and return the most promising values first."""
    known_values = _collect_known_values(arena, template)
    if not arena.remaining:
        return known_values
    search = arena.take_earlier_search(TrustRegionSearch)
    if not (search and search.can_spend_budget(arena.remaining)):
        search = TrustRegionSearch(arena, template.numbers, template.build_policy, known_values)
    search.run_search(arena)
    arena.save_search(search)
    for name, importance in zip(template.numbers.outputs, search.estimate_importances(), strict=True):
        arena.note(NUMBERS_SERIES, number=name, importance=round(importance, 3))
    return search.select_finalists()


@dataclass
class TuneMethod(Method):
    """Tunes the numbers of a user's controller by Bayesian optimization with common random numbers.

    Attributes:
        policy: The path of typed rules with `tune(...)` markers, or `file.py:function`.
        bounds: For a function, `[low, high]` for each keyword argument to tune, optionally with `integer` or `log`.
    """

    policy: str
    bounds: dict[str, list[float | str]] = field(default_factory=dict)

    uses_inputs = False  # the controller selects its own inputs, and its result needs no rule extraction
    trains_roles = False

    def _load_template(self, signature: Signature, description: Description) -> PolicyTemplate:
        return load_template(self.policy, self.bounds, signature, description)

    @override
    def validate_signature(self, signature: Signature, description: Description) -> None:
        self._load_template(signature, description)

    @override
    def build_initial_policy(self, arena: Arena) -> Policy:
        template = self._load_template(arena.signature, arena.description)
        return template.build_policy(template.numbers.defaults[None])

    @override
    def train(self, arena: Arena) -> Policy:
        template = self._load_template(arena.signature, arena.description)
        selection_budget = max(int(_SELECTION_BUDGET_FRACTION * arena.remaining), _MIN_SELECTION_EPISODES)
        known_values = _collect_known_values(arena, template)
        finalists = _search_finalists(arena.limit_budget(arena.remaining - selection_budget), template)
        finalist_count = max(arena.remaining // _MIN_EPISODES_PER_FINALIST - len(known_values), 1)
        candidates = drop_duplicate_rows(np.vstack([finalists[:finalist_count], known_values]))
        population = template.build_policy(candidates)
        best_index = select_by_successive_elimination(arena, population, arena.remaining, _INCUMBENT_MARGIN)
        return template.build_policy(candidates[[best_index]])

    @override
    def create_trainer(self, arena: Arena) -> Trainer:
        return Trainer(self.train, train_pareto_front=self._train_candidates, train_constrained=self._train_candidates)

    def _train_candidates(self, arena: Arena) -> list[Policy]:
        template = self._load_template(arena.signature, arena.description)
        return [template.build_policy(values[None]) for values in _search_finalists(arena, template)]

    def tabulate_numbers(
        self, policy: Policy, notes: list[dict[str, Any]], signature: Signature, description: Description
    ) -> list[dict[str, Any]]:
        """Return a row for each number, with its value in the trained `policy` and its latest importance in `notes`.

        The value `after` is None if `policy` is a mixture.
        """
        template = self._load_template(signature, description)
        values = template.read_values(policy)
        importances = {row["number"]: row["importance"] for row in notes}
        return [
            {
                "number": name,
                "before": domain.default,
                "after": None if values is None else float(values[index]),
                "low": domain.low,
                "high": domain.high,
                "importance": importances.get(name),
            }
            for index, (name, domain) in enumerate(template.numbers.outputs.items())
        ]
