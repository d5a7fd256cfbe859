"""The MASCOT paper's baselines: fp32 tables, with arithmetic of lower precision emulated on them.

They show what each method does to the RMSE. Emulation costs time, so their speed says nothing about the methods.
"""

import functools
import math
from typing import Any

import numpy as np

from mfrec.backends.base import FP32
from mfrec.backends.cpu import simd
from mfrec.backends.cpu.step import Step, add_sample
from mfrec.backends.cpu.tables import Band, read, write
from mfrec.runtime.jit import helper, kernel

f32 = np.float32
LOSS_SCALE = 1000
AFP_TOLERANCE = 0.0005


@helper
def fixed_point(row: Any, bits: int) -> Any:
    """Round to signed integers of `bits` bits, times the least power of two with which the largest value fits."""
    top = max(simd.largest(simd.absolute(row)), f32(1e-30))
    unit = f32(2.0 ** math.ceil(math.log2(top / ((1 << bits - 1) - 1))))
    return simd.nearest_integer(row * (f32(1) / unit)) * unit


@helper
def adapt(row: Any, state: tuple[int, float, float]) -> tuple[int, float, float]:
    """AFP's choice for one kind of value. `state` is (bits, updates until the next check, the range's average)."""
    bits, wait, average = state
    if wait > 0:
        return bits, wait - 1, average
    size = simd.absolute(row)
    total = max(simd.total(size), 1e-30)
    error = math.log2(1 + abs(total - simd.total(simd.absolute(fixed_point(row, 8)))) / total)
    change = 0.04 * (simd.largest(size) - average)
    return 8 if error <= AFP_TOLERANCE else 16, 0.1 / max(100 * error**2, abs(change), 1e-12) - 2, average + change


@functools.cache
def baseline_kernel(method: str, width: int) -> Any:
    mpt, afp = method == "mpt", method == "afp"

    def sweep(ratings: np.ndarray, users: Band, items: Band, step: Step, sums: tuple[np.ndarray, np.ndarray]) -> float:
        """As the SGD kernel without biases, but with the error and the gradients computed from rounded rows."""
        loss = 0.0
        for_p = for_q = for_g = (step.bits, 0.0, 0.0)
        for n in range(len(ratings)):
            u, i = ratings[n].user, ratings[n].item
            p, q = read(users, u, FP32, width), read(items, i, FP32, width)
            rating = (ratings[n].value - step.mean) * step.per_unit
            if mpt:
                low_p, low_q = simd.as_half(p), simd.as_half(q)
                error = rating - simd.total(simd.as_half(low_p * low_q))
                scaled = simd.as_half(simd.zeros(width) + error * LOSS_SCALE)
                g_p = simd.as_half(scaled * low_q - users.state[u].reg * LOSS_SCALE * low_p) * (1 / LOSS_SCALE)
                g_q = simd.as_half(scaled * low_p - items.state[i].reg * LOSS_SCALE * low_q) * (1 / LOSS_SCALE)
            else:
                if afp:
                    for_p, for_q = adapt(p, for_p), adapt(q, for_q)
                low_p, low_q = fixed_point(p, for_p[0]), fixed_point(q, for_q[0])
                error = rating - simd.dot(low_p, low_q)
                g_p, g_q = error * low_q - users.state[u].reg * low_p, error * low_p - items.state[i].reg * low_q
                if afp:
                    for_g = adapt(g_p, for_g)
                g_p, g_q = fixed_point(g_p, for_g[0]), fixed_point(g_q, for_g[0])
            if step.sample:
                add_sample(sums[0], 0, g_p, width)
                add_sample(sums[1], 0, g_q, width)
            write(users, u, p + step.lr * g_p, FP32, width, False, 0)
            write(items, i, q + step.lr * g_q, FP32, width, False, 0)
            loss += error * error / 2
        return loss

    return kernel(sweep, (method, width))
