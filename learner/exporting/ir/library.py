"""The runtime library of exported policies, written in the IR.

This module is parsed, not called: its functions and their docstrings are translated into the exported file. Each
function may call only those above it. `choice_offset` and `choice_count` delimit one parameter's entries in the
table of choices.
"""

from .primitives import divide, exp, log, rint, sqrt, to_float32, to_float64, to_real

type DoubleArray = list[float]
type BoolArray = list[bool]


def minimum(a: float, b: float) -> float:
    return a if a < b or a != a else b


def maximum(a: float, b: float) -> float:
    return a if a > b or a != a else b


def clip(x: float, low: float, high: float) -> float:
    return maximum(low, minimum(high, x))


def clip_or_default(x: float, default_value: float, low: float, high: float) -> float:
    """Return `x` clipped to [`low`, `high`], or `default_value` if `x` is NaN."""
    return default_value if x != x else clip(x, low, high)


def finite_or_default(x: float, default_value: float) -> float:
    """Return `x`, or `default_value` if `x` is missing (NaN) or infinite."""
    return x if x * 0.0 == 0.0 else default_value


def indicate_missing(x: float) -> float:
    return 1.0 if x != x else 0.0


def indicate_infinite(x: float) -> float:
    """Return the sign of `x` if it is infinite, and otherwise 0."""
    return 0.0 if x != x or x * 0.0 == 0.0 else clip(x, -1.0, 1.0)


def standardize(x: float, center: float, scale: float) -> float:
    """Return the standardized input `x`. A missing or infinite input counts as `center`."""
    return (finite_or_default(x, center) - center) / scale


def fill_choice_mask(
    allowed: BoolArray | None, choice_offset: int, choice_count: int, default_index: int, choice_mask: BoolArray
) -> None:
    """Copy one parameter's entries of `allowed` to `choice_mask`. If no choice is allowed, allow only the default."""
    has_allowed_choice: bool = False
    for i in range(choice_offset, choice_offset + choice_count):
        choice_mask[i] = allowed is None or allowed[i]
        has_allowed_choice = has_allowed_choice or choice_mask[i]
    if not has_allowed_choice:
        choice_mask[choice_offset + default_index] = True


def find_nearest_choice(
    choices: DoubleArray, choice_mask: BoolArray | None, choice_offset: int, choice_count: int, value: float
) -> int:
    """Return the index of the allowed choice that is nearest to `value`. Ties resolve to the lowest index."""
    best_index: int = -1
    for i in range(choice_offset, choice_offset + choice_count):
        if choice_mask is None or choice_mask[i]:  # noqa: SIM102
            if best_index < 0 or abs(to_float64(choices[i] - value)) < abs(to_float64(choices[best_index] - value)):
                best_index = i
    return choice_offset if best_index < 0 else best_index


def apply_choice_mask(
    choices: DoubleArray, choice_mask: BoolArray, choice_offset: int, choice_count: int, value: float
) -> float:
    """Return the choice `value` if it is allowed, and otherwise the nearest allowed choice."""
    choice: float = choices[find_nearest_choice(choices, None, choice_offset, choice_count, value)]
    return choices[find_nearest_choice(choices, choice_mask, choice_offset, choice_count, choice)]


def require_allowed_choice(
    choices: DoubleArray, allowed: BoolArray | None, choice_offset: int, choice_count: int, value: float
) -> float:
    """Return the choice `value` if it is allowed. Otherwise return NaN, since the simulator's choices are unknown."""
    for i in range(choice_offset, choice_offset + choice_count):
        if to_real(choices[i]) == to_real(value) and (allowed is None or allowed[i]):
            return value
    zero: float = 0.0
    return divide(zero, zero)


def sigmoid(x: float) -> float:
    return 1.0 / (1.0 + exp(clip(-x, -700.0, 700.0)))


def compute_weighted_sum(weights: DoubleArray, values: DoubleArray, value_count: int) -> float:
    """Return the dot product of the first `value_count` weights and values, plus the next weight as the bias."""
    total: float = weights[value_count]
    for i in range(value_count):
        total += weights[i] * values[i]
    return to_float64(total)


def apply_normalized_relu(sums: DoubleArray, unit_count: int, epsilon: float, activations: DoubleArray) -> None:
    """Set `activations` to the positive parts of `sums`, divided by the root mean square of `sums`."""
    square_sum: float = 0.0
    for i in range(unit_count):
        square_sum += sums[i] * sums[i]
    for i in range(unit_count):
        activations[i] = maximum(sums[i], 0.0) / sqrt(square_sum / unit_count + epsilon)


def find_best_choice(
    scores: DoubleArray, score_offset: int, choice_mask: BoolArray, choice_offset: int, choice_count: int
) -> int:
    """Return the index of the allowed choice with the highest score. Ties resolve to the lowest index."""
    best_index: int = -1
    for i in range(choice_count):
        if choice_mask[choice_offset + i] and (
            best_index < 0 or scores[score_offset + i] > scores[score_offset + best_index]
        ):
            best_index = i
    return choice_offset if best_index < 0 else choice_offset + best_index


def sample_choice(choice_mask: BoolArray, choice_offset: int, choice_count: int, random_value: float) -> int:
    """Return the index of an allowed choice, sampled uniformly with `random_value` in [0, 1)."""
    allowed_count: float = 0.0
    for i in range(choice_offset, choice_offset + choice_count):
        allowed_count += 1.0 if choice_mask[i] else 0.0
    remainder: float = random_value * allowed_count
    selected_index: int = choice_offset
    for i in range(choice_offset, choice_offset + choice_count):
        if choice_mask[i] and remainder >= 0.0:
            selected_index = i
            remainder -= 1.0
    return selected_index


def compute_membership(value: float, center: float, period: float, radius: float) -> float:
    """Return a triangular membership: 1 at `center`, 0 beyond `radius`. A nonzero `period` wraps the distance."""
    distance: float = to_real(value - to_real(center))
    if period != 0.0:
        distance = to_real(distance - to_real(to_real(period) * rint(to_real(distance / to_real(period)))))
    membership: float = to_real(1.0 - to_real(abs(distance) * to_real(1.0 / radius)))
    return membership if membership > 0.0 else 0.0


def compute_match_score(
    values: DoubleArray,
    pattern: DoubleArray,
    periods: DoubleArray,
    radii: DoubleArray,
    weights: DoubleArray,
    input_count: int,
) -> float:
    """Return the weighted mean of the memberships of `values` in a rule's `pattern`."""
    total: float = 0.0
    for i in range(input_count):
        membership: float = compute_membership(values[i], pattern[i], periods[i], radii[i])
        total = to_float32(total + to_real(to_real(weights[i]) * membership))
    return total


def sample_rule(
    scores: DoubleArray, weights: DoubleArray, rule_count: int, threshold: float, random_value: float
) -> int:
    """Return a rule's index, by roulette-wheel selection among the rules whose score is at least `threshold`.

    If there is none, return the index of the highest score, or -1 if every rule is masked (has a score of -1).
    """
    total_weight: float = 0.0
    selected_index: int = -1
    for i in range(rule_count):
        total_weight += weights[i] if scores[i] >= threshold else 0.0
        if scores[i] > (-1.0 if selected_index < 0 else scores[selected_index]):
            selected_index = i
    remainder: float = total_weight * random_value
    for i in range(rule_count):
        if scores[i] >= threshold and remainder >= 0.0:
            selected_index = i
            remainder -= weights[i]
    return selected_index


def update_belief(
    log_scores: DoubleArray,
    initial_probabilities: DoubleArray,
    transitions: DoubleArray,
    state_count: int,
    memory: DoubleArray,
    memory_offset: int,
) -> int:
    """Run one step of the forward algorithm on the belief in `memory`, and return the most probable state.

    `log_scores` holds each state's log likelihood, and is overwritten with its unnormalized log posterior.
    """
    best_state: int = 0
    total: float = 0.0
    for state in range(state_count):
        prior: float = 0.0
        for previous_state in range(state_count):
            prior += memory[memory_offset + previous_state] * transitions[previous_state * state_count + state]
        log_scores[state] = to_float64(log_scores[state] + log(prior if prior != 0.0 else initial_probabilities[state]))
        if log_scores[state] > log_scores[best_state]:
            best_state = state
    for state in range(state_count):
        total += exp(log_scores[state] - log_scores[best_state])
    for state in range(state_count):
        memory[memory_offset + state] = to_real(exp(log_scores[state] - log_scores[best_state]) / total)
    return best_state


def find_nearest_centroid(
    values: DoubleArray, centroids: DoubleArray, scales: DoubleArray, dimension_count: int, centroid_count: int
) -> int:
    """Return the index of the centroid nearest to `values`, with each coordinate multiplied by its scale."""
    best_index: int = 0
    min_squared_distance: float = 0.0
    for centroid_index in range(centroid_count):
        squared_distance: float = 0.0
        for i in range(dimension_count):
            center: float = centroids[centroid_index * dimension_count + i]
            difference: float = (finite_or_default(values[i], center) - center) * scales[i]
            squared_distance = to_float64(squared_distance + to_float64(difference * difference))
        if centroid_index == 0 or squared_distance < min_squared_distance:
            best_index = centroid_index
            min_squared_distance = squared_distance
    return best_index
