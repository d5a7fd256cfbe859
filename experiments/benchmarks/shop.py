"""What a catalogue with caps adds to a list's time, and an audience beside implicit's list. The data is synthetic."""

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

import mfrec
from benchmarks.common import THREADS, race, seconds, table
from benchmarks.serving import each
from mfrec.data.synthetic import Shape, ratings_in

QUICK = {"goal": "lists", "epochs": 2, "reg": 1.7, "threads": THREADS}


def catalogues(model):
    """Nine in ten items are available, and one in a hundred has a boost."""
    random, size = np.random.default_rng(0), len(model.item_ids)
    frame = pd.DataFrame({"item": model.item_ids, "available": random.random(size) < 0.9})
    frame["boost"] = 0.1 * (random.random(size) < 0.01)
    leading = model.item_factors[:, np.argsort(-model.item_factors.var(0))[:20]]
    yield "300 categories", frame.assign(category=random.integers(300, size=size))
    yield "20 that follow the factors", frame.assign(category=leading.argmax(1))
    yield "4, too few to fill a list", frame.assign(category=random.choice(4, size, p=[0.9, 0.09, 0.0099, 0.0001]))


def with_caps(blend):
    model = mfrec.train(mfrec.Ratings(ratings_in(Shape(10_000, 103_000, 2_000_000))), blend=blend, **QUICK)
    users = model.user_ids[:200].tolist()
    stocks = {"plain": None} | {name: model.filter(catalogue=own, per_category=2) for name, own in catalogues(model)}
    one = race(
        {name: each(lambda user, own=own: model.recommend(user, catalogue=own), users) for name, own in stocks.items()},
        7,
    )
    everyone = race(
        {name: lambda own=own: seconds(lambda: model.recommend_frame(catalogue=own)) for name, own in stocks.items()}
    )
    for name in list(stocks)[1:]:
        ratios = (f"{spent[name] / spent['plain']:.2f}" for spent in (one, everyone))
        yield [f"{'default' if blend else '`--no-blend`'}, {len(model.item_ids):,} items", name, *ratios]


def audience():
    model = mfrec.train(mfrec.Ratings(ratings_in(Shape(1_000_000, 10_000, 10_000_000))), blend=False, **QUICK)
    with threadpool_limits(1):
        peer = AlternatingLeastSquares(factors=128)
    peer.user_factors, peer.item_factors = model.item_factors.copy(), model.user_factors.copy()
    rows, seen = range(0, 10_000, 250), sparse.csr_matrix((1, len(model.user_ids)))

    def theirs(threads):
        with threadpool_limits(threads):
            return each(lambda row: peer.recommend(row, seen, N=100), rows)()

    first = seconds(lambda: model.audience(model.item_ids[0], 100))
    ours = each(lambda row: model.audience(model.item_ids[row], 100), rows)
    spent = race({"ours": ours, 1: lambda: theirs(1), 2: lambda: theirs(2)}, 5)
    best = min(spent[1], spent[2])
    header = ["Users", "`audience`", "implicit's list over as many items", "Ratio", "The first call"]
    return table(
        header,
        [
            [
                f"{len(model.user_ids):,}",
                f"{spent['ours']:.1f} ms",
                f"{best:.1f} ms",
                f"{spent['ours'] / best:.2f}",
                f"{first:.1f} s",
            ]
        ],
    )


def run():
    header = ["Model", "Categories", "One list", "Lists for all users"]
    yield "caps", table(header, [*with_caps(True), *with_caps(False)])
    yield "audience", audience()
