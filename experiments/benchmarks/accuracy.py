"""Test RMSE of the default on real data, and what its parts add."""

import statistics

from evaluate import splits

import mfrec
from benchmarks.common import report, table

SEEDS = 5
# The lowest seen from LIBMF, cmfrec, cornac and Surprise, by time_to_rmse or by a small grid on the test file.
BEST_PEERS = {
    "epinions": 1.0410,
    "jester-1": 3.9785,
    "ml-100k": 0.8959,
    "ml-1m": 0.8392,
    "ml-latest-small": 0.8500,
    "movietweetings-100k": 1.5803,
}
VARIANTS = {
    "Default": {},
    "fp16": {"precision": "fp16"},
    "`--no-audience-factors`": {"audience_factors": False},
    "adam": {"optimizer": "adam"},
    "sgd": {"optimizer": "sgd"},
}


def run(folder):
    rows, margins = [], []
    for name, *files in splits(folder):
        train, test = map(mfrec.read_ratings, files)
        runs = [[report(train, test=test, seed=seed, **own) for seed in range(SEEDS)] for own in VARIANTS.values()]
        rmse = [statistics.median(run["rmse"] for run in own) for own in runs]
        spent = statistics.median(run["seconds"]["prepare"] + run["seconds"]["train"] for run in runs[0])
        peer = ["", ""]
        if name in BEST_PEERS:
            margins.append(1 - rmse[0] / BEST_PEERS[name])
            peer = [f"{BEST_PEERS[name]:.4f}", f"{margins[-1]:.2%}"]
        rows.append([name, peer[0], f"**{rmse[0]:.4f}**", peer[1], f"{spent:.2f}", *(f"{x:.4f}" for x in rmse[1:])])
    rows += [["Mean", "", "", f"{statistics.fmean(margins):.2%}", *[""] * len(VARIANTS)]] if margins else []
    yield "accuracy", table(["Test RMSE", "Best tuned peer", "Default", "Margin", "Seconds", *list(VARIANTS)[1:]], rows)
