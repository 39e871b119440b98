"""Graphs with node and edge types, or with relations, on their way into a store and back out to PyG."""

from collections import defaultdict

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import zarr
from graphs import run_stages
from ingesting import ingest, write_files
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected

import outcrop
from outcrop.pipeline.stage import InputError, Resources
from outcrop.pipeline.store.store import Store
from outcrop.pipeline.store.verification import verify
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.ingest import Ingest
from outcrop.stages.io.ids.node_set import Index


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


TABLES = {
    "users.csv": "userId,age,town,label\n7,30,Ulm,a\n2,,Rom,b\n5,50,Ulm,a\n",
    "scores.csv": "userId,score\n5,0.5\n7,1.5\n",
    "ratings.csv": "stars,movieId,userId,shop\n4,2,2,x\n1,9,7,y\n5,2,5,x\n",
    "sequels.parquet": {"first": [9, 40], "second": [2, 9]},
    "tags.csv": "film,tag\n3,fun\n2,007\n",
    "none.csv": "src,dst\n",
}
TYPES = {"user": {"nodes": ["users.csv", "scores.csv"], "split": {"train": 1}}, "movie": {}, "tag": None}
LINKS = {
    "rates": link("user", "movie", {"path": "ratings.csv", "features": ["stars", "shop"]}),
    "to": link("movie", "movie", "sequels.parquet"),
    "tagged": link("movie", "tag", "tags.csv", name="to"),
    "blocks": link("user", "user", "none.csv"),
}


def test_tables_of_several_types_are_joined_encoded_and_encoded_alike_later(tmp_path):
    keys = {"node_types": TYPES, "edge_types": LINKS, "undirected": True}
    graph, report = ingest(tmp_path, TABLES, encode={}, **keys)
    data, edges = graph.to_pyg(), by_id(graph)
    ids = {"user": [7, 2, 5], "movie": [2, 3, 9, 40], "tag": ["007", "fun"]}
    assert {name: each.tolist() for name, each in graph.ids.items()} == ids
    counts = {"rates": 3, "movie__to__movie": 4, "movie__to__tag": 2, "blocks": 0, "rev_rates": 3, "rev_to": 2}
    assert report["metrics"]["edge_types"] == counts
    assert [row[:2] for row in edges["user", "rates", "movie"]] == [(7, 9), (2, 2), (5, 2)]
    assert edges["tag", "rev_to", "movie"] == [("007", 2), ("fun", 3)]
    assert list(graph.features) == list(graph.feature_names) == ["user"] and data["user"].y.tolist() == [0, 1, 0]

    alone = {"nodes": TYPES["user"]["nodes"][:], "edges": "none.csv", "split": {"train": 1}, "encode": "auto"}
    alone["nodes"][0] = {"path": "users.csv", "id": "userId"}
    untyped = ingest(tmp_path, {}, **alone)[0]
    assert graph.feature_names["user"] == untyped.feature_names and torch.equal(data["user"].x, untyped.to_pyg().x)

    write_files(tmp_path, {"few.csv": "userId,town,age\n5,Ulm,50\n", "one.csv": "userId,movie,shop,stars\n5,2,x,5\n"})
    later = {
        "node_types": {"user": {"nodes": ["few.csv", "scores.csv"]}, "movie": {}},
        "edge_types": {"rates": link("user", "movie", "one.csv")},
    }
    stages = {"graph": {"encode": "auto", **keys}, "later": {"encode": {"like": "graph"}, **later}}
    run_stages(tmp_path, {name: {"use": "ingest", **each} for name, each in stages.items()})
    graph = outcrop.open_store(tmp_path / "test.store")["later"]
    assert torch.equal(graph.to_pyg()["user"].x, data["user"].x[2:])
    assert by_id(graph)["user", "rates", "movie"] == edges["user", "rates", "movie"][2:]


def test_unknown_ids_are_settled_for_each_edge_type_and_end(tmp_path):
    files = {"a.csv": "id,x\n5,1\n1,2\n", "b.csv": "id\n2\n", "e.csv": "src,dst\n5,2\n1,5\n2,2\n"}
    types = {"a": {"nodes": {"path": "a.csv", "features": "x"}}, "b": {"nodes": "b.csv"}}
    for listed, fault in [
        ("src,dst\n5,2\n1,2\n2,2\n", "`src_type` is 'a': .*e.csv, line 4: unknown node '2'"),
        (files["e.csv"], "`dst_type` is 'b': .*e.csv, line 3: unknown node '5'"),
    ]:
        with pytest.raises(InputError, match=f"edge type 'e': its {fault}"):
            ingest(tmp_path, files | {"e.csv": listed}, node_types=types, edge_types={"e": link("a", "b", "e.csv")})
    graph, report = ingest(
        tmp_path, {}, node_types=types, edge_types={"e": link("a", "b", "e.csv")}, unknown_ids="drop"
    )
    assert (by_id(graph), report["metrics"]["dropped_edges"]) == ({("a", "e", "b"): [(5, 2)]}, 2)
    links = {"e": link("a", "b", "e.csv", unknown_ids="add"), "f": link("b", "a", "e.csv")}
    graph, _ = ingest(tmp_path, {}, node_types=types, edge_types=links, unknown_ids="drop")
    assert [each.tolist() for each in graph.ids.values()] == [[5, 1, 2], [2, 5]]
    assert graph.to_pyg()["a"].x.tolist() == [[1], [2], [0]] and by_id(graph)["b", "f", "a"] == [(2, 2), (5, 2)]


def test_matrices_between_two_types_and_features_of_each(tmp_path):
    matrix, words = sp.csr_array([[0, 2.0, 0], [3.0, 0, 0]]), sp.eye_array(2, 50, format="csr")
    files = {"m.npz": matrix, "x.npz": words, "m.mtx": "%%MatrixMarket matrix coordinate pattern general\n2 4 1\n2 3\n"}
    files["out.k"] = "% bip unweighted\n1 1\n"
    random = {"features": {"random": 4}}
    types = {"a": {"features": "x.npz"}, "b": {}, "c": random, "d": random}
    links = {"m": link("a", "b", "m.npz"), "n": link("c", "d", "m.mtx"), "k": link("c", "d", "out.k")}
    graph, report = ingest(tmp_path, files, node_types=types, edge_types=links)
    assert list(by_id(graph).values()) == [[(0, 1, 2), (1, 0, 3)], [(2, 3)], [(1, 1)]]
    assert report["metrics"]["node_types"] == {"a": 2, "b": 3, "c": 2, "d": 4}
    assert np.array_equal(graph.result.raw("features/a").read(), words.toarray())
    assert not torch.equal(*(graph.to_pyg()[name].x[0] for name in "cd"))


def test_hundreds_of_edge_types_load_each_index_once(tmp_path, monkeypatch):
    loaded, load = [], Index.__init__
    monkeypatch.setattr(Index, "__init__", lambda self, nodes: loaded.append(nodes.count) or load(self, nodes))
    files = {f"{at}.npy": np.array([[3 * at], [7 * (at % 5)]]) for at in range(200)}
    links = {f"r{at}": link(*("ab", "ba")[at % 2], f"{at}.npy") for at in range(200)}
    graph, _ = ingest(tmp_path, files, node_types={"a": {}, "b": {}}, edge_types=links, unknown_ids="drop")
    assert list(by_id(graph).values()) == [[(3 * at, 7 * (at % 5))] for at in range(200)]
    assert len(loaded) == 4  # to count unknown ids, and to sort


def test_all_that_shapes_a_typed_graph_is_in_its_key_and_pieces_are_reused(tmp_path):
    files = {"e.csv": "src,dst\n0,1\n", "x.npy": np.ones((2, 1)), "y.npy": [0, 1]}
    types = {"a": {}, "b": {"features": "x.npy", "labels": "y.npy"}}
    links = {"e": link("a", "b", "e.csv"), "f": link("a", "b", "e.csv")}

    def made(files=None, **changes):
        graph, report = ingest(tmp_path, files or {}, **({"node_types": types, "edge_types": links} | changes))
        chunks = (graph.result.path / name for name in ("edge_sources/c/0", "features/b/c/0/0"))
        return report["status"], [each.stat().st_ino for each in chunks], graph

    _, (edges, features), _ = made(files)
    assert made()[0] == "reused"
    assert made({"y.npy": [1, 0]})[:2] == ("ran", [edges, features])
    assert made(node_types=dict(reversed(types.items())))[2].to_pyg().node_types == ["b", "a"]
    assert made(edge_types=dict(reversed(links.items())))[2].to_pyg().edge_types[0][1] == "f"
    assert len(by_id(made(undirected=True)[2])) == 4
    assert len(by_id(made(undirected=True, edge_types=links | {"f": links["f"] | {"undirected": False}})[2])) == 3
    _, now, graph = made({"e.csv": "src,dst\n0,0\n"})
    assert now[1] == features and by_id(graph)["a", "e", "b"] == [(0, 0)]
    assert verify(Store(tmp_path / "test.store"))[2] == []
    assert zarr.open_group(graph.result.path, mode="r")["features"]["b"].shape == (2, 1)


def test_the_plan_and_the_census_describe_each_type(tmp_path):
    write_files(tmp_path, TABLES)
    stage = Ingest.model_validate(
        {"node_types": TYPES, "edge_types": LINKS, "undirected": True, "encode": "auto"}, context={"folder": tmp_path}
    )
    planned, counted = (
        GraphFacts(**each.facts) for each in (stage.estimate({}, 1 << 30, Resources()), stage.census(None))
    )
    assert [each.labels for each in planned.types] == ["classes", "none", "none"] and planned.guessed
    assert [planned.triple(at)[1] for at in range(planned.relations)][3:] == ["blocks", "rev_rates", "rev_to"]
    assert planned.types[0].features and planned.links[0].features == planned.links[4].features > 0
    assert [each.nodes for each in counted.types] == [3, 4, 2] and counted.nodes == 9 and not counted.guessed


ONE = {"e": link("a", "b", "e.csv")}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"edges": "e.csv"}, "`edges` belongs to one of `edge_types`"),
        ({"labels": "e.csv"}, "`labels` belongs to one of `node_types`"),
        ({"node_types": None}, "`edge_types` needs `node_types`"),
        ({"edge_types": {}}, "there are no edges"),
        ({"edge_types": {"e": link("a", "bb", "e.csv")}}, "`edge_types.e.dst_type` is 'bb'.*'b'"),
        ({"edge_types": {"e": {"src_type": "a", "edges": "e.csv"}}}, "edge_types.e.dst_type.*required"),
        ({"edge_types": {"e": link("a", "b", {"path": "e.csv", "scr": 0})}}, "unknown key 'scr'.*'src'"),
        ({"node_types": {"a": {"feature": "x"}, "b": {}}}, "unknown key 'feature'.*'features'"),
        ({"node_types": {"a": {}, "b": {}, "A": {}}}, "differ only in case"),
        ({"node_types": {"a": {}, "b": {}, "../c": {}}}, "cannot name a node type"),
        ({"node_types": {"a": {}, "b": {}, "c__d": {}}}, "cannot name a node type"),
        ({"node_types": {"a": {}, "b": {}, "c": {}}}, "node type 'c': no edge type names it"),
        ({"node_types": {"a": {"features": "gone.npy"}, "b": {}}}, "node_types.a.features.*does not exist"),
        ({"edge_types": ONE | {"f": link("a", "b", "e.csv", name="e")}}, "would both be 'a__e__b'"),
        ({"edge_types": ONE | {"rev_e": link("b", "a", "e.csv")}, "undirected": True}, "is there already"),
        ({"edge_types": {"e": link("a", "b", {"path": "e.csv", "relation": 2})}}, "for a graph with one kind of node"),
        ({"edge_types": {"e": link("a", "b", "wide.csv")}}, "edge type 'e': .*Name them in `edges.src`"),
        ({"edge_types": {"e": link("a", "b", "none.csv")}}, "node type 'a': .*A graph needs 1 to"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_the_types_is_named(tmp_path, keys, message):
    files = {"e.csv": "src,dst\n0,1\n", "none.csv": "src,dst\n", "wide.csv": "row,a,thing\n0,4,5\n1,3,5\n"}
    with pytest.raises(InputError, match=message):
        ingest(tmp_path, files, **({"node_types": {"a": {}, "b": {}}, "edge_types": ONE} | keys))


@pytest.mark.parametrize(
    ("name", "content", "relation", "names"),
    [
        ("e.tsv", "x\tlikes\ty\nx\tknows\ty\nx\tknows\ty\ny\tlikes\tz\n", 1, ["knows", "likes"]),
        ("e.csv", ":START_ID,:TYPE,:END_ID\nx,10,y\nx,9,y\nx,9.0,y\ny,10,z\n", ":TYPE", [9, 10]),
        ("e.parquet", {"r": [7.0, -1, -1, 7], "a": list("xxxy"), "b": list("yyyz")}, "r", [-1, 7]),
    ],
)
def test_relations_are_numbered_in_sorted_order_and_their_inverses_after_them(tmp_path, name, content, relation, names):
    graph, report = ingest(tmp_path, {name: content}, edges={"path": name, "relation": relation}, undirected=True)
    data, listed = graph.to_pyg(), [(0, 1, 1), (0, 1, 0), (0, 1, 0), (1, 2, 1)]
    found = sorted(zip(*data.edge_index.tolist(), data.edge_type.tolist(), strict=True))
    assert found == sorted(listed + [(dst, src, 2 + relation) for src, dst, relation in listed])
    assert (graph.relation_names, report["metrics"]["relations"]) == (names, 4)


def test_an_empty_relation_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 3, 'r': the relation is empty"):
        ingest(tmp_path, {"e.csv": "src,dst,r\n1,2,a\n2,3,\n"}, edges={"path": "e.csv", "relation": "r"})
