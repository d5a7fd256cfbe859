"""This module searches for settings with Optuna within a time budget, on splits of the training ratings."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from mfrec.api.model import evaluator_of
from mfrec.config import HARDWARE, MEASURE_SETTINGS
from mfrec.data.coo import Coo
from mfrec.errors import DivergenceError, require
from mfrec.io.ratings import Ratings, Source
from mfrec.methods import method_of
from mfrec.model.evaluation.metrics import baselines_of
from mfrec.runtime.clock import Clock
from mfrec.runtime.host import cpu_count
from mfrec.studies import Result
from mfrec.training.fit import Fit
from mfrec.training.goal import Request, open_to_train, read
from mfrec.training.run import in_host_memory, run_to_end
from mfrec.training.split import read_held_out
from mfrec.training.split import split as split_stage

if TYPE_CHECKING:
    from optuna.trial import Trial

Tried = dict[str, Any]
FinishedTrial = Any  # Optuna's FrozenTrial, whose type does not say that a completed one has a value
VALIDATION_SHARE = 0.1
MIN_VALIDATION = 30_000  # a small set is split several times to reach this many validation ratings
SEARCH_SHARE = 0.8  # of the budget. The rest checks the best trials on splits that the search has not seen.
FINALISTS = 3
STAGES = 5  # a run is cut into this many, and may be pruned at the end of the later ones


class OutOfTime(Exception):
    """The budget ended during a run."""


class Tuner:
    """Tunes the settings that the user left open. A score is the RMSE or minus the NDCG, so lower is better."""

    def __init__(self, ratings: Source, request: Request) -> None:
        self.optuna = require("optuna", "tune", "mfrec tune")
        self.store, request = open_to_train(ratings, request)
        settings, self.asked, self.reading, self.run, _ = request
        method = method_of(self.asked)
        self.given = {name: own for name, own in vars(self.asked).items() if None not in (own, settings.get(name))}
        # What every run gets. With the loss named, none of them looks at the data for its goal again.
        self.common = self.given | {"loss": self.asked.loss}
        self.common |= {name: getattr(self.run, name) for name in MEASURE_SETTINGS}
        self.common |= self.run.features | {"encoding": self.reading.encoding}
        self.common |= {"split": self.run.split} if self.run.split == "random" or "split" in method.run_settings else {}
        self.metric = self.run.metric(self.asked)
        self.validation, self._test = map(read_held_out(self.store, request).get, ("validation", "test"))
        self.split = method.split_for(self.store, self.run)
        self.one_split = self.validation is not None or self.split != "random"
        threads = self.asked.threads or cpu_count()
        self.default = method.settings_for(self.store, replace(self.asked, threads=threads), self.run)
        self.common |= {} if self.default.blend is None else {"blend": self.default.blend}
        self.space = method.tuning_space(self.asked, self.default)
        self._baselines_by_split: dict[Ratings, Result] = {}

    def _split(self, number: int) -> tuple[Ratings, Ratings]:
        if self.validation is None:
            train, held = self.store.split(VALIDATION_SHARE, self.asked.seed + 1000 + number, self.split)
        else:
            train, held = self.store, self.validation
        if isinstance(train, Coo):
            train = train.keeping_layouts()
        return Ratings(train), Ratings(held)

    def _start(self) -> Tried:
        """Return the default value of each setting that is searched."""
        return {name: getattr(self.default, name) for name in self.space if name not in self.given}

    def _suggest(self, trial: "Trial") -> Tried:
        def suggest(name: str, start: float) -> object:
            space = self.space[name]
            if isinstance(space, tuple):
                return trial.suggest_categorical(name, space)
            if isinstance(space, range):
                return trial.suggest_int(name, space[0], space[-1], log=True)
            return float(f"{trial.suggest_float(name, start / space, start * space, log=True):.4g}")

        return {name: suggest(name, start) for name, start in self._start().items()}

    def _score(
        self, settings: Tried, split: tuple[Ratings, Ratings], deadline: float, stage: Callable[[int, float], None]
    ) -> float:
        """Train with these settings on one split, and return the validation score.

        `stage` is called with the validation RMSE at each of the run's later stages, and may raise to prune the run.
        """
        watched = {"validation": split[1]} if self.metric == "rmse" else {}
        given: dict[str, Any] = self.common | settings | watched | {"keep_seen": not watched}
        request, clock = Request.of(given), Clock()
        with Fit(split_stage(read(split[0], request), request, clock), request, clock) as fit:
            epochs, scores = fit.config.epochs, []
            stages = {math.ceil(epochs * n / STAGES): n for n in range(3, STAGES + 1)}  # slow starters often win
            while record := fit.next_epoch():
                if time.monotonic() > deadline:
                    raise OutOfTime
                scores.append(record.get("validation_rmse", math.nan))
                if watched and record["epoch"] in stages:
                    stage(stages[record["epoch"]], scores[-1])
            if watched:
                return min(scores) if self.asked.patience else scores[-1]
            metrics = evaluator_of(in_host_memory(fit.final_model())).measure(split[1]._store, self.run)
            self._baselines_by_split.setdefault(split[1], baselines_of(metrics))
            return -(metrics.ndcg or 0)

    def _search(self, deadline: float, trials: int | None, log: Callable[[str], None]) -> list[FinishedTrial]:
        """Run trials, and return the completed and the pruned ones.

        The first is the default, which always completes.
        """
        optuna = self.optuna
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        count = 1 if self.one_split else min(3, math.ceil(MIN_VALIDATION / (VALIDATION_SHARE * len(self.store))))
        splits = [self._split(n) for n in range(count)]
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=self.asked.seed), pruner=optuna.pruners.MedianPruner()
        )
        study.enqueue_trial(self._start())
        best = math.inf
        for number in range(trials or 10**9):
            trial, scores = study.ask(), list[float]()
            trial.set_user_attr("settings", settings := self._suggest(trial))

            def stage(n: int, score: float, trial: "Trial" = trial, scores: list[float] = scores) -> None:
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
                    best, label = score, "" if number else " (default)"
                    log(f"trial {number + 1}: validation {self.metric} {abs(score):.4f}{label}")
        return [trial for trial in study.trials if trial.state.is_finished()]

    def _confirm(self, default: FinishedTrial, finalists: list[FinishedTrial], deadline: float) -> FinishedTrial:
        """Return the finalist that beats the default most clearly on new splits, or else the default.

        The best of many trials owes some of its lead to luck, so its lead in the search is not enough.
        """
        gains: dict[int, list[float]] = {n: [] for n in range(len(finalists))}
        with contextlib.suppress(OutOfTime):
            for number in range(0 if self.one_split else 20):
                if not gains:
                    break
                score = partial(self._score, split=self._split(100 + number), deadline=deadline, stage=lambda *_: None)
                baseline = score(default.user_attrs["settings"])
                for n in list(gains):
                    try:
                        gains[n].append(baseline - score(finalists[n].user_attrs["settings"]))
                    except DivergenceError:
                        del gains[n]
        leads = {n: statistics.fmean(g) - statistics.pstdev(g) / math.sqrt(len(g)) for n, g in gains.items() if g}
        if not leads:  # there was no time, or no other split
            return finalists[min(gains)] if gains else default
        return finalists[max(leads, key=leads.__getitem__)] if max(leads.values()) > 0 else default

    def tune(self, deadline: float, trials: int | None, log: Callable[[str], None]) -> Result:
        """Search until `deadline`, on the clock of time.monotonic, and return the best settings with their scores."""
        searching = (1 if self.one_split else SEARCH_SHARE) * (deadline - time.monotonic())
        ended = self._search(time.monotonic() + searching, trials if self._start() else 1, log)
        ranked = sorted((trial for trial in ended if trial.state.name == "COMPLETE"), key=lambda trial: trial.value)
        default, on_splits = ended[0], list(self._baselines_by_split.values())
        first = on_splits[0] if on_splits else {}
        baselines = {
            name: ndcg and statistics.fmean(b[name] for b in on_splits if name in b) for name, ndcg in first.items()
        }
        winner = self._confirm(default, [t for t in ranked[:FINALISTS] if t.value < default.value], deadline)
        portable = {name: value for name, value in self.given.items() if name not in HARDWARE}
        portable |= {"weights": self.reading.weights} if self.reading.weights else {}
        return {
            "config": portable | winner.user_attrs["settings"],
            f"validation_{self.metric}": abs(winner.value),
            f"default_validation_{self.metric}": abs(default.value),
            **({"validation_baselines": baselines} if baselines else {}),
            "trials": len(ended),
            "pruned": len(ended) - len(ranked),
        }

    def test(self, winner: Tried) -> Result:
        """Train the winner and the default on all training ratings, and return their scores on the test ratings."""
        if self._test is None:
            return {}
        winner = {name: value for name, value in winner.items() if name != "weights"}
        common = self.common | {"test": Ratings(self._test), "split": self.run.split}
        tuned, default = (run_to_end(Ratings(self.store), common | settings).report for settings in (winner, {}))
        found = {self.metric: tuned[self.metric], f"default_{self.metric}": default[self.metric]}
        return found | ({"baselines": tuned["baselines"]} if tuned["baselines"] else {})
