"""A batch of parsed rows, and the numbering of ids across batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mfrec.data.ids import BadValue, Coded, IdMap, encode
from mfrec.data.values import parse_ratings, parse_times
from mfrec.errors import InputError
from mfrec.runtime.threads import parallel

NO_TIMES = "There is no timestamp column. Name it with --columns."


class Batch(NamedTuple):
    user: Coded
    item: Coded
    value: np.ndarray
    time: np.ndarray | str  # or why there are none: that matters only once timestamps are asked for


def parse_batch(
    columns: Mapping[str, Any],
    where: Callable[[BadValue], str] | None = None,
    ids: Callable[[Any, str], Coded] = encode,
) -> Batch:
    """Convert columns, keyed by role. `where` gives a bad value's place in its file."""

    def explain(error: InputError) -> str:
        return (
            f"{where(error)}: the {error.role} {error.problem}."
            if where and isinstance(error, BadValue)
            else str(error)
        )

    try:
        user, item = ids(columns["user"], "user"), ids(columns["item"], "item")
        value = parse_ratings(columns["rating"]) if "rating" in columns else np.ones(len(user.codes), np.float32)
    except InputError as error:
        raise InputError(explain(error)) from None
    try:
        time = parse_times(columns["timestamp"]) if "timestamp" in columns else NO_TIMES
    except InputError as error:
        return Batch(user, item, value, explain(error))
    return Batch(user, item, value, time)


class Numbering:
    """Gives batches, each numbered on its own, one dense index for all."""

    def __init__(self, threads: int) -> None:
        self.ids = [IdMap.empty(), IdMap.empty()]
        self._threads = threads

    def renumber(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        # Each merge hashes all known ids again, so wait until enough new work has gathered to pay for that.
        waiting: list[Batch] = []
        rows = 0
        for batch in batches:
            waiting.append(batch)
            rows += len(batch.value)
            if rows >= max(2_000_000, 4 * max(map(len, self.ids))):
                yield from self._merge(waiting)
                waiting, rows = [], 0
        yield from self._merge(waiting)

    def _merge(self, batches: list[Batch]) -> Iterator[Batch]:
        def merge(side: int) -> list[Coded]:
            columns = [batch.item if side else batch.user for batch in batches]
            if (
                len(columns) == 1
                and not len(self.ids[side])
                and len(columns[0].names.unique()) == len(columns[0].names)
            ):
                self.ids[side] = IdMap(columns[0].names)
                return columns
            self.ids[side], indices = self.ids[side].extended([column.names for column in columns])
            return [Coded(index.take(c.codes), self.ids[side].names) for index, c in zip(indices, columns, strict=True)]

        for batch, user, item in zip(batches, *parallel(merge, (0, 1), self._threads), strict=True):
            yield batch._replace(user=user, item=item)
