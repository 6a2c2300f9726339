"""The scenario schema of the evasion game."""

from typing import Literal

from pydantic import Field

from ...bridge.protocol.description import Description, Parameter
from ...common.settings import Settings, build_factors

SENSORS = ("distance", "bearing", "pursuer_speed")
OUTCOMES = ("success", "score", "turns")
# Sensor values are divided by these units, so that the default initial distance and speed read as 1.
DISTANCE_UNIT = 11
SPEED_UNIT = 2.2


class EvasionSettings(Settings):
    """The settings of the evasion game.

    Attributes:
        game: The scenario type.
        bearing_steps: The maximum offset of the pursuer's initial bearing from directly behind, in 18-degree steps.
        distance: The pursuer's mean initial distance.
        distance_spread: The maximum relative deviation from `distance`.
        pursuer_speed: The pursuer's mean initial speed.
        speed_spread: The maximum relative deviation from `pursuer_speed`.
        turns: The maximum number of turns in an episode.
    """

    game: Literal["evasion"]
    bearing_steps: int = Field(5, ge=0, le=10)
    distance: float = Field(11, ge=1, le=1000)
    distance_spread: float = Field(0.1, ge=0, le=0.9)
    pursuer_speed: float = Field(2.2, ge=1, le=100)
    speed_spread: float = Field(0.1, ge=0, le=0.9)
    turns: int = Field(20, ge=1, le=100_000)

    def build_description(self) -> Description:
        return Description(
            name="evasion game",
            agents=dict.fromkeys(SENSORS, "float32"),
            parameters={
                "turn": Parameter(0, -90, 90, choices=(-90, -45, 0, 45, 90)),
                "speed": Parameter(1, 0.75, 1, choices=(0.75, 1)),
            },
            factors=build_factors(self, "game"),
            outcomes=OUTCOMES,
            periods={"bearing": 2},
            holds=True,
            births=False,
        )
