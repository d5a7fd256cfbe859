"""What lists take from events beside who had which: how strong each event is, how fresh, and what is popular now."""

import math
from typing import NamedTuple

import numpy as np

from mfrec.config import parse_duration
from mfrec.data.hold.record import Columns
from mfrec.errors import InputError
from mfrec.runtime.threads import cut

EVENTS_PER_HALVING = 4  # in a user's recent taste, an event counts half as much as one that is this many newer
USUAL_NEWEST_SHARE = 0.04  # the usual half-life is the time in which this newest share of all events took place
LEAST_TREND = 1e-4  # so that popularity still orders the items for a user whose factors say nothing
TILE = 1 << 17  # events that are worked on at a time, so that temporary arrays stay in the cache
_SAMPLE = 1 << 18
_DAYS_TO_1970 = 25_569  # as a spreadsheet counts them


def sample_stride(count: int) -> int:
    """The step that leaves enough of so many values for a median or a quantile."""
    return count // _SAMPLE + 1


def _sample(values: np.ndarray) -> np.ndarray:
    return values[:: sample_stride(len(values))]


class Strength(NamedTuple):
    """How an event's value and weight become its strength, whose mean over the training events is 1.

    Its amount is (value - zero) * weight, in units of the typical one. The strength is that amount, or with damping
    log(1 + amount). So neither the scale of the values matters, nor whether they are ratings or counts.
    """

    zero: float = 0.0
    typical: float = 1.0
    damped: bool = True
    mean: float = 1.0  # what the strengths are divided by
    event_weights: str = ""  # the --weights of the training events, which new ones should get too

    @classmethod
    def fit(cls, events: Columns, damped: bool) -> "Strength":
        low, mean = float(events.value.min()), float(events.value.mean(dtype=np.float64))
        # On a scale that reaches 0 or below, the lowest value gets a quarter of the mean's amount.
        plain = cls(0.0 if low > 0 else low - ((mean - low) / 3 or 1), 1.0, False)
        sample = events[:: sample_stride(len(events))]
        amounts = plain.of(sample)
        unscaled = cls(plain.zero, float(np.median(amounts[amounts > 0])) if amounts.any() else 1.0, damped)
        total = sum(float(unscaled.of(events[rows]).sum(dtype=np.float64)) for rows in cut(len(events), TILE))
        return unscaled._replace(mean=total / len(events) or 1.0)

    def of(self, events: Columns) -> np.ndarray:
        strengths = np.empty(len(events), np.float32)
        for rows in cut(len(events), TILE):
            amounts = (events.value[rows] - np.float32(self.zero)).clip(min=0) / np.float32(self.typical)
            strengths[rows] = self.of_amounts(amounts if events.weight is None else amounts * events.weight[rows])
        return strengths

    def of_amounts(self, amounts: np.ndarray) -> np.ndarray:
        return (np.log1p(amounts) if self.damped else amounts) / np.float32(self.mean)


def present(times: np.ndarray) -> float:
    """The time that counts as now. So that a mistyped year does not set it, it leaves out the last thousandth of the
    events, and of a small set any last few that lie further ahead than all the others span."""
    times = _sample(times)
    last, nearly = np.quantile(times, 0.999, method="higher"), np.quantile(times, 0.99, method="lower")
    return float(last if last - nearly <= max(nearly - times.min(), abs(nearly) / 100) else nearly)


def ticks_per_second(now: float) -> float:
    """Timestamps beyond the year 5000 must be in milliseconds, or in still smaller units.

    A spreadsheet counts days from 1900, and saves that number for a cell that has lost its date format.
    """
    if _DAYS_TO_1970 <= now < 73_051:  # 1970 to 2099
        return 1 / 86_400
    return 1000.0 ** max(0, math.ceil(math.log(max(abs(now), 1) / 1e11, 1000)))


def in_unit_of(now: float, times: np.ndarray) -> np.ndarray:
    """Times in the unit of a model whose latest is `now`. Only dates show their unit, by their size."""
    theirs = present(times) if len(times) else now
    if max(now, theirs) < 1e8:
        return times
    if min(now, theirs) < 1e8 and ticks_per_second(min(now, theirs)) == 1:
        raise InputError(
            f"These times are such as {theirs:.0f}, and the model's such as {now:.0f}. Give them in its unit."
        )
    if (ours := ticks_per_second(now)) == (given := ticks_per_second(theirs)):
        return times
    return (times - _DAYS_TO_1970 * (given < 1)) / given * ours + _DAYS_TO_1970 * (ours < 1)


def half_life_in_ticks(text: str, now: float) -> float:
    length, in_seconds = parse_duration(text)
    return length * (ticks_per_second(now) if in_seconds else 1)


def half_life_of_newest(times: np.ndarray, share: float = USUAL_NEWEST_SHARE) -> str:
    """The time in which this newest share of the events took place, as the setting has it."""
    now, times = present(times), _sample(times)
    ages = now - times[times < now]  # with dates alone, more than that share may be of the last day
    length = max(now - float(np.quantile(times, 1 - share)), float(ages.min()) if len(ages) else 1.0)
    return f"{length / ticks_per_second(now) / 86_400:.3g}d" if now > 1e8 else f"{length:.3g}"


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
        fresh, strengths = np.zeros(items), np.broadcast_to(strengths, len(events))
        fresh[: len(self.popularity)] = self.popularity * 2 ** ((self.now - now) / self.half_life)
        for rows in cut(len(events), max(TILE, items)):
            left = np.exp2((events.time[rows] - now).clip(-60 * self.half_life, 0) / self.half_life) if timed else 1
            # The floor orders the items that nobody has had lately by their plain counts.
            fresh += np.bincount(events.item[rows], strengths[rows] * left + 1e-7, items)
        return self._replace(popularity=fresh.astype(np.float32), now=now)

    def biases(self, trend: float) -> np.ndarray:
        return self.popularity * np.float32(max(trend, LEAST_TREND) / self.popularity.max())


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
