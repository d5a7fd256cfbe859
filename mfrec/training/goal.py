"""Noticing data that does not suit the goal."""

from typing import Any

from mfrec.config import Config, Reading, parse_duration
from mfrec.data.hold.store import Origin, Store, Summary
from mfrec.data.hold.wild import tamed
from mfrec.errors import warn
from mfrec.model.signals import ticks_per_second

_ADVICE = "A model of ratings makes poor lists from such data: use --goal lists, or silence this with --goal ratings."


def with_goal(ratings: Store, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with a goal, if they have neither that nor a loss. Only data without any values changes it."""
    if settings.get("goal") is not None or settings.get("loss") is not None:
        return settings
    if ratings.origin.unrated:
        if not ratings.origin.event_weights:
            warn("There is no rating column, so the goal is lists. If a column holds ratings, name it with --columns.")
        return settings | {"goal": "lists"}
    summary = ratings.summary
    if summary.low == summary.high and len(ratings) > 1:
        warn(f"Every rating is {summary.low:g}, as with clicks. {_ADVICE}")
    elif summary.low >= 0 and summary.high >= 10 * max(summary.mean, 1) and not _is_scale(tamed(ratings).summary):
        warn(f"The ratings look like counts: they average {summary.mean:.3g}, but reach {summary.high:g}. {_ADVICE}")
    return settings | {"goal": "ratings"}


def _is_scale(summary: Summary) -> bool:
    return summary.low < summary.high < 5 * max(summary.mean, 1)


def warn_of_idle_columns(ratings: Store, config: Config, reading: Reading) -> None:
    origin = ratings.origin
    if config.goal == "lists" and origin.why_no_weights:
        warn(f"The column 'weight' is not used. {origin.why_no_weights}")
    if config.goal == "lists" and origin.why_no_times != Origin().why_no_times:
        warn(f"The timestamps are not used, so recent events count no more than old ones. {origin.why_no_times}")
    if config.half_life and parse_duration(config.half_life)[1] and "time" in ratings.optional:
        newest = float(next(ratings.batches(("time",))).time.max())
        if newest < 1e8:
            unit = "a spreadsheet's days" if ticks_per_second(newest) < 1 else "seconds"
            warn(f"--half-life takes timestamps such as {newest:.0f} for {unit}. A bare number is in their own unit.")
    if reading.weights and reading.weights != origin.event_weights:
        warn("--weights has no effect on ratings that are read or prepared already. Give it to that step.")
    elif reading.weights and config.goal != "lists" and not origin.named_weights:
        warn("--weights has no effect here. Use --goal lists, or name the column of events with --columns event=NAME.")
