import warnings
from dataclasses import fields

import pytest

import mfrec
from mfrec.config import Config, Reading, Run, sort_settings
from mfrec.runtime.yamlfile import read_yaml
from mfrec.studies.plan import read_plan


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"factor": 8}, "Did you mean 'factors'"),
        ({"factors": -1}, "from 0 to 1024"),
        ({"factors": 1.5}, "whole number"),
        ({"epochs": True}, "whole number"),
        ({"lr": "nan"}, "lr must be a number"),
        ({"lr": "0,01"}, "lr must be a number"),
        ({"precision": "fp8"}, "one of fp32"),
        ({"biases": "maybe"}, "true or false"),
        ({"encoding": "hex"}, "Unknown encoding"),
        ({"test": "a", "holdout": 0.1}, "not both"),
        ({"resume": True}, "--checkpoint"),
        ({"precision": "mpt"}, "--precision mpt needs --optimizer sgd and --no-biases"),
    ],
)
def test_bad_settings(small, settings, message):
    with pytest.raises(mfrec.InputError, match=message):
        mfrec.train(small, **settings)


def test_yaml_as_people_write_it(write):
    path = write("\ufeff---\r\nlr: 1e-3  # small\r\nseed: 010\r\nbiases: No\r\norder: 'Shuffled'\r\nreg:\r\n")
    assert sort_settings(read_yaml(path), Config) == [Config(lr=0.001, seed=10, biases=False, order="shuffled")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: 1\nlr: 2\n", "line 2: 'lr' is given twice"),
        ("a: [1\n", "not valid YAML"),
        ("- lr\n", "key: value"),
        ("a: é".encode("latin-1"), "UTF-8"),
        pytest.param("a: " + "[" * 5000 + "]" * 5000, "nests deeper", id="deep"),
        ("a: &a [*a]\n", "nests deeper"),
        pytest.param("#" * 70_000, "larger than", id="large"),
    ],
)
def test_bad_yaml(write, content, message):
    with pytest.raises(mfrec.InputError, match=message):
        read_yaml(write(content))


def test_every_setting_is_a_flag_of_train(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    shown = cli("train", "--help-all").out
    assert all(
        f"\n  --{setting.name.replace('_', '-')} " in shown
        for group in (Config, Reading, Run)
        for setting in fields(group)
    )


def test_audience_factors_has_one_name(cli, small, write):
    path = write("audience_factors: false\nfactors: 32\nepochs: 1\nreg: 0.02\n")
    plain = mfrec.train(small, config=path).config
    assert plain["audience_factors"] is False and "implicit" not in plain
    assert mfrec.train(small, **plain | {"audience_factors": True}).config["audience_factors"] is True
    assert cli("train", "--config", path, "--audience-factors", "--json").json["config"]["audience_factors"] is True
    with pytest.raises(mfrec.InputError, match="Unknown setting 'implicit'"):
        mfrec.train(small, implicit=True)
    assert "Unknown setting 'implicit'" in cli("train", "--config", write("implicit: true"), status=2).err
    assert "No such option" in cli("train", "--implicit", status=2).err


def test_a_setting_without_effect_warns_wherever_it_is_given(small, write, cli):
    def warned(call=mfrec.train, **settings):
        with warnings.catch_warnings(record=True, action="always") as caught:
            call(small, **{"factors": 4, "epochs": 1, "reg": 1} | settings)
        return [str(own.message) for own in caught]

    idle, switching = write("groups: 5\n"), write("precision: mascot\ngroups: 5\n", "switching")
    right = ["--groups has an effect only with --precision mascot."]
    assert warned(groups=5) == warned(config=idle) == warned(config=idle, precision="fp32") == right
    assert warned(mfrec.cross_validate, groups=5, folds=2) == right
    assert warned(config=switching, precision="fp32") == []
    for goal in ("ratings", "lists"):
        assert warned(**mfrec.train(small, goal=goal, factors=4, epochs=1, reg=1, keep_seen=False).config) == []
    assert cli("train", "--config", idle, "--epochs=1", "--factors=4").err.count(right[0]) == 1
    plan = "settings: {groups: 5, lr_decay: 1, epochs: 1, factors: 4}\nvariants: {a: {optimizer: sgd}, b: {}}"
    with pytest.warns(mfrec.MfrecWarning) as caught:
        read_plan(write(plan, "plan"))
    assert [str(own.message) for own in caught] == right


def test_columns_may_be_a_dict_and_a_model_says_what_it_is(write):
    ratings = mfrec.read_ratings(write("b,a\nx,ann\ny,ann\n"), columns={"user": "a", "item": "b"})
    assert (
        repr(mfrec.train(ratings, factors=4, blend=False))
        == "<Model of lists: 1 users, 2 items, 4 factors in float32, from 2 events>"
    )
