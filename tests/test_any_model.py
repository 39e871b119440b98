"""Every one of PyG's layers, and models as people write them: PyG's numbers out of core, or a refusal."""

import re

import layer_table
import model_zoo
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from graphs import awkward_graph, public, run_stages, whole_pipeline, with_sparse_features
from layer_zoo import LAYERS, LEFT_OUT
from looping import CLASSES, FEATURES, NODES, check_loop
from matching import check_matches_pyg
from model_zoo import MODELS, Stepped, Two
from torch import nn
from torch_geometric import utils
from user_models import Squashed

import outcrop
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.kernels.reference.checks import edge_names
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.models import make_model
from outcrop.stages.nn.tracing import draws

ON_A_GPU = list(MODELS)[: list(MODELS).index("other norms")]


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_does_what_the_manual_says(hubs, starved, name):
    assert layer_table.row_of(name, *hubs) in layer_table.PAGE.read_text(), "run `make docs`"


def test_nine_in_ten_of_all_layers_train():
    assert {*LAYERS, *(name for names in LEFT_OUT.values() for name in names)} == set(gnn.conv.__all__)
    assert layer_table.PAGE.read_text().count("| Refused") <= len(LAYERS) / 10


@pytest.mark.parametrize("name", MODELS)
def test_models_out_of_core(hubs, starved, name):
    torch.manual_seed(0)
    assert "\n0 activation(s) stay" in check_loop(MODELS[name](), *hubs)


@pytest.mark.parametrize("name", ON_A_GPU)
def test_models_on_a_gpu(hubs, gpu, name):
    if gpu and name in ("median", "LSTM"):
        gpu.mixing = True
    torch.manual_seed(0)
    check_loop(MODELS[name](), *hubs, epochs=2, device="cuda")


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        ("Propagated", {"features": 300, "classes": 5}),
        ("Learned", {"nodes": 200, "classes": 5}),
        ("Several", {"features": 300, "classes": 5}),
    ],
)
def test_in_a_recipe_with_sparse_features(tmp_path, kind, args):
    files = with_sparse_features(awkward_graph(tmp_path, nodes=200, edges=400), tmp_path)
    torch.manual_seed(0)
    model, keys = getattr(model_zoo, kind)(**args), {"class": f"model_zoo:{kind}", "args": args}
    check_matches_pyg(tmp_path, files, keys, {}, model=model, parts=3)


def test_a_table_takes_the_place_of_features(tmp_path, small):
    stages = whole_pipeline(small.ingest, {"class": "model_zoo:Learned", "args": {"nodes": 600, "classes": 5}}, lr=0.1)
    del stages["graph"]["features"]
    first, second = run_stages(tmp_path, stages)["model"]["metrics"]["loss"]
    assert second < first
    stages["model"]["model"] = {"class": "model_zoo:Several"}
    with pytest.raises(outcrop.InputError, match="the graph has no features"):
        run_stages(tmp_path, stages)


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GAT", "GIN"])
def test_pygs_layers_get_the_plan_of_the_named_model(tmp_path, name):
    """That is, as many aggregations and stored activations, none of which autograd has to compute again."""

    def steps(keys):
        checked = ModelKeys.model_validate(keys, context={"folder": tmp_path})
        flow = make_model(checked, GraphFacts(999, 9999, features=20), 5, 0, True).flows[True]
        return sorted((type(step).__name__, step.width, step in flow.kept) for step in flow.steps)

    heads = {"heads": 4} if name == "GAT" else {}
    args = {"in_channels": 20, "hidden_channels": 32, "num_layers": 3, "out_channels": 5, "dropout": 0.5, **heads}
    named = {"name": name.lower().removeprefix("graph"), "layers": 3, "hidden": 32, "dropout": 0.5, **heads}
    ours, theirs = steps(named), steps({"class": f"torch_geometric.nn.models:{name}", "args": args})
    assert ours == theirs if name != "GIN" else [each[0] for each in theirs].count("Spread") == 3


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.thinned, self.attending = model_zoo.Thinned(), gnn.TransformerConv(FEATURES, CLASSES, dropout=0.4)

    def forward(self, x, edge_index, edge_weight):
        x = F.alpha_dropout(x, 0.2, self.training) + torch.randn_like(x) * torch.bernoulli(x.sigmoid()) * torch.rand(
            FEATURES
        )
        kept, *_ = utils.dropout_node(edge_index, 0.2, len(x), self.training)
        return self.thinned(x, edge_index, edge_weight) + self.attending(x, kept)


def test_draws_depend_on_the_seed_and_not_on_the_partitions_or_the_budget(hubs, tmp_path, request):
    def gradients(graph, seed):
        torch.manual_seed(0)
        with outcrop.Session(graph, device="cpu") as session:
            net = session.bind(model := Noisy())
            torch.manual_seed(seed)
            F.cross_entropy(net("train"), session.labels("train")).backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    whole, other = (gradients(outcrop.from_pyg(hubs[1], tmp_path / "store", parts=1), seed) for seed in (1, 2))
    request.getfixturevalue("starved")
    torch.testing.assert_close(gradients(hubs[0], 1), whole, rtol=1e-3, atol=1e-5)
    assert (whole - other).norm() > 0.1 * whole.norm()


def test_draws_have_torchs_distributions(hubs):
    class Draws(nn.Module):
        def forward(self, x, edge_index):
            kept = utils.dropout_edge(edge_index, 0.3)[0]
            return torch.rand(len(x), 99), torch.randn(len(x), 99), utils.degree(kept[1], len(x))

    with outcrop.Session(hubs[0], device="cpu") as session:
        torch.manual_seed(0)
        uniform, normal, degrees = session.bind(Draws())()
    found = [uniform.mean(), uniform.var() * 12, normal.mean(), normal.std(), torch.corrcoef(uniform.T)[0, 1] / 10]
    np.testing.assert_allclose(found, [0.5, 1, 0, 1, 0], atol=0.03)
    assert degrees.sum() / hubs[1].num_edges == pytest.approx(0.7, abs=0.06)
    ends = torch.randint(1 << 31, (2, 99))
    assert draws.edge_names(*ends).tolist() == edge_names(*ends.numpy()).tolist()


class Multiplying(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(FEATURES, CLASSES) / 9)

    def forward(self, x, adj_t):
        return utils.spmm(adj_t, x @ self.weight)


@pytest.mark.filterwarnings("ignore:.*(CSR|[Ss]parse)")
def test_adj_t_is_a_matrix_for_a_model_that_multiplies_by_it(hubs):
    (graph, data), model = hubs, Multiplying()
    with outcrop.Session(graph, device="cpu") as session:
        found = session.bind(model)()
    matrix = utils.to_torch_csr_tensor(data.edge_index.flip(0), data.edge_weight, NODES)
    torch.testing.assert_close(found, model(data.x, matrix), rtol=1e-4, atol=1e-4)


def test_a_hidden_width_that_happens_to_be_the_number_of_nodes(hubs):
    check_loop(Stepped(lambda m, h, g: m.other(h)[:, :8], other=nn.Linear(8, NODES)), *hubs)


def test_a_sparse_embedding_gets_its_gradient_dense(hubs):
    model = Stepped(lambda m, h, g: h + m.other((g.x[:, :2] > 0).sum(1)), other=nn.Embedding(3, 8, sparse=True))
    with outcrop.Session(hubs[0], device="cpu") as session:
        session.bind(model)().sum().backward()
    (expected,) = torch.autograd.grad(model(hubs[1]).sum(), model.other.weight)
    torch.testing.assert_close(model.other.weight.grad, expected.to_dense(), rtol=1e-4, atol=1e-4)


def test_reversed_flow_over_the_types_of_mirrored_edges(tmp_path, hubs):
    """The tiles of an undirected graph serve both directions, but a mirrored edge has another type."""
    arrays = {
        "features": "x",
        "labels": "y",
        "edges": "edge_index",
        "edge_type": "edge_type",
        "edge_features": "edge_attr",
    }
    stages = whole_pipeline(
        {key: hubs[1][name] for key, name in arrays.items()} | {"undirected": True}, {"name": "gcn"}
    )
    outcrop.run({"store": tmp_path / "store", "stages": {name: stages[name] for name in ("graph", "parts", "tiles")}})
    graph, model = outcrop.open_store(tmp_path / "store")["tiles"], Stepped(_by_type_at_sources)
    with outcrop.Session(graph, device="cpu") as session:
        found = session.bind(model)()
    torch.testing.assert_close(found, model(graph.to_pyg()), rtol=1e-4, atol=1e-4)


def _by_type_at_sources(model, h, g):
    messages = (h[g.edge_index[1]] * g.edge_type[:, None] + g.edge_attr[:, :1]).sin()
    return utils.scatter(messages, g.edge_index[0], 0, len(h), "mean")


def test_weights_cannot_change_a_buffer_that_python_reads(tmp_path, small):
    keys = {"class": "model_zoo:Switched", "args": {"features": small.data.num_features, "classes": 5}}
    torch.save(model_zoo.Switched(**keys["args"]).state_dict() | {"sign": torch.zeros(())}, tmp_path / "init.pt")
    with pytest.raises(outcrop.InputError, match="other values for 'sign'"):
        run_stages(tmp_path, whole_pipeline(small.ingest, keys, init="init.pt"))


def test_a_graph_with_no_edges(tmp_path, hubs):
    data = hubs[1].edge_subgraph(torch.zeros(hubs[1].num_edges, dtype=torch.bool))
    graph = outcrop.from_pyg(data, tmp_path / "store")
    for kind in (Squashed, gnn.GATv2Conv):
        check_loop(Two(kind), graph, data)


# Each fault, what its refusal says, and the change that it advises.
FAULTS = {
    "branch": (
        lambda m, h, g: -h if h.sum() > 0 else h,
        "reads a tensor's values in Python.*torch.where",
        lambda m, h, g: torch.where(h.sum() > 0, -h, h),
    ),
    "number": (
        lambda m, h, g: h / (len(h) % 7 + 1),
        "number that Python computed.*torch.ones",
        lambda m, h, g: h / (torch.ones(h.size(0)).sum() % 7 + 1),
    ),
    "mask": (
        lambda m, h, g: h * h[h > 0].mean(),
        "shape depends on the values.*Multiply by a mask",
        lambda m, h, g: h * (h * (h > 0)).sum() / (h > 0).sum(),
    ),
    "numpy's draw": (
        lambda m, h, g: h * np.random.rand(),
        "NumPy's random numbers.*torch.rand",
        lambda m, h, g: h * (torch.rand(()) < 2),
    ),
    "undirected": (
        lambda m, h, g: m.conv(h, utils.to_undirected(g.edge_index)),
        "to_undirected.*`undirected: true`",
        lambda m, h, g: m.conv(h, g.edge_index),
    ),
    "pairs": (
        lambda m, h, g: (h @ h.T) @ h / 99,
        "each pair of nodes.*`a @ \\(b.T @ c\\)`",
        lambda m, h, g: h @ (h.T @ h) / 99,
    ),
    "pooling": (
        lambda m, h, g: h + gnn.global_max_pool(h, h.new_zeros(len(h), dtype=torch.long)),
        "`None` for `batch`",
        lambda m, h, g: h + gnn.global_max_pool(h, None),
    ),
    "a batch of one": (
        lambda m, h, g: h * utils.to_dense_batch(h, h.new_zeros(len(h), dtype=torch.long))[0].softmax(1)[0],
        r"use `x\[None\]`",
        lambda m, h, g: h * h[None].softmax(1)[0],
    ),
    "running sum": (lambda m, h, g: h.cumsum(0), "`cumsum`.*depends on the other rows", None),
    "first rows": (lambda m, h, g: h + h[:3].sum(0), "`slice`", None),
    "more rows than a probe has": (
        lambda m, h, g: h + h[:120, :1].mean(),
        "150 nodes.*torch.arange",
        lambda m, h, g: h + torch.where(torch.arange(h.size(0)) < 120, h[:, 0], 0).sum() / 120,
    ),
    "later rows": (lambda m, h, g: [h := h + 1, h[120:].zero_()][0], "150 nodes", None),
    "first edges": (lambda m, h, g: m.conv(h, g.edge_index[:, g.edge_weight > 0.2][:, :300]), "150 nodes", None),
    "batches": (
        lambda m, h, g: torch.cat([each - each.mean(0) for each in h.split(120)]),
        "all rows at once",
        lambda m, h, g: h - h.mean(0),
    ),
    "large graphs": (lambda m, h, g: -h if len(h) > 120 else h, "Keep only the path", lambda m, h, g: -h),
    "capped size": (lambda m, h, g: h / min(g.num_nodes, 120), "150 nodes", None),
    "rounded size": (lambda m, h, g: h + g.edge_index.shape[1] // 300, "150 nodes", None),
    "shuffle": (lambda m, h, g: h[torch.randperm(len(h))], "`randperm`", None),
    "median": (lambda m, h, g: h - h.median(0).values, "`median`", None),
    "ranks": (lambda m, h, g: h * (h[:, :1] > 99).cumsum(0), "`cumsum`", None),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_refusal_names_the_line_and_a_change_that_works(hubs, name):
    fault, says, mended = FAULTS[name]
    with pytest.raises(outcrop.InputError, match=says) as caught:
        check_loop(Stepped(fault), *hubs)
    assert re.search(rf"test_any_model.py, line {fault.__code__.co_firstlineno}\b", str(caught.value))
    if mended:
        check_loop(Stepped(mended), *hubs, epochs=1)


def test_ratings_tell_who_cheats_on_bitcoin_otc(tmp_path):
    edges, nodes = (
        {"path": public("bitcoin-otc") / "edges.csv.gz", "features": ["rating"]},
        public("bitcoin-otc") / "nodes.csv",
    )
    stages = whole_pipeline({"edges": edges, "nodes": nodes}, {"class": "model_zoo:Rated"}, task="binary", epochs=30)
    assert run_stages(tmp_path, stages, stages=["model"])["model"]["metrics"]["test"] >= 0.95
