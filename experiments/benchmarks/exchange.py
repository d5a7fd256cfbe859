"""Models that go to LIBMF and come from it, scored by LIBMF's own loader and predictor."""

import ctypes
import tempfile
from pathlib import Path

import numpy as np

import mfrec
from benchmarks import rivals
from benchmarks.common import THREADS, table


def libmf_rmse(path, users, items, values, clip=(-np.inf, np.inf)):
    library = rivals._libmf().mf
    load, predict = library.mf_load_model, library.mf_predict
    load.restype, predict.restype = ctypes.c_void_p, ctypes.c_float
    model = ctypes.c_void_p(load(path.encode()))
    found = np.array([predict(model, int(user), int(item)) for user, item in zip(users, items, strict=True)])
    return np.sqrt(np.mean((found.clip(*clip) - values) ** 2))


def run(folder):
    train, test = (mfrec.read_ratings(Path(folder, "ml-100k", f"{name}.tsv")) for name in ("train", "test"))
    with tempfile.TemporaryDirectory() as own:
        ours = mfrec.train(train)
        ours.export(exported := f"{own}/exported", "libmf", keep_ids=True)
        theirs = rivals._libmf().MF(k=32, nr_threads=THREADS, nr_bins=20, quiet=True, lambda_p1=0, lambda_q1=0)
        theirs.fit(np.column_stack(train.to_arrays()).astype(np.float32))
        save = rivals._libmf().mf.mf_save_model
        save(ctypes.byref(theirs.model), (trained := f"{own}/trained").encode())
        held = test.to_arrays()
        rows = {
            "Exported with `--keep-ids`": (ours.evaluate(test).rmse, libmf_rmse(exported, *held)),
            "The same, with LIBMF's predictions clipped": (
                ours.evaluate(test).rmse,
                libmf_rmse(exported, *held, (1, 5)),
            ),
            "Imported": (mfrec.load(trained, format="libmf").evaluate(test).rmse, libmf_rmse(trained, *held)),
        }
    lines = [[name, f"{theirs - ours:+.5f}"] for name, (ours, theirs) in rows.items()]
    yield "exchange", table(["One model on ml-100k", "LIBMF's test RMSE, less mfrec's"], lines)
