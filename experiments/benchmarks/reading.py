"""How reading text grows with the number of ratings."""

import tempfile

from benchmarks.common import MFREC, table, watch


def run():
    rows, spent = [], []
    with tempfile.TemporaryDirectory() as folder:
        for count in (10_000_000, 100_000_000):
            watch(*MFREC, "synth", "--shape", "netflix", "--ratings", count, "--out", path := f"{folder}/r.csv")
            middle = sorted(watch(*MFREC, "inspect", path) for _ in range(3))[1]
            spent.append(middle.seconds)
            rows.append([f"{count:,}", f"{middle.seconds:.1f}", f"{middle.peak * 1e6 / count:.1f}"])
    rows.append(["Ten times as many", f"{spent[1] / spent[0]:.1f} times", ""])
    yield "reading", table(["Ratings, synthetic CSV", "`mfrec inspect`, s", "Peak bytes a rating"], rows)
