"""mfrec as a scikit-learn estimator. It needs the extra `sklearn`."""

from dataclasses import field, fields, make_dataclass
from typing import Any, Self

import numpy as np

import mfrec
from mfrec.config import Config
from mfrec.data.read.roles import find_column
from mfrec.errors import InputError, require, warn

require("sklearn", "sklearn", "mfrec.sklearn")

from sklearn.base import BaseEstimator, RegressorMixin  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data  # noqa: E402

__all__ = ["MatrixFactorization"]

# scikit-learn finds parameters in the signature of __init__, so that is made from the settings. None is each default.
_Parameters: Any = make_dataclass(
    "_Parameters", [(own.name, Any, field(default=None)) for own in fields(Config)], kw_only=True, eq=False, repr=False
)


class MatrixFactorization(RegressorMixin, _Parameters, BaseEstimator):
    """X has two columns, the user and then the item, and y the ratings. Parameters are the settings of `mfrec.train`.

    After `fit`, `model_` is the `mfrec.Model`. Repeated pairs are averaged. With goal="lists" they are summed, y may be
    left out, and `score` is the NDCG.
    """

    def _ids(self, X: Any, fitting: bool) -> tuple[Any, Any]:
        X = X if hasattr(X, "columns") else X if isinstance(X, np.ndarray) else np.array(X, dtype=object)
        if len(X.shape) != 2 or X.shape[1] != 2:
            raise InputError(f"X must have two columns, the user and the item, but its shape is {X.shape}.")
        validate_data(self, X, reset=fitting, skip_check_array=True)
        if isinstance(X, np.ndarray):
            return X[:, 0], X[:, 1]
        first, second = getattr(X, "column_names", X.columns)
        if find_column([str(first), str(second)], "user") == 1:
            warn(f"X has {first!r} and then {second!r}, but its first column is taken for the users.")
        return X[first], X[second]

    def _ratings(self, X: Any, y: Any, fitting: bool) -> mfrec.Ratings:
        rated = Config(goal=self.goal, loss=self.loss).objective.predicts_ratings
        if y is None and rated:
            raise InputError("This estimator requires y to be passed, but the target y is None.")
        y = y if y is None else column_or_1d(y, warn=True)
        return mfrec.Ratings.from_arrays(*self._ids(X, fitting), y, duplicates="mean" if rated else "sum")

    def fit(self, X: Any, y: Any = None) -> Self:
        self.model_ = mfrec.train(self._ratings(X, y, True), **self.get_params())
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict(*self._ids(X, False)).astype(np.float64)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R squared; or for a model that predicts no ratings, the NDCG of its ten best items."""
        check_is_fitted(self)
        if Config.from_dict(self.model_.config).objective.predicts_ratings:
            return super().score(X, y, sample_weight)
        return self.model_.evaluate(self._ratings(X, y, False)).ndcg or 0.0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = True
        tags.non_deterministic = not self.deterministic and self.threads != 1
        return tags
