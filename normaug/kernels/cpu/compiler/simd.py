"""A Numba SIMD vector type with 16 lanes and elementwise operators.

LLVM lowers an operation to one instruction with AVX-512, two with AVX2 and four with NEON.
Auto-vectorized scalar loops run half as fast and take several times as long to compile.

A scalar operand is cast to the vector's element type. Integers wrap, and types are not promoted.
`abs`, `sqrt`, `where`, `minimum` and `maximum` have NumPy's names, so that this module can be the
`xp` backend of the formulas in `kernels.common`.
"""

# mypy: disable-error-code="no-untyped-def"
# An intrinsic takes Numba types, and returns a signature and a function that emits LLVM IR.

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from normaug.kernels.cpu.compiler.jit import intrinsic, jit_inline

SimdValue = Any  # annotates a `Vector` value; mypy cannot check Numba's types

LANE_COUNT = 16
_INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, element: types.Type, lane_count: int = LANE_COUNT) -> None:
        self.element, self.lane_count = element, lane_count
        super().__init__(f"{element}x{lane_count}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, vector):
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lane_count))


def shuffle_vectors(builder, first, second, lane_indices):
    """Select `lane_indices` from the concatenation of the LLVM vectors `first` and `second`."""
    indices = ir.Constant(
        ir.VectorType(_INDEX, len(lane_indices)), [_INDEX(lane) for lane in lane_indices]
    )
    return builder.shuffle_vector(first, second, indices)


def _emit_broadcast(builder, scalar, lane_count):
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INDEX(0))
    return shuffle_vectors(builder, single, single, [0] * lane_count)


def _broadcast_operands(context, builder, operand_types, values, vector):
    return [
        value
        if isinstance(operand_type, Vector)
        else _emit_broadcast(
            builder, context.cast(builder, value, operand_type, vector.element), vector.lane_count
        )
        for operand_type, value in zip(operand_types, values, strict=True)
    ]


def _find_vector_type(operand_types):
    return next(
        (operand_type for operand_type in operand_types if isinstance(operand_type, Vector)), None
    )


def _call_llvm(builder, name, return_type, arguments):
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def _get_type_suffix(vector):
    letter = "f" if isinstance(vector.element, types.Float) else "i"
    return f"v{vector.lane_count}{letter}{vector.element.bitwidth}"


# Operators


def _define_operators(operations, emit_operation, is_comparison=False):
    """Register `operations` for vector and scalar operands, lowered by `emit_operation`."""

    class OperatorTemplate(AbstractTemplate):
        def generic(self, operand_types, keywords):
            vector = _find_vector_type(operand_types)
            if vector and all(
                operand_type == vector or isinstance(operand_type, types.Number)
                for operand_type in operand_types
            ):
                return (Vector(types.boolean, vector.lane_count) if is_comparison else vector)(
                    *operand_types
                )
            return None

    def lower_operation(context, builder, signature, arguments):
        vector = _find_vector_type(signature.args)
        left, right = _broadcast_operands(context, builder, signature.args, arguments, vector)
        return emit_operation(builder, vector.element, left, right)

    for operation in operations:
        infer_global(operation)(OperatorTemplate)
        for operand_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(operation, *operand_types)(lower_operation)


def _define_arithmetic(name, float_instruction, unsigned_instruction, signed_instruction=None):
    def emit_operation(builder, element, left, right):
        if isinstance(element, types.Float):  # "contract" permits fused multiply-add
            return getattr(builder, float_instruction)(left, right, flags=["contract"])
        is_signed = getattr(element, "signed", False)
        return getattr(builder, (is_signed and signed_instruction) or unsigned_instruction)(
            left, right
        )

    _define_operators(
        [getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")], emit_operation
    )


def _define_comparison(operation, symbol):
    def emit_operation(builder, element, left, right):
        return builder.fcmp_ordered(symbol, left, right)  # false if either operand is NaN

    _define_operators([operation], emit_operation, is_comparison=True)


_define_arithmetic("add", "fadd", "add")
_define_arithmetic("sub", "fsub", "sub")
_define_arithmetic("mul", "fmul", "mul")
_define_arithmetic("truediv", "fdiv", None)
_define_arithmetic("and", None, "and_")
_define_arithmetic("or", None, "or_")
_define_arithmetic("xor", None, "xor")
_define_arithmetic("lshift", None, "shl")
_define_arithmetic("rshift", None, "lshr", "ashr")
_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.gt, ">")
_define_comparison(operator.ge, ">=")


# Functions


def _make_float_intrinsic(name):
    def generate_ir(context, builder, signature, arguments):
        suffix = _get_type_suffix(signature.return_type)
        return _call_llvm(builder, f"llvm.{name}.{suffix}", arguments[0].type, arguments)

    return intrinsic(lambda typing_context, vector: (vector(vector), generate_ir))


sqrt, abs, floor, round_to_nearest = map(_make_float_intrinsic, ("sqrt", "fabs", "floor", "rint"))


def _make_min_max_intrinsic(symbol):
    """Return an intrinsic for comparison `symbol` that, like x86, yields `second` on any NaN."""

    def generate_ir(context, builder, signature, arguments):
        vector = signature.return_type
        first, second = _broadcast_operands(context, builder, signature.args, arguments, vector)
        return builder.select(builder.fcmp_ordered(symbol, first, second), first, second)

    return intrinsic(
        lambda _, first, second: (_find_vector_type([first, second])(first, second), generate_ir)
    )


minimum, maximum = _make_min_max_intrinsic("<"), _make_min_max_intrinsic(">")


@intrinsic
def broadcast_scalar(typing_context, scalar):
    """Return a vector with `scalar` in every lane."""

    def generate_ir(context, builder, signature, arguments):
        return _emit_broadcast(builder, arguments[0], LANE_COUNT)

    return Vector(scalar)(scalar), generate_ir


@intrinsic
def get_lane_indices(typing_context):
    """Return the float32 vector 0, 1, ..., 15."""

    def generate_ir(context, builder, signature, arguments):
        return context.get_value_type(signature.return_type)(list(map(float, range(LANE_COUNT))))

    return Vector(types.float32)(), generate_ir


@intrinsic
def where(typing_context, mask, first, second):
    def generate_ir(context, builder, signature, arguments):
        vector = signature.return_type
        choices = _broadcast_operands(context, builder, signature.args[1:], arguments[1:], vector)
        return builder.select(arguments[0], *choices)

    return _find_vector_type([first, second])(mask, first, second), generate_ir


@intrinsic
def convert_vector(typing_context, vector, element):
    """Cast `vector` to the NumPy type `element`. Floats truncate to integers and must fit."""
    source_type, target_type = vector.element, element.instance_type

    def generate_ir(context, builder, signature, arguments):
        if source_type == target_type:
            return arguments[0]
        widens = target_type.bitwidth > source_type.bitwidth
        if isinstance(source_type, types.Float) and isinstance(target_type, types.Float):
            cast = builder.fpext if widens else builder.fptrunc
        elif isinstance(source_type, types.Float):
            cast = builder.fptosi if target_type.signed else builder.fptoui
        elif isinstance(target_type, types.Float):
            cast = builder.sitofp if source_type.signed else builder.uitofp
        else:
            cast = (
                (builder.sext if source_type.signed else builder.zext) if widens else builder.trunc
            )
        return cast(arguments[0], context.get_value_type(signature.return_type))

    return Vector(target_type, vector.lane_count)(vector, element), generate_ir


@intrinsic
def bitcast_vector(typing_context, vector, element):
    """Reinterpret the bits of `vector` as the NumPy type `element`, adjusting the lane count."""
    target_type = element.instance_type

    def generate_ir(context, builder, signature, arguments):
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    lane_count = vector.lane_count * vector.element.bitwidth // target_type.bitwidth
    return Vector(target_type, lane_count)(vector, element), generate_ir


@intrinsic
def decode_float16(typing_context, bits):
    """Convert float16 `bits` to float32, keeping subnormals under `torch.set_flush_denormal`."""

    def generate_ir(context, builder, signature, arguments):
        halves = builder.bitcast(arguments[0], ir.VectorType(ir.HalfType(), LANE_COUNT))
        return builder.fpext(halves, context.get_value_type(signature.return_type))

    return Vector(types.float32)(bits), generate_ir


@intrinsic
def encode_float16(typing_context, vector):
    def generate_ir(context, builder, signature, arguments):
        halves = builder.fptrunc(arguments[0], ir.VectorType(ir.HalfType(), LANE_COUNT))
        return builder.bitcast(halves, context.get_value_type(signature.return_type))

    return Vector(types.uint16)(vector), generate_ir


def _get_bit_layout(vector):
    """Return the LLVM integer type as wide as the float type `vector`, and its mantissa size."""
    bit_count = vector.element.bitwidth
    bits_type = ir.VectorType(ir.IntType(bit_count), LANE_COUNT)
    return bits_type, bits_type([23 if bit_count == 32 else 52] * LANE_COUNT)


@intrinsic
def _scale_by_power_of_two(typing_context, vector, exponent):
    """Return `vector * 2 ** exponent`, for an integral `exponent` and a normal result."""

    def generate_ir(context, builder, signature, arguments):
        bits_type, mantissa_bit_count = _get_bit_layout(vector)
        offset = builder.shl(builder.fptosi(arguments[1], bits_type), mantissa_bit_count)
        bits = builder.add(builder.bitcast(arguments[0], bits_type), offset)
        return builder.bitcast(bits, arguments[0].type)

    return vector(vector, exponent), generate_ir


@jit_inline
def exp2(vector):
    """Return 2 ** `vector` for elements up to 127, with a relative error of about 1e-7."""
    vector = maximum(vector, -125.0)
    exponent = round_to_nearest(vector)
    x = vector - exponent
    # A minimax fit of 2 ** x on [-0.5, 0.5].
    square = x * x
    high = (0.240222379 + x * 0.05550893) + square * (0.00967170259 + x * 0.00132186749)
    return _scale_by_power_of_two((1 + x * 0.693146856) + square * high, exponent)


@intrinsic
def _get_exponent(typing_context, vector):
    """Return floor(log2(`vector`)) as floats, for positive normal elements."""

    def generate_ir(context, builder, signature, arguments):
        bits_type, mantissa_bit_count = _get_bit_layout(vector)
        exponent_bits = builder.sub(
            builder.bitcast(arguments[0], bits_type),
            builder.bitcast(arguments[0].type([1.0] * LANE_COUNT), bits_type),
        )
        return builder.sitofp(builder.ashr(exponent_bits, mantissa_bit_count), arguments[0].type)

    return vector(vector), generate_ir


@jit_inline
def log2(vector):
    """Return the base-2 logarithm of positive normal elements, with an error of about 1e-7."""
    exponent = _get_exponent(vector * math.sqrt(2))
    mantissa = _scale_by_power_of_two(vector, 0 - exponent)
    t = (mantissa - 1) / (mantissa + 1)  # log(mantissa) is 2 * artanh(t)
    square = t * t
    return exponent + t * (1 + square * (1 / 3 + square * (1 / 5 + square / 7))) * (2 / math.log(2))


@intrinsic
def reduce_any(typing_context, mask):
    def generate_ir(context, builder, signature, arguments):
        bits = builder.bitcast(arguments[0], ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), generate_ir


def _make_reduction(combine):
    """Return an intrinsic that reduces a vector to a scalar by applying `combine` pairwise."""

    def generate_ir(context, builder, signature, arguments):
        value, lane_count = arguments[0], signature.args[0].lane_count
        while lane_count > 1:
            halves = (range(lane_count // 2), range(lane_count // 2, lane_count))
            value = combine(
                builder, *(shuffle_vectors(builder, value, value, half) for half in halves)
            )
            lane_count //= 2
        return builder.extract_element(value, _INDEX(0))

    return intrinsic(lambda typing_context, vector: (vector.element(vector), generate_ir))


reduce_sum = _make_reduction(lambda builder, a, b: builder.fadd(a, b))
reduce_min = _make_reduction(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
)
reduce_max = _make_reduction(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)


# Memory


def get_vector_pointer(builder, values, index, vector_type):
    return builder.bitcast(builder.gep(values, [index]), vector_type.as_pointer())


@intrinsic
def load_vector(typing_context, values, index):
    """Return `values[index : index + 16]`, where `values` is a pointer."""

    def generate_ir(context, builder, signature, arguments):
        vector_type = context.get_value_type(signature.return_type)
        return builder.load(get_vector_pointer(builder, *arguments, vector_type), align=1)

    return Vector(values.dtype)(values, types.intp), generate_ir


@intrinsic
def gather_vector(typing_context, values, offsets, index):
    """Return `values[offsets[index : index + 16]]`, where `values` and `offsets` are pointers."""

    def generate_ir(context, builder, signature, arguments):
        values, offsets, index = arguments
        vector = context.get_value_type(signature.return_type)(None)
        for lane in range(LANE_COUNT):
            offset = builder.load(builder.gep(offsets, [builder.add(index, index.type(lane))]))
            value = builder.load(builder.gep(values, [offset]))
            vector = builder.insert_element(vector, value, _INDEX(lane))
        return vector

    return Vector(values.dtype)(values, offsets, types.intp), generate_ir


@intrinsic
def store_vector(typing_context, values, index, vector):
    def generate_ir(context, builder, signature, arguments):
        values, index, vector = arguments
        builder.store(vector, get_vector_pointer(builder, values, index, vector.type), align=1)

    return types.void(values, types.intp, Vector(values.dtype)), generate_ir
