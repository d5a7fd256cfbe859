"""Thirty updates that add half of ml-1m, beside training anew."""

import statistics
import time
import warnings
from pathlib import Path

import numpy as np

import mfrec
from benchmarks.common import THREADS, seconds, table
from benchmarks.updates import part

NIGHTS = 30


def run(folder):
    warnings.simplefilter("ignore", mfrec.MfrecWarning)
    whole, test = (mfrec.read_ratings(Path(folder, "ml-1m", f"{name}.tsv")) for name in ("train", "test"))
    train, random = whole.to_arrays(), np.random.default_rng(0)
    night = np.where(random.random(len(whole)) < 0.5, -1, random.integers(NIGHTS, size=len(whole)))
    first, anew = (mfrec.train(own, threads=THREADS) for own in (part(train, night < 0), whole))
    models, costs = dict.fromkeys(("`update`", "`update --replay`"), first), {}
    for n in range(NIGHTS):
        old, new, both = part(train, night < n), part(train, night == n), part(train, night <= n)
        training = seconds(lambda: mfrec.train(both, threads=THREADS))  # noqa: B023
        for name, replay in zip(models, (None, old), strict=True):
            start = time.perf_counter()
            models[name] = mfrec.update(models[name], new, replay=replay, threads=THREADS)
            costs.setdefault(name, []).append((time.perf_counter() - start) / training)
    stale, best = (own.evaluate(test).rmse for own in (first, anew))
    rows = [["Stale", f"{stale:.4f}", "", ""]]
    for name, model in models.items():
        rmse = model.evaluate(test).rmse
        rows.append(
            [name, f"{rmse:.4f}", f"{(stale - rmse) / (stale - best):.0%}", f"{statistics.median(costs[name]):.2f}"]
        )
    rows.append(["Trained anew", f"{best:.4f}", "100%", "1"])
    yield "nightly", table(["ml-1m", "Test RMSE", "Gap closed", "Time of one, of a training's"], rows)

    rows = []
    for name, known in {"A thirtieth of them": part(train, random.random(len(whole)) < 1 / 30), "All": whole}.items():
        model = anew
        for _ in range(NIGHTS):
            model = mfrec.update(model, known, threads=THREADS)
        rows.append([name, f"{model.evaluate(test).rmse / best - 1:+.2%}"])
    yield "repeats", table(["Training ratings given 30 times more", "Change of the test RMSE"], rows)
