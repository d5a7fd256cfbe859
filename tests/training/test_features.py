"""Side features, on synthetic ratings in which a user's group and an item's genre and year decide."""

import gzip
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import mfrec
from mfrec.side.features import PENALTIES, ExactRidge, IterativeRidge
from tests.helpers import same_factors

pytestmark = pytest.mark.filterwarnings("ignore::mfrec.MfrecWarning")
GENRES, QUICK = ["Comedy", "Drama", "Sci-Fi"], {"factors": 16, "epochs": 10, "deterministic": True, "reg": 0.02}
ITEMS = pd.DataFrame({"item": range(120), "genres": [GENRES[n % 3] + "|Long" * (n % 2) for n in range(120)]})
ITEMS["year"] = 1950 + ITEMS.item * 7 % 60
USERS = pd.DataFrame({"user": range(90), "group": ["abc"[n % 3] for n in range(90)]})


@pytest.fixture(scope="module")
def ratings():
    """(train, test). Users from 81 and items from 108 on have only test ratings."""
    random = np.random.default_rng(0)
    user, item = np.divmod(random.choice(90 * 120, 5000, replace=False), 120)
    rating = 3 + 1.5 * (user % 3 == item % 3) - (ITEMS.year.to_numpy()[item] - 1950) / 60 + random.normal(0, 0.3, 5000)
    frame = pd.DataFrame({"user": user, "item": item, "rating": rating})
    return frame[(user < 81) & (item < 108)], frame[(user >= 81) | (item >= 108)]


@pytest.fixture(scope="module")
def featured(ratings):
    return mfrec.train(ratings[0], item_features=ITEMS, user_features=USERS, **QUICK)


@pytest.mark.parametrize("kind", [ExactRidge, IterativeRidge])
def test_the_regression_is_ridge(kind, monkeypatch):
    monkeypatch.setattr("mfrec.side.features.TOLERANCE", 1e-6)
    random = np.random.default_rng(0)
    design, weights = random.random((200, 5)), random.uniform(0.5, 1.5, 200)
    targets = design @ random.normal(size=(5, 2)) + 7 + random.normal(0, 0.1, (200, 2))
    found, full, weights = (
        kind(sparse.csr_matrix(design), weights).fit(targets),
        np.c_[design, np.ones(200)],
        weights / weights.mean(),
    )
    systems = ((full.T * weights) @ full + np.diag([penalty] * 5 + [0]) for penalty in PENALTIES[:4])
    assert any(np.allclose(found, np.linalg.solve(own, (full.T * weights) @ targets), atol=1e-3) for own in systems)


@pytest.mark.parametrize("given", [{}, {"solver": "gibbs", "epochs": 3}, {"optimizer": "adam"}, {"precision": "fp16"}])
def test_rows_without_ratings_are_predicted(ratings, given):
    settings = {"factors": 16, "test": ratings[1], **given}
    model = mfrec.train(ratings[0], item_features=ITEMS, user_features=USERS, **settings)
    metrics = model.evaluate(ratings[1])
    assert metrics.rmse == pytest.approx(model.history[-1]["test_rmse"]) and metrics.cold == metrics.ratings
    assert metrics.rmse < 0.4 < 0.7 < mfrec.train(ratings[0], **settings).evaluate(ratings[1]).rmse


@pytest.mark.parametrize("solver", ["sgd", "gibbs"])
def test_a_row_with_one_rating_leans_on_its_features(ratings, solver):
    first = ratings[1].query("user < 81").drop_duplicates("item")
    train, test = pd.concat([ratings[0], first]), ratings[1].drop(first.index).query("user < 81")
    plain, ours = (mfrec.train(train, solver=solver, item_features=own).evaluate(test).rmse for own in (None, ITEMS))
    assert ours < 0.9 * plain


def test_they_are_recommended_and_found_similar(featured, tmp_path):
    featured.save(tmp_path / "model")
    model = mfrec.load(tmp_path / "model", mmap=True)
    listed = model.recommend(84, 40)
    assert not listed.cold and {int(item) % 3 for item, _ in listed} == {0} and "111" in dict(listed)
    assert "111" not in dict(model.recommend(84, 40, min_ratings=1))
    assert {int(item) % 3 for item, _ in model.similar(110, 10)} == {110 % 3}
    assert model.describe()["ratings"] == featured.describe()["ratings"] and len(model.recommend([84, 1, "new"])) == 3


def test_lists_take_new_items_too(ratings):
    events = ratings[0].query("user % 3 == item % 3")
    model = mfrec.train(events, goal="lists", item_features=ITEMS, factors=16, reg=1)
    assert {int(item) % 3 for item, _ in model.recommend(1, 4, candidates=range(108, 120))} == {1}
    updated = mfrec.update(model, mfrec.Ratings.from_arrays(range(0, 81, 3), [109] * 27))
    assert updated.predict(0, 109) > model.predict(0, 109) + 0.1


def test_rows_that_are_added_later_are_the_same(ratings, featured, cli):
    mfrec.train(ratings[0], item_features=ITEMS[:108], user_features=USERS[:81], **QUICK).save("model")
    ITEMS[100:].to_csv("items.csv", index=False), USERS.to_parquet("users.parquet")
    added = cli(
        "update", "model", "--item-features=items.csv", "--user-features=users.parquet", "--out=model", "--json"
    )
    assert (added.json["new_items"], added.json["new_users"]) == (12, 9) and same_factors(mfrec.load("model"), featured)
    with pytest.raises(mfrec.InputError, match="no column 'year'"):
        mfrec.update(featured, item_features=ITEMS[["item", "genres"]])
    with pytest.raises(mfrec.InputError, match="trained without --item-features"):
        mfrec.update(mfrec.train(ratings[0], **QUICK), item_features=ITEMS)


@pytest.mark.parametrize("way", [{}, {"lr": 0.05}])
def test_a_first_rating_does_not_undo_what_the_features_say(ratings, featured, way):
    first = ratings[1].drop_duplicates("item").query("item >= 108")
    assert mfrec.update(featured, first, **way).evaluate(ratings[1].drop(first.index)).rmse < 0.42


AS_LISTS = ITEMS.assign(genres=ITEMS.genres.str.split("|"))
SAVED = {
    "semicolons": lambda path: ITEMS.to_csv(path, sep=";", index=False, lineterminator="\r\n", encoding="utf-8-sig"),
    "row numbers": lambda path: ITEMS.set_axis(range(500, 620)).to_csv(path),
    "id last": lambda path: ITEMS[["genres", "year", "item"]].to_csv(path, index=False),
    "gzip": lambda path: path.write_bytes(gzip.compress(ITEMS.to_csv(sep="\t", index=False).encode())),
    "floats": lambda path: ITEMS.astype({"year": float}).to_csv(path, index=False),
    "titles": lambda path: ITEMS.assign(year=[f"Film, {n} ({y})" for n, y in enumerate(ITEMS.year)]).to_csv(path),
    "printed lists": lambda path: AS_LISTS.to_csv(path, index=False),
    "parquet": AS_LISTS.to_parquet,
    "jsonl": lambda path: AS_LISTS.to_json(path, orient="records", lines=True),
    "json": lambda path: ITEMS.to_json(path, orient="records"),
}


def test_each_way_to_save_a_table_gives_the_same_model(ratings, featured, tmp_path):
    for name, save in SAVED.items():
        save(tmp_path / name)
    for source in (*(tmp_path / name for name in SAVED), ITEMS.set_index("item"), pl.from_pandas(AS_LISTS).lazy()):
        assert same_factors(mfrec.train(ratings[0], item_features=source, user_features=USERS, **QUICK), featured), (
            source
        )


@pytest.mark.parametrize(
    ("table", "note"),
    [
        (ITEMS[:108], None),
        (ITEMS, "12 item.s. in The frame have no training ratings, such as '108'"),
        (ITEMS[5:108], "lacks 5 of the 108 rated items"),
        (pd.concat([ITEMS[:108], ITEMS[3:5]]), "repeats 2 id.s., such as '3'. Each gets"),
        (ITEMS[:108].assign(year=ITEMS.year.mask(ITEMS.item < 4)), "missing values: 4 in 'year'"),
        (ITEMS[:108].assign(year=ITEMS.year.astype(str).mask(ITEMS.item == 2, "soon")), "'soon' counts as missing"),
        (ITEMS[:108].assign(plot=[f"story {n}" for n in range(108)]), "leaving out 'plot': values and words"),
    ],
)
def test_each_oddity_gets_one_note(ratings, table, note):
    with warnings.catch_warnings(record=True, action="always") as caught:
        mfrec.train(ratings[0], item_features=table, **QUICK | {"epochs": 1})
    assert len(caught) == bool(note) and all(pd.Series(str(own.message)).str.contains(note).all() for own in caught)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("item,genres\n", "has no items"),
        ("item\n1\n2\n", "ids and the features"),
        ("1,Comedy\n2,Drama\n", "no header"),
        ("item,genres\n1,Comedy\n2,Drama,1990\n", "line 3: there are 3 fields"),
        ("item,genres\n1,Comedy\n,Drama\n", "line 3: the item id is missing"),
        ("item,a,a\n1,2,3\n", "two columns called 'a'"),
        ("item,genres\ntt1,Comedy\ntt2,Comedy\n", "No id in .* such as 'tt1'"),
        ("item,plot\n1,a tale\n2,a yarn\n", "no feature to learn from"),
        ("user,age\n1,20\n2,30\n", "describes users"),
        ("user,item,rating\n1,2,3\n", "holds ratings"),
        ("[[1, 2]]", "not a JSON list of objects"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused(ratings, write, text, cause):
    with pytest.raises(mfrec.InputError, match=cause):
        mfrec.train(ratings[0], item_features=write(text))


def test_columns_can_be_chosen(ratings):
    chosen = mfrec.train(ratings[0], item_features=ITEMS, item_columns=["genres"], **QUICK)
    assert same_factors(chosen, mfrec.train(ratings[0], item_features=ITEMS[["item", "genres"]], **QUICK))
    with pytest.raises(mfrec.InputError, match="no column of features called 'genre'.*genres"):
        mfrec.train(ratings[0], item_features=ITEMS, item_columns="genre")


def test_a_resumed_run_needs_the_same_features(ratings, featured, tmp_path):
    settings = QUICK | {"user_features": USERS, "checkpoint": tmp_path / "run", "resume": True}
    with mfrec.Trainer(ratings[0], item_features=ITEMS, **settings) as trainer:
        next(trainer), next(trainer)
    assert same_factors(mfrec.train(ratings[0], item_features=ITEMS, **settings), featured)
    with pytest.raises(mfrec.InputError, match="other ratings or features"):
        mfrec.train(ratings[0], **settings)


def test_an_experiment_runs_again_once_its_features_change(ratings, cli, write):
    ratings[0].to_csv("train.csv"), ratings[1].to_csv("test.csv")
    plan = write(
        "data: [{ratings: train.csv, test: test.csv, item_features: items.csv}]\nvariants: {a: {epochs: 5}}\nseeds: [0]"
    )
    # The second call spells the path of the features differently, as a call from another folder would.
    for table, path in ((ITEMS, plan), (ITEMS, Path(plan).name), (ITEMS[["item", "year"]], plan)):
        table.to_csv("items.csv")
        cli("experiment", path, "--out=results")
    assert len(list(Path("results/runs").iterdir())) == 2


def test_case_unicode_form_and_a_separator_line_change_nothing(small, write):
    def trained(first, kinds):
        path = write(first + "item;kind\n" + "".join(f"{n};{kinds[n % 4]}\n" for n in range(700)))
        return mfrec.train(small, item_features=path, factors=4, epochs=1, reg=0.02, threads=1).item_biases.tolist()

    assert trained("sep=;\n", ["café", "Cafe\u0301", "TEA", "tea"]) == trained("", ["café", "café", "tea", "tea"])
