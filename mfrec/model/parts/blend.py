"""The signals of a blended model of lists, and the weights that it has learnt for them.

    score = the sum over the columns of weight * column

The first columns are products of a vector with the item's factors, and the next describe the item alone. Then each
sparse signal x has one column log(1 + bend * x) for each bend. The logarithm is `bent` in
blending/signal_kernels.py. A user's weights are a sum over three gates: 1, 1 / sqrt(their number of items), and the
freshness of their last event, which halves with every half-life before the model's latest time.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from mfrec.model.parts.base import Part, Stored
from mfrec.model.parts.popularity import LEAST_WEIGHT
from mfrec.runtime.ndarrays import all_finite
from mfrec.runtime.tensorfile import Facts, Tensors, expect

# A view gives each of a user's items a weight. The first three add up to 1: over all items, over the recent baskets,
# and over the last one. SEEN is 1. The others are the item's rate for each basket, over ever longer times.
ALL, RECENT, LAST, SEEN, LATELY, OFTEN, USUALLY, EVER = VIEWS = range(8)


class Signal(NamedTuple):
    """The sum of a table's rows for a user's items, each by its weight in a view."""

    name: str  # as `explain` gives it
    table: str | None  # None stands for the item itself
    view: int
    twice: bool = False  # the table is applied again, to the best items of the signal before this one


TASTES = (ALL, RECENT, LAST)  # the views whose mean direction in the factors is a signal
SPARSE = (
    *(Signal("again", None, view) for view in (SEEN, LATELY, OFTEN, USUALLY, EVER)),
    Signal("again", "again", SEEN),
    Signal("together", "together", ALL),
    Signal("together", "together", ALL, twice=True),
    Signal("together", "together", RECENT),
    Signal("together", "together", LAST),
    Signal("follows", "follows", RECENT),
    Signal("follows", "follows", RECENT, twice=True),
    Signal("follows", "follows", LAST),
    Signal("follows", "next", RECENT),
    Signal("follows", "next", LAST),
    Signal("precedes", "precedes", RECENT),
    Signal("precedes", "precedes", LAST),
    Signal("ease", "ease", ALL),
)
BENDS = (1.0, 10.0, 100.0)
VECTORS, OF_ITEM = 1 + len(TASTES), 3  # columns
DENSE = VECTORS + OF_ITEM
COLUMNS = ("factors",) * VECTORS + ("popularity",) * OF_ITEM + tuple(signal.name for signal in SPARSE for _ in BENDS)
GATES = 3


def plain_weights(trend: float | None) -> np.ndarray:
    """Those that give the lists of a model without a blend."""
    weights, trend = np.zeros((GATES, len(COLUMNS)), np.float32), max(trend or 0, LEAST_WEIGHT)
    weights[0, [0, VECTORS]] = 4 / (1 + trend), 4 * trend / (1 + trend)
    return weights


@dataclass(frozen=True, eq=False)
class Blend(Part):
    """It takes the place of the sum of the factors' and popularity's terms, which are among its signals."""

    weights: np.ndarray  # float32 [2, GATES, COLUMNS]: for lists without seen items, and with them
    split: str | None = None  # how the slice that it learnt from was cut
    events: int = 0  # that the model had when it got these weights

    def stored(self) -> tuple[Tensors, Facts]:
        return {"blend_weights": self.weights}, {"blend": {"split": self.split, "events": self.events}}

    @classmethod
    def load(cls, file: Stored) -> Self | None:
        if "blend" not in file.facts:
            return None
        part = cls(file.tensors["blend_weights"], file.facts["blend"]["split"], int(file.facts["blend"]["events"]))
        fits = part.weights.shape == (2, GATES, len(COLUMNS)) and part.weights.dtype == np.float32
        expect(fits and all_finite(part.weights) and part.split in (None, "random", "time", "last", "next"), "blend")
        return part
