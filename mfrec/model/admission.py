"""Reading ratings that are to be fitted to a model, and refusing those that would spoil it."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mfrec.config import Config, Reading
from mfrec.data.hold.coo import Coo, in_memory
from mfrec.data.hold.store import Store
from mfrec.data.hold.wild import clips_outliers, tamed
from mfrec.data.ratings import Source, need_for, open_store
from mfrec.data.read.doubts import check_no_code
from mfrec.errors import InputError
from mfrec.model.signals import in_unit_of
from mfrec.model.weights import Side, Weights
from mfrec.objectives.scale import Scale

FEWEST_USERS = 10  # fewer may well be unusual by chance, so their mean says nothing of the scale
FARTHEST_MEAN = 1 / 3  # of the scale's span, from the mean of the model's predictions
STRONGEST_MEAN = 3  # of new events, where that of the training events is 1
SWAP_EVIDENCE = 20  # the log of how much likelier the ids are with users and items swapped
_SAMPLE = 2000  # ratings
_REMEDY = (
    "Put them on the model's scale, or drop a code for unrated with --missing. If they are right, give --missing none."
)


def admitted(
    source: Source, reading: Reading, weights: Weights, config: Config, threads: int | None = None, solo: bool = False
) -> Coo:
    """These ratings with the model's spelling of ids, its weights of events and its unit of time."""
    usual_weights = weights.strength.event_weights if weights.strength else ""
    store = open_store(source, reading, need_for(config.loss), weights.now is not None, threads, solo, usual_weights)
    if usual_weights and store.origin.ignored_events:
        raise InputError(
            f"These events were read without their weights. Read them again with --weights {usual_weights}."
        )
    if weights.now is not None and (weights.timeline or weights.strength):
        store.check_times_were_read()
    store = store.spelled_as(weights.ids)
    _check_order(weights, store)
    check_no_code(store, "new ratings", weights.rating_range)
    coo = in_memory(tamed(store) if clips_outliers(store, config) else store)
    if not coo.origin.real_values and not coo.origin.unrated:
        if weights.rating_range:
            check_range(weights.scale, coo.summary.low, coo.summary.high, _REMEDY)
        _check_level(weights, config, coo)
    if weights.now is None or coo.columns.time is None:
        return coo
    return replace(coo, columns=replace(coo.columns, time=in_unit_of(weights.now, coo.columns.time)), layouts=None)


def check_range(scale: Scale, low: float, high: float, remedy: str) -> None:
    """Training may not have met the ends of the scale, so half of its span is allowed beyond them, and down to 0."""
    margin = (scale.high - scale.low) / 2 or abs(scale.high)
    if low < (0 if scale.low >= 0 else scale.low - margin) or high > max(scale.high + margin, 1.5 * scale.high):
        raise InputError(
            f"These ratings run from {low:g} to {high:g}, but the model's from {scale.low:g} to {scale.high:g}. "
            f"{remedy}"
        )


def _check_level(weights: Weights, config: Config, ratings: Coo) -> None:
    """Another scale may lie within the model's, or the model may know no range. Then only the mean shows it."""
    summary, sample = ratings.summary, ratings.columns.only(())[:: len(ratings) // _SAMPLE + 1]
    if np.count_nonzero(summary.counts[0]) < FEWEST_USERS or summary.low == summary.high:
        return
    if weights.strength:
        odd = weights.strength.damped and weights.strength.of(sample).mean() > STRONGEST_MEAN
    else:
        users, items = weights.indices(ratings)
        expected, values = weights.predict(users[sample.user], items[sample.item]).mean(), sample.value
        span = weights.scale.high - weights.scale.low
        if weights.chances:
            values, span = config.objective.targets(values, config) > 0, 1
        odd = 0 < FARTHEST_MEAN * span < abs(values.mean() - expected) and math.isfinite(span)
    if odd:
        raise InputError(
            f"These ratings run from {summary.low:g} to {summary.high:g} and average {summary.mean:.3g}, which is far "
            f"from what the model was trained on. {_REMEDY}"
        )


def _check_order(weights: Weights, ratings: Store) -> None:
    """Users and items are often both numbered from 1, so it is not enough to ask which ids the model knows."""
    sides, unknown, evidence = (weights.users, weights.items), [], []
    for n, (ids, counts) in enumerate(zip(ratings.ids, ratings.summary.counts, strict=True)):
        as_given, as_other = (_counts_in(side, ids.names) for side in (sides[n], sides[1 - n]))
        unknown.append(not as_given[counts > 0].any() and np.average(as_other > 0, weights=counts) >= 0.5)
        gain = np.average(np.log((as_other + 0.5) / (as_given + 0.5)), weights=counts)
        evidence.append(gain * np.count_nonzero(counts))
    likely = min(evidence) > 0 and sum(evidence) > SWAP_EVIDENCE and not ratings.origin.named_columns
    if all(unknown) or likely:
        sure = "" if all(unknown) else " If the order is right, name it with --columns user,item,rating."
        raise InputError(
            "Users and items seem to be swapped: the model knows these users as items, and these items as users. "
            f"Give their order, as in --columns item,user,rating.{sure}"
        )


def _counts_in(side: Side, names: pa.Array) -> np.ndarray:
    found = side.ids.find(names)
    return side.counts.take(found, mode="clip") * (found < len(side.ids))
