"""One list at a time beside implicit, on a synthetic model of 500,000 users and 100,000 items at k=128."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

import mfrec
from benchmarks.common import THREADS, race, seconds, table, watch
from mfrec.data.synthetic import Shape, ratings_in

CALLS = 200
FIRST_CALL = """
import sys, time, mfrec
begun = time.perf_counter()
model = mfrec.load(sys.argv[1], mmap=True)
start = time.perf_counter()
model.recommend("7")
first = time.perf_counter() - start
for n in range(1, 50):
    model.recommend(str(n)), model.recommend(history=[str(n)])
private = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("RssAnon"))
print([first, int(private) * 1024, start - begun])
"""


def each(call, given):
    return lambda: 1e3 * seconds(lambda: [call(own) for own in given]) / len(given)


def run():
    coo = ratings_in(Shape(500_000, 100_000, 10_000_000))
    model = mfrec.train(mfrec.Ratings(coo), goal="lists", factors=128, epochs=3, reg=1.7, threads=THREADS)
    random, ids = np.random.default_rng(0), model.item_ids
    rows = random.integers(len(model.user_ids), size=CALLS).tolist()
    users, seen = model.user_ids[rows].tolist(), sparse.csr_matrix((coo.value, (coo.user, coo.item)))[:, : len(ids)]
    with threadpool_limits(1):
        peer = AlternatingLeastSquares(factors=128)
    peer.user_factors, peer.item_factors = model.user_factors.copy(), model.item_factors.copy()
    theirs = [(row, seen[row]) for row in rows]

    def with_blas(threads):
        def timed():
            with threadpool_limits(threads):
                return each(lambda own: peer.recommend(*own), theirs)()

        return timed

    def some(count):
        return [ids[random.choice(len(ids), count, replace=False)].tolist() for _ in range(CALLS)]

    in_stock = model.filter(ids[random.choice(len(ids), 80_000, replace=False)])
    spent = race(
        {
            "implicit, 1 BLAS thread": with_blas(1),
            "implicit, 2 BLAS threads": with_blas(2),
            "A user": each(model.recommend, users),
            "A visitor with 50 items": each(lambda own: model.recommend(history=own), some(50)),
            "100 candidates": each(lambda own: model.recommend(users[0], candidates=own), some(100)),
            "An unknown user": each(model.recommend, ["nobody"] * CALLS),
            "A filter of 80,000 items": each(lambda user: model.recommend(user, candidates=in_stock), users),
        },
        7,
    )
    best = min(own for name, own in spent.items() if name.startswith("implicit"))
    lines = [[name, f"{own:.3f}", f"{own / best:.2f}"] for name, own in spent.items()]
    yield "serving", table(["One list of 10", "ms", "Of implicit's best"], lines)

    with ThreadPoolExecutor(8) as pool, tempfile.TemporaryDirectory() as folder:

        def lists(count):
            return [model.recommend(user) for user in users * count]

        assert all(own == lists(1) for own in pool.map(lists, [1] * 8))
        spent = race(
            {1: lambda: seconds(lambda: lists(8)), 8: lambda: seconds(lambda: list(pool.map(lists, [1] * 8)))}, 5
        )
        model.save(path := f"{folder}/model")
        mfrec.train(mfrec.Ratings(ratings_in(Shape(100, 50, 1000))), goal="lists", reg=1.7).save(f"{folder}/tiny")
        ours, tiny = (
            np.median([watch(sys.executable, "-c", FIRST_CALL, own).json for _ in range(5)], 0)
            for own in (path, f"{folder}/tiny")
        )
        lines = [
            ["Lists a second on eight threads, of those on one", f"{spent[1] / spent[8]:.2f}"],
            ["`load`, with its checksum and all imports", f"{ours[2]:.2f} s"],
            ["The first call after `load`", f"{ours[0]:.2f} s"],
            [
                "With `mmap`, a process's own memory beyond a tiny model's",
                f"{(ours[1] - tiny[1]) / os.path.getsize(path):.0%} of the file",
            ],
        ]
    yield "serving-costs", table(["The same model", ""], lines)
