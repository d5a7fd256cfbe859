"""The Yahoo shape from a prepared folder, beside the same in memory. It needs 12 GB of disk and memory."""

import os
import tempfile

from benchmarks.common import MFREC, THREADS, open_loop, race, rate_of, table, watch
from mfrec.data.disk.prepared import open_prepared
from mfrec.data.hold.coo import in_memory


def run():
    with tempfile.TemporaryDirectory() as folder:
        watch(*MFREC, "synth", "--shape", "yahoo", "--out", text := f"{folder}/r.csv")
        preparing = watch(*MFREC, "prepare", text, "--out", prepared := f"{folder}/prepared")
        os.remove(text)
        opening = watch(*MFREC, "inspect", prepared)
        flags = "--precision", "fp16", "--epochs", 3, "--threads", THREADS, "--backend", "cpu", "--out", f"{folder}/m"
        training = watch(*MFREC, "train", prepared, *flags, "--json")
        steps = {"`prepare`, from CSV": preparing, "`inspect`": opening, "`train --epochs 3 --out`": training}
        rows = [[name, f"{own.seconds:.1f} s", f"{own.anonymous:,.0f} MB"] for name, own in steps.items()]
        yield "disk-memory", table(["Yahoo shape, k=128, fp16", "Time", "Peak memory that is not file cache"], rows)

        whole = open_prepared(prepared)
        stores = {
            "In memory": in_memory(whole),
            "On disk": whole,
            "On disk, with `--holdout`": whole.split(0.1, 0, "random")[0],
        }
        rates = race({name: rate_of(open_loop(own, precision="fp16"), 1) for name, own in stores.items()})
    rows = [[name, f"{rate:.1f}", f"{rate / rates['In memory']:.0%}"] for name, rate in rates.items()]
    yield "disk-rate", table(["Ratings", "Million updates a second", "Of the rate in memory"], rows)
