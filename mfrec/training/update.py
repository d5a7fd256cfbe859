"""Adding ratings to a trained model. The old ratings are not needed, and rows without new ones do not change."""

from typing import Any

import numpy as np

from mfrec.backends.base import Backend, Job, State
from mfrec.config import UPDATE_SETTINGS, Config, Reading, sort_settings
from mfrec.data.hold.coo import in_memory
from mfrec.data.hold.store import Store
from mfrec.data.ratings import Ratings, need_for, open_store
from mfrec.errors import InputError, suggest
from mfrec.model.addition import Addition
from mfrec.model.model import Model, load, weights_of
from mfrec.model.refresh import refresh
from mfrec.model.weights import Weights
from mfrec.runtime.files import PathLike, Paths
from mfrec.training.biases import initial_biases
from mfrec.training.initial import random_rows, weighted_counts
from mfrec.training.loop import Loop
from mfrec.training.trainer import Trainer, finished

# A row's old ratings hold it in place. They count as (INERTIA * their number)^2 updates in every epoch, so that the
# row's step falls as 1 / that number.
INERTIA = 2.0


def _settings_for(model: Model) -> dict[str, Any]:
    """The model's own settings, as far as they suit a short run on a few rows."""
    config = Config.from_dict(model.config)
    return model.config | {
        "epochs": -(-config.epochs // 2),  # most rows start trained, and more epochs gain next to nothing
        "optimizer": "rowwise",
        "lr": config.lr if config.optimizer == "rowwise" else None,
        "audience_factors": False,  # a new item has no fixed factors, so it learns them all
        "precision": "fp16" if model.item_factors.dtype == np.float16 else "fp32",
        "backend": "cpu",
        "keep_seen": False,  # the new pairs are added to the model's own lists
        **dict.fromkeys(("rounding", "patience", "threads", "workers", "address")),
    }


class _Updater(Trainer):
    """A run on the new ratings that starts from the model's rows, and ends by putting them back."""

    def __init__(self, old: Model, ratings: Ratings | Paths, settings: dict[str, Any]) -> None:
        self._old = old
        super().__init__(ratings, **_settings_for(old) | settings)

    def _read(self, ratings: Ratings | Paths, reading: Reading, threads: int) -> Store:
        return in_memory(super()._read(ratings, reading, threads).spelled_as(weights_of(self._old).ids))

    def _begin(self, asked: Config) -> Loop:
        self._addition = addition = Addition(weights_of(self._old), self._train)
        old, new = addition.weights, addition.ratings
        self._unseen = ~old.seen.holds(*addition.pairs()) if old.seen else np.ones(len(new), bool)
        # For each row of the run, the spare one included: its ratings so far, and with the unseen pairs added.
        self._old_counts, self._counts = [], []
        for side, known, rows in zip((old.users, old.items), addition.known, (new.user, new.item), strict=True):
            self._old_counts.append(counts := np.append(np.append(side.counts, 0)[known], 0))
            self._counts.append(counts + np.bincount(rows[self._unseen], minlength=len(counts)))
        scale = old.scale._replace(low=min(old.scale.low, new.summary.low), high=max(old.scale.high, new.summary.high))
        return Loop(new, asked.resolved(), {}, self._clock, self._warm_start, scale)

    def _warm_start(self, backend: Backend, job: Job, in_fp32: tuple[np.ndarray, np.ndarray]) -> State:
        config, old = job.config, self._addition.weights
        users, items = (random_rows(backend.arrays, job.counts[n], in_fp32[n], config, n) for n in (0, 1))
        for n, (rows, side) in enumerate(((users, old.users), (items, old.items))):
            trained = np.flatnonzero(self._old_counts[n])
            rows.factors[trained] = side.factors[self._addition.known[n][trained]]
            rows.bias[trained] = side.biases[self._addition.known[n][trained]] / old.scale.unit
            rows.prior[:] = rows.bias
            rows.updates_per_epoch[:] += (INERTIA * self._old_counts[n]) ** 2
            rows.reg[:] = config.penalties(self._counts[n])
        if config.biases and config.objective.predicts_ratings:
            initial_biases(
                backend,
                weighted_counts(backend, job),
                (users, items),
                2,
                (self._old_counts[0] == 0, self._old_counts[1] == 0),
            )
        return users, items

    def _finish(self, weights: Weights) -> Model:
        users, items = (
            side._replace(counts=counts[in_run > 0])
            for side, counts, in_run in zip(weights[:2], self._counts, self._loop.job.counts, strict=True)
        )
        merged = self._addition.merged((users, items), self._addition.weights.seen, self._unseen)
        history = self._old.history + [record | {"update": True} for record in self.history]
        return Model(merged._replace(scale=weights.scale, trend=None), self._old.config, history)


def update(model: Model | PathLike, ratings: Ratings | Paths, **settings: Any) -> Model:
    """A new model that also knows these ratings. Settings: epochs, lr, seed, threads, deterministic, and of reading."""
    model = model if isinstance(model, Model) else load(model)
    known = [*UPDATE_SETTINGS, *vars(Reading())]
    for key in settings.keys() - known:
        raise InputError(f"update takes no setting {key!r}. {suggest(key, known)}")
    given = {key: value for key, value in settings.items() if value is not None}
    if (config := Config.from_dict(model.config)).goal == "lists":
        own, reading = sort_settings(given, Config, Reading)
        for key in given.keys() & {"epochs", "lr"}:
            raise InputError(f"A model of lists is updated without training, so it takes no --{key}.")
        events = open_store(ratings, reading, need_for(config.loss), threads=own.threads).spelled_as(
            weights_of(model).ids
        )
        return Model(refresh(weights_of(model), config, events), model.config, model.history)
    with finished(_Updater(model, ratings, given)) as updater:
        return updater.model()
