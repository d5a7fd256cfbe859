"""A whole run: reading, splitting, the loop, checkpoints, the model and the report."""

import copy
import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple, Unpack

from mfrec.backends.base import State
from mfrec.config import DEFAULT_HOLDOUT, Config, Reading, Run, sort_settings
from mfrec.data.hold.coo import in_memory
from mfrec.data.hold.outliers import clip_outliers, find_outliers, should_clip
from mfrec.data.hold.rejoined import Rejoined
from mfrec.data.hold.splits import LAST_ROWS
from mfrec.data.hold.store import Repeats, Store
from mfrec.data.ratings import Ratings, Source, open_held_out
from mfrec.data.read.doubts import check_no_code
from mfrec.data.read.gather import resolved
from mfrec.errors import MfrecError, Text
from mfrec.fitting.clock import Clock
from mfrec.fitting.features import features_for
from mfrec.fitting.loop import Loop, Record
from mfrec.keywords import TrainSettings
from mfrec.methods import method_of
from mfrec.model.evaluation.evaluator import Evaluator
from mfrec.model.evaluation.metrics import Metrics, baselines_of, warn_if_worse_than_mean, with_baselines
from mfrec.model.model import Model, weights_of
from mfrec.model.weights import Weights
from mfrec.runtime import outputs
from mfrec.runtime.files import PathLike, check_writable
from mfrec.runtime.host import check_memory, cpu_count, using_threads
from mfrec.runtime.interrupts import interruptible
from mfrec.runtime.yamlfile import over_config
from mfrec.signatures import showing
from mfrec.training.checkpoint import CHECKPOINT, Checkpoint, claim, version_at_start
from mfrec.training.goal import open_to_train
from mfrec.training.idle import warn_of_idle_settings
from mfrec.training.measures import simpler_models, validation_ndcg, with_popularity
from mfrec.training.memory import check_fits

PATIENCE_SHARE = 0.05  # of the training ratings, for patience without a validation file


class _Status(Enum):
    """A value says why a trainer in that state cannot go on."""

    READY = ""
    IN_EPOCH = "its last epoch did not end"
    IN_FINISH = "it was stopped while it made its model"
    CLOSED = "it is closed"


class Trainer:
    """`train`, one epoch at a time. Iterating runs the epochs that are left, and yields a record for each.

        with Trainer(ratings, holdout=0.1) as trainer:
            for record in trainer:
                print(record["epoch"], record["test_rmse"])
            model = trainer.model()

    The arguments are those of `train`.
    """

    _tests_by_default = False
    _warns_of_idle_settings = True

    @showing(Config, Reading, Run)
    @interruptible
    def __init__(self, ratings: Source, *, config: PathLike | None = None, **settings: Unpack[TrainSettings]) -> None:
        """Read the ratings and prepare the run.

        ratings: Ratings, a path, a list of paths, a data frame, or a SciPy matrix.
        config: a YAML file of settings, which those that are given here override.
        """
        self._clock, merged = Clock(), over_config(given := {**settings, "config": config})
        self._asked, reading, self._run = sort_settings(merged, Config, Reading, Run)
        if self._run.checkpoint:
            check_writable(self._run.checkpoint, outputs.CHECKPOINT)
        self._threads = threads = self._asked.threads or cpu_count()
        with self._clock.phase("read"):
            self._began = version_at_start(self._run.checkpoint) if self._run.resume else CHECKPOINT.version
            self._train, _, self._asked = open_to_train(ratings, merged, newest_wins=self._began >= 4)
            self._method, self._held = method_of(self._asked), self._read_held_out(reading, threads)
        if self._warns_of_idle_settings:
            warn_of_idle_settings(given, self._asked)
        with self._clock.phase("prepare"), using_threads(threads):
            self._source = self._train.fingerprint if self._run.checkpoint else None
            self._hold_out()
            self._features = features_for(self._train, self._run, reading.encoding)
            per_worker = max(1, threads // (self._asked.resolved().workers or 1))
            asked = replace(self._asked, threads=self._asked.threads or per_worker)
            check_fits(self._train, self._method.sized(self._train, asked))
            resuming = self._run.resume and os.path.exists(path := self._run.checkpoint) and os.path.getsize(path)
            self._loop = self._resume(asked) if resuming else self._begin(asked)
        with self._clock.phase("evaluate"):
            self._baselines = simpler_models(self._train, self._held.get("test"), self._loop)
        self._model: Model | None = None
        self._status = _Status.READY

    def _read_held_out(self, reading: Reading, threads: int) -> dict[str, Store]:
        sources = {"validation": self._run.validation, "test": self._run.test}
        given = {name: source for name, source in sources.items() if source is not None}
        weights = self._train.origin.event_weights
        opened = {name: open_held_out(source, reading, self._asked, threads, weights) for name, source in given.items()}
        for name, store in opened.items():
            check_no_code(store, f"{name} ratings", (self._train.summary.low, self._train.summary.high))
        return {name: store.spelled_as(self._train.ids) for name, store in opened.items()}

    def _hold_out(self) -> None:
        run, seed = self._run, self._asked.seed
        self._split = by = self._method.split_for(self._train, run)
        if self._began < 5:
            by = {"last": LAST_ROWS if run.split else "time"}.get(by, by)
            if self._train.has_repeats:
                self._train = resolved(in_memory(self._train), Reading(), newest_wins=self._began >= 4)
            self._train = self._train.with_origin(self._train.origin._replace(repeats=Repeats.CHOSEN))
        self._spare: list[Store] = []  # ratings that the user did not ask to leave out of the model
        whole = self._train
        if run.holdout:
            self._train, self._held["test"] = self._train.split(run.holdout, seed, by)
            self._spare += [self._held["test"]] * self._tests_by_default
            whole = whole if self._tests_by_default else self._train
        # In memory, all that the model is to know is put together again later, so that it is not held twice meanwhile.
        self._whole_on_disk = whole if whole.on_disk else None
        if self._asked.patience and run.validation is None:
            self._train, self._held["validation"] = self._train.split(PATIENCE_SHARE, seed + 1, by)
            self._spare.append(self._held["validation"])
        self._unclipped = self._train
        self._train = clip_outliers(self._train) if should_clip(self._train, self._asked) else self._train

    def _begin(self, asked: Config) -> Loop:
        if self._run.checkpoint:
            claim(self._run.checkpoint, self._source, self._train.fingerprint)
        return self._open_loop(self._method.settings_for(self._train, asked, self._run))

    def _resume(self, asked: Config) -> Loop:
        path = self._run.checkpoint
        saved = Checkpoint.load(path, asked.backend == "ray")
        self._source = saved.ratings
        if saved.data.get("train") != self._train.fingerprint:  # releases differ in which outliers they clip
            variants = self._unclipped, clip_outliers(self._unclipped)
            self._train = next(
                (found for found in variants if found.fingerprint == saved.data.get("train")), self._train
            )
        config = saved.resumed_config(path, asked, self._fingerprints)
        loop = self._open_loop(config, functools.partial(saved.state_for, path))
        saved.restore(path, loop)
        return loop

    def _open_loop(self, config: Config, start: Callable[[Loop], State] | None = None) -> Loop:
        by_lists = self._ranks and "validation" in self._held
        self._finish = finish = self._method.finisher(self._train, config, self._run)
        measures = [functools.partial(validation_ndcg, self._held["validation"], self._run, finish)] if by_lists else []
        return self._method.loop(self._train, config, self._held, self._clock, start, measures, self._features)

    @property
    def _ranks(self) -> bool:
        """Whether this run is judged by its lists."""
        return self._run.metric(self._asked) == "ndcg"

    @functools.cached_property
    def _fingerprints(self) -> dict[str, str]:
        """Of all that steers training beside the config."""
        prints = {"train": self._train.fingerprint} | self._method.fingerprints(self._train, self._asked, self._run)
        prints |= {f"features {n}": side.fingerprint for n, side in enumerate(self._features) if side}
        if self._asked.patience:
            prints["validation"] = self._held["validation"].fingerprint
            measure = f"{self._run.top} {self._run.relevant}" + " with seen" * self._run.include_seen
            prints |= {"lists": measure} if self._ranks else {}
        return prints

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give back the backend's memory, device or workers."""
        self._status = _Status.CLOSED
        self._loop.close()

    def _check_ready(self) -> None:
        if self._status is not _Status.READY:
            raise MfrecError(f"This trainer cannot go on: {self._status.value}.")

    @property
    def _config(self) -> Config:
        return replace(self._loop.config, backend=self._loop.backend.name)

    @property
    def config(self) -> dict[str, Any]:
        """The resolved settings."""
        return self._config.to_dict()

    @property
    def history(self) -> list[Record]:
        """One record for each epoch so far."""
        return copy.deepcopy(self._loop.history)

    def __iter__(self) -> Iterator[Record]:
        return self

    @interruptible
    def __next__(self) -> Record:
        self._check_ready()
        loop = self._loop
        self._status = _Status.IN_EPOCH
        with using_threads(self._threads):
            record = next(loop.epochs(), None)
        self._status = _Status.READY
        if record is None:
            raise StopIteration
        self._model = None
        if self._run.checkpoint:
            memories = loop.policy.memory, loop.checkpoint_states(), loop.memory()
            source = self._source, self._began
            saved = Checkpoint(self._asked, loop.config, self._fingerprints, loop.history, *memories, *source)
            saved.save(self._run.checkpoint)
        return copy.deepcopy(record)

    def _model_in_place(self) -> Model:
        """Its factors may still be on a cluster, where they can be saved and predict."""
        if self._model is None:
            self._check_ready()
            loop = self._loop
            self._status = _Status.IN_FINISH if loop.ended else self._status
            if not loop.ended or (self._tests_by_default and self._ranks):
                self._model = self._model_of(loop.weights(loop.kept_state, loop.config.keep_seen), self._train)
            elif self._tests_by_default:
                self._model = self._model_of(loop.to_measure(), self._train)
            elif self._spare:
                self._model = self._completed()
            else:
                self._model = self._model_of(loop.weights(loop.final_state, loop.config.keep_seen), self._train)
            self._status = _Status.READY
        return self._model

    def _model_of(self, weights: Weights, ratings: Store) -> Model:
        with self._clock.phase("prepare"), using_threads(self._threads):
            weights = replace(self._finish(weights), trained_at=time.time())
        return Model(with_popularity(weights, ratings) if self._ranks else weights, self._config, self.history)

    def _completed(self) -> Model:
        with self._clock.phase("prepare"), using_threads(self._threads):
            whole: Store = self._whole_on_disk or Rejoined(self._unclipped, *self._spare)
            spare: Store = Rejoined(*self._spare)
            if should_clip(whole, self._asked) and (outliers := find_outliers(whole)):
                whole, spare = (ratings.clipped(outliers.low, outliers.high) for ratings in (whole, spare))
            weights = self._loop.completed(whole, spare)
        return self._model_of(weights, whole)

    @interruptible
    def model(self) -> Model:
        """The model as it stands; with patience, as it stood after the best epoch.

        Once the run has ended, it has also learnt any ratings that patience had set aside.
        """
        if (weights := weights_of(model := self._model_in_place())).tiled:
            size = sum(side.factors.nbytes for side in weights.sides)
            check_memory(size, "Trainer.save writes it from the cluster.")
            model = self._model = Model(weights.gathered(), self._config, model.history)
        return model

    @interruptible
    def save(self, path: PathLike) -> None:
        """As `model().save`, except that on Ray the workers write the factors, so this process need not hold them.

        path: the file to write.
        """
        (self.model() if self._status is _Status.CLOSED else self._model_in_place()).save(path)

    @interruptible
    def report(self) -> dict[str, Any]:
        """The object that `mfrec train --json` prints, for the model as it stands."""
        loop = self._loop
        model = self.model() if self._ranks or self._status is _Status.CLOSED else self._model_in_place()
        with self._clock.phase("evaluate"), using_threads(self._threads):
            test = self._held.get("test")
            evaluator = Evaluator(weights_of(model), loop.config, loop.backend.name)
            metrics = Metrics() if test is None else evaluator.measure(test, self._run)
            metrics = with_baselines(metrics, self._baselines) if self._baselines else metrics
        warn_if_worse_than_mean(metrics)
        training = sum(record["seconds"] for record in loop.history)
        return {
            **metrics.to_dict(),
            "baselines": baselines_of(metrics) | (metrics.baselines or {}) or None,
            "data": self._unclipped.describe(),
            "seconds": self._clock.seconds(),
            "updates_per_second": len(loop.job.ratings) * loop.epochs_done / training if training else None,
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
    split: str  # how ratings were held out
    metric: str  # that patience goes by
    features: list[str]  # the columns that are used, of users and of items
    choices: Text | None  # what the method has chosen
    has_repeats: bool
    reading: str  # which column got which role


def overview(trainer: Trainer) -> Overview:
    held_out = {name: len(store) for name, store in trainer._held.items()}
    train, loop, metric = trainer._train, trainer._loop, trainer._run.metric(trainer._asked)
    features = [*{column.name: None for side in loop.features if side for column in side.columns}]
    choices = trainer._method.choices_made(trainer._asked, loop.config, train.optional)
    run = loop.backend.device, loop.kept_epoch, trainer._split, metric
    return Overview(train.describe(), held_out, *run, features, choices, train.has_repeats, train.origin.description())


class TestedTrainer(Trainer):
    """A run whose user named nothing to test on. It holds ratings out to report on, and `save` gives them back."""

    _tests_by_default = True

    def __init__(self, ratings: Source, **settings: Any) -> None:
        settings["holdout"] = DEFAULT_HOLDOUT
        super().__init__(ratings, **settings)

    @interruptible
    def complete(self) -> Model:
        """A model that has learnt all ratings. This closes the trainer, so take its report first."""
        self._check_ready()
        self._model, self._status = None, _Status.CLOSED
        return self._completed()

    def save(self, path: PathLike) -> None:
        self.complete().save(path)


class StudyTrainer(Trainer):
    """One of the many runs of a study, which checks its user's settings once itself."""

    _warns_of_idle_settings = False


@contextmanager
def finished(trainer: Trainer) -> Iterator[Trainer]:
    """The trainer after its last epoch. It is closed afterwards."""
    with trainer:
        for _ in trainer:
            pass
        yield trainer


@showing(Config, Reading, Run)
@interruptible
def train(ratings: Source, *, config: PathLike | None = None, **settings: Unpack[TrainSettings]) -> Model:
    """Train a model on all of the ratings. The settings are the flags of `mfrec train`, with underscores.

    ratings: Ratings, a path, a list of paths, a data frame, or a SciPy matrix.
    config: a YAML file of settings, which those that are given here override.
    """
    with finished(Trainer(ratings, config=config, **settings)) as trainer:
        return trainer.model()


def run_to_end(ratings: Ratings, settings: dict[str, Any]) -> dict[str, Any]:
    """The report of a whole run."""
    with finished(StudyTrainer(ratings, **settings)) as trainer:
        return trainer.report()
