"""Cross-validation."""

import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from mfrec.backends import check_runnable
from mfrec.config import METRICS, Config, Reading, Run, Study, sort_settings
from mfrec.data.hold.coo import Coo, in_memory
from mfrec.data.ratings import Ratings, Source, need_to_train, open_store
from mfrec.errors import InputError
from mfrec.runtime.interrupts import interruptible
from mfrec.runtime.yamlfile import over_config
from mfrec.training.goal import with_goal
from mfrec.training.trainer import run_to_end


def check_folds(run: Run) -> None:
    if run.test is not None or run.checkpoint or run.split == "last" or (run.holdout and run.split != "time"):
        raise InputError(
            "--folds makes its own splits, and takes no --test, --checkpoint or --split last; "
            "and --holdout only with --split time."
        )


def folds_of(coo: Coo, folds: int, run: Run, seed: int) -> Iterator[tuple[Coo, Coo]]:
    """(train, test) for each fold. At random, every rating is tested on exactly once.

    By time the folds roll forward: each tests on a window of the newest ratings, and trains on all before it.
    """
    if folds + (run.split == "time") > len(coo):
        raise InputError(f"{len(coo)} rating(s) cannot make {folds} folds.")
    if run.split != "time":
        fold = np.resize(np.arange(folds, dtype=np.int16), len(coo))
        np.random.default_rng([seed, 7]).shuffle(fold)
        yield from ((coo.select(fold != n), coo.select(fold == n)) for n in range(folds))
        return
    coo.need_times("--split time")
    window = max(1, round(run.holdout * len(coo))) if run.holdout else len(coo) // (folds + 1)
    if folds * window >= len(coo):
        raise InputError(f"{folds} folds that each hold out {run.holdout:g} leave nothing to train the first on.")
    place = np.empty(len(coo), np.int64)
    place[np.argsort(coo.columns.time, kind="stable")] = np.arange(len(coo))
    for start in range(len(coo) - folds * window, len(coo), window):
        yield coo.select(place < start), coo.select((place >= start) & (place < start + window))


def open_for_folds(ratings: Source, settings: dict[str, Any]) -> tuple[Ratings, dict[str, Any]]:
    """The ratings in memory, and the settings with the goal that they lead to."""
    config, reading, run = sort_settings(settings, Config, Reading, Run)
    check_folds(run)
    check_runnable(config.resolved())
    store = open_store(ratings, reading, need_to_train(settings), run.needs_times(config), config.threads)
    settings = with_goal(store, settings)
    if sort_settings(settings, Config, Reading, Run)[0].goal == "lists" and run.split != "random":
        store.check_times_were_read("give --split random")
    return Ratings(in_memory(store)), settings


def fold_reports(ratings: Ratings, folds: int, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One run for each fold, on what `open_for_folds` gave."""
    config, reading, run = sort_settings(settings, Config, Reading, Run)
    own = settings | {"holdout": None, "split": run.split or "random"}
    for train, test in folds_of(in_memory(open_store(ratings, reading)), folds, run, config.seed):
        yield run_to_end(Ratings(train), own | {"test": Ratings(test)})


def summarize(reports: list[dict[str, Any]]) -> dict[str, Any]:
    def mean(values: list[Any]) -> float | None:
        return None if None in values else statistics.fmean(values)

    summary: dict[str, Any] = {}
    for name in filter(reports[0].__contains__, METRICS):
        values = [report[name] for report in reports]
        summary |= {name: mean(values), f"{name}_std": None if None in values else statistics.stdev(values)}
    if names := reports[0].get("baselines"):
        summary["baselines"] = {name: mean([report["baselines"][name] for report in reports]) for name in names}
    return summary | {"folds": reports}


@interruptible
def cross_validate(ratings: Source, folds: int = 5, **settings: Any) -> dict[str, Any]:
    """What `mfrec train --folds K --json` prints: each metric's mean, its deviation, and the report of each fold."""
    folds = Study(folds=folds).folds or 5
    opened, settings = open_for_folds(ratings, over_config(settings))
    return summarize(list(fold_reports(opened, folds, settings)))
