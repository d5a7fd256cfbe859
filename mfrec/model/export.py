"""A model in other tools' formats."""

import os
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mfrec.data.disk.writers import write_csv, write_parquet
from mfrec.model.weights import Weights
from mfrec.runtime.files import PathLike, replacing
from mfrec.runtime.threads import cut


def _vectors(weights: Weights) -> Iterator[tuple[str, np.ndarray, pa.Array, np.ndarray]]:
    """Batches of (kind, indices, ids, vectors), where a user's vector times an item's is the unclipped prediction.

    With biases they are [unit * p, mean + user bias, 1] and [q, 1, item bias].
    """
    users, items, scale, *_ = weights
    biased = scale.mean != 0 or users.biases.any() or items.biases.any()
    for kind, side in (("user", users), ("item", items)):
        for rows in cut(len(side.ids), 1 << 15):
            factors, ones = side.factors[rows].astype(np.float32), np.ones_like(side.biases[rows])
            if kind == "user":
                parts = factors * np.float32(scale.unit), side.biases[rows] + np.float32(scale.mean), ones
            else:
                parts = factors, ones, side.biases[rows]
            yield (
                kind,
                np.arange(rows.start, rows.stop),
                side.ids.names[rows],
                np.column_stack(parts[: 3 if biased else 1]),
            )


def export_parquet(weights: Weights, path: PathLike) -> None:
    def tables() -> Iterator[pa.Table]:
        for kind, _, ids, vectors in _vectors(weights):
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            yield pa.table({"kind": [kind] * len(ids), "id": ids.cast(pa.string()), "vector": column})

    with replacing(path) as temporary:
        write_parquet(temporary, tables())


def id_map_path(path: PathLike) -> str:
    return f"{os.fspath(path)}.ids.csv"


def export_libmf(weights: Weights, path: PathLike) -> None:
    with replacing(path) as model, replacing(id_map_path(path)) as id_map:
        with model.open("w", newline="\n") as file:
            for kind, indices, _, vectors in _vectors(weights):
                if not file.tell():
                    sizes = f"m {len(weights.users.ids)}\nn {len(weights.items.ids)}\nk {vectors.shape[1]}"
                    file.write(f"f 0\n{sizes}\nb {weights.scale.mean:.9g}\n")
                line = ("p" if kind == "user" else "q") + "%d T" + " %.9g" * vectors.shape[1]
                np.savetxt(file, np.column_stack([indices, vectors]), line)
        with id_map.open("wb") as ids_file:
            sides = {"user": weights.users.ids, "item": weights.items.ids}
            tables = (
                pa.table({"kind": [kind] * len(ids), "index": np.arange(len(ids)), "id": ids.names})
                for kind, ids in sides.items()
            )
            write_csv(ids_file, tables)


EXPORTS = {"libmf": export_libmf, "parquet": export_parquet}
