"""The public face of a model. Everything here is in the user's own ids."""

import copy
import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mfrec.config import Config, Ranking, Reading, Run
from mfrec.data.hold.store import Store
from mfrec.data.ratings import Ratings, need_for, open_store
from mfrec.errors import InputError, suggest
from mfrec.model.export import EXPORTS
from mfrec.model.file import read_model, write_model
from mfrec.model.foldin import fold_in
from mfrec.model.metrics import Metrics, measure_errors, measure_ranking, warn_if_worse_than_mean, warn_of_overlap
from mfrec.model.weights import Weights
from mfrec.runtime.files import PathLike, Paths
from mfrec.runtime.interrupts import interruptible

if TYPE_CHECKING:
    from mfrec.model.ranking import Ranker
    from mfrec.model.topn import Lists


def _is_one(ids: Any) -> bool:
    return isinstance(ids, str) or not hasattr(ids, "__iter__")


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


class Recommendations(list[tuple[str, float]]):
    """(item id, score) pairs, best first. `cold` is true if the user is unknown, and these are just popular items."""

    cold = False


class Model:
    """A trained model, from `train` or `load`.

        prediction = mean + user bias + item bias + unit * user factors . item factors

    clipped to the range of the training ratings. A user or item that was not in training adds nothing. Row n of
    `user_factors` and `user_biases` belongs to `user_ids[n]`, and likewise for items.
    """

    def __init__(self, weights: Weights, config: dict[str, Any], history: list[dict[str, Any]]) -> None:
        self._weights, self._config, self._history = weights, config, history
        self._settings = Config.from_dict(config)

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
        users, items, scale, seen, *_ = self._weights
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

    @interruptible
    def predict(self, users: Any, items: Any) -> Any:
        """The rating of each (user, item), as float32. One id pairs with all on the other side; two give a float."""
        user = self._weights.users.ids.lookup([users] if _is_one(users) else users, "user")
        item = self._weights.items.ids.lookup([items] if _is_one(items) else items, "item")
        if len(user) != len(item) and not _is_one(users) and not _is_one(items):
            raise InputError(f"The columns differ in length: {len(user):,} users, {len(item):,} items.")
        user, item = np.broadcast_arrays(user, item)
        predictions = self._weights.predict(user, item)
        return float(predictions[0]) if _is_one(users) and _is_one(items) else predictions

    @interruptible
    def evaluate(self, ratings: Ratings | Paths, top: int | None = None, *, relevant: float | None = None) -> Metrics:
        """Errors on these ratings; and with `top`, or if the model predicts none, the quality of lists of that length.

        With `relevant`, only ratings of at least that count as hits in a list.
        """
        run = Run(top=top, relevant=relevant)  # type: ignore[arg-type]
        store = open_store(ratings, Reading(), need_for(self._settings.loss))
        metrics = self._measure(store.spelled_as(self._weights.ids), run)
        if metrics.rmse and store.summary.std:  # else these are pairs for the lists alone
            warn_if_worse_than_mean(metrics)
        return metrics

    def _measure(self, store: Store, run: Run) -> Metrics:
        metrics = measure_errors(self._weights, store, self._settings)
        warn_of_overlap(self._weights, store)
        if run.metric(self._settings) != "ndcg":
            return metrics
        return replace(metrics, **measure_ranking(self._ranker, store, Ranking(run.top), run.relevant))

    @functools.cached_property
    def _ranker(self) -> "Ranker":
        from mfrec.model.ranking import Ranker

        return Ranker(self._weights, self._settings.objective)

    def _named(self, batches: Iterable["Lists"]) -> list[Recommendations]:
        return [
            Recommendations(zip(self.item_ids[items[items >= 0]], scores.tolist(), strict=False))
            for lists in batches
            for items, scores in zip(lists.items, lists.scores, strict=True)
        ]

    @interruptible
    def recommend(
        self,
        user: Any,
        top: int = 10,
        *,
        candidates: Any = None,
        exclude: Any = None,
        min_ratings: int | None = None,
        include_seen: bool = False,
    ) -> Any:
        """The best unseen items for one user, as `Recommendations`; or for a sequence of users, a list of those."""
        options = Ranking(top, min_ratings, include_seen)  # type: ignore[arg-type]
        users = self._weights.users.ids.lookup([user] if _is_one(user) else user, "user")
        lists = self._named(self._ranker.recommend(users, options, self._ranker.barriers(options, candidates, exclude)))
        for n in np.flatnonzero(users == len(self._weights.users.ids)):
            lists[n].cold = True
        return lists[0] if _is_one(user) else lists

    def _known_items(self, ids: Any) -> np.ndarray:
        ids, known = list(ids), self._weights.items.ids
        items = known.lookup(ids, "item")
        for n in np.flatnonzero(items == len(known)):
            raise InputError(f"The model has no item {ids[n]!r}. Its ids are such as {known.names[0].as_py()!r}.")
        return items

    @interruptible
    def similar(
        self, item: Any, top: int = 10, *, candidates: Any = None, exclude: Any = None, min_ratings: int | None = None
    ) -> Any:
        """The items nearest to one item by cosine, as `Recommendations`; for a sequence of items, a list of those."""
        options = Ranking(top, min_ratings)  # type: ignore[arg-type]
        items = self._known_items([item] if _is_one(item) else item)
        lists = self._named(self._ranker.similar(items, options, self._ranker.barriers(options, candidates, exclude)))
        return lists[0] if _is_one(item) else lists

    @interruptible
    def fold_in(self, ratings: Ratings | Paths) -> "Model":
        """A new model that also serves the users in `ratings`. The items stay as they are, so nothing is trained.

        A file without a column of users has the ratings of one, whose id is "me".
        """
        store = open_store(ratings, Reading(), need_for(self._settings.loss), solo=True).spelled_as(self._weights.ids)
        return Model(fold_in(self._weights, self._settings, store), self._config, self._history)

    @interruptible
    def export(self, path: PathLike, format: str) -> None:
        """Write "parquet" vectors; or a "libmf" model, with its id map beside it as PATH.ids.csv."""
        if format not in EXPORTS:
            raise InputError(f"Unknown format {format!r}. {suggest(str(format), EXPORTS)}")
        EXPORTS[format](self._weights, path)

    @interruptible
    def save(self, path: PathLike) -> None:
        """Write one safetensors file. An existing file is replaced only once the new one is whole."""
        write_model(path, self._weights, self._config, self._history)


@interruptible
def load(path: PathLike) -> Model:
    return Model(*read_model(path))


def weights_of(model: Model) -> Weights:
    """For mfrec's own packages. It is no member of Model, whose members are a promise to users."""
    return model._weights
