"""Fitting rows to new ratings, each held in place by its old ones.

A model knows who rated what, though not the values. For squared loss that is enough: a trained row lies at the minimum
of its old loss, which therefore grows as the sum of (q . change)^2 over its old ratings, plus its penalty.
So a row solves

    (sum over all its ratings of w * q q' + penalty * I) change = sum over the new ones of w * error * q - pull

where the errors are those of the old row. A bias is a factor whose partner is 1.
"""

from typing import Any

import numpy as np

from mfrec.backends.cpu import simd
from mfrec.backends.cpu.als import add_gradients, dot
from mfrec.backends.cpu.simd import LANES
from mfrec.data.hold.sparse import Sparse
from mfrec.runtime.jit import kernel
from mfrec.runtime.threads import cut_by_cost, parallel

f32 = np.float32
Array = np.ndarray
STEPS = 3  # of conjugate gradients; five were no better
_TASK = 1 << 22  # ratings * factors


@kernel
def _solve(
    changes: Array, other: Array, ratings: tuple[Sparse, Sparse, Array], rows: tuple[Array, Array], room: Any
) -> None:
    """Improve `changes` in place. `ratings` has the old ones, the new ones and their errors; `rows` penalties and
    pulls."""
    (old, new, errors), (penalties, pulls), (gradient, direction, product) = ratings, rows, room
    mode, width = simd.flush_denormals(), changes.shape[1]
    for row in range(len(changes)):
        change, penalty = changes[row], penalties[row]
        for k in range(width):
            gradient[k], direction[k] = penalty * change[k] + pulls[row, k], 0
        for n in range(new.starts[row], new.starts[row + 1]):
            gain, offset = new.weights[n] * errors[n], np.int64(new.indices[n]) * width
            for k in range(0, width, LANES):
                simd.store(gradient, k, simd.load(gradient, k, LANES) - gain * simd.load(other, offset + k, LANES))
        if dot(change, change) > 0:
            for own in (old, new):
                add_gradients(own, row, other, change, f32(0), gradient)
        previous = f32(1)
        for _ in range(STEPS):
            size = dot(gradient, gradient)
            if size < f32(1e-20):
                break
            for k in range(width):
                direction[k] = size / previous * direction[k] - gradient[k]
                product[k] = penalty * direction[k]
            for own in (old, new):
                add_gradients(own, row, other, direction, f32(0), product)
            step, previous = size / dot(direction, product), size
            for k in range(width):
                change[k] += step * direction[k]
                gradient[k] += step * product[k]
    simd.restore_denormals(mode)


def solve_changes(
    changes: Array, other: Array, ratings: tuple[Sparse, Sparse, Array], penalties: Array, pulls: Array, threads: int
) -> None:
    """All tables are float32, and padded to one width. Rows are independent, so threads change no result."""
    old, new, errors = ratings

    def solve(rows: slice) -> None:
        parts = (own._replace(starts=own.starts[rows.start : rows.stop + 1]) for own in (old, new))
        room = tuple(np.empty((3, changes.shape[1]), f32))
        _solve(changes[rows], other.reshape(-1), (*parts, errors), (penalties[rows], pulls[rows]), room)

    parallel(solve, cut_by_cost(old.starts + new.starts, _TASK // changes.shape[1]), threads)
