"""The strengths and times of the training events, and how they enter a model of lists.

    score = (lasting taste, mixed with recent taste) . item factors + trend * the item's popularity now

Both additions fit into the user's factors and the item's bias, so a model of lists is served like any other.
"""

import functools

import numpy as np

from mfrec.config import Config
from mfrec.data.hold.coo import Coo
from mfrec.model.signals import Strength, Trend, freshness, oldest_first
from mfrec.runtime.threads import cut, parallel

_NEGLIGIBLE = 1e-3  # an event that is less fresh is left out of the recent taste


class Signals:
    def __init__(self, events: Coo, config: Config) -> None:
        self.events, self.strength = events, Strength.fit(events.columns, config.damping)
        self._confidence = np.float32(config.confidence)
        self.confidences = self._confidence * self.strength.of(events.columns)

    @functools.cached_property
    def oldest_first(self) -> np.ndarray:
        return oldest_first(self.events.columns, self.events.summary.counts[0])

    def trend(self, half_life: str | None) -> Trend:
        """With an entry for the spare row."""
        return Trend.of(
            self.events.columns, self.confidences / self._confidence, len(self.events.ids[1]) + 1, half_life
        )

    def recent_taste(self, items: np.ndarray, config: Config, half_life: float, users: np.ndarray) -> np.ndarray:
        """For these users: (Q'Q + penalty)^-1 times the sum of their items, each by its confidence and freshness.

        ALS leaves the items in their eigenbasis, so that inverse is a division.
        """
        from scipy import sparse

        counts, events = np.append(self.events.summary.counts[0], 0), self.events.columns
        wanted = np.zeros(len(counts), bool)
        wanted[users] = True
        order = self.oldest_first[np.repeat(wanted, counts)]
        fresh = freshness(events.user[order], events.time[order], half_life) if len(order) else np.empty(0, np.float32)
        order, fresh = order[fresh > _NEGLIGIBLE], fresh[fresh > _NEGLIGIBLE]
        entries = fresh * self.confidences[order], (events.user[order], events.item[order])
        matrix = sparse.csr_array(entries, (len(counts), len(items)))[users]
        spectrum = np.einsum("nk,nk->k", items, items)
        penalties = np.maximum(counts * config.penalties(counts), 1e-6).astype(np.float32)[users]
        taste = np.empty((len(users), items.shape[1]), np.float32)

        def solve(rows: slice) -> None:
            taste[rows] = matrix[rows] @ items / (spectrum + penalties[rows, None])

        parallel(solve, cut(len(users), 4096), config.threads)
        return taste
