"""The Numba kernels, which read tensors through raw addresses.

The inner loop is written as explicit vectors, which LLVM maps to the machine's own. That fixes the order of the
additions, and so their rounding error. It must stay in this file: Numba's cache notices changes to no other.
"""

import logging
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from raygrad.stats.bins import BINS
from raygrad.stats.record import LARGEST_ZERO_32, LARGEST_ZERO_64, WIDTH, Floats

Integers = NDArray[np.int64]
Record = tuple[float, float, float, float, float, float, float]

FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = range(4)  # the kinds, in the order of dense.DTYPES
ITEMSIZES = (4, 2, 2, 8)

LANES = 16
STRIDE = 4 * LANES  # values in one turn of the quick loop
BLOCK = 4096  # values summed in float32: 64 terms a lane, and still in the L1 cache for a second look
PIECE = 64 * BLOCK  # values that a thread takes at a time
PREFETCH_BYTES = 4096

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


class Sums(NamedTuple):
    """Of a block's finite values; `total` and `squares` are of their distances from a shift."""

    count: Any
    total: Any
    squares: Any
    low: Any
    high: Any
    zeros: Any


class _Vectors:
    """Emits LLVM code on vectors of LANES values of one kind."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: int, careful: bool) -> None:
        triple, _, features = context.codegen().magic_tuple()
        self.native_half = triple.startswith(("aarch64", "arm64")) or {"+avx", "+f16c"} <= set(features.split(","))
        self.builder, self.kind, self.careful = builder, kind, careful
        self.float = F64 if kind == FLOAT64 else F32
        self.sum = F64 if careful else self.float

    def emit_scan(self, address: ir.Value, size: ir.Value, shift: ir.Value) -> list[ir.Value]:
        b = self.builder
        starts = Sums((I32, 0), (self.sum, 0), (self.sum, 0), (self.float, np.inf), (self.float, -np.inf), (I32, 0))
        slots = [cgutils.alloca_once_value(b, _constant(*start)) for start in starts]
        shift = self.splat(b.fptrunc(shift, self.sum))
        step = LANES if self.careful else STRIDE
        with cgutils.for_range_slice(b, I64(0), size, I64(step)) as (index, _):
            indices = [b.add(index, I64(offset)) for offset in range(0, step, LANES)]
            turn = reduce(self.combine, (self.read(address, at, size, shift) for at in indices))
            for slot, value in zip(slots, self.combine(Sums(*map(b.load, slots)), turn), strict=True):
                b.store(value, slot)

        sums, width = Sums(*map(b.load, slots)), LANES
        while width := width // 2:
            order = _constant(I32, [lane ^ width for lane in range(LANES)])
            sums = self.combine(sums, Sums(*(b.shuffle_vector(value, value, order) for value in sums)))
        scalars = [b.extract_element(value, I32(0)) for value in sums]
        return [b.sitofp(value, F64) if value.type == I32 else b.fpext(value, F64) for value in scalars]

    def read(self, address: ir.Value, index: ir.Value, size: ir.Value, shift: ir.Value) -> Sums:
        b = self.builder
        values = self.load(b.add(address, b.mul(index, I64(ITEMSIZES[self.kind]))), b.sub(size, index))
        magnitudes = self.call(f"llvm.fabs.v{LANES}{self.float.intrinsic_name}", values.type, values)
        largest_zero = LARGEST_ZERO_64 if self.kind == FLOAT64 else LARGEST_ZERO_32
        zeros = b.zext(b.fcmp_ordered("<=", magnitudes, _constant(self.float, largest_zero)), _vector(I32))
        distances = b.fsub(b.fpext(values, shift.type), shift)
        count, low, high = _constant(I32, 1), values, values
        if self.careful:
            finite = b.fcmp_ordered("<", magnitudes, _constant(self.float, np.inf))
            count, distances = b.zext(finite, _vector(I32)), b.select(finite, distances, _constant(F64, 0))
            low, high = (b.select(finite, values, _constant(self.float, bound)) for bound in (np.inf, -np.inf))
        return Sums(count, distances, b.fmul(distances, distances, flags=["contract"]), low, high, zeros)

    def load(self, address: ir.Value, remaining: ir.Value) -> ir.Value:
        """In the careful loop, lanes past the end are not read and hold NaN."""
        b = self.builder
        integer = ir.IntType(8 * ITEMSIZES[self.kind])
        ahead = b.inttoptr(b.add(address, I64(PREFETCH_BYTES)), I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))
        pointer = b.inttoptr(address, _vector(integer).as_pointer())
        if self.careful:
            inside = b.icmp_signed("<", _constant(I32, list(range(LANES))), self.splat(b.trunc(remaining, I32)))
            name = f"llvm.masked.load.v{LANES}{integer}.p0"
            bits = self.call(name, _vector(integer), pointer, I32(1), inside, _constant(integer, -1))
        else:
            bits = b.load(pointer, align=1)
        if self.kind == FLOAT16 and not self.native_half:
            return self.widen_half(b.zext(bits, _vector(I32)))
        if self.kind == BFLOAT16:
            bits = b.shl(b.zext(bits, _vector(I32)), _constant(I32, 16))
        return b.fpext(b.bitcast(bits, _vector(F16 if self.kind == FLOAT16 else self.float)), _vector(self.float))

    def widen_half(self, bits: ir.Value) -> ir.Value:
        """Without an instruction for this, LLVM calls a function that Numba does not link, and aborts."""
        b = self.builder
        magnitude = b.and_(bits, _constant(I32, 0x7FFF))
        normal = b.bitcast(b.shl(b.add(magnitude, _constant(I32, 112 << 10)), _constant(I32, 13)), _vector(F32))
        subnormal = b.fmul(b.sitofp(magnitude, _vector(F32)), _constant(F32, 2.0**-24))
        values = b.select(b.icmp_signed("<", magnitude, _constant(I32, 0x0400)), subnormal, normal)
        values = b.select(b.icmp_signed("<", magnitude, _constant(I32, 0x7C00)), values, _constant(F32, np.inf))
        return b.select(b.icmp_signed("==", bits, magnitude), values, b.fneg(values))

    def combine(self, one: Sums, other: Sums) -> Sums:
        b = self.builder
        return Sums(
            b.add(one.count, other.count),
            b.fadd(one.total, other.total),
            b.fadd(one.squares, other.squares, flags=["contract"]),
            b.select(b.fcmp_ordered("<", one.low, other.low), one.low, other.low),
            b.select(b.fcmp_ordered(">", one.high, other.high), one.high, other.high),
            b.add(one.zeros, other.zeros),
        )

    def splat(self, scalar: ir.Value) -> ir.Value:
        first = self.builder.insert_element(_vector(scalar.type)(ir.Undefined), scalar, I32(0))
        return self.builder.shuffle_vector(first, first, _constant(I32, 0))

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)


def _vector(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, LANES)


def _constant(element: ir.Type, value: float | list[int]) -> ir.Constant:
    return ir.Constant(_vector(element), value if isinstance(value, list) else [value] * LANES)


def _scan(careful: bool) -> Any:
    """(address, size, kind, shift) -> the fields of Sums, as float64."""

    @intrinsic
    def scan(_: Any, address: Any, size: Any, kind: Any, shift: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            address, size, kind, shift = arguments
            result = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))
            for known in range(len(ITEMSIZES)):
                with builder.if_then(builder.icmp_signed("==", kind, I64(known))):
                    sums = _Vectors(context, builder, known, careful).emit_scan(address, size, shift)
                    builder.store(cgutils.pack_array(builder, sums), result)
            return builder.load(result)

        result = types.UniTuple(types.float64, len(Sums._fields))
        return result(types.int64, types.int64, types.int64, types.float64), emit

    return scan


# The quick scan takes a multiple of STRIDE values and sums in float32 (float64 for that kind); a value that is not
# finite shows in `squares`. The careful one takes any number, sums in float64 and leaves such values out.
_quick_scan, _careful_scan = _scan(careful=False), _scan(careful=True)


@intrinsic
def _take_next(_: Any, cursor: Any) -> Any:
    """Return cursor[0] and raise it by one, atomically."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        array = context.make_array(cursor)(context, builder, arguments[0])
        return builder.atomic_rmw("add", array.data, I64(1), "monotonic")

    return types.int64(cursor), emit


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    return types.voidptr(types.int64), lambda context, builder, _, args: builder.inttoptr(args[0], cgutils.voidptr_t)


def _kernel(function: Callable[..., Any]) -> Any:
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        logging.getLogger("raygrad").warning(
            "Neither the install nor the home folder is writable, so every process compiles %s anew. "
            "Set NUMBA_CACHE_DIR to a writable folder to keep it.",
            function.__name__,
        )
        return numba.njit(**options)(function)


_helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_helper
def _merge(one: Record, other: Record) -> Record:
    count = one[0] + other[0]
    share, gap = (other[0] / count if count else 0.0), other[1] - one[1]
    m2 = one[2] + other[2] + one[0] * share * gap * gap
    low, high = (one[3] if one[3] < other[3] else other[3]), (one[4] if one[4] > other[4] else other[4])
    return count, one[1] + share * gap, m2, low, high, one[5] + other[5], one[6] + other[6]


@_helper
def _measure_block(address: int, size: int, kind: int, shift: float, quick: bool) -> Record:
    """`shift` guesses the mean. The sums show whether it was close enough, and whether float32 was enough."""
    if quick:
        shift = np.float64(np.float32(shift))
        count, total, squares, low, high, zeros = _quick_scan(address, size, kind, shift)
        m2 = squares - total * total / count
        if low == high and squares < np.inf:
            return count, low, 0.0, low, high, zeros, 0.0
        if 1e-26 < squares < 2 * m2:  # no underflow, no overflow, and at most one bit cancelled
            return count, shift + total / count, m2, low, high, zeros, 0.0

    for _ in range(3):  # a shift that is far off gives a better one, which gives one that is close enough
        count, total, squares, low, high, zeros = _careful_scan(address, size, kind, shift)
        if low >= high:
            return count, (low if count else 0.0), 0.0, low, high, zeros, size - count
        offset = total / count
        m2 = squares - total * offset if squares < np.inf else np.inf
        shift = shift + offset if low <= shift + offset <= high else low
        if squares < 1e4 * m2:
            break
    return count, shift, m2, low, high, zeros, size - count


@_helper
def _measure_piece(address: int, size: int, kind: int) -> Record:
    merged = (0.0, 0.0, 0.0, np.inf, -np.inf, 0.0, 0.0)
    shift, quick = 0.0, True
    while size:
        length = BLOCK if size >= BLOCK else (size - size % STRIDE if size >= STRIDE else size)
        block = _measure_block(address, length, kind, shift, quick and length >= STRIDE)
        merged = _merge(merged, block)
        # A block is likely to be like the one before it.
        shift, quick = block[1], block[6] == 0 and (block[2] == 0 or 1e-26 < block[2] < 1e38)
        address, size = address + length * ITEMSIZES[kind], size - length
    return merged


@_kernel
def cut(table: Integers, pieces: Integers) -> int:
    """Fill `pieces` with rows of (address, size, kind, tensor) from rows of (address, size, kind)."""
    count = 0
    for tensor in range(table.shape[0]):
        address, size, kind = table[tensor, 0], table[tensor, 1], table[tensor, 2]
        for start in range(0, size, PIECE):
            pieces[count, 0] = address + start * ITEMSIZES[kind]
            pieces[count, 1] = PIECE if size - start > PIECE else size - start
            pieces[count, 2], pieces[count, 3] = kind, tensor
            count += 1
    return count


@_kernel
def measure_pieces(pieces: Integers, cursor: Integers, partials: Floats) -> None:
    """Write a record for each piece. Threads that share `cursor` share the work."""
    while True:
        piece = _take_next(cursor)
        if piece >= pieces.shape[0]:
            return
        figures = _measure_piece(pieces[piece, 0], pieces[piece, 1], pieces[piece, 2])
        for column in range(WIDTH):
            partials[piece, column] = figures[column]


@_kernel
def merge_pieces(pieces: Integers, partials: Floats, records: Floats) -> None:
    """Merge in order, so that the result does not depend on which thread took which piece."""
    piece = 0
    for tensor in range(records.shape[0]):
        merged = (0.0, 0.0, 0.0, np.inf, -np.inf, 0.0, 0.0)
        while piece < pieces.shape[0] and pieces[piece, 3] == tensor:
            row = partials[piece]
            merged = _merge(merged, (row[0], row[1], row[2], row[3], row[4], row[5], row[6]))
            piece += 1
        for column in range(WIDTH):
            records[tensor, column] = merged[column]


@_kernel
def count_pieces(pieces: Integers, cursor: Integers, bin_of: NDArray[np.uint8], partials: Integers) -> None:
    """Add up a histogram for each piece. bin_of[kind] maps a value's top 16 bits to its bin, or to BINS."""
    counts = np.empty((8, BINS + 1), np.int32)  # several, so that equal neighbours do not wait for each other
    while True:
        piece = _take_next(cursor)
        if piece >= pieces.shape[0]:
            return
        address, size, kind = pieces[piece, 0], pieces[piece, 1], pieces[piece, 2]
        step, lookup = np.uint64(ITEMSIZES[kind] // 2), bin_of[kind]
        words = numba.carray(_pointer(address + ITEMSIZES[kind] - 2), (size * np.int64(step),), np.uint16)
        counts[:] = 0
        for start in range(0, size - 7, 8):
            for lane in range(8):
                counts[lane, lookup[words[np.uint64(start + lane) * step]]] += 1
        for index in range(size - size % 8, size):
            counts[0, lookup[words[np.uint64(index) * step]]] += 1
        for lane in range(8):
            for column in range(BINS):
                partials[piece, column] += counts[lane, column]
