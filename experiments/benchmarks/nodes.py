"""Three Ray nodes on this machine's loopback: the RMSE with and without losing one, and the driver's memory."""

import sys
import tempfile
import threading
import warnings
from pathlib import Path

import peers

import mfrec
from benchmarks.common import MFREC, table, watch

ROW_GROWTH = 4 * (128 - 16) / 1e6  # MB that a row grows by


def rmses(folder):
    from tests.backends.nodes import cluster_of

    train, test = (mfrec.read_ratings(Path(folder, "ml-1m", f"{part}.tsv")) for part in ("train", "test"))
    yield "One machine", mfrec.train(train, threads=1).evaluate(test).rmse
    with cluster_of(3, config={}) as nodes, warnings.catch_warnings(record=True) as notes:
        settings = {"backend": "ray", "address": nodes.cluster.address, "workers": 3, "threads": 1, "test": test}
        yield "Three nodes", mfrec.train(train, **settings).evaluate(test).rmse
        with mfrec.Trainer(train, **settings) as trainer:
            for record in trainer:
                if record["epoch"] == 10:  # it dies within the next epoch
                    threading.Timer(record["seconds"] / 2, nodes.kill, [nodes.all[2]]).start()
            assert any("worker died" in str(note.message) for note in notes)
            yield "One of them killed in mid-run", trainer.report()["rmse"]


def peaks():
    from tests.backends.nodes import cluster_of

    with tempfile.TemporaryDirectory() as folder, cluster_of(3, 2 << 30) as nodes:
        watch(*MFREC, "synth", "--shape", "yahoo", "--ratings", 40_000_000, "--out", text := f"{folder}/r.csv")
        watch(*MFREC, "prepare", text, "--out", prepared := f"{folder}/prepared")
        command = *MFREC, "train", prepared, "--backend=ray", f"--address={nodes.cluster.address}", "--workers=3"
        command += ("--holdout=0.1",)  # else the peak would count the pages of the driver's temporary files
        command += "--threads=1", "--epochs=2", f"--out={folder}/model", f"--checkpoint={folder}/run", "--json"
        # Audience factors start from 32 factors, and take 64 bytes a row whatever the width.
        for name, flags in (("As it is by default", ()), ("`--no-audience-factors`", ("--no-audience-factors",))):
            narrow, wide = (watch(*command, *flags, f"--factors={k}") for k in (16, 128))
            grown = (wide.json["data"]["users"] + wide.json["data"]["items"]) * ROW_GROWTH
            yield [
                name,
                f"{narrow.peak:,.0f}",
                f"{wide.peak:,.0f}",
                f"{grown:,.0f}",
                f"{(wide.peak - narrow.peak) / grown:.0%}",
            ]


def run(folder):
    sys.path.insert(0, str(peers.ROOT))
    (_, alone), *others = rmses(folder)
    rows = [[name, f"{rmse / alone - 1:+.2%}"] for name, rmse in others]
    yield "nodes", table(["ml-1m", "Test RMSE, against one machine's"], rows)
    header = ["The driver's peak, MB", "k=16", "k=128", "The factors grow by", "Its growth, of theirs"]
    yield "driver", table(header, list(peaks()))
