from dataclasses import fields

import pytest

import mfrec
from mfrec.config import Config, Reading, Run, sort_settings
from mfrec.runtime.yamlfile import read_yaml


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
    shown = cli("train", "--help").out
    assert all(
        f"--{setting.name.replace('_', '-')} " in shown for group in (Config, Reading, Run) for setting in fields(group)
    )


@pytest.mark.parametrize("in_file", ["implicit", "audience_factors"])
@pytest.mark.parametrize("given", ["implicit", "audience_factors"])
def test_a_renamed_setting_answers_to_both_names_and_is_reported_under_the_first(cli, small, write, in_file, given):
    path, flag = write(f"{in_file}: false\nfactors: 32\nepochs: 1\nreg: 0.02\n"), given.replace("_", "-")
    plain = mfrec.train(small, config=path).config
    assert plain["implicit"] is False and "audience_factors" not in plain
    assert mfrec.train(small, config=path, **{given: True}).config["implicit"] is True
    assert mfrec.train(small, **plain | {given: True}).config["implicit"] is True
    assert cli("train", "--config", path, f"--{flag}", "--json").json["config"]["implicit"] is True
    assert cli("train", "--epochs=1", "--reg=0.02", f"--no-{flag}", "--json").json["config"]["implicit"] is False
