"""OGB and GraphBolt folders, written as their own code writes them."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from graphs import TINY
from ingesting import edges_of, ingest

from outcrop.pipeline import InputError

RNG = np.random.default_rng(0)
NODES = 300
EDGES = RNG.integers(NODES - 1, size=(2, 40_000))
X = RNG.standard_normal((NODES, 5)).astype("f4")
SPLIT = dict(zip(("train", "valid", "test"), np.split(RNG.permutation(NODES), [100, 150, 250]), strict=False))
Y = np.where(np.isin(np.arange(NODES), np.concatenate(list(SPLIT.values()))), np.arange(NODES) % 4, np.nan)


def csv(values):
    return gzip.compress(pd.DataFrame(values).to_csv(header=False, index=False).encode())


def ogb(binary=False, labels=Y):
    files = {f"split/time/{name}.csv.gz": csv(ids) for name, ids in SPLIT.items()}
    if binary:
        data = {"edge_index": EDGES, "node_feat": X, "num_nodes_list": [NODES], "num_edges_list": [EDGES.shape[1]]}
        return files | {"raw/data.npz": data, "raw/node-label.npz": {"node_label": labels[:, None]}}
    raw = {
        "edge": EDGES.T,
        "node-feat": X,
        "node-label": labels,
        "num-node-list": [NODES],
        "num-edge-list": [EDGES.shape[1]],
    }
    return files | {f"raw/{name}.csv.gz": csv(values) for name, values in raw.items()}


def graphbolt(edges="csv", seeds="seeds", **changes):
    files = {"e.csv": gzip.decompress(csv(EDGES.T)), "e.npy": EDGES, "x.npy": X}
    task = {"name": "node_classification", "num_classes": 4}
    for (name, ids), key in zip(SPLIT.items(), ("train_set", "validation_set", "test_set"), strict=True):
        files |= {f"{name}-{seeds}.npy": ids, f"{name}-labels.npy": Y[ids].astype(int)}
        task[key] = [
            {"data": [{"name": each, "format": "numpy", "path": f"{name}-{each}.npy"} for each in (seeds, "labels")]}
        ]
    links = {
        "name": "link_prediction",
        "train_set": [{"data": [{"name": "seeds", "format": "torch", "path": "no.pt"}]}],
    }
    metadata = {
        "dataset_name": "tiny",
        "graph": {
            "nodes": [{"num": NODES}],
            "edges": [{"format": edges, "path": "e.csv" if edges == "csv" else "e.npy"}],
        },
        "feature_data": [
            {"domain": domain, "name": "feat", "format": "numpy", "path": path}
            for domain, path in (("node", "x.npy"), ("edge", "no.npy"))
        ],
        "tasks": [task, links],
    }
    return files | {"metadata.yaml": json.dumps(metadata | changes)}


def read(folder, files, **keys):
    return ingest(folder, {f"dataset/{name}": content for name, content in files.items()}, TINY, **keys)


@pytest.mark.parametrize("files", [ogb(), ogb(binary=True), graphbolt(), graphbolt("numpy", "seed_nodes")])
def test_every_layout_gives_the_same_graph(tmp_path, files):
    graph, _ = read(tmp_path, files, duplicates="keep")
    data = graph.to_pyg()
    assert edges_of(graph) == sorted(map(tuple, EDGES.T.tolist()))
    np.testing.assert_array_equal(data.x, X)
    np.testing.assert_array_equal(data.y, np.nan_to_num(Y, nan=-1))
    for mask, ids in zip((data.train_mask, data.val_mask, data.test_mask), SPLIT.values(), strict=True):
        assert np.flatnonzero(mask).tolist() == sorted(ids)
    assert read(tmp_path, {"processed/cache.pt": "ignored"}, duplicates="keep")[1]["status"] == "reused"


def test_several_labels_and_keys_that_replace_parts(tmp_path):
    labels = RNG.integers(2, size=(NODES, 11))
    data = read(tmp_path, ogb(labels=labels), features={"random": 3}, split={"train": 1})[0].to_pyg()
    assert (data.y.tolist(), data.num_features, int(data.train_mask.sum())) == (labels.tolist(), 3, NODES)


def test_one_of_several_splits_is_chosen_by_name(tmp_path):
    files = ogb() | {f"split/other/{name}.csv.gz": csv([7]) for name in SPLIT}
    with pytest.raises(InputError, match=r"offers \['other', 'time'\]"):
        read(tmp_path, files)
    assert read(tmp_path, files, dataset={"path": "dataset", "split": "other"})[0].to_pyg().train_mask.sum() == 1


COUNTS = {"author": 4, "paper": 6, "topic": 1}
LINKS = {
    ("author", "writes", "paper"): np.array([[0, 1, 1], [5, 0, 2]]),
    ("paper", "cites", "paper"): np.array([[0, 1, 4, 4], [1, 2, 3, 0]]),
    ("paper", "has_topic", "topic"): np.empty((2, 0), int),
}
PAPERS = {"train": [4, 0, 1], "valid": [2], "test": [3, 5]}
CLASSES = np.arange(6) % 3


def typed_ogb(binary=False):
    files = {f"split/time/paper/{name}.csv.gz": csv(ids) for name, ids in PAPERS.items()}
    files["split/time/nodetype-has-split.csv.gz"] = csv([list(COUNTS), [False, True, False]])
    links = {"___".join(triple): edges for triple, edges in reversed(LINKS.items())}
    if binary:
        raw = {
            "edge_index_dict": links,
            "num_nodes_dict": {name: [count] for name, count in COUNTS.items()},
            "num_edges_dict": {key: [edges.shape[1]] for key, edges in links.items()},
            "node_feat": {"paper": X[:6]},
            "node-label": {"paper": CLASSES[:, None]},
            "edge_feat": {"author___writes___paper": X[:3]},
        }
        return files | {f"raw/{name}.npz": arrays for name, arrays in raw.items()}
    raw = {
        "num-node-dict": [list(COUNTS), list(COUNTS.values())],
        "triplet-type-list": list(reversed(LINKS)),
        "node-feat/paper/node-feat": X[:6],
        "node-feat/paper/node_year": CLASSES + 2000,
        "node-label/paper/node-label": CLASSES,
        "relations/author___writes___paper/edge-feat": X[:3],
    }
    for key, edges in links.items():
        raw |= {f"relations/{key}/edge": edges.T, f"relations/{key}/num-edge-list": [edges.shape[1]]}
    return files | {f"raw/{name}.csv.gz": csv(values) for name, values in raw.items()}


def typed_graphbolt():
    files, edges, task = {"x.npy": X[:6], "year.npy": CLASSES}, [], {"name": "node_classification"}
    for at, (triple, pairs) in enumerate(LINKS.items()):
        files[path := f"e{at}.{'npy' if at else 'csv'}"] = pairs if at else gzip.decompress(csv(pairs.T))
        edges.append({"type": ":".join(triple), "format": "numpy" if at else "csv", "path": path})
    for (name, ids), key in zip(PAPERS.items(), ("train_set", "validation_set", "test_set"), strict=True):
        files |= {f"{name}-seeds.npy": ids, f"{name}-labels.npy": CLASSES[ids]}
        data = [{"name": each, "format": "numpy", "path": f"{name}-{each}.npy"} for each in ("seeds", "labels")]
        task[key] = [{"type": "paper", "data": data}]
    metadata = {
        "graph": {"nodes": [{"type": name, "num": count} for name, count in COUNTS.items()], "edges": edges},
        "feature_data": [
            {"domain": "node", "type": "paper", "name": name, "format": "numpy", "path": path}
            for name, path in (("year", "year.npy"), ("feat", "x.npy"))
        ],
        "tasks": [task],
    }
    return files | {"metadata.yaml": json.dumps(metadata)}


@pytest.mark.parametrize("files", [typed_ogb(), typed_ogb(binary=True), typed_graphbolt()])
def test_every_typed_layout_gives_the_same_graph(tmp_path, files):
    dataset = {"path": "dataset", "edge_features": "metadata.yaml" not in files}
    graph, report = read(tmp_path, files, dataset=dataset, node_types={"author": {"features": {"random": 2}}})
    data = graph.to_pyg()
    assert (report["metrics"]["node_types"], data.edge_types) == (COUNTS, list(LINKS))
    for triple, edges in LINKS.items():
        assert sorted(data[triple].edge_index.T.tolist()) == sorted(edges.T.tolist())
    assert data.num_node_features == {"author": 2, "paper": 5, "topic": 0}
    np.testing.assert_array_equal(data["paper"].x, X[:6])
    np.testing.assert_array_equal(data["paper"].y, CLASSES)
    assert np.flatnonzero(data["paper"].test_mask).tolist() == PAPERS["test"]
    if dataset["edge_features"]:
        np.testing.assert_array_equal(data["writes"].edge_attr, X[[1, 2, 0]])
    with pytest.raises(InputError, match=r"Move it to `node_types.NAME.split`"):
        read(tmp_path, files, split={"train": 1})


TYPES = {
    "nodes": [{"type": "paper", "num": 1}, {"type": "author", "num": 1}],
    "edges": [{"type": "author:writes:paper"}],
}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"raw/triplet-type-list.csv.gz": ""}, "num-node-dict.csv.gz is missing"),
        ({"raw/edge_index_dict.npz": ""}, "edge_index_dict.npz is not a whole"),
        (typed_ogb() | {"raw/triplet-type-list.csv.gz": csv([["author", "at", "venue"]])}, "does not exist"),
        (typed_ogb() | {"raw/num-node-dict.csv.gz": csv([["paper"], [5]])}, "node type 'author', and no count"),
        (typed_ogb() | {"raw/num-node-dict.csv.gz": csv([["paper"], [5], [6]])}, "one graph"),
        (graphbolt(graph=TYPES), "it lacks 'format'"),
        (graphbolt(graph={}), "it lacks 'nodes'"),
        (graphbolt(feature_data=[{"domain": "node", "name": "feat", "format": "torch", "path": "x.pt"}]), "a pickle"),
        (graphbolt() | {"test-labels.npy": [1]}, "for each id in test-seeds.npy"),
        (ogb() | {"raw/num-node-list.csv.gz": csv([100, 200])}, "one graph"),
        (ogb() | {"raw/edge.csv.gz": csv(EDGES.T[1:])}, "39,999 rows, and num-edge-list.csv.gz says 40,000"),
        (ogb() | {"raw/node-feat.csv.gz": csv(X[1:])}, "299 rows, but there are 300 nodes"),
        ({"edges.csv": "1,2\n"}, "neither an OGB folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_data_set_that_cannot_be_read_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, files)
