"""This stage of a run splits the ratings into those for training, validation and testing."""

from dataclasses import replace
from typing import NamedTuple

from mfrec.config import DEFAULT_HOLDOUT
from mfrec.data.coo import Coo, in_memory
from mfrec.data.events import Events
from mfrec.data.outliers import clip_outliers, should_clip
from mfrec.data.store import Store
from mfrec.errors import InputError, Message
from mfrec.io.doubts import KnownValues, check_no_code
from mfrec.io.merging import RawEvents, for_goal
from mfrec.io.ratings import open_held_out
from mfrec.methods import method_of
from mfrec.model.evaluation.leaks import overlap_with
from mfrec.runtime.clock import Clock
from mfrec.runtime.host import using_threads
from mfrec.runtime.tensorfile import facts_of
from mfrec.storage.migrations import EarlierPreparation
from mfrec.training.goal import Request, ratings_for_goal

PATIENCE_SHARE = 0.05  # of the training ratings, for patience without a validation file


class Split(NamedTuple):
    train: Store  # with any outliers clipped
    unclipped: Store
    held: dict[str, Store]  # "validation" and "test", where there are such
    set_aside: list[Store]  # ratings that the user did not ask to leave out of the model, and that the refit learns
    test_is_set_aside: bool
    # All ratings that the final model learns, if they are on disk. Ratings in memory are instead rejoined from the
    # parts at the end, so that they are not held twice.
    whole_on_disk: Store | None
    by: str  # how ratings were held out
    source: str | None  # for a checkpoint: the fingerprint of the ratings before any were held out
    earlier: EarlierPreparation | None  # for a run that began with an earlier release


def _check_not_learnt(train: Store, test: Coo) -> None:
    users, items = (known.find(ids.names) for known, ids in zip(train.ids, test.ids, strict=True))
    events = Events.of_store(train, ("time",) * ("time" in train.optional), in_time_order=False)
    if (
        overlap := overlap_with(events, replace(test.columns, user=users[test.user], item=items[test.item]), False)
    ).is_leak:
        raise InputError(
            f"{overlap.share:.0%} of the held-out events are among the training events, so no figure would be true.",
            Message("Give later events, or let {holdout} split the ratings."),
        )


def read_held_out(train: Store, request: Request) -> dict[str, Store]:
    """Read and check the files of validation and test ratings, where the user has named any."""
    held = {}
    for name, source in (("validation", request.run.validation), ("test", request.run.test)):
        if source is not None:
            store = open_held_out(source, request.reading, request.asked, train.schema, request.threads)
            check_no_code(store, f"{name} ratings", KnownValues(train.summary.low, train.summary.high, len(train)))
            held[name] = store.spelled_as(train.ids)
            # The parts of one split share their ids, and hold different events.
            same_size = len(store) == len(train)
            of_one_split = store.ids is train.ids and not (same_size and store.fingerprint == train.fingerprint)
            if not request.asked.objective.predicts_ratings and not of_one_split:
                _check_not_learnt(train, in_memory(held[name]))
    return held


def split(events: RawEvents, request: Request, clock: Clock, test_by_default: bool = False) -> Split:
    """Return the parts of the ratings, with any outliers in the training part clipped.

    With `test_by_default`, a run without test ratings or a holdout sets a tenth aside to test on. The refit learns that
    tenth afterwards.
    """
    asked, run, set_aside = request.asked, request.run, list[Store]()
    earlier = EarlierPreparation.of(facts_of(run.checkpoint)) if run.resume else None

    def hold_out(ratings: Store, share: float, seed: int) -> tuple[Store, Store]:
        return earlier.split(run, ratings, share, seed, by) if earlier else ratings.split(share, seed, by)

    with clock.phase("read"):
        train = whole = ratings_for_goal(events, request, earlier.merge if earlier else for_goal)
        held = read_held_out(train, request)
    with clock.phase("prepare"), using_threads(request.threads):
        source, by = whole.fingerprint if run.checkpoint else None, method_of(asked).split_for(whole, run)
        if test_is_set_aside := test_by_default and run.test is None and run.holdout is None:
            train, held["test"] = hold_out(whole, DEFAULT_HOLDOUT, asked.seed)
            set_aside.append(held["test"])
        elif run.holdout:
            train, held["test"] = hold_out(whole, run.holdout, asked.seed)
            whole = train
        if asked.patience and run.validation is None:
            train, held["validation"] = hold_out(train, PATIENCE_SHARE, asked.seed + 1)
            set_aside.append(held["validation"])
        clipped = clip_outliers(train) if should_clip(train, asked) else train
    on_disk = whole if whole.on_disk else None
    return Split(clipped, train, held, set_aside, test_is_set_aside, on_disk, by, source, earlier)
