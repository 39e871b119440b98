"""Graphs and recipes for link tasks, and the same training in PyG."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from graphs import flat, run_stages, weights_of
from matching import OPTIMIZERS

from outcrop.pipeline import open_store
from outcrop.pipeline.memory.resources import Resources


def link_graph(folder, nodes=120, edges=500, relations=0, undirected=False, seed=0, features=6, **columns):
    """Write a graph with a hub, loops, repeats and isolated nodes, whose ids are its rows. Return ingest's keys."""
    rng = np.random.default_rng(seed)
    src, dst = rng.integers(nodes - 3, size=(2, edges))
    src[: edges // 8], dst[-5:] = 0, src[-5:]
    table = {"src": src, "dst": dst} | ({"relation": rng.permutation(edges) % relations} if relations else {}) | columns
    pq.write_table(pa.table(table), folder / "edges.parquet")
    np.save(folder / "x.npy", rng.standard_normal((nodes, features), np.float32))
    named = {name: name for name in table if name not in ("src", "dst")}
    return {
        "edges": {"path": folder / "edges.parquet", **named},
        "features": folder / "x.npy",
        "undirected": undirected,
    }


def link_stages(ingest, parts=3, split=None, **train):
    stages = {
        "graph": {"use": "ingest", **ingest},
        "held": {"use": "split_edges", "input": "graph", "to": "held.parquet", **(split or {})},
        "parts": {"use": "partition", "input": "held", "parts": parts},
        "tiles": {"use": "bcsr", "input": "parts"},
    }
    task = {} if train.get("level") else {"task": "link"}
    return stages | ({"model": {"use": "train", "input": "tiles", "epochs": 2, **task, **train}} if train else {})


@dataclass
class Held:
    """A split graph: PyG's data for its messages, and each split's (count, 3) pairs of ingest rows."""

    data: object
    pairs: dict
    undirected: bool
    result: object

    @classmethod
    def of(cls, folder, stages, store="test.store"):
        run_stages(folder, {name: each for name, each in stages.items() if name in ("graph", "held")}, None, store)
        graph = open_store(folder / store)["held"]
        facts = graph.result.facts["pairs"]
        splits = [name for name in ("train", "val", "test") if facts[name]]
        pairs = {name: graph.result.raw(f"pairs_{name}").read().astype(np.int64) for name in splits}
        data = graph.to_pyg().apply(lambda x: x.double() if x.is_floating_point() else x)
        return cls(data, pairs, facts["undirected"], graph.result)

    def known(self, *splits):
        pairs = {tuple(each) for name in splits or self.pairs for each in self.pairs[name].tolist()}
        return pairs | {(dst, src, relation) for src, dst, relation in pairs if self.undirected}

    def negatives(self, nodes, each):
        """Return so many for each training pair, with its src and relation."""
        rng, known, found = np.random.default_rng(1), self.known("train"), []
        for src, _, relation in self.pairs["train"].repeat(each, 0).tolist():
            while (pair := (src, int(rng.integers(nodes)), relation)) in known:
                pass
            found.append(pair)
        return np.array(found)


class PlainDecoder(torch.nn.Module):
    def __init__(self, name, width, rows=1, relational=False):
        super().__init__()
        self.name, self.relational = name, relational
        if name == "distmult":
            self.rel_emb = torch.nn.Parameter(torch.randn(rows, width))
        if name == "mlp":
            self.lin_src, self.lin_dst = (torch.nn.Linear(width, width, bias) for bias in (True, False))
            self.lin_out = torch.nn.Linear(width, rows)

    def forward(self, sources, targets, pairs):
        """Return (pairs, outputs)."""
        src, dst, relation = torch.as_tensor(pairs).T
        a, b = sources[src], targets[dst]
        if self.name == "dot":
            return (a * b).sum(1, keepdim=True)
        scores = (
            self.lin_out((self.lin_src(a) + self.lin_dst(b)).relu()) if self.name == "mlp" else (a * b) @ self.rel_emb.T
        )
        return scores.gather(1, relation[:, None]) if self.relational else scores


def link_loss(name, positive, negative):
    """`negative` has those of each positive one after another."""
    if name == "bce":
        truth = torch.cat([torch.ones_like(positive), torch.zeros_like(negative)])
        return F.binary_cross_entropy_with_logits(torch.cat([positive, negative]), truth)
    negative = negative.view(len(positive), -1)
    if name == "bpr":
        return -F.logsigmoid(positive - negative).mean()
    return F.cross_entropy(torch.cat([positive, negative], 1), torch.zeros(len(positive), dtype=torch.long))


def check_trains_alike(folder, stages, resources, encoder, decoder, loss_of, optimizer="sgd", lr=0.1, epochs=4):
    """From the same weights, `train` gives the losses of `loss_of(epoch)` and its change in the weights."""

    def state():
        return encoder.state_dict() | {f"decoder.{name}": each for name, each in decoder.state_dict().items()}

    torch.save(state(), folder / "init.pt")
    parameters = [*encoder.double().parameters(), *decoder.double().parameters()]
    start, steps, losses = flat(state()), OPTIMIZERS[optimizer](parameters, lr=lr), []
    for epoch in range(1, epochs + 1):
        steps.zero_grad()
        (loss := loss_of(epoch)).backward()
        steps.step()
        losses.append(loss.item())
    keys = {"epochs": epochs, "eval_every": 0, "init": "init.pt", "optimizer": optimizer, "lr": lr}
    report = run_stages(folder, stages | {"model": stages["model"] | keys}, resources, force=["model"])["model"]
    np.testing.assert_allclose(report["metrics"]["loss"], losses, rtol=0, atol=1e-4)
    ours, limits = weights_of(report), Resources(**resources)
    assert (flat(ours) - flat(state())).norm() <= 5e-4 * (flat(state()) - start).norm(), "another change in the weights"
    assert report["peak_buffer_bytes"] <= (limits.buffers or math.inf)
    assert report["metrics"].get("peak_device_bytes", 0) <= (limits.device_memory or math.inf)
    return report


def write_pairs(path, pairs, relations=False):
    pq.write_table(pa.table(dict(zip(("src", "dst", "relation")[: 2 + relations], pairs.T, strict=False))), path)
    return path
