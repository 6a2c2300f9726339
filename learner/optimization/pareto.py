"""Pareto dominance and hypervolume. Points are indexed [point, objective], and higher is better."""

import itertools
from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array

_REFERENCE_POINT_OFFSET = 0.1  # distance below the nadir point, as a fraction of each objective's range
_SIMPLEX_DIVISIONS = {2: 400, 3: 60, 4: 24}  # divisions per simplex edge, by objective count


@cache
def _build_reference_directions(objective_count: int) -> Float64Array:
    """Return evenly spaced, strictly positive directions on the unit simplex, indexed [direction, objective]."""
    division_count = _SIMPLEX_DIVISIONS[objective_count]
    partitions = np.array(list(itertools.combinations(range(1, division_count), objective_count - 1)))
    return np.asarray(np.diff(partitions, prepend=0, append=division_count) / division_count)


def compute_ranges(points: Float64Array, default_range: Float64Array | float = 1) -> Float64Array:
    """Return the range of each objective over `points`, or `default_range` where the range is 0."""
    return np.where((ranges := np.ptp(points, axis=0)) > 0, ranges, default_range)


def normalize_points(points: Float64Array) -> Float64Array:
    """Scale each objective so that its worst value is 0 and its best is 1."""
    return np.asarray((points - points.min(axis=0)) / compute_ranges(points))


def compute_nondominated_mask(points: Float64Array) -> NDArray[np.bool_]:
    """Return a mask of the non-dominated points. Of equal points, only the first is included."""
    weakly_dominates = (points[:, None] >= points).all(axis=2)  # [i, j]: i is at least as good as j
    precedes = np.triu(np.ones_like(weakly_dominates), 1)
    return np.asarray(~(weakly_dominates & (~weakly_dominates.T | precedes)).any(axis=0))


def find_supported_points(points: Float64Array) -> list[int]:
    """Return the indices of the non-dominated `points` that maximize some weighted sum of the objectives.

    These are the points on the convex hull, which no mixture of the others dominates.
    """
    weights = np.vstack([np.eye(points.shape[1]), _build_reference_directions(points.shape[1])])
    return sorted(set((normalize_points(points)[:, None] * weights).sum(axis=2).argmax(axis=0).tolist()))


def find_neighbor_distances(points: Float64Array) -> dict[tuple[int, int], float]:
    """Return the normalized length of each edge (i, j) of the relative neighborhood graph of `points`.

    Two points are neighbors if no third point is closer to both than they are to each other.
    """
    distances = np.linalg.norm(normalize_points(points)[:, None] - normalize_points(points), axis=2)
    return {
        (i, j): float(distances[i, j])
        for i, j in itertools.combinations(range(len(points)), 2)
        if not (np.maximum(distances[i], distances[j]) < distances[i, j]).any()
    }


def select_points_by_hypervolume(
    points: Float64Array, max_count: int, required_indices: Iterable[int] = ()
) -> list[int]:
    """Return the indices of at most `max_count` points, selected greedily by hypervolume contribution.

    `required_indices` and the best point in each objective come first. Hypervolumes are summed along rays (Golovin and
    Zhang, 2020), which works for any number of objectives.
    """
    objective_count = points.shape[1]
    offset_points = normalize_points(points) + _REFERENCE_POINT_OFFSET
    ray_lengths = (offset_points[:, None] / _build_reference_directions(objective_count)).min(axis=2)
    volumes = ray_lengths**objective_count  # [point, ray]
    is_eligible = compute_nondominated_mask(points)
    extreme_indices = np.where(is_eligible[:, None], points, -np.inf).argmax(axis=0)
    selected = list(dict.fromkeys([*required_indices, *extreme_indices.tolist()]))[:max_count]
    is_eligible[selected] = False
    while len(selected) < max_count and is_eligible.any():
        contributions = (volumes - volumes[selected].max(axis=0)).clip(0).sum(axis=1)
        selected.append(int(np.where(is_eligible, contributions, -1).argmax()))
        is_eligible[selected] = False
    return selected


def select_points_by_nondominated_sorting(points: Float64Array, point_count: int) -> list[int]:
    """Return `point_count` indices of `points` by non-dominated sorting, truncating the last front by hypervolume."""
    selected = list[int]()
    remaining = np.arange(len(points))
    while len(selected) < point_count and len(remaining):
        front_mask = compute_nondominated_mask(points[remaining])
        front_indices = remaining[front_mask]
        selected += front_indices[
            select_points_by_hypervolume(points[front_indices], point_count - len(selected))
        ].tolist()
        remaining = remaining[~front_mask]
    return selected


def compute_hypervolume(points: Float64Array) -> float:
    """Return the fraction of the reference box that normalized `points` or mixtures of them dominate."""
    from scipy.spatial import ConvexHull

    if not len(points):
        return 0.0
    unit_vertices = np.array(list(itertools.product((0, 1), repeat=points.shape[1])))
    # The vertices of the box that each point dominates.
    box_vertices = (points + _REFERENCE_POINT_OFFSET)[:, None] / (1 + _REFERENCE_POINT_OFFSET) * unit_vertices
    return float(ConvexHull(box_vertices.reshape(-1, points.shape[1])).volume)
