"""Which signals make up a blended score, and which of the user's items they come from."""

import numpy as np

from mfrec.data.hold.sparse import SparseRows
from mfrec.model.blending.signals import Signals, Users
from mfrec.model.parts.blend import ALL, BENDS, COLUMNS, DENSE, SPARSE, TASTES


def _sources(signals: Signals, user: Users, item: int) -> np.ndarray:
    """[sparse signals, the user's items]: what each item adds to each signal, before that is bent."""
    items, views = (column[: user.histories.starts[1]] for column in user.histories[1:])
    sources, wanted = np.zeros((len(SPARSE), len(items))), np.zeros(signals.item_columns.shape[1])
    wanted[item] = 1

    def through(table: SparseRows, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        entries = table.of(rows)
        return np.bincount(entries.row_of_each(), entries.values * values[entries.indices], len(rows))

    for n, signal in enumerate(SPARSE):
        if signal.table is None:
            sources[n] = items == item
        elif table := signals.tables.get(signal.table):
            values = wanted
            if signal.twice:
                between, values = np.unique(table.of(items).indices), np.zeros_like(wanted)
                values[between] = through(table, between, wanted)
            sources[n] = views[:, signal.view] * through(table, items, values)
    return sources


def explained(
    signals: Signals, user: Users, item: int, blend: np.ndarray, by_factors: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """The user's items, each one's share of the score, and the term of each kind of signal.

    `by_factors` has the user's items, and their shares of the product of the factors. Popularity is no item's share.
    """
    (terms,) = signals.terms_of_pairs(
        user, SparseRows(np.arange(2), np.array([item], np.int32)), np.stack([blend] * 2), False
    )
    (weights,), (items, views) = (
        user.gates @ blend,
        (column[: user.histories.starts[1]] for column in user.histories[1:]),
    )
    shares = np.zeros(len(items))
    shares[np.argsort(items)] = weights[0] * by_factors[1][np.argsort(by_factors[0])]
    shares += signals.likeness(items, item) * (views[:, TASTES] @ (weights[1 : 1 + len(TASTES)] * signals.tastes))
    if signals.new_items and signals.new_items.mask[item]:
        shares = signals.new_items.shares(items, views[:, ALL], item)
        shares = shares * (terms[0] / (shares.sum() or 1))
    for term, sources in zip(terms[DENSE:].reshape(-1, len(BENDS)).sum(1), _sources(signals, user, item), strict=True):
        shares += term * sources / (sources.sum() or 1)
    totals = {name: float(terms[np.equal(COLUMNS, name)].sum()) for name in dict.fromkeys(COLUMNS)}
    return items, shares, {name: total for name, total in totals.items() if total}
