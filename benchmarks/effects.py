"""Accuracy and cost of the Sobol indices: `python effects.py [functions | ishigami | grid | default | large]...`.

`functions` needs SALib, from the `peers` extra. `default` and `large` measure time, so run them on an idle machine.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from scipy.stats import qmc

from common import EXAMPLES_DIRECTORY, select_benchmarks
from tests.support.sobol_functions import FUNCTIONS, ISHIGAMI, compute_exact_indices, write_sweep_study
from turnlink.bridge import InProcess
from turnlink.learner import Constant
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.trajectories.schedule import Schedule, sample_latin_hypercube
from turnlink.simulator import ScenarioSet
from turnlink.workflows import load_results, run_study
from turnlink.workflows.sensitivity.analyzer import SobolAnalyzer

EPISODE_COUNT = 500
SEEDS = range(1, 21)
GRID_FACTORS = {
    "squads.movers.kill_probability": {"low": 0.02, "high": 0.3},
    "squads.guards.kill_probability": {"low": 0.02, "high": 0.2},
    "squads.guards.count": {"low": 10, "high": 30},
    "squads.guards.start.x": {"low": 26, "high": 42},
}
GRID_BASE_POINT_COUNT = 2**16


def measure_turnlink_error(function_name, seed):
    """Return the largest error of any first-order or total index, and the coverage of the confidence intervals.

    Coverage counts only the indices whose exact value exceeds 0.02.
    """
    function = FUNCTIONS[function_name]
    exact_indices = compute_exact_indices(function_name)
    rng = np.random.default_rng(seed)
    points = sample_latin_hypercube(rng, EPISODE_COUNT, function.factors).T
    analyzer = SobolAnalyzer(dict(enumerate(points)))
    result = analyzer.analyze_outcome(function.play(points, rng), is_deterministic=not function.noise)
    # After the factor, each row has (estimate, lower bound, upper bound) for the first-order index, then for the total.
    columns = np.array(sorted(result.sobol_indices))[:, 1:].T
    estimates, lower_bounds, upper_bounds = columns[[0, 3]], columns[[1, 4]], columns[[2, 5]]
    covered_mask = (lower_bounds <= exact_indices) & (exact_indices <= upper_bounds)
    return np.abs(estimates - exact_indices).max(), covered_mask[exact_indices > 0.02].mean()


def measure_salib_error(function_name, episode_count, seed):
    """Return SALib's largest error, on the smallest power-of-two Saltelli design that exceeds `episode_count`."""
    from SALib.analyze.sobol import analyze
    from SALib.sample.sobol import sample

    function = FUNCTIONS[function_name]
    factor_count = function.factors
    problem = {
        "num_vars": factor_count,
        "names": list(map(str, range(factor_count))),
        "bounds": [[0, 1]] * factor_count,
    }
    base_point_count = 1 << (episode_count // (factor_count + 2)).bit_length()
    points = sample(problem, base_point_count, calc_second_order=False, seed=seed).T
    values = function.play(points, np.random.default_rng(seed))
    result = analyze(problem, values, calc_second_order=False, num_resamples=2, seed=seed)
    return float(np.abs(np.array([result["S1"], result["ST"]]) - compute_exact_indices(function_name)).max())


def benchmark_functions():
    """Compare turnlink's and SALib's errors on functions whose indices are known."""
    print(f"{'':26}{'median':>8}{'worst':>8}{'coverage':>9}   SALib's median, from 500 and 5,000 episodes")
    for name in FUNCTIONS:
        errors, coverages = np.array([measure_turnlink_error(name, seed) for seed in SEEDS]).T
        salib_medians = "  ".join(
            f"{np.median([measure_salib_error(name, episode_count, seed) for seed in SEEDS]):.3f}"
            for episode_count in (EPISODE_COUNT, 10 * EPISODE_COUNT)
        )
        print(f"{name:26}{np.median(errors):8.3f}{errors.max():8.3f}{coverages.mean():9.0%}   {salib_medians}")


def benchmark_ishigami():
    """Run complete studies with the Ishigami function as an external simulator."""
    study_path = EXAMPLES_DIRECTORY / "sweep/ishigami.study.yaml"
    for design in ("latin-hypercube", "sobol", "orthogonal"):
        errors = []
        for seed in SEEDS[:5]:
            with tempfile.TemporaryDirectory() as output_directory:
                report_path = run_study(study_path, output_directory, 1, {"design": design, "seed": seed})
                effects = load_results(report_path).effects.sort_values("factor")
                errors.append(np.abs(effects[["first_order", "total"]].to_numpy().T - ISHIGAMI).max())
        print(f"Ishigami, {design}: the maximum error over {len(errors)} seeds is {max(errors):.4f}")


def scale_to_grid_factors(points):
    """Map `points` of the unit cube, indexed [factor, point], to values of `GRID_FACTORS`."""
    factors = {}
    for (name, bounds), fractions in zip(GRID_FACTORS.items(), points, strict=True):
        low = bounds["low"]
        width = bounds["high"] - low
        factors[name] = low + ((fractions * (width + 1)).astype(int) if isinstance(low, int) else fractions * width)
    return factors


def estimate_saltelli_indices(scenario):
    """Return the (first-order, total) indices of `scenario` on a Saltelli design, keyed by (outcome, factor).

    Every episode has its own seed, so noise cancels in the products. The variance due to the factors is the covariance
    of two runs of the same points.
    """
    runner = EpisodeRunner(InProcess(ScenarioSet(scenario).create_simulator(None)))
    rng = np.random.default_rng(0)
    factor_count = len(GRID_FACTORS)

    def simulate_points(points):
        seeds = rng.integers(2**31, size=GRID_BASE_POINT_COUNT, dtype=np.int32)
        return runner.run_episodes(Constant(), Schedule(seeds, scale_to_grid_factors(points))).outcomes

    points_a, points_b = np.split(qmc.Sobol(2 * factor_count, seed=0).random(GRID_BASE_POINT_COUNT).T, 2)
    outcomes_a = simulate_points(points_a)
    replicate_outcomes = simulate_points(points_a)
    outcomes_b = simulate_points(points_b)
    factor_masks = np.eye(factor_count, dtype=bool)[:, :, None]
    mixed_outcomes = [simulate_points(np.where(mask, points_b, points_a)) for mask in factor_masks]
    indices = {}
    for outcome in outcomes_a:
        mean = outcomes_a[outcome].mean()
        values_a = outcomes_a[outcome] - mean
        values_b = outcomes_b[outcome] - mean
        replicate_values = replicate_outcomes[outcome] - mean
        variance = np.mean(values_a * replicate_values)
        for factor, outcomes in zip(GRID_FACTORS, mixed_outcomes, strict=True):
            difference = outcomes[outcome] - mean - replicate_values
            first_order = np.mean(values_b * difference) / variance
            total = -np.mean(values_a * difference) / variance
            indices[outcome, factor] = first_order, total
    return indices


def benchmark_grid():
    """Compare the indices from a sweep of 6,000 episodes with those from a large Saltelli design."""
    overrides = {"adapt": [], "factors": GRID_FACTORS, "test_episodes": 6000}
    with tempfile.TemporaryDirectory() as output_directory:
        results = load_results(run_study("assault", output_directory, 1, overrides))
        effects = results.effects.set_index(["outcome", "factor"])
        scenario = results.study.scenario
    reference_indices = estimate_saltelli_indices(scenario)
    print(f"{'':54}{'first-order':>11}{'Saltelli':>11}{'total':>20}{'Saltelli':>11}")
    errors = []
    for (outcome, factor), (first_order, total) in reference_indices.items():
        row = effects.loc[outcome, factor]
        print(f"{outcome:20}{factor:34}{row.first_order:11.3f}{first_order:11.3f}{row.total:20.3f}{total:11.3f}")
        errors += [abs(row.first_order - first_order), abs(row.total - total)]
    print(f"Absolute differences of {len(errors)} indices: median {np.median(errors):.3f}, maximum {max(errors):.3f}")


def time_analysis(label, study, output_directory):
    """Run `study`, then print the wall time and peak memory of rerunning its `compare` and `report` jobs.

    The time includes Snakemake's startup, which a complete study needs anyway.
    """
    command = [sys.executable, "-m", "turnlink.workflows", "study", study, "--out", output_directory]
    subprocess.run(command, check=True, capture_output=True)
    for job_name in ("compare", "report"):
        Path(output_directory, f".turnlink/ledger/{job_name}.json").unlink()
    start_time = time.monotonic()
    peak_bytes = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as study_process:
        while study_process.poll() is None:
            with contextlib.suppress(psutil.Error):
                processes = [study_process, *study_process.children(recursive=True)]
                peak_bytes = max(peak_bytes, *(process.memory_info().rss for process in processes))
            time.sleep(0.05)
    if study_process.returncode:
        raise subprocess.CalledProcessError(study_process.returncode, command)
    wall_seconds = time.monotonic() - start_time
    print(f"{label}: {wall_seconds:.1f} s including Snakemake's startup, peak {peak_bytes / 2**20:.0f} MB")


def benchmark_default_study():
    with tempfile.TemporaryDirectory() as output_directory:
        time_analysis("the default study", "assault", output_directory)


def benchmark_large_sweep():
    with tempfile.TemporaryDirectory() as directory:
        study_path = write_sweep_study(Path(directory), "wide", test_episodes=200_000)
        time_analysis("50 factors, 200,000 episodes", study_path, Path(directory, "out"))


def main():
    benchmarks = {
        "functions": benchmark_functions,
        "ishigami": benchmark_ishigami,
        "grid": benchmark_grid,
        "default": benchmark_default_study,
        "large": benchmark_large_sweep,
    }
    for benchmark in select_benchmarks(benchmarks):
        benchmark()


if __name__ == "__main__":
    main()
