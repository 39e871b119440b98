"""`recommend` against every pair's score in PyG."""

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from graphs import run_stages
from ranked_graphs import RELATIONS, linked_graph
from torch_geometric.nn import GCN, SAGEConv

from outcrop.pipeline import InputError, open_store
from outcrop.stages.nn.retrieval import memory
from outcrop.stages.recommend import found_rows

DECODERS = {"undirected": "dot", "directed": "mlp", "relations": "distmult", "typed": "dot"}


class Trained:
    def __init__(self, kind, base):
        self.kind, self.graph = kind, linked_graph(kind, base)
        model = {"name": "sage" if kind == "typed" else "gcn", "layers": 1, "hidden": 6}
        train = {
            "use": "train",
            "input": "tiles",
            "task": "link",
            "model": model,
            "decoder": DECODERS[kind],
            "epochs": 1,
        }
        self.stages = self.graph.stages | {"model": train}

    def run(self, resources=None, stages=None, force=(), **keys):
        top = {"use": "recommend", "input": "tiles", "trained": "model", "to": "top.parquet", **keys}
        self.reports = run_stages(
            self.graph.folder, self.stages | (stages or {}) | {"top": top}, resources, force=force
        )
        path = self.graph.folder / top["to"]
        return (pq.read_table if path.suffix == ".parquet" else pyarrow.csv.read_csv)(path).to_pydict()

    def scores(self, relation):
        """Return that of every pair, by ingest rows."""
        state, folder = torch.load(f"{self.reports['model']['path']}/weights.pt"), self.graph.folder
        edges = torch.tensor(sorted(self.graph.both_ways("train")))[:, :2].T
        if self.kind == "typed":
            users, items = (torch.tensor(np.load(folder / f"{name}.npy")) for name in ("user", "item"))
            return (
                self._sage(state, "item__rev_buys__user", items, users, edges.flip(0))
                @ self._sage(state, "user__buys__item", users, items, edges).T
            ).numpy()
        model = GCN(4, 6, 1, 6)
        model.load_state_dict({name: each for name, each in state.items() if not name.startswith("decoder.")})
        z = model(
            torch.tensor(np.load(folder / "node.npy")), open_store(folder / "test.store")["held"].to_pyg().edge_index
        ).detach()
        if self.kind != "directed":
            return (z * (state["decoder.rel_emb"][relation] if self.kind == "relations" else 1) @ z.T).numpy()
        src, dst = (
            F.linear(z, state[f"decoder.lin_{end}.weight"], state.get(f"decoder.lin_{end}.bias"))
            for end in ("src", "dst")
        )
        return F.linear((src[:, None] + dst).relu(), state["decoder.lin_out.weight"], state["decoder.lin_out.bias"])[
            ..., 0
        ].numpy()

    @staticmethod
    def _sage(state, link, far, own, edges):
        conv, prefix = SAGEConv(4, 6), f"convs.0.{link}."
        conv.load_state_dict(
            {name.removeprefix(prefix): each for name, each in state.items() if name.startswith(prefix)}
        )
        return conv((far, own), edges).detach()

    def check(self, table, k=10, splits=("train", "val", "test"), sources=None, relation=0):
        (src_ids, dst_ids), scores, first = self.graph.ids, self.scores(relation), 0
        for src, dst, own in self.graph.both_ways(*splits):
            scores[src, dst] = -np.inf if own == relation else scores[src, dst]
        if self.graph.one_type:
            np.fill_diagonal(scores, -np.inf)
        assert list(table) == ["src", "rank", "dst", "score"]
        for src in range(len(src_ids)) if sources is None else sources:
            best = np.sort(scores[src][np.isfinite(scores[src])])[::-1][:k]
            own, first = {name: column[first : first + len(best)] for name, column in table.items()}, first + len(best)
            assert (own["src"], own["rank"]) == ([src_ids[src]] * len(best), list(range(1, len(best) + 1)))
            assert len(set(own["dst"])) == len(best)
            np.testing.assert_allclose(own["score"], best, atol=1e-5)
            np.testing.assert_allclose(scores[src, [dst_ids.index(each) for each in own["dst"]]], best, atol=1e-5)
        assert first == len(table["src"]) == self.reports["top"]["metrics"]["rows"]


@pytest.fixture
def trained(tmp_path_factory):
    return lambda kind: Trained(kind, tmp_path_factory.getbasetemp())


def test_by_default_it_lists_ten_nodes_that_are_not_known(trained):
    model = trained("undirected")
    model.check(table := model.run())
    assert table["src"].count(model.graph.ids[0][0]) < 10 == max(table["rank"])


def test_a_split_of_the_nodes_with_nothing_excluded(trained):
    model = trained("directed")
    table, split = model.run(exclude="none", nodes="val", k=99), model.graph.result.cold("split").load()
    model.check(table, 99, (), np.flatnonzero(split & 2))


def test_listed_users_come_in_ingest_order(trained):
    model = trained("typed")
    (model.graph.folder / "some.txt").write_text("".join(f"{model.graph.ids[0][row]}\n" for row in (44, 0, 7)))
    model.check(model.run(exclude="train", nodes="some.txt", k=30, to="top.csv"), 30, ["train"], [0, 7, 44])


def test_along_a_relation(trained):
    model = trained("relations")
    model.check(model.run(relation=RELATIONS[1]), relation=1)
    with pytest.raises(InputError, match="Set `relation` to one of 'knows', 'likes', 'owes'"):
        model.run()
    with pytest.raises(InputError, match="Did you mean 'likes'"):
        model.run(relation="like")


def test_on_a_gpu(trained, gpu):
    model = trained("directed")
    model.run(k=3)
    model.check(model.run({"device": "cuda", "device_memory": "8MiB"}, force=["top"], k=3), 3)
    assert 0 < model.reports["top"]["metrics"]["peak_device_bytes"] <= 8 << 20


def test_a_graph_that_was_never_split_has_all_its_edges_excluded(trained):
    model = trained("undirected")
    whole = {"all_parts": {"use": "partition", "input": "graph"}, "whole": {"use": "bcsr", "input": "all_parts"}}
    table, (ids, _) = model.run(stages=whole, input="whole", k=50), model.graph.ids
    known = {(src, dst) for src, dst, _ in model.graph.both_ways("train", "val", "test")}
    others = {(ids[src], ids[dst]) for src in range(50) for dst in range(50) if src != dst and (src, dst) not in known}
    assert sorted(zip(table["src"], table["dst"], strict=True)) == sorted(others)


def test_among_edge_types_the_labelled_one_is_split_and_the_trained_one_excluded(tmp_path):
    pairs = np.argwhere(np.add.outer(np.arange(8), np.arange(6)) % 3 == 0)
    pq.write_table(pyarrow.table([*pairs.T, pairs[:, 0] % 2], ["src", "dst", "liked"]), rated := tmp_path / "e.parquet")
    edge_types = {
        "follows": {"src_type": "user", "dst_type": "user", "edges": {"path": rated, "weight": False}},
        "rates": {"src_type": "user", "dst_type": "movie", "edges": {"path": rated, "label": "liked"}},
    }
    model = {"name": "mlp", "layers": 1, "embedding": 4}
    stages = {
        "graph": {"use": "ingest", "node_types": {"user": {}, "movie": {}}, "edge_types": edge_types},
        "held": {"use": "split_edges", "input": "graph", "val": 0, "test": 0.25},
        "model": {"use": "train", "input": "held_tiles", "task": "link", "model": model, "epochs": 0},
        "top": {"use": "recommend", "input": "graph_tiles", "trained": "model", "to": "top.parquet"},
    }
    for name in ("graph", "held"):
        stages[f"{name}_parts"] = {"use": "partition", "input": name}
        stages[f"{name}_tiles"] = {"use": "bcsr", "input": f"{name}_parts"}
    run_stages(tmp_path, stages)
    top = pq.read_table(tmp_path / "top.parquet").to_pydict()
    unrated = [(user, movie) for user in range(8) for movie in range(6) if (user + movie) % 3]
    assert sorted(zip(top["src"], top["dst"], strict=True)) == unrated


def test_a_stopped_run_goes_on(trained, monkeypatch):
    model, add = trained("undirected"), found_rows.FoundRows.add

    def stopping(found, *rows):
        add(found, *rows)
        if found.sources == 16:
            raise KeyboardInterrupt

    monkeypatch.setattr(memory, "QUERIES_PER_THREAD", 8)
    monkeypatch.setattr(found_rows.FoundRows, "add", stopping)
    with pytest.raises(KeyboardInterrupt):
        model.run({"threads": 1}, k=4)
    model.check(model.run({"threads": 1}, k=4), 4)
    assert model.reports["top"]["metrics"]["resumed_from"] == 16
    assert not list((model.graph.folder / "test.store" / "checkpoints").glob("recommend*/rows"))


def test_damaged_rows_are_found_again(tmp_path):
    found = found_rows.FoundRows(tmp_path, 0, False)
    found.add(np.array([3, 5]), np.int32([[1, 2], [4, -1]]), np.float32([[1, 0], [2, -np.inf]]))
    found.close()
    for damage, sources, rows in ((b"junk after the saved rows", 2, 3), (None, 0, 0)):
        saved = (tmp_path / "rows").read_bytes()
        (tmp_path / "rows").write_bytes(saved + damage if damage else b"x" + saved[1:])
        (found := found_rows.FoundRows(tmp_path, 0, False)).close()
        assert (found.sources, len(found.rows())) == (sources, rows)


def test_what_cannot_recommend_is_refused_before_any_work(trained):
    model = trained("undirected")
    with pytest.raises(InputError, match="Remove `relation`"):
        model.run(relation="likes")
    with pytest.raises(InputError, match="'model' labels nodes"):
        model.run(stages={"model": {"use": "train", "input": "tiles", "model": {"name": "gcn"}}})
