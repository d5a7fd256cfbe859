"""These first stages of a run read the raw events, choose the goal, and merge repeats as that goal needs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from mfrec.config import Config, Reading, Run, sort_settings
from mfrec.data.outliers import clip_outliers
from mfrec.data.store import Store, Summary
from mfrec.errors import InputError, Message, Text, warn
from mfrec.io.doubts import check_no_code, check_no_unread_events
from mfrec.io.merging import RawEvents, for_goal
from mfrec.io.ratings import Source, need_for, need_to_train, read_events
from mfrec.io.roles import ColumnFinder, Need
from mfrec.methods import check_runnable, method_of
from mfrec.runtime import outputs
from mfrec.runtime.files import check_writable
from mfrec.runtime.host import cpu_count
from mfrec.runtime.yamlfile import over_config
from mfrec.training.checks import warn_of_idle_settings

COUNT_SKEW = 6  # values look like counts if (highest - lowest) is at least this many times (mean - lowest)


class Request(NamedTuple):
    """Holds all settings of a run, both as one flat dict and sorted into their groups."""

    settings: dict[str, Any]  # with those of any config file
    asked: Config
    reading: Reading
    run: Run
    given: Mapping[str, object]  # the settings as the user wrote them, to warn of idle ones. A study's runs have none.

    @classmethod
    def of(cls, settings: dict[str, Any], given: Mapping[str, object] | None = None) -> Self:
        asked, reading, run = sort_settings(settings, Config, Reading, Run)
        return cls(settings, asked, reading, run, given or {})

    @classmethod
    def from_user(cls, given: dict[str, Any]) -> Self:
        """Make a request from a user's settings, which may name a config file."""
        return cls.of(over_config(given), given)

    @property
    def threads(self) -> int:
        return self.asked.threads or cpu_count()


def read(source: Source, request: Request) -> RawEvents:
    """Read the raw events, after refusing conflicting settings or a checkpoint that cannot be written."""
    if request.run.checkpoint:
        check_writable(request.run.checkpoint, outputs.CHECKPOINT)
    check_runnable(request.asked)
    # A model keeps the times of its ratings, so that an update can tell which rating of a pair is the newest.
    timed = request.run.needs_times(request.asked) or request.asked.keep_seen
    finder = ColumnFinder(request.reading, need_to_train(request.settings), timed)
    return read_events(source, finder, request.asked.threads)


def choose_goal(events: RawEvents, request: Request) -> Request:
    """Return the request with a goal chosen from the values, if it names neither a goal nor a loss.

    Values that could mean two things are refused.
    """
    rows, settings = events.rows, request.settings
    check_no_code(rows)
    if rows.schema.unrated:
        check_no_unread_events(rows.schema)
    if settings.get("goal") is None and settings.get("loss") is None:
        goal = goal_for(rows)
        if goal == "lists" and not rows.schema.unrated:
            warn(f"Every rating is {rows.summary.low:g}, as with clicks, so the goal is lists.")
        elif goal == "lists" and not rows.schema.event_weights:
            remedy = Message("If a column holds ratings, name it with the setting {columns}.")
            warn("There is no rating column, so the goal is lists.", remedy)
        request = Request.of(settings | {"goal": goal}, request.given)
        check_runnable(request.asked)
    if not request.asked.objective.predicts_ratings:
        check_no_unread_events(rows.schema)
    warn_of_idle_settings(request.given, request.asked)
    return request


def ratings_for_goal(
    events: RawEvents, request: Request, merge: Callable[[RawEvents, Need], Store] = for_goal
) -> Store:
    """Return the store to train on. Repeated pairs are merged for ratings, and kept for lists."""
    ratings = merge(events, need_for(request.asked.loss))
    return method_of(request.asked).checked(ratings, request.asked, request.reading)


def open_to_train(source: Source, request: Request) -> tuple[Store, Request]:
    """Read, choose the goal and merge repeats in one call, for a study that then makes its own splits."""
    request = choose_goal(events := read(source, request), request)
    return ratings_for_goal(events, request), request


def _by_setting(goal: str) -> Text:
    return Message("give {goal:{}}", goal)


def goal_for(ratings: Store, how_to_choose: Callable[[str], Text] = _by_setting) -> str:
    """Return "lists" if the values are absent or all the same, and else "ratings".

    Counts could be meant for either goal, so they raise InputError.
    """
    summary = ratings.summary
    if ratings.schema.unrated or (summary.low == summary.high and len(ratings) > 1):
        return "lists"
    if ratings.schema.counted or _look_like_counts(ratings):
        raise InputError(
            f"The ratings look like counts: they average {summary.mean:.3g}, and reach {summary.high:g}.",
            Message("For lists of what people will pick, {}.", how_to_choose("lists")),
            Message("To predict the values, {}.", how_to_choose("ratings")),
        )
    return "ratings"


def _look_like_counts(ratings: Store) -> bool:
    """Return whether most values lie near the lowest, as counts do and ratings do not.

    The test is repeated with outliers clipped, so that a few of them do not make ratings look like counts.
    """

    def skewed(summary: Summary) -> bool:
        span = summary.high - summary.low
        return summary.low >= 0 and span >= 4 and span >= COUNT_SKEW * (summary.mean - summary.low)

    if not skewed(ratings.summary):
        return False
    return (clipped := clip_outliers(ratings).summary).low == clipped.high or skewed(clipped)
