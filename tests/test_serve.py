"""The server as users start it, on loopback, driven by a real HTTP client."""

import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.helpers import MFREC, handmade

pytestmark = pytest.mark.xdist_group("serve")


def model_number(n):
    return handmade([[1], [-1]], [[3], [2], [1]], mean=n, seen=[(0, 0)], biases=False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model_number(0).save(path := tmp_path_factory.mktemp("serve") / "model")
    with subprocess.Popen([*MFREC, "serve", path, "--port=0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client, path
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


def items(response):
    return [own["item"] for own in response.raise_for_status().json()["items"]]


def test_the_routes(server):
    client, _ = server
    assert items(client.get("/recommend", params={"user": "u0"})) == ["i1", "i2"]
    assert items(client.post("/recommend", json={"user": "u1", "exclude": ["i2"], "top": 1})) == ["i1"]
    assert items(client.post("/recommend", json={"history": {"i0": -99}})) == ["i2", "i1"]
    assert client.post("/recommend", json={"user": 7}).json()["cold"]
    assert items(client.get("/similar?item=i0&top=1")) == items(client.post("/similar", json={"item": "i0", "top": 1}))
    both = client.post("/predict", json={"users": ["u0", "u1"], "items": ["i1", "i1"]}).json()["predictions"]
    assert both[0] - both[1] == 4 and client.get("/predict?user=u0&item=i1").json()["predictions"] == both[:1]
    assert set(client.get("/openapi.json").json()["paths"]) == {"/recommend", "/similar", "/predict", "/health"}
    assert client.get("/docs").status_code == 200


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/recommend", "{}", 400, "a user or a history"),
        ("/recommend", '{"user": "u0", "top": 0}', 422, "body.top"),
        ("/recommend", '{"user": "u0", "tpo": 1}', 422, "body.tpo"),
        ("/recommend", '{"user": "u0", "min_ratings": -1}', 400, "min_ratings must be"),
        ("/recommend", '{"history": {"i0": NaN}}', 422, "body.history"),
        ("/recommend", '{"history": {"i0": 1e99}}', 400, "not a finite number within"),
        ("/recommend?top=1", '{"user": "u0"}', 400, "no 'top' in its URL"),
        ("/recommend", '{"user": ', 422, "JSON"),
        ("/similar", '{"item": "zz"}', 400, "no item 'zz'"),
        ("/similar", '{"item": "\\ud800"}', 400, "surrogates"),
        ("/predict", '{"users": ["a"], "items": []}', 400, "differ in length"),
        pytest.param("/predict", " " * 1_100_000, 413, "at most", id="large"),
    ],
)
def test_bad_input_is_named(server, route, body, status, cause):
    response = server[0].post(route, content=iter([body.encode()]), headers={"content-type": "application/json"})
    assert response.status_code == status and cause in response.json()["detail"]


def test_another_sites_name_is_refused(server):
    assert server[0].get("/health", headers={"host": "example.org"}).status_code == 400


def wait_for(client, condition):
    deadline = time.monotonic() + 60
    while not condition(client.get("/health").json()):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_ten_swaps_and_a_damaged_file_under_load(server):
    (client, path), done = server, threading.Event()

    def load():
        means = []
        while not done.is_set():
            first, second = (
                own["score"] for own in client.get("/recommend?user=u0").raise_for_status().json()["items"]
            )
            assert first - second == 1
            means.append(first - 2)
        return means

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load) for _ in range(4)]
        try:
            for n in range(1, 11):
                model_number(n).save(new := path.with_name("new"))
                new.replace(path) if n % 2 else path.write_bytes(new.read_bytes())  # renamed, or overwritten in place
                wait_for(client, lambda _, n=n: client.get("/predict?user=x&item=x").json()["predictions"] == [n])
            path.write_bytes(path.read_bytes()[:-9])
            wait_for(client, lambda health: "damaged" in (health["problem"] or ""))
            assert client.get("/predict?user=x&item=x").json()["predictions"] == [10]
        finally:
            done.set()
    seen = [own.result() for own in loads]
    assert all(means == sorted(means) for means in seen) and len({mean for means in seen for mean in means}) >= 8
