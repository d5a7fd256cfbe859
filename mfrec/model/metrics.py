"""How good a model is on ratings that it has not seen."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mfrec.config import Ranking
from mfrec.data.hold.coo import in_memory
from mfrec.data.hold.store import Store
from mfrec.errors import warn
from mfrec.model.weights import Seen, Weights
from mfrec.objectives.losses import Loss

if TYPE_CHECKING:
    from mfrec.model.ranking import Ranker
    from mfrec.model.topn import Lists


@dataclass(frozen=True)
class Metrics:
    """What `Model.evaluate` measured. A figure that was not measured is None."""

    ratings: int = 0
    cold: int = 0  # ratings whose user or item was not in training
    rmse: float | None = None
    mae: float | None = None
    rmse_warm: float | None = None
    top: int | None = None
    ndcg: float | None = None
    recall: float | None = None
    precision: float | None = None
    mrr: float | None = None
    coverage: float | None = None  # the share of the model's items that are in some list
    popularity: dict[str, float] | None = None  # the same five for a list of the most rated items

    def to_dict(self) -> dict[str, Any]:
        """The object that `mfrec evaluate --json` prints."""
        names = list(vars(self))[2:] if self.top else ["rmse", "mae", "rmse_warm"]
        return {name: getattr(self, name) for name in names} | {"test": {"ratings": self.ratings, "cold": self.cold}}


def measure_ranking(ranker: "Ranker", ratings: Store, options: Ranking) -> dict[str, Any]:
    """Means over the users in `ratings`. Each of their items is relevant, those that the model does not know too."""
    coo, indices, items = in_memory(ratings), ranker.weights.indices(ratings), len(ranker.weights.items.ids)
    present, user = np.unique(coo.user, return_inverse=True)
    relevant = Seen.from_pairs(user, indices[1][coo.item], len(present))

    def measure(batches: Iterable["Lists"]) -> dict[str, float]:
        totals, listed = np.zeros(4), np.zeros(items + 1, bool)
        for rows, lists, _ in batches:
            row, rank = np.nonzero(lists >= 0)
            hits = np.zeros(lists.shape)
            hits[row, rank] = relevant.holds(row + rows.start, lists[row, rank])
            wanted, ranks = np.diff(relevant.starts)[rows], np.arange(1, lists.shape[1] + 1)
            ideal = np.cumsum(1 / np.log2(np.arange(min(wanted.max(), options.top)) + 2))[
                np.minimum(wanted, options.top) - 1
            ]
            found = hits.sum(1)
            totals += np.sum(
                [
                    (hits / np.log2(ranks + 1)).sum(1) / ideal,
                    found / wanted,
                    found / options.top,
                    (hits / ranks).max(1),
                ],
                1,
            )
            listed[lists] = True
        means = dict(zip(("ndcg", "recall", "precision", "mrr"), (totals / len(present)).tolist(), strict=True))
        return means | {"coverage": float(listed[:-1].mean())}

    users = indices[0][present]
    ours = measure(ranker.recommend(users, options, ranker.barriers(options)))
    return {"top": options.top, **ours, "popularity": measure(ranker.most_rated(users, options))}


def measure_errors(weights: Weights, ratings: Store, loss: Loss, threads: int | None = None) -> Metrics:
    indices = weights.indices(ratings)
    squares = warm_squares = absolute = 0.0
    warm_count = 0
    for batch in ratings.batches():
        user, item = indices[0].take(batch.user), indices[1].take(batch.item)
        errors = np.abs(weights.predict(user, item, threads).astype(np.float64) - batch.value)
        warm = weights.warm(user, item)
        absolute += float(errors.sum())
        squares += float(np.square(errors, out=errors).sum())
        warm_squares += float(errors[warm].sum())
        warm_count += int(np.count_nonzero(warm))
    if not warm_count:
        first = next(ratings.batches())
        user_id, item_id = ratings.ids[0].names[first.user[0]].as_py(), ratings.ids[1].names[first.item[0]].as_py()
        known = weights.users.ids.names[0].as_py(), weights.items.ids.names[0].as_py()
        warn(
            f"NO test pair is known to the model, so the scores say nothing. The test ratings have user "
            f"{user_id!r} and item {item_id!r}; training had user {known[0]!r} and item {known[1]!r}. "
            "Check the spelling of the ids, and --columns; or there are too few ratings to hold any out."
        )
    count = len(ratings)
    if not loss.predicts_ratings:
        return Metrics(count, count - warm_count)
    rmse_warm = math.sqrt(warm_squares / warm_count) if warm_count else None
    return Metrics(count, count - warm_count, math.sqrt(squares / count), absolute / count, rmse_warm)
