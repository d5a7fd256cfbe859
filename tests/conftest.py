import functools
import gc
import importlib.util
import os
import shutil
import warnings
from pathlib import Path

import pytest
import typer.main
from hypothesis import settings

import mfrec
from mfrec.cli import run
from mfrec.data.synthetic import synthesize
from mfrec.errors import speaking_flags
from tests.backends import interpreter
from tests.helpers import SHOP, Result

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

# Threads that spin while they wait would take the core of the next test process, which inherits these settings.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
gc.set_threshold(200_000)  # as the command line has it, since compilers make many small objects
# Typer builds every command anew at each call, which takes longer than most of the commands that the tests run.
typer.main.get_command = functools.cache(typer.main.get_command)

# Triton reads this when kernels are defined. Without a GPU, the shipped kernels run through its interpreter.
if not shutil.which("nvidia-smi") and importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    interpreter.speed_up()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked as slow, as CI does")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="it is slow; give --slow"))
        # A file's tests share fixtures and kernels. In two processes, both would make them at the same time.
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    # The test of several nodes shuts down the Ray cluster that the others share, so it comes after them.
    items.sort(key=lambda item: item.path.name == "test_ray_nodes.py")


def pytest_collection_finish():
    gc.freeze()  # so that collecting garbage does not walk through all that the tests have imported


@pytest.fixture(autouse=True)
def flags_in_messages():
    """Tests read messages as they are written. test_notebook.py covers how Python spells them."""
    with speaking_flags():
        yield


@pytest.fixture(scope="session")
def sample():
    """(train, test) of the synthetic sample."""
    return mfrec.Ratings(synthesize("sample")).split(0.1)


@pytest.fixture(scope="session")
def small():
    return mfrec.Ratings(synthesize("sample", 6_000))


@pytest.fixture(scope="session")
def model(sample):
    return mfrec.train(sample[0], factors=16, epochs=10, reg=0.02)


@pytest.fixture(scope="session")
def shop():
    """A blended model of the manual's shop, in which the products whose ids start with e- have never sold."""
    features = {"item_features": SHOP / "products.csv", "user_features": SHOP / "customers.csv"}
    with warnings.catch_warnings(action="ignore"):
        return mfrec.train(SHOP / "events.csv", weights="buy=1,return=-1", factors=16, reg=1.7, **features)


@pytest.fixture(scope="session")
def default_model():
    """ratings -> their model with the default settings, which is trained only once."""
    return functools.cache(mfrec.train)


@pytest.fixture(scope="session")
def real():
    """name -> (train, test) of a real set."""
    if not os.environ.get("MFREC_DATA"):
        pytest.skip("set MFREC_DATA to a folder of real splits")
    folder = Path(os.environ["MFREC_DATA"])

    @functools.cache
    def read(name):
        return tuple(mfrec.read_ratings(folder / name / f"{part}.tsv") for part in ("train", "test"))

    return read


@pytest.fixture
def write(tmp_path):
    def write(content, name="input"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Run a command line in this process, in a fresh folder."""
    monkeypatch.chdir(tmp_path)

    def cli(*arguments, status=0):
        capfd.readouterr()
        code = run([str(argument) for argument in arguments])
        result = Result(*capfd.readouterr())
        assert code == status, result.err
        return result

    return cli
