"""This module finds the best items for many queries, by matrix products over tiles and a compiled selection."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from mfrec.data.sparse import SparseRows
from mfrec.model.lists.selection import NO_CAPS, Caps, Found, highest, is_under_floor, offer
from mfrec.runtime.arrays import Array, Arrays
from mfrec.runtime.blas import single_blas
from mfrec.runtime.host import cpu_count
from mfrec.runtime.jit import kernel
from mfrec.runtime.threads import cut, parallel

ITEM_TILE = 1 << 14
TILE = 1 << 21  # scores that one thread holds
ADJUSTED = 128  # the most queries that `Queries.adjust` takes at a time, as their added scores need memory
LONGEST_INSERTED = 200  # a longer list is sorted, since inserting into it takes quadratic time
_STRIDE = 64  # one vectorised test skips this many scores if none of them can enter the list


class Queries(NamedTuple):
    """Queries holds the vectors to find the best items for."""

    table: np.ndarray  # float32 or float16
    rows: np.ndarray  # the table's rows to query. An index past the end takes the last vector.
    skipped: SparseRows | None  # the items to leave out, by the same rows
    unit: float = 1.0  # multiplies the vectors
    # From some rows and their vectors, this makes the vectors to use, and scores that are added for a few items.
    adjust: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, SparseRows]] | None = None

    @property
    def most(self) -> int:
        """Return how many queries to take at a time. Adjusted queries need memory for their added scores."""
        return ADJUSTED if self.adjust else len(self.rows)

    def part(self, part: slice) -> tuple[np.ndarray, SparseRows, SparseRows]:
        """Return some queries' float32 vectors, the items that each leaves out, and its added scores."""
        rows = self.rows[part]
        vectors = self.table.take(rows, 0, mode="clip").astype(np.float32, copy=False) * np.float32(self.unit)
        vectors, added = self.adjust(rows, vectors) if self.adjust else (vectors, SparseRows.empty(len(rows)))
        return vectors, self.skipped.of(rows) if self.skipped else SparseRows.empty(len(rows)), added


class Lists(NamedTuple):
    """Lists has a row of items for each query, best first. Where items run out, the item is -1."""

    rows: slice  # of the queries
    items: Array  # int32
    scores: Array  # float32

    @classmethod
    def empty(cls, rows: slice, top: int) -> "Lists":
        shape = rows.stop - rows.start, top
        return cls(rows, np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32))

    @classmethod
    def batches(cls, found: Iterable[Found], top: int) -> Iterator["Lists"]:
        """Collect lists that were made one by one into batches of bounded size."""
        found, start = iter(found), 0
        while batch := list(islice(found, max(1, 50_000 // top))):
            lists = cls.empty(slice(start, start := start + len(batch)), max(1, *(len(own[0]) for own in batch)))
            for row, (items, scores) in enumerate(batch):
                lists.items[row, : len(items)], lists.scores[row, : len(items)] = items, scores
            yield lists

    def each(self) -> Iterator[Found]:
        return ((items[items >= 0], scores[items >= 0]) for items, scores in zip(self.items, self.scores, strict=True))


@kernel
def _select(
    scores: Array, first: int, offsets: Array, skipped: SparseRows, added: SparseRows, caps: Caps, found: tuple
) -> None:
    """Merge a tile of items, numbered from `first`, into each row's list, by scores + added + offsets.

    This overwrites `scores`, and updates `found`: workspace for the floors, each row's list, and that list's scores.
    """
    floors, items, best = found
    count, last = scores.shape[1], best.shape[1] - 1
    for row in range(len(scores)):
        line = scores[row]
        for n in range(added.starts[row], added.starts[row + 1]):  # with no branch, as these are many and in no order
            at = np.uint32(added.indices[np.uint64(n)] - first)
            line[np.uint32(at if at < count else min(n & 63, count - 1))] += added.values[np.uint64(n)] * np.float32(
                at < count
            )
        for n in range(skipped.starts[row], skipped.starts[row + 1]):
            if first <= skipped.indices[n] < first + count:
                line[skipped.indices[n] - first] = -np.inf
        for n in range(len(floors)):
            floors[n] = -np.inf
        for start in range(0, count, _STRIDE):
            floor, hits = best[row, last], np.int32(0)
            part, extra = line[start : start + _STRIDE], offsets[start : start + _STRIDE]
            for n in range(len(part)):
                hits = np.int32(hits + (part[n] + extra[n] > floor))
            for n in range(len(part) if hits else 0):
                item, score = first + start + n, part[n] + extra[n]
                if score > best[row, last] and not is_under_floor(item, score, caps, floors):
                    offer(item, score, caps, floors, items[row], best[row])


def _sort(scores: Array, offsets: Array, skipped: SparseRows, added: SparseRows, caps: Caps, lists: Lists) -> None:
    """Fill empty lists as `_select` would, from the scores of all items. This overwrites `scores`."""
    np.add.at(scores, (added.row_of_each(), added.indices), added.values)
    scores += offsets
    scores[skipped.row_of_each(), skipped.indices] = -np.inf
    for line, items, best in zip(scores, lists.items, lists.scores, strict=True):
        order = highest(line, len(line) if len(caps.codes) else len(items))
        order = order[line[order] > -np.inf]
        order = order[caps.thinned(order)[: len(items)]]
        items[: len(order)], best[: len(order)] = order, line[order]


class Ranker:
    """A Ranker scores many queries at once on the CPU. Its subclass in topn_cuda.py does so on a GPU."""

    arrays = Arrays(1)  # the array library that its lists use

    def best(self, queries: Queries, factors: Array, offsets: Array, top: int, caps: Caps = NO_CAPS) -> Iterator[Lists]:
        """Yield the `top` items by vector . factors + offset, in bounded batches. An offset of -inf bars an item."""
        top = min(top, len(factors))
        sorting = top > LONGEST_INSERTED

        def tile(rows: slice) -> Lists:
            vectors, skipped, added = queries.part(rows)
            lists = Lists.empty(rows, top)
            if sorting:
                _sort(vectors @ factors.T, offsets, skipped, added, caps, lists)
                return lists
            found = caps.new_floors(), lists.items, lists.scores
            for part in cut(len(factors), ITEM_TILE):
                _select(vectors @ factors[part].T, part.start, offsets[part], skipped, added, caps, found)
            return lists

        width = len(factors) if sorting else min(len(factors), ITEM_TILE)
        tiles = cut(len(queries.rows), max(1, min(TILE // width, 50_000 // top, queries.most)))
        threads = cpu_count() if len(tiles) > 1 else 1
        for turn in cut(len(tiles), 16 * threads):
            with single_blas():
                batch = parallel(tile, tiles[turn], threads)
            items, scores = (np.concatenate([lists[n] for lists in batch]) for n in (1, 2))
            yield Lists(slice(batch[0].rows.start, batch[-1].rows.stop), items, scores)

    def best_by_offset(self, rows: Array, skipped: SparseRows | None, offsets: Array, top: int) -> Iterator[Lists]:
        """Yield lists ordered by the offsets alone, which differ only in the items that they leave out."""
        queries = Queries(np.zeros((1, 2), np.float32), rows, skipped)
        return self.best(queries, np.zeros((len(offsets), 2), np.float32), offsets, top)

    def hit_finder(self, relevant: SparseRows) -> Callable[[Lists], Array]:
        """Return a function that marks each place of some lists with 1.0 if its item is relevant to that query."""

        def hits(lists: Lists) -> Array:
            (row, rank), found = np.nonzero(lists.items >= 0), np.zeros(lists.items.shape)
            found[row, rank] = relevant.holds(row + lists.rows.start, lists.items[row, rank])
            return found

        return hits

    def on_device(self, lists: Lists) -> Lists:
        return Lists(lists.rows, *map(self.arrays.asarray, lists[1:]))

    def on_host(self, lists: Lists) -> Lists:
        return Lists(lists.rows, *map(self.arrays.to_numpy, lists[1:]))
