"""--time, by SGD and by Gibbs sampling, beside myFM with the features of Rendle, Zhang and Koren (2019)."""

import contextlib
import io
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import mfrec
from benchmarks.common import THREADS, table
from benchmarks.gibbs import rmse


def myfm_with_time(train, test):
    """(seconds, RMSE) at rank 32 with 200 sweeps, given the day, each user's items and each item's users."""
    with warnings.catch_warnings(action="ignore"):
        import myfm

    both = pd.concat([train, test])
    user, item, day = (pd.factorize(own)[0] for own in (both.user, both.item, both.timestamp // 86_400))
    parts = slice(len(train)), slice(len(train), None)
    rated = sparse.csr_matrix((np.ones(len(train)), (user[parts[0]], item[parts[0]])), (user.max() + 1, item.max() + 1))
    days = sparse.identity(day.max() + 1, format="csr")[day]
    blocks = [
        sparse.hstack([sparse.identity(own.shape[0]), sparse.diags(own.getnnz(1).clip(min=1) ** -0.5) @ own], "csr")
        for own in (rated, rated.T.tocsr())
    ]
    related = [
        [myfm.RelationBlock(row[own], block) for row, block in zip((user, item), blocks, strict=True)] for own in parts
    ]
    groups, start = [days.shape[1], *rated.shape, *rated.shape[::-1]], time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        model = myfm.MyFMRegressor(32).fit(
            days[parts[0]],
            train.rating.to_numpy(float),
            related[0],
            n_iter=200,
            n_kept_samples=195,
            group_shapes=groups,
        )
    spent = time.perf_counter() - start
    predictions = model.predict(days[parts[1]], related[1]).clip(train.rating.min(), train.rating.max())
    return spent, rmse(predictions - test.rating)


def ours(train, test, **settings):
    start = time.perf_counter()
    model = mfrec.train(train, **{"threads": THREADS, **settings})
    return time.perf_counter() - start, model.evaluate(test).rmse


def run(folder):
    rows, gains = [], []
    for path in sorted(Path(folder, "timed").iterdir()):
        train, test = (pd.read_csv(path / f"{part}.csv") for part in ("train", "test"))
        ours(train, test, solver="gibbs", time=True, epochs=1)  # loads the kernels
        usual, timed = (np.median([ours(train, test, time=own, seed=n)[1] for n in range(5)]) for own in (False, True))
        theirs, gains = myfm_with_time(train, test), [*gains, timed / usual - 1]
        cells = [f"{timed:.4f} ({gains[-1]:+.1%})", f"{theirs[1]:.4f}, {theirs[0]:.1f} s"]
        two, one = (ours(train, test, solver="gibbs", time=True, threads=threads) for threads in (THREADS, 1))
        shares = [f"{own[0] / theirs[0]:.2f}" for own in (two, one)]
        rows.append([path.name, *cells, f"**{two[1]:.4f}**, {two[0]:.1f} s", *shares])
    rows.append(["Mean", f"{np.mean(gains):+.1%}", *[""] * 4])
    header = [
        "Test RMSE",
        "`--time`, against the default",
        "myFM",
        "gibbs, `--time`",
        "Of myFM's time",
        "On one thread",
    ]
    yield "timed", table(header, rows)
