"""What a way of fitting is. The trainer, the command line and the studies ask a Method, and never compare its name."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from mfrec.backends.support import Needs, conflict, unmet
from mfrec.config import Config, Reading, Run
from mfrec.data.hold.store import Store
from mfrec.data.hold.weighting import NEGATIVE_NEEDS_LISTS, uses_weights
from mfrec.errors import InputError, Message, Setting, Text, warn
from mfrec.fitting.loop import Loop, Record
from mfrec.fitting.quick import size_for
from mfrec.model.arrivals.addition import Addition
from mfrec.model.weights import Weights

FEW_USERS = 20
EVENTS_PER_USER_FIT = 10_000  # fitting one user alone takes a tenth as long as training on this many
Values = Mapping[str, object]  # of settings, by name
# For `mfrec tune`, each setting has a factor by which it may differ from the default, a range, or choices.
Space = dict[str, float | range | tuple[float | str, ...]]


class Update(NamedTuple):
    """What `mfrec.update` asks of a method, which then changes the rows of `addition.weights` in place.

    A small update moves only the rows that its events touch. Once enough has come in, a sweep goes over all events.
    """

    addition: Addition
    config: Config  # the model's
    settings: Values  # those that were given for the update, and the threads
    sweep_is_due: bool

    @property
    def few_users(self) -> bool:
        """Whether it takes next to no time to fit each user with news alone, as fold-in does."""
        return len(self.addition.users) <= max(FEW_USERS, len(self.addition.events.item) // EVENTS_PER_USER_FIT)


class Updated(NamedTuple):
    weights: Weights
    records: list[Record]
    swept: bool = False


class Method:
    """`asked` is a Config as the user gave it, and `config` a resolved one."""

    loop: type[Loop]  # its start, its pass and its finish
    needs: Needs = {}  # the values that other settings must have
    ignores: tuple[str, ...] = ()  # settings that have no effect with it
    run_settings: tuple[str, ...] = ()  # those of a Run that steer it even where the test ratings are given
    bytes_per_rating = 0  # of memory, beyond what SGD takes

    def chosen_by(self, config: Config) -> Setting:
        """The setting by which messages name it."""
        return Setting("solver", config.solver)

    def defaults(self, asked: Config) -> Values:
        """Those that do not depend on the ratings."""
        raise NotImplementedError

    def resolved(self, asked: Config) -> Config:
        return asked.resolved(self.defaults(asked))

    def conflict(self, config: Config) -> Text | None:
        """Why these settings do not go together, if they do not."""
        return unmet(self.chosen_by(config), self.needs, config) or conflict(config)

    def streams(self, config: Config) -> bool:
        """Whether it trains on ratings as they are stored, which may then stay on disk."""
        return False

    def extra_bytes(self, ratings: int, items: int, config: Config) -> int:
        """Of memory, for what its models get beyond their factors."""
        return 0

    def holds_one_copy(self, config: Config) -> bool:
        """Whether the model takes over the tables that were trained."""
        return False

    def compiling_ahead(self, asked: Config) -> AbstractContextManager[None]:
        """A context in which kernels that the run will need are compiled while it reads."""
        return nullcontext()

    def checked(self, ratings: Store, asked: Config, reading: Reading) -> Store:
        """The ratings to train on. It refuses what it would need but cannot use, and warns of what it leaves out."""
        if reading.has_negative_weights:
            raise InputError(NEGATIVE_NEEDS_LISTS)
        if reading.weights and not ratings.origin.named_weights:
            remedy = Message("Use {goal:lists}, or name the column of events with {columns:event=NAME}.")
            warn(Message("{weights} has no effect here."), remedy)
        if asked.timed:
            ratings.need_times(Setting("time", True))
        return ratings

    def split_for(self, ratings: Store, run: Run) -> str:
        """How ratings are held out."""
        return run.split or "random"

    def quick_settings(self, ratings: Store, asked: Config) -> Values:
        return size_for(ratings).sizes

    def sized(self, ratings: Store, asked: Config) -> Config:
        """`asked`, with what `quick` chooses."""
        return asked.filled(self.quick_settings(ratings, asked)) if asked.quick else asked

    def settings_for(self, ratings: Store, asked: Config, run: Run) -> Config:
        """Resolved, with the defaults that depend on the ratings fitted to them."""
        return self.resolved(self.sized(ratings, asked))

    def finisher(self, ratings: Store, config: Config, run: Run) -> Callable[[Weights], Weights]:
        """What a run's models go through after their loop. What it learns from `ratings` serves them all."""
        return lambda weights: weights

    def choices_made(self, asked: Config, config: Config, columns: tuple[str, ...]) -> Text | None:
        """What a user should be told of the settings, given the optional columns that the ratings have."""
        raise NotImplementedError

    def fingerprints(self, ratings: Store, asked: Config, run: Run) -> dict[str, str]:
        """Of what steers its training beside the config, the pairs and their values. A resumed run must match them."""
        used = ["weight"] * uses_weights(ratings, asked) + ["time"] * asked.timed
        return {name: ratings.checksum(name) for name in used}

    def tuning_space(self, asked: Config, default: Config) -> Space:
        raise NotImplementedError

    def why_no_replay(self, config: Config) -> Text | None:
        """Why an update of this model cannot take the old ratings, if it cannot."""
        return None

    def update(self, update: Update) -> Updated:
        raise NotImplementedError

    def could_take_fp16(self, config: Config) -> bool:
        """Whether that is advice which this run could follow."""
        return config.precision != "fp16" and not self.conflict(replace(config, precision="fp16"))


def size_space(asked: Config, default: Config, epochs: range) -> Space:
    """The sizes that `mfrec tune` tries. A quick run keeps its own."""
    space: Space = {"epochs": epochs, "factors": (48, 128, 256)}
    return {} if asked.quick else space | ({"audience_factors": (True, False)} if default.audience_factors else {})
