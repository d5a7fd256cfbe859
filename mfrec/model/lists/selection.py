"""Keeping the best items of a list in order, with at most so many of each category. The kernels share this."""

from typing import NamedTuple

import numpy as np

from mfrec.runtime.jit import helper

Array = np.ndarray
Found = tuple[Array, Array]  # items and their scores, best first
FLOORS = 1024  # categories whose lowest listed score a kernel remembers


class Caps(NamedTuple):
    codes: Array  # int32: each item's category, from the largest on, or -1. It is empty if nothing is capped.
    most: int  # items of one category in a list

    def thinned(self, items: Array) -> Array:
        """The places of those items of an ordered list that fit their caps."""
        if not len(self.codes):
            return np.arange(len(items))
        codes = self.codes[items]
        order = np.argsort(codes, kind="stable")
        ranks = np.arange(len(items)) - np.searchsorted(codes[order], codes[order])  # within each category
        return np.sort(order[(ranks < self.most) | (codes[order] < 0)])

    def new_floors(self) -> Array:
        """For `offer`. An item whose score is not above its category's floor cannot enter the list."""
        return np.full(FLOORS if len(self.codes) else 0, -np.inf, np.float32)


NO_CAPS = Caps(np.empty(0, np.int32), 0)


def highest(values: Array, count: int) -> Array:
    """Their places, from the highest down. Ties keep their order."""
    places = np.arange(len(values))
    if len(values) > count:
        places = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return places[np.argsort(-values[places], kind="stable")[:count]]


@helper
def is_under_floor(item: int, score: float, caps: Caps, floors: Array) -> np.bool:
    code = np.uint32(caps.codes[np.uint32(item)]) if len(floors) else np.uint32(0)
    return code < len(floors) and score <= floors[code]


@helper
def offer(item: int, score: float, caps: Caps, floors: Array, items: Array, best: Array) -> None:
    """Insert an item whose score is above the last of `best`. Ties keep the earlier item.

    If its category is full, it can only replace that category's lowest. The list so ends as a full sort would give it.
    """
    place, code = len(best) - 1, caps.codes[item] if len(caps.codes) else -1
    if code >= 0:
        count = lowest = 0
        for n in range(len(items)):
            if items[n] >= 0 and caps.codes[items[n]] == code:
                count, lowest = count + 1, n
        if count >= caps.most:
            if code < len(floors):
                floors[code] = best[lowest]
            if score <= best[lowest]:
                return
            place = lowest
    while place and best[place - 1] < score:
        best[place], items[place] = best[place - 1], items[place - 1]
        place -= 1
    best[place], items[place] = score, item
