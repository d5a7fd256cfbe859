"""NDCG@10 on ml-1m with every rating a positive, beside implicit. All models are scored by implicit's own metric."""

from pathlib import Path

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

import mfrec
from benchmarks.common import THREADS, race, seconds, table
from benchmarks.topn import as_implicit


def run(folder):
    from implicit import evaluation
    from implicit.cpu import als, bpr

    train, test = (mfrec.read_ratings(Path(folder, "ml-1m", f"{part}.tsv")) for part in ("train", "test"))
    models = {"mfrec, `--loss softmax`": mfrec.train(train, loss="softmax", epochs=1)}
    ours = next(iter(models))
    weights, seen = models[ours]._weights, as_implicit(models[ours])[1]
    user, item, _ = test.to_arrays()
    user, item = weights.users.ids.lookup(user, "user"), weights.items.ids.lookup(item, "item")
    warm = weights.warm(user, item)
    wanted = sparse.csr_matrix((np.ones(warm.sum()), (user[warm], item[warm])), seen.shape)
    test = mfrec.Ratings.from_arrays(weights.users.ids.texts[user[warm]], weights.items.ids.texts[item[warm]])
    with threadpool_limits(1, "blas"):
        peers = {
            "implicit's ALS": lambda: als.AlternatingLeastSquares(128, 30, iterations=15, num_threads=THREADS),
            "implicit's BPR": lambda: bpr.BayesianPersonalizedRanking(64, iterations=100, num_threads=THREADS),
        }

        def fit(name):
            if name == ours:
                models[name] = mfrec.train(train, loss="softmax", threads=THREADS)
            else:
                models[name] = peers[name]()
                models[name].fit(seen.copy().sorted_indices(), show_progress=False)

        spent = race({name: lambda name=name: seconds(lambda: fit(name)) for name in (ours, *peers)}, 1)
        own = models[ours].evaluate(test)
        models[ours] = as_implicit(models[ours])[0]
        ndcg = {name: evaluation.ndcg_at_k(model, seen, wanted, 10, False) for name, model in models.items()}
    rows = [[name, f"{ndcg[name]:.4f}", f"{spent[name]:.1f}"] for name in models]
    rows += [
        ["mfrec, by `evaluate --top 10`", f"{own.ndcg:.4f}", ""],
        ["Popularity", f"{own.popularity['ndcg']:.4f}", ""],
    ]
    yield "ranking", table(["ml-1m", "NDCG@10", "Training, s"], rows)
