"""On a real cluster, which the backend starts on this machine's loopback."""

import os
import pickle
import shutil
import signal
from unittest import mock

import numpy as np
import pytest

import mfrec
from mfrec.runtime import layout, tiled
from mfrec.runtime.scratch import is_on_disk
from mfrec.training.goal import Request
from mfrec.training.run import Findings, run
from tests.backends.harness import on
from tests.helpers import ONE_CLUSTER, PAPER, same_factors

ray = pytest.importorskip("ray")
pytestmark = ONE_CLUSTER
MIXED = {"factors": 16, "epochs": 10, "reg": 0.02, "precision": "mascot", "first_check": 1, "threshold": 1.5}


def test_the_local_cluster_is_on_loopback_and_has_no_api_server(small):
    handler = signal.getsignal(signal.SIGTERM)
    assert mfrec.train(small, backend="ray", factors=16, epochs=1).config["workers"] == 2
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert not {"dashboard", "ray_client_server"} & set(ray._private.worker._global_node.all_processes)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_workers_with_gpus_train_one_model_from_a_prepared_folder(cli):
    """It comes before the tests that kill workers, since new ones would have to import Torch again."""
    cli("synth", "--ratings", 300, "--out", "r.csv")
    cli("prepare", "r.csv", "--out", "p", "--bands", 4)
    flags = (
        "train",
        "p",
        "--backend=ray",
        f"--workers={on('ray-gpus')['workers']}",
        "--factors=32",
        "--epochs=2",
        "--json",
    )
    on_gpus, on_cpus = cli(*flags, "--gpus", "--out=model").json, cli(*flags).json
    assert "GPU" in on_gpus["device"] and on_gpus["rmse"] == pytest.approx(on_cpus["rmse"], rel=0.005)
    assert on_gpus["history"][-1]["test_rmse"] == pytest.approx(on_gpus["rmse"], rel=1e-5)
    cli("update", "model", "r.csv", "--out=model")
    assert "need --backend ray" in cli("train", "--gpus", status=2).err


def test_the_driver_fetches_no_rows_while_training(sample, monkeypatch):
    fetched, get = [], ray.get
    with mfrec.Trainer(sample[0], test=sample[1], backend="ray", **MIXED) as trainer:
        monkeypatch.setattr(ray, "get", lambda *a, **k: fetched.extend(values := get(*a, **k)) or values)
        assert 0 < list(trainer)[-1]["fp32_share"] < 1
    assert {type(value).__name__ for value in fetched} - {"bool"} == {"Outcome", "float", "NoneType"}


@pytest.mark.parametrize("snapshot_seconds", [0, 1e9])
def test_a_worker_killed_in_mid_epoch_is_replaced(sample, monkeypatch, snapshot_seconds):
    from mfrec.backends.ray import pool

    monkeypatch.setattr(pool, "SNAPSHOT_SECONDS", snapshot_seconds)
    unbroken = mfrec.train(sample[0], backend="ray", threads=1, **MIXED)
    with mfrec.Trainer(sample[0], backend="ray", threads=1, **MIXED) as trainer:
        for _ in range(5):
            next(trainer)
        workers = trainer._fit.loop.backend.pool.workers

        def die_in_the_second_stage(worker):
            sweep, stages = worker.share.engine.sweep, iter([False, True])
            worker.share.engine.sweep = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(stages) else sweep(*a)

        ray.get(workers[1].__ray_call__.remote(die_in_the_second_stage))
        with pytest.warns(mfrec.MfrecWarning, match="worker died"):
            assert len(list(trainer)) == 5
        assert trainer.model().evaluate(sample[1]).rmse == pytest.approx(unbroken.evaluate(sample[1]).rmse, abs=1e-6)


def test_a_recovery_that_is_interrupted_is_done_again(small, monkeypatch, tmp_path):
    from mfrec.backends.ray import pool

    with mfrec.Trainer(small, backend="ray", threads=1, **MIXED) as trainer:
        unbroken = mfrec.train(small, backend="ray", threads=1, **MIXED)
        list(trainer)
        ray.kill(trainer._fit.loop.backend.pool.workers[0])
        with monkeypatch.context() as patch, pytest.warns(match="worker died"), pytest.raises(KeyboardInterrupt):
            patch.setattr(pool, "start_workers", mock.Mock(side_effect=KeyboardInterrupt))
            while True:  # until the kill has arrived
                trainer._fit.loop.backend.sums(0, np.zeros((len(trainer._fit.loop.job.counts[1]), 1), np.float32), 0.0)
        trainer.save(tmp_path / "model")
    assert same_factors(mfrec.load(tmp_path / "model"), unbroken)


def test_workers_read_a_prepared_folder_and_a_checkpoint_changes_backends(cli):
    cli("synth", "--out", "r.csv")
    cli("prepare", "r.csv", "--out", "p", "--bands", 4)
    settings = {"factors": 16, "epochs": 8, "reg": 0.02, "holdout": 0.1}
    local = mfrec.train("p", **settings).history
    with mfrec.Trainer("p", backend="ray", workers=3, checkpoint="c", **settings) as trainer:
        assert [next(trainer) for _ in range(6)][-1]["test_rmse"] == pytest.approx(local[5]["test_rmse"], abs=0.005)
    resumed = mfrec.train("p", checkpoint="c", resume=True, **settings)
    assert resumed.history[-1]["test_rmse"] == pytest.approx(local[-1]["test_rmse"], abs=0.002)
    assert "--bands 10" in cli("train", "p", "--backend", "ray", "--workers", 5, status=2).err
    assert "need --backend ray" in cli("train", "p", "--workers", 2, status=2).err


def test_a_folder_is_known_by_its_content_and_not_by_its_times(cli):
    cli("synth", "--ratings", 500, "--out", "r.csv")
    cli("prepare", "r.csv", "--out", "p")
    sent = pickle.dumps(blocks := mfrec.read_ratings("p")._store._stored)
    for name in os.listdir("p"):
        os.utime(f"p/{name}", (0, 0))
    np.testing.assert_array_equal(pickle.loads(sent).block(0, 0), blocks.block(0, 0))
    cli("synth", "--ratings", 500, "--seed", 1, "--out", "r.csv")
    cli("prepare", "r.csv", "--out", "p")
    with pytest.raises(mfrec.InputError, match="other ratings"):
        pickle.loads(sent).block(0, 0)
    shutil.rmtree("p")
    with pytest.raises(mfrec.InputError, match="every node"):
        pickle.loads(sent).block(0, 0)


@pytest.fixture
def largest_fetch(monkeypatch):
    """A function that gives the most bytes of factors that the driver has fetched or made at once."""
    from mfrec.backends.ray.solver import Scattered

    sizes = [0]
    monkeypatch.setattr(tiled, "TILE_BYTES", 5000)
    for kind in (Scattered, tiled.Deferred):
        fetch = kind.__array__
        monkeypatch.setattr(
            kind, "__array__", lambda own, *a, f=fetch, **k: sizes.append(own.nbytes) or f(own, *a, **k)
        )
    return lambda: max(sizes)


@pytest.mark.parametrize("settings", [{"optimizer": "adam", "patience": 3}, MIXED], ids=["adam", "mascot"])
def test_workers_start_checkpoint_resume_and_save_their_own_rows(small, tmp_path, largest_fetch, settings):
    settings = {"backend": "ray", "threads": 1, "holdout": 0.3, "reg": 0.02} | settings | {"factors": 33, "epochs": 5}
    with mfrec.Trainer(small, checkpoint=tmp_path / "c", **settings) as trainer:
        next(trainer), next(trainer), next(trainer)
    assert largest_fetch() == 0
    with mfrec.Trainer(small, checkpoint=tmp_path / "c", resume=True, **settings) as trainer:
        list(trainer)
        trainer.save(tmp_path / "model")
        report = trainer.report()
        assert largest_fetch() <= 5000  # the driver has verified the checkpoint, a tile at a time
    saved, test = mfrec.load(tmp_path / "model", mmap=True), small.split(0.3)[1]
    assert same_factors(saved, trainer.model()) and same_factors(saved, mfrec.train(small, **settings))
    assert report["rmse"] == pytest.approx(saved.evaluate(test).rmse, rel=1e-6) and report["test"]["cold"]
    elsewhere = mfrec.train(small, checkpoint=tmp_path / "c", resume=True, **settings | {"backend": "cpu"})
    assert same_factors(saved, elsewhere)


@pytest.mark.parametrize("loss", ["squared", "softmax"])
def test_the_driver_completes_a_model_without_holding_its_factors(cli, largest_fetch, loss):
    cli("synth", "--ratings=6000", "--out=r.csv")
    settings = {"backend": "ray", "threads": 1, "factors": 33, "epochs": 2, "loss": loss}
    # Measuring lists does need the factors in one place, so that stage is left out.
    saved = []
    with mock.patch("mfrec.training.run.evaluate", return_value=Findings({"seconds": {}}, {}, None)):
        run("r.csv", Request.of(settings), saved.append, test_by_default=True)
    (model,) = saved
    assert model.describe()["ratings"] == 6000 and largest_fetch() <= 5000 and is_on_disk(model.user_factors)


def test_files_that_the_workers_cannot_see_pass_through_the_driver(small, tmp_path, largest_fetch, monkeypatch):
    settings = {"backend": "ray", "threads": 1, "reg": 0.02, "factors": 16, "epochs": 2, "checkpoint": tmp_path / "c"}
    with mfrec.Trainer(small, **settings) as trainer:
        list(trainer)
        workers = trainer._fit.loop.backend.pool.workers
        monkeypatch.setattr(workers[1], "sees", type("Blind", (), {"remote": lambda _: ray.put(False)}))
        trainer.save(tmp_path / "model")
        monkeypatch.undo()
        assert 0 < largest_fetch() <= 5000 and same_factors(mfrec.load(tmp_path / "model"), trainer.model())

    read, driver = layout._rows_in_file, os.getpid()

    def only_here(*arguments):
        return read(*arguments) if os.getpid() == driver else open(tmp_path / "missing")  # noqa: SIM115

    monkeypatch.setattr(layout, "_rows_in_file", only_here)
    assert same_factors(mfrec.train(small, resume=True, **settings), trainer.model())


def test_lists_are_as_good_as_one_machines(sample):
    settings = {"goal": "lists", "factors": 16, "reg": 1.7}
    local, spread = (mfrec.train(sample[0], **settings | own) for own in ({}, {"backend": "ray", "workers": 3}))
    assert spread.evaluate(sample[1]).ndcg == pytest.approx(local.evaluate(sample[1]).ndcg, rel=0.03)


@pytest.mark.parametrize(("precision", "workers"), [("fp32", 2), ("fp16", 4), ("mascot", 2)])
def test_workers_reach_one_machines_rmse_on_ml_1m(real, precision, workers):
    train, test = real("ml-1m")
    settings = PAPER if precision == "mascot" else {"precision": precision}
    local = mfrec.train(train, threads=1, **settings).evaluate(test).rmse
    spread = mfrec.train(train, backend="ray", workers=workers, threads=1, **settings)
    assert spread.evaluate(test).rmse == pytest.approx(local, abs=0.002)
