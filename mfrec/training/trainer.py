"""A whole run: reading, splitting, the loop, checkpoints, the model and the report."""

import copy
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from mfrec.backends.base import check_supported
from mfrec.config import Config, Reading, Run, sort_settings
from mfrec.data.ratings import Ratings, need_for, open_store
from mfrec.data.readers import Paths
from mfrec.data.store import Store
from mfrec.errors import MfrecError
from mfrec.model.metrics import Metrics
from mfrec.model.model import Model
from mfrec.runtime.files import check_writable, remove_leftovers
from mfrec.runtime.host import cpu_count
from mfrec.training.checkpoint import Checkpoint
from mfrec.training.clock import Clock
from mfrec.training.finish import to_weights
from mfrec.training.loop import Loop, Record
from mfrec.training.memory import check_fits


class Trainer:
    """`train`, one epoch at a time. Iterating runs the epochs that are left, and yields a record for each.

    with Trainer(ratings, holdout=0.1) as trainer:
        for record in trainer:
            print(record["epoch"], record["test_rmse"])
        model = trainer.model()
    """

    def __init__(self, ratings: Ratings | Paths, **settings: Any) -> None:
        self._clock = Clock()
        self._asked, reading, self._run = sort_settings(settings, Config, Reading, Run)
        check_supported(self._asked.resolved())
        if self._run.checkpoint:
            check_writable(self._run.checkpoint)
            remove_leftovers(self._run.checkpoint)
        threads, need = self._asked.threads or cpu_count(), need_for(self._asked.loss)
        with self._clock.phase("read"):
            self._train = open_store(ratings, reading, need, self._run.split != "random", threads)
            self._held: dict[str, Store] = {}
            if self._run.test is not None:
                self._held["test"] = open_store(self._run.test, reading, need, threads=threads)
        with self._clock.phase("prepare"):
            if self._run.holdout:
                self._train, self._held["test"] = self._train.split(
                    self._run.holdout, self._asked.seed, self._run.split
                )
            asked = replace(self._asked, threads=threads)
            check_fits(self._train, asked)
            if self._run.resume and os.path.exists(self._run.checkpoint):
                self._loop = self._resume(asked)
            else:
                self._loop = Loop(self._train, asked.resolved(), self._held, self._clock)
        self._model: Model | None = None
        self._unfit = ""  # why the backend's state can no longer be used

    def _fingerprints(self) -> dict[str, str]:
        return {"train": self._train.fingerprint}

    def _resume(self, asked: Config) -> Loop:
        path = self._run.checkpoint
        saved = Checkpoint.load(path)
        config = saved.resumed_config(path, asked, self._fingerprints())
        loop = Loop(self._train, config, self._held, self._clock, lambda _, job, wide: saved.state_for(path, job, wide))
        loop.history, loop.policy.memory = saved.history, saved.policy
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
            states = {"last": loop.export()}
            saved = Checkpoint(
                asdict(self._asked), loop.config, self._fingerprints(), loop.history, loop.policy.memory, states
            )
            saved.save(self._run.checkpoint)
        return copy.deepcopy(record)

    def model(self) -> Model:
        """The model as it stands."""
        if self._model is None:
            self._check_fit()
            self._model = Model(to_weights(self._loop.export(), self._loop.job), self.config, self.history)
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
