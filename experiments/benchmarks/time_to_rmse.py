"""Time from arrays in memory to the test RMSE of a tuned LIBMF.

LIBMF's penalty is chosen on a slice of the training file. mfrec has configs/fast.yaml alone. Each other peer takes
the first rung of a ladder of
settings, cheapest first, that matches LIBMF on that slice; or else their best rung.
"""

import itertools
import statistics
import time
from functools import partial

import numpy as np
from evaluate import splits

import mfrec
from benchmarks import rivals
from benchmarks.common import CONFIGS, THREADS, table
from mfrec.runtime.yamlfile import read_yaml

SEEDS = 5
FAST = read_yaml(CONFIGS / "fast.yaml")
LADDERS = {
    "mfrec": [FAST],
    "Surprise": [
        {"n_factors": 50, "n_epochs": 10, "lr_all": 0.005, "reg_all": 0.05, "init_std_dev": 0.02},
        {"n_factors": 100, "n_epochs": 25, "lr_all": 0.01, "reg_all": 0.06, "init_std_dev": 0.02},
    ],
    "cmfrec": [{"k": k, "lambda_": reg, "niter": steps} for k, steps in ((20, 4), (50, 10)) for reg in (12, 30, 70)],
    "cornac": [
        {"k": k, "max_iter": epochs, "learning_rate": lr, "lambda_reg": reg}
        for k, epochs, lr in ((50, 10, 0.005), (100, 25, 0.01), (100, 25, 0.001))
        for reg in (0.04, 0.08)
    ],
}


def fit_mfrec(user, item, value, **settings):
    ratings = mfrec.Ratings.from_arrays(user, item, value)
    return mfrec.train(ratings, threads=THREADS, backend="cpu", **settings).predict


FITS = {"mfrec": fit_mfrec, "Surprise": rivals.fit_surprise, "cmfrec": rivals.fit_cmfrec, "cornac": rivals.fit_cornac}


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


def choose(train, held):
    penalties = train[2].std() * np.array([0.04, 0.045, 0.05, 0.06, 0.07, 0.08, 0.1, 0.12])
    target, reg = min((trial(libmf_fit(train, reg), train, held)[1], reg) for reg in penalties)
    chosen = {}
    for name, ladder in LADDERS.items():
        errors = []
        for settings in ladder:
            errors.append(trial(partial(FITS[name], *train, **settings), train, held)[1])
            if errors[-1] <= target:
                break
        chosen[name] = ladder[int(np.argmin(errors))]
    return reg, chosen


def run(folder):
    rows, headline = [], []
    for name, train_file, test_file in splits(folder):
        whole = mfrec.read_ratings(train_file)
        reg, chosen = choose(*arrays(*whole.split(0.1)))
        train, test = arrays(whole, mfrec.read_ratings(test_file))
        trials = {peer: [] for peer in ("LIBMF", *FITS)}
        for seed in range(SEEDS):
            trials["LIBMF"].append(trial(libmf_fit(train, reg), train, test))
            for peer, settings in chosen.items():
                if peer != "Surprise" or not seed:  # one run of it takes longer than all the others
                    own = settings | ({"seed": seed} if peer == "mfrec" else {})
                    trials[peer].append(trial(partial(FITS[peer], *train, **own), train, test))
        found = {peer: [statistics.median(v) for v in zip(*own, strict=True)] for peer, own in trials.items()}
        (ours, our_rmse), (theirs, target) = found["mfrec"], found["LIBMF"]
        cells = [f"{spent:.3f} s, {rmse:.4f}{'' if rmse <= target else ' ✗'}" for spent, rmse in found.values()]
        rows.append([name, *cells])
        sooner = f"**{theirs / ours:.1f}×**" if our_rmse <= target else "not reached"
        headline.append([name, f"{len(whole):,}", *cells[:2], sooner])
    ratios = [float(row[-1].strip("*×")) for row in headline if row[-1] != "not reached"]
    headline += [["Geometric mean", "", "", "", f"**{statistics.geometric_mean(ratios):.1f}×**"]] * (
        len(ratios) == len(rows)
    )
    yield "time-to-rmse", table(["Time, test RMSE", *trials], rows)
    yield "headline", table(["Real data", "Ratings", "Tuned LIBMF: time, RMSE", "mfrec", "Sooner"], headline)
