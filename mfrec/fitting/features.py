"""Side features in a run: they pull each row toward those like it, and give a row to whatever has no ratings."""

import copy
import functools
import zlib

import numpy as np

from mfrec.backends.base import Epoch, Rows
from mfrec.config import AUDIENCE_FACTORS, Config, Run
from mfrec.data.hold.ids import IdMap
from mfrec.data.hold.store import Store
from mfrec.data.read.features import read_features
from mfrec.errors import InputError, Message, Setting, warn
from mfrec.fitting.ridge import Ridge, ridge_for
from mfrec.model.parts.base import SIDES
from mfrec.model.parts.encoding import SparseMatrix, encoded, fit_encoding, warn_of_gaps
from mfrec.model.parts.features import Profile
from mfrec.model.weights import Weights

# In a regression, a row with n ratings has the weight n / (n + damping). The profile goes more by the much rated rows,
# since most ratings of new items will be of those that become hits. For lists, to be picked seldom is itself
# what is predicted, so all rows count alike.
PRIOR_DAMPING, PROFILE_DAMPING = 10, 100
ENCODING = "words "  # starts a fingerprint. Releases that used no words made other features of the same table.


class SideFeatures:
    """Those of one side. `of_rated` has a row for each that has training ratings, in a model's order."""

    def __init__(self, side: int, ratings: Store, run: Run, encoding: str) -> None:
        role, ids = SIDES[side], ratings.ids[side]
        source, wanted = getattr(run, f"{role}_features"), getattr(run, f"{role}_columns")
        table = read_features(source, role, wanted, encoding, ids)
        self._side, self.ids, self._places = side, table.ids, table.ids.find(ids.names)
        rated = np.flatnonzero(ratings.summary.counts[side])
        places = self._places[rated]
        _tell_of_matches(table.name, role, table.ids, ids.take(rated), places < len(table.ids))
        self.columns = fit_encoding(table, places[places < len(table.ids)], bool(wanted))
        self.matrix = encoded(self.columns, table)
        warn_of_gaps(self.columns, table)
        self._take_counts(ratings.summary.counts[side])

    def _take_counts(self, counts: np.ndarray) -> None:
        self._rated = np.flatnonzero(counts)
        self._counts, places = counts[self._rated], self._places[self._rated]
        self._listed = places < len(self.ids)
        self.of_rated = self.matrix[places * self._listed].multiply(self._listed[:, None]).tocsr()
        self._ridge: Ridge | None = None  # for the profile
        vars(self).pop("_for_priors", None)

    def for_ratings(self, ratings: Store) -> "SideFeatures":
        other = copy.copy(self)
        other._take_counts(ratings.summary.counts[self._side])
        return other

    @property
    def fingerprint(self) -> str:
        parts = self.of_rated.data, self.of_rated.indices, self.of_rated.indptr
        return ENCODING + "".join(f"{zlib.crc32(part.data):08x}" for part in parts)

    @functools.cached_property
    def _for_priors(self) -> tuple[SparseMatrix, Ridge]:
        """A trained row's prior also goes by its count, as it does without features."""
        from scipy import sparse

        logs = np.log(self._counts) - np.log(self._counts).mean()
        design = sparse.hstack([self.of_rated, np.c_[logs, logs**2 / 2, ~self._listed]], "csr", np.float32)
        return design, ridge_for(design, self._counts / (self._counts + PRIOR_DAMPING))

    def pull(self, rows: Rows, epoch: Epoch, config: Config) -> None:
        """Before an epoch of SGD: make the rows decay toward their features' rows, where kernels let them decay to 0.

        A bias has a prior for that. Factors are given ahead what the epoch's penalty will take from their prior.
        """
        (design, ridge), rated = self._for_priors, self._rated
        profile = Profile([], ridge.fit_rows(rows.factors[rated], rows.bias[rated]))
        factors, biases = profile.rows(design, config.nonnegative)
        if config.biases:
            rows.prior[rated] = biases
        if not config.step_rule.moments:  # what Adam's penalty takes is not known ahead
            steps = epoch.lr / np.sqrt(1 + epoch.decay * self._counts)
            lost = 1 - (1 - (steps * rows.reg[rated]).clip(max=1)) ** self._counts
            first = AUDIENCE_FACTORS * config.audience_factors * self._side
            rows.factors[rated, first:] += lost[:, None].astype(np.float32) * factors[:, first:]

    def profile(self, factors: np.ndarray, biases: np.ndarray, config: Config) -> Profile:
        """Of a model's rated rows."""
        if self._ridge is None:
            damping = PROFILE_DAMPING * config.objective.predicts_ratings
            self._ridge = ridge_for(self.of_rated, self._listed * self._counts / (self._counts + damping))
        return Profile(self.columns, self._ridge.fit_rows(factors, biases))

    def start_unrated(self, rows: Rows, config: Config) -> None:
        """Give each row that has features but no ratings what those predict, to start from."""
        unrated = np.setdiff1d(np.flatnonzero(self._places < len(self.ids)), self._rated)
        profile = self.profile(rows.factors[self._rated], rows.bias[self._rated], config)
        rows.factors[unrated], rows.bias[unrated] = profile.rows(self.matrix[self._places[unrated]], config.nonnegative)


BothFeatures = tuple[SideFeatures | None, SideFeatures | None]


def features_of(features: BothFeatures, ratings: Store) -> BothFeatures:
    """The same features, for other ratings with the same indices."""
    users, items = (side and side.for_ratings(ratings) for side in features)
    return users, items


def _tell_of_matches(name: str, role: str, listed_ids: IdMap, rated_ids: IdMap, listed: np.ndarray) -> None:
    if not listed.any():
        raise InputError(
            f"No id in {name} has ratings. It has {role}s such as {listed_ids.names[0].as_py()!r}, and the ratings "
            f"such as {rated_ids.names[0].as_py()!r}. The ids must be in its first column."
        )
    if not listed.all():
        example = rated_ids.names[int(listed.argmin())].as_py()
        warn(f"{name} lacks {(~listed).sum():,} of the {len(listed):,} rated {role}s, such as {example!r}.")
    if (unrated := np.flatnonzero(rated_ids.find(listed_ids.names) == len(rated_ids))).size:
        warn(
            f"{len(unrated):,} {role}(s) in {name} have no training ratings, such as "
            f"{listed_ids.names[int(unrated[0])].as_py()!r}. The model goes by their features alone."
        )


def features_for(ratings: Store, run: Run, encoding: str) -> BothFeatures:
    users, items = (
        None if source is None else SideFeatures(side, ratings, run, encoding)
        for side, source in enumerate((run.user_features, run.item_features))
    )
    return users, items


def with_new_rows(weights: Weights, side: int, source: object, encoding: str, config: Config) -> Weights:
    """For the users, or items, in a table of features that came after training."""
    role, profile = SIDES[side], weights.profiles.get(side)
    if profile is None:
        setting = Setting(f"{role}_features")
        raise InputError(
            Message("This model was trained without {}, so it cannot use any. Train it with them.", setting)
        )
    apart = [column.name for column in profile.columns if column.kind != "vector"]
    table = read_features(source, role, None, encoding, weights.ids[side], apart)
    matrix = encoded(profile.columns, table)
    warn_of_gaps(profile.columns, table)
    return weights.with_unrated(side, table.ids, matrix, config.nonnegative)
