"""Each kind of encoder gives PyG's rows for both ends of a pair, and PyG's gradients."""

from functools import partial
from pathlib import Path

import link_models
import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GCN, GraphSAGE, LightGCN, to_hetero
from torch_geometric.transforms import ToUndirected

import outcrop
from outcrop import from_pyg, open_store
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.disk import spill
from outcrop.pipeline.stage import InputError, Resources
from outcrop.stages.graph.facts import EdgeType, GraphFacts
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.models import make_model, trained_model
from outcrop.stages.nn.weights import initial_weights, load_weights, save_weights
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.program.row_ops import Add, Output
from outcrop.stages.runtime.scan.nodes import NodeInputs
from outcrop.stages.runtime.session import Session

HERE, USERS, MOVIES, NODES = Path(__file__).parent, 90, 70, 150


def edges(rng, sources, targets, count):
    ends = np.unique([rng.integers(sources - 3, size=count), rng.integers(targets - 3, size=count)], axis=1)
    return {"edge_index": torch.tensor(ends), "edge_weight": torch.tensor(rng.random(ends.shape[1], np.float32))}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """Each has weights and isolated nodes. The plain one is directed."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("encoders")
    rated = HeteroData({"user": {"num_nodes": USERS}, "movie": {"x": torch.randn(MOVIES, 5)}})
    rated["user", "rates", "movie"].update(edges(rng, USERS, MOVIES, 400))
    social = rated.clone()
    social["user", "knows", "user"].edge_index = edges(rng, USERS, USERS, 100)["edge_index"]
    found = {"plain": Data(torch.randn(NODES, 5), **edges(rng, NODES, NODES, 600))}
    found |= {"rated": ToUndirected()(rated), "social": ToUndirected()(social)}
    return {name: (from_pyg(data, folder / name, parts=2).result, data) for name, data in found.items()}


def build(keys, graph, decoder, seed=0, training=True):
    facts = graph if isinstance(graph, GraphFacts) else GraphFacts(**graph.facts)
    decoder = decoder and Decoder(decoder, 0, int(bool(facts.node_types)))
    keys = ModelKeys.model_validate(keys, context={"folder": HERE})
    return make_model(keys, facts, 1, seed, training, decoder=decoder)


def ends_and_gradients(model, graph, start, folder):
    """Take ½‖ends‖² as the loss. Tables get their gradient in place of their rows."""
    program, orders = Program("test", None, training=True), [each.cold("order").load() for each in node_types(graph)]
    forward = model.forward(program)
    ends = {name: program.activations[name] for name in forward.ends}
    program.results = tuple(program.add(Output((name,), f"out {name}"), 0, ends[name].width) for name in ends)
    forward.backward(*(program.add(Add((name,), f"d {name}"), 0, ends[name].width) for name in ends))

    def collected(give, domain):
        blocks = []
        give(lambda rows: blocks.append(rows.copy()))
        return torch.tensor(np.concatenate(blocks)[orders[domain].argsort()])

    resources, blocks = Resources(buffers="4MiB", device="cpu", threads=1), {name: [] for name in program.results}
    with Session(graph, resources, Budget(resources, 0), folder, print) as session:
        session.prepare(model.workload([program, *model.setup()]), NodeInputs(labelled=False))
        for name, table in model.tables.items():
            rows = np.concatenate([each.copy() for each in start.tables[name].batches(64)])
            session.fill_table(table.activation, spill(folder, rows[orders[table.domain]], 1 << 16))
        for setup in model.setup():
            session.run(setup.name, Run({}))
        run = Run(start.weights, {name: torch.zeros(shape) for name, shape in model.shapes.items()})
        run.update_rows = lambda gradient, rows: rows.copy_(gradient)
        session.run("test", run, {name: lambda rows, to=to: to.append(rows.copy()) for name, to in blocks.items()})
        tables = {
            name: collected(partial(session.read_table, each.activation), each.domain)
            for name, each in model.tables.items()
        }
    rows = [np.concatenate(blocks[f"out {name}"])[orders[each.domain].argsort()] for name, each in ends.items()]
    stacked = {key: torch.cat([tables.pop(name) for name in names]) for key, names in model.stacked.items()}
    return list(map(torch.tensor, rows)), run.gradients | tables | stacked


def end_to_end(twin, data):
    for store in data.edge_stores:
        store.edge_weight = store.get("edge_weight", torch.ones(store.num_edges))
    whole = data.to_homogeneous(node_attrs=[])
    return twin.get_embedding(whole.edge_index, whole.edge_weight).split([USERS, MOVIES])


def by_type(twin, data):
    x = data.x_dict | ({"user": twin.embedding.user.weight} if hasattr(twin, "embedding") else {})
    rows = twin(x, data.edge_index_dict)
    return rows["user"], rows["movie"]


def with_users(model, data):
    typed = to_hetero(model, data.metadata())
    typed.embedding = torch.nn.ModuleDict({"user": torch.nn.Embedding(USERS, 5)})
    return typed


def users(name, /, **args):
    return {"class": f"link_models:{name}", "args": args}, lambda data: getattr(link_models, name)(**args)


LIGHT = {"name": "lightgcn", "layers": 3, "hidden": 8}
CASES = {
    "gcn": (
        "plain",
        {"name": "gcn", "hidden": 12, "out": 8},
        lambda data: GCN(5, 12, 2, 8),
        lambda twin, data: [twin(data.x, data.edge_index, data.edge_weight)],
    ),
    "lightgcn": (
        "plain",
        LIGHT,
        lambda data: LightGCN(NODES, 8, 3),
        lambda twin, data: [twin.get_embedding(data.edge_index, data.edge_weight)],
    ),
    "PyG's own": (
        "plain",
        {"class": "torch_geometric.nn:LightGCN", "args": {"num_nodes": NODES, "embedding_dim": 8, "num_layers": 2}},
        lambda data: LightGCN(NODES, 8, 2, alpha=torch.tensor([0.5, 0.2, 0.3])),
        lambda twin, data: [twin.get_embedding(data.edge_index, data.edge_weight)],
    ),
    "encode": ("plain", *users("EncodeDecode", features=5), lambda twin, data: [twin.encode(data.x, data.edge_index)]),
    "typed lightgcn": ("social", LIGHT, lambda data: LightGCN(USERS + MOVIES, 8, 3), end_to_end),
    "typed sage": (
        "social",
        {"name": "sage", "hidden": 8, "embedding": 5},
        lambda data: with_users(GraphSAGE(5, 8, 2), data),
        by_type,
    ),
    "factors": ("rated", *users("Factors", users=USERS, width=5), by_type),
    "unequal widths": ("rated", *users("Recommender", users=USERS, widths={"user": 8, "movie": 3}), by_type),
}


@pytest.mark.parametrize(
    ("case", "decoder"),
    [
        *((case, "dot") for case in CASES if case != "unequal widths"),
        *((case, "mlp") for case in ("gcn", "unequal widths")),
    ],
)
def test_the_ends_and_gradients_are_pygs(tmp_path, graphs, case, decoder):
    name, keys, make, encode = CASES[case]
    (graph, data), twin = graphs[name], make(graphs[name][1])
    rows, model = encode(twin, data.clone()), build(keys, graph, decoder)
    torch.save(twin.state_dict(), tmp_path / "init.pt")
    start = load_weights(model, tmp_path / "init.pt")
    own = {name: start.weights[name].clone().requires_grad_() for name in model.decoder_draws}
    if decoder == "mlp":
        src, dst = (own[f"decoder.lin_{end}.weight"].T for end in ("src", "dst"))
        rows = rows[0] @ src + own["decoder.lin_src.bias"], rows[-1] @ dst
    sum(each.square().sum() / 2 for each in rows).backward()
    ends, gradients = ends_and_gradients(model, graph, start, tmp_path)
    torch.testing.assert_close(ends, list(rows), rtol=1e-4, atol=1e-5)
    for name, each in (dict(twin.named_parameters()) | own).items():
        if each.grad is not None:
            assert (gradients[name] - each.grad).norm() <= 1e-4 * each.grad.norm(), name


def test_a_loop_names_its_edge_type_among_several(graphs):
    graph, data = open_store(graphs["social"][0].store)["tiles"], graphs["social"][1]
    with pytest.raises(InputError, match="`edge_type`"):
        outcrop.Session(graph)
    with outcrop.Session(graph, edge_type="rates") as session:
        found = np.unique(np.stack(session.pairs()), axis=1)
    np.testing.assert_array_equal(found, data["rates"].edge_index)


def test_an_mlp_has_a_tower_for_each_type(graphs):
    model = build({"name": "mlp", "embedding": 7}, graphs["rated"][0], "dot")
    assert (model.shapes["lins.0.user.weight"], model.shapes["lins.0.movie.weight"]) == ((64, 7), (64, 5))


def test_a_decoder_leaves_the_encoders_first_weights_alone_and_is_rebuilt(graphs):
    graph, keys = graphs["rated"][0], {"name": "sage", "out": 8, "embedding": 4}
    plain, model = (build(keys, graph, each, seed=3) for each in ("dot", "mlp"))
    first = model.initial()
    torch.testing.assert_close({name: first.pop(name) for name in plain.initial()}, plain.initial())
    assert {name.removeprefix("decoder."): tuple(each.shape) for name, each in first.items()} == {
        **{"lin_src.weight": (8, 8), "lin_src.bias": (8,), "lin_dst.weight": (8, 8)},
        **{"lin_out.weight": (1, 8), "lin_out.bias": (1,)},
    }
    assert 0.9 < max(each.abs().max() for each in first.values()) * 8**0.5 <= 1
    assert trained_model(model.facts() | {"task": "link"}, HERE, GraphFacts(**graph.facts)).decoder == model.decoder


def test_lightgcn_is_drawn_as_in_pyg_and_loads_into_it(tmp_path, graphs):
    model, twin = build(LIGHT, graphs["social"][0], "dot"), LightGCN(USERS + MOVIES, 8, 3)
    theirs = twin.embedding.weight.detach().clone()
    save_weights(model, *initial_weights(model), path := tmp_path / "weights.pt")
    twin.load_state_dict(state := torch.load(path))
    ours = state["embedding.weight"]
    np.testing.assert_allclose(*([each.abs().max(), each.std()] for each in (ours, theirs)), rtol=0.05)
    assert len(ours.unique(dim=0)) == USERS + MOVIES
    torch.save(state | {"alpha": torch.tensor([1.0, 0, 0, 0])}, path)
    with pytest.raises(InputError, match="takes their mean"):
        load_weights(model, path)


PLAIN = GraphFacts(NODES, 600, features=5)
ONE_WAY = GraphFacts(
    USERS + MOVIES,
    400,
    node_types=[GraphFacts(USERS, 0, name="user"), GraphFacts(MOVIES, 0, name="movie", features=5)],
    edge_types=[EdgeType(0, "rates", 1, 400)],
)


@pytest.mark.parametrize(
    ("keys", "graph", "decoder", "message"),
    [
        ({"name": "gcn", "out": 8}, PLAIN, None, "`model.out` is for"),
        (LIGHT, PLAIN, None, "Set `task: link`"),
        (LIGHT, ONE_WAY, "dot", "'user' receives no edge.*`undirected: true`"),
        (users("ScoresPairs", features=5)[0], PLAIN, "dot", "`edge_label_index`.*Name only the encoder"),
        (users("ScoresEdges", features=5)[0], PLAIN, "dot", "no matrix.*Name only the encoder"),
        (users("TwoResults", features=5)[0], PLAIN, "dot", "returns 2 matrices"),
        (users("OwnDecoder", features=5, name="lin")[0], PLAIN, "dot", "'decoder.lin.bias'.*would not be trained"),
        (users("OwnDecoder", features=5, name="lin_src")[0], PLAIN, "mlp", "so does the `decoder`"),
        (users("Factors", users=USERS, width=6)[0], ONE_WAY, "distmult", "6 for user and 5 for movie"),
    ],
)
def test_what_is_no_encoder_is_refused(keys, graph, decoder, message):
    with pytest.raises(InputError, match=message):
        build(keys, graph, decoder, training=False)
