"""Adding ratings to a trained model. The old ratings are not needed, and rows without new ones do not change."""

from typing import Any

import numpy as np

from mfrec.backends import check_runnable
from mfrec.backends.base import Backend, Job, State
from mfrec.config import UPDATE_SETTINGS, Config, Reading, sort_settings
from mfrec.data.coo import in_memory
from mfrec.data.ratings import Ratings, need_for, open_store
from mfrec.data.readers import Paths
from mfrec.errors import InputError, suggest
from mfrec.model.model import Model, load
from mfrec.model.weights import Side, Weights
from mfrec.runtime.files import PathLike
from mfrec.runtime.host import cpu_count
from mfrec.training.biases import initial_biases
from mfrec.training.clock import Clock
from mfrec.training.finish import to_weights
from mfrec.training.initial import random_rows
from mfrec.training.loop import Loop
from mfrec.training.memory import check_fits

# A row's old ratings hold it in place: its pace is (INERTIA * their count)^2, so its step falls as 1 / count.
INERTIA = 2.0


def update(model: Model | PathLike, ratings: Ratings | Paths, **settings: Any) -> Model:
    """A new model that also knows these ratings. Settings: epochs, lr, seed, threads, deterministic, and of reading."""
    model = model if isinstance(model, Model) else load(model)
    old = model._weights
    known = [*UPDATE_SETTINGS, *vars(Reading())]
    for key in settings.keys() - known:
        raise InputError(f"update takes no setting {key!r}. {suggest(key, known)}")
    half = old.items.factors.dtype == np.float16
    fixed = {"precision": "fp16" if half else "fp32", "rounding": None, "backend": "cpu", "threads": cpu_count()}
    fixed |= {"optimizer": "rowwise", "keep_seen": False, "patience": None, "workers": None, "address": None}
    fixed["implicit"] = False  # a new item has no fixed factors, so it learns them all
    fixed |= {"lr": None} if model.config["optimizer"] != "rowwise" else {}
    fixed["epochs"] = -(-model.config["epochs"] // 2)  # most rows start trained, and more epochs gain next to nothing
    given = {key: value for key, value in settings.items() if value is not None}
    config, reading = sort_settings(model.config | fixed | given, Config, Reading)
    config = config.resolved()
    check_runnable(config)
    coo = in_memory(open_store(ratings, reading, need_for(config.loss), threads=config.threads))
    check_fits(coo, config)
    old.check_scale(coo)
    indices = old.indices(coo)
    user, item = indices[0][coo.user], indices[1][coo.item]
    fresh = ~old.seen.holds(user, item) if old.seen else np.ones(len(coo), bool)
    before = [np.append(side.counts, 0)[np.append(index, -1)] for side, index in zip(old[:2], indices, strict=True)]
    totals = [
        count + np.bincount(own[fresh], minlength=len(count))
        for count, own in zip(before, (coo.user, coo.item), strict=True)
    ]

    def start(backend: Backend, job: Job, wide: tuple[np.ndarray, np.ndarray]) -> State:
        users, items = (random_rows(backend.arrays, job.counts[n], wide[n], config, n) for n in (0, 1))
        state = users, items
        for rows, side, index, count, total in zip(state, old[:2], indices, before, totals, strict=True):
            trained = np.flatnonzero(count)
            rows.factors[trained] = side.factors[index[trained]]
            rows.bias[trained] = side.biases[index[trained]] / old.scale.unit
            rows.prior[:] = rows.bias
            rows.pace[:] += (INERTIA * count) ** 2
            rows.reg[:] = config.penalties(total)
        if config.biases and config.objective.predicts_ratings:
            initial_biases(backend, job.counts, state, 2, (before[0] == 0, before[1] == 0))
        return state

    scale = old.scale._replace(low=min(old.scale.low, coo.summary.low), high=max(old.scale.high, coo.summary.high))
    loop = Loop(coo, config, {}, Clock(), start, scale)
    history = [record | {"update": True} for record in loop.epochs()]
    new = to_weights(loop.export(), loop.job)
    loop.backend.close()

    def merge(side: int) -> tuple[Side, np.ndarray]:
        present = np.flatnonzero(loop.job.counts[side])
        merged, places = (old.users, old.items)[side].merged(
            (new.users, new.items)[side]._replace(counts=totals[side][present])
        )
        index = np.zeros(len(coo.ids[side]), np.int32)
        index[present] = places
        return merged, index

    (users, user_index), (items, item_index) = merge(0), merge(1)
    seen = old.seen and old.seen.plus(user_index[coo.user[fresh]], item_index[coo.item[fresh]], len(users.ids))
    return Model(Weights(users, items, scale, seen), model.config, model.history + history)
