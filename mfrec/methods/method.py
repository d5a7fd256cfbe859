"""`Method` is the interface of a way of fitting, and `Search` finds a method's defaults by short runs.

The trainer, the command line and the studies ask a Method what it needs, and never compare its name.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from mfrec.backends.support import Needs, conflict, unmet
from mfrec.config import Config, Reading, Run
from mfrec.data.store import Store
from mfrec.data.weighting import NEGATIVE_NEEDS_LISTS, uses_weights
from mfrec.errors import InputError, Message, Setting, Text, warn
from mfrec.methods.loop import Loop, MethodSettings

Values = Mapping[str, object]  # settings by name
# For `mfrec tune`, each setting has a factor by which it may differ from the default, a range, or choices.
Space = dict[str, float | range | tuple[float | str, ...]]
Score = TypeVar("Score")
Tried = Mapping[str, float]  # a value for each setting that is searched


class QuickRun(NamedTuple):
    """Holds the settings that `quick` chooses for ratings of one density."""

    sizes: dict[str, int]
    steps: dict[str, float]  # for SGD


# With so few ratings a row, the biases are nearly all that can be learnt.
SPARSE = QuickRun({"factors": 16, "epochs": 2, "audience_factors": False}, {"lr": 0.2, "reg": 0.01, "init_std": 0.02})
# Audience factors give most of the gain here, and users soon learn their weights for them.
THIN = QuickRun({"factors": 32, "epochs": 2}, {"lr": 0.28, "reg": 0.003, "init_std": 0.03})
RICH = QuickRun({"factors": 80, "epochs": 3}, {"lr": 0.21, "reg": 0.01, "init_std": 0.02})
# Where nearly everyone rates everything, who rated what says nothing, and all must be learnt from the values.
DENSE = QuickRun({"factors": 48, "epochs": 9, "audience_factors": False}, {"lr": 0.15, "reg": 0.03, "init_std": 0.05})


def size_for(ratings: Store) -> QuickRun:
    users, items = (int(np.count_nonzero(side)) for side in ratings.summary.counts)
    per_row = len(ratings) / (users + items)
    if per_row < 5:
        return SPARSE
    return DENSE if len(ratings) > users * items / 4 else THIN if per_row < 50 else RICH


class Method:
    """Describes one way of fitting. `asked` is always a Config as the user gave it, and `config` a resolved one."""

    loop: type[Loop]
    needs: Needs = {}  # the values that other settings must have
    settings: type[MethodSettings]
    run_settings: tuple[str, ...] = ()  # the settings of Run that affect training even when test ratings are given
    bytes_per_rating = 0  # of memory, beyond what SGD takes

    def loop_for(self, config: Config, has_features: bool) -> type[Loop]:
        return self.loop

    def idle_with(self, config: Config, has_features: bool) -> list[tuple[Setting, list[str]]]:
        """Return each choice in `config` that makes some of the method's own settings idle, with their names."""
        return []

    def chosen_by(self, config: Config) -> Setting:
        """Return the setting that selects this method, for messages to name."""
        return Setting("solver", config.solver)

    def defaults(self, asked: Config) -> Values:
        """Return the default settings that do not depend on the ratings."""
        raise NotImplementedError

    def resolved(self, asked: Config) -> Config:
        return asked.resolved(self.defaults(asked))

    def conflict(self, config: Config) -> Text | None:
        """Return why these settings do not go together, or None if they do."""
        return unmet(self.chosen_by(config), self.needs, config) or conflict(config)

    def streams(self, config: Config) -> bool:
        """Return whether the method trains on the ratings as they are stored, so that they may stay on disk."""
        return False

    def holds_one_copy(self, config: Config) -> bool:
        """Return whether the model takes over the trained tables without copying them."""
        return False

    def compiling_ahead(self, asked: Config) -> AbstractContextManager[None]:
        """Return a context that compiles the run's kernels while the ratings are read."""
        return nullcontext()

    def checked(self, ratings: Store, asked: Config, reading: Reading) -> Store:
        """Return the ratings to train on. Refuse input that the method cannot use, and warn of any that it ignores."""
        if reading.has_negative_weights:
            raise InputError(NEGATIVE_NEEDS_LISTS)
        if reading.weights and not ratings.schema.named_weights:
            remedy = Message("Use {goal:lists}, or name the column of events with {columns:event=NAME}.")
            warn(Message("{weights} has no effect here."), remedy)
        if asked.timed:
            ratings.need_times(Setting("time", True))
        return ratings

    def split_for(self, ratings: Store, run: Run) -> str:
        """Return how ratings are held out: "random", "time" or "last"."""
        return run.split or "random"

    def quick_settings(self, ratings: Store, asked: Config) -> Values:
        return size_for(ratings).sizes

    def sized(self, ratings: Store, asked: Config) -> Config:
        """Return `asked`, with the settings that `quick` chooses filled in if it is on."""
        return asked.filled(self.quick_settings(ratings, asked)) if asked.quick else asked

    def settings_for(self, ratings: Store, asked: Config, run: Run) -> Config:
        """Return the resolved config, including the defaults that are fitted to these ratings."""
        return self.resolved(self.sized(ratings, asked))

    def choices_made(self, asked: Config, config: Config, columns: tuple[str, ...]) -> Text | None:
        """Return a note for the user on the settings that were chosen. `columns` are the ratings' optional ones."""
        raise NotImplementedError

    def fingerprints(self, ratings: Store, asked: Config, run: Run) -> dict[str, str]:
        """Return checksums of what affects training besides the config, the pairs and their values.

        A resumed run must match them.
        """
        used = ["weight"] * uses_weights(ratings, asked) + ["time"] * asked.timed
        return {name: ratings.checksum(name) for name in used}

    def tuning_space(self, asked: Config, default: Config) -> Space:
        raise NotImplementedError


def size_space(asked: Config, default: Config, epochs: range) -> Space:
    """Return the model sizes and epochs that `mfrec tune` tries. With `quick`, none are tuned."""
    space: Space = {"epochs": epochs, "factors": (48, 128, 256)}
    return {} if asked.quick else space | ({"audience_factors": (True, False)} if default.audience_factors else {})


class Coordinate(NamedTuple):
    """Lists the values that `Search` tries for one setting.

    A ladder is a sequence of rungs, and a rung holds values of which the best is taken. The search climbs a ladder for
    as long as each rung improves the score. It skips the remaining ladders once one has helped.
    """

    name: str
    ladders: Sequence[Sequence[Sequence[float]]]

    @classmethod
    def best_of(cls, name: str, values: Sequence[float]) -> "Coordinate":
        return cls(name, [[values]])

    @classmethod
    def climbing(cls, name: str, ladders: Iterable[Sequence[float]]) -> "Coordinate":
        return cls(name, [[[value] for value in ladder] for ladder in ladders])


class Search(Generic[Score]):
    """Improves one setting at a time (coordinate search).

    `trial` scores a set of values. `lead(new, old)` is above 0 only if the new score is better by more than chance.
    """

    def __init__(self, start: Tried, trial: Callable[[Tried], Score], lead: Callable[[Score, Score], float]) -> None:
        self._trial, self._lead = trial, lead
        self._best, self._score = dict(start), trial(start)

    def run(self, steps: Iterable[Coordinate]) -> Tried:
        for name, ladders in steps:
            for ladder in ladders:
                start = self._best
                all(self._improves(name, rung) for rung in ladder)
                if self._best is not start:
                    break
        return self._best

    def _improves(self, name: str, values: Sequence[float]) -> bool:
        others = [self._best | {name: value} for value in dict.fromkeys(values) if value != self._best[name]]
        trials = [(self._lead(score := self._trial(tried), self._score), score, tried) for tried in others]
        lead, score, tried = max(trials, key=lambda trial: trial[0], default=(0, self._score, self._best))
        if lead > 0:
            self._score, self._best = score, tried
        return lead > 0
