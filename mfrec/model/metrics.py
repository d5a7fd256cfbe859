"""How good a model is on ratings that it has not seen."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfrec.data.store import Store
from mfrec.errors import warn
from mfrec.model.weights import Weights, translated


@dataclass(frozen=True)
class Metrics:
    """What `Model.evaluate` measured. A figure that was not measured is None."""

    ratings: int = 0
    cold: int = 0  # ratings whose user or item was not in training
    rmse: float | None = None
    mae: float | None = None
    rmse_warm: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """The object that `mfrec evaluate --json` prints."""
        test = {"ratings": self.ratings, "cold": self.cold}
        return {"rmse": self.rmse, "mae": self.mae, "rmse_warm": self.rmse_warm, "test": test}


def measure_errors(weights: Weights, ratings: Store, threads: int | None = None) -> Metrics:
    indices = weights.indices(ratings)
    squares = warm_squares = absolute = 0.0
    warm_count = 0
    for user, item, value in (translated(batch, indices) for batch in ratings.batches()):
        errors = np.abs(weights.predict(user, item, threads).astype(np.float64) - value)
        warm = weights.warm(user, item)
        absolute += float(errors.sum())
        squares += float(np.square(errors, out=errors).sum())
        warm_squares += float(errors[warm].sum())
        warm_count += int(np.count_nonzero(warm))
    if not warm_count:
        first = next(ratings.batches())
        warn(
            f"NO test pair is known to the model, so the scores say nothing. The test ratings have user "
            f"{ratings.ids[0].names[first.user[0]].as_py()!r} and item {ratings.ids[1].names[first.item[0]].as_py()!r}; "
            f"training had user {weights.users.ids.names[0].as_py()!r} and item {weights.items.ids.names[0].as_py()!r}. "
            "Check the spelling of the ids, and --columns."
        )
    count = len(ratings)
    rmse_warm = math.sqrt(warm_squares / warm_count) if warm_count else None
    return Metrics(count, count - warm_count, math.sqrt(squares / count), absolute / count, rmse_warm)
