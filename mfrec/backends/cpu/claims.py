"""Threads that claim their next task inside compiled code, so that they never wait for the GIL.

One small loop serves every SGD kernel: it calls the kernel by its address, and finds the bands by theirs.
"""

from collections.abc import Mapping
from typing import Any

import numba
import numpy as np

from mfrec.backends.cpu import simd
from mfrec.backends.cpu.schedule import COUNT, FIRST, ITEM_BAND, START, USER_BAND
from mfrec.backends.cpu.step import Step
from mfrec.backends.cpu.tables import Band
from mfrec.runtime.jit import helper, kernel
from mfrec.runtime.threads import cut_by_cost, parallel

Array = np.ndarray
NOISE_PER_RATING = 0x9E3779B1  # spreads the tasks' first states of the rounding noise
BETWEEN_INTERRUPTS = 1 << 29  # ratings * factors for each thread: a tenth of a second, after which Python sees Ctrl-C


def addresses(bands: Mapping[int, Band]) -> Array:
    """For each band, the address and the length of the arrays that training changes or looks rows up in."""
    table = np.zeros((max(bands) + 1, 6), np.int64)
    for n, band in bands.items():
        table[n] = [number for part in band[:3] for number in (part.ctypes.data, len(part))]
    return table


@helper
def _band(like: Band, table: Array, n: int) -> Band:
    factors, places = (
        simd.moved(like.factors, table[n, 0], table[n, 1]),
        simd.moved(like.places, table[n, 2], table[n, 3]),
    )
    return Band(factors, places, simd.moved(like.state, table[n, 4], table[n, 5]), like.groups, like.moments)


@kernel
def _drain(sweep: int, given: Any, users: Array, items: Array, tasks: Array, counter: Array) -> float:
    """`given` has the kernel's arguments: all ratings, any two bands, the epoch's step, and no sums."""
    ratings, like, _, step, sums = given
    loss, n = 0.0, simd.claim(counter)
    while n < len(tasks):
        part = simd.moved(ratings, ratings.ctypes.data + tasks[n, FIRST] * ratings.itemsize, tasks[n, COUNT])
        noise = step.noise + tasks[n, START] * NOISE_PER_RATING
        own = Step(step.lr, step.reg, step.bias_step, step.mean, step.per_unit, step.limit, noise, False, step.bits, 0)
        bands = _band(like, users, tasks[n, USER_BAND]), _band(like, items, tasks[n, ITEM_BAND])
        loss += simd.call_at(sweep, (part, bands[0], bands[1], own, sums))
        n = simd.claim(counter)
    return loss


def run_tasks(
    sweep: Any, given: tuple[Any, ...], tables: tuple[Array, Array], tasks: Array, threads: int, width: int
) -> float:
    """The summed loss. Here a task's FIRST counts from the start of all ratings, and not of its block."""
    kinds = tuple(map(numba.typeof, given))
    if kinds not in sweep.overloads:
        sweep.compile(kinds)
    compiled = sweep.overloads[kinds]
    address, loss = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name), 0.0
    for rows in cut_by_cost(np.r_[0, np.cumsum(tasks[:, COUNT])], threads * BETWEEN_INTERRUPTS // width):
        arguments = address, given, *tables, tasks[rows], np.zeros(1, np.int64)
        drain = _drain.compile(tuple(map(numba.typeof, arguments)))  # called directly, it does not type them again
        loss += sum(parallel(lambda _, drain=drain, own=arguments: drain(*own), range(threads), threads))  # type: ignore[misc]
    return loss
