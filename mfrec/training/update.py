"""Adding ratings to a trained model. Its method moves the rows; this says when a sweep over all events is due."""

import math
import time
from dataclasses import replace
from typing import Unpack

from mfrec.config import UPDATE_SETTINGS, Config, Reading, sort_settings
from mfrec.data.ratings import Source
from mfrec.errors import InputError, Message, suggest, warn
from mfrec.fitting.features import with_new_rows
from mfrec.fitting.loop import Record
from mfrec.fitting.method import Update, Updated
from mfrec.keywords import UpdateSettings
from mfrec.methods import method_of
from mfrec.model.arrivals.addition import Addition
from mfrec.model.arrivals.admission import admitted, check_clock
from mfrec.model.model import Model, derived, load, weights_of
from mfrec.model.parts import Popularity
from mfrec.model.weights import Weights
from mfrec.runtime.files import PathLike
from mfrec.runtime.host import cpu_count, using_threads
from mfrec.runtime.interrupts import interruptible
from mfrec.signatures import showing

# Shares of a model's ratings that have come since its training, or since its last sweep.
SWEEP_SHARE = 0.01  # with this many, a sweep is due
STALE = 0.25  # and with this many, a model that cannot be swept should be trained anew
MOST_RECORDS = 100  # of updates, in a model's history


@showing(Config, Reading, only=[*UPDATE_SETTINGS, *vars(Reading())])
@interruptible
def update(
    model: Model | PathLike,
    ratings: Source | None = None,
    *,
    replay: Source | None = None,
    user_features: Source | None = None,
    item_features: Source | None = None,
    **settings: Unpack[UpdateSettings],
) -> Model:
    """A new model that also knows these ratings. Those that it knows already change nothing.

    model: a Model, or its file.
    ratings: the new ratings or events.
    replay: all its earlier ratings, for a model that has not kept them.
    user_features, item_features: tables that add users or items without ratings.
    """
    model = model if isinstance(model, Model) else load(model)
    names = [*UPDATE_SETTINGS, *vars(Reading())]
    for key in settings.keys() - names:
        raise InputError(f"update takes no setting {key!r}. {suggest(key, names)}")
    asked, reading = sort_settings(settings, Config, Reading)
    config, old, threads = Config(**model.config), weights_of(model), asked.threads or cpu_count()
    method = method_of(config)
    if replay is not None and (reason := method.why_no_replay(config)):
        raise InputError(reason)
    for side, source in enumerate((user_features, item_features)):
        if source is not None and (grown := with_new_rows(old, side, source, reading.encoding, config)) is not old:
            old = replace(grown, updated_at=time.time())
    if ratings is None:
        if replay is not None or (user_features is None and item_features is None):
            raise InputError("Give new ratings, or the features of new users or items.")
        return derived(model, old, model.history)
    if config.objective.predicts_ratings and math.isinf(old.scale.low):
        raise InputError("An imported model does not say what it was trained on, so it cannot be updated. Train anew.")
    given = {name: getattr(asked, name) for name in UPDATE_SETTINGS if settings.get(name) is not None}
    with using_threads(threads):
        new = admitted(ratings, reading, old, config, threads)
        if new.columns.time is not None and not config.objective.predicts_ratings:
            check_clock(old, new.columns.time)
        earlier = None if replay is None else admitted(replay, reading, old, config, threads)
        addition = Addition.of(old, config, new, earlier)
        if earlier is not None and not addition.whole:
            warn(Message("{replay} lacks over a tenth of the model's ratings."), "Give those of earlier updates too.")
        added, total = int(addition.added.sum()), addition.weights.counts[0].sum()
        due = earlier is not None or _added_since_training(model.history) + len(addition.news) >= SWEEP_SHARE * total
        updated = Updated(addition.weights if earlier is not None else old, [])
        if len(addition.news):
            updated = method.update(Update(addition, config, given | {"threads": threads}, due))
            weights = _with_other_parts_updated(updated.weights, addition, config)
            updated = updated._replace(weights=replace(weights, trained_at=old.trained_at, updated_at=time.time()))
    *records, last = [record | {"update": True} for record in updated.records or [{"epoch": 0}]]
    last |= {"added": added, "known": len(new) - added, "replay": updated.swept}
    history = _bounded([*model.history, *records, last])
    if (share := _added_since_training(history) / total) >= STALE:
        other_way = "" if method.why_no_replay(config) else Message(", or update it with {replay}")
        stale = f"{share:.0%} of this model's ratings have come by updates."
        warn(stale, Message("It is time to train it anew{}.", other_way))
    return derived(model, updated.weights if old.events else replace(updated.weights, events=None), history)


def _with_other_parts_updated(weights: Weights, addition: Addition, config: Config) -> Weights:
    """Those that no method fits."""
    news = addition.news
    if weights.rating_range:
        low, high = min(weights.scale.low, float(news.value.min())), max(weights.scale.high, float(news.value.max()))
        weights = replace(weights, scale=weights.scale._replace(low=low, high=high))
    if (popularity := weights.part(Popularity)) and popularity.weight is None and addition.added.any():
        weights = weights.with_parts(popularity.plus(news[addition.added], 1.0))
    if addition.old.events:
        seen = addition.events.seen
        weights = weights.with_parts(*(part.updated(seen, len(weights.ids[1]), config) for part in weights.parts))
    return weights


def _added_since_training(history: list[Record]) -> int:
    """The ratings that updates have added since the model was trained, or last swept."""
    added = 0
    for record in history:
        added = 0 if record.get("replay") else added + record.get("added_earlier", 0) + record.get("added", 0)
    return added


def _bounded(history: list[Record]) -> list[Record]:
    """With only the newest records of updates. The first of those counts the ratings that the others added."""
    trained, updates = ([record for record in history if ("update" in record) == kind] for kind in (False, True))
    if len(updates) <= MOST_RECORDS:
        return history
    first, *others = updates[-MOST_RECORDS:]
    return [*trained, first | {"added_earlier": _added_since_training(updates[:-MOST_RECORDS])}, *others]
