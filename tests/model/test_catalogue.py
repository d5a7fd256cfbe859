"""Stock, caps on categories and boosts, through every way to a list."""

from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mfrec
from mfrec.model.lists import selection
from tests.helpers import handmade

pytestmark = pytest.mark.filterwarnings("ignore::mfrec.MfrecWarning")


def greedy(scores, catalogue, cap, top):
    """By a full sort. `scores` is by item."""
    rows, taken, found = catalogue.set_index("item").to_dict("index"), Counter(), {}
    boosted = {item: score + rows[item]["boost"] for item, score in scores.items() if rows[item]["available"]}
    for item in sorted(boosted, key=boosted.get, reverse=True):
        taken[category := rows[item]["category"]] += 1
        found |= {item: boosted[item]} if pd.isna(category) or taken[category] <= cap else {}
    return dict(list(found.items())[:top])


def random_catalogue(items, random, kinds):
    size = len(items)
    category = pd.Series((kinds * random.random(size) ** 3).astype(int)).where(random.random(size) > 0.001 * kinds)
    boost = random.normal(size=size) * (random.random(size) < 0.2)
    return pd.DataFrame({"item": items, "available": random.random(size) < 0.7, "category": category, "boost": boost})


def assert_same(found, right):
    assert [score for _, score in found] == pytest.approx(list(right.values()), abs=1e-4)
    assert dict(found) == pytest.approx(right, abs=1e-4)


@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from([1, 3, 40]), st.integers(1, 3), st.sampled_from([1, 10, 1200]))
def test_kernels_list_what_a_full_sort_does(seed, kinds, cap, top):
    random = np.random.default_rng(seed)
    model = handmade(random.normal(size=(8, 7)), random.normal(size=(3000, 7)), seen=[(0, 5), (0, 6)])
    catalogue = random_catalogue(model.item_ids, random, kinds)
    cap *= 300 if top > 1000 else 1
    scores = dict(zip(model.item_ids, model.item_factors @ model.user_factors[0], strict=True))
    right = greedy({item: own for item, own in scores.items() if item not in ("i5", "i6")}, catalogue, cap, top)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "FLOORS", 2), patch.setattr("mfrec.model.lists.topn.ITEM_TILE", 1000)
        stock = model.filter(catalogue=catalogue, per_category=cap)
        assert_same(model.recommend("u0", top, catalogue=stock), right)
        assert_same(model.recommend(model.user_ids, top, candidates=stock)[0], right)


WAYS = {
    "user": lambda model, **options: model.recommend("c1", **options),
    "many": lambda model, **options: model.recommend(model.user_ids[:9], **options)[3],
    "unknown": lambda model, **options: model.recommend("nobody", **options),
    "unknown among many": lambda model, **options: model.recommend(["nobody"] * 9, **options)[3],
    "visitor": lambda model, **options: model.recommend(history=["a-budget-nachos"], **options),
    "again": lambda model, **options: model.recommend("c1", only_seen=True, **options),
    "similar": lambda model, **options: model.similar("a-organic-coffee", min_ratings=0, **options),
    "together": lambda model, **options: model.similar("a-organic-coffee", together=True, **options),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_every_kind_of_list_obeys_the_catalogue(shop, way):
    catalogue = random_catalogue(shop.item_ids, np.random.default_rng(0), 5)
    right = greedy(dict(way(shop, top=999)), catalogue, 2, 6)
    assert len(right) > 2
    assert_same(way(shop, top=6, catalogue=pl.DataFrame(catalogue.to_dict("list")), per_category=2), right)
    stock, few = shop.filter(catalogue=catalogue, per_category=1), [*right, *catalogue.item[~catalogue.available]]
    assert_same(way(shop, top=6, catalogue=stock, candidates=few, per_category=2), right)


@pytest.fixture
def listed(cli, write):
    handmade([[1]], np.arange(5)[::-1, None]).save("m")

    def listed(text, *more, status=0):
        done = cli("recommend", "m", "--all", "--catalogue", write(text), *more, status=status)
        return done.err if status else " ".join(row[2] for row in done.rows[1:])

    return listed


@pytest.mark.parametrize(
    ("text", "flags", "right"),
    [
        ("item,available\ni0,FALSE\ni1,Yes\ni3,1\nother,1\n", [], "i1 i3"),
        ("\ufeffStock;\r\nSKU;In stock\r\ni0;0\r\ni1;12\r\ni2;-1\r\n", [], "i1"),
        ('{"id": "i0", "availability": "out_of_stock"}\n{"id": "i2", "availability": "in stock"}\n', [], "i2"),
        ("item;boost\ni4;3,5\ni0;-9\ni1;\n", [], "i4 i1 i2 i3 i0"),
        ("item,category\ni0,Tea\ni1,tea \ni2,\ni3,\ni0,TEA\n", ["--per-category=1"], "i0 i2 i3 i4"),
        ("aisle,ref\na,i0\na,i2\n", ["--per-category=1", "--columns=item=ref,category=aisle"], "i0 i1 i3 i4"),
        ("item,available\ni0,no\n", [], ""),
        ("item,category\ni0,1\ni1,1.0\n", ["--per-category=1"], "i0 i2 i3 i4"),
        ("item,qty_left\ni0,0\ni1,2\n", ["--columns=available=qty_left"], "i1"),
    ],
)
def test_a_catalogue_as_it_comes(listed, text, flags, right):
    assert listed(text, *flags) == right


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("", [], "has no items"),
        ("item,available\n", [], "has no items"),
        ("item,available\ni0,soon\n", [], "line 2: the availability is 'soon'"),
        ("item,available\ni0,1\ni1,\n", [], "line 3: the availability is empty"),
        ("item,boost\ni0,high\n", [], "line 2: the boost is 'high'"),
        ("item,boost\ni0,1e9\n", [], "not within"),
        ("item,available\ni0,1\ni0,0\n", [], "'i0' twice"),
        ("item,available\nx,1\n", [], "No item in"),
        ("item,category,qty_left\ni0,a,0\n", [], "give --columns available=qty_left"),
        ("available\nyes\n", [], "no column of item ids"),
        ("item,colour\ni0,red\n", [], "any of available, category and boost"),
        ("item,available\ni0,1\n", ["--per-category=1"], "column 'category'"),
    ],
)
def test_a_catalogue_that_cannot_be_trusted_is_refused(listed, text, flags, cause):
    assert cause in listed(text, *flags, status=2)


def test_the_names_in_columns_serve_the_catalogue_and_a_visitors_ratings_at_once(cli, write):
    mfrec.train(mfrec.Ratings.from_arrays([1, 1, 2, 2], [*"abcd"]), factors=4, blend=False).save("m")
    files = "--catalogue", write("item,ok\na,1\nb,0\nc,1\n"), "--ratings", write("who,item\nv,a\n", "v")
    assert [row[2] for row in cli("recommend", "m", *files, "--columns=user=who,available=ok").rows[1:]] == ["c"]
