"""Each of LIBMF's other losses on ml-1m, by LIBMF's own measure for it. Four and five stars are likes.

LIBMF has k=128, 10 epochs and the best penalty on a slice of the training file. mfrec has --quick.
"""

import time
from functools import partial
from pathlib import Path

import numpy as np

import mfrec
from benchmarks import rivals
from benchmarks.common import table
from benchmarks.time_to_rmse import SEEDS, arrays, fit_mfrec

PENALTIES = 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.065, 0.08, 0.1
MEASURES = {  # of ratings, or of likes as 1 and dislikes as -1, and of scores. Lower is better.
    "MAE": lambda r, z: np.abs(r - z.clip(1, 5)),
    "KL divergence": lambda r, z: r * np.log(r / z.clip(1, 5)) - r + z.clip(1, 5),
    "log loss": lambda r, z: np.logaddexp(0, -r * z),
    "share wrong": lambda r, z: r * z <= 0,
}
LOSSES = {  # the measure, and LIBMF's options
    "absolute": ("MAE", {"fun": 1}),
    "kl": ("KL divergence", {"fun": 2, "do_nmf": True}),
    "logistic": ("log loss", {"fun": 5}),
    "squared-hinge": ("share wrong", {"fun": 6}),
    "hinge": ("share wrong", {"fun": 7}),
}


def as_likes(ratings):
    return *ratings[:2], np.where(ratings[2] >= 4, 1, -1).astype(np.float32)


def trial(fit, train, test, measure, chances=False):
    """(seconds, the measure)"""
    start = time.perf_counter()
    try:
        predict = fit()
    except TimeoutError:  # see rivals.fit_libmf
        return trial(fit, train, test, measure, chances)
    spent, scores = time.perf_counter() - start, predict(*test[:2]).astype(np.float64)
    scores = np.log(scores / (1 - scores)) if chances else np.nan_to_num(scores, nan=train[2].mean())
    return spent, MEASURES[measure](test[2], scores).mean()


def libmf_trial(train, test, loss, reg):
    measure, options = LOSSES[loss]
    fit = partial(rivals.fit_libmf, np.column_stack(train).astype(np.float32), reg=reg, **options)
    return trial(fit, train, test, measure)


def run(folder):
    whole, test = (mfrec.read_ratings(Path(folder, "ml-1m", f"{part}.tsv")) for part in ("train", "test"))
    rows, splits = [], (arrays(*whole.split(0.1)), arrays(whole, test))
    for loss, (measure, options) in LOSSES.items():
        likes = options["fun"] >= 5
        tuning, final = ([as_likes(part) if likes else part for part in split] for split in splits)
        reg = min((libmf_trial(*tuning, loss, reg)[1], reg) for reg in PENALTIES)[1]
        fits = [partial(fit_mfrec, *final[0], loss=loss, quick=True, seed=seed) for seed in range(SEEDS)]
        fits[0]()  # loads the kernels
        theirs, ours = np.median(
            [(libmf_trial(*final, loss, reg), trial(fit, *final, measure, likes)) for fit in fits], 0
        )
        cells = (
            f"{theirs[0]:.3f} s, {theirs[1]:.4f}",
            f"{ours[0]:.3f} s, {ours[1]:.4f}{' ✗' * int(ours[1] > theirs[1])}",
        )
        rows.append([f"`{loss}`", measure, *cells, f"{ours[0] / theirs[0]:.2f}"])
    yield "losses", table(["ml-1m", "Measure", "Tuned LIBMF", "mfrec, `--quick`", "Of LIBMF's time"], rows)
