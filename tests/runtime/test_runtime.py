import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import pytest
import threadpoolctl

import mfrec
from mfrec.backends.cpu.sgd import ahead, engine
from mfrec.backends.cpu.sgd.step import Variant
from mfrec.model import weights
from mfrec.model.lists import topn
from mfrec.runtime import host
from mfrec.runtime.blas import single_blas
from mfrec.runtime.host import cpu_count
from mfrec.runtime.threads import cut, parallel
from tests.helpers import MFREC, ROOT, not_on_windows, spawn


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


@pytest.fixture
def control_groups(tmp_path, monkeypatch):
    """Writes files of control groups, for a process in a pod (version 2) and in a job of Slurm (version 1)."""

    def write(files):
        listing = "5:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n2:cpuset:/x\n0::/pod/job"
        for name, content in (files | {"self/cgroup": listing}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "PROC", tmp_path)
    return write


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "200000 100000"}, 2),
        ({"pod/cpu.max": "150000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/slurm/job/cpu.cfs_quota_us": "300000", "cpu/slurm/job/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_a_containers_quota(control_groups, monkeypatch, files, cpus):
    control_groups(files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(host, "_cpu_quotas", host._cpu_quotas.__wrapped__)
    assert host.cpu_count() == cpus


@not_on_windows("control groups")
@pytest.mark.parametrize(
    "name", ["pod/memory.max", "memory/memory.limit_in_bytes", "memory/slurm/job/memory.limit_in_bytes"]
)
def test_memory_follows_the_lowest_limit_of_the_processs_own_groups(control_groups, name):
    others = {"memory/slurm/job/step/memory.limit_in_bytes": str(2**63 - 4096), "memory/x/memory.limit_in_bytes": "5"}
    control_groups(others | {name: "123456789"})
    assert host.memory_limit() == 123456789


def test_blas_gets_its_threads_back_when_the_last_of_several_runs_ends():
    def blas_threads():
        return {own["num_threads"] for own in threadpoolctl.threadpool_info() if own["user_api"] == "blas"}

    import scipy.linalg  # noqa: F401 (its BLAS must be there before the limit is set)

    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        first, second = single_blas(), single_blas()
        other.submit(first.__enter__).result()
        assert blas_threads() == {1}
        second.__enter__(), other.submit(first.__exit__, None, None, None).result()
        assert blas_threads() == {1}
        second.__exit__(None, None, None)
        assert blas_threads() == {2}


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


FIRST_LISTS = """
import sys, mfrec
mfrec.train("data/sample.csv", goal="lists", factors=16).save(sys.argv[1] + "2")
for model in (mfrec.load(sys.argv[1] + own, mmap=mmap) for own in ("", "2") for mmap in (False, True)):
    users, items = list(model.user_ids), list(model.item_ids)
    model.recommend(users[0]), model.recommend(users), model.recommend("nobody"), model.predict(users[0], items[0])
    model.recommend(history=items[:3]), model.recommend(users[0], candidates=items[:9], include_seen=True)
    model.similar(items[0]), model.audience(items[0])
"""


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


@pytest.mark.slow
def test_after_warm_no_list_of_a_blended_model_compiles_anything(tmp_path, shop):
    env = {"NUMBA_CACHE_DIR": tmp_path}
    assert spawn(*MFREC, "warm", "--goal=lists", "--factors=16", env=env).returncode == 0
    before = cached_kernels(tmp_path)
    shop.save(tmp_path / "shop")
    done = spawn(sys.executable, "-c", FIRST_LISTS, tmp_path / "shop", env=env, cwd=ROOT)
    assert done.returncode == 0 and cached_kernels(tmp_path) == before, done.stderr


@pytest.mark.parametrize("precision", ["fp32", "mascot"])
def test_the_second_process_compiles_just_what_the_run_needs(sample, precision, monkeypatch):
    # Earlier tests may have compiled any kernel, so this one watches which are asked for.
    for module in (engine, ahead):
        monkeypatch.setattr(module, "error_kernel", mock.Mock(wraps=module.error_kernel))
    with mfrec.Trainer(sample[0], factors=16, precision=precision, holdout=0.1) as trainer:
        next(trainer)
        variant, batching = ahead.first_kernel(config := trainer._fit.loop.config)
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
