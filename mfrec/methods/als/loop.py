"""The start and the finish of ALS. What is recent enters only at the finish, so a checkpoint holds plain ALS."""

from collections.abc import Callable
from dataclasses import replace

from mfrec.backends import open_als
from mfrec.backends.base import Job, State, gathered
from mfrec.data.hold.coo import Coo, in_memory
from mfrec.data.hold.store import Store
from mfrec.errors import InputError
from mfrec.fitting.complete import continued
from mfrec.fitting.finish import to_weights
from mfrec.fitting.loop import Loop
from mfrec.methods.als.signals import Signals
from mfrec.model.parts import Strength
from mfrec.model.weights import Weights
from mfrec.objectives.losses import Continuation

CONTINUATION = Continuation(0.4)


class AlsLoop(Loop):
    def _open_backend(self, job: Job) -> None:
        pairs = in_memory(job.ratings)
        self.signals = Signals(pairs, lambda: self.events.pairs, self._strength(pairs), self.config)
        self.job = replace(job, confidences=self.signals.confidences)
        self.backend = open_als(self.job)

    def _strength(self, pairs: Coo) -> Strength:
        if "weight" in pairs.optional and pairs.columns.weight.max() <= 0:
            raise InputError("All the weights are 0 or less, so there is nothing to train on.")
        strength = Strength.scaled_to(pairs.columns, self.config.damping, pairs.origin.event_weights)
        return strength.with_usual(next(self.ratings.batches(pairs.optional)))

    def weights(self, export: Callable[[], State], keep_seen: bool) -> Weights:
        popularity = self.signals.popularity()

        def with_recent() -> State:
            users, items = gathered(export())
            items.bias[:] = 0  # an old checkpoint has others, which were never used
            self.signals.mix_in_recent(users.factors, items.factors, popularity)
            return users, items

        rated = replace(popularity, counts=popularity.counts[self.job.counts[1] > 0])
        return to_weights(with_recent, self.fit()._replace(parts=(rated, self.signals.strength)), keep_seen)

    def completed(self, whole: Store, added: Store) -> Weights:
        return continued(self, whole, CONTINUATION)
