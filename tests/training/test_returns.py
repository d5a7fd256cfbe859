"""A negative weight counts against an item."""

import numpy as np
import pandas as pd
import pytest

import mfrec
from tests.helpers import SHOP, same_factors

pytestmark = pytest.mark.filterwarnings("ignore::mfrec.MfrecWarning")
QUICK = {"goal": "lists", "factors": 4, "reg": 0.3}
# Users like the items of their own parity. Twice as many have disliked item 'bad' as have liked any other.
LOG = pd.DataFrame(
    [(user, f"i{item}", "like") for user in range(40) for item in range(user % 2, 12, 2) if (user // 2 + item // 2) % 3]
    + [(user, "bad", "dislike") for user in range(30)],
    columns=["user", "item", "event"],
)
WEIGHTS = {"like": 1, "dislike": -1}


@pytest.mark.parametrize("blend", [False, True])
def test_a_disliked_item_comes_last_and_turns_a_visitor_away_from_its_kind(blend):
    model = mfrec.train(LOG, weights=WEIGHTS, blend=blend, **QUICK)
    assert [model.recommend(user, 99)[-1][0] for user in (35, "nobody")] == ["bad", "bad"]
    for sign in (1, -1):
        listed = [item for item, _ in model.recommend(history={"i0": sign, "i2": sign}, top=99) if item != "bad"]
        assert {int(item[1:]) % 2 for item in listed[:4]} == {sign < 0}
    for options in ({"include_seen": True}, {"only_seen": True}):
        assert not any(
            "bad" in dict(own) for own in (model.recommend(0, 99, **options), *model.recommend(range(9), 99, **options))
        )
    assert {user for user, _ in model.audience("bad", 99, include_seen=True)} == {*map(str, range(30, 40))}


@pytest.mark.parametrize("column", ["weight", "quantity", "Lineitem quantity"])
def test_the_sign_may_be_that_of_a_column(column):
    signed = LOG.assign(**{column: LOG.event.map(WEIGHTS)}).drop(columns="event")
    right = mfrec.train(LOG, weights=WEIGHTS, blend=False, **QUICK)
    for source in (signed, mfrec.Ratings.from_frame(signed), signed.assign(rating=1) if column == "weight" else signed):
        assert same_factors(mfrec.train(source, blend=False, **QUICK), right)


def test_a_return_undoes_a_purchase_and_another_purchase_undoes_that(shop):
    (item, _), *_ = shop.recommend("c1", only_seen=True)
    events = pd.read_csv(SHOP / "events.csv").query("customer == 'c1' and product == @item")
    returned = mfrec.update(
        shop, events.assign(event="return", timestamp=[f"2025-02-27 22:0{n}" for n in range(len(events))])
    )
    again = mfrec.update(returned, events[:1].assign(timestamp="2025-02-27 23:00"))
    assert [item in dict(own.recommend("c1", 999, include_seen=True)) for own in (returned, again)] == [False, True]


def test_a_dislike_is_no_hit(cli):
    test = pd.DataFrame({"user": [36, 36, 37], "item": ["i0", "bad", "bad"], "event": ["like", "dislike", "dislike"]})
    LOG.to_csv("train", index=False), test.to_csv("test", index=False)
    flags = "--weights=like=1,dislike=-1", "--factors=4", "--no-blend", "--top=99", "--json"
    reports = (
        cli("train", "train", "--test=test", *flags, "--out=m").json,
        cli("evaluate", "m", "test", *flags[3:]).json,
    )
    assert [report["precision"] for report in reports] == pytest.approx([1 / 99] * 2)
    assert reports[0]["ndcg"] == mfrec.load("m").evaluate(test[:1], 99).ndcg
    with pytest.raises(mfrec.InputError, match="Read them again with --weights like=1,dislike=-1"):
        mfrec.load("m").evaluate(mfrec.read_ratings("test"))
    assert mfrec.load("m").evaluate(mfrec.read_ratings("test", weights=WEIGHTS), 99).ndcg == reports[0]["ndcg"]


def test_other_models_refuse_negative_weights():
    with pytest.raises(mfrec.InputError, match="Give --goal lists"):
        mfrec.train(LOG, weights=WEIGHTS, loss="softmax")
    with pytest.raises(mfrec.InputError, match="Give --goal lists"):
        mfrec.train(mfrec.Ratings.from_arrays([1, 2], [1, 1], [4, 5], weights=np.array([1, -1])))
    with pytest.raises(mfrec.InputError, match="Give --goal lists"):
        mfrec.train(LOG.assign(qty=LOG.event.map(WEIGHTS)).drop(columns="event"), loss="softmax")


def test_returns_without_a_weight_never_pass_for_purchases():
    model, dislikes = mfrec.train(LOG[["user", "item"]], blend=False, **QUICK), LOG.query("event == 'dislike'")
    for call in (model.evaluate, model.fold_in, lambda events: mfrec.update(model, events), mfrec.train):
        with pytest.raises(mfrec.InputError, match="--weights dislike=-1"):
            call(dislikes)


def test_a_return_with_the_time_of_its_purchase_is_new_only_once(shop):
    both = pd.DataFrame({"user": "c2", "item": "e-family-pesto", "event": ["buy", "return"], "date": "2025-02-28"})
    returned = mfrec.update(mfrec.update(shop, both[:1]), both)
    assert "e-family-pesto" not in dict(returned.recommend("c2", 999, only_seen=True))
    assert [own.history[-1]["added"] for own in (returned, mfrec.update(returned, both))] == [1, 0]


def test_a_prepared_folder_keeps_negative_weights(cli):
    LOG.to_csv("log", index=False), cli("prepare", "log", "--weights=like=1,dislike=-1", "--out=folder")
    assert mfrec.train("folder", blend=False, **QUICK).recommend("nobody", 99)[-1][0] == "bad"
