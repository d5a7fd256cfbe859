"""What is bought in one basket, which is the events of one user at one moment.

For items that share n baskets, of a and of b baskets each, the score is n / sqrt(a * b) * n / (n + SHRINKAGE).
The first factor is their cosine. The second distrusts a pair that has met only once or twice.
"""

from collections.abc import Iterator

import numpy as np

from mfrec.data.hold.events import Events
from mfrec.data.hold.sparse import SparseRows
from mfrec.errors import InputError, Message
from mfrec.model.lists.selection import Caps, offer
from mfrec.model.lists.topn import Lists
from mfrec.runtime.host import cpu_count
from mfrec.runtime.jit import kernel
from mfrec.runtime.threads import cut, parallel

Array = np.ndarray
SHRINKAGE = 5
LARGEST = 300  # items. A larger basket is rather an import of old data, and its pairs would take quadratic time.


@kernel
def _count(asked: Array, index: tuple, offsets: Array, caps: Caps, room: tuple, found: tuple) -> None:
    """Fill each asked item's list. `room` has a zero for each item, which is zero again afterwards, and a place."""
    (baskets, by_item, scales), (counts, touched), (floors, items, best) = index, room, found
    for row in range(len(asked)):
        item, size = asked[row], 0
        for basket in by_item.indices[by_item.starts[item] : by_item.starts[item + 1]]:
            for other in baskets.indices[baskets.starts[basket] : baskets.starts[basket + 1]]:
                touched[size] = other
                size += counts[other] == 0
                counts[other] += 1
        for other in touched[:size]:
            shared, counts[other] = np.float32(counts[other]), 0
            score = shared * shared / (shared + np.float32(SHRINKAGE)) * scales[item] * scales[other] + offsets[other]
            if other != item and score > best[row, -1]:
                offer(other, score, caps, floors, items[row], best[row])


class Baskets:
    def __init__(self, events: Events, items: int) -> None:
        if events.time is None:
            raise InputError(
                "A basket is a user's events of one moment, and this model has no times.",
                Message("Train it with {goal:lists} on timestamps, or on order numbers with {columns:timestamp=NAME}."),
            )
        starts = np.union1d(events.starts, np.flatnonzero(events.time[1:] != events.time[:-1]) + 1)
        baskets = Events.of_items(SparseRows(starts, events.item)).pairs.seen
        sizes = np.diff(baskets.starts)
        if not (sizes > 1).any():
            raise InputError("No user has two items at one moment, so this model has no baskets.")
        baskets = baskets.of(np.flatnonzero(sizes <= LARGEST))
        by_item = SparseRows.from_pairs(baskets.indices, baskets.row_of_each(), items)
        self._index = baskets, by_item, np.diff(by_item.starts).clip(min=1).astype(np.float32) ** np.float32(-0.5)

    def best(self, asked: Array, offsets: Array, top: int, caps: Caps) -> Iterator[Lists]:
        """An offset of -inf bars an item."""
        asked, top = asked.astype(np.int32), min(top, len(offsets))

        def tile(rows: slice) -> Lists:
            lists, room = (
                Lists.empty(rows, top),
                (np.zeros(len(offsets), np.int32), np.empty(len(offsets) + 1, np.int32)),
            )
            _count(asked[rows], self._index, offsets, caps, room, (np.empty(0, np.float32), lists.items, lists.scores))
            return lists

        tiles = cut(len(asked), max(1, 20_000 // top))
        for turn in cut(len(tiles), 4 * cpu_count()):
            yield from parallel(tile, tiles[turn], cpu_count() if len(tiles) > 1 else 1)
