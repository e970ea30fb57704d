"""The Triton kernels. `find_owner` and `store_record` also serve other kernels that emit records."""

import triton
import triton.language as tl

from raygrad.stats import bins, record

# A kernel can read only those globals that are constexpr.
COUNT, MEAN, M2 = tl.constexpr(record.COUNT), tl.constexpr(record.MEAN), tl.constexpr(record.M2)
MIN, MAX, WIDTH = tl.constexpr(record.MIN), tl.constexpr(record.MAX), tl.constexpr(record.WIDTH)
ZEROS, NONFINITE = tl.constexpr(record.ZEROS), tl.constexpr(record.NONFINITE)
LARGEST_ZERO_32, LARGEST_ZERO_64 = tl.constexpr(record.LARGEST_ZERO_32), tl.constexpr(record.LARGEST_ZERO_64)
BINS, CENTER, LOWEST_EXPONENT = tl.constexpr(bins.BINS), tl.constexpr(bins.CENTER), tl.constexpr(bins.LOWEST_EXPONENT)
INF = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["tensors", "first_block"])
def measure_blocks(
    table: tl.tensor,
    tensors: tl.tensor,
    first_block: tl.tensor,
    partials: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the record of one block to `partials`. See `_locate` for the table."""
    block = first_block + tl.program_id(0).to(tl.int64)
    _, pointer, start, stop = _locate(table, tensors, block, DTYPE, BLOCK)
    output = partials + block * WIDTH
    lanes = tl.arange(0, BLOCK)

    # Most blocks are whole and finite, and need no masks.
    pending = (start > 0) | (stop < BLOCK)
    if not pending:
        values = _widen(tl.load(pointer + lanes))
        total, low, high = tl.sum(values), tl.min(values), tl.max(values)
        zeros = tl.sum(_is_zero(values).to(tl.float32))  # floats, as the integer units are the busier ones
        if tl.abs(total) < INF:
            scale, inverse = _scale(low, high)
            center = tl.where(low == high, low, total * (1.0 / BLOCK)) * inverse
            mean, m2 = _moments(values * inverse - center, center, scale, tl.full([], BLOCK, tl.int32))
            _store(output, BLOCK, mean, m2, low, high, zeros, 0)
        else:
            pending = True
    if pending:
        _store_in_parts(output, pointer, start, stop, BLOCK // 4)


@triton.jit
def store_record(output: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Write the record of those of a 1-D block's `values` where `mask` holds to output[:WIDTH] (float64)."""
    count, mean, m2, low, high, zeros = _figures(_widen(values), mask)
    _store(output, count, mean, m2, low, high, zeros, tl.sum(mask.to(tl.int32)) - count)


@triton.jit
def _store_in_parts(
    output: tl.tensor, pointer: tl.tensor, start: tl.tensor, stop: tl.tensor, PART: tl.constexpr
) -> None:
    """Masks for a whole block at once would take so many registers that few programs could run together."""
    count, zeros = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    mean, m2 = tl.full([], 0, tl.float64), tl.full([], 0, tl.float64)
    low, high = tl.full([], INF, tl.float64), tl.full([], -INF, tl.float64)
    offset = stop * 0
    while offset < stop:
        lanes = offset + tl.arange(0, PART)
        inside = (lanes >= start) & (lanes < stop)
        more, its_mean, its_m2, its_low, its_high, its_zeros = _figures(
            _widen(tl.load(pointer + lanes, inside, 0.0)), inside
        )
        share, gap = more.to(tl.float64) / tl.maximum(count + more, 1).to(tl.float64), its_mean - mean
        mean, m2 = mean + share * gap, m2 + its_m2 + count.to(tl.float64) * share * gap * gap
        low, high = tl.minimum(low, its_low.to(tl.float64)), tl.maximum(high, its_high.to(tl.float64))
        count, zeros, offset = count + more, zeros + its_zeros, offset + PART
    _store(output, count, mean, m2, low, high, zeros, stop - start - count)


@triton.jit
def _figures(values: tl.tensor, mask: tl.tensor) -> tl.tuple:
    finite = mask & (tl.abs(values) < INF)
    count, zeros = tl.sum(finite.to(tl.int32)), tl.sum((mask & _is_zero(values)).to(tl.int32))
    low, high = tl.min(tl.where(finite, values, INF)), tl.max(tl.where(finite, values, -INF))
    scale, inverse = _scale(low, high)
    scaled = tl.where(finite, values * inverse, 0.0)
    center = tl.where(low == high, low * inverse, tl.sum(scaled) / tl.maximum(count, 1).to(values.dtype))
    mean, m2 = _moments(tl.where(finite, scaled - center, 0.0), center, scale, count)
    return count, mean, m2, low, high, zeros


@triton.jit
def _scale(low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """A power of two near the largest magnitude, and its inverse. Scaling is exact and keeps squares in range."""
    largest = tl.maximum(tl.abs(low), tl.abs(high)).to(tl.float32)
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 1), 253)
    scale, inverse = (
        (exponent << 23).to(tl.float32, bitcast=True),
        ((254 - exponent) << 23).to(tl.float32, bitcast=True),
    )
    return scale.to(tl.float64), inverse.to(low.dtype)


@triton.jit
def _moments(deviations: tl.tensor, center: tl.tensor, scale: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The mean and M2. `deviations` are from `center`, which is the mean but for rounding; both are scaled."""
    total, squares = tl.sum(deviations).to(tl.float64), tl.sum(deviations * deviations).to(tl.float64)
    offset = total / tl.maximum(count, 1).to(tl.float64)
    m2 = tl.where(squares < INF, tl.maximum(squares - total * offset, 0.0) * scale * scale, INF)
    return (center.to(tl.float64) + offset) * scale, m2


@triton.jit(do_not_specialize=["groups"])
def merge_groups(
    partials: tl.tensor, ranges: tl.tensor, groups: tl.tensor, records: tl.tensor, GROUP: tl.constexpr
) -> None:
    """records[i] is the merge of partials[ranges[0, i]:ranges[1, i]], which are GROUP at most."""
    group = tl.program_id(0).to(tl.int64)
    rows = tl.load(ranges + group) + tl.arange(0, GROUP)
    inside = rows < tl.load(ranges + groups + group)
    pieces = partials + rows * WIDTH
    counts, means = tl.load(pieces + COUNT, inside, 0.0), tl.load(pieces + MEAN, inside, 0.0)
    m2s, lows, highs = (
        tl.load(pieces + M2, inside, 0.0),
        tl.load(pieces + MIN, inside, INF),
        tl.load(pieces + MAX, inside, -INF),
    )
    zeros, nonfinite = tl.load(pieces + ZEROS, inside, 0.0), tl.load(pieces + NONFINITE, inside, 0.0)

    count, low, high = tl.sum(counts), tl.min(lows), tl.max(highs)
    mean = tl.where(low == high, low, tl.sum(counts * (1.0 / tl.maximum(count, 1.0)) * means))
    m2 = tl.sum(m2s + counts * (means - mean) * (means - mean))
    _store(records + group * WIDTH, count, mean, m2, low, high, tl.sum(zeros), tl.sum(nonfinite))


@triton.jit(do_not_specialize=["tensors", "first_block"])
def count_blocks(
    table: tl.tensor,
    tensors: tl.tensor,
    first_block: tl.tensor,
    counts: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add one block's histogram to its tensor's row of `counts`."""
    owner, pointer, start, stop = _locate(table, tensors, first_block + tl.program_id(0).to(tl.int64), DTYPE, BLOCK)
    columns = tl.arange(0, BINS + 1)
    found = tl.zeros([BINS + 1], tl.int32)
    for offset in range(0, BLOCK, 1024):
        lanes = offset + tl.arange(0, 1024)
        inside = (lanes >= start) & (lanes < stop)
        values = _widen(tl.load(pointer + lanes, mask=inside, other=0.0))
        if DTYPE.is_fp64():
            exponent = (tl.abs(values).to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023
        else:
            exponent = (tl.abs(values).to(tl.int32, bitcast=True) >> 23) - 127
        distance = tl.minimum(tl.maximum(exponent - LOWEST_EXPONENT + 1, 0), CENTER)
        index = tl.where(values < 0, -distance, distance) + CENTER
        found += tl.histogram(tl.where(inside & (tl.abs(values) < INF), index, BINS), BINS + 1)
    row = counts + tl.load(table + 3 * tensors + owner) * BINS
    tl.atomic_add(row + columns, found.to(tl.int64), mask=(columns < BINS) & (found > 0), sem="relaxed")


@triton.jit
def find_owner(first_blocks: tl.tensor, tensors: tl.tensor, block: tl.tensor) -> tl.tensor:
    """The last of `tensors` ascending `first_blocks` that is at most `block`: the tensor that holds that block."""
    low, high = tensors * 0, tensors
    while high - low > 1:
        middle = (low + high) >> 1
        reached = tl.load(first_blocks + middle) <= block
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def _locate(
    table: tl.tensor, tensors: tl.tensor, block: tl.tensor, DTYPE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """A block's tensor, its 16-byte aligned pointer, and the range of its lanes that lie in the tensor.

    `table` is int64 [4, tensors]: first block, address, size, row of the result. A tensor's blocks start at its
    address rounded down to 16 bytes, so that a view at any offset gets wide loads.
    """
    owner = find_owner(table, tensors, block)
    address, size = tl.load(table + tensors + owner), tl.load(table + 2 * tensors + owner)
    offset = (block - tl.load(table + owner)) * BLOCK
    itemsize: tl.constexpr = DTYPE.primitive_bitwidth // 8
    lead = (address & 15) // itemsize
    pointer = (address + (offset - lead) * itemsize).to(tl.pointer_type(DTYPE))
    start, stop = tl.maximum(lead - offset, 0), tl.minimum(lead + size - offset, BLOCK)
    return owner, tl.multiple_of(pointer, 16), start.to(tl.int32), stop.to(tl.int32)


@triton.jit
def _store(
    output: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    m2: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    zeros: tl.tensor,
    nonfinite: tl.tensor,
) -> None:
    tl.store(output + COUNT, count)
    tl.store(output + MEAN, mean)
    tl.store(output + M2, m2)
    tl.store(output + MIN, low)
    tl.store(output + MAX, high)
    tl.store(output + ZEROS, zeros)
    tl.store(output + NONFINITE, nonfinite)


@triton.jit
def _widen(values: tl.tensor) -> tl.tensor:
    if values.dtype.is_bf16():  # by its bits, as the interpreter's own conversion gets subnormals wrong
        return (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return values if values.dtype.is_fp64() else values.to(tl.float32)


@triton.jit
def _is_zero(values: tl.tensor) -> tl.tensor:
    return tl.abs(values) <= tl.full([], LARGEST_ZERO_64 if values.dtype.is_fp64() else LARGEST_ZERO_32, values.dtype)
