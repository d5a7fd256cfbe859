"""How a blended model scores the items that have features but no events.

Features say what kind of item it is, and so they match what a user has always liked better than what the user did last.
Such an item's factors are therefore multiplied with the user's lasting taste, and not with the blend's vector.
"""

import numpy as np

from mfrec.model.blending import signal_kernels as kernels
from mfrec.model.blending.signal_kernels import Histories

PENALTY = 2.5  # times the root of a user's number of items, about as in ALS with its default settings
# Features predict the factors that an item would have if it sold. Many never do, and would crowd out those that have.
UNPROVEN = np.float32(0.5)


class NewItems:
    def __init__(self, factors: np.ndarray, mask: np.ndarray, item_columns: np.ndarray) -> None:
        self._typical = np.median(item_columns[:, ~mask], 1)
        self._factors, self.mask, self._ones = factors, mask, np.ones(len(factors), np.float32)
        rated = factors[~mask]
        spectrum, self._rotation = np.linalg.eigh(rated.T @ rated)
        self._spectrum = spectrum.clip(min=0)

    def apart(self) -> list[np.ndarray]:
        """The factors with zeros for the new items, and with zeros for all others."""
        return [self._factors * mask[:, None] for mask in (~self.mask, self.mask)]

    def offsets(self, item_weights: np.ndarray) -> np.ndarray:
        """A blend may weigh popularity negatively, but that must not favour a new item over a typical one."""
        return (item_weights @ self._typical).clip(max=0)

    def vectors(self, histories: Histories, blended: np.ndarray) -> np.ndarray:
        """Each user's lasting taste: (Q'Q + penalty)^-1 times the sum of their items' factors.

        It is scaled to UNPROVEN times the size of `blended`, by the scores that each gives the rated items.
        A user without events keeps the direction of `blended`.
        """
        sums, sizes = np.zeros_like(blended), np.diff(histories.starts)[:, None].astype(np.float32)
        kernels.add_directions(histories, np.ones((len(sums), 1), np.float32), self._factors, self._ones, sums)
        lasting = sums @ self._rotation / (self._spectrum + PENALTY * np.sqrt(sizes.clip(min=1)))
        wanted, found = (np.square(rows) @ self._spectrum for rows in (blended @ self._rotation, lasting))
        scaled = lasting @ self._rotation.T * np.sqrt(wanted / found.clip(min=1e-30))[:, None]
        return UNPROVEN * np.where(found[:, None] > 1e-30, scaled, blended)

    def shares(self, items: np.ndarray, weights: np.ndarray, item: int) -> np.ndarray:
        """In proportion to what each of one user's items adds to a new item's score."""
        inverse = self._factors[item] @ self._rotation / (self._spectrum + PENALTY * np.sqrt(max(len(items), 1)))
        return weights * (self._factors[items] @ (self._rotation @ inverse))
