"""What lists take from events beside who had which: how strong each event is, how fresh, and what is popular now."""

import math
from typing import NamedTuple

import numpy as np

from mfrec.config import parse_duration
from mfrec.data.hold.record import Columns

EVENTS_PER_HALVING = 4  # in a user's recent taste, an event counts half as much as one that is this many newer
USUAL_NEWEST_SHARE = 0.04  # the usual half-life is the time in which this newest share of all events took place
LEAST_TREND = 1e-4  # so that popularity still orders the items for a user whose factors say nothing
_SAMPLE = 1 << 18  # values that are enough for a median or a quantile


def _sample(values: np.ndarray) -> np.ndarray:
    return values[:: len(values) // _SAMPLE + 1]


class Strength(NamedTuple):
    """How an event's value and weight become its strength, whose mean over the training events is 1.

    Its amount is (value - zero) * weight, in units of the typical one. The strength is that amount, or with damping
    log(1 + amount). So neither the scale of the values matters, nor whether they are ratings or counts.
    """

    zero: float = 0.0
    typical: float = 1.0
    damped: bool = True
    mean: float = 1.0  # what the strengths are divided by

    @classmethod
    def fit(cls, events: Columns, damped: bool) -> "Strength":
        low, mean = float(events.value.min()), float(events.value.mean(dtype=np.float64))
        # On a scale that reaches 0 or below, the lowest value gets a quarter of the mean's amount.
        plain = cls(0.0 if low > 0 else low - ((mean - low) / 3 or 1), 1.0, False)
        amounts = plain.of(events)
        positive = _sample(amounts[amounts > 0])
        unscaled = cls(plain.zero, float(np.median(positive)) if len(positive) else 1.0, damped)
        return unscaled._replace(mean=float(unscaled.of(events).mean(dtype=np.float64)) or 1.0)

    def of(self, events: Columns) -> np.ndarray:
        amounts = (events.value - np.float32(self.zero)).clip(min=0) / np.float32(self.typical)
        return self.of_amounts(amounts if events.weight is None else amounts * events.weight)

    def of_amounts(self, amounts: np.ndarray) -> np.ndarray:
        return (np.log1p(amounts) if self.damped else amounts) / np.float32(self.mean)


def present(times: np.ndarray) -> float:
    """The time that counts as now. It leaves out the last thousandth, so that a mistyped year does not set it."""
    return float(np.quantile(_sample(times), 0.999, method="higher"))


def _ticks_per_second(now: float) -> float:
    """Timestamps beyond the year 5000 must be in milliseconds, or in still smaller units."""
    return 1000.0 ** max(0, math.ceil(math.log(max(abs(now), 1) / 1e11, 1000)))


def half_life_in_ticks(text: str, now: float) -> float:
    length, in_seconds = parse_duration(text)
    return length * (_ticks_per_second(now) if in_seconds else 1)


def half_life_of_newest(times: np.ndarray, share: float = USUAL_NEWEST_SHARE) -> str:
    """The time in which this newest share of the events took place, as the setting has it."""
    now, times = present(times), _sample(times)
    ages = now - times[times < now]  # with dates alone, more than that share may be of the last day
    length = max(now - float(np.quantile(times, 1 - share)), float(ages.min()) if len(ages) else 1.0)
    return f"{length / _ticks_per_second(now) / 86_400:.3g}d" if now > 1e8 else f"{length:.3g}"


class Trend(NamedTuple):
    """What is popular now: each item's events, which count half for every half-life that they lie before `now`."""

    popularity: np.ndarray  # float32
    now: float = 0.0
    half_life: float = math.inf  # in the timestamps' unit; infinite without timestamps

    @classmethod
    def of(cls, events: Columns, strengths: np.ndarray | float, items: int, half_life: str | None) -> "Trend":
        empty = cls(np.zeros(items, np.float32))
        if half_life is not None and events.time is not None:
            now = present(events.time)
            empty = cls(empty.popularity, now, half_life_in_ticks(half_life, now))
        return empty.plus(events, strengths, items)

    @property
    def timed(self) -> bool:
        return math.isfinite(self.half_life)

    def plus(self, events: Columns, strengths: np.ndarray | float, items: int) -> "Trend":
        """With these events too, for `items` items in all. Events without times take place now."""
        timed = self.timed and events.time is not None
        now = max(self.now, present(events.time)) if timed else self.now
        ages = (now - events.time).clip(min=0) if timed else np.zeros(len(events))
        # The floor orders the items that nobody has had lately by their plain counts.
        fresh = np.bincount(events.item, strengths * np.exp2(-ages / self.half_life) + 1e-7, items)
        fresh[: len(self.popularity)] += self.popularity * 2 ** ((self.now - now) / self.half_life)
        return self._replace(popularity=fresh.astype(np.float32), now=now)

    def biases(self, trend: float) -> np.ndarray:
        return self.popularity * np.float32(max(trend, LEAST_TREND) / self.popularity.max())


def oldest_first(events: Columns, counts: np.ndarray) -> np.ndarray:
    """The positions of the events by user, and by time within each user. `counts` has each user's number of them."""
    from mfrec.data.hold.sparse import Sparse

    by_time = np.argsort(events.time).astype(np.int32)
    return Sparse.from_pairs(events.user[by_time], by_time, events.value, counts).indices


def freshness(user: np.ndarray, time: np.ndarray, half_life: float) -> np.ndarray:
    """How much each event counts in its user's recent taste. They must come by user, and oldest first.

    That halves with every few events that the user has had since, and with every half-life before their last one.
    Events of the same moment share their places equally.
    """
    last_of_user = np.append(user[1:] != user[:-1], True)
    ends = np.flatnonzero(last_of_user | np.append(time[1:] != time[:-1], True))  # of each moment of each user
    user_ends = np.flatnonzero(last_of_user)
    newest = user_ends[np.cumsum(last_of_user[ends]) - last_of_user[ends]]
    sizes, ratio = np.diff(ends, prepend=-1), 0.5 ** (1 / EVENTS_PER_HALVING)
    halvings = (newest - ends) / EVENTS_PER_HALVING + (time[newest] - time[ends]) / half_life
    shares = np.exp2(-halvings.clip(max=60)) * (1 - ratio**sizes) / (1 - ratio) / sizes
    return np.repeat(shares.astype(np.float32), sizes)
