"""Users' models on graphs with node types or relations: PyG's numbers out of core, or a refusal."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
import typed_models
from graphs import run_stages, whole_pipeline
from looping import CLASSES, FEATURES, NODES, RELATIONS, check_loop
from torch import nn
from typed_graphs import TARGET, check_typed, ingest_keys, on_dicts, typed_graph

import outcrop
from outcrop.stages.graph.facts import EdgeType, GraphFacts
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.models import make_model
from outcrop.stages.nn.traced.attempts import trace

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types")

# The labs receive no edge, and there are as many of them as there are authors.
SIZES = {"author": 40, "paper": 64, "venue": 1, "lab": 40}
LINKS = {
    ("author", "writes", "paper"): 120,
    ("paper", "cites", "paper"): 100,
    ("paper", "in", "venue"): 30,
    ("venue", "bans", "paper"): 0,
    ("lab", "funds", "paper"): 9,
}
TABLES = {name: SIZES[name] for name in ("venue", "lab")}
WIDTHS = {"writes": 3, "cites": 1}  # of the edges' features


def graph_with_tables():
    data = typed_graph((6, 10, 0, 0), SIZES, LINKS)
    generator = torch.Generator().manual_seed(0)
    for (_, name, _), store in data.edge_items():
        store.edge_index = store.edge_index[:, store.edge_index[1].argsort(stable=True)]
        if name in WIDTHS:
            store.edge_attr = torch.randn(store.num_edges, WIDTHS[name], generator=generator)
        if name in ("writes", "funds"):
            store.edge_weight = torch.rand(store.num_edges, generator=generator)
    return data


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    return outcrop.from_pyg(data := graph_with_tables(), tmp_path_factory.mktemp("typed") / "store", parts=3), data


def arguments(data, **more):
    return {
        "metadata": [data.node_types, list(map(list, data.edge_types))],
        "tables": TABLES,
        "target": TARGET,
        "classes": CLASSES,
        **more,
    }


def steps_of(kind, args, graph, folder, target=0):
    keys = ModelKeys.model_validate({"class": f"typed_models:{kind}", "args": args}, context={"folder": folder})
    model = make_model(keys, GraphFacts(**graph.result.facts), CLASSES, 0, False, target=target)
    return Counter(type(step).__name__ for step in model.flows[False].steps)


def check(typed, kind, device="cpu", **more):
    torch.manual_seed(0)
    model = getattr(typed_models, kind)(**arguments(typed[1], **more))
    forward = (lambda model, data: model(data)[TARGET]) if kind == "Whole" else on_dicts
    return check_loop(model, *typed, epochs=2, forward=forward, device=device)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (
            "Hetero",
            {"convs": ["graph", "gat", "sage max", "gin", "median", "unfollowed", "gcn"], "aggrs": ["mean", "cat"]},
        ),
        ("Converted", {}),
        ("Converted", {"conv": "transformer"}),
        ("Attending", {"conv": "HANConv"}),
        ("Whole", {"widths": WIDTHS}),
        ("ByHand", {}),
    ],
)
def test_in_a_loop_out_of_core(typed, starved, kind, more):
    assert "\n0 activation(s) stay" in check(typed, kind, **more)


def test_on_a_gpu(typed, gpu):
    check(typed, "Hetero", "cuda", convs=["sage max", "sage"], aggrs=["max"])


def test_in_a_recipe(tmp_path, starved):
    """Weight decay also reaches those of `HGTConv`'s weights that change no result."""
    torch.manual_seed(0)
    args = arguments(data := typed_graph((6, 10, 0, 0), SIZES, LINKS), conv="HGTConv")
    check_typed(tmp_path, data, typed_models.Attending(**args), {"class": "typed_models:Attending", "args": args})


def test_init_may_have_lazy_layers_that_never_ran(tmp_path):
    data, absent = typed_graph((6, 10), {"author": 40, "paper": 64}, dict([*LINKS.items()][:2])), (TARGET, "x", TARGET)
    args = arguments(
        data, tables={}, aggrs=["sum"], metadata=[data.node_types, [*map(list, data.edge_types), [*absent]]]
    )
    model, keys = typed_models.Hetero(**args), {"class": "typed_models:Hetero", "args": args}
    model(data.x_dict, data.edge_index_dict)
    model.convs[0].convs[absent].lin_l.bias.data.fill_(torch.nan)  # PyG has not set it yet
    torch.save(model.state_dict(), tmp_path / "init.pt")
    stages = whole_pipeline(ingest_keys(tmp_path, data), keys, init="init.pt", epochs=1)
    papers = data[TARGET]
    loss = F.cross_entropy(model(data.x_dict, data.edge_index_dict)[papers.train_mask], papers.y[papers.train_mask])
    report = run_stages(tmp_path, stages, stages=["model"])["model"]
    assert report["metrics"]["loss"] == pytest.approx([loss.item()], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"num_blocks": 2}, 2),
        ({"conv": "FastRGCNConv", "aggr": "sum"}, 2),
        ({"nodes": NODES, "num_bases": 2}, 1),
    ],
)
def test_relations(hubs, starved, tmp_path, options, fused):
    torch.manual_seed(0)
    args = {"features": FEATURES, "classes": CLASSES, "relations": RELATIONS, **options}
    check_loop(typed_models.Relations(**args), *hubs, epochs=2)
    assert steps_of("Relations", args, hubs[0], tmp_path)["Relational"] == fused


def test_usual_layers_have_kernels_and_only_what_reaches_the_target_runs(typed, tmp_path):
    kinds = steps_of("Hetero", arguments(typed[1], convs=["sage", "gat"], aggrs=["sum"]), typed[0], tmp_path, 1)
    assert kinds["Spread"] + kinds["Attended"] == sum(each[2] == TARGET for each in LINKS)
    assert kinds["Computed"] == 1  # the tanh


class Stepped(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.norm = step, nn.BatchNorm1d(CLASSES)
        self.lin, self.gat = gnn.HeteroDictLinear({"paper": 10, "author": 6}, CLASSES), gnn.GATConv(CLASSES, CLASSES)

    def forward(self, x_dict, edge_index_dict):
        return self.step(self, self.lin(x_dict), {name: each for (_, name, _), each in edge_index_dict.items()})


def both_at_once(x, edges):
    rows = torch.cat([x["author"][edges["writes"][0]], x["paper"][edges["cites"][0]]])
    return gnn.MaxAggregation()(rows, torch.cat([edges["writes"][1], edges["cites"][1]]), dim_size=len(x["paper"]))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda net, x, edges: x["lab"], "`x` lacks venue, lab"),
        (lambda net, x, edges: x["author"], "no tensor with a row for each node"),
        (lambda net, x, edges: net.gat((x["author"], x["paper"]), edges["writes"]), "add_self_loops=False"),
        (lambda net, x, edges: both_at_once(x, edges), "Reduce each edge type by itself"),
        (
            lambda net, x, edges: (
                x["paper"] + net.norm(gnn.SumAggregation()(x["paper"][edges["in"][0]], edges["in"][1])).sum(0)
            ),
            "'venue', which has one node",
        ),
    ],
)
def test_refusals(typed, step, cause):
    with outcrop.Session(typed[0], device="cpu") as session, pytest.raises(outcrop.InputError, match=cause):
        session.bind(Stepped(step))("train")


def test_types_that_share_a_batch_norm_move_it_in_turn(typed):
    def step(net, x, edges):
        return {name: net.norm(x[name] * scale) for name, scale in (("author", 3), ("paper", 1))}

    model, twin = Stepped(step), Stepped(step)
    twin.load_state_dict(model.state_dict())
    with outcrop.Session(typed[0], device="cpu") as session:
        found = session.bind(model)()[TARGET]
    torch.testing.assert_close(found, on_dicts(twin, typed[1]))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_table_finds_its_type_among_those_of_its_size(typed):
    model = Stepped(lambda net, x, edges: net.conv((net.table.weight, x["paper"]), edges["funds"]))
    model.table, model.conv = nn.Embedding(SIZES["lab"], CLASSES), gnn.SAGEConv(CLASSES, CLASSES)
    with outcrop.Session(typed[0], device="cpu") as session, torch.no_grad():
        torch.testing.assert_close(session.bind(model)(), on_dicts(model, typed[1]))


def test_the_manuals_model_traces():
    page = (Path(__file__).parents[1] / "docs/own-models.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    types = GraphFacts(900, 0, name="user"), GraphFacts(70, 0, features=5, name="movie")
    links = EdgeType(0, "rates", 1, 999), EdgeType(1, "rev_rates", 0, 999)
    graph = GraphFacts(970, 1998, relations=2, node_types=types, edge_types=links)
    found = trace(names["Typed"](900, 3), graph, lambda *_: [0], False)
    assert found.stand_ins.tables == {"users.weight": 0} and found.outputs[0].form.width == 3


def test_a_loop_names_its_target(typed):
    model = Stepped(lambda net, x, edges: x)
    with outcrop.Session(typed[0], target="author", device="cpu") as session:
        found = session.bind(model)([7, 2])
    assert found["paper"] is None
    torch.testing.assert_close(found["author"], model.lin(typed[1].x_dict)["author"][[7, 2]])
    with outcrop.Session(typed[0], device="cpu") as session:
        loss = session.bind(model).mean_loss(lambda out, y: F.cross_entropy(out[TARGET], y, reduction="none"), "val")
    papers = typed[1][TARGET]
    expected = F.cross_entropy(model.lin(typed[1].x_dict)[TARGET][papers.val_mask], papers.y[papers.val_mask])
    torch.testing.assert_close(loss, expected)
    with pytest.raises(outcrop.InputError, match="no node type"):
        outcrop.Session(typed[0], target="authors")
