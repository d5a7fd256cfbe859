import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import mfrec
from mfrec.runtime.tensorfile import checksum
from tests.helpers import handmade, ratings_of, same_factors


def test_cold_pairs_use_the_mean_and_the_known_bias():
    model = handmade([[2]], [[0.25]], 0.5, -0.25, mean=3)
    assert model.predict(["u0", "u0", "new", "new"], ["i0", "new", "i0", "new"]).tolist() == [3.75, 3.5, 2.75, 3]


def test_cold_pairs_count_in_the_rmse():
    metrics = handmade([[1]], [[1]], mean=3).evaluate(ratings_of("u0 i0 4 / new i0 4"))
    assert (metrics.rmse, metrics.mae, metrics.rmse_warm, metrics.cold) == pytest.approx((0.7071, 0.5, 0, 1), abs=1e-4)


def test_an_integer_and_its_text_are_one_id():
    model = mfrec.train(ratings_of("7 1 5 / 8 1 1"))
    assert model.predict(7, 1) == model.predict("7", "1") == model.predict(7.0, [1])[0] > model.predict(8, 1)
    with pytest.raises(mfrec.InputError, match="differ in length"):
        model.predict([7], [1, 1])


def test_ids_that_do_not_match_are_warned_about():
    with pytest.warns(mfrec.MfrecWarning, match="user 'U0'.*user 'u0'"):
        assert handmade([[1]], [[1]]).evaluate(ratings_of("U0 I0 4")).rmse_warm is None


def test_the_documented_formula_gives_the_predictions(model):
    score = (
        model.mean + model.user_biases[3] + model.item_biases + model.unit * model.item_factors @ model.user_factors[3]
    )
    np.testing.assert_allclose(model.predict(model.user_ids[3], model.item_ids), score.clip(1, 5), rtol=1e-6)


@given(st.lists(st.text(), min_size=1, max_size=5, unique=True), st.sampled_from(["fp32", "fp16"]), st.booleans())
def test_a_model_survives_its_file(tmp_path_factory, ids, precision, keep_seen):
    ratings = mfrec.Ratings.from_arrays(ids, ids[::-1], range(len(ids)))
    model = mfrec.train(ratings, factors=7, epochs=1, precision=precision, keep_seen=keep_seen)
    path = tmp_path_factory.mktemp("model") / "model"
    model.save(path)
    loaded = mfrec.load(path)
    assert same_factors(model, loaded) and loaded.user_ids.tolist() == ids and loaded.describe() == model.describe()
    assert {name for name, array in load_file(path).items() if array.dtype == np.float16} == (
        {"user_factors", "item_factors"} if precision == "fp16" else set()
    )


@given(st.data())
def test_a_truncated_or_scratched_file_never_crashes(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("model") / "model"
    handmade([[1], [2]], [[3]], seen=[(0, 0)]).save(path)
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    path.write_bytes(content[:place])
    with pytest.raises(mfrec.InputError, match="damaged"):
        mfrec.load(path)
    content[place] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    try:
        assert np.isfinite(mfrec.load(path).predict("u0", "i0"))
    except mfrec.InputError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("tensors", "header", "message"),
    [
        ({}, {"version": "99"}, "newer version"),
        ({}, {"format": "pt"}, "not an mfrec model"),
        ({"seen_items": np.array([5], np.int32)}, {}, "damaged"),
        ({"item_factors": np.array([[-np.inf]], np.float16)}, {}, "damaged"),
        ({"item_factors": np.array([[np.nan]], np.float32)}, {}, "damaged"),
    ],
)
def test_foreign_files_are_refused(tmp_path, tensors, header, message):
    path = tmp_path / "model"
    handmade([[1]], [[1]], seen=[(0, 0)]).save(path)
    with safe_open(path, "numpy") as file:
        header = file.metadata() | header
    tensors = load_file(path) | tensors
    save_file(tensors, path, header | {"checksum": checksum(header, tensors)})
    with pytest.raises(mfrec.InputError, match=message):
        mfrec.load(path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"dropout": 0.1}, "newer version of mfrec .it has the setting 'dropout'"),
        ({"loss": "warp"}, "newer version of mfrec .it has loss 'warp'"),
        ({"factors": -1}, "damaged"),
    ],
)
def test_a_setting_from_a_newer_release_is_not_called_damage(tmp_path, small, config, message):
    paths = {"model": tmp_path / "model", "checkpoint": tmp_path / "checkpoint"}
    run = {"factors": 16, "epochs": 1, "checkpoint": paths["checkpoint"], "resume": True}
    mfrec.train(small, **run).save(paths["model"])
    for path in paths.values():
        with safe_open(path, "numpy") as file:
            header = file.metadata()
        facts = json.loads(header["facts"])
        header["facts"] = json.dumps(facts | {"config": facts["config"] | config})
        save_file(load_file(path), path, header | {"checksum": checksum(header, load_file(path))})
    for opening in (lambda: mfrec.load(paths["model"]), lambda: mfrec.train(small, **run)):
        with pytest.raises(mfrec.InputError, match=message):
            opening()
