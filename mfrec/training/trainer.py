"""A whole run: reading, splitting, the loop, checkpoints, the model and the report."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

from mfrec.backends import check_runnable
from mfrec.config import Config, Reading, Run, sort_settings
from mfrec.data.hold.store import Store
from mfrec.data.ratings import Ratings, need_for, open_store
from mfrec.errors import InputError, MfrecError
from mfrec.model.metrics import Metrics
from mfrec.model.model import Model
from mfrec.model.weights import Weights
from mfrec.runtime.files import Paths
from mfrec.runtime.host import cpu_count
from mfrec.runtime.yamlfile import over_config
from mfrec.training.checkpoint import Checkpoint, claim
from mfrec.training.clock import Clock
from mfrec.training.finish import to_weights
from mfrec.training.loop import Loop, Record
from mfrec.training.memory import check_fits
from mfrec.training.pilot import resolve_for

PATIENCE_SHARE = 0.05  # of the training ratings, for patience without a validation file


class _Status(Enum):
    """A value says why a trainer in that state cannot go on."""

    READY = ""
    IN_EPOCH = "its last epoch did not end"
    CLOSED = "it is closed"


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
        self._check_settings()
        threads = self._asked.threads or cpu_count()
        with self._clock.phase("read"):
            self._train, self._held = self._read(ratings, reading, threads)
        with self._clock.phase("prepare"):
            self._hold_out()
            per_worker = max(1, threads // (self._asked.resolved().workers or 1))
            asked = replace(self._asked, threads=self._asked.threads or per_worker)
            check_fits(self._train, asked)
            resuming = self._run.resume and os.path.exists(self._run.checkpoint)
            self._loop = self._resume(asked) if resuming else self._begin(asked)
        self._model: Model | None = None
        self._status = _Status.READY

    def _check_settings(self) -> None:
        asked = self._asked
        check_runnable(asked.resolved())
        if self._run.validation is not None and not asked.objective.predicts_ratings:
            raise InputError(f"--validation gives an RMSE for each epoch, which --loss {asked.loss} does not have.")
        if self._run.checkpoint:
            claim(self._run.checkpoint)

    def _read(self, ratings: Ratings | Paths, reading: Reading, threads: int) -> tuple[Store, dict[str, Store]]:
        """The training ratings, and by name those that are only scored."""
        need, sources = need_for(self._asked.loss), {"validation": self._run.validation, "test": self._run.test}
        train = open_store(ratings, reading, need, self._run.split != "random", threads)
        given = {name: source for name, source in sources.items() if source is not None}
        return train, {name: open_store(source, reading, need, threads=threads) for name, source in given.items()}

    def _hold_out(self) -> None:
        run, seed = self._run, self._asked.seed
        if run.holdout:
            self._train, self._held["test"] = self._train.split(run.holdout, seed, run.split)
        if self._asked.patience and run.validation is None:
            self._train, self._held["validation"] = self._train.split(PATIENCE_SHARE, seed + 1, run.split)

    def _begin(self, asked: Config) -> Loop:
        return Loop(self._train, resolve_for(self._train, asked), self._held, self._clock)

    def _resume(self, asked: Config) -> Loop:
        path = self._run.checkpoint
        saved = Checkpoint.load(path)
        config = saved.resumed_config(path, asked, self._fingerprints())
        loop = Loop(
            self._train, config, self._held, self._clock, lambda _, job, in_fp32: saved.state_for(path, job, in_fp32)
        )
        loop.go_on_from(saved.history, saved.policy, saved.states.get("best"))
        return loop

    def _finish(self, weights: Weights) -> Model:
        return Model(weights, self.config, self.history)

    def _fingerprints(self) -> dict[str, str]:
        steering = {"train": self._train} | ({"validation": self._held["validation"]} if self._asked.patience else {})
        return {name: store.fingerprint for name, store in steering.items()}

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give back the backend's memory, device or workers."""
        if self._status is not _Status.CLOSED:
            self._status = _Status.CLOSED
            self._loop.backend.close()

    def _check_ready(self) -> None:
        if self._status is not _Status.READY:
            raise MfrecError(f"This trainer cannot go on: {self._status.value}.")

    @property
    def config(self) -> dict[str, Any]:
        """The resolved settings."""
        return replace(self._loop.config, backend=self._loop.backend.name).to_dict()

    @property
    def history(self) -> list[Record]:
        return copy.deepcopy(self._loop.history)

    def __iter__(self) -> Iterator[Record]:
        return self

    def __next__(self) -> Record:
        self._check_ready()
        loop = self._loop
        self._status = _Status.IN_EPOCH
        record = next(loop.epochs(), None)
        self._status = _Status.READY
        if record is None:
            raise StopIteration
        self._model = None
        if self._run.checkpoint:
            states = loop.checkpoint_states()
            saved = Checkpoint(self._asked, loop.config, self._fingerprints(), loop.history, loop.policy.memory, states)
            saved.save(self._run.checkpoint)
        return copy.deepcopy(record)

    def model(self) -> Model:
        """The model as it stands; with patience, as it stood after the best epoch."""
        if self._model is None:
            self._check_ready()
            self._model = self._finish(to_weights(self._loop.kept_state(), self._loop.job))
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
            "updates_per_second": len(self._train) * loop.epochs_done / training if training else None,
            "factor_bytes": loop.history[-1]["factor_bytes"] if loop.history else None,
            "kept_epoch": loop.kept_epoch,
            "backend": loop.backend.name,
            "device": loop.backend.device,
            "config": self.config,
            "history": self.history,
        }


class Overview(NamedTuple):
    """What the command line tells of a run before it ends."""

    data: dict[str, float]  # as Ratings.describe gives it
    held_out: dict[str, int]  # the numbers of validation and test ratings
    device: str
    kept_epoch: int


def overview(trainer: Trainer) -> Overview:
    held_out = {name: len(store) for name, store in trainer._held.items()}
    return Overview(trainer._train.describe(), held_out, trainer._loop.backend.device, trainer._loop.kept_epoch)


@contextmanager
def finished(trainer: Trainer) -> Iterator[Trainer]:
    """The trainer after its last epoch. It is closed afterwards."""
    with trainer:
        for _ in trainer:
            pass
        yield trainer


def train(ratings: Ratings | Paths, **settings: Any) -> Model:
    """Train on all of `ratings`. The settings are the flags of `mfrec train`, with underscores."""
    with finished(Trainer(ratings, **settings)) as trainer:
        return trainer.model()


def run_to_end(ratings: Ratings, settings: dict[str, Any]) -> dict[str, Any]:
    """The report of a whole run."""
    with finished(Trainer(ratings, **settings)) as trainer:
        return trainer.report()
