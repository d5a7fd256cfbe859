"""What checksums cost: the time spent in them, as a share of a whole run from a prepared folder."""

import tempfile
import time
import zlib
from unittest import mock

import mfrec
from benchmarks.common import MFREC, THREADS, race, seconds, table, watch


def share_of(work):
    """Threads that verify at the same time are added up, so this is an upper bound."""
    crc32, spent = zlib.crc32, []

    def timed(*arguments):
        start = time.perf_counter()
        result = crc32(*arguments)
        spent.append(time.perf_counter() - start)
        return result

    with mock.patch.object(zlib, "crc32", timed):
        whole = seconds(work)
    return sum(spent) / whole


def run():
    with tempfile.TemporaryDirectory() as folder:
        watch(*MFREC, "synth", "--shape", "ml-10m", "--out", text := f"{folder}/r.csv")
        watch(*MFREC, "prepare", text, "--out", prepared := f"{folder}/prepared")

        def train(**settings):
            mfrec.train(prepared, threads=THREADS, **settings).save(f"{folder}/model")
            mfrec.load(f"{folder}/model")

        train()
        runs = {"Train, save and load": train, "With `--checkpoint`": lambda: train(checkpoint=f"{folder}/checkpoint")}
        shares = race({name: lambda work=work: share_of(work) for name, work in runs.items()})
    yield (
        "verifying",
        table(["ML-10M shape, prepared", "Time in checksums"], [[name, f"{own:.1%}"] for name, own in shares.items()]),
    )
