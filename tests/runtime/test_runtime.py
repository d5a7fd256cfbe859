import json
import os
import runpy
import subprocess
import sys
import time
from itertools import pairwise
from unittest import mock

import numba
import pytest

import mfrec
from mfrec.backends.cpu.sgd import ahead, engine
from mfrec.backends.cpu.sgd.step import Variant
from mfrec.model import weights
from mfrec.model.lists import topn
from mfrec.runtime import host
from mfrec.runtime.host import cpu_count
from mfrec.runtime.threads import cut, parallel
from tests.helpers import MFREC, ROOT, spawn


def test_chunks_beyond_32_bits_are_disjoint_and_complete():
    slices = cut(2**31 + 10, 1 << 20)
    assert slices[0].start == 0 and slices[-1].stop == 2**31 + 10
    assert all(a.stop == b.start and a.stop - a.start <= 1 << 20 for a, b in pairwise(slices))


def test_tasks_wait_for_their_predecessors_and_a_failure_stops_the_rest():
    ended = []

    def work(n):
        time.sleep(0.02 * (n == 0))
        ended.append(1 / (3 - n))

    with pytest.raises(ZeroDivisionError):
        parallel(work, range(9), 4, [[], *([n] for n in range(8))])
    assert ended == [1 / 3, 1 / 2, 1]


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "200000 100000"}, 2),
        ({"pod/cpu.max": "150000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_a_containers_quota(tmp_path, monkeypatch, files, cpus):
    for name, content in (files | {"self/cgroup": "0::/pod/job"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert host.cpu_count() == cpus


def test_kernels_compile_with_no_writable_cache_folder(write):
    script = (
        "from numba.core import caching\n"
        "def refuse(self): raise PermissionError\n"
        "caching._CacheLocator.ensure_cache_path = refuse\n"  # permissions would not stop root
        f"import mfrec; print(mfrec.read_ratings({write('a x 4')!r}).describe()['mean'])"
    )
    assert spawn(sys.executable, "-c", script).stdout == "4.0\n"


@pytest.mark.slow
def test_four_first_runs_at_once(write, tmp_path):
    command = [*MFREC, "train", write("a x 1\nb x 2\n"), "--holdout=0", "--factors=4"]
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    runs = [subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for _ in range(4)]
    assert [run.wait() for run in runs] == [0] * 4
    assert spawn(*command, env=env).returncode == 0


def test_a_thread_that_outlives_the_main_one_can_still_work():
    script = (
        "import threading; from mfrec.runtime.threads import parallel\n"
        "threading.Thread(target=lambda: (threading.main_thread().join(), print(parallel(abs, [-1, -2], 2)))).start()"
    )
    assert spawn(sys.executable, "-c", script).stdout == "[1, 2]\n"


def cached_kernels(folder):
    return {path.name for path in folder.rglob("*.nbc")}


@pytest.mark.slow
def test_after_warm_a_first_run_compiles_nothing(tmp_path):
    env = {"NUMBA_CACHE_DIR": tmp_path}
    assert spawn(*MFREC, "warm", "--factors=16", env=env).returncode == 0
    before = cached_kernels(tmp_path)
    assert spawn(*MFREC, "train", "--factors=16", f"--out={tmp_path}/model", env=env).returncode == 0
    assert spawn(*MFREC, "recommend", tmp_path / "model", "--all", env=env).returncode == 0
    assert cached_kernels(tmp_path) == before and any("_drain" in name for name in before)


@pytest.mark.parametrize("precision", ["fp32", "mascot"])
def test_the_second_process_compiles_just_what_the_run_needs(sample, precision, monkeypatch):
    # Earlier tests may have compiled any kernel, so this one watches which are asked for.
    for module in (engine, ahead):
        monkeypatch.setattr(module, "error_kernel", mock.Mock(wraps=module.error_kernel))
    with mfrec.Trainer(sample[0], factors=16, precision=precision, holdout=0.1) as trainer:
        next(trainer)
        variant, batching = ahead.first_kernel(config := trainer._loop.config)
    scoring = engine.error_kernel.call_args
    kernels = engine.training_kernel(variant, batching), engine.error_kernel(*scoring.args)
    before = [kernel.signatures for kernel in kernels]
    ahead.compile_training(Variant(*json.loads(json.dumps(variant))), batching), ahead.compile_scoring(config)
    assert all(before) and [kernel.signatures for kernel in kernels] == before
    assert ahead.error_kernel.call_args == scoring


@pytest.mark.skipif(cpu_count() == 1, reason="one core compiles alone")
@pytest.mark.slow
def test_a_first_run_takes_its_one_training_kernel_from_the_second_process(tmp_path):
    script = (
        "from mfrec.cli import run; run(['train', '--epochs=1', '--factors=16', '--backend=cpu'])\n"
        "from mfrec.backends.cpu.sgd import ahead; from tests.helpers import resolved\n"
        "stats = ahead.training_kernel(*ahead.first_kernel(resolved(factors=16))).stats\n"
        "print(len(stats.cache_hits), len(stats.cache_misses))"
    )
    assert spawn(sys.executable, "-c", script, env={"NUMBA_CACHE_DIR": tmp_path}, cwd=ROOT).stdout.endswith("1 0\n")
    assert sum("sweep" in name for name in cached_kernels(tmp_path)) == 1


def test_evaluation_keeps_to_the_runs_threads(sample, monkeypatch):
    used = []
    for module in (weights, topn):
        monkeypatch.setattr(
            module, "parallel", lambda work, tasks, threads: used.append(threads) or [*map(work, tasks)]
        )
    for count in (1, 3):
        mfrec.Trainer(sample[0], test=sample[1], threads=count, top=50, reg=0.02).report()
        assert max(used) == count


CACHED_KERNEL = """
from mfrec.runtime.jit import kernel

@kernel
def double(x):
    return 2 * x

print(double(21), sum(double.stats.cache_hits.values()))
"""


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_in_the_cache_is_a_miss_and_is_written_again(write, tmp_path, monkeypatch, capsys, suffix):
    def run():
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out

    script = write(CACHED_KERNEL, "kernel.py")
    numba.config.reload_config()  # or Numba would do so when it compiles, and undo the next line
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert run() == "42 0\n"
    (path,) = tmp_path.rglob(f"*.{suffix}")
    whole = path.read_bytes()
    half = len(whole) // 2
    for damaged in (b"", whole[:half], whole[:half] + bytes(99) + whole[half + 99 :])[: 3 if suffix == "nbc" else 2]:
        path.write_bytes(damaged)
        assert run() == "42 0\n"
    assert spawn(sys.executable, script, env={"NUMBA_CACHE_DIR": tmp_path}).stdout == "42 1\n"
