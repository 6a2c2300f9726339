"""Bounded types for the options of methods. The study loader enforces the bounds."""

from typing import Annotated

from annotated_types import Interval

PositiveCount = Annotated[int, Interval(ge=1, le=1_000_000)]
HiddenUnitCount = Annotated[int, Interval(ge=0, le=256)]
UnitFraction = Annotated[float, Interval(ge=0, le=1)]
LevelCount = Annotated[int, Interval(ge=2, le=21)]
Horizon = Annotated[int, Interval(ge=1, le=10_000)]
