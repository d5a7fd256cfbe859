"""Time from arrays in memory to the test RMSE of a tuned LIBMF.

LIBMF's penalty is chosen on a slice of the training file. mfrec has configs/fast.yaml.
"""

import itertools
import math
import time
from functools import partial

import numpy as np
from evaluate import splits

import mfrec
from benchmarks import rivals
from benchmarks.common import CONFIGS, THREADS, table
from mfrec.runtime.yamlfile import read_yaml

SEEDS = 9
FAST = read_yaml(CONFIGS / "fast.yaml")


def fit_mfrec(user, item, value, **settings):
    ratings = mfrec.Ratings.from_arrays(user, item, value)
    return mfrec.train(ratings, threads=THREADS, backend="cpu", **settings).predict


def arrays(train, test):
    """Integer ids from 0 for the peers' sake. Those that only the test ratings have come last."""
    (user, item, value), (test_user, test_item, test_value) = train.to_arrays(), test.to_arrays()

    def number(own, other):
        index = {name: n for n, name in enumerate(dict.fromkeys(itertools.chain(own, other)))}
        return (np.array([index[name] for name in names], np.int32) for names in (own, other))

    (user, test_user), (item, test_item) = number(user, test_user), number(item, test_item)
    return (user, item, value), (test_user, test_item, test_value)


def trial(fit, train, test):
    """(seconds, RMSE)"""
    start = time.perf_counter()
    try:
        predict = fit()
    except TimeoutError:  # see rivals.fit_libmf
        return trial(fit, train, test)
    spent = time.perf_counter() - start
    predictions = np.nan_to_num(predict(*test[:2]), nan=train[2].mean()).clip(train[2].min(), train[2].max())
    return spent, float(np.sqrt(np.mean((predictions - test[2]) ** 2, dtype=np.float64)))


def libmf_fit(train, reg):
    return partial(rivals.fit_libmf, np.column_stack(train).astype(np.float32), reg=reg)


def tuned_libmf(train, held):
    """(RMSE, penalty) of the best of eight."""
    penalties = train[2].std() * np.array([0.04, 0.045, 0.05, 0.06, 0.07, 0.08, 0.1, 0.12])
    return min((trial(libmf_fit(train, reg), train, held)[1], reg) for reg in penalties)


def cell(spent, rmse, target):
    return f"{spent:.3f} s, {rmse:.4f}{'' if rmse <= target else ' ✗'}"


def run(folder):
    rows, ratios = [], []
    for name, train_file, test_file in splits(folder):
        whole = mfrec.read_ratings(train_file)
        reg = tuned_libmf(*arrays(*whole.split(0.1)))[1]
        train, test = arrays(whole, mfrec.read_ratings(test_file))
        fit_mfrec(*train, **FAST)  # loads the kernels
        fits = [(libmf_fit(train, reg), partial(fit_mfrec, *train, **FAST, seed=seed)) for seed in range(SEEDS)]
        theirs, ours = np.median([[trial(fit, train, test) for fit in pair] for pair in fits], 0)
        ratios.append(theirs[0] / ours[0] if ours[1] <= theirs[1] else math.nan)
        rows.append(
            [name, f"{len(whole):,}", cell(*theirs, theirs[1]), cell(*ours, theirs[1]), f"**{ratios[-1]:.1f}×**"]
        )
    rows.append(["Geometric mean", "", "", "", f"**{math.exp(np.log(ratios).mean()):.1f}×**"])
    yield "headline", table(["Real data", "Ratings", "Tuned LIBMF: time, RMSE", "mfrec", "Sooner"], rows)
