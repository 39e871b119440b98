"""Hold a store of `scale_xl.py` to its generator's edges, drawn again and sorted and counted in memory by NumPy."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store
from outcrop.stages.generate import Generate, generator
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.jit.shuffle import shuffle
from outcrop.stages.graph.tiles import Tiles

CHUNK, SAMPLE = 1 << 20, 2000
TOLERANCE = 1e-4


def pair_keys(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.minimum(one, other).astype(np.int64) << 32 | np.maximum(one, other)


class Pairs:
    """The undirected edges that were drawn, in order, with their repeats."""

    def __init__(self, stage: Generate) -> None:
        node_at, key = np.arange(stage.nodes, dtype=np.int32), stream(stage.seed, generator.EDGES)
        shuffle(node_at, stream(stage.seed))
        self.keys = np.empty(stage.edges, np.int64)
        for low, high in ranges(0, stage.edges, CHUNK):
            ends = np.empty((2, high - low), np.int32)
            generator._draw_edges(key, low, stage.nodes, generator._community_size(stage), *ends)
            self.keys[low:high] = pair_keys(*node_at.take(ends))
        self.keys.sort()

    def distinct(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for low, high in ranges(0, len(self.keys), CHUNK):
            keys = self.keys[low:high]
            keys = keys[np.diff(keys, prepend=self.keys[low - 1] if low else -1) > 0]
            yield keys >> 32, keys & 0xFFFFFFFF

    def absent(self, one: np.ndarray, other: np.ndarray) -> int:
        keys = np.sort(pair_keys(one, other), axis=None)
        return int(np.count_nonzero(self.keys.take(np.searchsorted(self.keys, keys), mode="clip") != keys))


def first_layer(tiles: Result, model: Result, edges: np.ndarray, degrees: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ReLU(D^-1/2 (A + I) D^-1/2 X W + b) at `rows`. `edges` (2, count) and `degrees` leave loops out."""
    state = torch.load(model.path / "weights.pt", weights_only=True)
    weight, bias = (state[f"convs.0.{name}"].double().numpy() for name in ("lin.weight", "bias"))
    targets, sources = np.concatenate([edges, edges[::-1], [rows, rows]], axis=1)
    targets, sources = targets[kept := np.isin(targets, rows)], sources[kept]
    shares = ((degrees[targets] + 1.0) * (degrees[sources] + 1.0)) ** -0.5
    sums = np.zeros((len(rows), weight.shape[1]))
    np.add.at(sums, np.searchsorted(rows, targets), shares[:, None] * tiles.raw("features").read()[sources])
    return np.maximum(sums @ weight.T + bias, 0)


def check(store: Path, keys: dict) -> list[tuple[str, str, bool]]:
    """Return each check's name, what it found, and whether it passed. A node's id is its ingest row."""
    stage = Generate(**{key: value for key, value in keys.items() if key != "use"})
    pairs, nodes = Pairs(stage), stage.nodes
    tiles, model, search, walks, scores = map(Store(store).named, ("tiles", "model", "search", "walks", "scores"))
    order, (reached, level, parent) = tiles.cold("order").load(), search.raw("reached").read().T
    # The last positions have the edges with the largest offsets.
    rows = np.unique([*np.random.default_rng(0).integers(nodes, size=SAMPLE), *order[-10:], nodes - 1])
    levels, sampled = np.full(nodes, -2, np.int8), np.zeros(nodes, bool)
    levels[reached], sampled[rows] = level, True

    degrees, loops, edges, skipping = np.zeros(nodes, np.int32), np.zeros(nodes, bool), [], 0
    for one, other in pairs.distinct():
        loops[one[one == other]] = True
        for ends in (one, other):
            np.add.at(degrees, ends, np.int32(1))
        near = np.flatnonzero((sampled[one] | sampled[other]) & (one != other))
        edges.append(np.stack([one[near], other[near]]))
        skipping += np.count_nonzero(abs(levels[one] - levels[other]) > 1)
    degrees -= loops

    stored = {
        "degrees in the graph": np.diff(tiles.raw("edge_offsets").read()) != degrees,
        "degrees in the tiles": Tiles(tiles, "in", False, 4096).degrees() != degrees[order],
        "degrees in the walks' rows": np.diff(walks.raw("out_offsets").read()) != degrees[order],
    }
    found = [(name, int(wrong.sum()), nodes) for name, wrong in stored.items()]

    expected = first_layer(tiles, model, np.concatenate(edges, axis=1), degrees - loops, rows)
    errors = abs(scores.raw("embeddings").read()[rows] - expected).max(axis=1) / abs(expected).max()
    found.append(("rows of the first layer", int(np.count_nonzero(~(errors <= TOLERANCE))), len(rows)))

    # As Graph500 checks a search: no edge skips a level or leaves the tree, and a parent is a neighbour one level up.
    children, parents = reached[level > 0], parent[level > 0]
    wrong = skipping + pairs.absent(children, parents) + np.count_nonzero(levels[parents] != levels[children] - 1)
    found.append(("levels and parents", int(wrong + (np.count_nonzero(level == 0) != 1)), len(reached)))

    taken = np.concatenate([walks.raw("walks").read(row, row + 1) for row in rows.tolist()])
    wrong = pairs.absent(taken[:, :-1], taken[:, 1:]) + np.count_nonzero(taken[:, 0] != rows)
    found.append(("steps of walks", int(wrong), taken.size))
    return [(name, f"{wrong:,} of {count:,} differ", not wrong) for name, wrong, count in found]
