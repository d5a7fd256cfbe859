"""Similar items, baskets, audiences and like users."""

import numpy as np
import pandas as pd
import pytest

import mfrec
from tests.helpers import SHOP, handmade

pytestmark = pytest.mark.filterwarnings("ignore::mfrec.MfrecWarning")


def cosines(vectors):
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return units @ units.T


def test_what_never_sold_is_similar_only_to_its_like_or_where_it_is_offered(shop):
    def new_ones(item, **options):
        return {other for other, _ in shop.similar(item, 999, **options) if other.startswith("e-")}

    sold, new = "a-organic-coffee", "e-organic-coffee"
    assert not new_ones(sold) and new_ones(new) and new_ones(sold, candidates=[new]) == {new}
    assert new_ones(sold, min_ratings=0) == new_ones(new) | {new}
    catalogue = pd.DataFrame({"item": [sold, new, "e-budget-flour"], "available": [1, 1, 0], "category": "x"})
    assert new_ones(sold, catalogue=catalogue) == {new} and not new_ones(
        sold, catalogue=catalogue[["item", "category"]]
    )


def test_plain_vectors_have_the_cosines_of_similar(shop, cli):
    shop.save("m")
    cli("export", "m", "--format=parquet", "--plain", "--out=v.parquet")
    cli("similar", "m", "--all", "--top=3", "--min-ratings=0", "--out=s.csv")
    vectors, listed = pd.read_parquet("v.parquet").set_index("id"), pd.read_csv("s.csv")
    right = cosines(np.stack(vectors.vector)) - 9 * np.eye(len(vectors))
    assert list(listed.item[::3]) == list(vectors.index) and vectors.ratings.sum() == shop.describe()["ratings"]
    np.testing.assert_allclose(listed.score, -np.sort(-right)[:, :3].ravel(), atol=1e-5)
    np.testing.assert_allclose(
        listed.score, right[np.arange(len(listed)) // 3, vectors.index.get_indexer(listed.similar)], atol=1e-5
    )


def test_together_counts_baskets(shop):
    log = pd.read_csv(SHOP / "events.csv")
    net = log.assign(net=np.where(log.event == "buy", 1, -1)).groupby(["customer", "product"]).net.transform("sum")
    log = log[(log.event == "buy") & (net > 0)]
    baskets = pd.crosstab([log.customer, log.timestamp], log["product"]).clip(upper=1)
    shared, item = baskets.T @ baskets, "a-organic-coffee"
    right = (shared[item] ** 2 / (shared[item] + 5) / np.sqrt(np.diag(shared) * shared[item][item])).drop(item)
    assert dict(found := shop.similar(item, 999, together=True)) == pytest.approx(right[right > 0].to_dict(), rel=1e-5)
    assert found[0][0] == "a-organic-filters" and shop.similar("e-organic-coffee", together=True) == []


def test_together_needs_baskets(model):
    with pytest.raises(mfrec.InputError, match="has no times"):
        model.similar("1", together=True)
    clicks = mfrec.train(mfrec.Ratings.from_arrays([1, 1, 2], [*"aba"], None, [1, 2, 2]), factors=4, blend=False)
    with pytest.raises(mfrec.InputError, match="no baskets"):
        clicks.similar("a", together=True)


@pytest.mark.parametrize("top", [10, 1500])
def test_an_audience_has_the_best_predictions_of_those_who_have_not_had_the_item(top):
    random = np.random.default_rng(0)
    had = [(user, 1) for user in range(0, 3000, 2)]
    model = handmade(random.normal(size=(3000, 7)), random.normal(size=(3, 7)), random.normal(size=3000), 1, 3, had)
    scores = pd.Series(model.predict(model.user_ids, "i1"), model.user_ids)
    for options, right in (
        ({}, scores[1::2]),
        ({"include_seen": True}, scores),
        ({"exclude": scores.index[:99]}, scores[99::2]),
    ):
        assert dict(model.audience("i1", top, **options)) == pytest.approx(right.nlargest(top).to_dict(), abs=1e-5)


def test_lists_of_users_from_the_command_line(cli, write):
    (model := handmade([[1, 0], [3, 1], [0, 2], [2, 2]], [[1, 0], [0, 1]], seen=[(1, 0)])).save("m")
    assert cli("audience", "m", "--item", "i0", "i1", "--top=1").out == "item,rank,user,score\ni0,1,u3,2\ni1,1,u2,2\n"
    assert cli("audience", "m", "--item=i0", "--exclude", write("customer\nu3\n")).rows[1][2] == "u0"
    header, *rows = cli("similar", "m", "--user=u0").rows
    assert header == ["user", "rank", "similar", "score"] and [row[2] for row in rows] == ["u1", "u3", "u2"]
    assert [float(row[3]) for row in rows] == pytest.approx(cosines(model.user_factors)[0, [1, 3, 2]])
    assert "no user 'x'" in cli("similar", "m", "--user=x", status=2).err
