"""Every kind of model goes through its whole life. The kinds come from the product's own tables."""

from dataclasses import fields
from itertools import product

import numpy as np
import pandas as pd
import pytest

import mfrec
from mfrec.backends.cpu.sgd import engine
from mfrec.config import ADAPTIVE, BASELINE_PRECISIONS, Config, rule_of
from mfrec.methods import method_of
from mfrec.methods.sgd import method as sgd
from mfrec.objectives.losses import LOSSES
from tests.helpers import resolved, without_blend

pytestmark = pytest.mark.filterwarnings("ignore::mfrec.MfrecWarning")
CHOICES = {setting.name: rule_of(setting).choices for setting in fields(Config)}
KINDS = [{"loss": name, **({"likes_from": 4} if loss.log_odds else {})} for name, loss in LOSSES.items()]
KINDS += [
    {name: choice, **({"optimizer": "sgd", "biases": False} if choice in BASELINE_PRECISIONS else {})}
    for name in ("solver", "optimizer", "precision")
    for choice in CHOICES[name]
    if choice not in {getattr(Config(loss=loss), name) for loss in LOSSES}
]
KINDS += [{"l1": 0.001}, {"nonnegative": True}, {"precision": "mascot", "start_precision": "int8"}]


def events(users, items, size, start, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"user": random.choice(users, size), "item": random.choice(items, size)}).drop_duplicates()
    stars = (1 + frame.user % 3 + frame.item % 2 + random.integers(2, size=len(frame))).astype(float)
    times = 1_700_000_000 + 86_400 * (start + random.integers(20, size=len(frame)))
    return frame.assign(
        user="u" + frame.user.astype(str), item="i" + frame.item.astype(str), rating=stars, timestamp=times
    )


def nights(users, items, size):
    """Each of the later ones has new users, new items, and new pairs of known ones."""
    frames = [events(users + 3 * n, items + 3 * n, size // 5 if n else size, 20 * n, n) for n in range(3)]
    frames[0].loc[size] = "once", "i0", 3.0, 1_700_000_000 + 86_400 * 20
    whole = pd.concat(frames, keys=range(3)).drop_duplicates(["user", "item"])
    return [whole.loc[n] for n in range(3)]


@pytest.mark.parametrize(("kind", "timed", "featured"), [*product(KINDS, (False, True), (False, True))], ids=str)
def test_two_updates_and_every_use(cli, kind, timed, featured):
    live(cli, kind, timed, featured, nights(30, 25, 300))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", *ADAPTIVE])
def test_the_same_with_enough_ratings_for_batches_and_for_a_search(cli, precision, monkeypatch):
    batched, searched, choose, search = [], [], engine.training_kernel, sgd.penalty_multiple
    monkeypatch.setattr(engine, "training_kernel", lambda *given: batched.append(given[1]) or choose(*given))
    monkeypatch.setattr(sgd, "penalty_multiple", lambda *given: searched.append(1) or search(*given))
    live(cli, {"precision": precision}, False, False, nights(300, 90, 20_000))
    assert any(batched) and searched


def live(cli, kind, timed, featured, nights):
    parts = [night if timed else night.drop(columns="timestamp") for night in nights]
    for n, part in enumerate(parts):
        part.to_csv(f"{n}.csv", index=False)
    whole, items = pd.concat(parts), pd.DataFrame({"item": [f"i{n}" for n in range(40)], "kind": ["a", "b"] * 20})
    items.to_csv("items.csv", index=False)
    settings = kind | {"factors": 16, "epochs": 3, "top": 5} | ({"item_features": "items.csv"} if featured else {})
    if switches := kind.get("precision") in ADAPTIVE:  # so that it does switch in three epochs
        settings |= {"first_check": 0, "interval": 1, "sample_share": 1, "threshold": 0.01}
    timed_config = resolved(**kind, time=True)
    settings |= {"time": True} if timed and not method_of(timed_config).conflict(timed_config) else {}
    flags = [
        f"--{'no-' * (value is False)}{key.replace('_', '-')}" + f"={value}" * (type(value) is not bool)
        for key, value in settings.items()
    ]

    cli("train", "0.csv", "--out=m", *flags)
    assert mfrec.load("m").describe()["ratings"] == len(parts[0])
    assert not switches or mfrec.load("m").history[-1]["fp32_share"] > 0
    for n in (1, 2):
        assert cli("update", "m", f"{n}.csv", "--out=m", "--json").json["new_ratings"] == len(parts[n])
    model = mfrec.load("m", mmap=True)

    catalogue = set(whole.item) | (set(items.item) if featured else set())
    assert (set(model.user_ids), set(model.item_ids)) == (set(whole.user), catalogue)
    pairs = list(zip(whole.user.tolist(), whole.item.tolist(), strict=True))
    for user, listed in zip(model.user_ids, model.recommend(model.user_ids, 99), strict=True):
        assert set(dict(listed)) == catalogue - {i for u, i in pairs if u == user}
        assert dict(model.recommend(user, 99)) == pytest.approx(dict(listed), abs=1e-4)
    newest = model.item_ids[-1]
    assert set(dict(model.similar(newest, 99))) == catalogue - {newest}

    model.export("vectors.parquet", "parquet"), model.export("libmf", "libmf")
    vectors = pd.read_parquet("vectors.parquet").set_index(["kind", "id"]).vector.to_dict()
    scores = np.array([vectors["user", u] @ vectors["item", i] for u, i in pairs])
    loss, predictions = LOSSES[model.config["loss"]], without_blend(model).predict(whole.user, whole.item)
    expected = 1 / (1 + np.exp(-scores)) if loss.log_odds else scores.clip(1, 5) if loss.predicts_ratings else scores
    np.testing.assert_allclose(predictions, expected, atol=1e-4)

    unseen = {
        user: listed[0][0] for user, listed in zip(model.user_ids, model.recommend(model.user_ids, 1), strict=True)
    }
    metrics = model.evaluate(mfrec.Ratings.from_arrays([*unseen], [*unseen.values()], [4] * len(unseen)), top=5)
    assert metrics.ndcg == pytest.approx(1) and (metrics.recent is not None) == timed
