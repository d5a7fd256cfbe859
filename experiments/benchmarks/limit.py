"""The processor's own limit: the shipped kernel on rows that stay in the level 1 cache."""

import numpy as np

import mfrec
from benchmarks.common import THREADS, open_loop, race, rate_of, seconds, shape, table
from mfrec.backends.base import Epoch
from mfrec.runtime.threads import parallel

ITEMS, RATINGS, CALLS = 16, 1 << 16, 200


def in_cache(factors):
    """A function that trains two users, each on items of their own, over and over."""
    item = np.arange(ITEMS)
    store = mfrec.Ratings.from_arrays(item % 2, item, 1 + item % 5)._store
    backend, calls = open_loop(store, factors=factors, threads=1).backend, []
    kernel = backend.engine._kernel(None)
    backend.engine._kernel = lambda *_: lambda *arguments: calls.append(arguments) or 0.0
    backend.run_epoch(Epoch(0, 0.01, 0))
    ratings, *rest = calls[0]
    ratings = np.tile(ratings, RATINGS // ITEMS)
    kernel(ratings, *rest)
    return lambda: [kernel(ratings, *rest) for _ in range(CALLS)]


def limit_rate(factors, threads):
    work = [in_cache(factors) for _ in range(threads)]
    return lambda: threads * CALLS * RATINGS / seconds(lambda: parallel(lambda own: own(), work, threads)) / 1e6


def run():
    rows = []
    for factors in (128, 32):
        ours = rate_of(open_loop(shape("ML-10M shape"), factors=factors))
        rates = race({"one": limit_rate(factors, 1), "all": limit_rate(factors, THREADS), "ours": ours}, 9)
        rows.append(
            [f"k={factors}", *(f"{rate:.1f}" for rate in rates.values()), f"{rates['ours'] / rates['all']:.0%}"]
        )
    yield "limit", table(["Million updates a second", "Limit, 1 thread", "Limit", "ML-10M shape", "Of the limit"], rows)
