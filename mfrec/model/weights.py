"""The numbers of a model, in dense indices.

    prediction = clip(mean + user bias + item bias + unit * user factors . item factors)

Biases are in the user's units. An unknown user or item has the index one past the last, and adds nothing.
"""

from typing import Any, NamedTuple

import numpy as np

from mfrec.data.hold.ids import WORTH_A_KERNEL, IdMap
from mfrec.data.hold.store import Store
from mfrec.model.signals import Strength, Trend
from mfrec.objectives.scale import Scale
from mfrec.runtime.host import cpu_count
from mfrec.runtime.threads import cut, parallel


def chance_of(log_odds: Any) -> Any:
    return 1 / (1 + np.exp(-log_odds))


class Side(NamedTuple):
    ids: IdMap
    factors: np.ndarray  # float32 or float16 [rows, factors]
    biases: np.ndarray  # float32
    counts: np.ndarray  # int64: training ratings, at least one

    def merged(self, rows: "Side") -> "Side":
        """A copy in which these rows replace ours, or follow them."""
        ids, (places,) = self.ids.extended([rows.ids.names])

        def merge(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            result = np.empty((len(ids), *old.shape[1:]), old.dtype)
            result[: len(old)], result[places] = old, new
            return result

        return Side(ids, *map(merge, self[1:], rows[1:]))


class Seen(NamedTuple):
    """User u has the items[starts[u] : starts[u + 1]]."""

    starts: np.ndarray  # int64
    items: np.ndarray  # int32

    def of(self, users: np.ndarray) -> "Seen":
        """The lists of these users, in this order. An unknown user's is empty."""
        first = self.starts[users]
        sizes = self.starts.take(users + 1, mode="clip") - first
        starts = np.r_[0, np.cumsum(sizes)]
        return Seen(starts, self.items[np.repeat(first - starts[:-1], sizes) + np.arange(starts[-1])])

    def holds(self, user: np.ndarray, item: np.ndarray) -> np.ndarray:
        """Whether each pair is here."""
        if len(user) >= WORTH_A_KERNEL // 10:  # each pair brings its user's whole list along
            from mfrec.data.hold.sparse import are_listed

            return are_listed(self.starts, self.items, user, item)
        users, position = np.unique(user, return_inverse=True)
        lists = self.of(users)
        ours = np.sort(np.append(np.repeat(np.arange(len(users)) << 32, np.diff(lists.starts)) | lists.items, -1))
        asked = position << 32 | item
        order = np.argsort(asked)  # sorted keys are found several times faster
        found = np.empty(len(asked), bool)
        found[order] = ours.take(np.searchsorted(ours, asked[order]), mode="clip") == asked[order]
        return found

    def without(self, users: np.ndarray) -> "Seen":
        """With empty lists for these users."""
        kept = np.arange(len(self.starts) - 1)
        kept[users[users < len(kept)]] = len(kept)
        return self.of(kept) if (kept == len(kept)).any() else self

    def plus(self, user: np.ndarray, item: np.ndarray, users: int) -> "Seen":
        """With these pairs added, for `users` users in all."""
        starts = self.starts.take(np.arange(users + 1), mode="clip")
        new = Seen.from_pairs(user, item, users)
        return Seen(starts + new.starts, np.insert(self.items, np.repeat(starts[1:], np.diff(new.starts)), new.items))

    @classmethod
    def nothing(cls, users: int) -> "Seen":
        return cls(np.zeros(users + 1, np.int64), np.empty(0, np.int32))

    @classmethod
    def from_pairs(cls, user: np.ndarray, item: np.ndarray, users: int) -> "Seen":
        return cls(np.r_[0, np.cumsum(np.bincount(user, minlength=users))], item[np.argsort(user, kind="stable")])


class Weights(NamedTuple):
    users: Side
    items: Side
    scale: Scale
    seen: Seen | None
    trend: Trend | None = None  # in a model of lists, and in any that was trained to be judged by its lists with times
    strength: Strength | None = None  # in a model of lists
    id_types: tuple[str, str] = ("", "")  # what the training ids were given as, for frames of results
    chances: bool = False  # the formula gives the log odds of a like, and the prediction is its chance

    @property
    def ids(self) -> tuple[IdMap, IdMap]:
        return self.users.ids, self.items.ids

    def indices(self, ratings: Store) -> tuple[np.ndarray, np.ndarray]:
        """Our index for each of these ratings' user indices, and item indices."""
        return self.users.ids.find(ratings.ids[0].names), self.items.ids.find(ratings.ids[1].names)

    def warm(self, user: np.ndarray, item: np.ndarray) -> np.ndarray:
        return (user < len(self.users.ids)) & (item < len(self.items.ids))

    def predict(self, user: np.ndarray, item: np.ndarray) -> np.ndarray:
        result = np.empty(len(user), np.float32)

        def tile(rows: slice) -> None:
            u, i = user[rows], item[rows]
            p, q = (
                side.factors.take(n, 0, mode="clip").astype(np.float32, copy=False)
                for side, n in ((self.users, u), (self.items, i))
            )
            score = np.einsum("nk,nk->n", p, q) * self.warm(u, i) * self.scale.unit + np.float64(self.scale.mean)
            for side, n in ((self.users, u), (self.items, i)):
                score += side.biases.take(n, mode="clip") * (n < len(side.ids))
            score = score.clip(self.scale.low, self.scale.high)
            result[rows] = chance_of(score) if self.chances else score

        tiles = cut(len(user), max(256, (1 << 18) // max(self.users.factors.shape[1], 1)))
        parallel(tile, tiles, cpu_count() if len(tiles) > 1 else 1)
        return result
