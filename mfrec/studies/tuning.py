"""A search for settings within a time budget, on slices of the training ratings."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

from mfrec.backends import check_runnable
from mfrec.config import (
    AUDIENCE_FACTORS,
    HARDWARE,
    Config,
    Reading,
    Run,
    sort_settings,
    with_first_names,
    with_present_names,
)
from mfrec.data.hold.coo import Coo
from mfrec.data.hold.store import Store
from mfrec.data.ratings import Ratings, need_for, open_store
from mfrec.errors import DivergenceError, require
from mfrec.runtime.files import Paths
from mfrec.training.pilot import resolve_for
from mfrec.training.trainer import Trainer, run_to_end

Settings = dict[str, Any]
VALIDATION_SHARE = 0.1
ENOUGH = 30_000  # validation ratings: a small set is split several times to reach this many
SEARCH_SHARE = 0.8  # of the budget. The rest checks the best trials on splits that the search has not seen.
FINALISTS = 3
STAGES = 5  # of a run, at which it may be pruned
REACH = {"lr": 4, "reg": 5, "reg_count": 5, "init_std": 5}  # how many times above and below the default is searched


class OutOfTime(Exception):
    pass


class Tuner:
    """Settings that the user gave stay fixed. Scores are lower for better: the RMSE, or minus the NDCG."""

    def __init__(self, ratings: Ratings | Paths, settings: Settings) -> None:
        self.optuna = require("optuna", "tune", "mfrec tune")
        self.asked, self.reading, self.run = sort_settings(settings, Config, Reading, Run)
        check_runnable(self.asked.resolved())
        self.given = {f.name: getattr(self.asked, f.name) for f in fields(Config) if settings.get(f.name) is not None}
        self.metric = self.asked.objective.metric
        self.store = self._open(ratings, self.run.split != "random")
        self.validation = None if self.run.validation is None else self._open(self.run.validation)
        self._test = None if self.run.test is None else self._open(self.run.test)
        self.one_split = self.validation is not None or self.run.split != "random"
        self.default = resolve_for(self.store, self.asked)

    def _open(self, source: Ratings | Paths, times: bool = False) -> Store:
        return open_store(source, self.reading, need_for(self.asked.loss), times, self.asked.threads)

    def _split(self, number: int) -> tuple[Ratings, Ratings]:
        if self.validation is None:
            train, held = self.store.split(VALIDATION_SHARE, self.asked.seed + 1000 + number, self.run.split)
        else:
            train, held = self.store, self.validation
        if isinstance(train, Coo):
            train = train.keeping_layouts()
        return Ratings(train), Ratings(held)

    def _start(self) -> Settings:
        """The searched settings, as the default has them."""
        names = [*REACH, "epochs", "factors"] + ["audience_factors"] * self.default.audience_factors
        return {name: getattr(self.default, name) for name in names if name not in self.given}

    def _suggest(self, trial: Any) -> Settings:
        def suggest(name: str, usual: Any) -> Any:
            if name in REACH:
                return float(f"{trial.suggest_float(name, usual / REACH[name], usual * REACH[name], log=True):.4g}")
            if name == "epochs":
                return trial.suggest_int(name, 10, 60, log=True)
            return trial.suggest_categorical(
                name, [True, False] if name == "audience_factors" else [3 * AUDIENCE_FACTORS, 128, 256]
            )

        return {name: suggest(name, usual) for name, usual in self._start().items()}

    def _score(
        self, settings: Settings, split: tuple[Ratings, Ratings], deadline: float, stage: Callable[[int, float], None]
    ) -> float:
        """`stage` hears the validation RMSE at each of the run's later stages, and may raise to end it."""
        watched = {"validation": split[1]} if self.metric == "rmse" else {}
        with Trainer(split[0], **self.given | settings | watched | {"keep_seen": not watched}) as trainer:
            epochs, scores = trainer.config["epochs"], []
            stages = {math.ceil(epochs * n / STAGES): n for n in range(3, STAGES + 1)}  # slow starters often win
            for record in trainer:
                if time.monotonic() > deadline:
                    raise OutOfTime
                scores.append(record.get("validation_rmse", math.nan))
                if watched and record["epoch"] in stages:
                    stage(stages[record["epoch"]], scores[-1])
            if watched:
                return min(scores) if self.asked.patience else scores[-1]
            return -(trainer.model().evaluate(split[1]).ndcg or 0)

    def _search(self, deadline: float, trials: int | None, tell: Callable[[str], None]) -> tuple[list[Any], list[Any]]:
        """All trials, and the finished ones from the best down. The first is the default, which always ends."""
        optuna = self.optuna
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        count = 1 if self.one_split else min(3, math.ceil(ENOUGH / (VALIDATION_SHARE * len(self.store))))
        splits = [self._split(n) for n in range(count)]
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=self.asked.seed), pruner=optuna.pruners.MedianPruner()
        )
        study.enqueue_trial(self._start())
        best = math.inf
        for number in range(trials or 10**9):
            trial, scores = study.ask(), list[float]()
            trial.set_user_attr("settings", settings := self._suggest(trial))

            def stage(n: int, score: float, trial: Any = trial, scores: list[float] = scores) -> None:
                trial.report(sum(scores) + score, len(scores) * STAGES + n)
                if trial.should_prune():
                    raise optuna.TrialPruned

            try:
                for split in splits:
                    scores.append(self._score(settings, split, deadline if number else math.inf, stage))
            except OutOfTime:
                break
            except optuna.TrialPruned:
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            except DivergenceError:
                if not number:
                    raise
                study.tell(trial, math.inf)
            else:
                study.tell(trial, score := statistics.fmean(scores))
                if score < best:
                    best = score
                    tell(
                        f"trial {number + 1}: validation {self.metric} {abs(score):.4f}{'' if number else ' (default)'}"
                    )
        ended = [trial for trial in study.trials if trial.state.is_finished()]
        return ended, sorted((t for t in ended if t.state.name == "COMPLETE"), key=lambda trial: trial.value)

    def _confirm(self, default: Any, finalists: list[Any], deadline: float) -> Any:
        """The best of many trials owes some of its lead to luck. It must also win on new splits, and clearly."""
        gains: dict[int, list[float]] = {n: [] for n in range(len(finalists))}
        with contextlib.suppress(OutOfTime):
            for number in range(0 if self.one_split else 20):
                if not gains:
                    break
                score = partial(self._score, split=self._split(100 + number), deadline=deadline, stage=lambda *_: None)
                usual = score(default.user_attrs["settings"])
                for n in list(gains):
                    try:
                        gains[n].append(usual - score(finalists[n].user_attrs["settings"]))
                    except DivergenceError:
                        del gains[n]
        leads = {n: statistics.fmean(g) - statistics.pstdev(g) / math.sqrt(len(g)) for n, g in gains.items() if g}
        if not leads:  # there was no time, or no other split
            return finalists[min(gains)] if gains else default
        return finalists[max(leads, key=leads.__getitem__)] if max(leads.values()) > 0 else default

    def tune(self, deadline: float, trials: int | None, tell: Callable[[str], None]) -> dict[str, Any]:
        """`deadline` is on time.monotonic's clock."""
        searching = (1 if self.one_split else SEARCH_SHARE) * (deadline - time.monotonic())
        ended, ranked = self._search(time.monotonic() + searching, trials if self._start() else 1, tell)
        default = ended[0]
        winner = self._confirm(default, [t for t in ranked[:FINALISTS] if t.value < default.value], deadline)
        portable = {name: value for name, value in self.given.items() if name not in HARDWARE}
        return {
            "config": with_first_names(portable | winner.user_attrs["settings"]),
            f"validation_{self.metric}": abs(winner.value),
            f"default_validation_{self.metric}": abs(default.value),
            "trials": len(ended),
            "pruned": len(ended) - len(ranked),
        }

    def test(self, winner: Settings) -> dict[str, Any]:
        """Once the search is over: the winner and the default, trained on all ratings and scored on the test ones."""
        if self._test is None:
            return {}
        common = self.given | {"test": Ratings(self._test)}
        runs = {self.metric: common | with_present_names(winner), f"default_{self.metric}": common}
        return {name: run_to_end(Ratings(self.store), settings)[self.metric] for name, settings in runs.items()}
