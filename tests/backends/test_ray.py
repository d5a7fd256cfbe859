"""On a real cluster, which the backend starts on this machine's loopback."""

import os
import signal

import pytest

import mfrec
from tests.helpers import ONE_CLUSTER, PAPER

ray = pytest.importorskip("ray")
pytestmark = ONE_CLUSTER
MIXED = {"factors": 16, "epochs": 10, "reg": 0.02, "precision": "mascot", "first_check": 1, "threshold": 1.5}


def test_the_local_cluster_is_on_loopback_and_has_no_api_server(small):
    handler = signal.getsignal(signal.SIGTERM)
    assert mfrec.train(small, backend="ray", factors=16, epochs=1).config["workers"] == 2
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert not {"dashboard", "ray_client_server"} & set(ray._private.worker._global_node.all_processes)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_the_driver_fetches_no_rows_while_training(sample, monkeypatch):
    fetched, get = [], ray.get
    with mfrec.Trainer(sample[0], test=sample[1], backend="ray", **MIXED) as trainer:
        monkeypatch.setattr(ray, "get", lambda *a, **k: fetched.extend(values := get(*a, **k)) or values)
        assert 0 < list(trainer)[-1]["fp32_share"] < 1
    assert {type(value).__name__ for value in fetched} - {"bool"} == {"Outcome", "float", "int"}


@pytest.mark.parametrize("snapshot_seconds", [0, 1e9])
def test_a_worker_killed_in_mid_epoch_is_replaced(sample, monkeypatch, snapshot_seconds):
    from mfrec.backends.ray import backend

    monkeypatch.setattr(backend, "SNAPSHOT_SECONDS", snapshot_seconds)
    unbroken = mfrec.train(sample[0], backend="ray", threads=1, **MIXED)
    with mfrec.Trainer(sample[0], backend="ray", threads=1, **MIXED) as trainer:
        for _ in range(5):
            next(trainer)
        workers = trainer._loop.backend.workers

        def die_in_the_second_stage(worker):
            sweep, stages = worker.engine.sweep, iter([False, True])
            worker.engine.sweep = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(stages) else sweep(*a)

        ray.get(workers[1].__ray_call__.remote(die_in_the_second_stage))
        with pytest.warns(mfrec.MfrecWarning, match="worker died"):
            assert len(list(trainer)) == 5
        assert trainer.model().evaluate(sample[1]).rmse == pytest.approx(unbroken.evaluate(sample[1]).rmse, abs=1e-6)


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


@pytest.mark.parametrize("precision", ["fp32", "fp16", "mascot"])
def test_workers_reach_one_machines_rmse_on_ml_1m(real, precision):
    train, test = real("ml-1m")
    settings = PAPER if precision == "mascot" else {"precision": precision}
    local = mfrec.train(train, threads=1, **settings).evaluate(test).rmse
    for workers in (2, 4):
        spread = mfrec.train(train, backend="ray", workers=workers, threads=1, **settings)
        assert spread.evaluate(test).rmse == pytest.approx(local, abs=0.002)
