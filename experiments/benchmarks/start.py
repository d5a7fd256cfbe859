"""A newcomer's first command, and their second, on ml-100k. With MFREC_BEFORE, beside another checkout of mfrec."""

import os
import tempfile
from pathlib import Path

import peers

from benchmarks.common import MFREC, race, table, watch


def run(folder):
    trees = {"mfrec": peers.ROOT} | ({"Before": before} if (before := os.environ.get("MFREC_BEFORE")) else {})
    command = MFREC[0], "-P", *MFREC[1:], "train", Path(folder, "ml-100k", "train.tsv")
    with tempfile.TemporaryDirectory() as caches:

        def timed(tree, cache):
            return watch(*command, PYTHONPATH=str(tree), NUMBA_CACHE_DIR=cache or tempfile.mkdtemp(dir=caches)).seconds

        empty = race({name: lambda tree=tree: timed(tree, None) for name, tree in trees.items()})
        warm = race({name: lambda tree=tree: timed(tree, f"{caches}/warm") for name, tree in trees.items()}, 9)
    rows = [[label, *(f"{spent:.2f} s" for spent in own.values())] for label, own in (("Empty", empty), ("Warm", warm))]
    yield "start", table(["`mfrec train` on ml-100k, by its cache of kernels", *trees], rows)
