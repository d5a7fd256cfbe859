"""The public face of a set of ratings."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np

from mfrec.config import Config, Reading, Run
from mfrec.data.hold.coo import in_memory
from mfrec.data.hold.store import Repeats, Store
from mfrec.data.hold.weighting import NEGATIVE_NEEDS_LISTS, has_signed_values, with_signs_as_weights
from mfrec.data.read.batch import Batch
from mfrec.data.read.doubts import check_no_unread_events
from mfrec.data.read.files import read_batches
from mfrec.data.read.frames import Frame, batch_of, collected, frame_batch, gathered, is_frame, labels_of
from mfrec.data.read.gather import are_events, gather, resolved
from mfrec.data.read.numbers import is_number, number_in
from mfrec.data.read.roles import ColumnFinder, Need
from mfrec.data.read.typed import sparse_columns
from mfrec.errors import InputError, Message
from mfrec.keywords import Columns
from mfrec.objectives.losses import LOSSES
from mfrec.runtime.files import Paths, as_list, name_of
from mfrec.runtime.host import cpu_count
from mfrec.runtime.interrupts import interruptible
from mfrec.runtime.notebook import html_table
from mfrec.signatures import showing

Missing = str | float | Sequence[str | float]  # the values that stand for "unrated"
READ_WITHOUT_WEIGHTS = "These events were read without their weights."


class Ratings:
    """(user, item, rating) triplets. Make them with `read_ratings` or a `from_` method.

    A user has one rating of an item. In events for lists, such as clicks or purchases, each repeat counts.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    def __len__(self) -> int:
        return len(self._store)

    def __repr__(self) -> str:
        return "<Ratings: {ratings:,} by {users:,} users of {items:,} items>".format(**self.describe())

    def _repr_html_(self) -> str:
        first, ids = next(self._store.batches())[:5], self._store.ids
        rows = zip(ids[0].take(first.user).texts, ids[1].take(first.item).texts, first.value.tolist(), strict=True)
        return html_table("Ratings", self.describe().items()) + html_table("", rows, ("user", "item", "rating"))

    @classmethod
    @showing(Reading, only=["duplicates", "missing", "time_format"])
    @interruptible
    def from_arrays(
        cls,
        users: Iterable[object],
        items: Iterable[object],
        ratings: Iterable[object] | None = None,
        timestamps: Iterable[object] | None = None,
        *,
        weights: Iterable[object] | None = None,
        duplicates: str | None = None,
        missing: Missing | None = None,
        time_format: str | None = None,
    ) -> "Ratings":
        """From sequences of one length.

        users, items: the ids in each row.
        ratings: the rating in each row. Without them, each row is an event, such as a click.
        timestamps: numbers or dates.
        weights: a number for each row, by which it counts.
        """
        given = {"user": users, "item": items, "rating": ratings, "timestamp": timestamps, "weight": weights}
        reading = Reading.from_dict({"duplicates": duplicates, "missing": missing, "time_format": time_format})
        given = {role: column for role, column in given.items() if column is not None or role in ("user", "item")}
        batch = batch_of(given, reading)
        batch = batch._replace(origin=batch.origin._replace(named_weights=weights is not None))
        return cls(gathered(batch, reading))

    @classmethod
    @showing(Config, Reading, only=["columns", "duplicates", "weights", "goal", "missing", "time_format"])
    @interruptible
    def from_frame(
        cls,
        frame: Frame,
        *,
        columns: Columns | None = None,
        duplicates: str | None = None,
        weights: str | Mapping[str, float] | None = None,
        goal: str | None = None,
        missing: Missing | None = None,
        time_format: str | None = None,
    ) -> "Ratings":
        """From a data frame, whose columns are found as in a file with a header.

        frame: of pandas or Polars, or an Arrow table.
        """
        frame = collected(frame)
        given = {"columns": columns, "duplicates": duplicates, "weights": weights, "missing": missing}
        reading = Reading.from_dict(given | {"time_format": time_format})
        # Two columns are pairs with the rating 1, whatever the goal.
        need = Need.EVENTS if len(labels_of(frame)) == 2 and not goal else need_to_train({"goal": goal})
        return cls(gathered(frame_batch(frame, ColumnFinder(reading, need, extras=True)), reading, need, not goal))

    @classmethod
    @showing(Reading, only=["duplicates", "missing"])
    @interruptible
    def from_sparse(cls, matrix: object, *, duplicates: str = "last", missing: Missing | None = None) -> "Ratings":
        """From a sparse matrix.

        matrix: of SciPy. Its row numbers are the user ids, and its column numbers the item ids.
        """
        reading = Reading.from_dict({"duplicates": duplicates, "missing": missing})
        return cls(gathered(batch_of(sparse_columns(matrix), reading), reading))

    @interruptible
    def split(
        self, share: float = 0.1, *, seed: int = 0, by: Literal["random", "time", "last"] = "random"
    ) -> tuple["Ratings", "Ratings"]:
        """Split into ratings to train on and ratings to test on.

        share: of the ratings to test on. With by="last", 1 takes each user's last rating or basket.
        seed: of a random split.
        by: "random"; "time", for the newest of all; or "last", for each user's newest.
        """
        run = Run(holdout=share, split=by)
        train, test = split_both(self._store, run.holdout, Config(seed=seed).seed, run.split or "random")
        return Ratings(train), Ratings(test)

    @interruptible
    def describe(self) -> dict[str, float]:
        """The keys ratings, users, items, duplicates, min, max and mean."""
        return self._store.describe()

    @interruptible
    def to_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each rating's user id and item id, as text, and its value."""
        coo = in_memory(self._store)
        return coo.ids[0].texts[coo.user], coo.ids[1].texts[coo.item], coo.value.copy()


Source: TypeAlias = Ratings | Paths | Frame  # or a SciPy matrix


@showing(Config, Reading, only=["goal", "loss", *vars(Reading())])
@interruptible
def read_ratings(
    path: Paths,
    *,
    columns: Columns | None = None,
    sep: str | None = None,
    encoding: str = "utf-8",
    format: str = "auto",
    duplicates: str | None = None,
    loss: str | None = None,
    goal: str | None = None,
    weights: str | Mapping[str, float] | None = None,
    missing: Missing | None = None,
    time_format: str | None = None,
) -> Ratings:
    """Read ratings or events. They need a column of ratings only if `goal` or `loss` asks for a model of ratings.

    path: a file, a list of files, a folder, a prepared folder, or "-" for standard input.
    """
    reading = Reading(columns, sep, encoding, format, duplicates, weights, missing, time_format)  # type: ignore[arg-type]
    need = need_to_train({"loss": loss, "goal": goal})
    return Ratings(open_store(path, reading, need, extras=True, keep_unmerged=need is Need.ANY))


def split_both(ratings: Store, share: float, seed: int, by: str) -> tuple[Store, Store]:
    """Where the goal is still open, the parts are also cut from the events, as lists would need them."""
    train, test = ratings.split(share, seed, by)
    if ratings.unmerged:
        train.unmerged, test.unmerged = ratings.unmerged.split(share, seed, by)
    return train, test


def need_for(loss: str) -> Need:
    reads = LOSSES[loss].reads
    return Need.RATINGS if "rating" in reads else Need.LISTS if "timestamp" in reads else Need.EVENTS


def need_to_train(settings: Mapping[str, object]) -> Need:
    """If neither the goal nor the loss is given, the file decides."""
    given = {name: settings[name] for name in ("goal", "loss") if settings.get(name) is not None}
    return need_for(Config.from_dict(given).loss) if given else Need.ANY


def open_store(
    source: Source,
    reading: Reading,
    need: Need = Need.RATINGS,
    extras: bool = False,
    threads: int | None = None,
    solo: bool = False,
    default_weights: str = "",
    newest_wins: bool = True,
    keep_unmerged: bool = False,
) -> Store:
    """The store behind Ratings, or read from a frame, a matrix or paths. Pairs to predict keep their repeats.

    `extras`, `solo` and `default_weights` are ColumnFinder's, and `keep_unmerged` is gather's. Unless `newest_wins`,
    the last row of a pair wins.
    """
    finder = ColumnFinder(reading, need, extras or reading.duplicates == "latest", solo, default_weights)
    finder.newest_wins = newest_wins
    store = _opened(source, reading, finder, threads, keep_unmerged)
    if need is Need.EVENTS and has_signed_values(store):
        raise InputError(NEGATIVE_NEEDS_LISTS)
    return with_signs_as_weights(store) if need is Need.LISTS else store


def _opened(source: Source, reading: Reading, finder: ColumnFinder, threads: int | None, keep_unmerged: bool) -> Store:
    need = finder.need
    if isinstance(source, Ratings):
        return _as_asked(source._store, reading, need, keep_unmerged)
    if is_frame(source):
        finder.keeps_written_times = True
        return gathered(frame_batch(collected(source), finder), reading, need, keep_unmerged)
    if hasattr(source, "tocoo"):
        return gathered(batch_of(sparse_columns(source), reading), reading, need, keep_unmerged)
    paths = as_list(source)
    named = [path for path in paths if isinstance(path, str | os.PathLike)]
    if any(map(os.path.isdir, named)):
        from mfrec.data.disk.prepared import is_prepared, open_prepared

        if any(map(is_prepared, paths)):
            if len(paths) > 1:
                raise InputError("A prepared folder is read alone. Prepare all the files together.")
            return _as_asked(open_prepared(paths[0]), reading, need, keep_unmerged)
    threads = threads or cpu_count()

    def again() -> Iterator[Batch]:
        finder.keeps_written_times = True
        return read_batches(source, finder, threads)

    # A pipe cannot be read again, so its times are kept from the start.
    on_disk = len(named) == len(paths) and all(os.path.isfile(path) or os.path.isdir(path) for path in named)
    finder.keeps_written_times = not on_disk
    batches = read_batches(source, finder, threads)
    return gather(batches, reading, need, threads, name_of(source), again if on_disk else None, keep_unmerged)


def _as_asked(store: Store, reading: Reading, need: Need, keep_unmerged: bool) -> Store:
    """Ratings that are read already. `missing` and `duplicates` still apply, but the names of events are gone."""
    earlier = Reading.from_dict({"weights": store.origin.event_weights or None})
    if reading.weights and reading.event_weights() != earlier.event_weights():
        problem = Message("{weights} cannot change ratings that are read or prepared already.")
        raise InputError(problem, "Give it to that step.")
    all_equal = bool(store.duplicates) and store.summary.low == store.summary.high
    for_lists = are_events(need, store.origin, all_equal and (store.origin.bare or not keep_unmerged))
    store = store.unmerged if store.unmerged and (reading.duplicates or for_lists) else store
    store, fate = _without_missing(store, reading), store.origin.repeats
    if need is Need.PAIRS or fate == Repeats.CHOSEN or not (store.duplicates or reading.duplicates == "count"):
        return store
    if fate != Repeats.KEPT:
        fate = Repeats.CHOSEN if reading.duplicates else Repeats.LOST if for_lists else Repeats.RESOLVED
        return store.with_origin(store.origin._replace(repeats=fate))
    if for_lists and not reading.duplicates:
        return store
    ratings = resolved(in_memory(store), reading)
    ratings.unmerged = None if reading.duplicates else store
    return ratings


def _without_missing(store: Store, reading: Reading) -> Store:
    origin = store.origin
    words = [word for word in reading.missing_values if word not in map(str.strip, origin.missing.split(","))]
    if not words:
        return store
    codes = np.array([number_in(word) for word in words if is_number(word)], np.float32)
    if len(codes) and any(np.isin(batch.value, codes).any() for batch in store.batches()):
        coo = in_memory(store)
        if not len(store := coo.select(~np.isin(coo.value, codes))):
            raise InputError(Message("{missing:{}} leaves no ratings.", reading.missing))
    return store.with_origin(origin._replace(missing=",".join(filter(None, [origin.missing, *words]))))


def open_to_test(
    source: Source, reading: Reading, need: Need, timed: bool, threads: int | None = None, keep_unmerged: bool = False
) -> Store:
    """The weights of events matter only if some are negative, as those events are no hits."""
    weights, unweighted = reading.weights if reading.has_negative_weights else "", reading.replaced({"weights": None})
    store = open_store(source, unweighted, need, timed, threads, default_weights=weights, keep_unmerged=keep_unmerged)
    if weights and store.origin.ignored_events:
        raise InputError(READ_WITHOUT_WEIGHTS, Message("Read them again with {weights:{}}.", weights))
    if not reading.weights:
        check_no_unread_events(store.origin, alike_is_fine=True)
    return store


def open_held_out(
    source: Source, reading: Reading, config: Config, threads: int | None = None, event_weights: str = ""
) -> Store:
    """Ratings to test this kind of model on. `event_weights` are those of its training."""
    reading = reading.replaced({"weights": reading.weights or event_weights or None})
    timed = config.timed or not config.objective.predicts_ratings
    return open_to_test(source, reading, need_for(config.loss), timed, threads)
