"""Making the tables of neighbours from users' events. Time and memory are linear in the events."""

import functools
from collections.abc import Callable

import numpy as np

from mfrec.data.hold.events import Events
from mfrec.data.hold.sparse import SparseRows
from mfrec.model.blending.ease import ease_table
from mfrec.model.blending.table_kernels import Log, Rows, Tally, count_following, count_together
from mfrec.model.parts import Neighbours, Strength
from mfrec.runtime.ndarrays import read_only
from mfrec.runtime.threads import cut_by_cost, parallel

KEPT = 200  # neighbours of an item, in each table
REACH = 10  # events, over which one item counts as following another
MOST_PARTNERS = 200  # of one user's items, that each of them is counted together with
HEAVY_USERS = 0.7  # a user with n items counts n to the minus this
REPEAT_PRIOR = 10  # events, that an item's share of repeats is drawn toward the usual one by
_TASK = 1 << 16  # events, where each item also counts as 16


def _log_of(events: Events, strength: Strength, items: int) -> Log:
    user = np.repeat(np.arange(len(events.starts) - 1, dtype=np.int32), np.diff(events.starts))
    by_item = SparseRows.from_pairs(events.item, np.arange(len(user), dtype=np.int32), items)
    time = np.empty(0) if events.time is None else events.time
    columns = events.starts, user, events.item, strength.of(events), time, by_item.starts, by_item.indices
    return Log(*map(read_only, columns))


def _rows(count: Callable[..., None], log: Log, asked: np.ndarray, scales: tuple, threads: int) -> SparseRows:
    """A row for each asked item, by one of the kernels."""
    items = len(log.item_starts) - 1

    def some(part: slice) -> SparseRows:
        shape, tally = (len(asked[part]), KEPT), Tally(np.zeros(items, np.float32), np.empty(items + 1, np.int32))
        rows = Rows(np.empty(shape[0], np.int64), np.empty(shape, np.int32), np.empty(shape, np.float32))
        count(asked[part], scales, tally, rows)
        used = np.arange(KEPT) < rows.sizes[:, None]
        return SparseRows(np.r_[0, np.cumsum(rows.sizes)], rows.items[used], rows.values[used])

    costs = np.r_[0, np.cumsum(np.diff(log.item_starts)[asked] + 16)]
    return SparseRows.stacked(parallel(some, cut_by_cost(costs, _TASK), threads))


def _counted(events: Events, strength: Strength, items: int, asked: np.ndarray, threads: int) -> dict[str, SparseRows]:
    """Counts are divided by powers of the two items' popularity, or the hits would be everyone's neighbours."""
    pairs = _log_of(events.pairs, strength, items)
    root = np.bincount(pairs.item, pairs.strength, items).clip(min=1).astype(np.float32) ** np.float32(-0.5)
    user_weights = np.diff(pairs.user_starts).clip(min=1).astype(np.float32) ** np.float32(-HEAVY_USERS)
    count, scales = functools.partial(count_together, pairs, user_weights, MOST_PARTNERS), (root, np.sqrt(root))
    tables = {"together": _rows(count, pairs, asked, scales, threads)}
    if events.time is not None:
        log = pairs if len(pairs.item) == len(events.item) else _log_of(events, strength, items)
        for name, way, reach in (("follows", 1, REACH), ("next", 1, 1), ("precedes", -1, REACH)):
            count = functools.partial(count_following, log, way, reach)
            tables[name] = _rows(count, log, asked, scales, threads)
    return tables


def _again(events: Events, items: int) -> SparseRows:
    """Each item is its own only neighbour here, with the share of its events that were repeats."""
    counts, users = (np.bincount(each.item, minlength=items) for each in (events, events.pairs))
    shares = (counts - users + REPEAT_PRIOR * (1 - users.sum() / counts.sum())) / (counts + REPEAT_PRIOR)
    return SparseRows(np.arange(items + 1), np.arange(items, dtype=np.int32), shares.astype(np.float32))


def neighbours_of(events: Events, strength: Strength, items: int, threads: int) -> Neighbours:
    events = strength.wanted(events)
    tables = _counted(events, strength, items, np.arange(items), threads)
    if len(events.pairs.item) < len(events.item):
        tables["again"] = _again(events, items)
    return Neighbours.of(
        tables | ({"ease": ease_table(events.pairs.seen, items, threads)} if events.time is None else {})
    )


def refreshed(old: Neighbours, events: Events, strength: Strength, asked: np.ndarray, threads: int) -> Neighbours:
    """With the counted rows of these items made anew. EASE cannot be made in part, so it stays."""
    events, items = strength.wanted(events), len(old.tables["together"].starts) - 1
    fresh = _counted(events, strength, items, asked, threads)
    again = {"again": _again(events, items)} if "again" in old.tables else {}
    return Neighbours(
        old.tables | again | {name: old.tables[name].with_rows(asked, fresh[name]) for name in fresh}, old.units
    )
