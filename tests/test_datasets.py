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


TYPES = {
    "nodes": [{"type": "paper", "num": 1}, {"type": "author", "num": 1}],
    "edges": [{"type": "author:writes:paper"}],
}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"raw/triplet-type-list.csv.gz": ""}, "dataset is a heterogeneous data set"),
        ({"raw/edge_index_dict.npz": ""}, "dataset is a heterogeneous data set"),
        (graphbolt(graph=TYPES), "tiny is a heterogeneous data set .*paper, author"),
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
