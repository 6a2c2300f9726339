"""The values that represent a study's settings in the cache keys of its jobs."""

from functools import cached_property
from typing import Any

from ...common.storage import to_relative_path
from ..config.sections import LearnerConfig
from ..config.study import Study, get_tuned_reference
from ..execution.rule_budgets import EDIT_METHOD
from ..provenance.fingerprints import fingerprint_simulator, hash_files, hash_json, hash_plugin, hash_reference
from .jobs import Job


class StudyFingerprinter:
    """A study's settings, with digests in place of file paths and plug-in names.

    Each public method is a `FingerprintFunction` that a step can declare.
    """

    def __init__(self, study: Study) -> None:
        self._study = study

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The fingerprint of each study setting and of each derived setting, by key."""
        study = self._study
        settings: dict[str, Any] = dict.fromkeys(Study.model_fields) | study.dump_settings()
        settings["design"] = study.design if isinstance(study.design, str) else hash_json(study.design)
        settings["playing"] = {name: hash_files([path]) for name, path in study.playing.items()}
        settings["baselines"] = {name: hash_reference(reference) for name, reference in study.baselines.items()}
        settings |= dict.fromkeys(study.unsized, "automatic")

        settings["is_sweep"] = study.is_sweep
        settings["learner_names"] = list(study.learners)
        settings["training_factors"] = {name: factor | {"test": None} for name, factor in settings["factors"].items()}
        # An automatic `test_episodes` is capped by `budget`.
        settings["test_episode_cap"] = settings["budget"] if "test_episodes" in study.unsized else None
        # Without `on_failure`, exceeding a limit stops the run and so cannot change a result.
        limit_keys = ("on_failure", "max_turns", "deadline") if study.on_failure else ()
        settings["failure_limits"] = {key: settings[key] for key in limit_keys}
        settings["opponent_side"] = None
        if study.opponent:
            settings["opponent_side"] = study.opponent.model_dump(include={"learning", "team", "objective"})
            # `replies` determines which jobs exist, not the result of any of them.
            settings["opponent"] |= {"learner": self._fingerprint_config(study.opponent.learner), "replies": None}
        return settings

    def fingerprint_simulator(self, job: Job) -> dict[str, Any]:
        """Fingerprint the simulator's settings and code, and the paths of an external simulator."""
        simulator = self._study.simulator
        paths = (simulator.cwd, *simulator.files) if simulator else ()
        return {
            "simulator": fingerprint_simulator(self._study),
            "paths": [to_relative_path(path, self._study.folder) for path in paths],
        }

    def fingerprint_learner(self, job: Job) -> dict[str, Any]:
        """Fingerprint the learner `job.policy`."""
        return self._fingerprint_config(self._study.trained_learners[job.policy])

    def fingerprint_baseline(self, job: Job) -> dict[str, Any]:
        """Fingerprint the baseline `job.policy`, if the user supplied it, and the settings that it is loaded with."""
        digest = self.settings["baselines"].get(job.policy)
        return {"baseline": digest and [digest, self._study.adapt, list(self._study.factors)]}

    def fingerprint_extractors(self, job: Job) -> dict[str, Any]:
        """Fingerprint the extractor `job.method`, or all of the study's extractors if the job has none."""
        names = [job.method] if job.method else self._study.rules
        start = {"start": list(self.settings["baselines"].values())} if EDIT_METHOD in names else {}
        return {"extractors": [hash_plugin("extractor", name) for name in names]} | start

    def fingerprint_study(self, job: Job) -> dict[str, Any]:
        """Fingerprint all settings that affect a result, except those that `fingerprint_simulator` covers."""
        study = self._study
        settings = {key: self.settings[key] for key in study.dump_result_settings()} | {
            "simulator": None,
            "scenario": None,
            "learners": [[name, self._fingerprint_config(learner)] for name, learner in study.learners.items()],
            "replies": study.opponent and study.opponent.replies,
        }
        return {"settings": hash_json(settings)}

    def _fingerprint_config(self, learner: LearnerConfig) -> dict[str, Any]:
        teacher = learner.teacher
        if teacher is not None and teacher not in self._study.trained_learners:
            teacher = hash_reference(teacher)
        tuned_reference = get_tuned_reference(learner)
        return {
            "method": hash_plugin("method", learner.method),
            "options": learner.options | ({"policy": hash_reference(tuned_reference)} if tuned_reference else {}),
            "inputs": [learner.history, learner.exclude_inputs],
            "view": learner.view and hash_plugin("view", learner.view),
            "teacher": teacher,
            "files": hash_files(learner.files),
            "data": learner.data and hash_files([learner.data]),
        }
