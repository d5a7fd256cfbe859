"""What races on a GPU would cost on real data, by the simulation in the tests. It needs no GPU."""

import sys
from unittest import mock

import peers
from evaluate import splits

import mfrec
from benchmarks.common import table

PROGRAMS = 132 * 32  # of an H100


def run(folder):
    sys.path.insert(0, str(peers.ROOT))
    from mfrec.backends.cuda import races
    from tests.backends.racing import simulated_gpu

    rows = []
    for name, *files in splits(folder):
        train, test = map(mfrec.read_ratings, files)

        def rmse(backend, train=train, test=test):
            return mfrec.train(train, backend=backend).evaluate(test).rmse

        with simulated_gpu(PROGRAMS):
            found = [rmse("cuda")]
            with mock.patch.object(races, "ratings_in_flight", lambda ratings, items, most: most):
                found.append(rmse("cuda"))
        cpu = rmse("cpu")
        rows.append([name, *(f"{own / cpu - 1:+.2%}" for own in found)])
    yield "races", table(["Test RMSE against the CPU's", "Simulated H100", "With all its programs in flight"], rows)
