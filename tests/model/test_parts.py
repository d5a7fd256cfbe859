"""One suite for every part of a model, and for the part that the manual shows how to add."""

import re
import sys
import types
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient

import mfrec
from mfrec.config import Config
from mfrec.model.model import weights_of
from mfrec.model.parts import PARTS, Blend
from mfrec.model.parts.base import Pairs, SparsePart, Stored
from mfrec.serve.app import make_app
from mfrec.serve.holder import Files, Holder
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::mfrec.MfrecWarning")
RECIPE = re.search(r"(?s)## Adding a part.*?```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text())[1]
SMALL = {"factors": 16, "epochs": 3, "threads": 1}
LISTS = {"goal": "lists", "blend": False, "reg": 1.7, "trend": 0.5, **SMALL}


def events(seed=0, size=400):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"user": random.integers(30, size=size), "item": random.integers(60, size=size)})
    frame = frame.drop_duplicates().astype(str)
    days = random.integers(40, size=len(frame))
    return frame.assign(rating=random.integers(1, 6, len(frame)), timestamp=1_700_000_000 + 86_400 * days)


@pytest.fixture(scope="module")
def recipe():
    """The manual's part, installed as the manual says."""
    sys.modules["shared"] = module = types.ModuleType("shared")
    exec(RECIPE, vars(module))
    PARTS.append(module.Shared)
    yield module.Shared
    PARTS.remove(sys.modules.pop("shared").Shared)


@pytest.fixture(scope="module")
def models(recipe):
    """Between them, they have every part."""
    items = pd.DataFrame({"item": np.arange(65), "kind": list("abcde") * 13})
    return [
        mfrec.train(events(), **LISTS),
        mfrec.train(events(), **LISTS | {"blend": True}),
        mfrec.train(events(), solver="gibbs", time=True, item_features=items, **SMALL),
    ]


@pytest.fixture(params=[*(kind.__name__ for kind in PARTS), "Shared"])
def case(request, models):
    """A part, and its model."""
    found = [
        (part, model) for model in models for part in weights_of(model).parts if type(part).__name__ == request.param
    ]
    assert found, "add a model with this part to `models`"
    return found[-1]


def as_file(part, model):
    tensors, facts = part.stored()
    others = {key: value for other in weights_of(model).parts for key, value in other.stored()[1].items()}
    return Stored(tensors, others | facts, (len(model.user_ids), len(model.item_ids)), Config(**model.config))


def all_pairs(users, items, time=None):
    user, item = np.indices((users, items)).reshape(2, -1)
    return Pairs(user, item, None if time is None else np.full(len(user), time))


def term_of(part, weights, sizes, time=None):
    """[users, items], as predictions take it. A blend needs the parts that it weighs."""
    others = tuple(other for other in weights.parts if not isinstance(other, SparsePart))
    alone = replace(
        weights, parts=others if isinstance(part, Blend) else (part,), scale=weights.scale._replace(mean=0.0)
    )
    return alone.scores(all_pairs(*sizes, time)).reshape(sizes)


def test_its_term_is_its_vector_its_offsets_and_its_sparse_scores(case):
    part, model = case
    weights, sizes = weights_of(model), (len(model.user_ids), len(model.item_ids))
    expected = np.zeros(sizes)
    if vectors := part.vectors():
        expected += vectors.unit * vectors.table @ model.item_factors.T
    expected += 0 if part.item_offsets() is None else part.item_offsets()
    expected += 0 if part.user_offsets() is None else part.user_offsets()[:, None]
    if isinstance(part, SparsePart):
        scores = part.sparse_scores(weights.seen)
        np.add.at(expected, (scores.row_of_each(), scores.indices), scores.values)
    if isinstance(part, Blend):
        users = weights.signals.users(model.user_factors, weights.events)
        vectors, item_weights, scores, _ = weights.signals.terms(users, part.weights[0])
        expected += vectors @ model.item_factors.T + item_weights @ weights.signals.item_columns
        np.add.at(expected, (scores.row_of_each(), scores.indices), scores.values)
    np.testing.assert_allclose(term_of(part, weights, sizes), expected, atol=1e-5)


@pytest.mark.parametrize("side", [0, 1])
def test_once_grown_it_scores_as_before_and_a_new_id_as_an_unknown_one(case, side):
    part, model = case
    weights = weights_of(model)
    rows = weights.sides[side]
    grown, _ = weights.grown(side, mfrec.Ratings.from_arrays(["new"], ["new"], [1])._store.ids[0])
    sizes, larger = tuple(map(len, grown.ids)), grown.part(type(part))
    assert sizes[side] == len(rows.ids) + 1
    before, after = term_of(part, weights, sizes, 1.7e9), term_of(larger, grown, sizes, 1.7e9)
    if isinstance(part, Blend) and not side:  # it lists for a known user without events by its own weights
        before, after = before[:-1], after[:-1]
    assert np.array_equal(before, after)
    assert type(part).load(as_file(larger, model)._replace(sizes=sizes))


def test_it_comes_back_from_a_file_bit_for_bit(case, tmp_path):
    part, model = case
    model.save(tmp_path / "model")
    tensors, facts = weights_of(mfrec.load(tmp_path / "model", mmap=True)).part(type(part)).stored()
    assert facts == part.stored()[1] and tensors.keys() == part.stored()[0].keys() and (facts or tensors)
    assert all(np.array_equal(tensors[name], array) for name, array in part.stored()[0].items())


def test_it_refuses_tensors_and_facts_that_it_could_not_use(case):
    part, model = case
    file, damaged = as_file(part, model), []
    for name, array in file.tensors.items():
        # An empty table has the right columns, and no row to fall back on.
        wrong = [array[:0], array[None], *([array * np.nan] if array.dtype.kind == "f" else [])]
        damaged += [file._replace(tensors=file.tensors | {name: values}) for values in wrong]
    for name, fact in part.stored()[1].items():
        numbers = [key for key in fact if type(fact[key]) is float] if isinstance(fact, dict) else []
        damaged += [file._replace(facts=file.facts | {name: fact | {key: np.nan}}) for key in numbers]
    assert damaged and type(part).load(file)
    for file in damaged:
        with pytest.raises(ValueError):
            type(part).load(file)


def shared_by_hand(frame, items, user_items):
    had = pd.crosstab(frame.user, frame.item).reindex(columns=items).to_numpy()
    both, total = had.T @ had, np.zeros(len(items))
    for item in pd.Index(items).get_indexer(user_items):
        others = both[item] * (np.arange(len(items)) != item)
        nearest = np.argsort(-others, kind="stable")[:20]
        total[nearest] += others[nearest] / both[item, item]
    return total


def right_list(model, frame, user, top=10):
    """The factors' and the offsets' score, and the recipe's, of the best unseen items."""
    had = frame.item[frame.user == user]
    dense = model.item_factors @ model.user_factors[list(model.user_ids).index(user)] + model.item_biases
    scores = pd.Series(dense + shared_by_hand(frame, model.item_ids, had), model.item_ids).drop(had)
    assert list(scores.nlargest(top).index) != list(pd.Series(dense, model.item_ids).drop(had).nlargest(top).index)
    return scores.nlargest(top)


def check(pairs, right):
    assert [item for item, _ in pairs] == list(right.index)
    assert [float(score) for _, score in pairs] == pytest.approx(list(right), abs=1e-4)


def test_the_recipe_is_trained_saved_updated_and_listed_by_every_face(recipe, cli):
    old = events()
    new = pd.DataFrame({"user": ["3", "3", "new", "new"], "item": ["novel", "other", "novel", "7"]})
    new = new.assign(rating=4, timestamp=old.timestamp.max())
    old.to_csv("old.csv", index=False), new.to_csv("new.csv", index=False)
    cli("train", "old.csv", "--out=m", "--no-blend", *(f"--{k}={v}" for k, v in LISTS.items() if k != "blend"))
    check(mfrec.load("m").recommend("3"), right_list(mfrec.load("m"), old, "3"))
    cli("update", "m", "new.csv", "--out=m")
    model, whole = mfrec.load("m"), pd.concat([old, new], ignore_index=True)
    batch, client = (
        dict(zip(model.user_ids, model.recommend(model.user_ids), strict=True)),
        TestClient(make_app(Holder(Files("m"), print))),
    )
    for user in ("3", "new", "11"):
        right = right_list(model, whole, user)
        check(model.recommend(user), right)
        check(batch[user], right)
        check([row[2:4] for row in cli("recommend", "m", "--user", user).rows[1:]], right)
        check(
            [tuple(entry.values()) for entry in client.get("/recommend", params={"user": user}).json()["items"]], right
        )
        assert model.predict(user, right.index) == pytest.approx(list(right), abs=1e-4)
    best = mfrec.Ratings.from_arrays(model.user_ids, [pairs[0][0] for pairs in batch.values()])
    assert model.evaluate(best, 5).ndcg == pytest.approx(1)


def test_the_recipes_scores_add_to_a_blends(models):
    model, frame = models[1], events()
    weights, had = weights_of(model), frame.item[frame.user == "3"]
    parts = tuple(part for part in weights.parts if not isinstance(part, SparsePart))
    blend = mfrec.Model(replace(weights, parts=parts), Config(**model.config), []).predict("3", model.item_ids)
    right = pd.Series(blend + shared_by_hand(frame, model.item_ids, had), model.item_ids).drop(had).nlargest(10)
    check(model.recommend("3"), right), check(model.recommend(["3"] * 9)[0], right)


def test_sparse_scores_obey_filters_and_serve_visitors(models):
    model, frame = models[0], events()
    right = right_list(model, frame, "3", 30)
    barred = list(right.index[:3])
    check(model.recommend("3", exclude=barred), right[3:13])
    check(model.recommend(["3"] * 9, candidates=right.index[-4:])[8], right[-4:])
    assert len(model.recommend("3", 99, include_seen=True)) == len(model.item_ids)
    weights = weights_of(model)
    dense = mfrec.Model(replace(weights, parts=weights.parts[:-1]), Config(**model.config), [])
    visitors = [pd.Series(dict(each.recommend(history=["1", "2"], top=99))) for each in (model, dense)]
    added = pd.Series(shared_by_hand(frame, model.item_ids, ["1", "2"]), model.item_ids).drop(["1", "2"])
    assert (visitors[0] - visitors[1]).to_dict() == pytest.approx(added.to_dict(), abs=1e-5) and added.max() > 0
