"""The section that states what each training run did."""

from collections import Counter
from pathlib import PurePath
from typing import Any, override

from ...analysis.result_store import PolicyRef
from ...config.sections import LearnerConfig
from ...config.study import get_tuned_reference
from ..descriptions.methods import ALGORITHM_NAMES, METHOD_DESCRIPTIONS, describe_policy_structure
from .base import ReportSection

_MAX_POLICIES = 30
_MAX_REPEATS = 3
_METHODS_WITH_REWARD = ("actor-critic", "sb3")
_METHODS_STARTING_FROM_CONTROLLERS = ("auto", "actor-critic", "strategy", "tree", "mlp", "hmm")


class AlgorithmsSection(ReportSection):
    """The algorithms, episode counts, reward, initial policy and final policy of each training run."""

    name = "algorithms"
    title = "What ran"

    @override
    def is_applicable(self) -> bool:
        return bool(self.study.trained_learners)

    @override
    def build_context(self) -> dict[str, Any]:
        names = list(dict.fromkeys([*self.results.learner_names, *self.study.trained_learners]))
        return {
            "rows": [row for name in names[:_MAX_POLICIES] for row in self._build_rows(name)],
            "shown_repeat_count": min(self.study.repeats, _MAX_REPEATS),
        }

    def _build_rows(self, policy_name: str) -> list[list[Any]]:
        """Build a row for each of the first repeats of a policy, merging equal rows."""
        learner = self.study.trained_learners[policy_name]
        store = self.results.store
        repeats_by_cells: dict[tuple[Any, ...], list[str]] = {}
        for repeat in self.results.repeat_numbers[:_MAX_REPEATS]:
            history = store.get_training_history(policy_name, repeat)
            episode_counts = self._count_episodes_by_algorithm(learner, history)
            cells = (
                self._format_algorithms(learner, episode_counts),
                self._describe_reward(learner, history, episode_counts),
                self._describe_start(policy_name, learner, history),
                describe_policy_structure(store.get_policy_dict(PolicyRef(policy_name, repeat))),
            )
            repeats_by_cells.setdefault(cells, []).append(str(repeat))
        return [
            [(policy_name, f"repeat {', '.join(repeats)}" if self.study.repeats > 1 else ""), *cells]
            for cells, repeats in repeats_by_cells.items()
        ]

    def _count_episodes_by_algorithm(self, learner: LearnerConfig, history: dict[str, Any]) -> Counter[str]:
        """Count a run's episodes by method name. With an opponent, only the last best response recorded them."""
        counts = Counter[str]()
        if learner.method == "auto":
            for row in history["notes"].get("algorithms", ()):
                counts[row["algorithm"]] += row["episodes"]
        if not counts:
            return Counter({learner.method: history["episodes"]})
        if (other_count := history["episodes"] - counts.total()) > 0:
            counts["earlier rounds" if self.study.opponent else "other"] = other_count
        return counts

    def _format_algorithms(self, learner: LearnerConfig, episode_counts: Counter[str]) -> str:
        names = ALGORITHM_NAMES | {"sb3": f"{learner.options.get('algorithm', 'PPO')} of Stable-Baselines3"}
        parameters = [self.results.description.parameters[name] for name in self.results.adapted_parameters]
        if all(parameter.choices or parameter.whole for parameter in parameters):  # A few constants are enumerated.
            names["fixed"] = "search for the best constant"
        text = "; ".join(
            f"{names.get(method) or PurePath(method).name}: {count:,}" for method, count in episode_counts.items()
        )
        return f"double oracle, with best responses by {text}" if self.study.opponent else text

    def _describe_reward(self, learner: LearnerConfig, history: dict[str, Any], episode_counts: Counter[str]) -> str:
        declared_reward = self.study.reward or self.results.description.reward
        if learner.method not in METHOD_DESCRIPTIONS:  # Another package's method need not use the reward.
            return f"{declared_reward} was available" if declared_reward else "none declared"
        if episode_counts.keys() & _METHODS_WITH_REWARD:
            if declared_reward:
                return f"{declared_reward}, from the {'study' if self.study.reward else 'simulator'}"
            if inferences := history["notes"].get("inferred_reward"):
                return f"inferred after {inferences[-1]['episodes']:,} episodes: {inferences[-1]['reward']}"
        return f"only each episode's {self.results.objective.outcome}"

    def _describe_start(self, policy_name: str, learner: LearnerConfig, history: dict[str, Any]) -> str:
        if reference := get_tuned_reference(learner):
            return f"the numbers in {PurePath(reference).name}"
        sources = []
        if policy_name != "fixed" and self.study.baselines:
            if "initial_baseline" not in history:
                sources.append("not recorded")
            elif name := history["initial_baseline"]:
                is_used = learner.method in _METHODS_STARTING_FROM_CONTROLLERS
                sources.append(f"the controller “{name}”" + ("" if is_used else ", if the method can represent it"))
        if learner.teacher:
            sources.append(f"the teacher {PurePath(learner.teacher).name}")
        if learner.data:
            sources.append(f"the logged data in {PurePath(learner.data).name}")
        return "; ".join(sources) or "scratch"
