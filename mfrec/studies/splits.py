"""This module writes splits to files, so that other tools can be measured on the same ones."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mfrec.config import DEFAULT_HOLDOUT, Config, Reading, Run, Study, sort_settings
from mfrec.data.coo import Coo, in_memory
from mfrec.data.ids import first_true
from mfrec.errors import InputError, Message, warn
from mfrec.io.doubts import check_no_code
from mfrec.io.ratings import need_to_train, open_store
from mfrec.io.writers import write_tables
from mfrec.methods import method_of
from mfrec.runtime.files import Paths, as_list
from mfrec.runtime.outputs import TABLE, check_not_input, check_replaceable
from mfrec.studies.folds import check_folds, folds_of
from mfrec.training.goal import goal_for


def _value_header(whole: Coo) -> str | None:
    """Return the header of the column of values, or None if there is to be none.

    Events without values need no such column, unless they were merged or a weight would be mistaken for it.
    """
    if not whole.schema.unrated:
        return "count" if whole.schema.counted else "rating"
    return "count" if whole.summary.high > 1 or "weight" in whole.optional else None


def _tables(part: Coo, whole: Coo) -> Iterator[pa.Table]:
    """Yield the part's ratings, under headers that mfrec reads back as the same columns."""
    values = _value_header(whole)
    times = whole.columns.time
    integer_times = times is not None and (times == times.round()).all() and np.abs(times).max() < 2**63
    for batch in part.batches(part.optional):
        columns = {"user": part.ids[0].column(batch.user), "item": part.ids[1].column(batch.item)}
        columns |= {values: batch.value} if values else {}
        columns |= {} if batch.time is None else {"timestamp": batch.time.astype(np.int64 if integer_times else float)}
        yield pa.table(columns | ({} if batch.weight is None else {"weight": batch.weight}))


def write_splits(ratings: Paths, folder: str, settings: Mapping[str, object]) -> list[tuple[int, int]]:
    """Write train.csv and test.csv for each split, and return the numbers of ratings in them."""
    run, study, config, reading = sort_settings(settings, Run, Study, Config, Reading)
    folders = [Path(folder, f"fold-{n + 1}") for n in range(study.folds)] if study.folds else [Path(folder)]
    if study.folds:
        check_folds(run)
    targets = [target / name for target in folders for name in ("train.csv", "test.csv")]
    for source in as_list(ratings):
        if any(target.resolve().is_relative_to(Path(source).resolve()) for target in targets):
            raise InputError(f"Writing to {folder} would change the input {source}. Write to another folder.")
    for target in targets:
        check_not_input(target, as_list(ratings))
        check_replaceable(target, TABLE)
    coo = in_memory(open_store(ratings, reading, need_to_train(settings), extras=True))
    check_no_code(coo)
    for ids in coo.ids:
        if (row := first_true(pc.match_substring_regex(ids.names, r"[\r\x00]"))) is not None:
            raise InputError(
                f"The id {ids.names[row].as_py()!a} has a carriage return or a zero byte, which would not be read back "
                "from CSV. Clean the ids, or split the ratings in Python with Ratings.split."
            )
    if "time" in coo.optional and not run.split and not study.folds and settings.get("goal") is None:
        config = Config(goal=goal_for(coo), seed=config.seed)  # the goal decides the split
    if coo.schema.unrated and run.split != "random":
        coo.check_times_were_read(Message("give {split:random}"))
    by = method_of(config).split_for(coo, run)
    share = DEFAULT_HOLDOUT if run.holdout is None else run.holdout
    splits = folds_of(coo, study.folds, run, config.seed) if study.folds else [coo.split(share, config.seed, by)]
    if coo.schema.unrated and _value_header(coo):
        advice = Message("Train on these files with {goal:lists}.")
        warn("Merged or weighted events are written with a column 'count'.", advice)
    sizes = []
    for target, (train, test) in zip(folders, splits, strict=True):
        try:
            target.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write to {target}: {error.strerror}.") from None
        write_tables(target / "train.csv", _tables(train, coo))
        write_tables(target / "test.csv", _tables(test, coo))
        sizes.append((len(train), len(test)))
    return sizes
