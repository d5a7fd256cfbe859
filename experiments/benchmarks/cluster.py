"""Ray workers on this machine beside its own threads, and the cost model of docs/scale.md beside both."""

import numpy as np

from benchmarks.common import THREADS, open_loop, race, rate_of, seconds, shape, table
from mfrec.backends.cpu import tables


def run():
    import ray

    rows = []
    for name in ("Netflix shape", "1M × 625K"):
        coo = shape(name)
        local, spread = open_loop(coo), open_loop(coo, backend="ray", workers=THREADS, threads=1)
        bands = local.backend.bands[1]
        size = sum(part.nbytes for band in bands.values() for part in band)

        def hand_over(bands=bands):
            """What happens to each item's row once for each worker: into the store, out of it, and a copy."""
            return seconds(lambda: [tables.copied(band) for band in ray.get(ray.put(bands)).values()])

        found = race({"local": rate_of(local, 2), "ray": rate_of(spread, 2), "hand over": hand_over})
        spread.backend.close()
        epoch = {key: len(coo) / found[key] / 1e6 for key in ("local", "ray")}
        cells = np.array([epoch["local"], epoch["local"] + found["hand over"], epoch["ray"]]).round(2)
        moved = f"{THREADS * size / 1e6:.0f}", f"{size / found['hand over'] / 1e9:.1f}"
        rows.append([name, *moved, *cells, f"{found['ray'] / found['local']:.0%}"])
    header = ["k=128, fp32", "MB moved", "Copying, GB/s", "Local epoch, s", "Ray, model", "Ray, measured", "Ray's rate"]
    yield "cluster", table(header, rows)
