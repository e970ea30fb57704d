"""Adam in one pass over memory: unscale, clip, update, and the records of the new weights and of their change."""

import triton
import triton.language as tl

from raygrad.stats.gpu_kernels import WIDTH, find_owner, store_record

# The rows of the table, which has a column for each piece. The last six hold addresses.
FIRST_BLOCK, SIZE, INDEX, FIRST_RECORD, WEIGHTS, GRADIENT, M, V, MASTER, PEAK = (tl.constexpr(row) for row in range(10))


@triton.jit(do_not_specialize=["pieces", "update_offset"], do_not_specialize_on_alignment=["divisor", "skip"])
def adam_step(
    table: tl.tensor,
    pieces: tl.tensor,
    steps: tl.tensor,
    divisor: tl.tensor,
    skip: tl.tensor,
    partials: tl.tensor,
    update_offset: tl.tensor,
    lr: tl.tensor,
    beta2: tl.tensor,
    rest1: tl.tensor,
    rest2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    sign: tl.tensor,
    coupled_decay: tl.tensor,
    decay_factor: tl.tensor,
    WEIGHT_TYPE: tl.constexpr,
    GRADIENT_TYPE: tl.constexpr,
    AMSGRAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Step one block. `steps` already counts this step; `divisor`, `skip` and `partials` may each be None.

    A beta comes as its rest, 1 - beta, and its logarithm, since float32 holds 0.999 too coarsely to derive those.
    """
    block = tl.program_id(0).to(tl.int64)
    column = table + find_owner(table, pieces, block)
    within = block - tl.load(column + FIRST_BLOCK * pieces)
    offset = within * BLOCK
    remaining = tl.minimum(tl.load(column + SIZE * pieces) - offset, BLOCK).to(tl.int32)

    step = tl.load(steps + tl.load(column + INDEX * pieces))
    step_size = lr / _one_minus_exp(step * log_beta1)
    v_scale = 1.0 / tl.sqrt(_one_minus_exp(step * log_beta2))
    factor = sign
    if divisor is not None:
        factor = sign / tl.load(divisor)
    taken = remaining > 0
    if skip is not None:
        taken = tl.load(skip) == 0

    misalignment = tl.load(column + WEIGHTS * pieces)
    for row in tl.static_range(GRADIENT, PEAK + 1):
        misalignment |= tl.load(column + row * pieces)
    is_plain = (remaining == BLOCK) & (misalignment % 16 == 0)

    # The same code twice: most blocks need no mask, and get 16-byte loads.
    for PLAIN in tl.static_range(2):
        if is_plain == PLAIN:
            lanes = tl.arange(0, BLOCK)
            inside = tl.full([BLOCK], True, tl.int1) if PLAIN else lanes < remaining
            weights_at = _start(column, WEIGHTS * pieces, offset, WEIGHT_TYPE, PLAIN) + lanes
            gradient_at = _start(column, GRADIENT * pieces, offset, GRADIENT_TYPE, PLAIN) + lanes
            m_at = _start(column, M * pieces, offset, tl.float32, PLAIN) + lanes
            v_at = _start(column, V * pieces, offset, tl.float32, PLAIN) + lanes
            old = tl.load(weights_at, inside, 0.0).to(tl.float32)
            gradient = tl.load(gradient_at, inside, 0.0).to(tl.float32) * factor
            m, v = tl.load(m_at, inside, 0.0), tl.load(v_at, inside, 0.0)

            weights = old
            if not WEIGHT_TYPE.is_fp32():
                master_at = _start(column, MASTER * pieces, offset, tl.float32, PLAIN) + lanes
                master = tl.load(master_at, inside, 0.0)
                weights = tl.where(master.to(WEIGHT_TYPE).to(tl.float32) == old, master, old)
            gradient = tl.where(coupled_decay != 0, gradient + coupled_decay * weights, gradient)  # 0 * -inf is NaN
            m += rest1 * (gradient - m)
            v = v * beta2 + rest2 * gradient * gradient
            peak = v
            if AMSGRAD:
                peak_at = _start(column, PEAK * pieces, offset, tl.float32, PLAIN) + lanes
                peak = tl.maximum(tl.load(peak_at, inside, 0.0), v, propagate_nan=tl.PropagateNan.ALL)
            weights = weights * decay_factor - step_size * m / (tl.sqrt(peak) * v_scale + eps)
            rounded = weights.to(WEIGHT_TYPE)

            if taken:
                tl.store(weights_at, rounded, inside)
                tl.store(m_at, m, inside)
                tl.store(v_at, v, inside)
                if not WEIGHT_TYPE.is_fp32():
                    tl.store(master_at, weights, inside)
                if AMSGRAD:
                    tl.store(peak_at, peak, inside)

            if partials is not None:
                new = tl.where(taken, rounded.to(tl.float32), old)
                output = partials + (tl.load(column + FIRST_RECORD * pieces) + within) * WIDTH
                store_record(output, new, inside)
                store_record(output + update_offset, new - old, inside)


@triton.jit
def _start(
    column: tl.tensor, row: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    pointer = (tl.load(column + row) + offset * (DTYPE.primitive_bitwidth // 8)).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """For x <= 0. Near 0 the subtraction would cancel, so there it is the series."""
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6 * (1 + x / 7))))))
    return tl.where(x > -0.3, series, 1 - tl.exp(x))
