"""The SGD kernel: one source for every pointwise loss, width and precision."""

import functools
from typing import Any, NamedTuple

import numpy as np

from mfrec.backends.base import MIXED
from mfrec.backends.cpu import simd
from mfrec.backends.cpu.simd import LANES
from mfrec.backends.cpu.tables import Band, Place, locate, prefetch, read, read_piece, write_piece
from mfrec.backends.cpu.terms import loss_terms, source_hash, weight_of
from mfrec.runtime.jit import helper, inline, kernel

f32 = np.float32
SMALLEST_SCALE = f32(1e-6)  # of a held row; below it the row is stored, so that a division by it stays finite
AHEAD = 10  # ratings between a prefetch and its use


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled."""

    loss: str
    width: int
    storage: int
    stochastic: bool
    per_row: bool
    clipped: bool  # errors are limited
    frozen: int  # leading item factors that are not trained
    ahead: int = AHEAD  # 0 turns prefetching off, for the benchmark of techniques


class Step(NamedTuple):
    """What is fixed for one chunk of ratings."""

    lr: f32  # unless per_row
    reg: f32  # likewise
    bias_step: f32
    mean: f32
    per_unit: f32
    limit: f32  # of the error
    noise: int  # the first state of the rounding noise
    sample: bool  # sum the gradients by group, if MIXED
    bits: int  # muppet's
    position: int  # ratings of the whole run before this chunk


@kernel
def set_steps(state: np.ndarray, lr: f32, age: f32, bias_step: f32) -> None:
    """Once an epoch, not at each update: scalar work competes with the vectors for the same units."""
    for n in range(len(state)):
        row = state[n]
        row.lr = lr / np.sqrt(f32(1) + age * row.pace)
        loss = min(row.lr * row.reg, f32(1))
        row.keep, row.bias_loss = f32(1) - loss, bias_step * loss


@inline
def advance(row: Any, error: Any, step: Step) -> tuple[Any, Any]:
    """Update a row's bias. Returns (keep, gain), for factors = keep * factors + gain * the other row's."""
    gain = row.lr * error
    row.bias = row.bias + row.bias_loss * (row.prior - row.bias) + step.bias_step * gain
    return row.keep, gain


@inline
def _coefficients(row: Any, error: Any, step: Step, per_row: bool) -> tuple[Any, Any]:
    return advance(row, error, step) if per_row else (f32(1) - min(step.lr * step.reg, f32(1)), step.lr * error)


@inline
def add_sample(sums: np.ndarray, group: int, gradient: Any, width: int) -> None:
    offset = group * (width + LANES)
    simd.store(sums, offset, simd.load(sums, offset, width) + gradient)
    sums[offset + width] += simd.dot(gradient, gradient)


@helper
def _take_up(held: Any, users: Band, u: int, items: Band, item: Place, storage: int, width: int) -> f32:
    """Copy a user's row into `held`, and return its product with an item's."""
    user = locate(users, u, storage, width)
    products = simd.zeros(LANES)
    for start in range(0, width, LANES):
        p = read_piece(users.factors, user, start)
        simd.store(held, start, p)
        products = products + p * read_piece(items.factors, item, start)
    simd.barrier()
    return simd.total(products)


@helper
def held_product(held: Any, items: Band, item: Place, width: int) -> f32:
    products = simd.zeros(LANES)
    for start in range(0, width, LANES):
        products = products + simd.load(held, start, LANES) * read_piece(items.factors, item, start)
    return simd.total(products)


@inline
def _fetch(band: Band, n: int, storage: int, width: int, half_bytes: int, per_row: bool) -> None:
    prefetch(band, n, storage, width, half_bytes)
    if per_row:
        simd.prefetch(band.state, n, 1)


@functools.cache
def sgd_kernel(variant: Variant) -> Any:
    loss_name, width, storage, stochastic, per_row, clipped, frozen, ahead = variant
    half_bytes = 2 * width

    def sweep(ratings: np.ndarray, users: Band, items: Band, step: Step, sums: tuple[np.ndarray, np.ndarray]) -> float:
        """For each rating in turn, with e = r - b_u - b_i - p.q and from the old values:
        p += lr_u * (e * q - reg_u * p) and q += lr_i * (e * p - reg_i * q). Returns the sum of e**2.

        Arithmetic is float32. Other threads may write the same rows, and updates lost that way are accepted.

        Even and odd ratings form two lanes, so that one works while the other waits for its sum. While a lane's user
        stays the same, p is scale * held: decay then costs one multiplication, and fp16 no conversion. One pass over
        the rows, LANES factors at a time, makes an update and the lane's next dot product. Whole rows in registers
        would not fit AVX2's 16; the barriers stop the compiler from trying, and spilling them.
        """
        mode = simd.flush_denormals()
        last = len(ratings) - 1
        held, other_held = simd.scratch(width), simd.scratch(width)
        now, other = ratings[0], ratings[min(1, last)]
        item, other_item = locate(items, now.item, storage, width), locate(items, other.item, storage, width)
        scale, score = f32(1), _take_up(held, users, now.user, items, item, storage, width)
        other_scale, other_score = f32(1), _take_up(other_held, users, other.user, items, other_item, storage, width)
        loss, recent, noise = 0.0, f32(0), step.noise
        for n in range(len(ratings)):
            if ahead:
                soon = ratings[np.uint64(min(n + ahead, last))]
                _fetch(items, soon.item, storage, width, half_bytes, per_row)
                if soon.user != ratings[np.uint64(min(n + ahead - 2, last))].user:
                    _fetch(users, soon.user, storage, width, half_bytes, per_row)
                if storage == MIXED:
                    later = ratings[np.uint64(min(n + 2 * ahead, last))]
                    simd.prefetch(items.places, later.item >> 5, 1)
                    simd.prefetch(users.places, later.user >> 5, 1)

            # Read anew in each turn: carried along, ids and places are spilled, which can halve the rate.
            now, other = ratings[np.uint64(n)], ratings[np.uint64(n + (n < last))]
            u, i, after = now.user, now.item, ratings[np.uint64(min(n + 2, last))]
            same_user, same_item = (after.user == u) & (other.user != u), other.item == i
            next_item = locate(items, after.item, storage, width)
            biases = users.state[u].bias + items.state[i].bias if per_row else f32(0)
            term, error = loss_terms(loss_name, (now.value - step.mean) * step.per_unit, biases + scale * score)
            recent += weight_of(now) * term
            if clipped:
                error = max(min(error, step.limit), -step.limit)
            error *= weight_of(now)
            keep_p, gain_p = _coefficients(users.state[u], error, step, per_row)
            keep_q, gain_q = _coefficients(items.state[i], error, step, per_row)
            if storage == MIXED and step.sample:
                p, q = scale * simd.load(held, 0, width), read(items, i, storage, width)
                for_q = simd.splice(simd.zeros(width), error * p - items.state[i].reg * q, frozen)
                add_sample(sums[0], users.groups[u], error * q - users.state[u].reg * p, width)
                add_sample(sums[1], items.groups[i], for_q, width)
                simd.barrier()

            noise = noise * 6364136223846793005 + 1442695040888963407
            item, gain_q, scale = locate(items, i, storage, width), gain_q * scale, scale * keep_p
            if same_user and scale > SMALLEST_SCALE:
                gain_p, products = gain_p * (f32(1) / scale), simd.zeros(LANES)
                for start in range(0, width, LANES):
                    x, y = simd.load(held, start, LANES), read_piece(items.factors, item, start)
                    if start >= frozen:
                        write_piece(items.factors, item, start, keep_q * y + gain_q * x, stochastic, noise >> 32)
                    x = x + gain_p * y
                    simd.store(held, start, x)
                    products = products + x * read_piece(items.factors, next_item, start)
                score = simd.total(products)
            else:
                user, loss, recent = locate(users, u, storage, width), loss + recent, f32(0)
                for start in range(0, width, LANES):
                    x, y = simd.load(held, start, LANES), read_piece(items.factors, item, start)
                    if start >= frozen:
                        write_piece(items.factors, item, start, keep_q * y + gain_q * x, stochastic, noise >> 32)
                    write_piece(users.factors, user, start, scale * x + gain_p * y, stochastic, noise >> 32)
                simd.barrier()
                scale, score = f32(1), _take_up(held, users, after.user, items, next_item, storage, width)
                if other.user == u:  # the other lane has taken up a row that has changed since
                    other_item = locate(items, other.item, storage, width)
                    other_scale, other_score = f32(1), _take_up(other_held, users, u, items, other_item, storage, width)
            simd.barrier()
            if same_item:
                other_score = held_product(other_held, items, item, width)
            held, other_held = other_held, held
            scale, score, other_scale, other_score = other_scale, other_score, scale, score
        simd.restore_denormals(mode)
        return loss

    return kernel(sweep, (*variant, source_hash(loss_name)))
