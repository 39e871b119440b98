"""`split_edges`, against plain sets of edges."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from graphs import run_stages
from ingesting import write_files

from outcrop.pipeline import open_store

NODES = 14


def random_rows(seed, count=120):
    """Few nodes, so that repeats, reverses and loops are common."""
    rng = np.random.default_rng(seed)
    columns = {name: rng.integers(NODES, size=count) for name in ("src", "dst")}
    return columns | {"r": rng.integers(3, size=count), "w": 1.0 + rng.permutation(count), "f": rng.random(count)}


def split(folder, files, ingest, **keys):
    """Return the whole graph, the split one, the table's rows and the metrics."""
    for name, columns in files.items():
        pq.write_table(pa.table(columns), folder / name) if isinstance(columns, dict) else write_files(
            folder, {name: columns}
        )
    stages = {
        "graph": {"use": "ingest", **ingest},
        "held": {"use": "split_edges", "input": "graph", "to": "pairs.parquet", **keys},
    }
    metrics = run_stages(folder, stages)["held"]["metrics"]
    store = open_store(folder / "test.store")
    return store["graph"], store["held"], pq.read_table(folder / "pairs.parquet").to_pylist(), metrics


def edges(graph):
    """Return (src, dst, type, weight, features) for each stored edge, by ids, and in order within a type."""
    data, found = graph.to_pyg(), []
    for store in data.edge_stores:
        source, name, target = store._key or (None, None, None)
        ids = [graph.ids[end] if name else graph.ids for end in (source, target)]
        ends = [own[rows].tolist() for own, rows in zip(ids, store.edge_index.numpy(), strict=True)]
        values = [
            store[key].tolist() if key in store else [name] * len(ends[0])
            for key in ("edge_type", "edge_weight", "edge_attr")
        ]
        found += zip(*ends, values[0], *(map(str, each) for each in values[1:]), strict=True)
    return found


def table(**keys):
    return {"path": "edges.parquet", "src": "src", "dst": "dst", **keys}


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("keys", [{}, {"weight": "w", "features": "f"}, {"relation": "r"}])
def test_no_held_out_pair_is_a_message(tmp_path, keys, undirected):
    rows = random_rows(len(keys) + undirected)
    ingest = {"edges": table(**keys), "undirected": undirected}
    whole, held, listed, metrics = split(tmp_path, {"edges.parquet": rows}, ingest, val=0.2, test=0.3)
    relations = rows["r"] if "relation" in keys else 0 * rows["r"]
    splits = {(frozenset((each["src"], each["dst"])), each.get("relation", 0)): each["split"] for each in listed}
    assert edges(held) == [each for each in edges(whole) if splits[frozenset(each[:2]), (each[2] or 0) % 3] == "train"]
    ends = frozenset if undirected and "relation" not in keys else tuple
    wanted = {(ends(pair), r) for *pair, r in zip(rows["src"], rows["dst"], relations, strict=True)}
    assert Counter((ends((each["src"], each["dst"])), each.get("relation", 0)) for each in listed) == Counter(wanted)
    for name, share in (("val", 0.2), ("test", 0.3)):
        assert abs(metrics[name] - share * len(wanted)) <= 1.5
        assert held.pairs(name)["src"].tolist() == [each["src"] for each in listed if each["split"] == name]


def test_types(tmp_path):
    rows = random_rows(0)
    link = {"src_type": "u", "dst_type": "m", "edges": table(features="f")}
    back = {"src_type": "m", "dst_type": "u", "edges": table(src="dst", dst="src")}
    for number, types in enumerate([{"rates": link | {"undirected": True}}, {"rates": link, "rev_rates": back}]):
        ingest = {"node_types": {"u": {}, "m": {}}, "edge_types": types}
        whole, held, listed, _ = split(tmp_path, {"edges.parquet": rows}, ingest, seed=number)
        train = {(each["src"], each["dst"]) for each in listed if each["split"] == "train"}
        assert len(train) < len(listed)
        assert edges(held) == [e for e in edges(whole) if (e[:2] if e[2] == "rates" else e[1::-1]) in train]
