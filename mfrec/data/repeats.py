"""Resolving repeated (user, item) pairs."""

import numpy as np
import pyarrow.compute as pc

from mfrec.data.ids import WORTH_A_KERNEL, IdMap, to_arrow, to_numpy
from mfrec.errors import InputError
from mfrec.runtime.threads import cut

_SLICE = 1 << 22
_SORT_BYTES = 1 << 28  # users are taken in as many turns as keep their keys within this


def _keys(user: np.ndarray, item: np.ndarray, items: int, dtype: type) -> np.ndarray:
    keys: np.ndarray = user.astype(dtype)
    keys *= dtype(items)
    return np.add(keys, item.view(np.uint32), out=keys)


def _repeated_keys(user: np.ndarray, item: np.ndarray, items: int, dtype: type) -> np.ndarray:
    slices = cut(len(user), _SLICE)
    turns = 1 << min(3, (len(user) * np.dtype(dtype).itemsize // _SORT_BYTES).bit_length())
    found = []
    for turn in range(turns):
        keys: np.ndarray = np.empty(len(user), dtype)  # only the part that is filled takes memory
        size = 0
        for rows in slices:
            part = _keys(user[rows], item[rows], items, dtype)
            part = part if turns == 1 else part.take(np.flatnonzero(user[rows] & (turns - 1) == turn))
            keys[size : size + len(part)] = part
            size += len(part)
        keys = keys[:size]
        keys.sort()
        found.append(keys[1:][keys[1:] == keys[:-1]])
    return np.concatenate(found)


def resolve_repeats(columns: dict[str, np.ndarray], ids: tuple[IdMap, IdMap], rule: str) -> int:
    """Leave one row a pair in the user, item, value and (optional) time columns. Returns how many went."""
    user, item, items = columns["user"], columns["item"], len(ids[1])
    size = len(ids[0]) * items // 8 + 1
    if len(user) >= WORTH_A_KERNEL and size <= min(
        10 * len(user), _SORT_BYTES
    ):  # a bit for each pair is quicker than a sort
        from mfrec.data.tally import any_repeat

        if not any_repeat(user, item, items, np.zeros(size, np.uint8)):
            return 0
    dtype = np.uint32 if len(ids[0]) * items < 2**32 else np.uint64
    repeated = _repeated_keys(user, item, items, dtype)
    if not len(repeated):
        return 0
    if rule == "error":
        u, i = divmod(int(repeated[0]), items)
        raise InputError(
            f"User {ids[0].names[u].as_py()!r} rated item {ids[1].names[i].as_py()!r} more than once "
            f"({len(repeated):,} repeats in all). Choose --duplicates last, first, latest or mean."
        )
    wanted = to_arrow(repeated)
    hits = [
        to_numpy(pc.indices_nonzero(pc.is_in(to_arrow(_keys(user[s], item[s], items, dtype)), wanted)), np.int64)
        + s.start
        for s in cut(len(user), max(_SLICE, len(repeated)))
    ]
    rows = np.concatenate(hits)
    keys = _keys(user[rows], item[rows], items, dtype)
    order = np.lexsort((columns["time"][rows], keys) if rule == "latest" else (keys,))
    rows, keys = rows[order], keys[order]
    starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    ends = np.r_[starts[1:], len(rows)]
    kept = rows[starts if rule == "first" else ends - 1]
    if rule == "mean":
        columns["value"][kept] = np.add.reduceat(columns["value"][rows], starts, dtype=np.float64) / (ends - starts)
    keep = np.ones(len(user), bool)
    keep[rows] = False
    keep[kept] = True
    for name, column in columns.items():  # in place: a copy would raise the peak of memory
        size = 0
        for part in (column[s][keep[s]] for s in cut(len(keep), _SLICE)):
            column[size : size + len(part)] = part
            size += len(part)
        columns[name] = column[:size]
    return len(repeated)
