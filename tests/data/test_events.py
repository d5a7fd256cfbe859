"""Reading events: files without ratings, weights, event names, and repeats."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mfrec
from mfrec.config import Reading
from mfrec.data.coo import in_memory, merged
from mfrec.io.ratings import open_store
from mfrec.io.roles import Need

LOG = pd.DataFrame(
    [("a", "x", "view", 10), ("a", "x", " Buy", 30), ("b", "x", "view", 20), ("a", "x", "view", 5)],
    columns=["user", "item", "event_type", "timestamp"],
)
WEIGHTS = "view=1,buy=10"


def rows(ratings):
    """(user, item, value, value * weight, time), with None for an absent column."""
    columns, nothing = in_memory(ratings._store).columns, [None] * len(ratings)
    amounts = nothing if columns.weight is None else (columns.value * columns.weight).round(3).tolist()
    times = nothing if columns.time is None else columns.time.tolist()
    return sorted(zip(*ratings.to_arrays(), amounts, times, strict=True))


@pytest.mark.parametrize("form", ["csv", "bare", "jsonl", "parquet", "frame", "prepared"])
def test_an_event_log_in_any_form(cli, form):
    writers = {
        "bare": lambda: LOG.to_csv("log", index=False, header=False),
        "jsonl": lambda: LOG.to_json("log", orient="records", lines=True),
        "parquet": lambda: LOG.to_parquet("log"),
    }
    writers.get(form, lambda: LOG.to_csv("log", index=False))()
    if form == "frame":
        ratings = mfrec.Ratings.from_frame(LOG, weights={"view": 1, "buy": 10})
    elif form == "prepared":
        cli("prepare", "log", "--weights", WEIGHTS, "--out", "p")
        ratings = mfrec.read_ratings("p")
    else:
        ratings = mfrec.read_ratings("log", weights=WEIGHTS)
    assert rows(ratings) == [("a", "x", 1, 1, 5), ("a", "x", 1, 1, 10), ("a", "x", 1, 10, 30), ("b", "x", 1, 1, 20)]
    assert ratings._store.schema.unrated and ratings.describe()["duplicates"] == 2
    assert rows(mfrec.Ratings(merged(ratings._store))) == [("a", "x", 3, 12, 30), ("b", "x", 1, 1, 20)]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,x\na,x\n", {"duplicates": "sum"}, (2, None, None)),
        ("a,x\na,x\n", {"duplicates": "last"}, (1, None, None)),
        ("a,x,4\na,x,2\n", {}, (2, None, None)),
        ("a,x,4\na,x,2\n", {"goal": "lists", "duplicates": "first"}, (4, None, None)),
        ("a,x,4\na,x,2\n", {"duplicates": "sum"}, (6, None, None)),
        ("a,x,4\na,x,2\n", {"duplicates": "count"}, (2, None, None)),
        ("a,x,4\n", {"duplicates": "count"}, (1, None, None)),
        ("a,x,1700000000\n", {"goal": "lists"}, (1, None, 1.7e9)),
        ("a,x,1970-01-02\n", {"goal": "lists"}, (1, None, 86400)),
        ("a,x,view,7\n", {"goal": "lists"}, (1, None, 7)),
        ("user,item,weight\na,x,7\n", {}, (7, None, None)),
        ("weight,item,user\n7,x,a\n", {"columns": "user,item,weight"}, (7, None, None)),
        ("user,item,event\na,x,7\n", {"columns": "user,item,event"}, (7, None, None)),
        ("user,item,rating,weight\na,x,2,7\n", {}, (2, 14, None)),
        ("user,item,rating,weight\na,x,2,70 kg\n", {}, (2, None, None)),
        ("user,item,w\na,x,7\n", {"columns": "weight=w"}, (1, 7, None)),
        ("a;x;2;0,5\n", {"columns": "user,item,rating,weight"}, (2, 1, None)),
        ("user,item,quantity,kind\na,x,2,buy\n", {"columns": "event=kind", "weights": WEIGHTS}, (2, 20, None)),
    ],
)
def test_values_weights_and_times(write, text, options, expected):
    assert rows(mfrec.read_ratings(write(text), **options)) == [("a", "x", *expected)]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (
            "user,item,event\na,x,view\na,y,cart\n",
            {"weights": WEIGHTS},
            "line 3, field 3: the event is 'cart', which --weights lacks",
        ),
        ("user,item,what\na,x,view\n", {"weights": WEIGHTS}, "needs a column of event names"),
        ("a,x,view\n", {"weights": "view"}, "--weights must name each event once"),
        ("a,x,view\n", {"weights": "view=1,VIEW=2"}, "--weights must name each event once"),
        ("a,x,view\n", {"weights": "view=x"}, "weight of 'view' must be a number"),
        ("a,x,1,two\n", {"columns": "user,item,rating,weight"}, "line 1, field 4.*not a number"),
        ("a,x,view\nb,x,view\n", {}, "not a number"),
        ("a,x\n", {"goal": "ratings"}, "model of lists"),
    ],
)
def test_what_cannot_be_read_is_named(write, text, options, message):
    with pytest.raises(mfrec.InputError, match=message):
        mfrec.read_ratings(write(text), **options)


def test_files_with_and_without_ratings_are_not_mixed(write):
    with pytest.raises(mfrec.InputError, match="b has no rating column, unlike the files before it"):
        mfrec.read_ratings([write("a,x,4\n", "a"), write("a,y\n", "b")])


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), *[st.integers(1, 9)] * 3), min_size=1))
def test_sums_of_repeats_match_a_dictionary(events):
    pairs = {}
    for user, item, value, time, weight in events:
        total, amount, latest = pairs.get((str(user), str(item)), (0, 0, 0))
        pairs[str(user), str(item)] = total + value, amount + value * weight, max(latest, time)
    *columns, weights = zip(*events, strict=True)
    on_reading = mfrec.Ratings.from_arrays(*columns, weights=weights, duplicates="sum")
    as_events = open_store(mfrec.Ratings.from_arrays(*columns, weights=weights), Reading(), Need.LISTS)
    for found in (rows(on_reading), rows(mfrec.Ratings(merged(as_events)))):
        assert [row[:2] for row in found] == sorted(pairs)
        np.testing.assert_allclose([row[2:] for row in found], [pairs[row[:2]] for row in found], rtol=1e-5)


@pytest.fixture
def timed(cli, write):
    random = np.random.default_rng(0)
    pairs = random.choice(50 * 40, 900, replace=False)
    lines = [f"u{n // 40},i{n % 40},{n % 5 + 1},{1_700_000_000_000 + n},{n / 4}\n" for n in pairs]
    return write("user,item,rating,timestamp,weight\n" + "".join(lines))


def test_a_prepared_folder_keeps_weights_and_times_through_splits(cli, timed, tmp_path):
    cli("prepare", timed, "--out", "p", "--bands", 3)
    plain, prepared = mfrec.read_ratings(timed), mfrec.read_ratings("p")
    assert sorted(row for part in prepared.split(0.3) for row in rows(part)) == rows(plain)
    assert rows(prepared.split(0.1, by="time")[1]) == rows(plain.split(0.1, by="time")[1])
    with (tmp_path / "p/mfrec-times.bin").open("r+b") as times:  # Windows would not empty a file that is mapped
        times.write(b"\xff" * 8 * 900)
    assert "mfrec-times.bin is damaged" in cli("train", "p", "--goal=lists", status=2).err


def test_a_folder_remembers_why_it_has_no_times(cli, write):
    cli("prepare", write("a,x,1,5\n", "a"), write("b,x,2,soon\n", "b"), "--out", "p")
    assert "'soon'" in cli("train", "p", "--split=time", status=2).err


@pytest.mark.parametrize("by", ["random", "time", "last"])
def test_split_writes_what_train_would_hold_out(cli, timed, by):
    assert cli("split", timed, "--split", by, "--holdout=0.2", "--seed=3", "--out=s", "--json").json["train"] > 650
    for name, part in zip(("train", "test"), mfrec.read_ratings(timed).split(0.2, seed=3, by=by), strict=True):
        assert rows(mfrec.read_ratings(f"s/{name}.csv")) == rows(part)
    assert "would change the input" in cli("split", "s/train.csv", "--out=s", status=2).err


def test_split_asks_about_a_code_for_unrated_as_train_does(cli, write):
    path = write("".join(f"u{n % 9},i{n % 7},{n % 5 + 1}\n" for n in range(60)) + "u9,i1,99\n")
    assert "--missing 99" in cli("split", path, "--out=s", status=2).err and not Path("s").exists()
    for missing, kept in (("99", 60), ("none", 61)):
        sizes = cli("split", path, "--out=s", "--missing", missing, "--json").json
        assert sizes["train"] + sizes["test"] == kept


@pytest.mark.parametrize(("flags", "window"), [([], 225), (["--holdout=0.1"], 90)])
def test_folds_by_time_roll_forward(cli, timed, flags, window):
    cli("split", timed, "--split=time", "--folds=3", "--out=s", *flags)
    times = sorted(row[4] for row in rows(mfrec.read_ratings(timed)))
    for n, start in enumerate(range(900 - 3 * window, 900, window), 1):
        found = [sorted(pd.read_csv(f"s/fold-{n}/{name}.csv").timestamp) for name in ("train", "test")]
        assert found == [times[:start], times[start : start + window]]
    report = json.loads(
        cli("train", timed, "--split=time", "--folds=3", "--factors=8", "--top=5", "--json", *flags).out
    )
    assert [fold["data"]["ratings"] for fold in report["folds"]] == list(range(900 - 3 * window, 900, window))
    assert report["baselines"]["recent"] == pytest.approx(np.mean([fold["recent"]["ndcg"] for fold in report["folds"]]))


def test_a_split_event_log_reads_back_with_its_counts_and_weights(cli):
    LOG.to_csv("log", index=False)
    assert "--goal lists" in cli("split", "log", "--weights", WEIGHTS, "--holdout=0.5", "--out=s").err
    parts = (mfrec.read_ratings(f"s/{name}.csv", goal="lists") for name in ("test", "train"))
    assert sorted(row for part in parts for row in rows(part)) == rows(mfrec.read_ratings("log", weights=WEIGHTS))


def test_weighted_events_add_up_beside_a_quantity(write):
    text = "user,item,quantity,event\na,x,2,buy\na,x,1,view\n"
    assert rows(mfrec.Ratings(merged(mfrec.read_ratings(write(text), weights=WEIGHTS)._store))) == [
        ("a", "x", 3, 21, None)
    ]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a,x,1,5\nb,x,2,03/04/2020\n"], "timestamps cannot be used.*line 2, field 4"),
        (["a,x,1,5\n", "b,x,2\n"], "Not every file has them"),
        (["a,x,1\n", "b,x,2,5\n"], "Not every file has them"),
        (["user,item,rating,weight\na,x,1,70 kg\n"], "'weight' cannot be used.*line 2, field 4"),
    ],
)
def test_lists_never_drop_a_column_in_silence(write, texts, message):
    paths = [write(text, f"part{n}") for n, text in enumerate(texts)]
    with pytest.raises(mfrec.InputError, match=message):
        mfrec.train(paths, goal="lists")
    way_on = {"columns": "user,item,rating"} if "weight" in message else {"split": "random"}
    assert mfrec.train(paths, goal="lists", factors=8, **way_on).config["half_life"] is None


def test_weights_that_come_too_late_or_are_forgotten_are_refused():
    with pytest.raises(mfrec.InputError, match="read or prepared already"):
        mfrec.train(mfrec.Ratings.from_frame(LOG), goal="lists", weights=WEIGHTS)
    model = mfrec.train(mfrec.Ratings.from_frame(LOG, weights=WEIGHTS))
    with pytest.raises(mfrec.InputError, match=f"again with --weights {WEIGHTS}"):
        mfrec.update(model, mfrec.Ratings.from_frame(LOG))
