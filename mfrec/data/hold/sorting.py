"""The kernels that put ratings in the order of training. Blocks are arrays of record.packed_dtype."""

import numpy as np

from mfrec.data.hold.tally import chosen
from mfrec.runtime.jit import below, kernel, mix

Array = np.ndarray


@kernel
def distribute(
    user: Array,
    item: Array,
    value: Array,
    weight: Array | None,
    time: Array | None,
    user_places: Array,
    item_places: Array,
    firsts: Array,
    bands: int,
    by_user: int,
    cursors: Array,
    result: Array,
    write: bool,
    keys: Array,
) -> None:
    """Advance the cursor of each rating's key; with `write`, also put the rating where the cursor pointed.

    Three short loops each go over as many ratings as the scratch array `keys` holds. In a single loop, the address of
    each store would depend on a chain of loads. That is twice as slow on processors that do not speculate past it.
    """
    for start in range(0, len(value), len(keys)):
        us, its, values = user[start:][: len(keys)], item[start:][: len(keys)], value[start:][: len(keys)]
        for n in range(len(values)):
            u, i = np.uint32(us[n]), np.uint32(its[n])
            keys[n] = firsts[np.uint64(user_places[u, 0] * bands + item_places[i, 0])] + by_user * user_places[u, 1]
        for n in range(len(values)):
            key = np.uint64(keys[n])
            keys[n] = cursors[key]
            cursors[key] = keys[n] + 1
        for n in range(len(values) if write else 0):
            rating = result[np.uint64(keys[n])]
            rating.user, rating.item = user_places[np.uint32(us[n]), 1], item_places[np.uint32(its[n]), 1]
            rating.value = values[n]
            if weight is not None:  # Numba makes these two tests when it compiles
                rating.weight = weight[start + n]
            if time is not None:
                rating.time = time[start + n]


@kernel
def counts_to_cursors(cursors: Array) -> None:
    """Turn counts[segment, key] into where each starts, by key and then by segment."""
    total = 0
    for key in range(cursors.shape[1]):
        for segment in range(cursors.shape[0]):
            cursors[segment, key], total = total, total + cursors[segment, key]


@kernel
def shuffle(block: Array, by_user: bool, seed: int, spare: Array) -> None:
    """Fisher-Yates within each user's run, or over the whole block. `spare` is room for one rating."""
    counter = np.int64(mix(seed))
    start = 0
    for n in range(1, len(block)):
        start = n if by_user and block[n].user != block[n - 1].user else start
        other = np.uint64(start + below(counter + n, n - start + 1))
        spare[0] = block[n]
        block[n] = block[other]
        block[other] = spare[0]


@kernel
def interleave(source: Array, block: Array) -> None:
    """Alternate between the two halves of `source`, so that the SGD kernel always has two users in flight."""
    half = (len(source) + 1) // 2
    for n in range(len(source)):
        block[n] = source[np.uint64((n >> 1) + (n & 1) * half)]


@kernel
def select(source: Array, held: int, seed: int, want_held: bool, block: Array) -> None:
    """Copy the `held` ratings that the seed holds out of `source`, or the others. `block` needs one spare place."""
    counter = np.int64(mix(seed))
    size = 0
    for n in range(len(source)):
        hold = chosen(counter + n, held, len(source) - n)
        block[np.uint64(size)] = source[n]
        held -= hold
        size += hold == want_held


@kernel
def within(block: Array, users: int, items: int) -> bool:
    """Whether every rating has rows in bands of these sizes, and a finite value."""
    fine = True
    for n in range(len(block)):
        fine &= (block[n].user < users) & (block[n].item < items) & (abs(block[n].value) < np.inf)
    return fine


@kernel
def to_dense(block: Array, user_rows: Array, item_rows: Array, user: Array, item: Array, value: Array) -> None:
    """Write a block as three columns, with the dense indices that its two bands list."""
    for n in range(len(block)):
        user[n], item[n], value[n] = user_rows[block[n].user], item_rows[block[n].item], block[n].value
