"""Test accuracy of a 2-layer GCN on five public graphs, as a mean of five seeds, beside PyG's reference figures.

Minesweeper, a binary task, is scored by the ROC AUC of GraphSAGE.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import preprocessing, report, run_recipe

from outcrop.recipes.minibatch_sage import train

# PyG's mean of eight seeds with the same model and settings.
REFERENCE = {"cora": 80.6, "citeseer": 68.5, "pubmed": 78.4, "amazon-photo": 93.4, "amazon-computers": 87.5}
ALLOWED_LOSS = 1.5
SEEDS = range(5)
TRAIN = {"use": "train", "input": "tiles", "model": {"name": "gcn", "dropout": 0.5}, "lr": 0.01, "weight_decay": 5e-4}
ROC_AUC = 91.0
BINARY = {
    "use": "train",
    "input": "tiles",
    "task": "binary",
    "model": {"name": "sage", "layers": 3},
    "lr": 0.01,
    "epochs": 200,
}


def seeds_of(stages: dict, train: dict) -> list[float]:
    stages = stages | {f"seed{seed}": {**train, "seed": seed} for seed in SEEDS}
    with tempfile.TemporaryDirectory() as folder:
        answer = run_recipe(Path(folder), stages, {}, quiet=True).answer["stages"]
    return [100 * answer[f"seed{seed}"]["metrics"]["test"] for seed in SEEDS]


def mini_batches(graph: Path) -> tuple[str, str, str, bool]:
    """The shipped example, beside the same GraphSAGE trained on the whole graph."""
    stages = preprocessing(edges=graph / "edges.csv", nodes=graph / "nodes.csv", features=graph / "features.npz")
    whole = statistics.mean(seeds_of(stages, TRAIN | {"model": {"name": "sage", "dropout": 0.5}}))
    with tempfile.TemporaryDirectory() as folder:
        run_recipe(Path(folder), stages, {}, quiet=True)
        sampled = statistics.mean(100 * train(Path(folder, "recipe.store"), "tiles", seed=seed) for seed in SEEDS)
    return f"{graph.name}, mini-batches", f"{sampled:.1f}", f"{whole:.1f} − 2", sampled >= whole - 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has a folder for each graph: edges.csv, nodes.csv, features.npz")
    data = parser.parse_args().data.resolve()
    rows = []
    for name, reference in REFERENCE.items():
        graph = data / name
        stages = preprocessing(edges=graph / "edges.csv", nodes=graph / "nodes.csv", features=graph / "features.npz")
        scores = seeds_of(stages, TRAIN)
        mean = statistics.mean(scores)
        measured, target = f"{mean:.1f} ± {statistics.stdev(scores):.1f}", f"{reference} − {ALLOWED_LOSS}"
        rows.append((name, measured, target, mean >= reference - ALLOWED_LOSS))
        halved = statistics.mean(seeds_of(stages, TRAIN | {"precision": "bfloat16"}))
        rows.append((f"{name}, bfloat16", f"{halved:.2f}", f"{mean:.2f} − 0.5", halved > mean - 0.5))
    graph = data / "minesweeper"
    stages = preprocessing(edges=graph / "edges.csv", nodes=graph / "nodes.csv", features=graph / "features.npy")
    scores = seeds_of(stages, BINARY)
    measured = f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"
    rows.append(
        ("minesweeper", measured, f"{ROC_AUC} − {ALLOWED_LOSS}", statistics.mean(scores) >= ROC_AUC - ALLOWED_LOSS)
    )
    rows.append(mini_batches(data / "pubmed"))
    report(rows)


if __name__ == "__main__":
    main()
