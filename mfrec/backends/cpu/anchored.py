"""Fitting rows to new ratings, each held in place by its old ones.

A trained row lies at the minimum of its old loss, which therefore grows as the sum of (q . change)^2 over its old
ratings. That sum is taken to be their number n times the mean of q q' over all ratings, which is a diagonal matrix S in
its own eigenbasis. So a row needs only the count of its old ratings, and takes the Newton step

    (curvature * (n * S + sum of w * q q') + penalty * I) change = sum of w * coefficient * q - pull * row

with sums over its new ratings. For squared loss the curvature is 1 and the coefficient is the error. A bias is a
factor whose partner is 1.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from mfrec.backends.cpu import simd
from mfrec.backends.cpu.als import add_gradients, dot
from mfrec.backends.cpu.simd import LANES
from mfrec.backends.cpu.terms import loss_terms, source_hash
from mfrec.data.hold.sparse import Sparse
from mfrec.runtime.jit import kernel

f32 = np.float32
Array = np.ndarray
STEPS = 2  # of preconditioned conjugate gradients; three were no better


class Partners(NamedTuple):
    """The side that stays fixed, in the eigenbasis. All are float32."""

    table: Array  # flat, with rows of a whole number of vectors
    biases: Array
    spectrum: Array  # the diagonal of S


class Anchors(NamedTuple):
    """What holds each row in place. All are float32."""

    counts: Array  # of its old ratings
    penalties: Array
    pulls: Array  # toward zero, by the penalty that comes with the new ratings


class Objective(NamedTuple):
    mean: f32  # a rating is scaled to (rating - mean) * per_unit
    per_unit: f32
    curvature: f32


@functools.cache
def anchored_kernel(loss_name: str) -> Any:
    def solve(
        rows: Array, partners: Partners, new: Sparse, values: Array, anchors: Anchors, objective: Objective, room: Any
    ) -> float:
        """Replace each of `rows` by its change. Returns the loss of the new ratings before. No row is shared."""
        gradient, scaled, direction, product = room
        mode, width, spectrum, loss = simd.flush_denormals(), rows.shape[1], partners.spectrum, 0.0
        for row in range(len(rows)):
            p, old, penalty = rows[row], anchors.counts[row], anchors.penalties[row] / objective.curvature
            for k in range(width):
                gradient[k], direction[k] = anchors.pulls[row] / objective.curvature * p[k], 0
            count = old
            for n in range(new.starts[row], new.starts[row + 1]):
                partner, sums = np.int64(new.indices[n]), simd.zeros(LANES)
                simd.prefetch(partners.table, np.int64(new.indices[min(n + 4, len(values) - 1)]) * width, 64)
                for k in range(0, width, LANES):
                    sums = sums + simd.load(p, k, LANES) * simd.load(partners.table, partner * width + k, LANES)
                score = simd.total(sums) + partners.biases[partner]
                term, coefficient = loss_terms(loss_name, values[n], score, objective)
                gain = new.weights[n] * coefficient / objective.curvature
                loss, count = loss + new.weights[n] * term, count + new.weights[n]
                for k in range(0, width, LANES):
                    q = simd.load(partners.table, partner * width + k, LANES)
                    simd.store(gradient, k, simd.load(gradient, k, LANES) - gain * q)
            for k in range(width):
                p[k] = 0
            previous = f32(1)
            for _ in range(STEPS):
                for k in range(width):
                    scaled[k] = gradient[k] / (count * spectrum[k] + penalty)
                size = dot(gradient, scaled)
                if size < f32(1e-20):
                    break
                for k in range(width):
                    direction[k] = size / previous * direction[k] - scaled[k]
                    product[k] = (old * spectrum[k] + penalty) * direction[k]
                add_gradients(new, row, partners.table, direction, f32(0), product)
                step, previous = size / dot(direction, product), size
                for k in range(width):
                    p[k] += step * direction[k]
                    gradient[k] += step * product[k]
        simd.restore_denormals(mode)
        return loss

    return kernel(solve, (loss_name, source_hash(loss_name)))
