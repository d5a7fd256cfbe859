"""This module cross-validates a model, on random folds or on folds that roll forward in time."""

import statistics
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from mfrec.config import LIST_METRICS, METRICS, Config, CutDate, Reading, Run, Study
from mfrec.data.coo import Coo, in_memory
from mfrec.errors import InputError, Message
from mfrec.io.ratings import Ratings, Source
from mfrec.keywords import TrainSettings
from mfrec.methods import method_of
from mfrec.runtime.files import PathLike
from mfrec.runtime.interrupts import interruptible
from mfrec.signatures import showing
from mfrec.studies import Result
from mfrec.training.goal import Request, open_to_train
from mfrec.training.run import run_to_end


def check_folds(run: Run) -> None:
    if isinstance(run.holdout, CutDate):
        raise InputError(Message("With {folds}, {holdout} is each fold's share of the ratings, and not a date."))
    if run.test is not None or run.checkpoint or run.split == "last" or (run.holdout and run.split != "time"):
        raise InputError(
            Message("{folds} makes its own splits, and takes no {test}, {checkpoint} or {split:last}."),
            Message("It takes {holdout} only with {split:time}."),
        )


def folds_of(coo: Coo, folds: int, run: Run, seed: int) -> Iterator[tuple[Coo, Coo]]:
    """Yield (train, test) for each fold. With random folds, every rating is tested on exactly once.

    By time the folds roll forward: each tests on a window of the newest ratings, and trains on all before it.
    """
    if folds + (run.split == "time") > len(coo):
        raise InputError(f"{len(coo)} rating(s) cannot make {folds} folds.")
    if run.split != "time":
        fold = np.resize(np.arange(folds, dtype=np.int16), len(coo))
        np.random.default_rng([seed, 7]).shuffle(fold)
        yield from ((coo.select(fold != n), coo.select(fold == n)) for n in range(folds))
        return
    coo.check_cut_by_time("time")
    window = max(1, round(run.holdout * len(coo))) if run.holdout else len(coo) // (folds + 1)
    if folds * window >= len(coo):
        raise InputError(f"{folds} folds that each hold out {run.holdout:g} leave nothing to train the first on.")
    place = np.empty(len(coo), np.int64)
    place[np.argsort(coo.columns.time, kind="stable")] = np.arange(len(coo))
    for start in range(len(coo) - folds * window, len(coo), window):
        yield coo.select(place < start), coo.select((place >= start) & (place < start + window))


def open_for_folds(source: Source, request: Request) -> tuple[Coo, Request]:
    """Return the ratings in memory, and the request with its goal chosen."""
    check_folds(request.run)
    ratings, request = open_to_train(source, request)
    method_of(request.asked).split_for(ratings, request.run)  # it may refuse the times
    return in_memory(ratings), request


def fold_reports(ratings: Coo, folds: int, request: Request) -> Iterator[Result]:
    """Train on each fold, and yield its report. The ratings and the request come from `open_for_folds`."""
    common = request.settings | {"holdout": None, "split": request.run.split or "random"}
    for train, test in folds_of(ratings, folds, request.run, request.asked.seed):
        yield run_to_end(Ratings(train), common | {"test": Ratings(test)}).report


def summarize(reports: list[Result]) -> Result:
    def mean(values: list[float]) -> float | None:
        return None if None in values else statistics.fmean(values)

    summary: Result = {}
    for name in filter(reports[0].__contains__, METRICS):
        values = [report[name] for report in reports]
        summary |= {name: mean(values), f"{name}_std": None if None in values else statistics.stdev(values)}
    if names := reports[0].get("baselines"):
        summary["baselines"] = {name: mean([report["baselines"].get(name) for report in reports]) for name in names}
    for kind in ("with_seen", "without_seen"):
        if all(report.get(kind) for report in reports):
            summary[kind] = {name: mean([report[kind][name] for report in reports]) for name in LIST_METRICS}
    return summary | {"folds": reports}


@showing(Config, Reading, Run)
@interruptible
def cross_validate(
    ratings: Source, folds: int = 5, *, config: PathLike | None = None, **settings: Unpack[TrainSettings]
) -> dict[str, Any]:
    """What `mfrec train --folds K --json` prints: each figure's mean and deviation, and the report of each fold.

    ratings, config: as in `train`.
    folds: the number of folds.
    """
    opened, request = open_for_folds(ratings, Request.from_user({**settings, "config": config}))
    return summarize(list(fold_reports(opened, Study(folds=folds).folds or 5, request)))
