"""The operator `**` of rules, computed only with operations that IEEE 754 requires to be correctly rounded.

The `pow` functions of NumPy, C, Java and JavaScript differ in the last bit, which changes a decision at a threshold.
turnlink therefore compiles these functions, and the exporter translates the same source. It must stay within the
exporter's IR: all arithmetic is on floats, and a function may call only those above it.

An intermediate value is an unevaluated sum `a + a_low` of two doubles, so a representable power is computed exactly.
"""

from math import sqrt

from numpy import rint

from ...compiled.jit import compile_inline


@compile_inline
def compute_upper_half(x: float) -> float:
    """Round `x` to 26 significant bits (Veltkamp's splitting)."""
    scaled: float = 134217729.0 * x
    return scaled - (scaled - x)


@compile_inline
def compute_multiply_add_error(a: float, a_low: float, b: float, b_low: float, c: float, c_low: float) -> float:
    """Return the low part of `a * b + c`, by Dekker's exact product and Knuth's exact sum."""
    product: float = a * b
    a_upper: float = compute_upper_half(a)
    b_upper: float = compute_upper_half(b)
    error: float = a_upper * b_upper - product
    error = error + a_upper * (b - b_upper)
    error = error + (a - a_upper) * b_upper
    error = error + (a - a_upper) * (b - b_upper)
    total: float = product + c
    addend: float = total - product
    error = error + (product - (total - addend))
    error = error + (c - addend)
    return error + (a * b_low + a_low * b + c_low)


@compile_inline
def compute_quotient_error(a: float, a_low: float, b: float, b_low: float) -> float:
    """Return the low part of `a / b`."""
    quotient: float = a / b
    remainder_low: float = compute_multiply_add_error(-quotient, 0.0, b, b_low, a, a_low)
    return (a - quotient * b + remainder_low) / b


@compile_inline
def compute_power_of_two(exponent: float) -> float:
    """Return 2 to the power of the integer `exponent`."""
    result: float = 1.0
    remaining_count: float = abs(exponent)
    while remaining_count > 0.0:
        remaining_count = remaining_count - 1.0
        result = result * (2.0 if exponent > 0.0 else 0.5)
    return result


@compile_inline
def compute_positive_power(x: float, y: float) -> float:
    """Return exp(`y` * log(`x`)), for a finite, positive `x` and a `y` that is not NaN."""
    ln2: float = 0.6931471805599453
    ln2_low: float = 2.3190468138462996e-17
    exponent: float = 0.0
    while x > 1.5:
        x = x * 0.5
        exponent = exponent + 1.0
    while x < 0.75:
        x = x * 2.0
        exponent = exponent - 1.0
    "log(x) = ratio * (2 + 2 * ratio^2 / 3 + 2 * ratio^4 / 5 + ...), by Horner's method."
    ratio: float = (x - 1.0) / (x + 1.0)
    low: float = compute_multiply_add_error(x, 0.0, 1.0, 0.0, 1.0, 0.0)
    ratio_low: float = compute_quotient_error(x - 1.0, 0.0, x + 1.0, low)
    square: float = ratio * ratio
    square_low: float = compute_multiply_add_error(ratio, ratio_low, ratio, ratio_low, 0.0, 0.0)
    high: float = 0.0
    term_low: float = 0.0
    divisor: float = 37.0
    low = 0.0
    while divisor > 0.0:
        term_low = compute_quotient_error(2.0, 0.0, divisor, 0.0)
        low = compute_multiply_add_error(high, low, square, square_low, 2.0 / divisor, term_low)
        high = high * square + 2.0 / divisor
        divisor = divisor - 2.0
    term_low = compute_multiply_add_error(exponent, 0.0, ln2, ln2_low, 0.0, 0.0)
    low = compute_multiply_add_error(high, low, ratio, ratio_low, exponent * ln2, term_low)
    high = high * ratio + exponent * ln2
    if abs(high * y) > 750.0:
        return compute_power_of_two(1100.0 if high * y > 0.0 else -1100.0)
    "y * log(x) = exponent * ln2 + remainder."
    low = compute_multiply_add_error(high, low, y, 0.0, 0.0, 0.0)
    high = high * y
    exponent = rint(high / ln2)
    remainder: float = high - exponent * ln2
    remainder_low: float = compute_multiply_add_error(-exponent, 0.0, ln2, ln2_low, high, low)
    "exp(remainder) = 1 + remainder * (1 + remainder / 2 * (1 + ...))."
    high = 1.0
    low = 0.0
    divisor = 20.0
    while divisor > 0.0:
        term_low = compute_quotient_error(remainder, remainder_low, divisor, 0.0)
        low = compute_multiply_add_error(high, low, remainder / divisor, term_low, 1.0, 0.0)
        high = high * (remainder / divisor) + 1.0
        divisor = divisor - 1.0
    half_exponent: float = rint(exponent * 0.5)
    high = (high + low) * compute_power_of_two(half_exponent)
    return high * compute_power_of_two(exponent - half_exponent)


@compile_inline
def compute_power(x: float, y: float) -> float:
    """Return `x` to the power of `y`, with the special cases of C99's pow()."""
    if y == 2.0:
        return x * x
    if y == 0.5 and x > 0.0:
        return sqrt(x)
    if y == 0.0 or x == 1.0:
        return 1.0
    if x != x or y != y:
        return x + y
    is_finite: bool = x - x == 0.0
    if x < 0.0 and is_finite and rint(y) != y:
        return (x - x) / (x - x)
    is_odd: bool = rint(y) == y and rint(y * 0.5) != y * 0.5
    sign: float = -1.0 if is_odd and (x < 0.0 or 1.0 / x < 0.0) else 1.0
    if x == -1.0:
        return sign
    if x == 0.0 or not is_finite:
        return sign * compute_power_of_two(1100.0 if (abs(x) - 1.0) * y > 0.0 else -1100.0)
    return sign * compute_positive_power(abs(x), y)
