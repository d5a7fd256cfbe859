"""The start and the finish of Gibbs sampling. Its state is the mean of the draws so far."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mfrec.backends.base import Job, State
from mfrec.data.hold.coo import in_memory
from mfrec.data.hold.posterior import TimelinePosterior
from mfrec.data.hold.store import Store
from mfrec.data.hold.weighting import uses_weights
from mfrec.fitting.complete import fetched, places_among, stepped
from mfrec.fitting.features import BothFeatures, features_of
from mfrec.fitting.finish import Fit, to_weights
from mfrec.fitting.initial import random_rows
from mfrec.fitting.loop import Loop
from mfrec.fitting.timing import empty_timeline
from mfrec.model.parts import Spread, Time
from mfrec.model.parts.encoding import SparseMatrix
from mfrec.model.weights import Weights

if TYPE_CHECKING:
    from mfrec.backends.cpu.gibbs.solver import GibbsSolver

MOST_FEATURES = 1200


class GibbsLoop(Loop):
    backend: "GibbsSolver"

    def _open_backend(self, job: Job) -> None:
        from mfrec.backends.cpu.gibbs.solver import GibbsSolver

        job = _with_features(replace(job, weighted=uses_weights(job.ratings, self.config)), self.features)
        if self.config.timed:  # the chain finds the values itself
            job = replace(job, ratings=(ratings := in_memory(job.ratings)), timeline=empty_timeline(ratings)[0])
        self.job, self.backend = job, GibbsSolver(job)

    def initial_state(self) -> State:
        """The mean of no draws is zero."""
        arrays, config = self.backend.arrays, replace(self.config, init_std=0)
        users, items = (random_rows(arrays, self.job.counts[n], self.starts_in_fp32[n], config, n) for n in (0, 1))
        return users, items

    def memory(self) -> dict[str, np.ndarray]:
        return self.backend.memory()

    def fit(self) -> Fit:
        return super().fit()._replace(parts=_fit_of(self.backend, self.features).parts)

    def completed(self, whole: Store, added: Store) -> Weights:
        """A Newton step cannot renew what the chain has learnt of each row's prior and noise, so an epoch follows."""
        state, time = fetched(self.kept_state()), _time_of(self.backend)
        timeline = TimelinePosterior(time.timeline, *self.backend.time_evidence()) if time else None
        job, features = stepped(state, self, timeline, whole, added), features_of(self.features, whole)
        sampler = self.backend.continued(_with_features(job, features), state, places_among(self.job, whole))
        self.close()
        return to_weights(sampler.export, _fit_of(sampler, features), self.config.keep_seen)


def _with_features(job: Job, features: BothFeatures) -> Job:
    users, items = (side and _most_common(side.of_rated) for side in features)
    return replace(job, features=(users, items))


def _most_common(matrix: SparseMatrix) -> SparseMatrix:
    """Each sweep takes the cube of the number of features in time, so the rarest of very many are left out."""
    kept = np.sort(np.argsort(-matrix.getnnz(0), kind="stable")[:MOST_FEATURES])
    return matrix if len(kept) == matrix.shape[1] else matrix[:, kept]


def _time_of(sampler: "GibbsSolver") -> Time | None:
    timeline, unit = sampler.job.timeline, np.float32(sampler.job.scale.unit)
    return Time(timeline.with_values(sampler.time_values * unit)) if timeline else None


def _fit_of(sampler: "GibbsSolver", features: BothFeatures) -> Fit:
    job, unit = sampler.job, np.float32(sampler.job.scale.unit)
    users, items = (side * np.array([unit, unit**2]) for side in sampler.spreads)
    return Fit(job.ratings, job.config, job.scale, features, (_time_of(sampler), Spread((users, items))))
