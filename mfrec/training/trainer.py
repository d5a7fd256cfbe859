"""A whole run: reading, splitting, the loop, checkpoints, the model and the report."""

import copy
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from mfrec.backends import check_runnable
from mfrec.config import Config, Reading, Run, sort_settings
from mfrec.data.ratings import Ratings, need_for, open_store
from mfrec.data.readers import Paths
from mfrec.data.store import Store
from mfrec.errors import InputError, MfrecError
from mfrec.model.metrics import Metrics
from mfrec.model.model import Model
from mfrec.runtime.host import cpu_count
from mfrec.runtime.yamlfile import over_config
from mfrec.training.checkpoint import Checkpoint, claim
from mfrec.training.clock import Clock
from mfrec.training.finish import to_weights
from mfrec.training.loop import Loop, Record
from mfrec.training.memory import check_fits
from mfrec.training.pilot import resolve_for

PATIENCE_SHARE = 0.05  # of the training ratings, for patience without a validation file


class Trainer:
    """`train`, one epoch at a time. Iterating runs the epochs that are left, and yields a record for each.

    with Trainer(ratings, holdout=0.1) as trainer:
        for record in trainer:
            print(record["epoch"], record["test_rmse"])
        model = trainer.model()
    """

    def __init__(self, ratings: Ratings | Paths, **settings: Any) -> None:
        self._clock = Clock()
        self._asked, reading, self._run = sort_settings(over_config(settings), Config, Reading, Run)
        check_runnable(self._asked.resolved())
        if self._run.validation is not None and not self._asked.objective.predicts_ratings:
            raise InputError(
                f"--validation gives an RMSE for each epoch, which --loss {self._asked.loss} does not have."
            )
        if self._run.checkpoint:
            claim(self._run.checkpoint)
        threads, need = self._asked.threads or cpu_count(), need_for(self._asked.loss)
        with self._clock.phase("read"):
            self._train = open_store(ratings, reading, need, self._run.split != "random", threads)
            self._held: dict[str, Store] = {}
            for name in ("validation", "test"):
                if (source := getattr(self._run, name)) is not None:
                    self._held[name] = open_store(source, reading, need, threads=threads)
        with self._clock.phase("prepare"):
            if self._run.holdout:
                self._train, self._held["test"] = self._train.split(
                    self._run.holdout, self._asked.seed, self._run.split
                )
            if self._asked.patience and self._run.validation is None:
                self._train, self._held["validation"] = self._train.split(
                    PATIENCE_SHARE, self._asked.seed + 1, self._run.split
                )
            shared = max(1, threads // (self._asked.resolved().workers or 1))
            asked = replace(self._asked, threads=self._asked.threads or shared)
            check_fits(self._train, asked)
            if self._run.resume and os.path.exists(self._run.checkpoint):
                self._loop = self._resume(asked)
            else:
                self._loop = Loop(self._train, resolve_for(self._train, asked), self._held, self._clock)
        self._model: Model | None = None
        self._unfit = ""  # why the backend's state can no longer be used

    def _fingerprints(self) -> dict[str, str]:
        steering = {"train": self._train} | ({"validation": self._held["validation"]} if self._asked.patience else {})
        return {name: store.fingerprint for name, store in steering.items()}

    def _resume(self, asked: Config) -> Loop:
        path = self._run.checkpoint
        saved = Checkpoint.load(path)
        config = saved.resumed_config(path, asked, self._fingerprints())
        loop = Loop(self._train, config, self._held, self._clock, lambda _, job, wide: saved.state_for(path, job, wide))
        loop.history, loop.policy.memory, loop.best = saved.history, saved.policy, saved.states.get("best")
        return loop

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give back the backend's memory, device or workers."""
        if self._unfit != "it is closed":
            self._unfit = "it is closed"
            self._loop.backend.close()

    def _check_fit(self) -> None:
        if self._unfit:
            raise MfrecError(f"This trainer cannot go on: {self._unfit}.")

    @property
    def config(self) -> dict[str, Any]:
        """The resolved settings."""
        return asdict(replace(self._loop.config, backend=self._loop.backend.name))

    @property
    def history(self) -> list[Record]:
        return copy.deepcopy(self._loop.history)

    def __iter__(self) -> Iterator[Record]:
        return self

    def __next__(self) -> Record:
        self._check_fit()
        loop = self._loop
        self._unfit = "its last epoch did not end"
        record = next(loop.epochs(), None)
        self._unfit = ""
        if record is None:
            raise StopIteration
        self._model = None
        if self._run.checkpoint:
            states = loop.checkpoint_states()
            saved = Checkpoint(
                asdict(self._asked), loop.config, self._fingerprints(), loop.history, loop.policy.memory, states
            )
            saved.save(self._run.checkpoint)
        return copy.deepcopy(record)

    def model(self) -> Model:
        """The model as it stands; with patience, as it stood after the best epoch."""
        if self._model is None:
            self._check_fit()
            self._model = Model(to_weights(self._loop.kept_state(), self._loop.job), self.config, self.history)
        return self._model

    def report(self) -> dict[str, Any]:
        """The object that `mfrec train --json` prints, for the model as it stands."""
        loop, model = self._loop, self.model()
        with self._clock.phase("evaluate"):
            test = self._held.get("test")
            metrics = Metrics() if test is None else model.evaluate(Ratings(test))
        training = sum(record["seconds"] for record in loop.history)
        return {
            **metrics.to_dict(),
            "data": self._train.describe(),
            "seconds": self._clock.seconds(),
            "updates_per_second": len(self._train) * len(loop.history) / training if training else None,
            "factor_bytes": loop.history[-1]["factor_bytes"] if loop.history else None,
            "kept_epoch": loop.kept_epoch(),
            "backend": loop.backend.name,
            "device": loop.backend.device,
            "config": self.config,
            "history": self.history,
        }


def train(ratings: Ratings | Paths, **settings: Any) -> Model:
    """Train on all of `ratings`. The settings are the flags of `mfrec train`, with underscores."""
    with Trainer(ratings, **settings) as trainer:
        for _ in trainer:
            pass
        return trainer.model()


def run_to_end(ratings: Ratings, settings: dict[str, Any]) -> dict[str, Any]:
    """The report of a whole run."""
    with Trainer(ratings, **settings) as trainer:
        for _ in trainer:
            pass
        return trainer.report()
