"""Small typed graphs, and what it means to match PyG on them."""

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from graphs import flat, run_stages, weights_of, whole_pipeline
from matching import OPTIMIZERS, is_statistic
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected

CLASSES, TARGET = 4, "paper"
COUNTS = {"author": 230, "paper": 150, "venue": 1, "topic": 40}
EDGES = {
    ("author", "writes", "paper"): 500,
    ("paper", "cites", "paper"): 400,
    ("paper", "in", "venue"): 90,
    ("paper", "about", "topic"): 200,
    ("topic", "inspires", "author"): 9,
    ("venue", "bans", "paper"): 0,
    ("venue", "hosts", "author"): 70,
}


def typed_graph(widths=(6, 10, 3, 5), counts=COUNTS, edges=EDGES, seed=0, undirected=False):
    """By default it has an empty edge type, a rare one, a type with one node, a hub, loops and overlapping ids."""
    rng, data = np.random.default_rng(seed), HeteroData()
    for (name, count), width in zip(counts.items(), widths, strict=False):
        data[name].num_nodes = count
        if width:
            data[name].x = torch.tensor(rng.standard_normal((count, width), np.float32))
    data[TARGET].y = torch.tensor(rng.permutation(counts[TARGET]) % CLASSES)
    split = rng.permutation(counts[TARGET]) % 8
    for number, name in enumerate(("train", "val", "test")):
        data[TARGET][f"{name}_mask"] = torch.tensor(split == number)
    for (source, name, target), count in edges.items():
        ends = rng.integers(counts[source], size=count), (counts[target] * rng.random(count) ** 3).astype(np.int64)
        data[source, name, target].edge_index = torch.tensor(np.unique(np.stack(ends), axis=1))
    return ToUndirected()(data) if undirected else data


def ingest_keys(folder, data, undirected=False):
    """Write a graph's arrays. With `undirected`, give the graph as it was before `ToUndirected`."""

    def saved(name, array):
        np.save(path := folder / f"{name}.npy", np.asarray(array))
        return str(path)

    nodes = {}
    for name, store in data.node_items():
        nodes[name] = {"features": saved(f"{name}.x", store.x)} if "x" in store else {}
        nodes[name] = nodes[name] or {"nodes": saved(f"{name}.ids", np.arange(store.num_nodes))}
        if "y" in store:
            splits = {each: saved(f"{name}.{each}", store[f"{each}_mask"]) for each in ("train", "val", "test")}
            nodes[name] |= {"labels": saved(f"{name}.y", store.y), "split": splits}
    edges = {
        name: {"src_type": source, "dst_type": target, "edges": saved(name, store.edge_index)}
        for (source, name, target), store in data.edge_items()
    }
    return {"node_types": nodes, "edge_types": edges, "undirected": undirected}


def on_dicts(model, data):
    out = model(data.x_dict, data.edge_index_dict)
    return out[TARGET] if isinstance(out, dict) else out


def check_typed(folder, data, model, keys, resources=None, *, ingest=None, forward=on_dicts, bands=None, **train):
    """From the same weights, four epochs give the losses, weights and logits of PyG in float64."""
    train, ingest = {"optimizer": "sgd", "lr": 0.1, "weight_decay": 0.01} | train, ingest or ingest_keys(folder, data)
    with torch.no_grad():
        forward(model.eval(), data)  # lazy weights
        for parameter in model.parameters():  # biases start at zero, which would hide a lost one
            parameter += 0.01 * torch.randn_like(parameter)
    torch.save(model.train().state_dict(), folder / "init.pt")
    data, losses = data.clone().apply(lambda x: x.double() if x.is_floating_point() else x), []
    start = flat(model.double().state_dict(), lambda name: not is_statistic(name))
    steps = OPTIMIZERS[train["optimizer"]](model.parameters(), lr=train["lr"], weight_decay=train["weight_decay"])
    labelled = data[TARGET] if isinstance(data, HeteroData) else data
    for _ in range(4):
        steps.zero_grad()
        loss = F.cross_entropy(forward(model, data)[labelled.train_mask], labelled.y[labelled.train_mask])
        loss.backward()
        steps.step()
        losses.append(loss.item())

    stages = whole_pipeline(ingest, keys, 5, bands, epochs=4, eval_every=0, init="init.pt", **train)
    reports = run_stages(folder, stages, resources, force=["model", "scores"])
    metrics, weights = reports["model"]["metrics"], weights_of(reports["model"])
    np.testing.assert_allclose(metrics["loss"], losses, rtol=1e-5, atol=1e-4)
    assert weights.keys() == model.state_dict().keys()
    theirs, ours = (flat(each, lambda name: not is_statistic(name)) for each in (model.state_dict(), weights))
    assert (ours - theirs).norm() <= 5e-4 * (theirs - start).norm(), "another change in the weights"
    for name in filter(is_statistic, weights):
        torch.testing.assert_close(weights[name], model.state_dict()[name], rtol=1e-3, atol=1e-4, check_dtype=False)

    model.eval().load_state_dict(weights)
    table = pq.read_table(folder / "predictions.parquet")
    assert table["id"].to_pylist() == list(range(labelled.num_nodes))
    logits = np.array(table["logits"].to_pylist())
    np.testing.assert_allclose(logits, forward(model, data).detach(), rtol=1e-4, atol=1e-4)
    right = (logits.argmax(1) == labelled.y.numpy())[labelled.test_mask]
    assert abs(metrics["test"] - right.mean()) < 1e-6
    return metrics
