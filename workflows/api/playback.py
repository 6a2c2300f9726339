"""`turnlink playback`: evaluation of a policy on recorded or logged states."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import DEFAULT_COLUMN_TYPE, Description, Factor
from ...bridge.tables.logged_table import LoggedTable, normalize_name
from ...learner.loading.controllers import Controller, get_controller_path, resolve_policy
from ...learner.policies import Policy, Signature
from ...learner.policies.base import PREVIOUS_PREFIX
from ...learner.policies.input_encoding import InputEncoder
from ...learner.rollout.input_builder import FACTOR_PREFIX
from ...learner.rollout.recording import Recording
from ...learner.trajectories.turns import Turns
from ..config.adapted_parameters import get_adapted_parameters
from ..config.logged_data import build_logged_episodes, is_table
from ..config.study import Study
from ..execution.episode_table import ColumnTable
from ..execution.saved_policies import fetch_description
from ..tables import merge_episode_columns


def playback(
    recording: Path | str, policy: Policy | Controller, decide_every: int | None = None, study: Study | None = None
) -> ColumnTable:
    """Run `policy` on the states in the file `recording`, without playing any episode.

    Args:
        recording: A recording, or a logged table.
        policy: The policy.
        decide_every: The number of turns between decisions. For a table it defaults to 1. For a recording it defaults
            to the value that `policy` was trained with, or else to the recorded policy's.
        study: The study whose simulator defines the columns of a table. By default they are the inputs of `policy`.

    Returns:
        A table with a row for each decision, containing its inputs and outputs. For a logged table, it also has the
        number of the row in that file, and the logged outputs.
    """
    if is_table(Path(recording)):
        return _play_table(LoggedTable(Path(recording)), policy, decide_every or 1, study)
    loaded_recording = Recording.load(recording)
    policy = resolve_policy(
        policy, loaded_recording.description, tuple(loaded_recording.signature.outputs), loaded_recording.signature.view
    )
    turns = loaded_recording.replay_states_to_policy(policy, decide_every).turns
    return _build_decision_table(turns, policy.signature, {})


def _play_table(table: LoggedTable, source: Policy | Controller, decide_every: int, study: Study | None) -> ColumnTable:
    description = fetch_description(study) if study else _infer_description(table, source)
    policy = resolve_policy(source, description, get_adapted_parameters(study, description) if study else ())
    decisions = {name: table.read_numbers(name) for name in policy.signature.outputs if table.has_column(name)}
    episodes, table_rows = build_logged_episodes(table, description, decisions)
    turns = episodes.record_policy(policy, decide_every)
    rows = table_rows[episodes.find_agent_rows(turns.episode, turns.turn, turns.agent)]
    key_columns = {"episode": table.read_labels("episode")[rows], "row": table.row_numbers[rows]}
    if table.has_column("id"):
        key_columns["agent"] = table.read_labels("id")[rows]
    logged_columns = {f"logged.{name}": values[rows] for name, values in decisions.items()}
    return _build_decision_table(turns, policy.signature, key_columns) | logged_columns


def _infer_description(table: LoggedTable, source: Policy | Controller) -> Description:
    """Return the description of a simulator that sends only the columns that the policy `source` reads."""
    if isinstance(source, Controller) and get_controller_path(source.reference).suffix == ".py":
        raise TurnlinkError(f"{source.reference}: a Python function needs `--study` to be played on a table")
    signature = (source.build_policy() if isinstance(source, Controller) else source).signature
    if signature.view not in (None, "features"):
        raise TurnlinkError(f"a policy with the {signature.view} view needs `--study` to be played on a table")
    columns: list[str] = []
    categories: dict[str, dict[str, str]] = {}
    factors = {}
    for input_name in InputEncoder(signature.inputs).source_names:
        name = input_name if table.has_column(input_name) else re.sub(f"^({PREVIOUS_PREFIX})+", "", input_name)
        column, _, category = name.partition("_is_")
        if name.startswith(FACTOR_PREFIX):
            factors[name.removeprefix(FACTOR_PREFIX)] = Factor(low=-np.inf, high=np.inf)
        elif category and table.has_column(column) and not table.has_column(name):
            categories.setdefault(column, {normalize_name(text): text for text in table.read_texts(column) if text})
            categories[column][normalize_name(category)] = category
            columns.append(column)
        elif name not in signature.outputs:
            columns.append(name)
    agent_columns = dict.fromkeys([*columns, *(["id"] if table.has_column("id") else [])], DEFAULT_COLUMN_TYPE)
    description = Description(table.path.name, agent_columns, signature.outputs, outcomes=("score",), factors=factors)
    return replace(description, categories={name: tuple(labels.values()) for name, labels in categories.items()})


def _build_decision_table(turns: Turns, signature: Signature, key_overrides: dict[str, Any]) -> ColumnTable:
    key_columns = {
        "episode": turns.episode + 1,
        "decision_turn": turns.turn,
        "agent": turns.agent,
        "rule": turns.rule + 1,
    }
    input_columns = {f"input.{name}": column for name, column in zip(signature.inputs, turns.inputs, strict=True)}
    output_columns = dict(zip(signature.outputs, turns.outputs, strict=True))
    return merge_episode_columns(key_columns | key_overrides, input_columns, output_columns)
