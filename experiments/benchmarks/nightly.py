"""Updates that add the second half of a set night after night, beside training anew."""

import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import mfrec
from benchmarks.common import THREADS, seconds, table


def nights(frame, count, **settings):
    """The model of the first half, that model after the updates, one of all, and the median cost of an update."""
    half, costs = len(frame) // 2, []
    model = first = mfrec.train(frame[:half], threads=THREADS, **settings)
    for night, rows in enumerate(np.array_split(range(half, len(frame)), count)):
        new, both = (mfrec.Ratings.from_frame(part) for part in (frame.iloc[rows], frame[: rows[-1] + 1]))
        start = time.perf_counter()
        model = mfrec.update(model, new, threads=THREADS)
        spent = time.perf_counter() - start
        if night % 5 == 2:
            costs.append(spent / seconds(lambda: mfrec.train(both, threads=THREADS, **settings)))  # noqa: B023
    return first, model, mfrec.train(frame, threads=THREADS, **settings), statistics.median(costs)


def of_ratings(folder):
    rows = []
    for name, settings in (("ml-1m", {}), ("ml-1m", {"keep_seen": False}), ("movietweetings-100k", {})):
        train = pd.read_csv(Path(folder, name, "train.tsv"), sep="\t", names=["user", "item", "rating"])
        *models, cost = nights(train.sample(frac=1, random_state=0), 30, **settings)
        stale, updated, anew = (model.evaluate(Path(folder, name, "test.tsv")).rmse for model in models)
        label = name + ", `--no-keep-seen`" * bool(settings)
        rows.append([label, "RMSE", *(f"{rmse / anew - 1:+.1%}" for rmse in (stale, updated)), f"{cost:.2f}"])
    return rows


def of_lists(folder):
    rows = []
    for name, split in (("ml-100k-last", "last"), ("latest-small-last", "last"), ("ml-100k-newest", "time")):
        train = pd.read_csv(Path(folder, "lists", name, "train.csv")).sort_values("timestamp", kind="stable")
        *models, cost = nights(train, 50, goal="lists", split=split)
        stale, updated, anew = (model.evaluate(Path(folder, "lists", name, "test.csv"), 20).ndcg for model in models)
        rows.append([name, "NDCG@20", *(f"{ndcg / anew - 1:+.1%}" for ndcg in (stale, updated)), f"{cost:.2f}"])
    return rows


def run(folder):
    warnings.simplefilter("ignore", mfrec.MfrecWarning)
    header = [
        "Against training anew",
        "Measure",
        "Without updates",
        "With them",
        "Time of one update, as a share of a full training",
    ]
    yield "nightly", table(header, of_ratings(folder) + of_lists(folder))
