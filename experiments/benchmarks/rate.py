"""Updates a second of the default model, beside the peers and beside the processor's own limit."""

import numpy as np

import mfrec
from benchmarks import rivals
from benchmarks.common import THREADS, open_loop, race, rate_of, seconds, shape, table
from mfrec.backends.base import Epoch
from mfrec.runtime.threads import parallel

CASES = [("ML-10M shape", 128), ("ML-10M shape", 32), ("1M × 625K", 128)]


def limit_rate(factors, threads):
    """The shipped kernel on 8 users and 32 items for each thread, so that all rows stay in the level 1 cache."""
    user, item = np.divmod(np.arange(8 * 32), 32)
    calls = []
    for _ in range(threads):
        ratings = mfrec.Ratings.from_arrays(user, item, 1 + (user * item) % 5)._store
        backend = open_loop(ratings, factors=factors, threads=1).backend
        kernel = backend.engine._kernel(None, {})
        backend.engine._kernel = lambda *_, k=kernel: lambda *arguments: calls.append((k, arguments)) or 0.0
        backend.run_epoch(Epoch(0, 0.01, 0))
    work = [(kernel, np.tile(ratings, 64), rest) for kernel, (ratings, *rest) in calls]
    # Interleaving splits the block in halves, so with runs of 32 the two lanes stay on different users.

    def spin(n):
        kernel, ratings, rest = work[n]
        for _ in range(600):
            kernel(ratings, *rest)

    spin(0)
    return lambda: threads * 600 * len(work[0][1]) / seconds(lambda: parallel(spin, range(threads), threads)) / 1e6


def measure(name, factors, everyone):
    coo = shape(name)
    epochs = 4 if len(coo) < 2e7 else 2
    entrants = {
        "mfrec": rate_of(open_loop(coo, factors=factors), 3 * epochs),
        "LIBMF": rivals.libmf_rate(coo, factors, 3 * epochs // 2),
    }
    if everyone:
        entrants |= {
            "mfrec, fp16": rate_of(open_loop(coo, factors=factors, precision="fp16"), epochs),
            "mfrec, `--deterministic`": rate_of(open_loop(coo, factors=factors, deterministic=True), epochs),
            "mfrec, 1 thread": rate_of(open_loop(coo, factors=factors, threads=1), epochs),
            "Limit: rows in L1": limit_rate(factors, THREADS),
            "Limit, 1 thread": limit_rate(factors, 1),
            "Plain Numba loop": rivals.plain_rate(coo, factors),
            "Surprise, 1 thread": rivals.surprise_rate(coo, factors),
        }
    return race(entrants, 5 if len(coo) < 2e7 else 3)


def run():
    cases = [measure(*case, True) for case in CASES]
    rows = [[name, *(f"{rates[name]:.1f}" for rates in cases)] for name in cases[0]]
    for label, top, bottom in (
        ("**mfrec / LIBMF**", "mfrec", "LIBMF"),
        ("2 threads / 1", "mfrec", "mfrec, 1 thread"),
        ("2 threads / 1, at the limit", "Limit: rows in L1", "Limit, 1 thread"),
        ("mfrec / limit", "mfrec", "Limit: rows in L1"),
    ):
        rows.append([label, *(f"{rates[top] / rates[bottom]:.2f}" for rates in cases)])
    yield "rate", table(["Million updates a second", *(f"{name}, k={k}" for name, k in CASES)], rows)
