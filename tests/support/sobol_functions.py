"""Benchmark functions for sensitivity analysis, and reference Sobol indices. Points are indexed [factor, point]."""

import json
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from tests.support.simulators.sweep_functions import SIMULATORS

ISHIGAMI = np.array([[0.3139, 0.4424, 0], [0.5576, 0.4424, 0.2437]])


class BenchmarkFunction(NamedTuple):
    """`mean` takes points of the unit cube. `noise` is a standard deviation, or "bernoulli" for a binary outcome."""

    mean: Callable
    factors: int
    noise: float | str = 0

    def play(self, points, rng):
        """Sample one noisy outcome for each of `points`."""
        mean = self.mean(points)
        return 1.0 * (rng.random(len(mean)) < mean) if self.noise == "bernoulli" else rng.normal(mean, self.noise)


def compute_ishigami(u):
    x = np.pi * (2 * u - 1)
    return np.sin(x[0]) + 7 * np.sin(x[1]) ** 2 + 0.1 * x[2] ** 4 * np.sin(x[0])


def compute_g_function(u):
    a = np.array([0, 1, 4.5, 9, 99, 99, 99, 99])[:, None]
    return np.prod((np.abs(4 * u[:8] - 2) + a) / (1 + a), axis=0)


def compute_morris(u):
    w = 2 * u - 1
    w[[2, 4, 6]] = 2 * (1.1 * u[[2, 4, 6]] / (u[[2, 4, 6]] + 0.1) - 0.5)
    order = np.arange(1, 21)
    pairs = np.triu(np.where(np.maximum.outer(order, order) <= 6, -15, (-1.0) ** np.add.outer(order, order)), 1)
    triples = sum(w[i] * w[j] * w[k] for k in range(5) for j in range(k) for i in range(j))
    slopes = np.where(order <= 10, 20, (-1.0) ** order)
    return slopes @ w + (w * (pairs @ w)).sum(axis=0) - 10 * triples + 5 * w[:4].prod(axis=0)


def compute_borehole(u):
    low = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])[:, None]
    high = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])[:, None]
    # The standard symbols: radii, transmissivities and heads (upper and lower aquifer), length and conductivity.
    r_w, r, t_u, h_u, t_l, h_l, length, k_w = low + u * (high - low)
    log_ratio = np.log(r / r_w)
    resistance = 1 + 2 * length * t_u / (log_ratio * r_w**2 * k_w) + t_u / t_l
    return 2 * np.pi * t_u * (h_u - h_l) / log_ratio / resistance


def compute_friedman(u):
    return 10 * np.sin(np.pi * u[0] * u[1]) + 20 * (u[2] - 0.5) ** 2 + 10 * u[3] + 5 * u[4]


FUNCTIONS = {
    "ishigami": BenchmarkFunction(compute_ishigami, 3),
    "ishigami, noisy, 7 idle": BenchmarkFunction(compute_ishigami, 10, 2.0),
    "g-function": BenchmarkFunction(compute_g_function, 8),
    "g-function, noisy": BenchmarkFunction(compute_g_function, 8, 0.3),
    "morris": BenchmarkFunction(compute_morris, 20),
    "borehole": BenchmarkFunction(compute_borehole, 8),
    "friedman, noisy, 5 idle": BenchmarkFunction(compute_friedman, 10, 1.0),
    "steps": BenchmarkFunction(lambda u: (u[0] > 0.3) + 2.0 * (u[1] > 0.6) * (u[2] < 0.45), 5),
    "slanted step": BenchmarkFunction(lambda u: 1.0 * (u[0] + 0.7 * u[1] + 0.4 * u[2] > 1), 5),
    "only together": BenchmarkFunction(lambda u: np.prod(2 * u[:3] - 1, axis=0), 6, 0.05),
    "peak": BenchmarkFunction(lambda u: np.exp(-12 * ((u[0] - 0.4) ** 2 + (u[1] - 0.6) ** 2) - 4 * u[2] ** 2), 5),
    "coin": BenchmarkFunction(lambda u: 1 / (1 + np.exp(3 - 8 * u[0] + 6 * u[1] * u[2])), 6, "bernoulli"),
}


def compute_saltelli_indices(mean_function, factor_count, power=16):
    """Estimate first-order and total indices by Jansen's estimators, from (factor_count + 2) * 2**power evaluations."""
    points_a, points_b = np.split(qmc.Sobol(2 * factor_count, seed=0).random_base2(power).T, 2)
    values_a = mean_function(points_a)
    values_b = mean_function(points_b)
    factor_masks = np.eye(factor_count, dtype=bool)[:, :, None]
    mixed_values = np.array([mean_function(np.where(mask, points_b, points_a)) for mask in factor_masks])
    variance = np.var([values_a, values_b])
    first_order = 1 - np.mean((values_b - mixed_values) ** 2, axis=1) / 2 / variance
    total = np.mean((values_a - mixed_values) ** 2, axis=1) / 2 / variance
    return np.array([first_order, total])


@cache
def compute_exact_indices(name):
    """Return the indices of `FUNCTIONS[name]`, indexed [first-order or total, factor], to about 0.002."""
    return compute_saltelli_indices(FUNCTIONS[name].mean, FUNCTIONS[name].factors).clip(0, 1)


def write_sweep_study(directory, name, **settings):
    """Write a sweep over all factors of the simulator `name` in sweep_functions.py, and return the file's path."""
    _, declared_factors, _ = SIMULATORS[name]
    domains = {
        factor: {key: value for key, value in declaration.items() if key != "whole"}
        for factor, declaration in declared_factors.items()
    }
    simulator = {"command": [sys.executable, str(Path(__file__).parent / "simulators/sweep_functions.py"), name]}
    path = directory / f"{name}.yaml"
    path.write_text(json.dumps({"simulator": simulator, "adapt": [], "factors": domains} | settings), encoding="utf-8")
    return path
