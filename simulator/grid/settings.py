"""The scenario schema of the grid world, and the simulator description derived from a scenario."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from ...bridge.errors import format_suggestion
from ...bridge.protocol.description import Description, Parameter
from ...common.settings import PathSegment, Settings, build_factors
from .terrain import Terrain

MAX_MAP_SIZE = 2048  # squared distances stay exact in float32
MAX_AGENTS = 50_000
MAX_SQUADS = 64
MAX_DELAY = 100  # each agent's inbox has one entry per turn of the longest delay
DISABLED_THRESHOLD = 1e6
"""A threshold that is never reached."""
FLOAT_TOLERANCE = 1e-9
"""The tolerance for comparing a product of settings with an integer: 0.28 * 25 exceeds 7 in floating point."""

Coordinate = Annotated[int, Field(ge=0, le=MAX_MAP_SIZE - 1)]
Distance = Annotated[float, Field(ge=0, le=1e6)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=-1e6, le=1e6)]
MoveRule = Literal["boltzmann", "acceptance", "mana"]

BASE_PARAMETER_RANGES = {
    "r": (0.0, 1.0, "linear"),
    "alpha": (0.0, 1.0, "linear"),
    "tau": (0.001, 1.0, "log"),
    "enemy_weight": (-3.0, 3.0, "linear"),
    "friend_weight": (-3.0, 3.0, "linear"),
    "flag_weight": (0.0, 3.0, "linear"),
}
"""The parameters of the base model's move rule, each with the (low, high, scale) available to a learner."""
EXTRA_PARAMETER_RANGES = {
    "awareness_weight": (-3.0, 3.0, "linear"),
    "advance": (0.0, 20.0, "linear"),
    "cluster": (1.0, 30.0, "linear"),
    "combat": (-15.0, 15.0, "linear"),
    "message_weight": (-3.0, 3.0, "linear"),
}
TRIGGER_EVENTS = ("waypoint", "contact", "shot_at", "injured")
"""The events that activate triggers, in ascending order of priority."""
CAPABILITIES = ("sensor_range", "fire_range", "kill_probability", "move_range", "shots_per_turn")

WORLD_COLUMNS = ("turn", "turns", "width", "height", "flag_x", "flag_y")
SQUAD_COLUMNS = ("team", "controlled", "sensor_range", "fire_range", "kill_probability", "goal_x", "goal_y")
AGENT_COLUMNS = ("id", "x", "y")
MESSAGE_COLUMNS = ("message_distance", "message_toward_goal", "message_enemies", "message_freshness", "message_age")
EXTRA_COLUMNS = {  # each optional column, and the feature that enables it
    "goal_x": "waypoints",
    "goal_y": "waypoints",
    "waypoints_left": "waypoints",
    "seen": "terrain",
    "going": "terrain",
    "cover": "terrain",
    "concealment": "terrain",
    "health": "health",
    "sighting_distance": "awareness",
    "sighting_freshness": "awareness",
    "trigger_turns_left": "triggers",
    **dict.fromkeys(MESSAGE_COLUMNS, "links"),
}
_REQUIRED_FEATURES = {"awareness_weight": "awareness", "message_weight": "links"}
"""The parameters that are available to a learner only if a feature is enabled."""
OUTCOMES = (
    "success",
    "score",
    "blue_alive",
    "red_alive",
    "turns",
    "agent_steps",
    "nearest_distance",
    "farthest_distance",
    "mean_distance",
    "survivor_ratio",
)


class MapSize(Settings):
    """The size of the map, in cells."""

    width: int = Field(ge=1, le=MAX_MAP_SIZE)
    height: int = Field(ge=1, le=MAX_MAP_SIZE)


class Flag(Settings):
    """The position of the flag, and the radius within which an agent is at the flag."""

    x: Coordinate
    y: Coordinate
    radius: Distance = 0


class StartArea(Settings):
    """The square in which a squad's agents are placed: the cells within `spread` of (`x`, `y`) along each axis."""

    x: Coordinate
    y: Coordinate
    spread: int = Field(0, ge=0, le=MAX_MAP_SIZE)


class Waypoint(Settings):
    """An intermediate goal, which an agent reaches when it is within `radius`."""

    x: Coordinate
    y: Coordinate
    radius: Distance = 2


class CommunicationLink(Settings):
    """A channel that sends a squad's enemy sightings to another squad, or to its own agents.

    Attributes:
        range: The maximum distance from sender to receiver, in cells.
        delay: The latency, in turns.
        loss: The probability that a receiver misses the messages of one turn.
    """

    range: Distance = DISABLED_THRESHOLD
    delay: int = Field(0, ge=0, le=MAX_DELAY)
    loss: UnitInterval = 0


class Trigger(Settings):
    """Settings that override those of the squad and of the learner for `turns` turns after an event.

    Every other field overrides the `Squad` field of the same name, unless it is None.
    """

    turns: int = Field(ge=0, le=100_000)
    r: float | None = Field(None, ge=0, le=4)
    alpha: float | None = Field(None, ge=0, le=4)
    tau: float | None = Field(None, ge=0, le=1e30)
    enemy_weight: float | None = Field(None, ge=-1e6, le=1e6)
    friend_weight: float | None = Field(None, ge=-1e6, le=1e6)
    flag_weight: float | None = Field(None, ge=-1e6, le=1e6)
    awareness_weight: float | None = Field(None, ge=-1e6, le=1e6)
    message_weight: float | None = Field(None, ge=-1e6, le=1e6)
    advance: float | None = Field(None, ge=0, le=1e6)
    cluster: float | None = Field(None, ge=0, le=1e6)
    combat: float | None = Field(None, ge=-1e6, le=1e6)
    sensor_range: float | None = Field(None, ge=0, le=1e6)
    fire_range: float | None = Field(None, ge=0, le=1e6)
    kill_probability: float | None = Field(None, ge=0, le=1)
    move_range: float | None = Field(None, ge=0, le=10)
    shots_per_turn: int | None = Field(None, ge=0, le=100)


class Triggers(Settings):
    """A squad's trigger for each event: reaching a waypoint, sensing an enemy, being shot at, and being hit."""

    waypoint: Trigger | None = None
    contact: Trigger | None = None
    shot_at: Trigger | None = None
    injured: Trigger | None = None


class Squad(Settings):
    """A group of agents of one team that share their settings. docs/grid-world.md defines the move rules.

    Attributes:
        count: The initial number of agents.
        start: The area in which the agents are placed.
        goal: The agents' destination: the flag, or the center of `start`.
        r: The exponent applied to each relative change in distance in the move penalty.
        alpha: The exponent of the neighbor count that divides `enemy_weight` and `friend_weight`.
        tau: The temperature of the move distribution.
        precision: The tie tolerance of the `mana` move rule, or None for the scenario's value.
        threshold: The distance threshold of the `mana` move rule, or None for the scenario's value.
        controlled: Whether the learner sets the agents' parameters. None means true for the blue team only.
        advance: The number of sensed friends below which `flag_weight` is negated.
        cluster: The number of sensed friends at which `friend_weight` becomes 0.
        combat: The local numerical advantage below which an agent is repelled by enemies.
        links: The communication link to each receiving squad, by name.
        message_turns: The number of turns for which an agent retains a message.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    team: Literal["blue", "red"]
    count: int = Field(ge=0, le=MAX_AGENTS)
    start: StartArea
    goal: Literal["flag", "start"] = "flag"
    sensor_range: Distance
    fire_range: Distance
    kill_probability: UnitInterval
    r: float = Field(1, ge=0, le=4)
    alpha: float = Field(1, ge=0, le=4)
    tau: float = Field(0.01, ge=0)
    enemy_weight: Weight = 0
    friend_weight: Weight = 0
    flag_weight: Weight = 1
    move_rule: MoveRule | None = None
    precision: float | None = Field(None, ge=0, le=1e6)
    threshold: float | None = Field(None, ge=0, le=1e6)
    controlled: bool | None = None
    awareness_weight: Weight = 0
    advance: Distance = 0
    cluster: Distance = DISABLED_THRESHOLD
    combat: Weight = -DISABLED_THRESHOLD
    move_range: float = Field(1, ge=0, le=10)
    hits_to_kill: int = Field(1, ge=1, le=10_000)
    shots_per_turn: int = Field(1, ge=0, le=100)
    waypoints: list[Waypoint] = Field([], max_length=32)
    triggers: Triggers = Triggers()
    links: dict[PathSegment, CommunicationLink] = Field({})  # keyed by the receiving squad
    message_weight: float | None = Field(None, ge=-1e6, le=1e6)
    message_turns: int = Field(10, ge=1, le=100_000)

    @field_validator("links", mode="before")
    @classmethod
    def _normalize_links(cls, links: Any) -> Any:
        if not isinstance(links, dict) or not all(
            isinstance(link, dict | CommunicationLink | None) for link in links.values()
        ):
            raise ValueError(
                "expected a mapping keyed by receiving squad, such as {hunters: {range: 30, delay: 2, loss: 0.2}}; "
                f"got {links!r}"
            )
        return {receiver_name: link or {} for receiver_name, link in links.items()}

    def get_parameter_default(self, parameter_name: str) -> float:
        """Return the squad's value of `parameter_name`. An unset `message_weight` defaults to `enemy_weight`."""
        value: float | None = getattr(self, parameter_name)
        return self.enemy_weight if value is None else value

    @property
    def is_controlled(self) -> bool:
        return self.team == "blue" if self.controlled is None else self.controlled


class GridSettings(Settings):
    """The settings of the grid world: the map, the success criterion and the squads.

    Attributes:
        game: The scenario type.
        turns: The maximum number of turns in an episode.
        success: The success criterion.
        min_survivors: The fraction of blue agents that must survive, for `all_at_flag`.
        min_exchange: The minimum ratio of red losses to blue losses, for `exchange_ratio`.
        precision: The default of `Squad.precision`, the tie tolerance of the `mana` move rule.
        threshold: The default of `Squad.threshold`, the distance threshold of the `mana` move rule.
        awareness_turns: The number of turns for which a team retains an enemy sighting. 0 disables the awareness map.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    game: Literal["grid"] = "grid"
    map: MapSize
    terrain: Terrain | None = None
    turns: int = Field(ge=1, le=100_000)
    flag: Flag
    success: Literal["any_at_flag", "all_at_flag", "exchange_ratio", "destroy_enemy"]
    min_survivors: UnitInterval = 0.5
    min_exchange: float = Field(2, ge=0, le=1e6)
    move_rule: MoveRule = "boltzmann"
    precision: float = Field(0, ge=0, le=1e6)
    threshold: Distance = DISABLED_THRESHOLD
    awareness_turns: int = Field(0, ge=0, le=100_000)
    squads: dict[PathSegment, Squad] = Field(min_length=1, max_length=MAX_SQUADS)

    @model_validator(mode="after")
    def _validate_links(self) -> Self:
        for name, squad in self.squads.items():
            for receiver_name in squad.links:
                if receiver_name not in self.squads:
                    suggestion = format_suggestion(receiver_name, self.squads)
                    raise ValueError(f"squads.{name}.links: unknown squad {receiver_name!r}; {suggestion}")
                if self.squads[receiver_name].team != squad.team:
                    raise ValueError(
                        f"squads.{name}.links: {receiver_name} is not {squad.team}; expected a squad of the same team"
                    )
        return self

    @property
    def enabled_features(self) -> set[str]:
        """The optional features that this scenario uses and that add columns to the state."""
        squads = self.squads.values()
        feature_flags = {
            "waypoints": any(squad.waypoints for squad in squads),
            "terrain": self.terrain is not None,
            "health": any(squad.hits_to_kill > 1 for squad in squads),
            "awareness": self.awareness_turns > 0,
            "triggers": any(getattr(squad.triggers, event) for squad in squads for event in TRIGGER_EVENTS),
            "links": any(squad.links for squad in squads),
        }
        return {name for name, is_enabled in feature_flags.items() if is_enabled}

    def build_description(self) -> Description:
        """Build the simulator description: the columns, parameters, factors and outcomes of this scenario."""
        extra_columns = [name for name, feature in EXTRA_COLUMNS.items() if feature in self.enabled_features]
        terrain_settings = ("map.width", "map.height", "terrain.image", "terrain.sha256", ".colour", ".wall")
        fixed_settings = terrain_settings if self.terrain else ()
        unused_settings = () if "links" in self.enabled_features else (".message_weight", ".message_turns")
        return Description(
            name="grid world",
            world=dict.fromkeys(WORLD_COLUMNS, "float32"),
            squads={name: "float32" for name in SQUAD_COLUMNS if name not in extra_columns},
            agents=dict.fromkeys([*AGENT_COLUMNS, *extra_columns], "float32" if extra_columns else "uint16"),
            parameters=self._build_parameters(),
            factors=build_factors(self, "game", ".team", ".controlled", *fixed_settings, *unused_settings),
            outcomes=OUTCOMES,
            own_defaults=True,
            holds=True,
            births=False,
            squad_names=tuple(self.squads),
            squad_defaults=self._build_squad_defaults(),
        )

    def _build_squad_defaults(self) -> dict[str, list[float]]:
        squads = self.squads.values()
        defaults = {
            name: [min(squad.get_parameter_default(name), 1e30) for squad in squads]
            for name in (*BASE_PARAMETER_RANGES, *EXTRA_PARAMETER_RANGES)
        }
        for event in TRIGGER_EVENTS:
            triggers = [getattr(squad.triggers, event) for squad in squads]
            defaults[f"{event}_turns"] = [trigger.turns if trigger else 0 for trigger in triggers]
        return defaults

    def _build_parameters(self) -> dict[str, Parameter]:
        """Build the parameters that a learner can set, with the defaults of the first controlled squad."""
        squads = list(self.squads.values())
        controlled_squads = [squad for squad in squads if squad.is_controlled] or squads
        parameters = {
            name: Parameter(min(getattr(controlled_squads[0], name), 1e30), *value_range)
            for name, value_range in BASE_PARAMETER_RANGES.items()
        }
        for name, (low, high, scale) in EXTRA_PARAMETER_RANGES.items():
            if name not in _REQUIRED_FEATURES or _REQUIRED_FEATURES[name] in self.enabled_features:
                default = min(max(controlled_squads[0].get_parameter_default(name), low), high)
                parameters[name] = Parameter(default, low, high, scale)
        for event in TRIGGER_EVENTS:
            triggers = [getattr(squad.triggers, event) for squad in controlled_squads]
            if durations := [trigger.turns for trigger in triggers if trigger]:
                parameters[f"{event}_turns"] = Parameter(durations[0], 0, max(3 * max(durations), 10))
        return parameters
