"""Recommendations and similar items, in dense indices."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mfrec.config import Ranking
from mfrec.errors import warn
from mfrec.model.topn import Lists, best_by_offset, best_items
from mfrec.model.weights import Seen, Weights
from mfrec.objectives.losses import Loss

POPULAR_POOL = 100  # an unknown user's list is drawn from at least this many of the most rated items


class Ranker:
    def __init__(self, weights: Weights, loss: Loss) -> None:
        self.weights, self._loss = weights, loss
        self._factors = weights.items.factors.astype(np.float32, copy=False)

    def barriers(self, options: Ranking, candidates: Any = None, exclude: Any = None) -> np.ndarray:
        """0 for each item that may be listed, and -inf for the others."""
        items = self.weights.items
        allowed = np.append(items.counts >= options.min_ratings, False)
        if candidates is not None:
            listed = np.zeros_like(allowed)
            listed[self._find(candidates, "candidate")] = True
            allowed &= listed
        if exclude is not None:
            allowed[self._find(exclude, "excluded item")] = False
        return np.where(allowed[:-1], np.float32(0), np.float32(-np.inf))

    def _find(self, ids: Any, role: str) -> np.ndarray:
        known = self.weights.items.ids
        indices = known.lookup([ids] if isinstance(ids, str | int) else ids, role)
        if len(indices) and (indices == len(known)).all():
            warn(f"No {role} is known to the model, whose items have ids such as {known.names[0].as_py()!r}.")
        return indices

    def _seen(self, users: np.ndarray, options: Ranking) -> Seen:
        return (
            self.weights.seen.of(users) if self.weights.seen and not options.include_seen else Seen.nothing(len(users))
        )

    def recommend(self, users: np.ndarray, options: Ranking, barriers: np.ndarray) -> Iterator[Lists]:
        """Lists with unclipped predictions as their scores. An unknown user gets the popular list."""
        side, scale = self.weights.users, self.weights.scale
        if self.weights.seen is None and not options.include_seen:
            warn("This model was trained with --no-keep-seen, so items that a user has rated cannot be left out.")

        def queries(rows: slice) -> tuple[np.ndarray, Seen]:
            vectors = side.factors.take(users[rows], 0, mode="clip").astype(np.float32) * np.float32(scale.unit)
            return vectors, self._seen(users[rows], options)

        cold = users == len(side.ids)
        popular = self._popular(options, barriers) if cold.any() else None
        for lists in best_items(queries, len(users), self._factors, self.weights.items.biases + barriers, options.top):
            lists.scores[:] += side.biases.take(users[lists.rows], mode="clip")[:, None]
            if popular:
                lists.items[cold[lists.rows]], lists.scores[cold[lists.rows]] = popular.items, popular.scores
            lists.scores[:] += scale.mean
            yield lists

    def _popular(self, options: Ranking, barriers: np.ndarray) -> Lists:
        """The best liked of the most rated items; for a model of clicks, the most clicked; for lists, those of now."""
        items = self.weights.items
        if self._loss.goal == "lists":
            offsets = items.biases + barriers
        elif not self._loss.predicts_ratings:
            offsets = np.log(items.counts).astype(np.float32) + barriers
        else:
            offsets = items.biases + barriers
            offsets[
                np.argsort(-(items.counts + barriers), kind="stable")[max(POPULAR_POOL, 2 * options.top) :]
            ] = -np.inf
        return next(self._by_offset(np.array([len(self.weights.users.ids)]), offsets, options))

    def most_popular(self, users: np.ndarray, popularity: np.ndarray, options: Ranking) -> Iterator[Lists]:
        """A baseline: the most popular items that each user has not seen."""
        return self._by_offset(users, popularity.astype(np.float32), options)

    def _by_offset(self, users: np.ndarray, offsets: np.ndarray, options: Ranking) -> Iterator[Lists]:
        return best_by_offset(lambda rows: self._seen(users[rows], options), len(users), offsets, options.top)

    @functools.cached_property
    def _directions(self) -> np.ndarray:
        return self._factors / np.maximum(np.linalg.norm(self._factors, axis=1, keepdims=True), np.float32(1e-30))

    def similar(self, items: np.ndarray, options: Ranking, barriers: np.ndarray) -> Iterator[Lists]:
        """By the cosine of the factors, without the item itself."""

        def queries(rows: slice) -> tuple[np.ndarray, Seen]:
            return self._directions[items[rows]], Seen(np.arange(len(items[rows]) + 1), items[rows])

        return best_items(queries, len(items), self._directions, barriers, options.top)
