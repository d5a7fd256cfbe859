import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mfrec
from mfrec.config import Ranking
from mfrec.model.lists import topn
from tests.helpers import SHOP, handmade, ratings_of


def ids(recommendations):
    return [item for item, _ in recommendations]


@pytest.mark.parametrize("longest_inserted", [99, 0], ids=["inserted", "sorted"])
@given(st.integers(1, 200), st.integers(1, 30), st.integers(0, 99))
def test_lists_equal_brute_force(longest_inserted, items, top, seed):
    random = np.random.default_rng(seed)
    # Small whole numbers are exact in float32, and give many ties.
    p, q, user_biases, item_biases = (random.integers(-3, 4, shape) for shape in [(9, 3), (items, 3), 9, items])
    seen, allowed, barred = (
        random.random(shape) < share for shape, share in [((9, items), 0.3), (items, 0.9), (items, 0.1)]
    )
    model = handmade(p, q, user_biases, item_biases, mean=2, seen=np.argwhere(seen).tolist())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topn, "ITEM_TILE", 70)
        patch.setattr(topn, "TILE", 150)
        patch.setattr(topn, "LONGEST_INSERTED", longest_inserted)
        lists = model.recommend(model.user_ids, top, candidates=model.item_ids[allowed], exclude=model.item_ids[barred])
    for user, scores in enumerate(2 + p @ q.T + user_biases[:, None] + item_biases):
        order = [
            item for item in np.argsort(-scores, kind="stable") if allowed[item] and not barred[item] | seen[user, item]
        ]
        assert lists[user] == [(f"i{item}", scores[item]) for item in order[:top]]


@pytest.mark.parametrize("options", [{}, {"include_seen": True}, {"per_category": 3}], ids=str)
def test_sorted_lists_of_a_blend_equal_inserted_ones(shop, monkeypatch, options):
    def lists():
        return shop.recommend([*shop.user_ids[:200], "nobody"], 150, catalogue=SHOP / "catalogue.csv", **options)

    inserted = lists()
    monkeypatch.setattr(topn, "LONGEST_INSERTED", 0)
    assert lists() == inserted and all(inserted)


def test_lists_are_not_padded():
    model = mfrec.train(ratings_of("a x 1 / a y 2 / a z 3 / b x 4 / b y 5"))
    assert model.recommend("a", top=5) == [] and ids(model.recommend("b", top=5)) == ["z"]
    assert len(model.recommend("a", top=5, include_seen=True)) == 3


def test_an_unknown_user_gets_well_liked_items_of_the_most_rated(model, sample):
    known, unknown = model.recommend([model.user_ids[0], "nobody"])
    assert unknown.cold and not known.cold and len(unknown) == 10
    names, counts = np.unique(sample[0].to_arrays()[1], return_counts=True)
    assert set(ids(unknown)) <= set(names[counts >= np.sort(counts)[-100]])
    assert [score for _, score in unknown] == pytest.approx(model.predict("nobody", ids(unknown)))
    assert unknown[-1][1] > model.mean


def test_one_lucky_rating_does_not_fill_the_lists(sample):
    users, items, values = sample[0].to_arrays()
    lucky = [f"lucky{n}" for n in range(500)]
    model = mfrec.train(
        mfrec.Ratings.from_arrays([*users, *users[::300][:500]], [*items, *lucky], [*values, *[5] * 500])
    )
    assert (
        np.mean([item.startswith("lucky") for items in model.recommend(model.user_ids) for item in ids(items)]) < 0.05
    )


@pytest.mark.parametrize("name", ["movietweetings-100k", "epinions"])
def test_nor_on_real_sparse_data(real, default_model, name):
    model = default_model(real(name)[0])
    counts = dict(zip(model.item_ids, model._weights.items.counts, strict=True))
    assert np.mean([counts[item] == 1 for items in model.recommend(model.user_ids[::20]) for item in ids(items)]) < 0.05


def test_memory_is_bounded_by_tiles():
    random = np.random.default_rng(0)
    model = handmade(random.normal(size=(50_000, 2)), random.normal(size=(50_000, 2)))
    model.recommend("u0")
    tracemalloc.start()
    batches = model._recommender.lists(np.arange(50_000), Ranking(), model.filter())
    assert sum(len(lists.items) for lists in batches) == 50_000
    assert tracemalloc.get_traced_memory()[1] < (topn.cpu_count() + 2) * 4 * topn.TILE
    tracemalloc.stop()


def test_similar_items_go_by_cosine():
    model = handmade([[1, 0]], [[1, 0], [9, 9], [3, 0], [-1, 0]])
    assert model.similar("i0") == [("i2", 1), ("i1", pytest.approx(0.5**0.5)), ("i3", -1)]
    with pytest.raises(mfrec.InputError, match="no item 'x'"):
        model.similar("x")


def test_ranking_metrics_by_hand():
    model = handmade([[1], [-1]], [[1], [2], [3], [4], [5]], seen=[(0, 4)])
    metrics = model.evaluate(ratings_of("u0 i2 1 / u0 i0 1 / u0 new 1 / u1 i0 1"), top=2)  # lists: i3 i2, and i0 i1
    second = 1 / np.log2(3)
    assert metrics.ndcg == pytest.approx((second / (1 + second) + 1) / 2)
    assert (metrics.recall, metrics.precision, metrics.mrr, metrics.coverage) == pytest.approx((2 / 3, 0.5, 0.75, 0.8))
    assert metrics.popularity["mrr"] == 1  # equal counts, so i0 i1 for both
