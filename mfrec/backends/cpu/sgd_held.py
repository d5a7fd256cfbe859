"""The SGD kernel for wide rows, and for rows in fp16. It makes sgd.py's updates with less work on the user's row.

- A user's row is *held* in a buffer on the stack for as long as that user's ratings last, as p = scale * held. The
  penalty then costs one multiplication of `scale`, and fp16 costs no conversion.
- Even and odd ratings form two *streams*, each with its own held user. One stream works while the other waits for the
  sum of its dot product.
- One pass over the rows, LANES factors at a time, makes an update and also the stream's next dot product. Whole rows
  would not fit AVX2's 16 registers, so barriers keep the compiler from trying that and then spilling them.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from mfrec.backends.base import MIXED
from mfrec.backends.cpu import simd
from mfrec.backends.cpu.simd import LANES
from mfrec.backends.cpu.step import Step, Variant, add_sample, update_bias
from mfrec.backends.cpu.tables import Band, Place, held_product, locate, prefetch_rating, read, read_piece, write_piece
from mfrec.backends.cpu.terms import loss_terms, source_hash, weight_of
from mfrec.runtime.jit import helper, inline, kernel

f32 = np.float32
STREAMS = 2
SMALLEST_SCALE = f32(1e-6)  # of a held row; below it the row is stored, so that a division by it stays finite


class _Change(NamedTuple):
    """How one rating changes its item: q = shrink * q + gain * held, from the factor `first` on."""

    shrink: f32
    gain: f32
    first: int
    stochastic: bool  # how fp16 is rounded, the user's too
    noise: int


@helper
def _prefetch_places(rating: Any, users: Band, items: Band) -> None:
    """In MIXED storage a row cannot be fetched until its place is known, so that is fetched earlier still."""
    simd.prefetch(items.places, rating.item >> 5, 1)
    simd.prefetch(users.places, rating.user >> 5, 1)


@inline
def _shrink_and_gain(row: Any, error: Any, step: Step, per_row: bool) -> tuple[Any, Any]:
    return update_bias(row, error, step) if per_row else (f32(1) - min(step.lr * step.reg, f32(1)), step.lr * error)


@inline
def _sample(sums: Any, users: Band, items: Band, rating: Any, p: Any, error: Any, width: int, frozen: int) -> None:
    """Add this rating's two gradients to the sums of their groups."""
    u, i = rating.user, rating.item
    q = read(items, i, MIXED, width)
    add_sample(sums[0], users.groups[u], error * q - users.state[u].reg * p, width)
    for_q = simd.splice(simd.zeros(width), error * p - items.state[i].reg * q, frozen)
    add_sample(sums[1], items.groups[i], for_q, width)
    simd.barrier()


@helper
def _hold(held: Any, users: Band, u: int, items: Band, i: int, storage: int, width: int) -> f32:
    """Copy a user's row into `held`, and return its product with an item's."""
    user, item = locate(users, u, storage, width), locate(items, i, storage, width)
    products = simd.zeros(LANES)
    for start in range(0, width, LANES):
        p = read_piece(users.factors, user, start)
        simd.store(held, start, p)
        products = products + p * read_piece(items.factors, item, start)
    simd.barrier()
    return simd.total(products)


@helper
def _update_item(held: Any, factors: np.ndarray, item: Place, start: int, change: _Change) -> Any:
    """Change LANES factors of the item. Returns those of `held`, and the item's old ones."""
    p, q = simd.load(held, start, LANES), read_piece(factors, item, start)
    if start >= change.first:
        write_piece(factors, item, start, change.shrink * q + change.gain * p, change.stochastic, change.noise)
    return p, q


# The width is an argument of its own, not part of a tuple: only then is it a constant, and the loops are unrolled.
@helper
def _update_and_go_on(
    held: Any, gain: f32, items: Band, item: Place, change: _Change, following: Place, width: int
) -> f32:
    """Update the item, add gain * q to `held`, and return the product of that with the following item."""
    products = simd.zeros(LANES)
    for start in range(0, width, LANES):
        p, q = _update_item(held, items.factors, item, start, change)
        p = p + gain * q
        simd.store(held, start, p)
        products = products + p * read_piece(items.factors, following, start)
    return simd.total(products)


@helper
def _update_and_store(
    held: Any, scale: f32, gain: f32, users: Band, user: Place, items: Band, item: Place, change: _Change, width: int
) -> None:
    """Update the item, and write scale * held + gain * q back as the user's row."""
    for start in range(0, width, LANES):
        p, q = _update_item(held, items.factors, item, start, change)
        write_piece(users.factors, user, start, scale * p + gain * q, change.stochastic, change.noise)
    simd.barrier()


@functools.cache
def held_kernel(variant: Variant) -> Any:
    loss_name, width, storage, stochastic, per_row, clipped, frozen, ahead = variant

    def sweep(ratings: np.ndarray, users: Band, items: Band, step: Step, sums: tuple[np.ndarray, np.ndarray]) -> float:
        """Train on each rating in turn, and return the summed loss. A stream's `score` is held . its next item."""
        mode, last = simd.flush_denormals(), len(ratings) - 1
        held, other_held = simd.scratch(width), simd.scratch(width)
        now, other = ratings[0], ratings[min(1, last)]
        scale, score = f32(1), _hold(held, users, now.user, items, now.item, storage, width)
        other_scale, other_score = (
            f32(1),
            _hold(other_held, users, other.user, items, other.item, storage, width),
        )
        loss, recent_loss, noise = 0.0, f32(0), step.noise
        for n in range(len(ratings)):
            if ahead:
                prefetch_rating(ratings, n + ahead, STREAMS, users, items, storage, width)
                if storage == MIXED:
                    _prefetch_places(ratings[np.uint64(min(n + 2 * ahead, last))], users, items)
            # These are read anew each time. Carried over in variables they are spilled, which can halve the rate.
            now, other = ratings[np.uint64(n)], ratings[np.uint64(n + (n < last))]
            u, i, after = now.user, now.item, ratings[np.uint64(min(n + 2, last))]
            keeps_user, shares_item = (after.user == u) & (other.user != u), other.item == i

            biases = users.state[u].bias + items.state[i].bias if per_row else f32(0)
            term, error = loss_terms(loss_name, (now.value - step.mean) * step.per_unit, biases + scale * score)
            recent_loss += weight_of(now) * term
            error = max(min(weight_of(now) * error, step.limit), -step.limit) if clipped else weight_of(now) * error
            shrink_p, gain_p = _shrink_and_gain(users.state[u], error, step, per_row)
            shrink_q, gain_q = _shrink_and_gain(items.state[i], error, step, per_row)
            if storage == MIXED and step.sample:
                _sample(sums, users, items, now, scale * simd.load(held, 0, width), error, width, frozen)

            noise = noise * 6364136223846793005 + 1442695040888963407  # Knuth's 64-bit generator
            item, following = locate(items, i, storage, width), locate(items, after.item, storage, width)
            change, scale = _Change(shrink_q, gain_q * scale, frozen, stochastic, noise >> 32), scale * shrink_p
            if keeps_user and scale > SMALLEST_SCALE:
                score = _update_and_go_on(held, gain_p * (f32(1) / scale), items, item, change, following, width)
            else:
                user, loss, recent_loss = locate(users, u, storage, width), loss + recent_loss, f32(0)
                _update_and_store(held, scale, gain_p, users, user, items, item, change, width)
                scale, score = f32(1), _hold(held, users, after.user, items, after.item, storage, width)
                if other.user == u:  # the other stream holds an old copy of this row
                    other_scale, other_score = (
                        f32(1),
                        _hold(other_held, users, u, items, other.item, storage, width),
                    )
            simd.barrier()
            if shares_item:  # the other stream's score is from before this item changed
                other_score = held_product(other_held, items, item, width)
            held, other_held = other_held, held
            scale, score, other_scale, other_score = other_scale, other_score, scale, score
        simd.restore_denormals(mode)
        return loss

    return kernel(sweep, (*variant, source_hash(loss_name)))
