"""The quadrant of a team's center of force (Abbass and Barlow, 4.3.2), computed in closed form.

The center of force is the peak of the field that results from repeatedly convolving the agents' positions with a 3 by 3
box filter. The filter is separable: along one axis, n passes diffuse an agent at cell `a` to cell `x` with the
trinomial weight t(x - a), minus two mirror images for the zero boundary (method of images). The field is the sum, over
the agents, of the product of the x and y weights.
"""

from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array, FloatArray
from ...compiled.jit import compile_inline, to_uint64

_TIE_TOLERANCE_FACTOR = 1 + 1e-11


class DiffusionBuffers(NamedTuple):
    """Scratch arrays for `find_center_quadrant`."""

    positions: Float64Array  # [axis, agent]
    x_weights: Float64Array  # [agent, column]: each agent's diffused weight, followed by the sum over agents
    y_weights: Float64Array  # [agent, row]: likewise
    line_buffer: Float64Array

    @classmethod
    def allocate_buffers(cls, agent_count: int, side_length: int) -> Self:
        """Allocate buffers for up to `agent_count` agents on a map of up to `side_length` cells per side."""
        weights_shape = (agent_count + 1, side_length)
        return cls(
            np.empty((2, agent_count)), np.empty(weights_shape), np.empty(weights_shape), np.empty(4 * side_length + 1)
        )


@cache
def compute_trinomial_weights(max_pass_count: int) -> Float64Array:
    """Return the weight at each distance from an agent after each number of 1-D passes, as [passes, distance]."""
    table = np.zeros((max_pass_count + 1, max_pass_count + 2))
    weights = np.ones(1)
    for pass_count in range(max_pass_count + 1):
        table[pass_count, : pass_count + 1] = weights[pass_count:]
        weights = np.convolve(weights, np.full(3, 1 / 3))
    return table


@compile_inline
def get_quadrant_index(is_right: Any, is_top: Any) -> Any:
    """Return 0 to 3, clockwise from the bottom left. The flag's row and column belong to the top and right."""
    return 2 * is_right + (is_top != is_right)


@compile_inline
def _compute_diffused_weight(weights: Float64Array, source_cell: int, cell: int, axis_length: int) -> Any:
    """Return the weight that diffuses from `source_cell` to `cell` on an axis with zero boundaries."""
    last_index = len(weights) - 1
    mirror_weight = (
        weights[min(source_cell + cell + 2, last_index)]
        + weights[min(2 * axis_length - source_cell - cell, last_index)]
    )
    return weights[min(abs(cell - source_cell), last_index)] - mirror_weight


@compile_inline
def _is_nondecreasing_step(weights: Float64Array, source_cell: int, cell: int, next_cell: int, axis_length: int) -> Any:
    """Return whether the weight from `source_cell` at `next_cell` is at least that at `cell`, within tolerance."""
    next_weight = _compute_diffused_weight(weights, source_cell, next_cell, axis_length)
    return next_weight * _TIE_TOLERANCE_FACTOR >= _compute_diffused_weight(weights, source_cell, cell, axis_length)


@compile_inline
def _find_peak_range(weights: Float64Array, min_cell: int, max_cell: int, axis_length: int) -> tuple[int, int]:
    """Return the first and last cell on one axis that can contain the field's peak.

    These are the peaks of the outermost agents, at `min_cell` and `max_cell`. The field decreases outside them.
    """
    first = min_cell
    while first > 0 and _is_nondecreasing_step(weights, min_cell, first, first - 1, axis_length):
        first -= 1
    last = max_cell
    while last < axis_length - 1 and _is_nondecreasing_step(weights, max_cell, last, last + 1, axis_length):
        last += 1
    return first, last


@compile_inline
def _is_split_by_flag(first_cell: int, last_cell: int, flag_position: Any) -> Any:
    """Return whether `first_cell` and `last_cell` are on opposite sides of the map flag at `flag_position`."""
    return first_cell < flag_position <= last_cell


@compile_inline
def _fill_diffused_weights(
    weights: Float64Array,
    positions: FloatArray,
    first_cell: int,
    cell_count: int,
    axis_length: int,
    line_buffer: Float64Array,
    diffused_weights: Float64Array,
) -> None:
    """Fill `diffused_weights` ([agent, cell]) for the `cell_count` cells that start at `first_cell`.

    The row after the last agent receives the sum over the agents. `line_buffer` is scratch space for `weights` mirrored
    around distance 0, so that all three terms are read at indices that increase with the cell.
    """
    center_index = 2 * axis_length
    agent_count = len(positions)
    for index in range(2 * center_index + 1):
        line_buffer[index] = 0
    for distance in range(min(len(weights), center_index)):
        line_buffer[to_uint64(center_index - distance)] = weights[distance]
        line_buffer[to_uint64(center_index + distance)] = weights[distance]
    for cell in range(cell_count):
        diffused_weights[agent_count, cell] = 0
    for agent in range(agent_count):
        source_cell = int(positions[agent])
        direct_offset = center_index + first_cell - source_cell
        low_mirror_offset = center_index + first_cell + source_cell + 2
        high_mirror_offset = first_cell + source_cell
        for cell in range(cell_count):
            diffused_weights[agent, cell] = line_buffer[to_uint64(direct_offset + cell)] - (
                line_buffer[to_uint64(low_mirror_offset + cell)] + line_buffer[to_uint64(high_mirror_offset + cell)]
            )
        for cell in range(cell_count):
            diffused_weights[agent_count, cell] += diffused_weights[agent, cell]


@compile_inline
def _compute_field_line(
    cross_axis_weights: Float64Array,
    line_index: int,
    line_axis_weights: Float64Array,
    agent_count: int,
    bounds: tuple[int, int],
    field: Float64Array,
) -> None:
    """Fill `field` with the field's values along the line `line_index`, between the inclusive `bounds`."""
    cells = range(to_uint64(bounds[0]), to_uint64(bounds[1] + 1))
    for cell in cells:
        field[cell] = 0
    for agent in range(agent_count):
        weight = cross_axis_weights[agent, to_uint64(line_index)]
        for cell in cells:
            field[cell] += weight * line_axis_weights[agent, cell]


@compile_inline
def _find_argmax(values: Float64Array, cell_count: int) -> Any:
    best_index = 0
    for cell in range(cell_count):
        best_index = cell if values[cell] > values[best_index] else best_index
    return best_index


@compile_inline
def _trim_range(sums: Float64Array, cell_count: int, min_sum: float) -> tuple[Any, Any]:
    """Return the first and last index below `cell_count` at which `sums` is at least `min_sum`."""
    first, last = 0, cell_count - 1
    while first < last and sums[first] < min_sum:
        first += 1
    while first < last and sums[last] < min_sum:
        last -= 1
    return first, last


@compile_inline
def find_center_quadrant(
    x: FloatArray, y: FloatArray, map_geometry: Any, trinomial_weights: Float64Array, buffers: DiffusionBuffers
) -> Any:
    """Return the quadrant index of the center of force of the agents at `x` and `y`, in cell units.

    `map_geometry` is (width, height, flag x, flag y). Ties between peaks are broken by lowest x and then lowest y.
    """
    width, height, flag_x, flag_y = map_geometry
    weights = trinomial_weights[min(width, height) // 2]
    agent_count = len(x)
    left, right, bottom, top = width, 0, height, 0
    for agent in range(agent_count):
        left, right = min(left, int(x[agent])), max(right, int(x[agent]))
        bottom, top = min(bottom, int(y[agent])), max(top, int(y[agent]))
    left, right = _find_peak_range(weights, left, right, width)
    bottom, top = _find_peak_range(weights, bottom, top, height)
    if not (_is_split_by_flag(left, right, flag_x) or _is_split_by_flag(bottom, top, flag_y)):
        return get_quadrant_index(left >= flag_x, bottom >= flag_y)
    x_weights = buffers.x_weights
    y_weights = buffers.y_weights
    field = buffers.line_buffer
    column_count = right - left + 1
    row_count = top - bottom + 1
    _fill_diffused_weights(weights, x, left, column_count, width, buffers.line_buffer, x_weights)
    _fill_diffused_weights(weights, y, bottom, row_count, height, buffers.line_buffer, y_weights)
    # No agent's weight exceeds weights[0], so a row or column whose sum is below `min_sum` cannot reach the peak of
    # the row with the largest sum.
    max_sum_row = _find_argmax(y_weights[agent_count], row_count)
    _compute_field_line(y_weights, max_sum_row, x_weights, agent_count, (0, column_count - 1), field)
    min_sum = field[_find_argmax(field, column_count)] / (weights[0] * _TIE_TOLERANCE_FACTOR**2)
    first_column, last_column = _trim_range(x_weights[agent_count], column_count, min_sum)
    first_row, last_row = _trim_range(y_weights[agent_count], row_count, min_sum)
    if not (
        _is_split_by_flag(left + first_column, left + last_column, flag_x)
        or _is_split_by_flag(bottom + first_row, bottom + last_row, flag_y)
    ):
        return get_quadrant_index(left + first_column >= flag_x, bottom + first_row >= flag_y)
    peak, peak_column, peak_row = -1.0, 0, 0
    for row in range(first_row, last_row + 1):
        if y_weights[agent_count, row] >= min_sum:
            _compute_field_line(y_weights, row, x_weights, agent_count, (first_column, last_column), field)
            for column in range(first_column, last_column + 1):
                if field[column] > peak * _TIE_TOLERANCE_FACTOR or (
                    column < peak_column and field[column] * _TIE_TOLERANCE_FACTOR >= peak
                ):
                    peak, peak_column, peak_row = field[column], column, row
    return get_quadrant_index(left + peak_column >= flag_x, bottom + peak_row >= flag_y)
