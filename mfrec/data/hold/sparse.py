"""Weighted events by row, as in a CSR matrix."""

from typing import NamedTuple

import numpy as np

from mfrec.runtime.jit import kernel

Array = np.ndarray


@kernel
def _scatter(
    rows: Array, indices: Array, weights: Array, cursors: Array, new_indices: Array, new_weights: Array
) -> None:
    for n in range(len(rows)):
        row = np.uint32(rows[n])
        place = np.uint64(cursors[row])
        new_indices[place] = indices[n]
        if len(weights):
            new_weights[place] = weights[n]
        cursors[row] += 1


class Sparse(NamedTuple):
    """Row r has the events from starts[r] to starts[r + 1]."""

    starts: Array  # int64
    indices: Array  # int32: the other side's rows
    weights: Array  # float32

    @classmethod
    def from_pairs(cls, rows: Array, indices: Array, weights: Array, counts: Array) -> "Sparse":
        """`counts` has the number of events of each row. A row's events keep their order. `weights` may be empty."""
        result = cls(np.r_[0, np.cumsum(counts)], np.empty(len(rows), np.int32), np.empty_like(weights))
        _scatter(rows, indices, weights, result.starts[:-1].copy(), result.indices, result.weights)
        return result


@kernel
def _mark(starts: Array, listed: Array, asked: Sparse, indices: Array, last_row: Array, found: Array) -> None:
    for row in range(min(len(starts), len(asked.starts)) - 1):
        if asked.starts[row] < asked.starts[row + 1]:
            for n in range(starts[row], starts[row + 1]):
                last_row[np.uint32(listed[np.uint64(n)])] = row
            for n in range(asked.starts[row], asked.starts[row + 1]):
                pair = np.uint32(asked.indices[np.uint64(n)])
                found[pair] = last_row[np.uint32(indices[pair])] == row


def are_listed(starts: Array, listed: Array, rows: Array, indices: Array) -> Array:
    """For each pair, whether its index is among listed[starts[row] : starts[row + 1]]. Later rows list nothing."""
    asked = Sparse.from_pairs(rows, np.arange(len(rows), dtype=np.int32), np.empty(0, np.float32), np.bincount(rows))
    last_row, found = np.full(max(listed.max(initial=0), indices.max()) + 1, -1, np.int32), np.zeros(len(rows), bool)
    _mark(starts, listed, asked, indices, last_row, found)
    return found
