"""The model of a loaded study, and the episode budgets derived from it. docs/studies.md documents the settings."""

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from ...bridge.errors import format_suggestion
from ...bridge.protocol.sockets import DEFAULT_DEADLINE_SECONDS
from ...common.settings import ResolvedPath, Settings
from ...simulator.grid.settings import Squad
from ..doe import MAX_CASES
from .factor_domains import FactorConfig
from .sections import (
    CaseCounts,
    DesignName,
    ExternalSimulatorConfig,
    LearnerConfig,
    NameList,
    ObjectiveConfig,
    OpponentConfig,
    PrintableName,
    RoleConfig,
    StageConfig,
    StringList,
)

BASELINES = ("untuned", "fixed")

INTERNAL_DIRECTORY = ".turnlink"
"""The subdirectory of a study's results that contains all unpublished files."""
WORK_DIRECTORY = f"{INTERNAL_DIRECTORY}/work"
"""The directory of intermediate files passed between jobs."""
PUBLISHED_NAMES = (
    "report.html",
    "comparison.csv",
    "episodes.csv",
    "rules.csv",
    "crossplay.csv",
    "opponents",
    "pools",
    "effects.csv",
    "outcomes.csv",
    "pairwise.csv",
    "study.json",
    "policies",
    "rules",
    "notes",
    "progress",
    "front.csv",
    "front",
)

INTERNAL_FIELDS = ("folder", "source", "unsized", "earlier_budgets")
"""The fields of `Study` that the loader sets, and that a study file may not contain."""

_RESULT_INDEPENDENT_KEYS = ("coupling", "batch", "folder", "source")
# The steps are coarse, so that noise in the measured episode length rarely changes a count.
_EPISODE_COUNT_STEPS = (10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 60_000)
_MAX_DECISIONS = {"budget": 300_000, "test_episodes": 100_000}  # minutes of run time for an unbatched simulator
_MIN_SELECTION_EPISODES = 12
_MIN_ROUND_EPISODES = 20
_MIN_MATCHUP_EPISODES = 10
_MIN_EPISODES = {"budget": 30, "test_episodes": 10}
_MAX_CONSTANT_RESPONSE_EPISODES = 2000  # the search for a constant best response has nearly converged by then
_MIN_OPPONENT_EPISODES = 2000  # below this, the opponent's best-response budget is no smaller than the learner's

Budget = Annotated[int, Field(ge=20, le=100_000_000)]
BudgetList = Annotated[list[Budget], Field(min_length=1, max_length=100)]


def slugify(name: str) -> str:
    """Convert `name` to a file name component. A modified name gets a hash suffix for uniqueness."""
    sanitized_name = re.sub(r"[^a-z0-9_-]+", "_", unicodedata.normalize("NFKD", name).lower()).strip("_-")[:40]
    if sanitized_name == name:
        return name
    digest = hashlib.sha256(json.dumps(name).encode()).hexdigest()[:6]
    return f"{sanitized_name or 'learner'}_{digest}"


def get_tuned_reference(learner: LearnerConfig) -> str | None:
    """Return the reference to the controller that `learner` tunes, or None if it tunes none."""
    reference = learner.options.get("policy")
    return reference if learner.method == "tune" and isinstance(reference, str) else None


def get_learning_teams(squads: dict[str, Any], playing_squads: Container[str]) -> set[str]:
    """Return the teams of the `squads` (settings by name) that are controlled and not in `playing_squads`."""
    return {
        squad["team"]
        for name, squad in squads.items()
        if name not in playing_squads and Squad.model_validate(squad).is_controlled
    }


class Study(Settings):
    """The settings of a study.

    Attributes:
        name: The name of the study.
        scenario: The settings of each scenario of a built-in simulator, by name.
        simulator: The settings of an external simulator, as an alternative to `scenario`.
        seed: The root seed of all random streams.
        factors: The domain of each factor, by name.
        design: The name of the design of experiments, or the columns of a design table.
        replications: The number of test episodes per case.
        stages: The curriculum stages.
        cases: The numbers of training and validation cases.
        adapt: The names of the parameters that policies set. An empty list disables training.
        learning: The names of the squads that are trained.
        playing: The path of a saved policy for each squad that uses one, by squad name.
        roles: The settings of each role, by name.
        opponent: The settings of an opponent that is trained too.
        objective: The outcome to optimize.
        constraints: Inequalities on outcome means.
        tradeoff: The objectives of a multi-objective study.
        on_failure: The fallback value of each outcome for a failed episode. By default a failure is an error.
        reward: The per-turn reward expression.
        decide_every: The number of turns between decisions.
        max_turns: The maximum number of turns per episode.
        budget: The number of training episodes per learner and repeat.
        parallel_episodes: The number of episodes that one training run may have in flight.
        repeats: The number of independent repeats of training and testing.
        test_episodes: The number of test episodes per policy and repeat.
        rule_episodes: The number of episodes per rule extraction.
        learners: The settings of each learner, by name.
        baselines: The file reference of each user-supplied baseline policy, by name.
        tune_baselines: The names of the baselines that are also tuned. By default, those with `tune(...)` markers.
        rules: The names of the rule extractors.
        landscape: The names of the two factors that the report plots against each other.
        coupling: The transport to a built-in simulator.
        batch: The number of episodes that a built-in simulator runs concurrently.
        deadline: The simulator's response timeout in seconds.
        folder: The base directory of relative paths. Set by the loader.
        source: The study's file path or built-in name. Set by the loader.
        earlier_budgets: All but the last number of a `budget` that is given as a list. Each ends a phase of training.
        unsized: The names of the episode count settings that are yet to be resolved. Set by the loader.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str = "study"
    scenario: dict[str, dict[str, Any]] | None = None
    simulator: ExternalSimulatorConfig | None = None
    seed: int = Field(1, ge=0)
    factors: dict[str, FactorConfig] = {}
    design: DesignName | dict[str, list[Any]] = "latin-hypercube"
    replications: int | None = Field(None, ge=1, le=MAX_CASES)
    stages: list[StageConfig] = []
    cases: CaseCounts = CaseCounts()
    adapt: StringList | None = None
    learning: NameList | None = None
    playing: dict[str, ResolvedPath] = {}
    roles: dict[PrintableName, RoleConfig] = {}
    opponent: OpponentConfig | None = None
    objective: ObjectiveConfig = ObjectiveConfig()
    constraints: StringList = []
    tradeoff: Annotated[list[ObjectiveConfig], Field(min_length=2)] | None = None
    on_failure: dict[str, Annotated[float, Field(allow_inf_nan=True, ge=-math.inf)]] | None = None
    reward: str | None = None
    decide_every: int = Field(1, ge=1, le=1_000_000)
    max_turns: int = Field(100_000, ge=1, le=100_000_000)
    budget: Budget = 60_000
    parallel_episodes: int | None = Field(None, ge=1, le=1_000_000)
    repeats: int = Field(3, ge=1, le=1000)
    test_episodes: int = Field(2000, ge=2, le=MAX_CASES)
    rule_episodes: int | None = Field(None, ge=10, le=100_000_000)
    learners: dict[PrintableName, LearnerConfig] = {
        "report": LearnerConfig(method="pareto-de"),
        "adaptive": LearnerConfig(),
    }
    baselines: dict[PrintableName, str] = {}
    tune_baselines: StringList | None = None
    rules: StringList = ["distil"]
    landscape: list[str] | None = Field(None, min_length=2, max_length=2)
    coupling: Literal["zeromq", "in-process"] = "zeromq"
    batch: int | None = Field(None, ge=1, le=65_536)
    deadline: float = Field(DEFAULT_DEADLINE_SECONDS, gt=0)
    # INTERNAL_FIELDS:
    folder: Path = Path()
    source: str = ""
    unsized: list[str] = []
    earlier_budgets: list[int] = Field([], exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _split_budget_list(cls, value: Any) -> Any:
        """Convert `budget: [400, 500]` to `budget` 500 and `earlier_budgets` [400]."""
        if not (isinstance(value, dict) and isinstance(budgets := value.get("budget"), list | tuple)):
            return value
        try:
            budgets = TypeAdapter(BudgetList).validate_python(budgets)
        except ValidationError as error:
            raise ValueError(f"budget: {budgets} is invalid: {error.errors()[0]['msg'].lower()}") from None
        if budgets != sorted(set(budgets)):
            raise ValueError(f"budget: each number is a total and must exceed the one before it; got {budgets}")
        return value | {"budget": budgets[-1], "earlier_budgets": budgets[:-1]}

    @model_validator(mode="before")
    @classmethod
    def _disable_training_for_sweep(cls, value: Any) -> Any:
        """Remove the training settings of a sweep. Without training variance, `repeats` defaults to 1."""
        if isinstance(value, dict) and value.get("adapt") in ([], ()):
            return {"repeats": 1} | value | {"learners": {}, "rules": [], "stages": []}
        return value

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        for setting in ("roles", "tradeoff", "constraints"):
            if self.is_sweep and getattr(self, setting):
                raise ValueError(f"{setting}: not allowed with `adapt: []`, which disables training")
        if (self.scenario is None) == (self.simulator is None):
            actual = "neither" if self.scenario is None else "both"
            raise ValueError(f"expected exactly one of `scenario` (built-in) and `simulator` (external); got {actual}")
        if self.simulator and self.coupling == "in-process":
            raise ValueError("coupling: in-process requires a built-in simulator; expected zeromq with `simulator`")
        for setting, names in (("adapt", self.adapt or []), ("rules", self.rules)):
            if len(set(names)) < len(names):
                raise ValueError(f"{setting}: {max(names, key=names.count)!r} is listed twice")
        for setting, entries in (("learners", self.learners), ("baselines", self.baselines)):
            for name in entries:
                if name.lower() in BASELINES:
                    raise ValueError(f"{setting}.{name}: the name is reserved for a built-in baseline")
                if setting == "baselines" and name in self.learners:
                    raise ValueError(f"baselines.{name}: the name is already used in `learners`")
        for name in self.tune_baselines or ():
            if name not in self.baselines:
                raise ValueError(
                    f"tune_baselines: unknown baseline {name!r}; {format_suggestion(name, self.baselines)}"
                )
        if self.opponent and (self.tradeoff or self.constraints):
            raise ValueError("opponent: each side must have one objective, without `tradeoff` or `constraints`")
        if self.roles and self.tradeoff:
            raise ValueError(
                "roles: cannot be combined with `tradeoff`, which trains one policy for all learning agents"
            )
        if (total_stage_budget := sum(stage.budget for stage in self.stages)) >= (first_budget := self.budgets[0]):
            raise ValueError(
                f"stages: the stage budgets total {total_stage_budget}, but must be less than `budget` ({first_budget})"
            )
        return self

    @property
    def is_sweep(self) -> bool:
        """Whether the study only evaluates its cases, without training the learning side."""
        return self.adapt == []

    @property
    def budgets(self) -> list[int]:
        """The total number of training episodes at the end of each phase. A plain `budget` has one phase."""
        return [*self.earlier_budgets, self.budget]

    def copy_with_budget(self, budget: int, **updates: Any) -> Self:
        """Return a copy that trains for `budget` episodes in one phase, with `updates` applied."""
        return self.model_copy(update={"budget": budget, "earlier_budgets": []} | updates)

    @property
    def is_red_learning(self) -> bool:
        """Whether all learning squads of a built-in scenario are on the red team."""
        scenarios = (self.scenario or {}).values()
        team_sets = [get_learning_teams(scenario.get("squads", {}), self.playing) for scenario in scenarios]
        return set().union(*team_sets) == {"red"}

    @property
    def tuned_baselines(self) -> dict[str, LearnerConfig]:
        """The learners that tune the baselines in `tune_baselines`. Their results are baselines too."""
        names = [] if self.is_sweep else self.tune_baselines or []
        return {
            f"{name}-tuned": LearnerConfig.model_validate({"method": "tune", "policy": reference})
            for name, reference in self.baselines.items()
            if name in names
        }

    @property
    def controller_references(self) -> list[str]:
        """The references to the user's controllers: the baselines, and those that learners tune."""
        return [*self.baselines.values(), *filter(None, map(get_tuned_reference, self.all_learners))]

    @property
    def trained_learners(self) -> dict[str, LearnerConfig]:
        """The learners that have a training run, including the `fixed` baseline and the tuned baselines."""
        if self.is_sweep:
            return {}
        return {"fixed": LearnerConfig(method="fixed"), **self.tuned_baselines, **self.learners}

    @property
    def policy_names(self) -> list[str]:
        """The names of all policies that run the test episodes."""
        return [*(["untuned"] if self.is_sweep else BASELINES), *self.baselines, *self.tuned_baselines, *self.learners]

    @property
    def main_learner(self) -> str | None:
        """The name of the primary learner. It is independent of the test scores, to avoid selection bias."""
        return "adaptive" if "adaptive" in self.learners else next(iter(self.learners), None)

    @property
    def extraction_budget(self) -> int:
        """The episode budget of one rule extraction."""
        return self.rule_episodes or max(self.budget * 2 // 5, 10)

    def get_ablation_budget(self, test_episode_count: int) -> int:
        """Return the episode budget for ablating all rules of a rule list, doubled for a built-in simulator."""
        return 2 * test_episode_count if self.scenario else test_episode_count

    @property
    def best_response_budgets(self) -> tuple[int, int]:
        """The (learner, opponent) training budgets of one double oracle round.

        The opponent's is smaller, because exploiting a policy takes far fewer episodes than making it robust.
        """
        learner_budget = max(self.budget * 2 // 3, _MIN_ROUND_EPISODES)
        default_opponent_budget = max(self.budget // 4, min(learner_budget, _MIN_OPPONENT_EPISODES))
        return learner_budget, (self.opponent and self.opponent.budget) or default_opponent_budget

    def get_exploiter_numbers(self, policy_name: str) -> range:
        """Return the 1-based numbers of the best responses that test the exploitability of `policy_name`.

        The count is `opponent.replies`, or 1 for the `untuned` baseline. The range is empty without an opponent.
        """
        if not self.opponent:
            return range(1, 1)
        exploiter_count = 1 if policy_name == "untuned" else self.opponent.replies
        return range(1, 1 + exploiter_count)

    @property
    def matchup_budget(self) -> int:
        """The initial episode budget of each payoff matrix entry. Entries in the equilibrium's support get more."""
        return max(self.budget // 60, _MIN_MATCHUP_EPISODES)

    @property
    def constant_response_budget(self) -> int:
        """The episode budget of the search for the opponent's best constant response."""
        return min(self.budget, _MAX_CONSTANT_RESPONSE_EPISODES)

    def get_worst_case_budget(self, test_episode_count: int) -> int:
        """Return the episodes per opponent for finding a policy's worst case: at least `test_episode_count`."""
        return max(self.budget // 30, test_episode_count)

    @property
    def all_learners(self) -> list[LearnerConfig]:
        """The learners of both sides."""
        return [*self.learners.values(), *([self.opponent.learner] if self.opponent else [])]

    @property
    def selection_budget(self) -> int:
        """The episode budget for selecting a repeat's best constant policy."""
        return max(self.budget // 10, _MIN_SELECTION_EPISODES + 2 * len(self.baselines))

    def resolve_episode_counts(self, decisions_per_episode: float) -> Self:
        """Return a copy in which the episode count settings listed in `unsized` are scaled to `decisions_per_episode`.

        Decisions are the proxy for an episode's cost, because counts based on wall-clock time would not be
        reproducible.
        """
        episode_counts = {}
        for name in self.unsized:
            candidate_counts = [
                step for step in _EPISODE_COUNT_STEPS if step * decisions_per_episode <= _MAX_DECISIONS[name]
            ]
            episode_counts[name] = min(max(*candidate_counts, _MIN_EPISODES[name], 0), getattr(self, name))
        if "budget" in episode_counts:
            min_budget = min(2 * sum(stage.budget for stage in self.stages), self.budget)
            episode_counts["budget"] = max(episode_counts["budget"], min_budget)
        if "test_episodes" in episode_counts:
            budget = episode_counts.get("budget", self.budget)
            episode_counts["test_episodes"] = min(episode_counts["test_episodes"], budget)
        return self.model_copy(update=episode_counts | {"unsized": []})

    def dump_result_settings(self) -> dict[str, Any]:
        """Return the settings that determine the results, as JSON-serializable data."""
        # With `on_failure`, `deadline` affects the results by deciding which episodes time out.
        excluded_keys = _RESULT_INDEPENDENT_KEYS if self.on_failure else (*_RESULT_INDEPENDENT_KEYS, "deadline")
        return {key: value for key, value in self.dump_settings().items() if key not in excluded_keys}

    def dump_settings(self, *keys: str) -> dict[str, Any]:
        """Return the settings `keys`, by default all, as JSON-serializable data that `model_validate` accepts."""
        settings = self.model_dump(mode="json", include=set(keys) or None, exclude_none=True)
        return settings | {"budget": self.budgets} if self.earlier_budgets and "budget" in settings else settings
