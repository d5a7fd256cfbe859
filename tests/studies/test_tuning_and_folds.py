from types import SimpleNamespace

import numpy as np
import pytest

import mfrec
from mfrec.data import blocks
from mfrec.runtime.yamlfile import read_yaml
from mfrec.studies import folds
from mfrec.studies.tuning import Tuner
from mfrec.training.goal import Request
from tests.helpers import triplets


@pytest.fixture
def file(cli):
    cli("synth", "--ratings", 6000, "--out", "r.csv")
    return "r.csv"


def test_each_rating_is_tested_once_and_never_trained_on_then(small, monkeypatch):
    def parts(train, settings):
        return SimpleNamespace(report=(triplets(train), triplets(settings["test"])))

    monkeypatch.setattr(folds, "run_to_end", parts)
    pairs = list(folds.fold_reports(small._store, 7, Request.of({})))
    assert sorted(row for _, test in pairs for row in test) == sorted(triplets(small))
    assert all(sorted(train + test) == sorted(triplets(small)) for train, test in pairs)


def test_folds_give_the_mean_and_the_spread(cli, file):
    result = cli("train", file, "--folds", 3, "--factors", 8, "--json", "--out", "m", "--report", "r.html").json
    each = [fold["rmse"] for fold in result["folds"]]
    assert (len(each), result["rmse"], result["rmse_std"]) == pytest.approx((3, np.mean(each), np.std(each, ddof=1)))
    assert mfrec.load("m").describe()["ratings"] == 6000
    assert mfrec.cross_validate(file, 3, factors=8)["rmse"] == pytest.approx(result["rmse"], rel=1e-3)
    assert "--folds makes its own" in cli("train", file, "--folds", 3, "--holdout", 0.2, status=2).err


def test_tuning_prunes_keeps_given_settings_and_train_takes_the_winner(cli, monkeypatch):
    cli("synth", "--out", "r.csv")
    layouts, deal = [], blocks.deal_both
    monkeypatch.setattr(blocks, "deal_both", lambda *arguments: layouts.append(1) or deal(*arguments))
    fixed = "--factors", 16, "--epochs", 5, "--reg", 0.01, "--lr", 0.1, "--threads", 1
    result = cli("tune", "r.csv", *fixed, "--trials", 25, "--out", "best.yaml", "--json").json
    assert result["trials"] == 25 and result["pruned"] > 0
    assert len(layouts) <= 2 + 20  # one for each split, however many runs it serves
    assert set(read_yaml("best.yaml")) == {"factors", "epochs", "reg", "lr", "reg_count", "init_std"}
    config = cli("train", "r.csv", "--config", "best.yaml", "--json").json["config"]
    assert config | result["config"] == config and config["reg"] == 0.01
    # So short a run does better from larger initial factors. The search has not seen this split.
    tuned, untuned = (cli("train", "r.csv", *flags, "--json").json["rmse"] for flags in (["--config=best.yaml"], fixed))
    assert tuned < 0.99 * untuned


def test_the_test_file_does_not_steer_tuning(cli, file, write):
    common = "tune", file, "--validation", file, "--factors", 8, "--trials", 6, "--threads", 1, "--json", "--test"
    low, high = (cli(*common, write(f"1,1,{rating}\n2,2,{rating}\n")).json for rating in (1, 5))
    assert low["config"] == high["config"] and low["rmse"] != high["rmse"]


def test_without_time_only_the_default_is_tried(cli, file):
    result = cli("tune", file, "--budget", 0, "--factors", 8, "--json").json
    assert result["trials"] == 1 and result["validation_rmse"] == result["default_validation_rmse"]


def test_a_ranking_model_is_tuned_for_its_ndcg(cli, file):
    cli("split", file, "--out=parts", "--holdout=0.2")
    fixed = "parts/train.csv", "--loss=softmax", "--factors=16", "--threads=1", "--json"
    result = cli("tune", *fixed, "--trials=8", "--validation=parts/test.csv", "--out=best.yaml").json
    tuned, default = (cli("train", *fixed, "--test=parts/test.csv", *run).json for run in (["--config=best.yaml"], []))
    assert (result["validation_ndcg"], result["default_validation_ndcg"]) == (tuned["ndcg"], default["ndcg"])
    assert tuned["ndcg"] > 1.02 * default["ndcg"]


@pytest.mark.parametrize(("scores", "winner"), [([1, None, 0.9], 2), ([1, None, 1.1], 0), ([1, 0.9, 0.8], 2)])
def test_a_finalist_must_beat_the_default_on_new_splits_without_diverging(small, scores, winner):
    def score(settings, **_):
        if scores[settings] is None:
            raise mfrec.DivergenceError
        return scores[settings]

    tuner, trials = (
        Tuner(small, Request.of({"reg": 0.1})),
        [SimpleNamespace(user_attrs={"settings": n}) for n in range(3)],
    )
    tuner._score = score
    assert tuner._confirm(trials[0], trials[1:], 0) is trials[winner]
