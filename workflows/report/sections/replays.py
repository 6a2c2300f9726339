"""The section that embeds the replay viewer."""

from functools import cached_property
from typing import Any, override

from ..viewer.payload import MAX_REPLAY_EPISODES, PolicyRecordings, build_replay_payload, has_turns
from .base import ReportSection

_MAX_REPLAYED_POLICIES = 12


class ReplaysSection(ReportSection):
    """Replays of the first test episodes of repeat 1."""

    name = "replays"
    title = "Replays"

    @override
    def is_applicable(self) -> bool:
        return any(has_turns(recording) for _, recording in self._policy_recordings.values())

    @override
    def build_context(self) -> dict[str, Any]:
        labels = [f"case {index + 1}" for index in range(MAX_REPLAY_EPISODES)]
        return {
            "replays": build_replay_payload(self.study, self._policy_recordings, self.results.objective.measure, labels)
        }

    @cached_property
    def _policy_recordings(self) -> PolicyRecordings:
        results = self.results
        policy_refs = results.get_policy_refs(1, [*results.learner_names, *results.policy_names])
        runs = {}
        for policy_ref in policy_refs[:_MAX_REPLAYED_POLICIES]:
            # A recording's description lacks the field documentation, which the viewer shows.
            recording = results.store.load_recording(policy_ref)._replace(description=results.description)
            runs[policy_ref.label] = results.load_policy(policy_ref), recording
        return runs
