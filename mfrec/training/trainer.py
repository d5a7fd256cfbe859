"""The public `train` and `Trainer` take the stages of run.py one at a time."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Unpack

from mfrec.api.model import Model
from mfrec.config import Config, Reading, Run
from mfrec.errors import InputError, MfrecError
from mfrec.io.ratings import Source
from mfrec.keywords import TrainSettings
from mfrec.methods.loop import Record
from mfrec.runtime.clock import Clock
from mfrec.runtime.files import PathLike
from mfrec.runtime.interrupts import interruptible
from mfrec.signatures import showing
from mfrec.training.fit import Fit
from mfrec.training.goal import Request, choose_goal, read
from mfrec.training.run import evaluate, in_host_memory
from mfrec.training.split import split

_CLOSED = "it is closed"
Callback = Callable[[dict[str, Any]], object]


def check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function that takes an epoch's record, not {callback!r:.40}.")


class Trainer:
    """`train`, one epoch at a time. Iterating runs the epochs that are left, and yields a record for each.

        with Trainer(ratings, holdout=0.1) as trainer:
            for record in trainer:
                print(record["epoch"], record["test_rmse"])
            model = trainer.model()

    The arguments are those of `train`.
    """

    @showing(Config, Reading, Run)
    @interruptible
    def __init__(self, ratings: Source, *, config: PathLike | None = None, **settings: Unpack[TrainSettings]) -> None:
        """Read the ratings and prepare the run.

        ratings: Ratings, a path, a list of paths, a data frame, or a SciPy matrix.
        config: a YAML file of settings, which those that are given here override.
        """
        clock, request = Clock(), Request.from_user({**settings, "config": config})
        with clock.phase("read"):
            events = read(ratings, request)
            request = choose_goal(events, request)
        parts = split(events, request, clock)
        del events  # the parts have all ratings
        self._fit = Fit(parts, request, clock)
        self._model: Model | None = None  # cached until the next epoch. Its factors may still be on a cluster.
        self._stopped = ""  # why it cannot go on

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give back the backend's memory, device or workers."""
        self._stopped = _CLOSED
        self._fit.loop.close()

    @contextmanager
    def _working(self, if_stopped: str) -> Iterator[None]:
        """Refuse to start if the trainer has stopped, and mark it as stopped if this block does not finish.

        Interrupted work leaves the state half changed, so nothing may follow it.
        """
        if self._stopped:
            raise MfrecError(f"This trainer cannot go on: {self._stopped}.")
        self._stopped = if_stopped
        yield
        self._stopped = ""

    @property
    def config(self) -> dict[str, Any]:
        """The resolved settings."""
        return self._fit.config.to_dict()

    @property
    def history(self) -> list[Record]:
        """One record for each epoch so far."""
        return copy.deepcopy(self._fit.loop.history)

    def __iter__(self) -> Iterator[Record]:
        return self

    @interruptible
    def __next__(self) -> Record:
        with self._working("its last epoch did not end"):
            record = self._fit.next_epoch()
        if record is None:
            raise StopIteration
        self._model = None
        self._fit.save_checkpoint()
        return copy.deepcopy(record)

    def _current_model(self) -> Model:
        if self._model is None:
            ended = self._fit.loop.ended
            with self._working("it was stopped while it made its model" if ended else ""):
                self._model = self._fit.final_model() if ended else self._fit.snapshot()
        if self._stopped == _CLOSED:  # a cluster has let its workers go
            self._model = in_host_memory(self._model)
        return self._model

    @interruptible
    def model(self) -> Model:
        """The model as it stands; with patience, as it stood after the best epoch.

        Once the run has ended, it has also learnt any ratings that patience had set aside.
        """
        self._model = in_host_memory(self._current_model())
        return self._model

    @interruptible
    def save(self, path: PathLike) -> None:
        """As `model().save`, except that on Ray the workers write the factors, so this process need not hold them.

        path: the file to write.
        """
        self._current_model().save(path)

    @interruptible
    def report(self) -> dict[str, Any]:
        """The object that `mfrec train --json` prints, for the model as it stands."""
        return evaluate(self._fit, self._current_model()).report


@showing(Config, Reading, Run)
@interruptible
def train(
    ratings: Source,
    *,
    config: PathLike | None = None,
    callback: Callback | None = None,
    **settings: Unpack[TrainSettings],
) -> Model:
    """Train a model on all of the ratings. The settings are the flags of `mfrec train`, with underscores.

    ratings: Ratings, a path, a list of paths, a data frame, or a SciPy matrix.
    config: a YAML file of settings, which those that are given here override.
    callback: a function that is called with each epoch's record.
    """
    check_callback(callback)
    with Trainer(ratings, config=config, **settings) as trainer:
        for record in trainer:
            if callback:
                callback(record)
        return trainer.model()
