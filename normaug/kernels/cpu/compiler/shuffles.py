"""Operations that permute values across vector lanes."""

# mypy: disable-error-code="no-untyped-def"
# An intrinsic takes Numba types, and returns a signature and a function that emits LLVM IR.

from llvmlite import ir
from numba import types
from numba.core import cgutils

from normaug.kernels.cpu.compiler.jit import intrinsic
from normaug.kernels.cpu.compiler.simd import LANE_COUNT, get_vector_pointer, shuffle_vectors


@intrinsic
def store_interleaved(typing_context, values, index, vectors):
    """Store 2 to 4 `vectors` at `values[index]`: lane 0 of each, then lane 1, and so on."""

    def generate_ir(context, builder, signature, arguments):
        values, index, packed = arguments
        parts = cgutils.unpack_tuple(builder, packed)
        a, b, c, d = (parts * 2)[:4]
        left, right = (
            shuffle_vectors(builder, *pair, range(2 * LANE_COUNT)) for pair in ((a, b), (c, d))
        )
        order = [
            part * LANE_COUNT + lane for lane in range(LANE_COUNT) for part in range(len(parts))
        ]
        interleaved = shuffle_vectors(builder, left, right, order)
        builder.store(
            interleaved, get_vector_pointer(builder, values, index, interleaved.type), align=1
        )

    return types.void(values, types.intp, vectors), generate_ir


@intrinsic
def transpose_tile(typing_context, source, rows, row_stride, target, target_stride):
    """Set `target[j * target_stride + i] = source[rows[i] * row_stride + j]` for i, j < 16.

    The rows of `target` are written in ascending order of j.
    """

    def generate_ir(context, builder, signature, arguments):
        source, rows, row_stride, target, target_stride = arguments
        index = row_stride.type
        vector_type = ir.VectorType(context.get_value_type(signature.args[0].dtype), LANE_COUNT)
        tile = []
        for i in range(LANE_COUNT):
            start = builder.mul(builder.load(builder.gep(rows, [index(i)])), row_stride)
            tile.append(
                builder.load(get_vector_pointer(builder, source, start, vector_type), align=1)
            )
        # Four rounds of interleaving row i with row i + 8 transpose the tile.
        half = LANE_COUNT // 2
        zipped = [lane + offset for lane in range(LANE_COUNT) for offset in (0, LANE_COUNT)]
        for _ in range(4):
            tile = [
                shuffle_vectors(builder, tile[i], tile[i + half], lanes)
                for i in range(half)
                for lanes in (zipped[:LANE_COUNT], zipped[LANE_COUNT:])
            ]
        for j, row in enumerate(tile):
            start = builder.mul(index(j), target_stride)
            builder.store(row, get_vector_pointer(builder, target, start, vector_type), align=1)

    return types.void(source, rows, types.intp, target, types.intp), generate_ir


@intrinsic
def gather_lanes(typing_context, vector, indices):
    """Return `vector[indices]`. LLVM reduces this pattern to one instruction where possible."""

    def generate_ir(context, builder, signature, arguments):
        vector, indices = arguments
        gathered = vector
        for lane in map(ir.IntType(32), range(LANE_COUNT)):
            value = builder.extract_element(vector, builder.extract_element(indices, lane))
            gathered = builder.insert_element(gathered, value, lane)
        return gathered

    return vector(vector, indices), generate_ir
