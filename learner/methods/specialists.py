"""`specialists`: one policy per cluster of cases or per design point (Abbass and Barlow, sections 8.1 and 2.3)."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.step_data import Float64Array
from ..optimization.final_selection import train_against_start
from ..policies import Constant, Policy, Signature
from ..policies.composite import is_view_compatible
from ..policies.specialists import SpecialistEnsemblePolicy, compute_initial_input_means, find_nearest_centroids
from ..rollout.input_builder import FACTOR_PREFIX
from ..training.arena import Arena
from ..training.episodes import Episodes
from .base import Method
from .evolution_strategy import EvolutionStrategyMethod
from .option_types import PositiveCount, UnitFraction

_MAX_DESIGN_POINTS = 100
_RELATIVE_NOISE_FLOOR = 1e-6  # of an input's range over whole episodes
_ROUNDING_ERROR_ULPS = 8  # units in the last place of the input's dtype


class _CaseClusters(NamedTuple):
    """A partition of the cases by nearest centroid.

    Attributes:
        input_names: The inputs on which distances are measured.
        centroids: The cluster centers, indexed [cluster, input].
        input_weights: The multiplier of each input in the distance.
        train_case_indices: The training cases of each cluster.
        validation_case_indices: The validation cases of each cluster.
    """

    input_names: tuple[str, ...]
    centroids: Float64Array
    input_weights: Float64Array
    train_case_indices: list[Any]
    validation_case_indices: list[Any]


@dataclass
class SpecialistsMethod(Method):
    """Clusters the cases and trains one policy per cluster with the evolution strategy.

    Attributes:
        clusters: The maximum number of clusters with `by: opening`.
        by: Whether to cluster by the inputs of the first decision (`opening`) or by factor levels (`factors`).
        shared: The fraction of the budget for a policy on all cases, which initializes each specialist.
    """

    clusters: PositiveCount = 3
    by: Literal["opening", "factors"] = "opening"
    shared: UnitFraction = 0.4

    def train(self, arena: Arena) -> Policy:
        if arena.start and not (self.shared and _can_be_specialist(arena.start, arena.signature)):
            return train_against_start(arena, self.train)
        clusters = self._cluster_by_initial_inputs(arena) if self.by == "opening" else self._cluster_by_factors(arena)
        # no input distinguishes the cases
        if len(clusters.centroids) == 1:
            return EvolutionStrategyMethod().train(arena)
        shared_policy = None
        if self.shared:
            shared_policy = EvolutionStrategyMethod().train(arena.limit_budget(int(arena.remaining * self.shared)))
        policies = []
        for index, (train_indices, validation_indices) in enumerate(
            zip(clusters.train_case_indices, clusters.validation_case_indices, strict=True)
        ):
            train_cases = arena.train.select_rows(train_indices)
            validation_cases = (
                arena.validation.select_rows(validation_indices) if len(validation_indices) else train_cases
            )
            cluster_budget = arena.remaining // (len(clusters.centroids) - index)
            cluster_arena = arena.limit_budget(
                cluster_budget,
                train=train_cases,
                validation=validation_cases,
                start=shared_policy,
                complete_policy=lambda policy: arena.complete_policy(shared_policy or policy),
            )
            policies.append(EvolutionStrategyMethod().train(cluster_arena))
        input_names = dict.fromkeys(
            [*clusters.input_names, *(name for policy in policies for name in policy.signature.inputs)]
        )
        padding = (0, len(input_names) - len(clusters.input_names))
        signature = replace(arena.signature, inputs=tuple(input_names))
        return SpecialistEnsemblePolicy(
            signature, np.pad(clusters.centroids, ((0, 0), padding)), np.pad(clusters.input_weights, padding), policies
        )

    def _cluster_by_initial_inputs(self, arena: Arena) -> _CaseClusters:
        """Cluster by k-means on the initial inputs that vary between cases more than between seeds of one case."""
        from sklearn.cluster import KMeans

        episode_count = max(min(arena.remaining // 60, 2000), 2)
        train_episodes = arena.draw(episode_count)
        validation_episodes = arena.draw(episode_count // 3 + 1, validation=True)
        (first_sample, noise_floor), (second_sample, _) = (
            _sample_initial_inputs(arena, train_episodes._replace(seed=arena.draw(episode_count).seed))
            for _ in range(2)
        )
        std = np.vstack([first_sample, second_sample]).std(axis=0)
        with np.errstate(all="ignore"):
            is_case_dependent = (std > noise_floor) & ((first_sample - second_sample).var(axis=0) < 0.6 * std**2)
        scale = np.divide(1, std, out=np.zeros_like(std), where=is_case_dependent)
        points = (first_sample + second_sample) / 2
        cluster_count = min(self.clusters, len(np.unique(points * scale, axis=0)))
        # an earlier limit does not cover scikit-learn's OpenMP, which was just loaded
        with threadpool_limits(1):
            labels = KMeans(cluster_count, n_init=4, random_state=arena.rng.integers(2**31)).fit_predict(points * scale)
        centroids = np.array([points[labels == index].mean(axis=0) for index in range(cluster_count)])
        validation_labels = find_nearest_centroids(
            _sample_initial_inputs(arena, validation_episodes)[0], centroids, scale
        )
        train_cases, validation_cases = (
            [episodes.case[episode_labels == i] for i in range(cluster_count)]
            for episodes, episode_labels in ((train_episodes, labels), (validation_episodes, validation_labels))
        )
        return _CaseClusters(arena.signature.inputs, centroids, scale, train_cases, validation_cases)

    def _cluster_by_factors(self, arena: Arena) -> _CaseClusters:
        """Return one cluster for each combination of the numeric factors that have 2 to 10 levels."""
        factor_names = [
            factor_name
            for factor_name, values in arena.train.factors.items()
            if values.dtype.kind in "iufb" and 1 < len(np.unique(values)) <= 10
        ]
        if not factor_names:
            raise TurnlinkError(
                "`by: factors` requires a numeric factor with 2 to 10 levels; "
                f"none of the factors {list(arena.train.factors)} meets this requirement"
            )
        train_points, validation_points = (
            np.column_stack([cases.factors[factor_name] for factor_name in factor_names]) * 1.0
            for cases in (arena.train, arena.validation)
        )
        centroids = np.unique(train_points, axis=0)
        scale = 1 / np.ptp(train_points, axis=0)
        if len(centroids) > _MAX_DESIGN_POINTS:
            raise TurnlinkError(
                f"`by: factors` supports at most {_MAX_DESIGN_POINTS} factor level combinations; got {len(centroids)}"
            )
        case_indices = (
            [np.flatnonzero(find_nearest_centroids(points, centroids, scale) == i) for i in range(len(centroids))]
            for points in (train_points, validation_points)
        )
        return _CaseClusters(tuple(FACTOR_PREFIX + name for name in factor_names), centroids, scale, *case_indices)


def _can_be_specialist(policy: Policy, signature: Signature) -> bool:
    return is_view_compatible(policy, signature.view) and list(policy.signature.outputs) == list(signature.outputs)


def _sample_initial_inputs(arena: Arena, episodes: Episodes) -> tuple[Float64Array, Float64Array]:
    """Return the mean inputs at each episode's first decision, indexed [episode, input], and their noise floors."""
    turns = arena.play(Constant(arena.signature), episodes, record=True).turns
    if not turns.row_count:
        return np.zeros((episodes.size, len(turns.inputs))), np.zeros(len(turns.inputs))
    rounding_error = _ROUNDING_ERROR_ULPS * np.finfo(turns.inputs.dtype).eps * np.abs(turns.inputs).max(axis=1)
    noise_floor = np.maximum(_RELATIVE_NOISE_FLOOR * np.ptp(turns.inputs, axis=1), rounding_error)
    turns = turns.select_rows(turns.turn == turns.turn[np.searchsorted(turns.episode, turns.episode)])
    episode_indices, row_offsets = np.unique(turns.episode, return_index=True)
    initial_inputs = compute_initial_input_means(turns.inputs, row_offsets.astype(np.int32), turns.row_count)
    points = np.tile(initial_inputs.mean(axis=0), (episodes.size, 1))
    points[episode_indices] = initial_inputs
    return points, noise_floor
