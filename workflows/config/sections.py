"""Models of the sections of a study file. Their docstrings appear in the JSON Schema."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from ...bridge.process.commands import split_command
from ...common.settings import ResolvedPath, Settings
from ...common.usage_hints import describe_misuse
from ..doe import MAX_CASES
from .factor_domains import FactorDomain

MAX_ROUNDS = 40  # of double oracle, whose payoff matrix grows quadratically with the rounds
DIRECTION_ALIASES = {"maximize": "maximise", "minimize": "minimise", "max": "maximise", "min": "minimise"}


def wrap_in_list(value: Any) -> Any:
    """Return `[value]`, unless `value` is a list, a tuple or None."""
    return value if isinstance(value, list | tuple) or value is None else [value]


def _validate_name(name: str) -> str:
    if not name.strip() or len(name) > 100 or not name.isprintable():
        raise ValueError(f"the name {name!r} must have 1 to 100 printable characters")
    return name


PrintableName = Annotated[str, AfterValidator(_validate_name)]
StringList = Annotated[list[str], BeforeValidator(wrap_in_list)]
NameList = Annotated[StringList, Field(min_length=1)]
DesignName = Literal["latin-hypercube", "factorial", "sobol", "orthogonal"]
PathList = Annotated[list[ResolvedPath], BeforeValidator(wrap_in_list)]
CaseCount = Annotated[int, Field(ge=1, le=MAX_CASES)]


class StageConfig(Settings):
    """A curriculum stage, which precedes the main training.

    Attributes:
        budget: The number of training episodes in the stage.
        factors: The domain of each factor that the stage varies, by name. They replace the study's factors.
    """

    budget: int = Field(ge=1)
    factors: dict[str, FactorDomain] = {}


class ExternalSimulatorConfig(Settings):
    """The settings of an external simulator, which is either launched by turnlink or started manually.

    Attributes:
        command: The program and arguments that launch the simulator.
        endpoint: The address to bind for a manually started simulator, as an alternative to `command`.
        workers: The maximum number of simulator processes that the study runs at once.
        cwd: The working directory of `command`.
        env: Additional environment variables for `command`.
        files: The paths of additional source files, whose changes invalidate cached results.
        pipe: Whether the simulator exchanges JSON lines on standard input and output instead of a socket.
        keys: The directory of the CURVE keys for `endpoint`.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: list[str] | None = Field(None, min_length=1)
    endpoint: str | None = None
    workers: int = Field(1, ge=1, le=512)
    cwd: ResolvedPath = Field(Path(), validate_default=True)
    env: dict[str, str] = {}
    files: PathList = []
    pipe: bool = False
    keys: ResolvedPath | None = None

    @model_validator(mode="before")
    @classmethod
    def _split_command(cls, value: Any) -> Any:
        entries = value if isinstance(value, dict) else {"": value}
        if not {"command", "endpoint"} & {str(key).strip().lower() for key in entries}:
            for entry in entries.values():
                if isinstance(entry, str) and (message := describe_misuse("simulator", entry)):
                    raise ValueError(message)
        if isinstance(value, dict) and isinstance(value.get("command"), str):
            return value | {"command": split_command(value["command"])}
        return value

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if (self.command is None) == (self.endpoint is None):
            actual = "neither" if self.command is None else "both"
            raise ValueError(f"expected exactly one of `command` and `endpoint`; got {actual}")
        if self.endpoint and (self.pipe or self.workers > 1 or self.env):
            raise ValueError("pipe, workers and env require `command`; with `endpoint`, start each worker manually")
        if self.command and self.keys:
            raise ValueError("`keys` requires `endpoint`; a launched simulator is local and authenticates with a token")
        return self


class ObjectiveConfig(Settings):
    """The settings of an optimization objective.

    Attributes:
        outcome: The name of the outcome to optimize, or an expression of outcomes.
        direction: Whether to maximize or minimize `outcome`.
        success: The name of the binary outcome that indicates a successful episode.
    """

    outcome: str | None = None
    direction: Literal["maximise", "minimise"] | None = None
    success: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(direction := value.get("direction"), str):
            return value | {"direction": DIRECTION_ALIASES.get(direction.lower(), direction)}
        return {"outcome": value} if isinstance(value, str) else value


class LearnerConfig(Settings):
    """The settings of a learner. Any other key is an option of its training method.

    Attributes:
        method: The name of the training method, or a `file.py:Class` reference.
        view: The name of the view that computes the policy's inputs.
        teacher: The policy to imitate: the name of a learner or baseline, or a file reference.
        files: The paths of additional source files, whose changes invalidate cached results.
        history: The number of earlier decisions whose inputs and outputs the policy reads. By default, `auto` and
            `actor-critic` select those that help.
        exclude_inputs: The names of the view's inputs that the policy may not read.
        data: A CSV or xlsx table of logged states and decisions, or a recording, from which the method also learns.
    """

    model_config = ConfigDict(extra="allow")

    method: str = "auto"
    view: str | None = None
    teacher: str | None = None
    files: PathList = []
    history: int | None = Field(default=None, ge=0, le=32)
    exclude_inputs: NameList | None = None
    data: ResolvedPath | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {} if value is None else {"method": value} if isinstance(value, str) else value

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}


class RoleConfig(Settings):
    """The settings of a role, a group of agents that has its own policy.

    Attributes:
        who: The agent selector, as {column name: values}. The default is the squad with the role's name.
        adapt: The names of the parameters that the role's policy sets. The default is the study's `adapt`.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    who: dict[str, NameList] | None = Field(None, min_length=1, max_length=1)
    adapt: NameList | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {} if value is None else {"adapt": value} if isinstance(value, list) else value

    def get_selector(self, role_name: str) -> dict[str, list[str]]:
        """Return the {column: values} that selects the role's agents, by default the squad named `role_name`."""
        return self.who or {"squad": [role_name]}


class OpponentConfig(Settings):
    """The settings of the opponent, which is trained against the learner by the double oracle algorithm.

    Attributes:
        learning: The names of the opponent's squads.
        team: The opponent's team, as an alternative to `learning`.
        adapt: The names of the parameters that the opponent's policy sets.
        roles: The settings of each of the opponent's roles, by name.
        objective: The opponent's objective. The default is the learner's, in the opposite direction.
        reward: The opponent's per-turn reward expression.
        learner: The settings of the opponent's training method.
        rounds: The number of double oracle iterations.
        budget: The number of training episodes for the opponent's best response in each iteration.
        replies: The number of best responses that are trained to measure a final policy's exploitability.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    learning: NameList | None = None
    team: str | None = None
    adapt: NameList | None = None
    roles: dict[PrintableName, RoleConfig] = {}
    objective: ObjectiveConfig | None = None
    reward: str | None = None
    learner: LearnerConfig = LearnerConfig()
    rounds: int = Field(10, ge=1, le=MAX_ROUNDS)
    budget: int | None = Field(None, ge=20, le=100_000_000)
    replies: int = Field(3, ge=1, le=100)

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"learning": value} if isinstance(value, list | str) else value

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.learning and self.team:
            raise ValueError("`learning` and `team` are mutually exclusive; got both")
        if self.learner.teacher:
            raise ValueError("learner.teacher: not allowed, because the opponent trains its own best responses")
        return self


class CaseCounts(Settings):
    """The number of cases to sample for each data split.

    Attributes:
        train: The number of training cases.
        validation: The number of validation cases.
    """

    train: CaseCount = 2000
    validation: CaseCount = 2000
