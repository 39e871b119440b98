"""The named models on typed graphs, against `to_hetero` and `RGCNConv`."""

from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from graphs import run_stages, whole_pipeline
from hypothesis import given, settings
from hypothesis import strategies as st
from matching import share_the_host
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import RGCNConv, models, to_hetero
from typed_graphs import CLASSES, COUNTS, EDGES, TARGET, check_typed, ingest_keys, typed_graph

from outcrop.pipeline.stage import InputError
from outcrop.stages.runtime import executor

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types")

RARE = {(source, f"{source}{n}", TARGET): n % 4 for n in range(6) for source in ("author", "paper")}


class Rgcn(nn.Module):
    def __init__(self, widths, relations, bases=None):
        super().__init__()
        self.convs = nn.ModuleList(RGCNConv(*pair, relations, bases) for pair in pairwise(widths))

    def forward(self, x, edge_index, edge_type):
        for number, conv in enumerate(self.convs):
            x = conv(x.relu() if number else x, edge_index, edge_type)
        return x


def as_one_type(model, data):
    whole = data.to_homogeneous(node_attrs=["x"])
    return model(whole.x, whole.edge_index, whole.edge_type)[whole.node_type == data.node_types.index(TARGET)]


def check_named(folder, data, keys, resources=None, **options):
    torch.manual_seed(0)
    keys = {"layers": 2, "hidden": 16} | keys
    if keys["name"] == "rgcn":
        widths = [data[TARGET].num_features, *[keys["hidden"]] * (keys["layers"] - 1), CLASSES]
        model = Rgcn(widths, len(data.edge_types), keys.get("bases"))
        return check_typed(folder, data, model, keys, resources, forward=as_one_type, **options)
    kind = {"sage": models.GraphSAGE, "gat": models.GAT, "gin": models.GIN, "gcn": models.GCN}[keys["name"]]
    own = {key: keys[key] for key in ("aggr", "heads") if key in keys}
    own |= {"add_self_loops": False} if kind is models.GAT else {}
    own |= {"norm": "batch_norm"} if keys.get("norm") else {}
    inputs = (-1, -1) if kind in (models.GraphSAGE, models.GAT) else data[TARGET].num_features
    model = to_hetero(kind(inputs, keys["hidden"], keys["layers"], CLASSES, **own), data.metadata(), aggr="sum")
    return check_typed(folder, data, model, keys, resources, **options)


MODELS = {
    "sage": ({"name": "sage", "layers": 3}, (6, 10, 3, 40)),
    "max": ({"name": "sage", "aggr": "max"}, (6, 10, 3, 5)),
    "gat": ({"name": "gat", "heads": 2}, (6, 10, 3, 5)),
    "gin": ({"name": "gin"}, (6,) * 4),
    "rgcn": ({"name": "rgcn", "bases": 3}, (6,) * 4),
}


@pytest.mark.parametrize("name", MODELS)
def test_out_of_core_on_both_devices(tmp_path, monkeypatch, starved, gpu, name):
    share_the_host(monkeypatch, 0)
    keys, widths = MODELS[name]
    data, rate = typed_graph(widths, edges=EDGES | RARE if name in ("sage", "rgcn") else EDGES), 0.1
    rate = 2e-3 if name == "gin" else rate
    for device in ("cpu", "cuda"):
        assert check_named(tmp_path, data, keys, {"device": device}, bands=3, lr=rate)["bytes_written"]


def test_a_gat_that_projects_both_ends_alike(tmp_path):
    data = typed_graph((6,) * 4)
    model = to_hetero(models.GAT(-1, 8, 2, CLASSES, heads=2, add_self_loops=False), data.metadata())
    check_typed(tmp_path, data, model, {"name": "gat", "hidden": 8, "heads": 2})


def test_reversed_edge_types_and_a_batch_norm(tmp_path):
    counts = COUNTS | {"venue": 3}
    ingest = ingest_keys(tmp_path, typed_graph(counts=counts), undirected=True)
    data, keys = typed_graph(counts=counts, undirected=True), {"name": "sage", "norm": "batch", "layers": 3}
    check_named(tmp_path, data, keys, ingest=ingest)


@settings(max_examples=4)
@given(st.integers(0, 1 << 30))
def test_any_small_typed_graph(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    counts = {"a": int(rng.integers(1, 200)), TARGET: int(rng.integers(64, 200)), "b": int(rng.integers(1, 4))}
    ends = [(rng.choice(list(counts)), each) for each in [*counts, *rng.choice(list(counts), 4)]]
    edges = {(str(a), f"r{n}", str(b)): int(rng.choice([0, 3, 300])) for n, (a, b) in enumerate(ends)}
    keys = {"name": str(rng.choice(["sage", "gat", "rgcn"])), "layers": int(rng.integers(1, 4))}
    data = typed_graph((5,) * 3, counts, edges, seed)
    check_named(tmp_path_factory.mktemp("typed"), data, keys, bands=int(rng.integers(1, 5)))


@pytest.mark.parametrize("keys", [{"name": "sage", "layers": 1}, {"name": "rgcn"}])
def test_a_type_that_receives_no_edge(tmp_path, keys):
    data = typed_graph((6,) * 4, edges={triple: count for triple, count in EDGES.items() if triple[2] != "author"})
    check_named(tmp_path, data, keys)
    with pytest.raises(InputError, match=r"'author' receives no edge.*undirected: true"):
        run_stages(tmp_path, whole_pipeline(ingest_keys(tmp_path, data), {"name": "sage"}))


def test_gcn_within_types_only(tmp_path):
    counts, edges = {TARGET: 90}, {(TARGET, "cites", TARGET): 200, (TARGET, "refutes", TARGET): 9}
    check_named(tmp_path, typed_graph(counts=counts, edges=edges), {"name": "gcn"})
    with pytest.raises(InputError, match=r"'writes'.* joins two\. Use sage"):
        run_stages(tmp_path, whole_pipeline(ingest_keys(tmp_path, typed_graph()), {"name": "gcn"}))


@pytest.mark.parametrize("name", ["sage", "rgcn"])
def test_rare_edge_types_share_their_passes(tmp_path, monkeypatch, name):
    programs, run = {}, executor.Executor.run

    def watched(self, name, *rest):
        programs[name] = self._plan.programs[name]
        return run(self, name, *rest)

    monkeypatch.setattr(executor.Executor, "run", watched)
    edges = {(TARGET, f"r{number}", TARGET): number % 5 for number in range(24)}
    check_named(tmp_path, typed_graph(counts={TARGET: 90}, edges=edges), {"name": name})
    assert len(programs["train"].program.edge_ops) == 4
    assert sum(len(op.inputs) for scan in programs["train"].scans for op in scan.ops) < 40


@pytest.mark.parametrize("bases", [None, 2])
def test_relations_on_one_kind_of_node(tmp_path, starved, bases):
    nodes, rng = typed_graph()[TARGET], np.random.default_rng(0)
    triples = np.unique(rng.integers([150, 150, 5], size=(600, 3)), axis=0)
    assert (triples[:, 0] == triples[:, 1]).any()
    (tmp_path / "edges.csv").write_text("src,dst,kind\n" + "".join(f"{a},{b},k{r}\n" for a, b, r in triples))
    ingest = ingest_keys(tmp_path, typed_graph())["node_types"][TARGET]
    ingest |= {"edges": {"path": "edges.csv", "relation": "kind"}, "undirected": True}
    both = torch.tensor(np.vstack([triples, triples[:, [1, 0, 2]] + [0, 0, 5]]).T)
    data, keys = Data(**nodes, edge_index=both[:2], edge_type=both[2]), {"name": "rgcn", "hidden": 8, "bases": bases}

    def forward(model, data):
        return model(data.x, data.edge_index, data.edge_type)

    check_typed(tmp_path, data, Rgcn([10, 8, CLASSES], 10, bases), keys, ingest=ingest, forward=forward)

    (tmp_path / "other.csv").write_text((tmp_path / "edges.csv").read_text().replace("k0", "z"))
    stages = whole_pipeline(ingest, keys)
    stages |= {
        "other": stages["graph"] | {"edges": {"path": "other.csv", "relation": "kind"}},
        "other_parts": {"use": "partition", "input": "other"},
        "other_tiles": {"use": "bcsr", "input": "other_parts"},
    }
    with pytest.raises(InputError, match=r"relations that 'model' was trained on: it lacks k0"):
        run_stages(tmp_path, stages | {"scores": stages["scores"] | {"input": "other_tiles"}})


@pytest.mark.parametrize(
    ("widths", "train", "message"),
    [
        ((6, 10, 3, 5), {"model": {"name": "gin"}}, "widths differ: author 6, paper 10"),
        ((6, 10, 0, 5), {"model": {"name": "sage"}}, "'venue' has no features.*embedding"),
        ((6, 10, 3, 5), {"model": {"name": "sage"}, "target": "papers"}, "no node type.*paper"),
        ((6, 10, 3, 5), {"model": {"name": "sage"}, "target": "author"}, "'author' has no labels"),
    ],
)
def test_refusals(tmp_path, widths, train, message):
    with pytest.raises(InputError, match=message):
        run_stages(tmp_path, whole_pipeline(ingest_keys(tmp_path, typed_graph(widths)), **train))


def test_dropout_and_other_tasks_do_not_depend_on_the_partition(tmp_path):
    data = typed_graph()
    data["author"].update(
        {key: data[TARGET][key].repeat(2)[:230] for key in data[TARGET] if key != "x" and "num" not in key}
    )
    data["author"].y %= 2
    np.save(tmp_path / "some.npy", [229, 3])
    keys, found = {"name": "gat", "hidden": 8, "dropout": 0.3, "input_dropout": 0.1}, []
    for parts in (1, 6):
        stages = whole_pipeline(ingest_keys(tmp_path, data), keys, parts, parts, task="binary", target="author")
        stages["scores"] |= {"nodes": "some.npy", "embeddings": True}
        metrics, table = (
            run_stages(tmp_path, stages)["model"]["metrics"],
            pq.read_table(tmp_path / "predictions.parquet"),
        )
        assert table["id"].to_pylist() == [3, 229]
        found.append([*metrics["loss"], metrics["val"], *np.ravel(table["embedding"].to_pylist())])
    np.testing.assert_allclose(*found, atol=1e-4)
    del stages["model"]["target"]
    with pytest.raises(InputError, match="author and paper have labels"):
        run_stages(tmp_path, stages)


def test_a_type_with_no_node(tmp_path):
    ingest, keys = ingest_keys(tmp_path, typed_graph((6,) * 4)), {"name": "sage", "embedding": 6}
    np.save(tmp_path / "none.npy", np.empty((2, 0), int))
    ingest["node_types"]["ghost"], ingest["undirected"] = {}, True
    ingest["edge_types"]["haunts"] = {"src_type": "ghost", "dst_type": TARGET, "edges": "none.npy"}
    with pytest.raises(InputError, match="ghost"):
        run_stages(tmp_path, whole_pipeline(ingest, keys))
