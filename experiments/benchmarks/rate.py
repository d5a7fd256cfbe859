"""Updates a second of the default model, beside the peers."""

from benchmarks import rivals
from benchmarks.common import open_loop, race, rate_of, shape, table

CASES = [("ML-10M shape", 128), ("ML-10M shape", 32), ("1M × 625K", 128)]


def measure(name, factors, everyone):
    coo = shape(name)
    epochs = 4 if len(coo) < 2e7 else 2
    entrants = {
        "mfrec": rate_of(open_loop(coo, factors=factors), 3 * epochs),
        "LIBMF": rivals.libmf_rate(coo, factors, 3 * epochs // 2),
    }
    if everyone:
        entrants |= {
            "mfrec, fp16": rate_of(open_loop(coo, factors=factors, precision="fp16"), epochs),
            "mfrec, fp16 rounded to nearest": rate_of(
                open_loop(coo, factors=factors, precision="fp16", rounding="nearest"), epochs
            ),
            "mfrec, `--deterministic`": rate_of(open_loop(coo, factors=factors, deterministic=True), epochs),
            "mfrec, 1 thread": rate_of(open_loop(coo, factors=factors, threads=1), epochs),
            "Plain Numba loop": rivals.plain_rate(coo, factors),
            "Surprise, 1 thread": rivals.surprise_rate(coo, factors),
        }
    return race(entrants, 5 if len(coo) < 2e7 else 3)


def run():
    cases = [measure(*case, True) for case in CASES]
    rows = [[name, *(f"{rates[name]:.1f}" for rates in cases)] for name in cases[0]]
    for label, top, bottom in (
        ("**mfrec / LIBMF**", "mfrec", "LIBMF"),
        ("2 threads / 1", "mfrec", "mfrec, 1 thread"),
    ):
        rows.append([label, *(f"{rates[top] / rates[bottom]:.2f}" for rates in cases)])
    yield "rate", table(["Million updates a second", *(f"{name}, k={k}" for name, k in CASES)], rows)
