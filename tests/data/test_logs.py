"""Event logs and exports of warehouses, as they come."""

import json
import re
import shlex
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import mfrec
from tests.helpers import triplets

pytestmark = pytest.mark.filterwarnings("ignore::mfrec.MfrecWarning")
ROW = np.arange(60)
LOG = pd.DataFrame({"user": ROW % 12 + 100, "item": ROW * 7 % 11 + 500})
DAYS = pd.Series(pd.Timestamp("2023-05-13") + pd.to_timedelta(ROW // 4, "D"))
SAVERS = {
    "csv": lambda frame: frame.to_csv("log", index=False),
    "jsonl": lambda frame: frame.to_json("log", orient="records", lines=True, date_format="iso"),
    "parquet": lambda frame: frame.to_parquet("log"),
}
QUICK = "--holdout=0", "--factors=4", "--no-blend", "--out=m"


def advice(error):
    """The flags of each sentence that gives some."""
    return [shlex.split(flags) for flags in re.findall(r"(?:give|as in) (--.*?)\.(?:\s|$)", error)]


def times_of(source):
    store = mfrec.read_ratings(source)._store if isinstance(source, str) else mfrec.Ratings.from_frame(source)._store
    return store.columns.time


@pytest.mark.parametrize("form", [*SAVERS, "frame"])
@pytest.mark.parametrize(
    "column", [DAYS, DAYS.dt.strftime("%d %b %Y"), DAYS.dt.strftime("%m/%d/%Y"), DAYS.astype("M8[s]").astype(int)]
)
def test_the_only_column_of_dates_that_varies_is_the_time(cli, form, column):
    released = pd.to_datetime(LOG.item * 86_400, unit="s").dt.strftime("%Y-%m-%d")
    frame = LOG.assign(released=released, order=1_600_000_000 + ROW)
    for table, right in ((frame.assign(sold_at=column), DAYS.astype("M8[s]").astype(int)), (frame, None)):
        SAVERS.get(form, id)(table)
        np.testing.assert_array_equal(times_of(table if form == "frame" else "log"), right)


def test_two_columns_of_dates_are_both_left_out_aloud(cli):
    SAVERS["csv"](LOG.assign(paid=DAYS, sent=DAYS, quantity=ROW % 3 + 1))
    told = "Columns: user=user, item=item, rating=quantity. Left out: paid, sent."
    assert told in cli("inspect", "log").err and told in cli("train", "log", "--goal=lists", *QUICK).err


@pytest.mark.parametrize("form", SAVERS)
def test_rows_of_guests_are_dropped_on_request_and_counted(cli, form):
    SAVERS[form](LOG.assign(user=LOG.user.astype("Int64").mask(ROW % 6 == 5)))
    assert "--missing empty drops such rows" in cli("inspect", "log", status=2).err
    done = cli("inspect", "log", "--missing=empty", "--json")
    assert (done.json["ratings"], done.json["users"]) == (50, 10) and "Dropped 10 row" in done.err


@pytest.mark.parametrize("form", SAVERS)
@pytest.mark.parametrize("kind", [(0, 1), (False, True), ("N", "Y"), (-1, 1), (None, 1)], ids=str)
def test_impressions_are_not_taken_for_clicks(cli, form, kind):
    SAVERS[form](LOG.assign(tapped=[kind[n % 5 < 2] for n in range(60)], subscribed=[kind[n % 2] for n in LOG.user]))
    only_picked, every_row = advice(cli("train", "log", "--goal=lists", *QUICK, status=2).err)
    for flags, events in ((only_picked, 24), (every_row, 60)):
        assert cli("train", "log", *flags, *QUICK, "--json").json["data"]["ratings"] == events


@pytest.mark.parametrize("command", [("train", *QUICK), ("prepare", "--out=p")])
def test_events_of_several_names_need_their_weights(cli, command):
    SAVERS["csv"](LOG.assign(action=np.where(ROW % 5, "view", "Buy")))
    (flags,) = advice(cli(command[0], "log", *command[1:], status=2).err)
    assert flags == ["--weights", "buy=1,view=1"]
    cli(command[0], "log", *command[1:], *flags)
    SAVERS["csv"](LOG.assign(action="view"))
    cli(command[0], "log", *command[1:])


@pytest.mark.parametrize("goal", [[], ["--goal=lists"]])
def test_five_fields_without_a_header_get_advice_that_works(cli, goal):
    table = LOG.assign(shelf=90_000 + LOG.item % 3, what="look", when=1_700_000_000 + ROW)
    table.to_csv("log", index=False, header=False)
    (flags,) = advice(cli("train", "log", *goal, *QUICK, status=2).err)
    assert "timestamp=field 5" in cli("train", "log", *flags, *QUICK).err
    table.assign(shelf=ROW % 5 + 1).to_csv("log", index=False, header=False)
    assert "rating=field 3, timestamp=field 5" in cli("inspect", "log").err


def test_unknown_names_of_ids_get_advice_for_either_order(cli, write):
    path = write("trail_ref\twalker_ref\tscore\n" + "".join(f"t{n % 9}\tw{n % 4}\t{n % 5 + 1}\n" for n in range(36)))
    ways = advice(cli("inspect", path, status=2).err)
    assert [cli("inspect", path, *flags, "--json").json["users"] for flags in ways] == [9, 4]


def test_sessions_with_a_list_of_events_each(cli, write):
    rows = LOG.assign(ts=1_700_000_000_000 + ROW, type=np.where(ROW % 5, "clicks", "carts")).rename(
        columns={"item": "aid"}
    )
    sessions = (
        {"session": user, "events": part.drop(columns="user").to_dict("records")} for user, part in rows.groupby("user")
    )
    path = write("".join(json.dumps(session) + "\n" for session in sessions))
    (nested,) = advice(cli("inspect", path, status=2).err.rpartition("error:")[2])
    for flags in (nested, [*nested, "--columns=user=session,item=aid,timestamp=ts"]):
        done = cli("inspect", path, *flags, "--json")
        assert [done.json[key] for key in ("ratings", "users", "items")] == [60, 12, 11] and "item=aid" in done.err
    (weights,) = advice(cli("train", path, *nested, *QUICK, status=2).err)
    assert "event=type" in cli("train", path, *nested, *weights, *QUICK).err


def folder_of(files):
    for name, text in files.items():
        (path := Path("table", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return "table"


@pytest.mark.parametrize(
    ("sign", "name"),
    [("_delta_log/0.json", "Delta Lake"), (".hoodie/x", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_a_table_with_a_log_is_refused_by_name(cli, sign, name):
    folder_of({"data/part-0": "a,x,1\n", sign: "{}"})
    with zipfile.ZipFile("table.zip", "w") as archive:
        archive.write("table/data/part-0"), archive.write(f"table/{sign}")
    assert all(name in cli("inspect", path, status=2).err for path in ("table", "table.zip"))


@pytest.mark.parametrize(
    "folders",
    [
        ("date=2023-9-30", "date=2023-10-01"),
        ("year=2023/month=9/day=30", "year=2023/month=10/day=1"),
        ("dt=20230930", "dt=20231001"),
    ],
)
def test_partitions_give_the_times(cli, folders):
    folder_of({f"{folder}/part": f"user,item,rating\na,x,{n + 1}\nb,{n},3\n" for n, folder in enumerate(folders)})
    ratings = mfrec.read_ratings("table")
    assert ("a", "x", 2) in triplets(ratings) and set(ratings._store.columns.time) == {1_696_032_000, 1_696_118_400}


def test_lists_that_were_saved_beside_the_ratings_are_not_read_as_ratings(cli):
    folder_of({"a.csv": "user,item,rating\na,x,1\nb,y,2\n", "lists.csv": "user,rank,item,score\na,1,y,1.7\n"})
    assert "'score' as the rating" in cli("inspect", "table", status=2).err
    assert cli("inspect", "table/a.csv", "table/lists.csv", "--json").json["ratings"] == 3


def test_decimal_ids_are_whole_numbers(cli):
    ids = pa.array([Decimal(0), Decimal(120), Decimal(120)], pa.decimal128(38, 9))
    parquet.write_table(pa.table({"user": ids, "item": ["x", "x", "y"], "rating": [1, 2, 3]}), "log")
    model = mfrec.train("log", factors=4)
    assert list(model.user_ids) == ["0", "120"] and not model.recommend(Decimal("0.00")).cold


@pytest.mark.parametrize("field", [r'"7\" vinyl"', r'"the \"B\""'])
def test_quotes_after_backslashes_are_refused(cli, write, field):
    assert (
        "line 3: quotes are escaped by a backslash"
        in cli("inspect", write(f"user,item,rating\na,x,1\nb,{field},2\n"), status=2).err
    )
    assert triplets(mfrec.read_ratings(write('user,item,rating\na,"C:\\",1\n'))) == [("a", "C:\\", 1)]


@pytest.mark.parametrize("dtype", [object, "string", "category", "Int64", "int64[pyarrow]", "string[pyarrow]"])
def test_any_array_serves_as_ids(model, dtype):
    users = pd.Series([3, 1, 3]).astype(dtype)
    right = [item for pairs in model.recommend([3, 1], 2) for item, _ in pairs]
    for given in (
        users.unique(),
        users[:2].array,
        pd.Index(users[:2]),
        pl.Series([3, 1]),
        pa.chunked_array([[3], [1]]),
    ):
        assert [str(item) for item in model.recommend_frame(given, 2)["item"].to_numpy()] == right


def test_a_masked_value_is_missing():
    values = np.ma.masked_equal([4.0, -9, 2], -9)
    with pytest.raises(mfrec.InputError, match="position 1 is missing"):
        mfrec.Ratings.from_arrays([1, 2, 3], [1, 1, 1], values)
    assert len(mfrec.Ratings.from_arrays(np.ma.masked_equal([1, 2, 3], 3), [1, 1, 1], values, missing="empty")) == 1


def test_an_item_that_nobody_clicked_does_not_hide_the_clicks(cli):
    SAVERS["csv"](LOG.assign(click=(LOG.item > 502).astype(int)))
    assert "'click' says only yes or no" in cli("train", "log", "--goal=lists", status=2).err


def test_durations_flags_and_rare_dates_are_not_the_times(cli):
    right = DAYS.astype("M8[s]").astype(int)
    for others in ({"time": ROW * 3}, {"returned": DAYS.where(ROW % 7 == 0)}):
        SAVERS["csv"](LOG.assign(watched=DAYS, **others))
        np.testing.assert_array_equal(times_of("log"), right)
    LOG.assign(stars=ROW % 5 + 1, flag=ROW % 2, day=DAYS).to_csv("log", index=False, header=False)
    np.testing.assert_array_equal(times_of("log"), right)


def test_keys_of_nested_objects_are_named_by_their_paths(write):
    orders = [{"buyer": {"id": user}, "lines": [{"sku": "tea"}, {"sku": user * 2}]} for user in "ab"]
    path, options = write(json.dumps({"orders": orders})), {"format": "nested", "goal": "lists"}
    found = mfrec.read_ratings(path, columns="user=buyer.id,item=sku", **options)
    assert triplets(found) == [("a", "tea", 1), ("a", "aa", 1), ("b", "tea", 1), ("b", "bb", 1)]
    with pytest.raises(mfrec.InputError, match="no key 'code'"):
        mfrec.read_ratings(path, columns="user=buyer.id,item=code", **options)


def test_folders_are_in_the_order_of_their_numbers_and_a_part_of_a_lake_is_refused(cli):
    folder_of({"2024/9/part": "a,x,1\n", "2024/10/part": "a,x,5\n"})
    assert triplets(mfrec.read_ratings("table")) == [("a", "x", 5)]
    folder_of({"_delta_log/0.json": "{}"})
    assert "Delta Lake" in cli("inspect", "table/2024/9", status=2).err


def test_integers_of_128_bits_are_ids():
    assert triplets(mfrec.Ratings.from_arrays(pl.Series([2**70], dtype=pl.Int128), [1], [3])) == [(str(2**70), "1", 3)]
