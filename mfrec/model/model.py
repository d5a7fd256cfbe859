"""The public face of a model. Everything here is in the user's own ids."""

import copy
from typing import Any

import numpy as np

from mfrec.config import Reading
from mfrec.data.ratings import Ratings, open_store
from mfrec.data.readers import Paths
from mfrec.errors import InputError
from mfrec.model.file import read_model, write_model
from mfrec.model.metrics import Metrics, measure_errors
from mfrec.model.weights import Weights
from mfrec.runtime.files import PathLike


def _is_one(ids: Any) -> bool:
    return isinstance(ids, str) or not hasattr(ids, "__iter__")


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


class Model:
    """A trained model, from `train` or `load`.

        prediction = mean + user bias + item bias + unit * user factors . item factors

    clipped to the range of the training ratings. A user or item that was not in training adds nothing. Row n of
    `user_factors` and `user_biases` belongs to `user_ids[n]`, and likewise for items.
    """

    def __init__(self, weights: Weights, config: dict[str, Any], history: list[dict[str, Any]]) -> None:
        self._weights, self._config, self._history = weights, config, history

    def __repr__(self) -> str:
        return "<Model: {users:,} users, {items:,} items, {factors} factors in {dtype}>".format(**self.describe())

    user_ids = property(lambda self: self._weights.users.ids.texts)
    item_ids = property(lambda self: self._weights.items.ids.texts)
    user_factors = property(lambda self: _read_only(self._weights.users.factors))
    item_factors = property(lambda self: _read_only(self._weights.items.factors))
    user_biases = property(lambda self: _read_only(self._weights.users.biases))
    item_biases = property(lambda self: _read_only(self._weights.items.biases))
    mean = property(lambda self: self._weights.scale.mean)
    unit = property(lambda self: self._weights.scale.unit)
    config = property(lambda self: dict(self._config), doc="The resolved settings: keyword arguments of `train`.")
    history = property(lambda self: copy.deepcopy(self._history), doc="One record an epoch.")

    def describe(self) -> dict[str, Any]:
        """What `mfrec inspect MODEL --json` prints."""
        users, items, scale, seen = self._weights
        return {
            "ratings": int(users.counts.sum()),
            "users": len(users.ids),
            "items": len(items.ids),
            "mean": scale.mean,
            "factors": users.factors.shape[1],
            "dtype": users.factors.dtype.name,
            "factor_bytes": users.factors.nbytes + items.factors.nbytes,
            "seen": seen is not None,
            "config": self.config,
            "history": self.history,
        }

    def predict(self, users: Any, items: Any) -> Any:
        """The rating of each (user, item), as a float32 array. One id pairs with all on the other side; two give a float."""
        user = self._weights.users.ids.lookup([users] if _is_one(users) else users, "user")
        item = self._weights.items.ids.lookup([items] if _is_one(items) else items, "item")
        if len(user) != len(item) and not _is_one(users) and not _is_one(items):
            raise InputError(f"The columns differ in length: {len(user):,} users, {len(item):,} items.")
        predictions = self._weights.predict(*np.broadcast_arrays(user, item))
        return float(predictions[0]) if _is_one(users) and _is_one(items) else predictions

    def evaluate(self, ratings: Ratings | Paths) -> Metrics:
        return measure_errors(self._weights, open_store(ratings, Reading()))

    def save(self, path: PathLike) -> None:
        """Write one safetensors file. An existing file is replaced only once the new one is whole."""
        write_model(path, self._weights, self._config, self._history)


def load(path: PathLike) -> Model:
    return Model(*read_model(path))
