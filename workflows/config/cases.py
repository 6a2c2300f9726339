"""Sampling of a study's training, validation and test cases from its factors and design."""

import math
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError, format_suggestion
from ...bridge.protocol.description import Description, Factor
from ...bridge.protocol.step_data import Columns, Float64Array
from ...learner.trajectories.schedule import CaseTable, DataSplit, Schedule, sample_latin_hypercube, sample_test_seeds
from ...simulator.mixture import SCENARIO_FACTOR
from ..doe import MAX_CASES
from ..doe.design_table import split_text_column
from ..doe.orthogonal import compute_min_point_count, find_orthogonal_permutations
from .distributions import build_distribution
from .factor_domains import FactorDomain
from .study import Study

_DEFAULT_LEVEL_COUNT = 3  # for a range without `levels` in a factorial design
_BOOLEAN_ALIASES = {"yes": True, "no": False, 1: True, 0: False}  # accepted values of a Boolean factor


def create_rng(study: Study, repeat_number: int, *stream_labels: str) -> np.random.Generator:
    """Create a random generator that is seeded only by `study.seed`, `repeat_number` and `stream_labels`."""
    return np.random.default_rng([study.seed, repeat_number, *(zlib.crc32(label.encode()) for label in stream_labels)])


def match_name(name: str, known_names: Iterable[str]) -> str:
    """Return the only entry of `known_names` that equals `name` ignoring case, or else `name` itself."""
    matches = [known_name for known_name in known_names if known_name.lower() == name.strip().lower()]
    return matches[0] if len(matches) == 1 else name


def _resolve_factor(name: str, description: Description, setting_path: str) -> tuple[str, Factor]:
    if (name := match_name(name, description.factors)) not in description.factors:
        suggestion = format_suggestion(name, description.factors)
        raise TurnlinkError(f"{setting_path}.{name}: {description.name} has no such factor; {suggestion}")
    return name, description.factors[name]


def _normalize_value(value: Any) -> tuple[str, Any]:
    """Return a comparison key for `value`: 2, 2.0 and "2" are equal, as are True and "TRUE", but not True and 1."""
    text = str(value).strip().lower()
    try:
        number = Decimal(text)
    except InvalidOperation:
        return "text", text
    return ("number", number) if number.is_finite() else ("text", text)


def _find_choice_index(name: str, factor: Factor, value: Any, setting_path: str) -> int:
    """Return the index in `factor.choices` of the choice that matches `value`."""
    choices: Sequence[Any] = factor.choices
    exact_matches = [index for index, choice in enumerate(choices) if isinstance(value, str) and choice == value]
    matches = exact_matches or [
        index for index, choice in enumerate(choices) if _normalize_value(choice) == _normalize_value(value)
    ]
    if not matches and all(isinstance(choice, bool) for choice in choices):
        boolean_value = _BOOLEAN_ALIASES.get(_normalize_value(value)[1])
        matches = [index for index, choice in enumerate(choices) if choice is boolean_value]
    if len(matches) > 1:
        candidates = " or ".join(repr(choices[index]) for index in matches)
        raise TurnlinkError(f"{setting_path}.{name}: {value!r} is ambiguous; it could be {candidates}")
    if not matches:
        raise TurnlinkError(f"{setting_path}.{name}: {value!r} is not one of {', '.join(map(str, choices))}")
    return matches[0]


def _parse_factor_values(name: str, factor: Factor, values: list[Any], setting_path: str) -> NDArray[Any]:
    """Validate the user's `values` of `factor`, and convert them to the simulator's representation."""
    if factor.choices:
        values_by_repr = {repr(value): value for value in values}  # a set would merge True and 1
        choice_indices = {
            text: _find_choice_index(name, factor, value, setting_path) for text, value in values_by_repr.items()
        }
        return factor.levels[[choice_indices[repr(value)] for value in values]]
    limit: Any = 2**63 if factor.whole else sys.float_info.max
    for value in values:
        if isinstance(value, bool) or not isinstance(value, int | float | np.number):
            raise TurnlinkError(f"{setting_path}.{name}: {value!r} is not a number")
        if not -limit < value < limit:
            raise TurnlinkError(f"{setting_path}.{name}: {value!r} is too large for a 64-bit number")
    column = np.array(values, None if factor.whole else np.float64)
    factor.validate_values(name, column, setting_path)
    return np.array(values, np.int64) if factor.whole else column


def _compute_evenly_spaced_levels(low: float, high: float, level_count: int) -> list[Fraction]:
    """Return evenly spaced levels in exact decimal arithmetic, so that 0.1 to 0.5 includes exactly 0.3."""
    first, last = Fraction(repr(low)), Fraction(repr(high))
    return [first + (last - first) * level_index / (level_count - 1) for level_index in range(level_count)]


def _compute_geometric_levels(low: float, high: float, level_count: int) -> list[Fraction]:
    """Return levels with a constant ratio. Inner levels are rounded, so that 1 to 8 includes exactly 2 and 4."""
    inner_levels = (float(f"{level:.12g}") for level in np.geomspace(low, high, level_count)[1:-1])
    return [Fraction(min(max(level, low), high)) for level in (low, *inner_levels, high)]


def _compute_distribution_values(
    name: str, factor: Factor, domain: FactorDomain, probabilities: Float64Array
) -> NDArray[Any]:
    """Return the quantiles of a nonuniform `domain` at `probabilities`, in the simulator's representation."""
    values = build_distribution(name, domain, factor).compute_quantiles(probabilities)
    return values.astype(np.int64) if factor.whole else values


def _compute_stratum_centers(stratum_count: int) -> Float64Array:
    return (np.arange(stratum_count) + 0.5) / stratum_count


def _compute_levels(
    name: str, factor: Factor, domain: FactorDomain, default_level_count: int | None
) -> NDArray[Any] | None:
    """Return the discrete levels of `domain`, or None if it is sampled over its entire range."""
    if domain.choices is not None:
        return _parse_factor_values(name, factor, domain.choices, "factors")
    if factor.choices:
        choice_text = ", ".join(map(str, factor.choices))
        keys_text = "`distribution` is" if domain.has_distribution else "`low` and `high` are"
        raise TurnlinkError(
            f"factors.{name}: {keys_text} not allowed for a categorical factor; "
            f"expected {{choices: [{choice_text}]}}, or a subset"
        )
    configured_bounds = [bound for bound in (domain.low, domain.high) if bound is not None]
    bounds = _parse_factor_values(name, factor, configured_bounds, "factors").tolist()
    if (level_count := domain.levels or default_level_count) is None:
        return None
    if domain.has_distribution:  # equal integer levels are all kept, because each has the same probability
        return _compute_distribution_values(name, factor, domain, _compute_stratum_centers(level_count))
    compute_levels = _compute_geometric_levels if domain.scale == "log" else _compute_evenly_spaced_levels
    levels = compute_levels(bounds[0], bounds[1], level_count)
    return np.unique([round(level) if factor.whole else float(level) for level in levels])


def get_factor_domains(
    study: Study, description: Description, split: DataSplit = "train", stage_index: int | None = None
) -> dict[str, FactorDomain]:
    """Return each factor's domain in `split`, keyed by its name in `description.factors`.

    If `stage_index` is given, the factors of that training stage replace `study.factors`.
    """
    configured_domains: Mapping[str, FactorDomain]
    if stage_index is not None:
        configured_domains = study.stages[stage_index].factors
    else:
        configured_domains = {
            name: domain.test if split == "test" and domain.test else domain for name, domain in study.factors.items()
        }
    domains = {_resolve_factor(name, description, "factors")[0]: domain for name, domain in configured_domains.items()}
    if len(domains) < len(configured_domains):
        raise TurnlinkError(f"factors: two of the names {', '.join(configured_domains)} differ only in letter case")
    scenario_names = list(study.scenario or ())
    if (
        len(scenario_names) > 1
        and SCENARIO_FACTOR not in domains
        and SCENARIO_FACTOR not in _parse_design_table(study, description)
    ):
        domains[SCENARIO_FACTOR] = FactorDomain(choices=scenario_names)
    return domains


def parse_factor_column(
    description: Description, name: str, values: list[Any], setting_path: str
) -> tuple[str, NDArray[Any]]:
    """Validate a factor's `name` and `values`, and return both in the simulator's representation.

    `setting_path` prefixes error messages.
    """
    name, factor = _resolve_factor(name, description, setting_path)
    return name, _parse_factor_values(name, factor, values, setting_path)


def _parse_design_table(study: Study, description: Description) -> Columns:
    columns = study.design if isinstance(study.design, dict) else {}
    columns = split_text_column(columns, lambda name: match_name(name, description.factors) in description.factors)
    if len(lengths := set(map(len, columns.values()))) > 1 or 0 in lengths:
        raise TurnlinkError(f"design: all columns must have the same number of rows, at least 1, not {sorted(lengths)}")
    table = dict(parse_factor_column(description, header, values, "design") for header, values in columns.items())
    if len(table) < len(columns):
        raise TurnlinkError(f"design: two of the columns {', '.join(columns)} differ only in letter case")
    return table


class _DesignSpec(NamedTuple):
    """The specification of a design of experiments.

    Attributes:
        fixed_cases: The design points of a full factorial or of a design table.
        sampled_domains: The domain of each factor that is sampled in addition, by name.
        level_values: The array of values of each discrete factor in `sampled_domains`, by name.
        min_case_count: The minimum number of cases that the design requires.
    """

    fixed_cases: CaseTable
    sampled_domains: dict[str, FactorDomain]
    level_values: Columns
    min_case_count: int = 1

    def compute_case_count(self, requested_count: int) -> int:
        """Round `requested_count` up until every level occurs, and all fixed points occur equally often."""
        min_count = max([requested_count, self.min_case_count, *map(len, self.level_values.values())])
        return math.ceil(min_count / self.fixed_cases.size) * self.fixed_cases.size


def _build_design(
    study: Study, description: Description, split: DataSplit, stage_index: int | None = None
) -> _DesignSpec:
    domains = get_factor_domains(study, description, split, stage_index)
    default_level_count = _DEFAULT_LEVEL_COUNT if study.design == "factorial" else None
    levels_by_factor = {
        name: _compute_levels(name, description.factors[name], domain, default_level_count)
        for name, domain in domains.items()
    }
    levels = {name: values for name, values in levels_by_factor.items() if values is not None}
    if study.design == "factorial":
        if (case_count := math.prod(map(len, levels.values()))) > MAX_CASES:
            raise TurnlinkError(f"design: the full factorial has {case_count:,} cases; the maximum is {MAX_CASES:,}")
        grids = np.meshgrid(*levels.values(), indexing="ij")
        grid_columns = {name: grid.ravel() for name, grid in zip(levels, grids, strict=True)}
        return _DesignSpec(CaseTable(case_count, grid_columns), {}, {})
    table = _parse_design_table(study, description) if stage_index is None else {}
    if duplicate_names := table.keys() & domains.keys():
        raise TurnlinkError(
            f"factors.{min(duplicate_names)}: the factor is also a column of the `design` table; remove one definition"
        )
    min_case_count = compute_min_point_count(len(domains)) if study.design == "orthogonal" else 1
    return _DesignSpec(CaseTable(max(map(len, table.values()), default=1), table), domains, levels, min_case_count)


def _scale_unit_samples(unit_samples: Float64Array, name: str, factor: Factor, design: _DesignSpec) -> NDArray[Any]:
    """Map `unit_samples`, one axis of `design` in [0, 1), to the levels or the distribution of the factor `name`."""
    domain = design.sampled_domains[name]
    if (level_values := design.level_values.get(name)) is not None:
        # Using one offset in every stratum makes the counts of any two levels differ by at most one.
        strata, offsets = np.divmod(unit_samples * len(unit_samples), 1)
        return np.asarray(level_values[((strata + offsets[0]) / len(unit_samples) * len(level_values)).astype(int)])
    if not domain.is_uniform:
        return _compute_distribution_values(name, factor, domain, unit_samples)
    low, high = domain.low or 0, domain.high or 0
    if factor.whole:
        return int(low) + (unit_samples * (high - low + 1)).astype(np.int64)
    return low + unit_samples * (high - low)


def _sample_unit_hypercube(
    study: Study, description: Description, design: _DesignSpec, case_count: int, rng: np.random.Generator
) -> Float64Array:
    """Sample the factors of `design.sampled_domains` in [0, 1), indexed [factor, point]."""
    centers = _compute_stratum_centers(case_count)
    if study.design == "sobol" and design.sampled_domains:
        from scipy.stats import qmc

        sampler = qmc.Sobol(len(design.sampled_domains), seed=rng)
        unit_samples = sampler.random_base2((case_count - 1).bit_length())[:case_count].T
        for factor_index, name in enumerate(design.sampled_domains):
            if name in design.level_values:  # replaced by ranks, so that the levels are balanced
                unit_samples[factor_index, np.argsort(unit_samples[factor_index], kind="stable")] = centers
        return np.asarray(unit_samples)
    if study.design == "orthogonal" and design.sampled_domains:
        columns = [
            _compute_correlation_scores(centers, name, description.factors[name], design)
            for name in design.sampled_domains
        ]
        return np.asarray(centers[find_orthogonal_permutations(rng, np.array(columns, np.float64))])
    return sample_latin_hypercube(rng, case_count, len(design.sampled_domains)).T


def _compute_correlation_scores(centers: Float64Array, name: str, factor: Factor, design: _DesignSpec) -> NDArray[Any]:
    """Return the numbers whose correlations an orthogonal `design` minimizes, for the factor `name` at `centers`.

    They have the same ties as the factor's values, since ties affect correlations.
    """
    domain = design.sampled_domains[name]
    level_values = design.level_values.get(name)
    if domain.has_distribution or (domain.scale == "log" and level_values is None):
        values = _scale_unit_samples(centers, name, factor, design)
        return np.log(values) if domain.scale == "log" else values
    width = (domain.high or 0) - (domain.low or 0)
    range_value_count = width + 1 if factor.whole or not width else math.inf
    value_count = range_value_count if level_values is None else len(level_values)
    return np.floor(centers * min(value_count, len(centers)))


def _count_test_cases(study: Study, design: _DesignSpec) -> int:
    """Return the number of test cases: `test_episodes / replications`, rounded up to a valid size for `design`.

    With `replications` and no sampled factors, it is the number of fixed points regardless of `test_episodes`.
    """
    if study.replications is None:
        return design.compute_case_count(study.test_episodes)
    case_count = design.compute_case_count(
        math.ceil(study.test_episodes / study.replications) if design.sampled_domains else 1
    )
    if not 2 <= (episode_count := case_count * study.replications) <= MAX_CASES:
        raise TurnlinkError(
            f"replications: {study.replications:,} for each of {case_count:,} cases gives {episode_count:,} "
            f"test episodes; expected 2 to {MAX_CASES:,}"
        )
    return case_count


def draw_cases(
    study: Study, description: Description, split: DataSplit, repeat_number: int, stage_index: int | None = None
) -> CaseTable:
    """Sample the cases of `split` for one repeat, or those of the training stage at `stage_index`.

    Factorial designs and tables give every split the same points. Other designs are sampled independently per split.
    """
    rng = create_rng(study, repeat_number, split, f"stage {stage_index}")
    design = _build_design(study, description, split, stage_index)
    if split == "test":
        case_count = _count_test_cases(study, design)
    else:
        case_count = design.compute_case_count(getattr(study.cases, split))
    factors = {}
    if design.fixed_cases.factors:
        case_count = case_count if split == "test" or design.sampled_domains else design.fixed_cases.size
        fixed_cases = design.fixed_cases
        factors = fixed_cases.select_rows(np.resize(rng.permutation(fixed_cases.size), case_count)).factors
    hypercube = _sample_unit_hypercube(study, description, design, case_count, rng)
    for name, unit_samples in zip(design.sampled_domains, hypercube, strict=True):
        factors[name] = _scale_unit_samples(unit_samples, name, description.factors[name], design)
    return CaseTable(case_count, factors)


def count_test_episodes(study: Study, description: Description) -> int:
    """Return the number of test episodes: `study.test_episodes`, rounded up to a valid size for the design."""
    return _count_test_cases(study, _build_design(study, description, "test")) * (study.replications or 1)


def has_fixed_cases(study: Study) -> bool:
    """Return whether the test cases are those of a factorial design or a table, with no sampled factor."""
    return study.design == "factorial" or (isinstance(study.design, dict) and not study.factors)


def count_fixed_cases(study: Study, description: Description) -> int:
    """Return the number of rows of a factorial design or a table. The test episodes begin with one for each row."""
    return _build_design(study, description, "test").fixed_cases.size


def get_block_size(study: Study) -> int:
    """Return how many consecutive test episodes share a sampled case, and are therefore one statistical sample."""
    has_sampled_cases = study.design != "factorial" and bool(study.factors)
    return (study.replications or 1) if has_sampled_cases else 1


def build_test_schedule(study: Study, description: Description, repeat_number: int) -> Schedule:
    """Build the test schedule that all policies of a repeat share. Replications of a case are consecutive."""
    cases = draw_cases(study, description, "test", repeat_number)
    cases = cases.select_rows(np.arange(cases.size, dtype=np.int32).repeat(study.replications or 1))
    return Schedule(sample_test_seeds(create_rng(study, repeat_number, "test seeds"), cases.size), cases.factors)


def draw_training_cases(
    study: Study, description: Description, repeat_number: int
) -> list[tuple[CaseTable, CaseTable]]:
    """Sample (training, validation) cases for each of `study.stages`, followed by those for `study.factors`."""
    draw_split = partial(draw_cases, study, description, repeat_number=repeat_number)
    return [
        (draw_split("train", stage_index=stage_index), draw_split("validation", stage_index=stage_index))
        for stage_index in (*range(len(study.stages)), None)
    ]
