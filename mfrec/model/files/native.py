"""The model file. docs/formats.md describes it."""

import math

import numpy as np

from mfrec.config import Config
from mfrec.data.hold.events import Events
from mfrec.data.hold.ids import IdMap
from mfrec.model.parts import PARTS, Biases, Blend, Neighbours, Strength
from mfrec.model.parts.base import SIDES, Stored
from mfrec.model.weights import Weights
from mfrec.objectives.scale import Scale
from mfrec.runtime import outputs
from mfrec.runtime.files import Guard, PathLike
from mfrec.runtime.ndarrays import all_finite
from mfrec.runtime.tensorfile import Facts, Format, Tensors, as_trained, expect, stored_config

MODEL = Format("model", 8, checked_from=3, output=outputs.MODEL)
Contents = tuple[Weights, Config, list[Facts]]  # the last is the history


def write_model(path: PathLike, model: Contents, guard: Guard | None = None) -> None:
    weights, config, history = model
    tensors, facts = Tensors(), Facts(config=config.to_dict(), history=history, id_types=weights.id_types)
    facts |= {name: value if math.isfinite(value) else None for name, value in weights.scale._asdict().items()}
    facts |= {"signs": True} if weights.signs else {}
    facts |= {"batches": weights.batches} if weights.batches else {}
    facts |= {"trained_at": weights.trained_at, "updated_at": weights.updated_at}
    for name, ids, counts in zip(SIDES, weights.ids, weights.counts, strict=True):
        tensors |= ids.tensors(name) | {f"{name}_counts": counts}
    tensors |= weights.events.tensors() if weights.events else {}
    for part in weights.parts:
        more_tensors, more_facts = part.stored()
        tensors, facts = tensors | more_tensors, facts | more_facts
    tensors["item_biases"] = weights.item_offsets()  # of all parts, so that other programs need to know of none
    MODEL.write(path, tensors, facts, _parse, guard)


def read_model(path: PathLike, mapped: bool = False) -> Contents:
    with MODEL.read(path, mapped) as (tensors, facts):
        # An update could leave a file of version 4 or less without the popularity of the items that it added.
        if (popularity := tensors.get("item_popularity")) is not None and len(popularity) < len(tensors["item_counts"]):
            tensors["item_popularity"] = np.pad(popularity, (0, len(tensors["item_counts"]) - len(popularity)))
        return _parse(tensors, facts)


def _parse(tensors: Tensors, facts: Facts) -> Contents:
    """Checked so far that no kernel can index out of bounds."""
    config = as_trained(stored_config(facts["config"])).resolved()
    ids = IdMap.from_tensors(tensors, "user"), IdMap.from_tensors(tensors, "item")
    sizes, counts = (len(ids[0]), len(ids[1])), (tensors["user_counts"], tensors["item_counts"])
    for side, size in zip(counts, sizes, strict=True):
        expect(side.shape == (size,) and side.dtype == np.int64 and side.min() >= 0 < side.max(), "counts")
    low, high = (
        float(limit if facts[end] is None else facts[end]) for end, limit in (("low", "-inf"), ("high", "inf"))
    )
    scale = Scale(float(facts["mean"]), float(facts["unit"]), low, high)
    expect(math.isfinite(scale.mean) and 0 < scale.unit < math.inf and low <= high, "scale")
    chances, (user_type, item_type) = bool(config.objective.log_odds), map(str, facts.get("id_types", ("", "")))
    expect(not chances or config.likes_from is not None, "likes")
    parts = tuple(filter(None, (kind.load(Stored(tensors, facts, sizes, config)) for kind in PARTS)))
    events = Events.from_tensors(tensors, *sizes) if "seen_starts" in tensors else None
    signs, batches = bool(facts.get("signs")), tuple(map(str, facts.get("batches", ())))
    moments = [None if facts.get(name) is None else float(facts[name]) for name in ("trained_at", "updated_at")]
    expect(all(0 <= (moment or 0) < 1e11 for moment in moments), "time of training")
    weights = Weights(ids, counts, parts, scale, events, (user_type, item_type), chances, signs, batches, *moments)
    expect(weights.part(Strength) or not config.objective.uses_strength, "facts of lists")
    if weights.part(Blend):
        _check_blended(weights)
    for part in parts:  # their offsets are in the stored biases too
        if not isinstance(part, Biases) and (offsets := part.item_offsets()) is not None:
            weights = weights.with_parts(Biases((weights.users.biases, weights.items.biases - offsets)))
    return weights, config, list(facts["history"])


def _check_blended(weights: Weights) -> None:
    neighbours, events = weights.part(Neighbours), weights.events
    expect(neighbours and weights.part(Strength) and weights.items.factors.dtype == np.float32, "parts of the blend")
    expect(events and all_finite(events.value), "events of the blend")
    assert neighbours and events
    needed = {"together", *(() if events.time is None else ("follows", "next", "precedes"))}
    expect(needed <= neighbours.tables.keys(), "tables of the blend")
