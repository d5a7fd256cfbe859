"""The other peers' time to the test RMSE of a tuned LIBMF.

Each takes the first rung of a ladder of settings, cheapest first, that matches LIBMF on a slice of the training file;
or else its best rung.
"""

import statistics
from functools import partial

import numpy as np
from evaluate import splits

import mfrec
from benchmarks import rivals
from benchmarks.common import table
from benchmarks.time_to_rmse import arrays, cell, libmf_fit, trial, tuned_libmf

RUNS = 5
LADDERS = {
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
FITS = {"Surprise": rivals.fit_surprise, "cmfrec": rivals.fit_cmfrec, "cornac": rivals.fit_cornac}


def climb(name, train, held, target):
    errors = []
    for settings in LADDERS[name]:
        errors.append(trial(partial(FITS[name], *train, **settings), train, held)[1])
        if errors[-1] <= target:
            break
    return LADDERS[name][int(np.argmin(errors))]


def run(folder):
    rows = []
    for name, train_file, test_file in splits(folder):
        whole = mfrec.read_ratings(train_file)
        target, reg = tuned_libmf(*(inner := arrays(*whole.split(0.1))))
        train, test = arrays(whole, mfrec.read_ratings(test_file))
        fits = {"LIBMF": libmf_fit(train, reg)}
        fits |= {peer: partial(fit, *train, **climb(peer, *inner, target)) for peer, fit in FITS.items()}
        trials = {peer: [] for peer in fits}
        for number in range(RUNS):
            for peer, fit in fits.items():
                if peer != "Surprise" or not number:  # one run of it takes longer than all the others
                    trials[peer].append(trial(fit, train, test))
        found = [[statistics.median(values) for values in zip(*own, strict=True)] for own in trials.values()]
        rows.append([name, *(cell(*own, found[0][1]) for own in found)])
    yield "other-peers", table(["Time, test RMSE", *trials], rows)
