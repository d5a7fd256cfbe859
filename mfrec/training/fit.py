"""`Fit` runs the epochs, saves their checkpoints, and refits the final model on the ratings that were set aside."""

import copy
import functools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

from mfrec.api.model import Model
from mfrec.backends.base import State, gathered
from mfrec.blend.blend import Blender
from mfrec.config import Config, Run
from mfrec.data.coo import Rejoined, in_memory
from mfrec.data.outliers import find_outliers, should_clip
from mfrec.data.store import Store
from mfrec.incremental.refit import refit
from mfrec.methods import method_of
from mfrec.methods.loop import Loop, Record
from mfrec.model.evaluation.errors import baseline_errors
from mfrec.model.evaluation.evaluator import Evaluator
from mfrec.model.evaluation.metrics import Estimates
from mfrec.model.popularity import popularity_baseline
from mfrec.model.weights import Weights
from mfrec.runtime.clock import Clock
from mfrec.runtime.host import using_threads
from mfrec.runtime.progress import announce
from mfrec.side.features import features_for
from mfrec.storage.migrations import as_checkpointed
from mfrec.training.checkpoint import Checkpoint, check_same_ratings
from mfrec.training.checks import check_fits
from mfrec.training.goal import Request
from mfrec.training.split import Split


class Fit:
    """Runs the method's loop on a split, from the start or from a checkpoint.

    As a context manager it closes the loop.
    """

    def __init__(self, parts: Split, request: Request, clock: Clock) -> None:
        self.parts, self.request, self.clock, self.method = parts, request, clock, method_of(request.asked)
        run, train = request.run, parts.train
        self.ranks = run.metric(request.asked) == "ndcg"  # whether it is judged by its lists
        with clock.phase("prepare"), using_threads(request.threads):
            self._features = features_for(train, run, request.reading.encoding)
            per_worker = max(1, request.threads // (request.asked.resolved().workers or 1))
            asked = request.asked.filled({"threads": per_worker})
            check_fits(train, self.method.sized(train, asked))
            resuming = run.resume and os.path.exists(run.checkpoint) and os.path.getsize(run.checkpoint)
            self.loop = self._resume(asked, run.checkpoint) if resuming else self._begin(asked)
        with clock.phase("evaluate"):
            self.baselines = _simpler_models(self.parts.train, parts.held.get("test"), self.loop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.loop.close()

    def _begin(self, asked: Config) -> Loop:
        run, train = self.request.run, self.parts.train
        if run.checkpoint:
            check_same_ratings(run.checkpoint, self.parts.source, train.fingerprint)
        return self._open_loop(self.method.settings_for(train, asked, run))

    def _resume(self, asked: Config, path: str) -> Loop:
        saved = Checkpoint.load(path, asked.backend == "ray")
        train = as_checkpointed(self.parts.train, self.parts.unclipped, saved.data.get("train"))
        self.parts = self.parts._replace(train=train, source=saved.ratings)
        loop = self._open_loop(saved.resumed_config(path, asked, self._fingerprints), partial(saved.state_for, path))
        saved.restore(path, loop)
        return loop

    def _open_loop(self, config: Config, start: Callable[[Loop], State] | None = None) -> Loop:
        (train, _, held, *_), run = self.parts, self.request.run
        blended = config.blend and config.objective.uses_strength
        self._add_blend: Callable[[Weights], Weights] = (
            Blender(in_memory(train), config, run) if blended else lambda model: model
        )
        measures = (
            [partial(_validation_ndcg, held["validation"], run, self._add_blend)]
            if self.ranks and "validation" in held
            else []
        )
        loop = self.method.loop_for(config, any(self._features))
        return loop(train, config, held, self.clock, start, measures, self._features)

    @functools.cached_property
    def _fingerprints(self) -> dict[str, str]:
        """Return checksums of the inputs that affect training but are not in the config."""
        train, asked, run = self.parts.train, self.request.asked, self.request.run
        prints = {"train": train.fingerprint} | self.method.fingerprints(train, asked, run)
        prints |= {f"features {n}": side.fingerprint for n, side in enumerate(self._features) if side}
        if asked.patience:
            prints["validation"] = self.parts.held["validation"].fingerprint
            prints |= {"lists": f"{run.top} {run.relevant}" + " with seen" * run.include_seen} if self.ranks else {}
        return prints

    @property
    def config(self) -> Config:
        """Return the resolved settings, with the backend that was chosen."""
        return self.loop.config.replaced({"backend": self.loop.backend.name})

    def next_epoch(self) -> Record | None:
        """Train for one epoch and return its record, or None if the run has ended."""
        with using_threads(self.request.threads):
            return next(self.loop.epochs(), None)

    def save_checkpoint(self) -> None:
        """Write a checkpoint, if the run was given a path for one."""
        if path := self.request.run.checkpoint:
            Checkpoint.of(self.loop, self.request.asked, self._fingerprints, self.parts).save(path)

    def snapshot(self) -> Model:
        """Return a copy of the present model; with patience, of the model after the best epoch."""
        weights = self.loop.weights(lambda: self.loop.copy_state(best=True), self.loop.config.keep_seen)
        return self._model_of(weights, self.parts.train)

    def model_to_evaluate(self) -> Model:
        """Return the model of the ended run before its refit. The factors are copied if lists are to be measured."""
        return self.snapshot() if self.ranks else self._model_of(self.loop.weights_for_errors(), self.parts.train)

    def final_model(self) -> Model:
        """Return the model of the ended run, refitted on the ratings that were set aside. No epoch may follow this."""
        loop, parts = self.loop, self.parts
        if not parts.set_aside:
            return self._model_of(loop.weights(loop.release_state, loop.config.keep_seen), parts.train)
        with self.clock.phase("prepare"), using_threads(self.request.threads):
            whole: Store = parts.whole_on_disk or Rejoined(parts.unclipped, *parts.set_aside)
            added: Store = Rejoined(*parts.set_aside)
            if should_clip(whole, self.request.asked) and (outliers := find_outliers(whole)):
                whole, added = (ratings.clipped(outliers.low, outliers.high) for ratings in (whole, added))
            announce("Learning the ratings that were held out")
            weights = refit(loop, whole, added)
        return self._model_of(weights, whole)

    def _model_of(self, weights: Weights, ratings: Store) -> Model:
        with self.clock.phase("prepare"), using_threads(self.request.threads):
            weights = replace(self._add_blend(weights), trained_at=time.time())
        if self.ranks and "time" in ratings.optional and not weights.popularity:
            weights = replace(weights, popularity=popularity_baseline(ratings, len(weights.items.ids)))
        return Model(weights, self.config, copy.deepcopy(self.loop.history))


def _validation_ndcg(validation: Store, run: Run, add_blend: Callable[[Weights], Weights], loop: Loop) -> Record:
    """Return the NDCG on the validation ratings. A run on a GPU measures its lists there."""
    weights = add_blend(loop.weights(lambda: gathered(loop.copy_state()), keep_seen=True))
    return {
        "validation_ndcg": Evaluator(weights, loop.config, loop.backend.name).lists(validation, run).means["ndcg"].value
    }


def _simpler_models(train: Store, test: Store | None, loop: Loop) -> Estimates | None:
    """Return the baselines' test RMSE: that of the mean rating, and that of biases fitted without factors."""
    if test is None or not loop.config.objective.predicts_ratings or loop.config.objective.log_odds:
        return None
    if (biases := loop.biases_alone()) is None:
        method = method_of(plain := Config(factors=0, epochs=1, backend="cpu", threads=loop.config.threads))
        return _simpler_models(train, test, method.loop_for(plain, False)(train, method.resolved(plain)))
    users, items = (known.find(ids.names) for known, ids in zip(train.ids, test.ids, strict=True))
    return baseline_errors(test, (users, items), biases, loop.job.scale._replace(mean=train.summary.mean))
