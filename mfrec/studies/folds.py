"""Cross-validation."""

import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from mfrec.backends import check_runnable
from mfrec.config import METRICS, Config, Reading, Run, Study, sort_settings
from mfrec.data.hold.coo import in_memory
from mfrec.data.ratings import Ratings, need_for, open_store
from mfrec.errors import InputError
from mfrec.runtime.files import Paths
from mfrec.runtime.yamlfile import over_config
from mfrec.training.trainer import run_to_end


def fold_reports(ratings: Ratings | Paths, folds: int, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One run for each fold. Every rating is tested on exactly once."""
    config, reading, run = sort_settings(settings, Config, Reading, Run)
    if run.test is not None or run.holdout or run.checkpoint or run.split != "random":
        raise InputError(
            "--folds makes its own random splits, and takes no --test, --holdout, --split or --checkpoint."
        )
    check_runnable(config.resolved())
    coo = in_memory(open_store(ratings, reading, need_for(config.loss), threads=config.threads))
    if folds > len(coo):
        raise InputError(f"{len(coo)} rating(s) cannot make {folds} folds.")
    fold = np.resize(np.arange(folds, dtype=np.int16), len(coo))
    np.random.default_rng([config.seed, 7]).shuffle(fold)
    for n in range(folds):
        yield run_to_end(Ratings(coo.select(fold != n)), settings | {"test": Ratings(coo.select(fold == n))})


def summarize(reports: list[dict[str, Any]]) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    for name in filter(reports[0].__contains__, METRICS):
        values = [report[name] for report in reports]
        summary[name] = None if None in values else statistics.fmean(values)
        summary[f"{name}_std"] = None if None in values else statistics.stdev(values)
    return summary | {"folds": reports}


def cross_validate(ratings: Ratings | Paths, folds: int = 5, **settings: Any) -> dict[str, Any]:
    """What `mfrec train --folds K --json` prints: each metric's mean, its deviation, and the report of each fold."""
    return summarize(list(fold_reports(ratings, Study(folds=folds).folds or 5, over_config(settings))))
