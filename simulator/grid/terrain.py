"""Terrain settings: a PNG image with one pixel per cell, and a legend that maps its colors to terrain types."""

import hashlib
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator, model_validator

from ...common.settings import PathSegment, ResolvedPath, Settings

MAX_PIXELS = 2048**2
_MAX_WALL_DISTANCE = 64  # larger than most sensor ranges
_COLOR_TOLERANCE = 8  # per RGB channel, because image editors can shift colors slightly


def count_walls(prefix_sums: NDArray[np.int32], left: Any, right: Any, bottom: Any, top: Any) -> Any:
    """Count the walls in a rectangle from the summed-area table `prefix_sums`. `right` and `top` are exclusive.

    The bounds are integers or arrays of integers. `visibility` also compiles this function with numba.
    """
    return prefix_sums[top, right] - prefix_sums[bottom, right] - prefix_sums[top, left] + prefix_sums[bottom, left]


class TerrainType(Settings):
    """A legend entry: a color of the image, and its effects on the agents in cells of that color.

    Attributes:
        colour: The color, as a name or a hex code.
        going: The multiplier of an agent's move range.
        cover: The probability that a hit on an agent is blocked.
        concealment: The probability that an agent is hidden from enemies on each turn.
        wall: Whether the cell blocks movement and line of sight.
    """

    colour: str
    going: float = Field(1, ge=0.01, le=1)
    cover: float = Field(0, ge=0, le=1)
    concealment: float = Field(0, ge=0, le=1)
    wall: bool = False

    @field_validator("colour", mode="before")
    @classmethod
    def _normalize_color(cls, color: Any) -> str:
        from PIL import ImageColor

        try:
            return "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(color))
        except ValueError, TypeError, AttributeError:
            raise ValueError(
                f'{color!r} is not a colour; expected a name such as green, or a quoted hex code such as "#228b22"'
            ) from None


class Terrain(Settings):
    """A terrain image and its legend. `sha256` is computed from the image, so the settings change when it does."""

    image: ResolvedPath
    legend: dict[PathSegment, TerrainType] = Field(min_length=1, max_length=64)
    sha256: str | None = None

    @model_validator(mode="after")
    def _validate_image(self) -> Self:
        _ = self.cell_types  # raises ValueError if the image is unreadable or does not match the legend
        digest = hashlib.sha256(self.image.read_bytes()).hexdigest()
        if self.sha256 not in (None, digest):
            raise ValueError(f"{self.image} has changed: its SHA-256 is {digest}, but `sha256` is {self.sha256}")
        object.__setattr__(self, "sha256", digest)
        return self

    @cached_property
    def cell_types(self) -> NDArray[np.uint8]:
        """The legend index of each cell, indexed [y, x]. The bottom row of the image is y = 0."""
        from PIL import Image

        try:
            with Image.open(self.image, formats=["PNG"]) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(
                        f"{self.image} has {image.width} by {image.height} pixels; the limit is {MAX_PIXELS:,}"
                    )
                image_8bit = (
                    Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode.startswith("I") else image
                )
                opaque_image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image_8bit.convert("RGBA"))
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"{self.image} cannot be read as a PNG: {error}") from None
        packed_colors, color_indices = np.unique(np.asarray(opaque_image).view("<u4")[::-1, :, 0], return_inverse=True)
        image_colors = packed_colors.view(np.uint8).reshape(-1, 4)[:, :3].astype(np.int16)
        legend_colors = [terrain_type.colour for terrain_type in self.legend.values()]
        if len(set(legend_colors)) < len(legend_colors):
            raise ValueError(
                f"legend: the colour {max(legend_colors, key=legend_colors.count)} is used by more than one entry; "
                "expected unique colours"
            )
        color_distances = np.array(
            [
                np.abs(image_colors - list(bytes.fromhex(legend_color[1:]))).max(axis=1).astype(np.uint8)
                for legend_color in legend_colors
            ]
        )
        for unmatched_index in np.flatnonzero(color_distances.min(axis=0) > _COLOR_TOLERANCE)[:1]:
            y, x = np.argwhere(color_indices == unmatched_index)[0]
            color = "#{:02x}{:02x}{:02x}".format(*image_colors[unmatched_index])
            raise ValueError(
                f"the cell at x = {x}, y = {y} of {self.image} has the colour {color}, which is not in the legend; "
                f"expected a `legend` entry for every colour of the {opaque_image.width} by {opaque_image.height} "
                "image, including the background"
            )
        return np.ascontiguousarray(color_distances.argmin(axis=0).astype(np.uint8)[color_indices])

    @cached_property
    def wall_mask(self) -> NDArray[np.bool_]:
        """Whether each cell is a wall, indexed [y, x]."""
        return np.asarray(np.array([terrain_type.wall for terrain_type in self.legend.values()])[self.cell_types])

    @cached_property
    def wall_distances(self) -> NDArray[np.uint8]:
        """The Chebyshev distance from each cell to the nearest wall, indexed [y, x] and capped at 64."""
        dilated_mask = self.wall_mask.copy()
        distances = np.zeros(self.wall_mask.shape, np.uint8)
        for _ in range(_MAX_WALL_DISTANCE):
            distances += ~dilated_mask
            for mask_view in (dilated_mask, dilated_mask.T):
                mask_view[1:] |= mask_view[:-1]
                mask_view[:-1] |= mask_view[1:]
        return distances

    @cached_property
    def wall_prefix_sums(self) -> NDArray[np.int32]:
        """The summed-area table of `wall_mask`: element [y, x] counts the walls below y and to the left of x."""
        return np.pad(self.wall_mask.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0))).astype(np.int32)
