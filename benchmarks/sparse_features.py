"""Training on sparse features: a million nodes with 100,000 columns, and CiteSeer beside its dense features."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from harness import epoch_seconds, made_graph, preprocessing, report, run_recipe
from scipy import sparse

from outcrop.pipeline.base.sizes import GIB, format_bytes

COLUMNS, SET = 100_000, 50
TRAIN = {"use": "train", "input": "tiles", "model": {"name": "gcn", "dropout": 0.5}, "lr": 0.01}


def write_words(folder: Path) -> None:
    """Each row has one column in each fiftieth of them, and a node's first says its label."""
    labels, rng, each = np.load(folder / "labels.npy"), np.random.default_rng(0), COLUMNS // SET
    columns = rng.integers(each, size=(len(labels), SET), dtype=np.int32) + np.arange(0, COLUMNS, each, np.int32)
    columns[:, 0] = labels
    parts = np.ones(columns.size, np.float32), columns.reshape(-1), np.arange(0, columns.size + 1, SET)
    sparse.save_npz(folder / "words.npz", sparse.csr_array(parts, shape=(len(labels), COLUMNS)), compressed=False)


def citeseer_epoch(folder: Path, graph: Path, features: Path) -> float:
    stages = preprocessing(edges=graph / "edges.csv", nodes=graph / "nodes.csv", features=features)
    done = run_recipe(folder, stages | {"model": TRAIN | {"epochs": 300, "weight_decay": 5e-4}}, {}, quiet=True)
    return epoch_seconds(done.answer["stages"]["model"]["metrics"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with citeseer")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graphs and stores go meanwhile")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
        folder, graph = Path(name).absolute(), arguments.data.resolve() / "citeseer"
        np.save(folder / "dense.npy", sparse.load_npz(graph / "features.npz").toarray().astype(np.float32))
        quick, slow = (citeseer_epoch(folder, graph, each) for each in (graph / "features.npz", folder / "dense.npy"))
        measured = f"{1e3 * quick:.1f} ms, {slow / quick:.1f} times faster than {1e3 * slow:.1f} ms"
        rows = [("CiteSeer's epoch", measured, "3 times", slow >= 3 * quick)]
        stages = made_graph(folder, "M", "gcn", 0)
        write_words(folder)
        stages["graph"]["features"], stages["model"] = "words.npz", TRAIN | {"epochs": 4}
        done = run_recipe(folder, stages, {"memory": GIB})
        print(f"M with {COLUMNS:,} columns: {epoch_seconds(done.answer['stages']['model']['metrics']):.1f} s an epoch")
        rows.append(("Its peak memory", format_bytes(done.peak_memory), "1GiB", done.peak_memory <= GIB))
    report(rows)


if __name__ == "__main__":
    main()
