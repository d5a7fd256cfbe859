"""SGD's start, pass and finish."""

import math
from dataclasses import replace

from mfrec.backends import open_sgd
from mfrec.backends.base import Backend, Epoch, Job, State, gathered, on_host
from mfrec.config import AUDIENCE_FACTORS, Config
from mfrec.data.hold.coo import Coo, in_memory
from mfrec.data.hold.posterior import TimelinePosterior
from mfrec.data.hold.store import Store
from mfrec.data.hold.weighting import uses_weights
from mfrec.fitting.clock import working_time
from mfrec.fitting.complete import continued, fetched, stepped
from mfrec.fitting.features import BothFeatures, features_of
from mfrec.fitting.finish import Fit, as_they_lie, to_weights
from mfrec.fitting.initial import random_rows
from mfrec.fitting.likes import as_targets
from mfrec.fitting.loop import Loop, Record
from mfrec.methods.sgd.audience import audience_factors, renew_audience_with
from mfrec.methods.sgd.biases import biases_alone, initial_biases, weighted_counts
from mfrec.model.parts import Time
from mfrec.model.parts.base import Both
from mfrec.model.weights import Weights
from mfrec.runtime.host import release_freed_memory
from mfrec.runtime.threads import single_blas


def fits_stored_values(config: Config) -> bool:
    """If so, a backend can stream the ratings, and score them by its rows."""
    return not config.timed and not config.objective.log_odds


class SgdLoop(Loop):
    backend: Backend
    _timeline: TimelinePosterior | None = None
    _final: State | None = None  # what the backend has handed over

    def _open_backend(self, job: Job) -> None:
        self.job = job = replace(job, weighted=uses_weights(job.ratings, self.config))
        if self.config.timed:
            from mfrec.methods.sgd.timing import without_time

            self._timeline, ratings = without_time(in_memory(job.ratings), job.weighted, self.config.seed)
            self.job = replace(job, ratings=ratings, timeline=self._timeline.timeline)
        self.backend = open_sgd(self.job)

    @property
    def _backend_scores(self) -> bool:
        return fits_stored_values(self.config) and not any(self.features)

    def _start_from(self, state: State) -> None:
        self.backend.take_over(state)

    def final_state(self) -> State:
        if self.best is None and self._final is None:
            self._final = on_host(self._checked(self.backend.hand_over()), self.backend.arrays)
            if self.backend.in_host_memory:  # its blocks are of no more use, whereas a cluster still holds the factors
                self.backend.close()
                self._make_room()
        return self._final or self.kept_state()

    def to_measure(self) -> Weights:
        in_place = self._backend_scores and self.backend.in_host_memory
        return as_they_lie(self.final_state(), self.fit()) if in_place else super().to_measure()

    def close(self) -> None:
        self._final = None
        super().close()

    def _make_room(self) -> None:
        """Only for large tables, since memory that is given back is slow to take again."""
        if sum(map(len, self.job.counts)) * self.config.factors > 1 << 25:
            release_freed_memory()

    def _watch(self) -> None:
        for name, store in self.watched.items() if self._backend_scores else ():
            self.backend.watch(name, _in_indices_of(self.job.ratings, store))

    def _watched_errors(self) -> Record:
        if not self._backend_scores:
            return super()._watched_errors()
        return {
            f"{name}_rmse": math.sqrt(self.backend.score(name) / len(store)) for name, store in self.watched.items()
        }

    def initial_state(self) -> State:
        backend, job, config = self.backend, self.job, self.config
        arrays, xp = backend.arrays, backend.arrays.xp
        # The counts are floats, because Torch would divide integers in float32 where NumPy takes float64.
        counts, weighted = [arrays.asarray(side, xp.float64) for side in job.counts], weighted_counts(backend, job)
        passes = 2 if config.epochs < 8 else 4  # over the ratings. Four gain 0.1% of RMSE, but would slow a short run.
        leading = [None, None]
        if config.audience_factors:
            audience = audience_factors(backend, job, weighted, passes)
            leading = [arrays.zeros((len(counts[0]), AUDIENCE_FACTORS), xp.float32), audience]
        self._make_room()
        users, items = (random_rows(arrays, counts[n], self.starts_in_fp32[n], config, n, leading[n]) for n in (0, 1))
        if config.biases and not config.objective.predicts_ratings:  # popularity: the best ranking without factors
            popularity = xp.log(counts[1].clip(min=1) / counts[1][counts[1] > 0].mean())
            items.bias[:] = items.prior[:] = popularity * (counts[1] > 0)
        elif config.biases:
            initial_biases(backend, job, weighted, (users, items), passes - 1)
        return users, items

    def _run_pass(self, number: int) -> Record:
        policy = self.policy
        epoch = Epoch(number, *self.config.step_rule.step(self.config, number), policy.samples(number), policy.bits())
        if any(self.features):
            self._pull_toward_features(epoch)
        outcome = self.backend.run_epoch(epoch)
        record, start = self._record_of(outcome, epoch.lr), working_time()
        if outcome.gradients:
            record |= policy.observe(number, outcome.gradients)
            if any(record.get("promoted", {}).values()):
                self.backend.promote(policy.in_fp32)
            record["switching_seconds"] = working_time() - start
        return record

    def _pull_toward_features(self, epoch: Epoch) -> None:
        state = gathered(on_host(self._checked(self.backend.hand_over()), self.backend.arrays))
        with single_blas():
            for features, rows in zip(self.features, state, strict=True):
                if features:
                    features.pull(rows, epoch, self.config)
        self.backend.take_over(state)

    def fit(self) -> Fit:
        return super().fit()._replace(parts=_fit_of(self.job, self.features).parts)

    def completed(self, whole: Store, added: Store) -> Weights:
        config = self.config
        if config.objective.continuation:
            return continued(self, whole, config.objective.continuation)
        state, added = fetched(self.final_state()), as_targets(added, config)
        self.close()  # what follows needs the memory
        if config.audience_factors:
            renew_audience_with(whole, state[1].factors, self.job)
            self._make_room()
        job = stepped(state, self, self._timeline, whole, added)
        self._make_room()
        return to_weights(lambda: state, _fit_of(job, features_of(self.features, whole)), config.keep_seen)

    def biases_alone(self) -> Both | None:
        return biases_alone(self.backend, self.job) if fits_stored_values(self.config) else None


def _fit_of(job: Job, features: BothFeatures) -> Fit:
    return Fit(job.ratings, job.config, job.scale, features, (Time(job.timeline),) if job.timeline else ())


def _in_indices_of(train: Store, other: Store) -> Store:
    """Unknown ids get the index of the spare row."""
    if other.ids == train.ids:
        return other
    coo = in_memory(other)
    users, items = (known.find(ids.names) for known, ids in zip(train.ids, coo.ids, strict=True))
    return Coo(replace(coo.columns, user=users.take(coo.user), item=items.take(coo.item)), train.ids)
