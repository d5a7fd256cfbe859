"""An update without the old ratings: users and items take turns to fit the new ones, anchored by their past."""

import math
from typing import NamedTuple

import numpy as np

from mfrec.backends.base import padded
from mfrec.backends.cpu.anchored import solve_changes
from mfrec.config import Config
from mfrec.data.hold.record import Columns
from mfrec.data.hold.sparse import Sparse
from mfrec.errors import DivergenceError
from mfrec.model.addition import Addition
from mfrec.model.foldin import loss_weights
from mfrec.model.weights import Seen, Side, Weights
from mfrec.runtime.floats import all_finite
from mfrec.training.clock import working_time
from mfrec.training.loop import Record

f32 = np.float32
SWEEPS = 1  # more fit the new ratings too closely
# Training stops before it has fitted all that its penalty allows, so a row is held more firmly than that alone says.
# This was chosen on a slice of ml-1m's training ratings, and suits the other real sets too.
FIRMNESS = 1.5
MOST_ANCHORS = 1000  # of a row's old ratings; a sample of this many stands for all


class _Fit(NamedTuple):
    """The rows of one side that have new ratings."""

    rows: np.ndarray
    old: Sparse
    new: Sparse
    order: np.ndarray  # of the new ratings, by row
    start: np.ndarray  # [rows, width]: the factors and then the scaled bias, before the update
    changes: np.ndarray
    penalties: np.ndarray
    pulls: np.ndarray  # toward zero, by the penalty that comes with the new ratings


def _anchors(lists: Seen) -> Sparse:
    counts = np.diff(lists.starts)
    kept = counts.clip(max=MOST_ANCHORS)
    starts, stride = np.r_[0, np.cumsum(kept)], np.repeat((counts / kept.clip(min=1)).astype(f32), kept)
    if starts[-1] == lists.starts[-1]:
        return Sparse(starts, lists.items, stride)
    places = (np.arange(starts[-1]) - np.repeat(starts[:-1], kept)) * np.repeat(counts, kept) // np.repeat(kept, kept)
    return Sparse(starts, lists.items[np.repeat(lists.starts[:-1], kept) + places], stride)


def _raters(seen: Seen, items: np.ndarray, count: int) -> Seen:
    """The users who have rated each of these items, of `count` in all."""
    position = np.full(count, -1, np.int32)
    position[items] = np.arange(len(items))
    found = position.take(seen.items)
    users = np.repeat(np.arange(len(seen.starts) - 1, dtype=np.int32), np.diff(seen.starts))[found >= 0]
    found = found[found >= 0]
    return Seen(*Sparse.from_pairs(found, users, np.empty(0, f32), np.bincount(found, minlength=len(items)))[:2])


def _table(side: Side, rows: np.ndarray | slice, last: np.ndarray | float) -> np.ndarray:
    factors = side.factors[rows]
    table = np.zeros((len(factors), padded(factors.shape[1] + 1)), f32)
    table[:, : factors.shape[1]], table[:, factors.shape[1]] = factors, last
    return table


def _fit_for(side: int, old: Weights, grown: Weights, new: Columns, config: Config) -> _Fit:
    assert old.seen
    own, before = (grown.users, grown.items)[side], (old.users, old.items)[side]
    rows, position = np.unique((new.user, new.item)[side], return_inverse=True)
    order, counts = np.argsort(position, kind="stable"), np.bincount(position)
    ratings = Sparse(np.r_[0, np.cumsum(counts)], (new.item, new.user)[side][order], new.weight[order])
    lists = _raters(old.seen, rows, len(own.ids)) if side else old.seen.of(rows.clip(max=len(before.ids)))
    earlier, now = before.counts.take(rows, mode="clip") * (rows < len(before.ids)), own.counts[rows]
    held = earlier * config.penalties(earlier)
    added = (now * config.penalties(now) - held).astype(f32)
    start = _table(own, rows, own.biases[rows] / f32(grown.scale.unit))
    pulls = (added * (earlier > 0))[:, None] * start  # a row that has only had features is held to what those say
    pulls[:, config.factors] = 0
    penalties = (FIRMNESS * held + added).clip(min=1e-3).astype(f32)
    return _Fit(rows, _anchors(lists), ratings, order, start, np.zeros_like(start), penalties, pulls)


def _errors(weights: Weights, new: Columns) -> np.ndarray:
    unclipped = weights._replace(scale=weights.scale._replace(low=-math.inf, high=math.inf))
    return (new.value - unclipped.predict(new.user, new.item)) / f32(weights.scale.unit)


def anchored_update(addition: Addition, config: Config, sweeps: int, threads: int) -> tuple[Weights, list[Record]]:
    """For a model of squared loss that has kept who rated what."""
    old, coo = addition.weights, addition.ratings
    weights = addition.merged((addition.grown(0), addition.grown(1)), old.seen, addition.unseen)
    indices = weights.indices(coo)
    new = Columns(indices[0][coo.user], indices[1][coo.item], coo.value, loss_weights(old, config, coo))
    fits, sides, records = [_fit_for(n, old, weights, new, config) for n in (0, 1)], weights[:2], []
    for sweep in range(sweeps):
        started = working_time()
        for fit, own, other in zip(fits, sides, sides[::-1], strict=True):
            _put(own, fit.rows, fit.start, old.scale.unit)
            ratings, partners = (
                (fit.old, fit.new, _errors(weights, new)[fit.order]),
                _table(other, slice(None), config.biases),
            )
            solve_changes(fit.changes, partners, ratings, fit.penalties, fit.pulls, threads)
            _put(own, fit.rows, fit.start + fit.changes, old.scale.unit)
            if not all_finite(own.factors[fit.rows]):
                raise DivergenceError("The update left the range of finite numbers. Train the model anew.")
        rmse = float(np.sqrt(np.mean(_errors(weights, new) ** 2, dtype=np.float64))) * old.scale.unit
        records.append(
            {"epoch": sweep + 1, "lr": None, "train_rmse": rmse, "seconds": working_time() - started}
            | {"sampling_seconds": 0.0, "switching_seconds": 0.0, "fp32_share": float(sides[0].factors.dtype == f32)}
            | {"factor_bytes": sum(side.factors.nbytes for side in sides)}
        )
    return weights, records


def _put(side: Side, rows: np.ndarray, table: np.ndarray, unit: float) -> None:
    factors = side.factors.shape[1]
    side.factors[rows], side.biases[rows] = table[:, :factors], table[:, factors] * f32(unit)
