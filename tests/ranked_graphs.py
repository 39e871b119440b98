"""Small split graphs of each kind that can be ranked on, made once for all tests."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from graphs import run_stages

from outcrop.pipeline.store.result import Result
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.graph.node_types import node_types

KINDS = ["undirected", "directed", "relations", "typed"]
RELATIONS = ["knows", "likes", "owes"]


@dataclass
class LinkedGraph:
    folder: Path
    stages: dict
    result: Result

    def __post_init__(self):
        self.facts = GraphFacts(**self.result.facts)
        link = self.facts.links[self.facts.pairs.link]
        ends = [node_types(self.result)[end] for end in (link.source, link.target)]
        self.one_type, self.orders = link.source == link.target, [end.cold("order").load() for end in ends]
        self.ids = [end.cold("ids").load().tolist() for end in ends]
        self.pairs = {split: self.result.raw(f"pairs_{split}").read().tolist() for split in SPLITS}

    def both_ways(self, *splits):
        """Return the pairs of some splits, with their reverses if they are undirected."""
        pairs = {tuple(pair) for split in splits for pair in self.pairs[split]}
        return pairs | {(dst, src, r) for src, dst, r in pairs if self.facts.pairs.undirected}


@cache
def linked_graph(kind, base):
    """Node 0 is joined to nearly all, and there are loops and repeats. Ids are text, and in no order."""
    (folder := base / f"ranked-{kind}").mkdir()
    rng, counts = np.random.default_rng(0), {"user": 50, "item": 35} if kind == "typed" else {"node": 50}
    ids, nodes = {name: np.array([f"{name}{n}" for n in rng.permutation(count)]) for name, count in counts.items()}, {}
    for name, own in ids.items():
        split = rng.choice(["train", "val", "test"], len(own))
        pyarrow.csv.write_csv(
            pa.table({"id": own, "label": np.arange(len(own)) % 2, "split": split}), folder / f"{name}.csv"
        )
        np.save(folder / f"{name}.npy", rng.standard_normal((len(own), 4), np.float32))
        nodes[name] = {"nodes": f"{name}.csv", "features": f"{name}.npy"}
    sources, targets = ids[next(iter(ids))], ids[next(reversed(ids))]
    src = np.r_[rng.integers(len(sources), size=300), [0] * (len(targets) - 3)]
    dst = np.r_[(len(targets) * rng.random(300) ** 2).astype(int), 3 : len(targets)]
    edges = {"src": sources[src], "dst": targets[dst]} | (
        {"how": rng.choice(RELATIONS, len(src))} if kind == "relations" else {}
    )
    pyarrow.csv.write_csv(pa.table(edges), folder / "edges.csv")
    table = {
        "edges": {"path": "edges.csv", "src": "src", "dst": "dst"}
        | ({"relation": "how"} if kind == "relations" else {})
    }
    typed = {"node_types": nodes, "edge_types": {"buys": {"src_type": "user", "dst_type": "item", **table}}}
    stages = {
        "graph": {"use": "ingest", "undirected": kind != "directed"}
        | (typed if kind == "typed" else nodes["node"] | table),
        "held": {"use": "split_edges", "input": "graph", "val": 0.2, "test": 0.2},
        "parts": {"use": "partition", "input": "held", "parts": 3},
        "tiles": {"use": "bcsr", "input": "parts"},
    }
    return LinkedGraph(folder, stages, Result(Path(run_stages(folder, stages)["tiles"]["path"])))
