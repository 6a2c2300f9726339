"""C definitions of the IR primitives, which replace the math library. Each may call only earlier ones."""

import re

_PRIMITIVES_SOURCE = """\
/* Round `x` to a double, where the compiler might keep excess precision or fuse two operations. */
static double turnlink_to_float64(double x) {
    volatile double rounded = x;
    return rounded;
}

/* Round `x` to the nearest 32-bit float. */
static double turnlink_to_float32(double x) {
    volatile float rounded = (float)x;
    return rounded;
}

static double turnlink_abs(double x) { return x <= 0 ? 0 - x : x; }

/* Round `x` to the nearest integer, with ties to even. */
static double turnlink_rint(double x) {
    const double shift = x < 0 ? -4503599627370496.0 : 4503599627370496.0;
    return x / shift < 1 ? turnlink_to_float64(x + shift) - shift : x;
}

/* Return the correctly rounded square root: Newton's method, then Tuckerman's test on the exact residual. */
static double turnlink_sqrt(double x) {
    const double ulp = 1 / 4503599627370496.0;
    double scale = 1, root = 1.5, zero = 0, high, low, residual;
    int k;
    if (!(x > 0) || x - x != 0) return x < 0 ? zero / zero : x;
    for (; x >= 4; x /= 4) scale *= 2;
    for (; x < 1; x *= 4) scale /= 2;
    for (k = 0; k < 6; k++) root = turnlink_to_float64(root + (x - root * root) / (2 * root));
    high = turnlink_to_float64(root + 134217728.0) - 134217728.0;
    low = root - high;
    residual = x - high * high - 2 * high * low - low * low;
    return scale * (residual > root * ulp ? root + ulp : residual <= -root * ulp ? root - ulp : root);
}

static double turnlink_exp2(double x) {
    double sum = 1, term = 1;
    int exponent, k;
    if (x != x) return x;
    x = x < -1000 ? -1000 : x > 1000 ? 1000 : x;
    exponent = (int)x;
    for (k = 1; k < 18; k++) sum += term *= (x - exponent) * 0.6931471805599453 / k;
    for (; exponent > 0; exponent--) sum *= 2;
    for (; exponent < 0; exponent++) sum /= 2;
    return sum;
}

/* Return the base-2 logarithm of `x`, which must be positive. */
static double turnlink_log2(double x) {
    double sum = 0, ratio;
    int exponent = 0, k;
    for (; x >= 2 && exponent < 1100; x /= 2) exponent++;
    for (; x < 1; x *= 2) exponent--;
    ratio = (x - 1) / (x + 1);
    for (k = 35; k > 0; k -= 2) sum = sum * ratio * ratio + 1.0 / k;
    return exponent + 2.8853900817779268 * ratio * sum;
}

static double turnlink_exp(double x) { return turnlink_exp2(x * 1.4426950408889634); }

static double turnlink_log(double x) { return turnlink_log2(x) * 0.6931471805599453; }

static void turnlink_report_mismatch(int vector_index, int output_index, double actual, double expected) {
    printf("vector %d, output %d: expected %.17g, got %.17g\\n", vector_index, output_index, expected, actual);
}"""

C_PRIMITIVES = {
    re.findall(r"(turnlink_\w+)\(", definition)[0]: definition for definition in _PRIMITIVES_SOURCE.split("\n\n")
}
