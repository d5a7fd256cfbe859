"""The comparison of the MASCOT paper on ml-1m, by its ready experiment. It also renews the manual's figure."""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.common import CONFIGS, MFREC, table, watch


def promoted_ranks(runs):
    """The mean rank of mascot's promoted groups among all of their side, from 0 for the fewest ratings to 1."""
    for side in ("users", "items"):
        checks = [record for run in runs for record in run["history"] if "promoted" in record]
        ranks = [group / (len(own["statistic"][side]) - 1) for own in checks for group in own["promoted"][side]]
        groups = len(runs) * len(checks[0]["statistic"][side])
        yield [side, f"{len(ranks) / groups:.0%}", f"{statistics.fmean(ranks):.2f}" if ranks else ""]


def run(folder):
    files = Path(folder, "ml-1m/train.tsv"), "--test", Path(folder, "ml-1m/test.tsv")
    with tempfile.TemporaryDirectory() as out:
        watch(*MFREC, "experiment", CONFIGS / "paper.yaml", *files, "--out", out)
        results = pd.read_csv(Path(out, "results.csv"))
        runs = [json.loads(path.read_text()) for path in Path(out, "runs").iterdir()]
        if "--write" in sys.argv:
            shutil.copy(Path(out, "figures/1-rmse-by-epoch.svg"), CONFIGS.parent / "docs/rmse-by-epoch.svg")
    rows, fp32 = [], results.query("variant == 'fp32'").rmse.median()
    for name, own in results.groupby("variant", sort=False):
        shares = [f"{share:.0%}" for share in own.fp32_share]
        seeds = ", ".join(f"{rmse:.4f}" for rmse in own.rmse)
        rows.append(
            [name, seeds, f"{own.rmse.median() - fp32:+z.4f}", ", ".join(shares[: 1 if len({*shares}) == 1 else None])]
        )
    yield (
        "paper",
        table(["Precision", "Test RMSE of each seed", "Median, less that of fp32", "Rows in fp32 at the end"], rows),
    )
    header = ["Groups of", "Promoted by `mascot`", "Their mean rank by number of ratings, from 0 to 1"]
    yield "promoted", table(header, list(promoted_ranks([run for run in runs if run["variant"] == "mascot"])))
