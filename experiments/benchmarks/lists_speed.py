"""The time of --goal lists: beside implicit's ALS on ml-1m, and on ten times the events."""

from dataclasses import replace
from pathlib import Path

import numpy as np

import mfrec
from benchmarks import list_peers
from benchmarks.common import CONFIGS, THREADS, race, seconds, table
from mfrec.data.hold.coo import Coo
from mfrec.data.synthetic import Shape, ratings_in

OURS = {
    "`configs/fast-lists.yaml`": {"config": CONFIGS / "fast-lists.yaml"},
    "`--goal lists`, with its search": {"goal": "lists"},
    "`--loss softmax`": {"loss": "softmax"},
}
PEER = "implicit's ALS"


def beside_implicit(folder):
    """From arrays. mfrec's time includes its id maps and the items seen; implicit is given its matrix."""
    split = list_peers.Split(*(Path(folder, "lists", "ml-1m", f"{part}.csv") for part in ("train", "test")))
    arrays, models = [split.train[name].to_numpy(np.int32) for name in ("user", "item", "rating")], {}

    def fit(name):
        if name == PEER:
            models[name] = list_peers.fit_als(split.seen)
        else:
            models[name] = mfrec.train(mfrec.Ratings.from_arrays(*arrays), threads=THREADS, **OURS[name])

    for name in OURS:
        fit(name)
    spent = race({name: lambda name=name: seconds(lambda: fit(name)) for name in (PEER, *OURS)}, 5)
    ndcg = {name: (split.ndcg_of_scores if name == PEER else split.ndcg_of_model)(models[name]) for name in spent}
    rows = [[name, f"{ndcg[name]:.4f}", f"{spent[name]:.2f}", f"{spent[name] / spent[PEER]:.2f}"] for name in spent]
    return table(["ml-1m", "NDCG@20", "Seconds", "Of implicit's time"], rows)


def growth():
    """Ten times the users and their events, with random times."""
    stores = [ratings_in(Shape(7_000 * n, 10_677, 1_000_000 * n)) for n in (1, 10)]
    times = (1.7e9 + 3e7 * np.random.default_rng(0).random(len(own)) for own in stores)
    columns = [replace(own.columns, time=time) for own, time in zip(stores, times, strict=True)]

    def timed(n, settings):
        ratings = Coo(columns[n], stores[n].ids)
        return seconds(lambda: mfrec.train(mfrec.Ratings(replace(ratings)), threads=THREADS, **settings))

    rows = []
    for name, settings in list(OURS.items())[:2]:
        spent = race({n: lambda n=n, settings=settings: timed(n, settings) for n in (0, 1)})
        rows.append([name, f"{spent[0]:.2f}", f"{spent[1]:.2f}", f"{spent[1] / spent[0]:.1f}"])
    return table(["Synthetic events with times", "1 million, s", "10 million, s", "Ratio"], rows)


def run(folder):
    yield "lists-speed", beside_implicit(folder)
    yield "lists-growth", growth()
