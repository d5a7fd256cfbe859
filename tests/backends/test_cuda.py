import json
import os
import sys

import pytest

import mfrec
from mfrec import backends
from tests.helpers import MFREC, PAPER, ROOT, spawn

torch = pytest.importorskip("torch")
pytest.importorskip("triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TINY = "".join(f"u{n % 5} i{n % 7} {n % 5 + 1}\n" for n in range(30))


@pytest.mark.parametrize("capability", [80, 90])
def test_every_variant_compiles_without_spills_and_with_vector_loads(capability):
    done = spawn(sys.executable, ROOT / "tests/backends/compile_cuda.py", capability, env={"TRITON_INTERPRET": None})
    assert done.returncode == 0, done.stderr
    variants = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(variants) == 14
    for variant in variants:
        assert variant["stack"] == variant["local"] == 0, variant
        assert variant["vector_loads"] >= 2 or variant["factors"] < 64, variant
        assert variant["reg"] <= 64 or variant["factors"] > 128, variant  # else fewer than 32 warps fit


def test_the_command_line_end_to_end_and_the_model_loads_without_torch(write, tmp_path):
    out = tmp_path / "model"
    flags = "--backend=cuda", "--epochs=2", "--factors=7", "--precision=fp16", "--json", f"--out={out}"
    done = spawn(*MFREC, "train", write(TINY), *flags, env={"TRITON_INTERPRET": 1})
    report = json.loads(done.stdout)
    assert report["backend"] == "cuda" and report["rmse"] == pytest.approx(report["history"][-1]["test_rmse"], rel=1e-4)
    script = (
        f"import sys; sys.modules['torch'] = None; import mfrec; print(mfrec.load({str(out)!r}).predict('u4', 'i1'))"
    )
    assert float(spawn(sys.executable, "-c", script).stdout) > 4


def test_missing_torch_says_what_to_install(small, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(mfrec.InputError, match=r"pip install '\.\[cuda\]'"):
        mfrec.train(small, backend="cuda")


@pytest.mark.parametrize(
    ("available", "message"), [(False, "Torch .*--backend cpu"), (True, r"needs about .* has 1\.0 MB free.*fp16")]
)
def test_an_unusable_gpu_is_an_error_if_asked_for_and_is_mentioned_by_auto(small, monkeypatch, available, message):
    from mfrec.backends.cuda import backend  # noqa: F401 (defines the kernel before the variable goes)

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    answers = {"is_available": available, "get_device_capability": (9, 0), "mem_get_info": (10**6, 10**9)}
    for function, answer in (answers | {"memory_reserved": 0, "memory_allocated": 0}).items():
        monkeypatch.setattr(torch.cuda, function, lambda answer=answer: answer)
    with pytest.raises(mfrec.InputError, match=message):
        mfrec.train(small, backend="cuda")
    monkeypatch.setattr(backends, "GPU_WORK", 0)
    report = mfrec.Trainer(small, reg=0.02).report()
    assert report["backend"] == "cpu" and "no GPU is used" in report["device"]


def test_auto_takes_a_gpu_only_for_a_large_job_that_it_supports(small, monkeypatch):
    from mfrec.backends.cuda import backend

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backend, "find_device", lambda job: torch.device("cpu"))
    assert mfrec.Trainer(small, reg=0.02).config["backend"] == "cpu"
    monkeypatch.setattr(backends, "GPU_WORK", 0)
    assert mfrec.Trainer(small, reg=0.02).config["backend"] == "cuda"
    assert mfrec.Trainer(small, reg=0.02, deterministic=True).config["backend"] == "cpu"


def test_ratings_in_flight_follow_the_data():
    from mfrec.backends.cuda.backend import ratings_in_flight

    assert ratings_in_flight(100_000_000, 17_770, 4224) == 4224
    assert ratings_in_flight(900_000, 3_706, 4224) == 150
    assert ratings_in_flight(1_600_000, 100, 4224) == 50
    assert ratings_in_flight(10, 1, 4224) == 1


def test_the_gpu_script_runs_in_the_interpreter(tmp_path):
    script, out = ROOT / "experiments/gpu.py", tmp_path / "gpu.md"
    done = spawn(sys.executable, script, "--tiny", "--out", out, env={"TRITON_INTERPRET": 1})
    assert done.returncode == 0, done.stderr
    assert all(row in out.read_text() for row in ("| fp32, order users", "| Torch minibatches", "| CPU backend"))


def gap(train, test, **settings):
    assert "TRITON_INTERPRET" not in os.environ
    cpu, gpu = (mfrec.train(train, backend=name, **settings).evaluate(test).rmse for name in ("cpu", "cuda"))
    return abs(gpu - cpu), cpu


@needs_gpu
@pytest.mark.parametrize("order", ["users", "shuffled"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "switch", "mascot"])
def test_on_a_gpu_races_cost_little_on_the_sample(sample, precision, order):
    assert gap(*sample, precision=precision, order=order)[0] < 0.005


@needs_gpu
@pytest.mark.parametrize("settings", [{}, PAPER], ids=["default", "paper"])
def test_on_a_gpu_ml_1m_matches_the_cpu(real, settings):
    assert gap(*real("ml-1m"), **settings)[0] < 0.003


@needs_gpu
def test_on_a_gpu_dense_jester_matches_the_cpu(real):
    difference, cpu = gap(*real("jester-1"))
    assert difference < 0.003 * cpu
