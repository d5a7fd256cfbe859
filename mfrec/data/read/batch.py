"""A batch of parsed rows, and the numbering of ids across batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mfrec.data.hold.coo import NO_TIME_COLUMN
from mfrec.data.hold.ids import BadValue, Coded, IdMap, encode
from mfrec.data.hold.record import Columns
from mfrec.data.read.values import parse_ratings, parse_times
from mfrec.errors import InputError
from mfrec.runtime.threads import parallel


class Batch(NamedTuple):
    columns: Columns  # whose users and items are indices into `names`
    names: tuple[pa.Array, pa.Array]
    # A timestamp that cannot be read leaves the batch without times. That is an error only once they are needed.
    why_no_times: str = NO_TIME_COLUMN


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
    batch = Batch(Columns(user.codes, item.codes, value), (user.names, item.names))
    try:
        time = parse_times(columns["timestamp"]) if "timestamp" in columns else None
    except InputError as error:
        return batch._replace(why_no_times=explain(error))
    return batch._replace(columns=replace(batch.columns, time=time))


class Numbering:
    """Gives batches, each numbered on its own, one dense index for all."""

    def __init__(self, threads: int) -> None:
        self.ids = [IdMap.empty(), IdMap.empty()]
        self._threads = threads

    def renumber(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        # Each merge hashes all known ids again, so wait until enough new work has gathered to pay for that.
        waiting: list[Batch] = []
        rows = 0
        for batch in filter(lambda batch: len(batch.columns), batches):
            waiting.append(batch)
            rows += len(batch.columns)
            if rows >= max(2_000_000, 4 * max(map(len, self.ids))):
                yield from self._merge(waiting)
                waiting, rows = [], 0
        yield from self._merge(waiting)

    def _merge(self, batches: list[Batch]) -> Iterator[Batch]:
        def merge(side: int) -> list[np.ndarray]:
            self.ids[side], indices = self.ids[side].extended([batch.names[side] for batch in batches])
            codes = [batch.columns.item if side else batch.columns.user for batch in batches]
            if len(batches) == 1 and len(indices[0]) == len(self.ids[side]) and not known[side]:
                return codes  # a lone batch of distinct names has the right indices already
            return [index.take(own) for index, own in zip(indices, codes, strict=True)]

        known = [len(ids) for ids in self.ids]
        for batch, user, item in zip(batches, *parallel(merge, (0, 1), self._threads), strict=True):
            names = self.ids[0].names, self.ids[1].names
            yield batch._replace(columns=replace(batch.columns, user=user, item=item), names=names)
