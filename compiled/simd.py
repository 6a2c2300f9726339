"""A SIMD vector of eight floats, as a numba type with arithmetic operators and intrinsics.

Kernels put the eight moves of one agent, or eight agents, in the lanes of a vector. Every lane is computed by the same
instructions, so a result does not depend on its lane. Scalar operands are broadcast to all lanes.

A vector is float32, unless it was loaded from a float64 array or computed from a float64 vector.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

type SimdVector = Any

LANE_COUNT = 8

_IR_FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_IR_FLOAT64_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_IR_INT32_VECTOR = ir.VectorType(ir.IntType(32), LANE_COUNT)
_IR_BOOL_VECTOR = ir.VectorType(ir.IntType(1), LANE_COUNT)


class _VectorType(types.Type):  # type: ignore[misc]
    """The numba type of a SIMD vector or mask."""


_FLOAT32X8 = _VectorType("float32x8")
_FLOAT64X8 = _VectorType("float64x8")
_MASK = _VectorType("mask")
_IR_TYPES = {_FLOAT32X8: _IR_FLOAT32_VECTOR, _FLOAT64X8: _IR_FLOAT64_VECTOR, _MASK: _IR_BOOL_VECTOR}


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """The numba data model that maps a `_VectorType` to its LLVM vector type."""

    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, _IR_TYPES[vector_type])


def _emit_shuffle(builder: Any, first_vector: Any, second_vector: Any, lane_indices: list[int]) -> Any:
    return builder.shuffle_vector(first_vector, second_vector, ir.Constant(_IR_INT32_VECTOR, lane_indices))


def _emit_cast(context: Any, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
    """Emit the conversion of `value` to `target_type`. An array becomes its data pointer; a scalar is broadcast."""
    if target_type == types.Array:
        return context.make_array(source_type)(context, builder, value).data
    if source_type == target_type or target_type not in (_FLOAT32X8, _FLOAT64X8):
        return context.cast(builder, value, source_type, target_type)
    if isinstance(source_type, _VectorType):
        if target_type == _FLOAT64X8:
            return builder.fpext(value, _IR_FLOAT64_VECTOR)
        return builder.fptrunc(value, _IR_FLOAT32_VECTOR)
    scalar = context.cast(builder, value, source_type, types.float64 if target_type == _FLOAT64X8 else types.float32)
    vector = builder.insert_element(ir.Constant(_IR_TYPES[target_type], None), scalar, ir.IntType(32)(0))
    return _emit_shuffle(builder, vector, vector, [0] * LANE_COUNT)


def _is_compatible_type(actual_type: Any, expected_type: Any) -> bool:
    if expected_type == types.Array:
        return (
            isinstance(actual_type, types.Array)
            and actual_type.dtype in (types.float32, types.float64)
            and actual_type.layout == "C"
        )
    if expected_type == _FLOAT32X8 and actual_type == _FLOAT64X8:
        return True
    return bool(actual_type == expected_type or (expected_type != _MASK and isinstance(actual_type, types.Number)))


def _promote_type(declared_type: Any, argument_types: Any) -> Any:
    """Return `declared_type`, with a float32 vector promoted to float64 if `argument_types` require it.

    If the first argument is an array, its dtype sets the precision. Otherwise the widest vector argument does.
    """
    if isinstance(argument_types[0], types.Array):
        is_float64 = argument_types[0].dtype == types.float64
    else:
        is_float64 = _FLOAT64X8 in argument_types
    return _FLOAT64X8 if is_float64 and declared_type == _FLOAT32X8 else declared_type


def _register_intrinsic(
    function: Any, return_type: Any, parameter_types: list[Any], emitter: Callable[..., Any], *, requires_vector: bool
) -> None:
    """Register `emitter` as numba's implementation of `function`.

    Args:
        function: The function or operator that compiled code calls.
        return_type: Its numba return type, before promotion to float64.
        parameter_types: The numba types of its one to three parameters, before promotion to float64.
        emitter: A function of an LLVM IR builder and the arguments, which emits the instructions.
        requires_vector: Whether to match only calls with a vector argument, so that scalar operators are unaffected.
    """

    def infer_return_type(*argument_types: Any) -> Any:
        if requires_vector and not any(isinstance(argument_type, _VectorType) for argument_type in argument_types):
            return None
        if not all(map(_is_compatible_type, argument_types, parameter_types, strict=True)):
            return None
        return _promote_type(return_type, argument_types)

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        target_types = [_promote_type(parameter_type, signature.args) for parameter_type in parameter_types]
        cast_values = (
            _emit_cast(context, builder, *cast_arguments)
            for cast_arguments in zip(values, signature.args, target_types, strict=True)
        )
        return emitter(builder, *cast_values)

    # numba inspects a typer's signature, so each arity needs its own.
    typers = [
        lambda a: infer_return_type(a),
        lambda a, b: infer_return_type(a, b),
        lambda a, b, c: infer_return_type(a, b, c),
    ]
    type_callable(function)(lambda context: typers[len(parameter_types) - 1])
    if not requires_vector:
        lower_builtin(function, types.VarArg(types.Any))(lower_call)
    elif len(parameter_types) == 1:
        lower_builtin(function, _VectorType)(lower_call)
    else:
        for operand_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(function, *operand_types)(lower_call)


def _define_simd_intrinsic(
    return_type: Any, *parameter_types: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that registers an IR-emitting function as an intrinsic with these numba types."""

    def register_emitter(emitter: Callable[..., Any]) -> Callable[..., Any]:
        _register_intrinsic(emitter, return_type, list(parameter_types), emitter, requires_vector=False)
        return emitter

    return register_emitter


def _emit_llvm_call(builder: Any, intrinsic_name: str, *values: Any) -> Any:
    """Emit a call to the LLVM intrinsic `llvm.<intrinsic_name>` for the vector type of `values`."""
    function_type = ir.FunctionType(values[0].type, [value.type for value in values])
    intrinsic_name = f"llvm.{intrinsic_name}.v8f{32 if values[0].type == _IR_FLOAT32_VECTOR else 64}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, intrinsic_name), values)


def _make_comparison_emitter(comparison_operator: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(comparison_operator, a, b)


for _functions, _return_type, _parameter_types, _emit in [
    ((operator.add, operator.iadd), _FLOAT32X8, [_FLOAT32X8, _FLOAT32X8], ir.IRBuilder.fadd),
    ((operator.sub, operator.isub), _FLOAT32X8, [_FLOAT32X8, _FLOAT32X8], ir.IRBuilder.fsub),
    ((operator.mul, operator.imul), _FLOAT32X8, [_FLOAT32X8, _FLOAT32X8], ir.IRBuilder.fmul),
    ((operator.truediv,), _FLOAT32X8, [_FLOAT32X8, _FLOAT32X8], ir.IRBuilder.fdiv),
    ((operator.neg,), _FLOAT32X8, [_FLOAT32X8], ir.IRBuilder.fneg),
    ((abs,), _FLOAT32X8, [_FLOAT32X8], lambda builder, a: _emit_llvm_call(builder, "fabs", a)),
    ((operator.lt,), _MASK, [_FLOAT32X8, _FLOAT32X8], _make_comparison_emitter("<")),
    ((operator.le,), _MASK, [_FLOAT32X8, _FLOAT32X8], _make_comparison_emitter("<=")),
    ((operator.gt,), _MASK, [_FLOAT32X8, _FLOAT32X8], _make_comparison_emitter(">")),
    ((operator.eq,), _MASK, [_FLOAT32X8, _FLOAT32X8], _make_comparison_emitter("==")),
]:
    for _function in _functions:
        _register_intrinsic(_function, _return_type, _parameter_types, _emit, requires_vector=True)


# The intrinsics below emit LLVM IR. Compiled code calls them without the `builder` argument.


@_define_simd_intrinsic(_FLOAT32X8, _FLOAT32X8)
def broadcast_scalar(builder: Any, scalar: Any) -> Any:
    """Broadcast `scalar` to all lanes."""
    return scalar


@_define_simd_intrinsic(_FLOAT32X8, types.Array, types.int64)
def load_vector(builder: Any, array: Any, offset: Any) -> Any:
    """Load eight values from `array` at the flat index `offset`. There is no bounds check, so pad the array."""
    vector_type = ir.VectorType(array.type.pointee, LANE_COUNT)
    return builder.load(builder.bitcast(builder.gep(array, [offset]), vector_type.as_pointer()), align=4)


@_define_simd_intrinsic(types.none, types.Array, types.int64, _FLOAT32X8)
def store_vector(builder: Any, array: Any, offset: Any, values: Any) -> Any:
    """Store eight `values` in `array` at the flat index `offset`. There is no bounds check, so pad the array."""
    builder.store(values, builder.bitcast(builder.gep(array, [offset]), values.type.as_pointer()), align=4)
    return cgutils.voidptr_t(None)


@_define_simd_intrinsic(_FLOAT32X8, types.Array, _FLOAT32X8)
def cast_to_array_dtype(builder: Any, array: Any, values: Any) -> Any:
    """Cast `values` to the dtype of `array`."""
    return values


@_define_simd_intrinsic(_FLOAT32X8, _FLOAT32X8)
def round_lanes(builder: Any, values: Any) -> Any:
    """Round each lane to the nearest integer, with ties to even."""
    return _emit_llvm_call(builder, "rint", values)


@_define_simd_intrinsic(_FLOAT32X8, _MASK, _FLOAT32X8, _FLOAT32X8)
def select_lanes(builder: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select each lane from `if_true` where `mask` is set, and from `if_false` elsewhere."""
    return builder.select(mask, if_true, if_false)


@_define_simd_intrinsic(_FLOAT32X8, _FLOAT32X8, _FLOAT32X8, _FLOAT32X8)
def multiply_add(builder: Any, multiplicand: Any, multiplier: Any, addend: Any) -> Any:
    """Compute `multiplicand * multiplier + addend`, as a fused multiply-add if the CPU has one."""
    return _emit_llvm_call(builder, "fmuladd", multiplicand, multiplier, addend)


@_define_simd_intrinsic(_FLOAT32X8, _FLOAT32X8)
def compute_sqrt(builder: Any, values: Any) -> Any:
    return _emit_llvm_call(builder, "sqrt", values)


@_define_simd_intrinsic(_FLOAT32X8, _FLOAT32X8, _FLOAT32X8)
def compute_minimum(builder: Any, first_vector: Any, second_vector: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", first_vector, second_vector), first_vector, second_vector)


@_define_simd_intrinsic(_FLOAT32X8, _FLOAT32X8, _FLOAT32X8)
def compute_maximum(builder: Any, first_vector: Any, second_vector: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first_vector, second_vector), first_vector, second_vector)


@_define_simd_intrinsic(types.none, types.Array, types.int64)
def transpose_matrix(builder: Any, array: Any, offset: Any) -> Any:
    """Transpose in place the 8 x 8 matrix that starts at the flat index `offset` of `array`."""
    row_offsets = [builder.add(offset, offset.type(LANE_COUNT * row)) for row in range(LANE_COUNT)]
    rows = [load_vector(builder, array, row_offset) for row_offset in row_offsets]
    for stride in (1, 2, 4):
        lane_indices = [i - stride + LANE_COUNT if i & stride else i for i in range(LANE_COUNT)]
        for row in (row for row in range(LANE_COUNT) if not row & stride):
            row_pair = rows[row], rows[row + stride]
            rows[row] = _emit_shuffle(builder, *row_pair, lane_indices)
            rows[row + stride] = _emit_shuffle(builder, *row_pair, [i + stride for i in lane_indices])
    for row_offset, values in zip(row_offsets, rows, strict=True):
        store_vector(builder, array, row_offset, values)
    return cgutils.voidptr_t(None)


@_define_simd_intrinsic(types.int64, _MASK)
def to_bitmask(builder: Any, mask: Any) -> Any:
    """Convert `mask` to an integer whose bit i is lane i."""
    return builder.zext(builder.bitcast(mask, ir.IntType(LANE_COUNT)), ir.IntType(64))


@_define_simd_intrinsic(types.int64, types.int64)
def find_first_bit(builder: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of `bits`, which must be nonzero."""
    return builder.cttz(bits, ir.IntType(1)(1))


@_define_simd_intrinsic(types.int64, types.int64)
def count_bits(builder: Any, bits: Any) -> Any:
    """Return the number of set bits in `bits`."""
    return builder.ctpop(bits)


def _emit_polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    """Emit a polynomial in `x`, with `coefficients` in ascending order of degree.

    Estrin's scheme is used because its dependency chain is shorter than Horner's.
    """
    terms = [ir.Constant(_IR_FLOAT32_VECTOR, coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [multiply_add(builder, high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms = pairs + terms[2 * len(pairs) :]  # an unpaired last term carries over
        x = builder.fmul(x, x)
    return terms[0]


@_define_simd_intrinsic(_FLOAT32X8, _FLOAT32X8)
def compute_exp2(builder: Any, x: Any) -> Any:
    """Compute `2**x` for float32 `x` in [-125, 127], with a relative error of 3e-7. Exact for integer `x`."""
    # Adding 1.5 * 2**23 rounds x to an integer in the low mantissa bits, which are then shifted into the exponent.
    rounding_bias = ir.Constant(_IR_FLOAT32_VECTOR, 1.5 * 2**23)
    biased_integer = builder.fadd(x, rounding_bias)
    fraction = builder.fsub(x, builder.fsub(biased_integer, rounding_bias))
    coefficients = [1.0, 0.693146978, 0.24022242, 0.055507338, 0.00967151833, 0.00132647234]
    power = _emit_polynomial(builder, fraction, coefficients)
    exponent = builder.shl(builder.bitcast(biased_integer, _IR_INT32_VECTOR), ir.Constant(_IR_INT32_VECTOR, 23))
    return builder.bitcast(builder.add(builder.bitcast(power, _IR_INT32_VECTOR), exponent), _IR_FLOAT32_VECTOR)


@_define_simd_intrinsic(_FLOAT32X8, _FLOAT32X8)
def compute_log2(builder: Any, x: Any) -> Any:
    """Compute the base-2 logarithm of positive float32 `x`."""
    # Split x into 2**exponent * m with m in [sqrt(1/2), sqrt(2)), then sum the series of 2 atanh((m - 1) / (m + 1)).
    float_bits = builder.bitcast(x, _IR_INT32_VECTOR)
    mantissa_bits = ir.Constant(_IR_INT32_VECTOR, 23)
    exponent = builder.ashr(builder.sub(float_bits, ir.Constant(_IR_INT32_VECTOR, 0x3F3504F3)), mantissa_bits)
    mantissa = builder.bitcast(builder.sub(float_bits, builder.shl(exponent, mantissa_bits)), _IR_FLOAT32_VECTOR)
    one = ir.Constant(_IR_FLOAT32_VECTOR, 1.0)
    s = builder.fdiv(builder.fsub(mantissa, one), builder.fadd(mantissa, one))
    series = _emit_polynomial(builder, builder.fmul(s, s), [2.8853900817779268 / k for k in (1, 3, 5, 7, 9)])
    return multiply_add(builder, s, series, builder.sitofp(exponent, _IR_FLOAT32_VECTOR))


def allocate_aligned_array(element_count: int) -> NDArray[np.float32]:
    """Return `element_count` zeros aligned to 64 bytes, so that an aligned vector load reads one cache line."""
    buffer = np.zeros(element_count + 16, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][:element_count]
