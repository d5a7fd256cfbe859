"""The fused Hogwild kernel. One program is one warp, and walks chunks of consecutive ratings."""

import functools
import types
from typing import Any

import triton
import triton.language as tl

from mfrec.backends import base

FP32, MIXED = tl.constexpr(base.FP32), tl.constexpr(base.MIXED)
# The columns of a table's state: one 32-byte memory sector a row.
COLUMNS = ("bias", "prior", "reg", "updates_per_epoch", "lr", "shrink", "bias_decay", "unused")
STATE = tl.constexpr(len(COLUMNS))
BIAS, PRIOR, REG, LR, SHRINK, BIAS_DECAY = (
    tl.constexpr(COLUMNS.index(name)) for name in ("bias", "prior", "reg", "lr", "shrink", "bias_decay")
)
# Copies of the gradient sums, so that programs seldom add to one address at the same time.
REPLICAS = tl.constexpr(32)
OPTIONS = {"num_warps": 1, "enable_fp_fusion": True}  # of every launch


@functools.cache
def compile_terms(terms: Any) -> Any:
    """A pointwise loss's `terms` as a Triton function, in which `math` stands for Triton's own."""
    copy = types.FunctionType(terms.__code__, {"__name__": terms.__module__, "tl": tl, "math": tl.math})
    return triton.jit(copy)


@triton.jit
def _locate(places: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, STORAGE: tl.constexpr) -> tl.tuple:
    """A row's offset in its table, in 64 bits, and whether that is the fp32 table."""
    if STORAGE == MIXED:
        place = tl.load(places + row)
        return (place >> 1).to(tl.int64) * WIDTH, (place & 1) == 1
    else:
        return row.to(tl.int64) * WIDTH, STORAGE == FP32


@triton.jit
def _read(table: tl.tuple, row: tl.tensor, lanes: tl.tensor, WIDTH: tl.constexpr, STORAGE: tl.constexpr) -> tl.tensor:
    offset, in_fp32 = _locate(table[2], row, WIDTH, STORAGE)
    # .cg reads from the level 2 cache, which is where other programs' updates show.
    if in_fp32:
        values = tl.load(table[0] + offset + lanes, lanes < WIDTH, 0.0, cache_modifier=".cg")
    else:
        values = tl.load(table[1] + offset + lanes, lanes < WIDTH, 0.0, cache_modifier=".cg").to(tl.float32)
    return values


@triton.jit
def _write(
    table: tl.tuple,
    row: tl.tensor,
    lanes: tl.tensor,
    values: tl.tensor,
    noise: tl.tensor,
    WIDTH: tl.constexpr,
    STORAGE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
) -> None:
    offset, in_fp32 = _locate(table[2], row, WIDTH, STORAGE)
    if in_fp32:
        tl.store(table[0] + offset + lanes, values, lanes < WIDTH)
    else:
        rounded = values
        if STOCHASTIC:  # add 13 random bits below fp16's last, and cut them off
            bits = (noise * ((2 * lanes + 1) * 0x2C1B3C6D).to(tl.uint32)) >> 19
            rounded = ((values.to(tl.uint32, bitcast=True) + bits) >> 13 << 13).to(tl.float32, bitcast=True)
        tl.store(table[1] + offset + lanes, rounded.to(tl.float16), lanes < WIDTH)


@triton.jit
def _add_sample(
    table: tl.tuple, sums: tl.tensor, row: tl.tensor, lanes: tl.tensor, gradient: tl.tensor, WIDTH: tl.constexpr
) -> None:
    place = sums + (tl.load(table[4] + row) * REPLICAS + tl.program_id(0) % REPLICAS) * (WIDTH + 16)
    tl.atomic_add(place + lanes, gradient, lanes < WIDTH, sem="relaxed")
    tl.atomic_add(place + WIDTH, tl.sum(gradient * gradient), sem="relaxed")


@triton.jit
def _next_bias(state: tl.tensor, bias: tl.tensor, gain: tl.tensor, bias_step: tl.tensor) -> tl.tensor:
    return bias + tl.load(state + BIAS_DECAY) * (tl.load(state + PRIOR) - bias) + bias_step * gain


@triton.jit(do_not_specialize=["count", "chunks", "shift", "salt", "sample_from"])
def sweep(
    ratings: tl.tuple,  # user, item and value of each
    users: tl.tuple,  # fp32 table, fp16 table, places, state, groups
    items: tl.tuple,
    outputs: tl.tuple,  # each chunk's loss; the users' and the items' gradient sums
    order: tl.tensor,  # of the chunks
    count: tl.tensor,
    chunks: tl.tensor,
    shift: tl.tensor,  # chunk c holds the ratings from c * CHUNK - shift
    salt: tl.tensor,
    sample_from: tl.tensor,  # the place in each chunk from which gradients are summed
    step: tl.tuple,  # lr and keep unless PER_ROW; the biases' share of the step; the limit of the error
    scale: tl.tuple,  # the mean rating, and 1 / unit
    TERMS: tl.constexpr,  # from compile_terms
    UNCENTRED: tl.constexpr,  # as the loss's record has it
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,  # WIDTH, rounded up to a power of two
    CHUNK: tl.constexpr,
    STORAGE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    PER_ROW: tl.constexpr,
    FROZEN: tl.constexpr,  # leading item factors that are not trained
) -> None:
    """For each rating, with e the loss's coefficient (for squared loss, r - b_u - b_i - p.q) and from the old values:
    p = shrink_u * p + lr_u * e * q and q = shrink_i * q + lr_i * e * p, in float32.

    A user's row stays in registers until the user or the chunk changes. Stores are plain: of two programs that hold
    one row, the later wins. Loops are `while`, as Triton 3.6's interpreter fails on a range of run-time values.
    """
    lanes = tl.arange(0, LANES)
    turn = tl.program_id(0)
    while turn < chunks:
        first = tl.load(order + turn).to(tl.int64) * CHUNK - shift
        n, stop = tl.maximum(first, 0), tl.minimum(first + CHUNK, count)
        u, i, r = tl.load(ratings[0] + n), tl.load(ratings[1] + n), tl.load(ratings[2] + n)
        loss = tl.zeros((), tl.float32)
        noise = (salt + turn * 0x3C6EF35F).to(tl.uint32)
        while n < stop:
            held, user_state = u, users[3] + u.to(tl.int64) * STATE
            p = _read(users, held, lanes, WIDTH, STORAGE)
            lr_p, shrink_p, user_bias = step[0], step[1], tl.zeros((), tl.float32)
            if PER_ROW:
                lr_p, shrink_p = tl.load(user_state + LR), tl.load(user_state + SHRINK)
                user_bias = tl.load(user_state + BIAS, cache_modifier=".cg")
            while (n < stop) & (u == held):
                q = _read(items, i, lanes, WIDTH, STORAGE)
                item_state = items[3] + i.to(tl.int64) * STATE
                lr_q, shrink_q, item_bias = step[0], step[1], tl.zeros((), tl.float32)
                if PER_ROW:
                    lr_q, shrink_q = tl.load(item_state + LR), tl.load(item_state + SHRINK)
                    item_bias = tl.load(item_state + BIAS, cache_modifier=".cg")
                following = tl.minimum(n + 1, stop - 1)  # fetched now, so that it is here by the next turn
                u, next_i = tl.load(ratings[0] + following), tl.load(ratings[1] + following)
                score = user_bias + item_bias + tl.sum(p * q)
                if UNCENTRED:
                    term, error = TERMS(r * scale[1], score + scale[0] * scale[1])
                else:
                    term, error = TERMS((r - scale[0]) * scale[1], score)
                r = tl.load(ratings[2] + following)
                loss += term
                error = tl.maximum(tl.minimum(error, step[3]), -step[3])
                if STORAGE == MIXED:  # noqa: SIM102 (the first test is made at compile time)
                    if n - first >= sample_from:
                        _add_sample(users, outputs[1], held, lanes, error * q - tl.load(user_state + REG) * p, WIDTH)
                        for_q = tl.where(lanes < FROZEN, 0.0, error * p - tl.load(item_state + REG) * q)
                        _add_sample(items, outputs[2], i, lanes, for_q, WIDTH)
                if PER_ROW:
                    user_bias = _next_bias(user_state, user_bias, lr_p * error, step[2])
                    tl.store(item_state + BIAS, _next_bias(item_state, item_bias, lr_q * error, step[2]))
                noise = (noise ^ (noise >> 15)) * 0x2C9277B5 + 0x2545F491
                moved = tl.where(lanes < FROZEN, q, shrink_q * q + lr_q * error * p)
                _write(items, i, lanes, moved, noise, WIDTH, STORAGE, STOCHASTIC)
                p = shrink_p * p + lr_p * error * q
                i, n = next_i, n + 1
            _write(users, held, lanes, p, noise, WIDTH, STORAGE, STOCHASTIC)
            if PER_ROW:
                tl.store(user_state + BIAS, user_bias)
        tl.store(outputs[0] + turn, loss)
        turn += tl.num_programs(0)


@triton.jit
def probe(flag: tl.tensor) -> None:
    """The least kernel that shows whether Triton can compile for a GPU and launch on it."""
    tl.store(flag, tl.load(flag) + 1)
