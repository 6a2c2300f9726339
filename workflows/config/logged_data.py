"""Loading of logged episodes from a table or a recording, for a given simulator."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError, prefix_errors
from ...bridge.protocol.description import LABEL_COLUMNS, Description, Parameter
from ...bridge.protocol.step_data import Float64Array, State
from ...bridge.tables.logged_table import LoggedTable
from ...learner.rollout.logged_episodes import LoggedEpisodes
from ...learner.rollout.recording import Recording
from .adapted_parameters import get_adapted_parameters
from .sides import build_roles
from .study import Study

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".numbers")
_RANGE_TOLERANCE = 1e-6  # relative; covers a value that was stored as float32
_MIN_GAP_RATIO = 1.5  # of a step in the `turn` column to the median step, above which a turn is missing

type _Indices = NDArray[np.intp]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def is_logged_data(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a table or a recording, as opposed to a policy."""
    return is_table(path) or path.suffix.lower() == ".npz"


def load_training_data(path: Path, study: Study, description: Description) -> LoggedEpisodes:
    """Load a learner's `data`, which must have the parameters that `study` adapts."""
    role_outputs = [name for role in build_roles(study, description, None).values() for name in role.signature.outputs]
    parameter_names = tuple(dict.fromkeys(role_outputs)) or get_adapted_parameters(study, description)
    with prefix_errors("data"):
        if not (study.reward or description.reward):
            raise TurnlinkError(f"a log has no scores, and {description.name} has no reward; set the study's `reward`")
        return load_logged_episodes(path, description, parameter_names, study.decide_every)


def load_logged_episodes(
    path: Path, description: Description, parameter_names: Sequence[str], decide_every: int
) -> LoggedEpisodes:
    """Load a recording (`.npz`) or a table with the columns of `description` and decisions for `parameter_names`."""
    if path.suffix.lower() == ".npz":
        return _load_recording(path, description, parameter_names, decide_every)
    table = LoggedTable(path)
    decisions = {name: _read_decisions(table, name, description.parameters[name]) for name in parameter_names}
    return build_logged_episodes(table, description, decisions)[0]


def _load_recording(
    path: Path, description: Description, parameter_names: Sequence[str], decide_every: int
) -> LoggedEpisodes:
    recording = Recording.load(path)
    states, final_mask, outputs = recording.frames
    recorded_names = {*recording.description.columns, *recording.signature.outputs}
    if missing_names := [name for name in (*description.columns, *parameter_names) if name not in recorded_names]:
        raise TurnlinkError(f"{path}: the recording has no values of {', '.join(missing_names)}")
    if recording.decide_every != decide_every:
        raise TurnlinkError(f"{path}: decide_every is {recording.decide_every}, but the study has {decide_every}")
    return LoggedEpisodes(
        source=str(path),
        description=replace(recording.description, parameters=description.parameters),
        states=states,
        final_mask=final_mask,
        gap_mask=np.zeros_like(final_mask),
        decisions=dict(zip(recording.signature.outputs, outputs, strict=True)),
        factors=recording.schedule.factors,
        outcomes=recording.outcomes,
        decide_every=decide_every,
    )


def _read_decisions(table: LoggedTable, name: str, parameter: Parameter) -> Float64Array:
    values = table.read_numbers(name)
    if parameter.choices:
        valid_values = np.array(parameter.choices, np.float64)[parameter.find_nearest_choice_indices(values)]
        reason = f"is not one of the choices {', '.join(f'{choice:g}' for choice in parameter.choices)}"
    else:
        valid_values = (np.rint(values) if parameter.whole else values).clip(parameter.low, parameter.high)
        reason = (
            f"is not {'an integer' if parameter.whole else 'a number'} from {parameter.low:g} to {parameter.high:g}"
        )
    table.reject_rows(np.abs(values - valid_values) > _RANGE_TOLERANCE * np.abs(valid_values), name, reason)
    return np.where(np.isnan(values), np.nan, valid_values)


def build_logged_episodes(
    table: LoggedTable, description: Description, decisions: dict[str, Float64Array]
) -> tuple[LoggedEpisodes, _Indices]:
    """Group the rows of `table`, for which `decisions` has each parameter's values, into the states of episodes.

    Returns:
        The episodes, and the row of `table` for each agent of their states.
    """
    episodes = _number_by_first_appearance(table.read_labels("episode"))
    has_ids = table.has_column("id")
    agents = _number_by_first_appearance(table.read_labels("id")) if has_ids else np.zeros_like(episodes)
    has_turns = table.has_column("turn") and "turn" not in (*description.columns, *description.parameters)
    if has_turns:
        turns = table.read_numbers("turn")
        table.reject_rows(~np.isfinite(turns), "turn", "is not a number")
    else:
        turns = _infer_turns(episodes, agents)
    order = np.lexsort((turns, episodes))
    episodes, turns, agents = episodes[order], turns[order], agents[order]
    is_state_start = _find_changes(np.array([episodes, turns]))
    state_starts, state_indices = np.flatnonzero(is_state_start), np.cumsum(is_state_start) - 1
    if has_ids:
        is_duplicate = np.ones(len(order), bool)
        is_duplicate[order[np.unique(state_indices << 32 | agents, return_index=True)[1]]] = False
        table.reject_rows(is_duplicate, "id", "has another row in the same episode and turn")
        ids = _number_agents(episodes, state_indices, agents, description.reuses_ids)
    else:
        ids = np.arange(len(order)) - state_starts[state_indices]
        if "id" in description.columns:
            table.reject_rows(ids[order.argsort()] > 0, None, "its turn has several agents; add the column 'id'")
    columns = {name: values[order] for name, values in _read_state_columns(table, description).items()} | {"id": ids}
    world, squads, agent_table = (
        np.array([columns[name] for name in names], description.precision).reshape(len(names), len(order))
        for names in description.expanded_columns
    )
    state_world = np.fmax.reduceat(world, state_starts, axis=1)  # a value may be in only one row of a state
    for name, is_different in zip(description.expanded_columns[0], world < state_world[:, state_indices], strict=True):
        reason = f"{name} differs from another row of the same turn; check it, or add a `turn` column"
        table.reject_rows(is_different[order.argsort()], None, reason)
    squad_starts = np.flatnonzero(is_state_start | _find_changes(np.nan_to_num(squads)))
    states = State(
        episode=episodes[state_starts].astype(np.int32),
        squad_count=np.bincount(state_indices[squad_starts]).astype(np.int32),
        agent_count=np.diff(squad_starts, append=len(order)).astype(np.int32),
        world=np.ascontiguousarray(state_world),
        squads=squads.take(squad_starts, axis=1),
        agents=agent_table,
    )
    is_first = _find_changes(states.episode[None])
    is_last = np.roll(is_first, -1)
    is_blank = np.isnan(np.array(list(decisions.values()))).all(axis=0)[order] if decisions else np.zeros(len(order))
    steps = np.diff(turns[state_starts], append=0)
    median_step = np.median(steps[~is_last]) if not is_last.all() else 0
    factors = {
        name: table.read_numbers(name)[order[state_starts[is_first]]]
        for name, factor in description.factors.items()
        if table.has_column(name) and not factor.choices
    }
    logged_episodes = LoggedEpisodes(
        source=str(table.path),
        description=description,
        states=states,
        final_mask=is_last & ~is_first & np.logical_and.reduceat(is_blank, state_starts),
        gap_mask=~is_last & (steps > _MIN_GAP_RATIO * median_step),
        decisions={name: values[order] for name, values in decisions.items()},
        factors=factors,
        outcomes={},
    )
    return logged_episodes, order


def _read_state_columns(table: LoggedTable, description: Description) -> dict[str, NDArray[Any]]:
    """Return the values of each expanded column except `id`. An absent `controlled` or mask column is all ones."""
    columns: dict[str, NDArray[Any]] = {}
    for name in (*description.world, *description.squads, *description.agents):
        components = description.expand_column(name)
        if name in description.categories and (table.has_column(name) or not table.has_column(components[0])):
            indices = table.read_category_indices(name, description.categories[name])
            one_hot = np.where(np.isnan(indices), np.nan, indices == np.arange(len(components))[:, None])
            columns |= {name: indices} if name in LABEL_COLUMNS else dict(zip(components, one_hot, strict=True))
        elif name == "controlled" and not table.has_column(name) and "team" not in description.columns:
            columns[name] = np.ones(len(table.row_numbers))
        elif name in description.masks.values() and not any(map(table.has_column, (name, *components))):
            columns |= dict.fromkeys(components, np.ones(len(table.row_numbers)))
        elif name != "id":
            columns |= {component: table.read_numbers(component) for component in components}
    return columns


def _number_by_first_appearance(labels: NDArray[Any]) -> _Indices:
    _, first_indices, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.asarray(first_indices.argsort().argsort()[inverse])


def _find_changes(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the first row of `values` ([column, row]), and of each row that differs from the one before."""
    return np.append(True, (values[:, 1:] != values[:, :-1]).any(axis=0))


def _infer_turns(episodes: _Indices, agents: _Indices) -> Float64Array:
    """Return the turn of each row of a table without a `turn` column.

    If an episode lists one agent after another, they all start together. Otherwise a turn ends when an agent repeats.
    """
    turns = np.zeros(len(episodes))
    order = np.argsort(episodes, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(episodes[order])) + 1):
        is_new_run = _find_changes(agents[rows][None])
        if is_new_run.sum() == len(np.unique(agents[rows])):
            turns[rows] = np.arange(len(rows)) - np.flatnonzero(is_new_run)[np.cumsum(is_new_run) - 1]
            continue
        turn = 0
        last_turns: dict[int, int] = {}
        for row, agent in zip(rows.tolist(), agents[rows].tolist(), strict=True):
            turn += last_turns.get(agent) == turn
            turns[row] = last_turns[agent] = turn
    return turns


def _number_agents(episodes: _Indices, state_indices: _Indices, agents: _Indices, reuses_ids: bool) -> _Indices:
    """Number each episode's agents by first appearance. If `reuses_ids`, an id that was absent is a new agent."""
    order = np.lexsort((agents, episodes))
    is_new = _find_changes(np.array([episodes[order], agents[order]]))
    if reuses_ids:
        is_new[1:] |= np.diff(state_indices[order]) > 1
    numbers = _number_by_first_appearance(np.cumsum(is_new)[order.argsort()])
    return np.asarray(numbers - numbers[np.searchsorted(episodes, episodes)])
