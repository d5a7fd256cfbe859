"""--solver gibbs beside the default, and how well its intervals hold."""

import time

import numpy as np
from evaluate import splits

import mfrec
from benchmarks.common import THREADS, table
from mfrec.data.synthetic import synthesize


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors, dtype=np.float64)))


def run(folder):
    rows = []
    mfrec.train(mfrec.Ratings(synthesize("sample")), solver="gibbs", epochs=1)  # loads the kernels
    for name, *files in splits(folder):
        train, test = map(mfrec.read_ratings, files)
        usual, start = mfrec.train(train, threads=THREADS).evaluate(test).rmse, time.perf_counter()
        model = mfrec.train(train, solver="gibbs", threads=THREADS)
        spent, (users, items, values) = time.perf_counter() - start, test.to_arrays()
        found = model.predict(users, items, interval=0.9)
        errors = (found["prediction"] - values)[np.argsort(found["deviation"], kind="stable")]
        held, tenth = np.mean((found["low"] <= values) & (values <= found["high"])), len(errors) // 10
        ours = f"**{rmse(errors):.4f}**", f"{rmse(errors) / usual - 1:+.1%}"
        tenths = [f"{rmse(own):.2f}" for own in (errors[:tenth], errors[-tenth:])]
        rows.append([name, *ours, f"{spent:.1f}", f"{held:.1%}", *tenths])
    header = [
        "Test RMSE",
        "gibbs",
        "Against the default",
        "Seconds",
        "In the 90% interval",
        "Surest tenth",
        "Least sure",
    ]
    yield "gibbs", table(header, rows)
