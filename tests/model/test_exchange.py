"""To LIBMF and back. The benchmark `exchange` does the same with LIBMF itself."""

import numpy as np
import pytest
from pyarrow import parquet

import mfrec
from tests.helpers import ratings_of, triplets

LIBMF = "f 0\nm 3\nn 2\nk 2\nb 3.5\np0 T 1 2 \np1 F 0 0 \np2 T -1 0.5 \nq0 T 3 4 \nq1 T 0.5 0 \n"


def test_an_imported_model_predicts_as_libmf_does(cli, write):
    cli("import", write(LIBMF), "--format=libmf", "--out=m")
    model = mfrec.load("m")
    assert model.predict([0, 0, 2, 1, 0, 9], [0, 1, 0, 0, 9, 9]).tolist() == [11, 0.5, -1, 3.5, 3.5, 3.5]
    assert model.similar(0) == [("1", pytest.approx(0.6, abs=1e-5))]
    assert "cannot be updated" in cli("update", "m", write("0,1,4\n"), "--out=n", status=2).err


@pytest.mark.parametrize(
    "text", [LIBMF[:-14], LIBMF[:-4], LIBMF.replace("3 4", "nan 4"), LIBMF.replace("b 3.5", ""), "", "a,x,1\n"]
)
def test_a_file_that_is_not_whole_is_refused(cli, write, text):
    assert "not a whole model of LIBMF" in cli("import", write(text), "--out=m", status=2).err


def test_kept_ids_are_row_numbers(cli, small):
    train, test = small.split(0.1)
    (model := mfrec.train(train, factors=8)).save("m")
    assert "--keep-ids" in cli("export", "m", "--format=libmf", "--out=e").err
    assert "warning" not in cli("export", "m", "--format=libmf", "--out=e", "--keep-ids", "--include-seen").err
    users, items, _ = test.to_arrays()
    inside = (users.astype(int) < model.user_ids.astype(int).max()) & (
        items.astype(int) < model.item_ids.astype(int).max()
    )
    back = mfrec.load("e", format="libmf").predict(users[inside], items[inside])
    np.testing.assert_allclose(back.clip(1, 5), model.predict(users[inside], items[inside]), atol=1e-5)
    assert sorted(row[:2] for row in triplets(mfrec.read_ratings("e.seen.csv"))) == sorted(
        row[:2] for row in triplets(train)
    )


@pytest.mark.parametrize(
    ("text", "message"), [("07 1 4", "whole numbers"), ("-1 1 4", "whole numbers"), ("2000000000 1 4", "would write")]
)
def test_ids_that_cannot_be_row_numbers(tmp_path, text, message):
    with pytest.raises(mfrec.InputError, match=message):
        mfrec.train(ratings_of(text), factors=2).export(tmp_path / "e", "libmf", keep_ids=True)


def test_vectors_with_seen_items(tmp_path):
    mfrec.train(ratings_of("a x 1 / a y 2 / b y 3"), factors=2).export(tmp_path / "e", "parquet", include_seen=True)
    assert parquet.read_table(tmp_path / "e")["seen"].to_pylist() == [["x", "y"], ["y"], [], []]


@pytest.mark.parametrize("loss", [5, 6, 7])
def test_an_imported_classifier_predicts_signs(cli, write, loss):
    cli("import", write(LIBMF.replace("f 0", f"f {loss}").replace("b 3.5", "b 0.25")), "--out=m")
    # As in mf_predict: an unseen row gets the sign of the mean, and a row beyond the last the mean itself.
    assert mfrec.load("m").predict([0, 0, 2, 1, 9], [0, 1, 0, 0, 0]).tolist() == [1, 1, -1, 1, 0.25]
    assert mfrec.load("m").recommend(0, include_seen=True) == [("0", pytest.approx(11)), ("1", pytest.approx(0.5))]
    assert "f 99" in cli("import", write(LIBMF.replace("f 0", "f 99")), "--out=m", status=2).err
