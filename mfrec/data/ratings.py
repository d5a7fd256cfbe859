"""The public face of a set of ratings."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mfrec.config import Config, Reading, Run
from mfrec.data.hold.coo import in_memory
from mfrec.data.hold.ids import as_column
from mfrec.data.hold.store import Store
from mfrec.data.read.batch import Batch, parse_batch, with_origin
from mfrec.data.read.files import read_batches
from mfrec.data.read.gather import gather
from mfrec.data.read.roles import ColumnFinder, Need
from mfrec.data.read.typed import sparse_columns
from mfrec.errors import InputError
from mfrec.objectives.losses import LOSSES
from mfrec.runtime.files import Paths, as_list, name_of
from mfrec.runtime.host import cpu_count
from mfrec.runtime.interrupts import interruptible


class Ratings:
    """(user, item, rating) triplets, one a pair. Make them with `read_ratings` or a `from_` method."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __len__(self) -> int:
        return len(self._store)

    def __repr__(self) -> str:
        return "<Ratings: {ratings:,} by {users:,} users of {items:,} items>".format(**self.describe())

    @classmethod
    @interruptible
    def from_arrays(
        cls,
        users: Any,
        items: Any,
        ratings: Any = None,
        timestamps: Any = None,
        *,
        weights: Any = None,
        duplicates: str = "last",
        missing: Any = None,
        time_format: str | None = None,
    ) -> "Ratings":
        """From sequences of one length. Without `ratings` each pair has the rating 1, as a click does."""
        given = {"user": users, "item": items, "rating": ratings, "timestamp": timestamps, "weight": weights}
        reading = Reading(duplicates=duplicates, missing=missing, time_format=time_format)  # type: ignore[arg-type]
        given = {role: own for role, own in given.items() if own is not None or role in ("user", "item")}
        batch = _batch_of(given, reading)
        batch = batch._replace(origin=batch.origin._replace(named_weights=weights is not None))
        return cls(_gather(batch, reading))

    @classmethod
    @interruptible
    def from_frame(
        cls,
        frame: Any,
        *,
        columns: Any = None,
        duplicates: str | None = None,
        weights: Any = None,
        goal: str | None = None,
        missing: Any = None,
        time_format: str | None = None,
    ) -> "Ratings":
        """From a pandas or Polars frame or an Arrow table. Columns are found as in a file with a header."""
        labels = list(getattr(frame, "column_names", None) or getattr(frame, "columns", ()))
        if not labels:
            raise InputError(f"Expected a data frame, not {type(frame).__name__}.")
        given: dict[str, Any] = {"duplicates": duplicates, "missing": missing, "time_format": time_format}
        reading = Reading(columns=columns, weights=weights, **given)
        # Two columns are pairs with the rating 1, whatever the goal.
        need = Need.EVENTS if len(labels) == 2 and not goal else need_to_train({"goal": goal})
        finder = ColumnFinder(reading, need, extras=True)
        if labels == list(range(len(labels))) and not finder.names:
            roles = finder.by_position(len(labels), "The frame")
        else:
            roles = finder.in_header([str(label) for label in labels], "The frame")
        batch = _batch_of({role: frame[labels[n]] for role, n in finder.wanted(roles).items()}, reading)
        return cls(_gather(with_origin(batch, finder), reading))

    @classmethod
    @interruptible
    def from_sparse(cls, matrix: Any, *, duplicates: str = "last") -> "Ratings":
        """From a SciPy matrix: row numbers are the user ids, column numbers the item ids."""
        reading = Reading(duplicates=duplicates)
        return cls(_gather(_batch_of(sparse_columns(matrix), reading), reading))

    @interruptible
    def split(self, share: float = 0.1, *, seed: int = 0, by: str = "random") -> tuple["Ratings", "Ratings"]:
        """(train, test), with `share` in test: chosen at random, the newest ("time"), or each user's ("last")."""
        run = Run(holdout=share, split=by)
        train, test = self._store.split(run.holdout, Config(seed=seed).seed, run.split or "random")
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


def _batch_of(given: Mapping[str, Any], reading: Reading) -> Batch:
    columns = {role: as_column(values, role) for role, values in given.items()}
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{len(column):,} {role}s" for role, column in columns.items())
        raise InputError(f"The columns differ in length: {lengths}.")
    return parse_batch(columns, reading, threads=_threads_for(len(columns["user"])))


def _threads_for(rows: int) -> int:
    return cpu_count() if rows > 300_000 else 1


def _gather(batch: Batch, reading: Reading) -> Store:
    return gather([batch], reading, _threads_for(len(batch.columns)), "the arrays")


@interruptible
def read_ratings(
    path: Paths,
    *,
    columns: Any = None,
    sep: str | None = None,
    encoding: str = "utf-8",
    format: str = "auto",
    duplicates: str | None = None,
    loss: str | None = None,
    goal: str | None = None,
    weights: Any = None,
    missing: Any = None,
    time_format: str | None = None,
) -> Ratings:
    """Read a file, a list of files, a folder, a prepared folder, or "-" for standard input. Options are the flags'.

    A file needs a rating column only if `goal` or `loss` asks for a model of ratings.
    """
    reading = Reading(columns, sep, encoding, format, duplicates, weights, missing, time_format)  # type: ignore[arg-type]
    return Ratings(open_store(path, reading, need_to_train({"loss": loss, "goal": goal}), extras=True))


def need_for(loss: str) -> Need:
    reads = LOSSES[loss].reads
    return Need.RATINGS if "rating" in reads else Need.LISTS if "timestamp" in reads else Need.EVENTS


def need_to_train(settings: Mapping[str, Any]) -> Need:
    """If neither the goal nor the loss is given, the file decides."""
    given = {name: settings[name] for name in ("goal", "loss") if settings.get(name) is not None}
    return need_for(Config(**given).loss) if given else Need.ANY


def open_store(
    source: Ratings | Paths,
    reading: Reading,
    need: Need = Need.RATINGS,
    extras: bool = False,
    threads: int | None = None,
    solo: bool = False,
) -> Store:
    """The store behind Ratings, or read from paths. Pairs to predict keep their repeats.

    `extras` and `solo` are ColumnFinder's.
    """
    if isinstance(source, Ratings):
        return source._store
    paths = as_list(source)
    if any(isinstance(path, str | os.PathLike) and os.path.isdir(path) for path in paths):
        from mfrec.data.disk.prepared import is_prepared, open_prepared

        if any(map(is_prepared, paths)):
            if len(paths) > 1:
                raise InputError("A prepared folder is read alone. Prepare all the files together.")
            return open_prepared(paths[0])
    threads = threads or cpu_count()
    batches = read_batches(source, ColumnFinder(reading, need, extras or reading.duplicates == "latest", solo), threads)
    return gather(batches, None if need is Need.PAIRS else reading, threads, name_of(source))


def open_held_out(source: Ratings | Paths, reading: Reading, loss: str, threads: int | None = None) -> Store:
    """Ratings to test on. Weights play no part in that, so their file need not have the events that --weights names."""
    return open_store(source, replace(reading, weights=None), need_for(loss), threads=threads)  # type: ignore[arg-type]
