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
        [
            "`fold_in` of those users alone",
            f"{folded.evaluate(theirs).rmse / retrained.evaluate(theirs).rmse - 1:+.2%}",
            "",
        ]
    ]

    late = new_user | items[train[1].astype(int)] | (random.random(len(whole)) < 0.1)
    stale, new = mfrec.train(part(train, ~late)), part(train, late)
    ways = {
        "update": lambda: mfrec.update(stale, new, threads=THREADS),
        "anew": lambda: mfrec.train(whole, threads=THREADS),
    }
    spent = race({name: lambda way=way: seconds(way) for name, way in ways.items()}, 9)
    old, updated = (
        f"{own.evaluate(test).rmse / retrained.evaluate(test).rmse - 1:+.2%}" for own in (stale, ways["update"]())
    )
    rows = [["No update", old, ""], ["`update`", updated, f"{spent['update'] / spent['anew']:.2f}"], *rows]
    yield "update", table(["ml-1m", "Test RMSE, against training anew", "Time, as a share of that"], rows)
