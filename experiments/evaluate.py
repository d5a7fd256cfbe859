"""Score a config on every train/test split under a folder.

    python experiments/evaluate.py FOLDER [--config FILE] [--seeds N] [--set key=value ...]

Each subfolder holds train.* and test.*. With --validate the test files stay unread, and a tenth of each training
file is scored instead: that is the mode in which to choose settings.
"""

import argparse
import statistics
from pathlib import Path

import mfrec
from mfrec.runtime.yamlfile import read_yaml


def splits(folder):
    """(name, training file, test file) for each split."""
    trains = sorted(Path(folder).glob("*/train.*"))
    if not trains:
        raise SystemExit(f"{folder} has no subfolder with train.* and test.* files.")
    return [(path.parent.name, path, path.with_stem("test")) for path in trains]


def run(train, test, **settings):
    with mfrec.Trainer(train, test=test, **settings) as trainer:
        list(trainer)
        return trainer.report()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--config")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", nargs="*", metavar="NAME")
    parser.add_argument("--validate", action="store_true")
    args = parser.parse_args()
    settings = (read_yaml(args.config) if args.config else {}) | dict(pair.split("=", 1) for pair in args.set)
    print(
        "| Set | RMSE, median | Lowest | Highest | Seconds, prepare + train | Rows in fp32 |\n|---|---|---|---|---|---|"
    )
    for name, train_file, test_file in splits(args.folder):
        if args.only and name not in args.only:
            continue
        train = mfrec.read_ratings(train_file)
        train, test = train.split(0.1) if args.validate else (train, mfrec.read_ratings(test_file))
        reports = [run(train, test, **settings | {"seed": seed}) for seed in range(args.seeds)]
        rmse = [report["rmse"] for report in reports]
        seconds = statistics.median(report["seconds"]["prepare"] + report["seconds"]["train"] for report in reports)
        share = statistics.median(report["history"][-1]["fp32_share"] for report in reports)
        errors = " | ".join(f"{pick(rmse):.4f}" for pick in (statistics.median, min, max))
        print(f"| {name} | {errors} | {seconds:.3f} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
