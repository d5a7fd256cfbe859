"""The SGD kernel for squared loss: one source for every width, precision and optimizer."""

import functools
from typing import Any, NamedTuple

import numpy as np

from mfrec.backends.base import MIXED
from mfrec.backends.cpu import simd
from mfrec.backends.cpu.tables import Band, prefetch, read, write
from mfrec.runtime.jit import inline, kernel

f32 = np.float32
AHEAD = 8  # ratings between a prefetch and its use


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled."""

    width: int
    storage: int
    stochastic: bool
    per_row: bool
    clipped: bool  # errors are limited
    frozen: int  # leading item factors that are not trained
    ahead: int = AHEAD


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
def add_sample(sums: np.ndarray, group: int, gradient: Any, width: int) -> None:
    offset = group * (width + simd.LANES)
    simd.store(sums, offset, simd.load(sums, offset, width) + gradient)
    sums[offset + width] += simd.dot(gradient, gradient)


@functools.cache
def sgd_kernel(variant: Variant) -> Any:
    width, storage, stochastic, per_row, clipped, frozen, ahead = variant
    half_bytes = 2 * width

    def sweep(ratings: np.ndarray, users: Band, items: Band, step: Step, sums: tuple[np.ndarray, np.ndarray]) -> float:
        """For each rating in turn, with e = r - b_u - b_i - p.q and from the old values:
        p += lr_u * (e * q - reg_u * p) and q += lr_i * (e * p - reg_i * q). Returns the sum of e**2.

        Arithmetic is float32. Other threads may write the same rows, and updates lost that way are accepted.
        Even and odd ratings form two lanes. Each keeps its user's row in registers while the user stays the same,
        and starts its next dot product a turn early, so that one lane works while the other waits for its sum.
        """
        mode = simd.flush_denormals()
        last = len(ratings) - 1
        p = read(users, ratings[0].user, storage, width)
        score = simd.dot(p, read(items, ratings[0].item, storage, width))
        other_p = read(users, ratings[min(1, last)].user, storage, width)
        other_score = simd.dot(other_p, read(items, ratings[min(1, last)].item, storage, width))
        last_u = last_i = np.uint32(0xFFFFFFFF)
        loss, noise = 0.0, step.noise
        for n in range(len(ratings)):
            if ahead:
                soon = ratings[np.uint64(min(n + ahead, last))]
                prefetch(items, soon.item, storage, width, half_bytes)
                if soon.user != ratings[np.uint64(min(n + ahead - 2, last))].user:
                    prefetch(users, soon.user, storage, width, half_bytes)
                if per_row:
                    simd.prefetch(items.state, soon.item, 1)
                    simd.prefetch(users.state, soon.user, 1)
                if storage == MIXED:
                    later = ratings[np.uint64(min(n + 3 * ahead, last))]
                    simd.prefetch(items.places, later.item, 1)
                    simd.prefetch(users.places, later.user, 1)

            u, i = ratings[n].user, ratings[n].item
            if u == last_u or i == last_i:  # the other lane has just changed a row of ours
                p = read(users, u, storage, width) if u == last_u else p
                score = simd.dot(p, read(items, i, storage, width))
            error = (ratings[n].value - step.mean) * step.per_unit
            if per_row:
                error -= users.state[u].bias + items.state[i].bias
            error -= score
            loss += error * error
            if clipped:
                error = max(min(error, step.limit), -step.limit)
            if per_row:
                keep_p, gain_p = advance(users.state[u], error, step)
                keep_q, gain_q = advance(items.state[i], error, step)
            else:
                keep_p = keep_q = f32(1) - min(step.lr * step.reg, f32(1))
                gain_p = gain_q = step.lr * error
            q = read(items, i, storage, width)
            if storage == MIXED and step.sample:
                add_sample(sums[0], users.groups[u], error * q - users.state[u].reg * p, width)
                for_q = simd.splice(simd.zeros(width), error * p - items.state[i].reg * q, frozen)
                add_sample(sums[1], items.groups[i], for_q, width)
            noise = noise * 6364136223846793005 + 1442695040888963407
            p, q = keep_p * p + gain_p * q, simd.splice(q, keep_q * q + gain_q * p, frozen)
            write(items, i, q, storage, width, stochastic, noise >> 32)

            after = ratings[np.uint64(min(n + 2, last))]
            if after.user != u or ratings[np.uint64(min(n + 1, last))].user == u:
                write(users, u, p, storage, width, stochastic, noise >> 32)
                p = read(users, after.user, storage, width)
            score, other_score = other_score, simd.dot(p, read(items, after.item, storage, width))
            p, other_p, last_u, last_i = other_p, p, u, i
        simd.restore_denormals(mode)
        return loss

    return kernel(sweep, variant)
