#!/usr/bin/env python3
"""Write a typed graph of ogbn-mag's shape as plain .npy files.

It has that graph's counts of nodes and edges, 128 features and 349 classes on the papers, and 85% of those in training.
Degrees are heavy-tailed. Every type is spread over the same communities, which hold most edges and decide most labels.
"""

import argparse
from pathlib import Path

import numpy as np
from make_graph import COMMUNITY, write_nodes

NODES = {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field": 59_965}
EDGES = {
    ("author", "affiliated_with", "institution"): 1_043_998,
    ("author", "writes", "paper"): 7_145_660,
    ("paper", "cites", "paper"): 5_416_271,
    ("paper", "has_topic", "field"): 7_505_078,
}
FEATURES, CLASSES, TRAIN, INSIDE = 128, 349, 0.85, 0.8


def write_typed_graph(out: Path, scale: float = 1, seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    node_at = {name: rng.permutation(int(count * scale)) for name, count in NODES.items()}
    weights = {name: np.minimum(rng.pareto(1.8, len(at)) + 1, len(at) ** 0.5) for name, at in node_at.items()}
    communities = max(1, len(node_at["paper"]) // COMMUNITY)

    def draw(name: str, shares: np.ndarray) -> np.ndarray:
        cumulative = weights[name].cumsum()
        return node_at[name][np.searchsorted(cumulative, shares * cumulative[-1]).clip(max=len(cumulative) - 1)]

    for (source, name, target), count in EDGES.items():
        near, far = rng.random((2, size := int(1.25 * count * scale)))
        far = np.where(rng.random(size) < INSIDE, (np.floor(near * communities) + far) / communities, far)
        keys = rng.permutation(np.unique(draw(source, near) << 32 | draw(target, far)))[: int(count * scale)]
        np.save(out / f"{name}.npy", np.stack([keys >> 32, keys & 0xFFFFFFFF]))
    for name, at in node_at.items():
        np.save(out / f"{name}.npy", np.arange(len(at)))
    write_nodes(out, node_at["paper"], FEATURES, CLASSES, TRAIN, rng)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scale", type=float, default=1, help="the share of ogbn-mag's size")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    write_typed_graph(args.out, args.scale)


if __name__ == "__main__":
    main()
