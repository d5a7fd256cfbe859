"""Fold-in and `update` on ml-1m, beside training anew."""

import warnings
from pathlib import Path

import numpy as np

import mfrec
from benchmarks.common import THREADS, race, seconds, table


def part(columns, rows):
    return mfrec.Ratings.from_arrays(*(column[rows] for column in columns))


def run(folder):
    warnings.simplefilter("ignore", mfrec.MfrecWarning)
    whole, test = (mfrec.read_ratings(Path(folder, "ml-1m", f"{name}.tsv")) for name in ("train", "test"))
    train, held, random = whole.to_arrays(), test.to_arrays(), np.random.default_rng(0)
    users, items = (random.random(10_000) < share for share in (0.1, 0.05))
    new_user, retrained = users[train[0].astype(int)], mfrec.train(whole)
    folded = mfrec.train(part(train, ~new_user)).fold_in(part(train, new_user))
    theirs = part(held, users[held[0].astype(int)])
    rows = [
        ["Trained with them", f"{retrained.evaluate(theirs).rmse:.4f}"],
        ["Folded in", f"{folded.evaluate(theirs).rmse:.4f}"],
    ]
    yield "fold-in", table(["ml-1m, 10% of the users", "Their test RMSE"], rows)

    late = new_user | items[train[1].astype(int)] | (random.random(len(whole)) < 0.1)
    stale, new = mfrec.train(part(train, ~late)), part(train, late)
    ways = {
        "`update`": lambda: mfrec.update(stale, new, threads=THREADS),
        "Trained anew": lambda: mfrec.train(whole, threads=THREADS),
    }
    spent = race({name: lambda way=way: seconds(way) for name, way in ways.items()}, 9)
    rows = [[name, f"{way().evaluate(test).rmse:.4f}", f"{spent[name]:.2f}"] for name, way in ways.items()]
    yield "update", table(["ml-1m", "Test RMSE", "Seconds"], [["Stale", f"{stale.evaluate(test).rmse:.4f}", ""], *rows])
