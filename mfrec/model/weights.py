"""The numbers of a model, in dense indices: its ids, its users' events, and its parts.

    prediction = clip(mean + the terms of all parts)

In a model with a Blend, that takes the place of the terms for a known user and item.
An unknown user or item has the index one past the last, and adds nothing.
"""

import functools
import math
import numbers
import operator
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

import numpy as np

from mfrec.data.hold.events import Events
from mfrec.data.hold.ids import IdMap
from mfrec.data.hold.record import Columns
from mfrec.data.hold.sparse import SparseRows
from mfrec.data.hold.store import Store
from mfrec.data.hold.timeline import Timeline
from mfrec.errors import InputError, Message, warn
from mfrec.model.parts import Biases, Blend, Factors, Features, Neighbours, Popularity, Spread, Strength, Time
from mfrec.model.parts.base import SIDES, Both, Pairs, Part, SparsePart, Vectors, one_side_grown
from mfrec.model.parts.encoding import SparseMatrix
from mfrec.model.parts.features import Profile
from mfrec.model.times import in_unit_of
from mfrec.objectives.scale import Scale
from mfrec.runtime.host import cpu_count
from mfrec.runtime.threads import cut, parallel
from mfrec.runtime.tiled import Tiled

if TYPE_CHECKING:
    from mfrec.model.blending.signals import Signals

Kind = TypeVar("Kind", bound=Part)
NO_SEEN_ITEMS = Message("This model was imported, or trained with {keep_seen:False}")


def chance_of(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds))


def _total(terms: Iterable[np.ndarray | None]) -> np.ndarray:
    """A single term is not copied."""
    return functools.reduce(operator.add, (term for term in terms if term is not None))


class Side(NamedTuple):
    """Rows of users, or of items."""

    ids: IdMap
    factors: np.ndarray
    biases: np.ndarray
    counts: np.ndarray  # int64: ratings or events; none for a row that comes from its features alone


@dataclass(frozen=True, eq=False)
class Weights:
    ids: tuple[IdMap, IdMap]
    counts: Both
    parts: tuple[Part, ...]  # the factors, the biases, and then any others
    scale: Scale
    events: Events | None
    id_types: tuple[str, str] = ("", "")  # what the training ids were given as, for frames of results
    chances: bool = False  # the formula gives the log odds of a like, and the prediction is its chance
    signs: bool = False  # a known pair's prediction is 1 or -1, by the formula's sign, as in LIBMF's classifiers
    batches: tuple[str, ...] = ()  # checksums of the updates whose events could not be told apart one by one
    trained_at: float | None = None  # in seconds since 1970. Files before version 8 have none.
    updated_at: float | None = None  # of the latest update that changed it

    @classmethod
    def of(cls, users: Side, items: Side, scale: Scale, events: Events | None = None) -> Self:
        """With only factors and biases."""
        parts = Factors((users.factors, items.factors), scale.unit), Biases((users.biases, items.biases))
        return cls((users.ids, items.ids), (users.counts, items.counts), parts, scale, events)

    def part(self, kind: type[Kind]) -> Kind | None:
        return next((part for part in self.parts if isinstance(part, kind)), None)

    def with_parts(self, *parts: Part | None) -> Self:
        """With these in place of those of the same kinds, or after the others."""
        return replace(self, parts=tuple({type(part): part for part in (*self.parts, *parts) if part}.values()))

    @functools.cached_property
    def sides(self) -> tuple[Side, Side]:
        factors, biases = self.part(Factors), self.part(Biases)
        assert factors and biases
        users, items = map(Side, self.ids, factors.tables, biases.values, self.counts)
        return users, items

    users = property(lambda self: self.sides[0])
    items = property(lambda self: self.sides[1])

    @property
    def seen(self) -> SparseRows | None:
        """Each user's items, with any repeats."""
        return self.events.seen if self.events else None

    @functools.cached_property
    def wanted_events(self) -> Events | None:
        """Without returns and dislikes."""
        return strength.wanted(self.events) if self.events and (strength := self.part(Strength)) else self.events

    @property
    def wanted_counts(self) -> np.ndarray:
        """Of each item, likewise."""
        wanted = self.wanted_events
        return (
            np.bincount(wanted.item, minlength=len(self.ids[1]))
            if wanted and wanted is not self.events
            else self.counts[1]
        )

    @functools.cached_property
    def timeline(self) -> Timeline | None:
        return part.timeline if (part := self.part(Time)) else None

    @functools.cached_property
    def profiles(self) -> dict[int, Profile]:
        return part.profiles if (part := self.part(Features)) else {}

    @property
    def now(self) -> float | None:
        """Its latest time, if it knows of times."""
        popularity = self.part(Popularity)
        return self.timeline.now if self.timeline else popularity.now if popularity and popularity.timed else None

    @functools.cached_property
    def newest_event(self) -> float | None:
        """Its time, in the unit of the timestamps. Unlike `now`, it does not leave out a few that lie far ahead."""
        return float(self.events.time.max()) if self.events and self.events.time is not None else self.now

    @property
    def rating_range(self) -> tuple[float, float] | None:
        """Of its training ratings, if it predicts ratings and knows that."""
        return None if self.chances or self.signs or math.isinf(self.scale.low) else (self.scale.low, self.scale.high)

    @property
    def tiled(self) -> bool:
        return isinstance(self.users.factors, Tiled)

    def gathered(self) -> Self:
        tables = np.asarray(self.users.factors), np.asarray(self.items.factors)
        return self.with_parts(Factors(tables, self.scale.unit))

    def known_rows(self, side: int, ids: Iterable[object]) -> np.ndarray:
        """The indices of these users, or items, all of which it must have."""
        ids, known = ids.to_pylist() if hasattr(ids, "to_pylist") else list(ids), self.ids[side]
        rows = known.lookup(ids, SIDES[side])
        for n in np.flatnonzero(rows == len(known)):
            raise InputError(
                f"The model has no {SIDES[side]} {ids[n]!r}. Its ids are such as {known.names[0].as_py()!r}."
            )
        return rows

    def indices(self, ratings: Store) -> Both:
        """Our index for each of these ratings' user indices, and item indices."""
        return self.ids[0].find(ratings.ids[0].names), self.ids[1].find(ratings.ids[1].names)

    def grown(self, side: int, ids: IdMap) -> tuple[Self, np.ndarray]:
        """With rows of zeros for those of these users, or items, that are new; and the index of each.

        That side's factors, biases and counts are copies, which the caller may change.
        """
        ids, (places,) = self.ids[side].extended([ids.names])
        grown = replace(
            self,
            ids=(self.ids[0], ids) if side else (ids, self.ids[1]),
            counts=one_side_grown(self.counts, side, len(ids)),
            parts=tuple(part.grown(side, len(ids)) for part in self.parts),
            events=self.events.padded(len(ids)) if self.events and not side else self.events,
        )
        return grown, places

    def with_unrated(self, side: int, ids: IdMap, features: SparseMatrix, nonnegative: bool) -> Self:
        """With a row from its features for each of these users, or items, that has no ratings."""
        unrated = np.flatnonzero(np.append(self.counts[side], 0)[self.ids[side].find(ids.names)] == 0)
        if not len(unrated):
            return self
        grown, places = self.grown(side, ids.take(unrated))
        rows = grown.sides[side]
        rows.factors[places], rows.biases[places] = self.profiles[side].rows(features[unrated], nonnegative)
        return grown

    def vectors(self) -> Vectors:
        """Of all users, summed over the parts."""
        first, *others = filter(None, (part.vectors() for part in self.parts))
        return Vectors(_total(table * np.float32(unit) for table, unit in (first, *others))) if others else first

    def item_offsets(self) -> np.ndarray:
        return _total(part.item_offsets() for part in self.parts)

    def user_offsets(self) -> np.ndarray:
        return _total(part.user_offsets() for part in self.parts)

    @functools.cached_property
    def sparse_parts(self) -> list[SparsePart]:
        return [part for part in self.parts if isinstance(part, SparsePart)]

    def sparse_scores(self, events: SparseRows) -> SparseRows:
        """Of all sparse parts, for each row of events. An item may have several entries, which add up."""
        nothing = SparseRows.empty(len(events.starts) - 1)
        return functools.reduce(SparseRows.plus, (part.sparse_scores(events) for part in self.sparse_parts), nothing)

    @functools.cached_property
    def signals(self) -> "Signals":
        """Of a model that has neighbours."""
        from mfrec.model.blending.signals import Signals

        popularity, strength, neighbours = self.part(Popularity), self.part(Strength), self.part(Neighbours)
        assert popularity and strength and neighbours
        return Signals(self.items.factors, self.counts[1], self.wanted_counts, popularity, strength, neighbours)

    def __getstate__(self) -> dict[str, object]:
        """The signals hold each thread's workspace, so a copy makes its own."""
        return {name: value for name, value in vars(self).items() if name != "signals"}

    def used_columns(self, ratings: Store) -> tuple[str, ...]:
        """The optional ones of these ratings that predictions depend on."""
        return ("time",) if self.timeline and "time" in ratings.optional else ()

    def check_times_in(self, ratings: Store, needed: bool = True) -> None:
        """Times may be absent, but not unreadable. If they are `needed`, their absence is pointed out."""
        if self.timeline and not self.used_columns(ratings):
            ratings.check_times_were_read()
            if needed:
                warn("The model takes these pairs to be at its latest time.", ratings.origin.why_no_times)

    def pairs_of(self, batch: Columns, indices: Both) -> Pairs:
        """`indices` is what that method gave for the batch's store."""
        time = in_unit_of(self.timeline.now, batch.time) if self.timeline and batch.time is not None else None
        return Pairs(indices[0].take(batch.user), indices[1].take(batch.item), time)

    def known(self, pairs: Pairs) -> np.ndarray:
        return (pairs.user < len(self.ids[0])) & (pairs.item < len(self.ids[1]))

    def warm(self, pairs: Pairs) -> np.ndarray:
        """Whether both have ratings, and not just features."""
        users, items = (counts.take(rows, mode="clip") > 0 for counts, rows in zip(self.counts, pairs[:2], strict=True))
        return self.known(pairs) & users & items

    def answers(self, pairs: Pairs, interval: float | None, with_seen: bool = False) -> dict[str, np.ndarray]:
        """The prediction; and with `interval`, the range that holds the rating with that chance, and the deviation."""
        if interval is None:
            return {"prediction": self.predict(pairs, with_seen)}
        if (spread := self.part(Spread)) is None:
            raise InputError(Message("Only a model that was trained with {solver:gibbs} has intervals."))
        if not isinstance(interval, numbers.Real) or not 0 < interval < 1:
            raise InputError(
                Message("{interval} must be a chance between 0 and 1, such as 0.9; not {!r:.60}.", interval)
            )
        predictions, deviations = self.predict(pairs), spread.deviations(pairs)
        margin = deviations * np.float32(-statistics.NormalDist().inv_cdf((1 - interval) / 2))
        low, high = (end.clip(self.scale.low, self.scale.high) for end in (predictions - margin, predictions + margin))
        return {"prediction": predictions, "low": low, "high": high, "deviation": deviations}

    def scores(self, pairs: Pairs, with_seen: bool = False) -> np.ndarray:
        """float64, before clipping. A blend gives those of its lists with seen items, or without."""
        scores = np.full(len(pairs.user), self.scale.mean, np.float64)
        for part in self.parts:
            part.add_scores(pairs, scores)
        blend = self.part(Blend)
        if (blend or self.sparse_parts) and self.events and len(known := np.flatnonzero(self.known(pairs))):
            known = known[np.argsort(pairs.user[known], kind="stable")]
            users, starts = np.unique(pairs.user[known], True)
            asked = SparseRows(np.append(starts, len(known)), pairs.item[known].astype(np.int32))
            if blend:
                found = self.signals.users(self.users.factors[users], self.events.of(users))
                scores[known] = self.signals.terms_of_pairs(found, asked, blend.weights, with_seen).sum(1)
            if self.sparse_parts:
                scores[known] += self.sparse_scores(self.events.seen.of(users)).at(asked, len(self.ids[1]))
        return scores

    def predict(self, pairs: Pairs, with_seen: bool = False) -> np.ndarray:
        result = np.empty(len(pairs.user), np.float32)
        # A blend works out each user's signals once for each tile that has the user.
        order = np.argsort(pairs.user, kind="stable") if self.part(Blend) else None

        def predict_tile(part: slice) -> None:
            rows = part if order is None else order[part]
            tile = Pairs(pairs.user[rows], pairs.item[rows], None if pairs.time is None else pairs.time[rows])
            scores = self.scores(tile, with_seen).clip(self.scale.low, self.scale.high)
            if self.signs:
                scores = np.where(self.known(tile), np.where(scores > 0, 1, -1), scores)
            result[rows] = chance_of(scores) if self.chances else scores

        tiles = cut(len(result), 1 << 20 if self.tiled else max(256, (1 << 18) // max(self.users.factors.shape[1], 1)))
        parallel(predict_tile, tiles, cpu_count() if len(tiles) > 1 and not self.tiled else 1)
        return result
