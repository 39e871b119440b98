"""Graphs with node and edge types, or with relations, on their way into a store and back out to PyG."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from ingesting import ingest
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected

import outcrop
from outcrop.stages.graph.facts import GraphFacts


def link(src_type, dst_type, edges, **keys):
    return {"src_type": src_type, "dst_type": dst_type, "edges": edges, **keys}


def rows_of(store):
    """Return an edge type's edges in order, each with its weight and features if it has any."""
    parts = [store.edge_index.T, *(store[key][:, None] for key in ["edge_weight"] if key in store)]
    parts += [store.edge_attr] if "edge_attr" in store else []
    return sorted(map(tuple, torch.cat([part.double() for part in parts], 1).tolist()))


def by_id(graph):
    data, ids = graph.to_pyg(), {name: each.tolist() for name, each in graph.ids.items()}
    return {
        triple: [(ids[triple[0]][int(src)], ids[triple[2]][int(dst)], *rest) for src, dst, *rest in rows_of(store)]
        for triple, store in data.edge_items()
    }


def plainly(edges, weights, features, keys, one_type):
    """Return what the manual says of one edge type."""
    mirror = keys["undirected"] and one_type
    rows = [(*pair, weight, *more) for pair, weight, more in zip(edges.T.tolist(), weights, features, strict=True)]
    rows = [row for row in rows if not (one_type and keys["self_loops"] == "drop" and row[0] == row[1])]
    if features.shape[1] or keys.get("duplicates") == "keep":
        return rows + [(dst, src, *rest) for src, dst, *rest in rows if mirror and src != dst]
    sums = defaultdict(float)
    for src, dst, weight in rows:
        sums[src, dst] += weight
    pairs = {*sums, *((dst, src) for src, dst in sums if mirror)}
    return [(*pair, max(sums.get(pair, 0), mirror * sums.get(pair[::-1], 0))) for pair in pairs]


@pytest.mark.parametrize("seed", range(4))
def test_each_edge_type_is_stored_by_its_own_rules(tmp_path, seed):
    rng, sizes = np.random.default_rng(seed), {"a": 7, "b": 1, "c": 40}
    files, links, expected, added = {f"{name}.npy": rng.random((size, 2)) for name, size in sizes.items()}, {}, {}, {}
    for number in range(9):
        ends, count = rng.choice(list(sizes), 2).tolist(), [0, 3, 9000][number % 3]
        edges = np.stack([rng.integers(sizes[end], size=count) for end in ends])
        weights, weighted = rng.integers(1, 9, count).astype(float), rng.random() < 0.5 and seed > 0
        features = rng.integers(9, size=(count, rng.choice([0, 0, 1, 3]) if seed > 1 else 0)).astype(float)
        keys = {"undirected": rng.random() < 0.5, "self_loops": str(rng.choice(["keep", "drop"]))}
        keys |= {"duplicates": "keep"} if rng.random() < 0.3 else {}
        rows = plainly(edges, weights, features, keys, ends[0] == ends[1])
        rows = [row if weighted else row[:2] + row[3:] for row in rows]
        expected[ends[0], f"e{number}", ends[1]] = sorted(rows)
        if keys["undirected"] and ends[0] != ends[1]:
            added[ends[1], f"rev_e{number}", ends[0]] = sorted((dst, src, *rest) for src, dst, *rest in rows)
        files[f"e{number}.npy"] = edges
        file = {"path": f"e{number}.npy"}
        if weighted:
            lines = (f"{src},{dst},{weight}\n" for src, dst, weight in zip(*edges, weights, strict=True))
            files[f"e{number}.csv"], file = "src,dst,w\n" + "".join(lines), {"path": f"e{number}.csv", "weight": "w"}
        if features.shape[1]:
            files[keys.setdefault("edge_features", f"x{number}.npy")] = features
        links[f"e{number}"] = link(*ends, file, **keys)
    types = {name: {"features": f"{name}.npy"} for name in sizes}
    graph, report = ingest(tmp_path, files, {"buffers": "2MiB"}, node_types=types, edge_types=links)
    found, facts = by_id(graph), GraphFacts(**graph.result.facts)
    assert list(found.items()) == list((expected | added).items())
    assert report["metrics"]["node_types"] == sizes
    assert report["metrics"]["edge_types"] == {triple[1]: len(rows) for triple, rows in found.items()}
    assert report["metrics"]["edges"] == sum(map(len, found.values()))
    for number, each in enumerate(facts.links):
        if each.reverse >= 0:
            turned = sorted((dst, src, *rest) for src, dst, *rest in found[facts.triple(each.reverse)])
            assert turned == found[facts.triple(number)]


def hetero_data():
    data, generator = HeteroData(), torch.Generator().manual_seed(0)
    data["paper"].x, data["paper"].y = torch.rand(9, 3, generator=generator), torch.arange(9) % 3
    data["paper"].train_mask = torch.arange(9) < 5
    data["author"].num_nodes, data["venue"].x = 6, torch.ones(1, 2)
    data["author", "to", "paper"].edge_index = torch.tensor([[0, 0, 4, 4], [8, 8, 1, 0]])
    data["author", "to", "paper"].edge_attr = torch.rand(4, 2, generator=generator)
    data["paper", "to", "venue"].edge_index = torch.tensor([[3, 2], [0, 0]])
    data["paper", "to", "venue"].edge_weight = torch.tensor([0.5, 2.0])
    data["paper", "cites", "paper"].edge_index = torch.tensor([[0, 1, 2], [1, 1, 7]])
    data["venue", "hosts", "author"].edge_index = torch.empty(2, 0, dtype=torch.int64)
    return data


def test_a_hetero_data_comes_back_as_it_was(tmp_path):
    data = ToUndirected()(hetero_data())
    graph = outcrop.from_pyg(data, tmp_path / "g.store")
    back = graph.to_pyg()
    assert back.metadata() == data.metadata() and back.validate()
    for name, store in data.node_items():
        assert back[name].num_nodes == store.num_nodes == len(graph.ids[name])
        assert all(torch.equal(back[name][key], value) for key, value in store.items() if key != "num_nodes")
    assert all(rows_of(back[triple]) == rows_of(store) for triple, store in data.edge_items())
    assert np.array_equal(graph.features["paper"].compute(), data["paper"].x) and "author" not in graph.features
    assert graph.result.facts["nodes"] == 16
