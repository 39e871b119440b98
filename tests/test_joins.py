"""Several tables of nodes give what pandas' left join gives; edges to unknown nodes are refused, dropped or added."""

import numpy as np
import pandas as pd
import pytest
from graphs import arrays_of, run_stages
from ingesting import edges_of, ingest
from warehouse import EDGES, by_name, mixed_frame

import outcrop
from outcrop.pipeline import InputError
from outcrop.pipeline.store import chunks

LABELS = {
    "classes": lambda rng, count: {"y": rng.choice(["cat", "dog", "eel"], count)},
    "lists": lambda rng, count: {"y": rng.choice(["a;b", "b", "c;a"], count)},
    "numbers": lambda rng, count: {"y": rng.normal(size=count).round(3), "z": rng.normal(size=count).round(3)},
}


@pytest.mark.parametrize("seed", range(6))
def test_a_join_is_pandas_left_join(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 64 << 10)
    rng, count = np.random.default_rng(seed), 3000
    frame = mixed_frame(count + 100, seed).drop(columns=["label", "email", "note"])
    frame["id"] = [frame.id, rng.permutation(count + 100) * 7, "n" + frame.id.astype(str)][seed % 3]
    labels = pd.DataFrame(
        {"id": frame.id, "split": frame.pop("split"), **list(LABELS.values())[seed // 2](rng, len(frame))}
    )
    first = frame[["id", "age", "country", "seen"]][:count]
    others = [each.sample(frac=0.8, random_state=seed) for each in (frame.drop(columns=first.columns[1:]), labels)]
    others[0].to_parquet(tmp_path / "more.parquet", index=False, row_group_size=500)
    others[1].to_csv(tmp_path / "labels.csv", index=False)
    keys = {"use": "ingest", "edges": pd.DataFrame({"src": first.id[:1], "dst": first.id[:1]}), "encode": "auto"}
    label = list(labels.columns[2:])
    stages = {
        "joined": keys
        | {"nodes": [first, tmp_path / "more.parquet", {"path": tmp_path / "labels.csv", "label": label}]},
        "merged": keys | {"nodes": {"path": first.merge(others[0], "left").merge(others[1], "left"), "label": label}},
    }
    reports = outcrop.run({"store": tmp_path / "s", "resources": {"buffers": "3MiB"}, "stages": stages})
    np.testing.assert_equal(arrays_of(reports["joined"]), arrays_of(reports["merged"]))


FIRST = EDGES | {"a.csv": "key,x\n0,1.5\n1,2.5\n2,3.5\n"}
TABLES = [{"path": "a.csv", "id": "key", "features": "x"}, {"path": "b.csv", "features": "*"}]


def test_plain_numbers_are_joined_without_an_encoding(tmp_path):
    graph, _ = ingest(tmp_path, FIRST | {"b.csv": "y,key,label\n7,2.0,b\n9,8,z\n5,0,a\n,,\n6,1,\n"}, nodes=TABLES)
    data = graph.to_pyg()
    assert (graph.feature_names, data.x.tolist(), data.y.tolist()) == (
        ["x", "y"],
        [[1.5, 5], [2.5, 6], [3.5, 7]],
        [0, -1, 1],
    )


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("key,y\n0,1\n9,1\n2,1\n0,2\n", r"b.csv, line 5: id '0' is on an earlier row too"),
        ("key,y\n0,1\n2,1\n", r"b.csv, which has no row for node 1, 'y': the feature is empty.*`encode: auto`"),
        ("key,y\n9,1\n0,1\n1,oops\n2,1\n", r"b.csv, line 4, 'y': the feature is 'oops'"),
        ("key,y\nk0,1\nk1,1\n", "no value of 'key', such as 'k0', is a node"),
        ("key,y\n", "b.csv has no rows"),
        ("key,x\n0,1\n1,1\n2,1\n", "'x' is two features"),
    ],
)
def test_a_bad_table_is_named(tmp_path, other, message):
    with pytest.raises(InputError, match=message):
        ingest(tmp_path, FIRST | {"b.csv": other}, nodes=TABLES)


def test_a_copy_of_the_label_is_no_feature(tmp_path):
    files = EDGES | {
        "a.csv": "id,x,fraud,is_test\n0,1,0,0\n1,2,1,1\n",
        "labels.csv": "id,fraud,reviewer\n0,0,a\n1,1,b\n",
    }
    labels = {"path": "labels.csv", "label": "fraud"}
    assert ingest(tmp_path, files, nodes=["a.csv", labels], labels=None, encode="auto")[0].feature_names == ["x"]
    with pytest.raises(InputError, match="'fraud' is a feature and the label"):
        ingest(tmp_path, files, nodes=[{"path": "a.csv", "features": "*"}, labels], labels=None)


def test_a_table_with_a_serial_id_and_a_key_must_say_which_names_the_node(tmp_path):
    files = EDGES | {"users.csv": "id\n0\n1\n", "marks.csv": "id,user_id,label\n0,1,a\n1,0,b\n"}
    with pytest.raises(InputError, match="'id' and 'user_id' could each name the node"):
        ingest(tmp_path, files, nodes=["users.csv", "marks.csv"])
    graph, _ = ingest(tmp_path, files, nodes=["users.csv", {"path": "marks.csv", "id": "user_id"}])
    assert graph.to_pyg().y.tolist() == [1, 0]


def test_new_labels_in_their_own_table_reuse_the_edges(tmp_path):
    files = FIRST | {"b.csv": "key,y\n0,1\n1,1\n2,1\n", "c.csv": "key,label\n0,0\n1,1\n"}
    reports = [
        ingest(tmp_path, each, nodes=[*TABLES, "c.csv"])[1] for each in (files, files | {"c.csv": "key,label\n2,5\n"})
    ]
    before, after = (arrays_of(each) for each in reports)
    assert (before["labels"].tolist(), after["labels"].tolist()) == ([0, 1, -1], [-1, -1, 0])
    assert len({(tmp_path / each["path"] / "edge_sources/c/0").stat().st_ino for each in reports}) == 1


STRAYS = {
    "edges.csv": "src,dst,w\n5,6,1\n9,5,2\n6,7,3\n7,8,4\n8,9,5\n",
    "nodes.csv": "id,label,x\n7,0,1\n5,1,2\n6,1,3\n",
}
WEIGHTED = {"path": "edges.csv", "weight": "w"}


def test_unknown_ids_are_refused_dropped_or_added(tmp_path, capsys):
    keys = {"edges": WEIGHTED, "nodes": {"path": "nodes.csv", "features": "x"}}
    graph, report = ingest(tmp_path, STRAYS, unknown_ids="drop", **keys)
    assert (edges_of(graph), report["metrics"]["dropped_edges"]) == ([(5, 6, 1), (6, 7, 3)], 3)
    assert "3 of 5 edge(s) name an unknown node, such as '9'" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"line 3: unknown node '9'.*`unknown_ids`"):
        ingest(tmp_path, STRAYS, **keys)
    graph, report = ingest(tmp_path, STRAYS, unknown_ids="add", **keys)
    data = graph.to_pyg()
    assert (graph.ids.tolist(), len(edges_of(graph)), report["metrics"]["added_nodes"]) == ([7, 5, 6, 8, 9], 5, 2)
    assert (data.x.flatten().tolist(), data.y.tolist()) == ([1, 2, 3, 0, 0], [0, 1, 1, -1, -1])


@pytest.mark.parametrize("seed", range(4))
def test_dropping_is_filtering_the_rows_first(tmp_path, seed):
    rng, spell = np.random.default_rng(seed), [int, "n{}".format][seed % 2]
    edges = pd.DataFrame({end: map(spell, rng.integers(60, size=400)) for end in ("src", "dst")}).assign(f=range(400))
    edges.loc[::37, "src"], nodes = None, pd.DataFrame({"id": map(spell, rng.permutation(60)[:50])})
    kept = edges[edges.src.isin(nodes.id) & edges.dst.isin(nodes.id)]
    nodes.to_csv(tmp_path / "nodes.csv", index=False)
    stages, name = {}, "{}.csv" if seed < 2 else "{}.parquet"
    for how, frame in (("drop", edges), ("error", kept)):
        (frame.to_csv if seed < 2 else frame.to_parquet)(tmp_path / name.format(how), index=False)
        np.save(tmp_path / f"{how}.npy", frame.f % 3)
        keys = {"edges": {"path": name.format(how), "features": "f"}, "edge_type": f"{how}.npy", "undirected": True}
        stages[how] = {"use": "ingest", "nodes": "nodes.csv", "unknown_ids": how, **keys}
    reports = run_stages(tmp_path, stages)
    np.testing.assert_equal(arrays_of(reports["drop"]), arrays_of(reports["error"]))
    assert reports["drop"]["metrics"]["dropped_edges"] == len(edges) - len(kept)


def test_added_nodes_are_joined_and_encoded_too(tmp_path):
    files = STRAYS | {"more.csv": "id,kind\n9,a\n5,b\n"}
    graph, _ = ingest(
        tmp_path, files, edges=WEIGHTED, nodes=["nodes.csv", "more.csv"], unknown_ids="add", encode="auto"
    )
    found = {name: values.tolist() for name, values in by_name(graph).items()}
    assert (found["x (missing)"], found["kind=a"]) == ([0, 0, 0, 1, 1], [0, 0, 0, 0, 1])


def test_arrays_are_extended_for_added_nodes(tmp_path):
    files = {
        "edges.csv": "src,dst\n0,1\n1,7\n",
        "features.npy": np.ones((2, 2)),
        "labels.npy": [0, 1],
        "m.npy": [True, False],
    }
    data = ingest(tmp_path, files, unknown_ids="add", split={"train": "m.npy"})[0].to_pyg()
    assert (data.x.tolist(), data.y.tolist()) == ([[1, 1], [1, 1], [0, 0]], [0, 1, -1])
    assert data.train_mask.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("edges", "how", "message"),
    [
        ("src,dst\na,b\n", "drop", "every edge names an unknown node, such as 'a'"),
        ("src,dst\n5,6\n5,1.23457E+17\n", "drop", "line 3: .*with all their digits"),
        ("src,dst\n5,6\n5,NaN\n", "add", "line 3: 'NaN' cannot be added.*`ids: text`"),
    ],
)
def test_what_unknown_ids_does_not_excuse(tmp_path, edges, how, message):
    with pytest.raises(InputError, match=message):
        ingest(tmp_path, STRAYS | {"edges.csv": edges}, unknown_ids=how)
