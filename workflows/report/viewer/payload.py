"""Serialization of recorded episodes for `viewer.html.jinja`.

The payload's keys are in camel case because JavaScript reads them, but the simulator's columns keep their names.
"""

import base64
import gzip
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ....bridge.errors import TurnlinkError
from ....learner.policies import Policy
from ....learner.rollout.recording import Recording
from ....simulator.mixture import SCENARIO_FACTOR
from ....simulator.scenarios import apply_overrides
from ...config.study import Study
from ..number_format import compute_range_width, format_number
from ..templates import render_template
from .episode_replay import EpisodeReplay
from .scene import Scene, encode_terrain
from .traces import TraceBuilder, has_fired_rules

MAX_REPLAY_EPISODES = 8
_MAX_PAYLOAD_BYTES = 1_200_000  # The first episode is included even if it is larger.
_MAX_VALUES_PER_EPISODE = 1_500_000  # The limit is shared by all policies. A larger episode is downsampled.
_MAX_RULES = 1000
_MAX_OUTCOMES = 12

type PolicyRecordings = Mapping[str, tuple[Policy, Recording]]
"""Each policy and its recording, by display label."""


def has_turns(recording: Recording) -> bool:
    """Return whether `recording` has any agent state. It has none if the simulator reports only outcomes."""
    return bool(recording.frames.states.agent_count.any())


def render_replay_page(study: Study, runs: PolicyRecordings, measure: str, episode_labels: Sequence[str]) -> str:
    """Render an HTML page that contains only the viewer. The arguments are those of `build_replay_payload`.

    Raises:
        TurnlinkError: If no recording in `runs` has any agent state.
    """
    recordings = [recording for _, recording in runs.values()]
    if not any(map(has_turns, recordings)):
        raise TurnlinkError(
            f"cannot replay {recordings[0].description.name}: it reported only outcomes; "
            "expected at least one turn with an agent"
        )
    payload = build_replay_payload(study, runs, measure, episode_labels)
    return render_template("page.html.jinja", study=study, replays=payload)


def build_replay_payload(study: Study, runs: PolicyRecordings, measure: str, episode_labels: Sequence[str]) -> str:
    """Serialize the first episodes that all recordings have, up to `MAX_REPLAY_EPISODES` and `_MAX_PAYLOAD_BYTES`.

    Args:
        study: The study that the recordings belong to.
        runs: The policies and their recordings of the same schedule. The viewer initially shows the first two.
        measure: The outcome that is displayed first.
        episode_labels: The display label of each episode.

    Returns:
        Space-separated chunks of gzipped JSON in base64: a header with the shared data, then one for each episode.
    """
    recordings = [recording for _, recording in runs.values()]
    reference_recording = recordings[0]
    episode_count = min(MAX_REPLAY_EPISODES, *(len(recording.schedule.seeds) for recording in recordings))
    scenarios = study.scenario or {}
    trace_builder = TraceBuilder(study, runs)
    terrains: dict[str, Any] = {}
    episode_chunks: list[str] = []
    for episode_index in range(episode_count):
        scenario_name, settings = _resolve_scenario(scenarios, reference_recording, episode_index)
        scene = Scene(reference_recording.description, settings)
        replays = [
            _serialize_replay(policy_label, recording, episode_index, measure, scene, trace_builder)
            for policy_label, (_, recording) in runs.items()
        ]
        episode = {
            "label": episode_labels[episode_index],
            "caseDescription": _format_case(reference_recording, episode_index),
            "scenario": scenario_name,
            "replays": replays,
        }
        chunk = _encode_chunk(episode)
        if episode_chunks and sum(map(len, [*episode_chunks, chunk])) > _MAX_PAYLOAD_BYTES:
            break
        episode_chunks.append(chunk)
        if "terrain" in settings and scenario_name not in terrains:
            terrains[scenario_name] = encode_terrain(scenarios[scenario_name])
    policies = [
        {
            "name": policy_label,
            "rules": policy.lines()[:_MAX_RULES] if has_fired_rules(recording) else [],
            "traces": trace_builder.describe_traces(policy_label),
        }
        for policy_label, (policy, recording) in runs.items()
    ]
    header = {
        "policies": policies,
        "initialPolicyIndices": _select_initial_policies(policies),
        "terrains": terrains,
        "truncationNote": trace_builder.truncation_note,
    }
    return " ".join([_encode_chunk(header), *episode_chunks])


def _resolve_scenario(
    scenarios: Mapping[str, Any], recording: Recording, episode_index: int
) -> tuple[str, Mapping[str, Any]]:
    """Return an episode's scenario name and its settings with the factors applied, both empty without `scenarios`."""
    if not scenarios:
        return "", {}
    factor_values = {name: column[episode_index].item() for name, column in recording.schedule.factors.items()}
    is_mixture = len(scenarios) > 1 and SCENARIO_FACTOR in factor_values
    scenario_name = factor_values.pop(SCENARIO_FACTOR) if is_mixture else next(iter(scenarios))
    return scenario_name, apply_overrides(scenarios[scenario_name], factor_values)


def _encode_chunk(data: dict[str, Any]) -> str:
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _select_initial_policies(policies: list[dict[str, Any]]) -> list[int]:
    """Return the indices of the first two policies and, unless the second has rules, of its first extracted rules."""
    if len(policies) < 2:
        return [0]
    main_policy = policies[1]
    if not main_policy["rules"]:
        for index, policy in enumerate(policies[2:], start=2):
            if policy["rules"] and policy["name"].startswith(f"{main_policy['name']}, "):
                return [0, 1, index]
    return [0, 1]


def _format_case(recording: Recording, episode_index: int) -> str:
    """Format the seed and the factor values of an episode."""
    parts = [f"seed {recording.schedule.seeds[episode_index]}"]
    for name, column in recording.schedule.factors.items():
        value = column[episode_index].item()
        text = format_number(value, compute_range_width(column) / 10) if isinstance(value, float) else value
        parts.append(f"{name} = {text}")
    return ", ".join(parts)


def _format_outcomes(recording: Recording, episode_index: int, measure: str) -> list[str]:
    """Format up to `_MAX_OUTCOMES` outcomes of an episode, starting with `measure`."""
    labels = []
    for name in sorted(recording.outcomes, key=lambda name: name != measure)[:_MAX_OUTCOMES]:
        column = recording.outcomes[name]
        text = format_number(column[episode_index], compute_range_width(column))
        labels.append(f"{name} = {text}" if text else f"{name} is missing")
    return labels


def _list_decision_turns(replay: EpisodeReplay) -> list[int | None]:
    """Return the turn at which the rule of each row fired, or [] unless rules decide less often than every turn."""
    if replay.recording.decide_every == 1 or not has_fired_rules(replay.recording):
        return []
    return [None if math.isnan(turn) else int(turn) for turn in replay.forward_fill(replay.decisions.turn).tolist()]


def _serialize_replay(
    policy_label: str, recording: Recording, episode_index: int, measure: str, scene: Scene, trace_builder: TraceBuilder
) -> dict[str, Any]:
    """Serialize one episode of `recording`, downsampled to this policy's part of `_MAX_VALUES_PER_EPISODE`."""
    traces_by_policy = trace_builder.traces_by_policy
    values_per_row = len(scene.agent_columns) + len(traces_by_policy[policy_label]) + 1
    full_replay = EpisodeReplay.from_recording(recording, episode_index)
    replay = full_replay.downsample_frames(_MAX_VALUES_PER_EPISODE // len(traces_by_policy) // values_per_row)
    replay_data = {
        "frameTurns": replay.frame_turns.tolist(),
        "endTurn": full_replay.end_turn,
        "isTruncated": full_replay.is_truncated,
        "outcomeLabels": _format_outcomes(recording, episode_index, measure),
        "frameOffsets": replay.frame_offsets.tolist(),
        "agentIds": replay.agent_ids.tolist(),
        "controlledMask": replay.controlled_mask.astype(int).tolist(),
        "traceValues": trace_builder.compute_values(policy_label, replay),
        "decisionTurns": _list_decision_turns(replay),
    }
    trace_names = [trace.name for trace in traces_by_policy[policy_label]]
    return scene.add_scene_data(replay_data, trace_names, full_replay, replay)
