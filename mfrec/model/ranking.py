"""Recommendations and similar items, in dense indices."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mfrec.config import Ranking
from mfrec.errors import InputError, warn
from mfrec.model.filters import ItemFilter, narrowed
from mfrec.model.topn import Lists, best_by_offset, best_items
from mfrec.model.weights import Seen, Weights
from mfrec.objectives.losses import Loss

POPULAR_POOL = 100  # an unknown user's list is drawn from at least this many of the most rated items


def _highest(values: np.ndarray, count: int) -> np.ndarray:
    """Their places, from the highest down. Ties keep their order."""
    places = np.arange(len(values))
    if len(values) > count:
        places = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return places[np.argsort(-values[places], kind="stable")[:count]]


class Ranker:
    def __init__(self, weights: Weights, loss: Loss) -> None:
        self.weights, self._loss = weights, loss
        self.factors = weights.items.factors.astype(np.float32, copy=False)

    @functools.cached_property
    def everything(self) -> ItemFilter:
        return ItemFilter(self.weights.items, np.arange(len(self.factors), dtype=np.int32))

    def barriers(self, options: Ranking, candidates: Any = None, exclude: Any = None) -> np.ndarray:
        """0 for each item that may be listed, and -inf for the others."""
        return narrowed(self.everything, candidates, exclude, options.min_ratings)._barriers

    def warn_if_none_seen(self, options: Ranking) -> None:
        if self.weights.seen is None and not options.include_seen:
            warn(
                "This model was imported, or trained with --no-keep-seen, so items that a user has rated cannot "
                "be left out."
            )

    def _seen(self, users: np.ndarray, options: Ranking) -> Seen:
        return (
            self.weights.seen.of(users) if self.weights.seen and not options.include_seen else Seen.nothing(len(users))
        )

    def recommend(self, users: np.ndarray, options: Ranking, barriers: np.ndarray) -> Iterator[Lists]:
        """Lists with unclipped predictions as their scores. An unknown user gets the popular list."""
        side, scale = self.weights.users, self.weights.scale
        self.warn_if_none_seen(options)

        def queries(rows: slice) -> tuple[np.ndarray, Seen]:
            vectors = side.factors.take(users[rows], 0, mode="clip").astype(np.float32) * np.float32(scale.unit)
            return vectors, self._seen(users[rows], options)

        cold = users == len(side.ids)
        popular = self.popular(np.flatnonzero(barriers == 0), options.top) if cold.any() else None
        for lists in best_items(queries, len(users), self.factors, self.weights.items.biases + barriers, options.top):
            lists.scores[:] += side.biases.take(users[lists.rows], mode="clip")[:, None]
            if popular:
                rows, size = cold[lists.rows], len(popular[0])
                lists.items[rows], lists.scores[rows] = -1, -np.inf
                lists.items[rows, :size], lists.scores[rows, :size] = popular
            lists.scores[:] += scale.mean
            yield lists

    def popular(self, allowed: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
        """The best liked of the most rated items; for a model of clicks, the most clicked; for lists, those of now."""
        items = self.weights.items
        if self._loss.predicts_ratings:
            allowed = np.sort(allowed[_highest(items.counts[allowed], max(POPULAR_POOL, 2 * top))])
        by_count = self._loss.goal != "lists" and not self._loss.predicts_ratings
        scores = np.log(items.counts[allowed].clip(min=0.5)).astype(np.float32) if by_count else items.biases[allowed]
        order = _highest(scores, top)
        return allowed[order], scores[order]

    def most_popular(self, users: np.ndarray, popularity: np.ndarray, options: Ranking) -> Iterator[Lists]:
        """A baseline: the most popular items that each user has not seen."""
        return self._by_offset(users, popularity.astype(np.float32), options)

    def _by_offset(self, users: np.ndarray, offsets: np.ndarray, options: Ranking) -> Iterator[Lists]:
        return best_by_offset(lambda rows: self._seen(users[rows], options), len(users), offsets, options.top)

    @functools.cached_property
    def _directions(self) -> np.ndarray:
        return self.factors / np.maximum(np.linalg.norm(self.factors, axis=1, keepdims=True), np.float32(1e-30))

    def similar(self, items: np.ndarray, options: Ranking, barriers: np.ndarray) -> Iterator[Lists]:
        """By the cosine of the factors, without the item itself."""
        if not self.factors.shape[1]:
            raise InputError("This model has no factors, so it cannot tell which items are similar.")

        def queries(rows: slice) -> tuple[np.ndarray, Seen]:
            return self._directions[items[rows]], Seen(np.arange(len(items[rows]) + 1), items[rows])

        return best_items(queries, len(items), self._directions, barriers, options.top)
