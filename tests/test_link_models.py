"""Encoders under `train` and `predict`, and pairs in a user's own loop, against PyG."""

import copy

import link_models
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from graphs import flat, run_stages, weights_of
from links import Held, PlainDecoder, check_trains_alike, link_graph, link_loss, link_stages, write_pairs
from torch_geometric.nn import GCN, LightGCN, RGCNConv

import outcrop
from outcrop import InputError

USERS, MOVIES, CPU = 60, 45, {"buffers": "4MiB"}
GPU = CPU | {"device": "cuda", "device_memory": "64MiB"}


@pytest.fixture(scope="module")
def ratings(tmp_path_factory):
    """Users have text ids. Movies have features, and numbers from 100."""
    folder, rng = tmp_path_factory.mktemp("ratings"), np.random.default_rng(0)
    users = np.array([f"u{at:02}" for at in range(USERS)])
    rated = {"user": users[np.arange(400) % USERS], "movie": 100 + rng.integers(MOVIES - 2, size=400)}
    pd.DataFrame(rated).to_csv(folder / "rated.csv", index=False)
    pd.DataFrame({"id": 100 + np.arange(MOVIES)}).to_csv(folder / "movies.csv", index=False)
    np.save(folder / "x.npy", rng.standard_normal((MOVIES, 5), np.float32))
    ingest = {
        "node_types": {"user": {}, "movie": {"nodes": "movies.csv", "features": "x.npy"}},
        "edge_types": {"rates": {"src_type": "user", "dst_type": "movie", "edges": "rated.csv"}},
        "undirected": True,
    }
    run_stages(folder, link_stages(ingest))
    return folder, ingest, Held.of(folder, link_stages(ingest)), users


@pytest.fixture(scope="module")
def triples(tmp_path_factory):
    ingest = link_graph(folder := tmp_path_factory.mktemp("triples"), relations=3)
    run_stages(folder, link_stages(ingest))
    return folder, ingest, Held.of(folder, link_stages(ingest))


def tiles(folder):
    return outcrop.open_store(folder / "test.store")["tiles"]


def predicted(folder, stages, resources=None, **keys):
    stage = {"use": "predict", "input": "tiles", "trained": "model", "to": "out.parquet", **keys}
    run_stages(folder, stages | {"out": stage}, resources, force=["out"])
    return pq.read_table(folder / "out.parquet").to_pydict()


def light(twin, data):
    return twin.get_embedding(data.to_homogeneous(node_attrs=[]).edge_index).split([USERS, MOVIES])


def recommender(twin, data):
    rows = twin(data.x_dict, data.edge_index_dict)
    return rows["user"], rows["movie"]


WIDTHS = {"user": 8, "movie": 8}
TYPED = {
    "lightgcn": ({"name": "lightgcn", "out": 8}, lambda: LightGCN(USERS + MOVIES, 8, 2), light, "dot"),
    "own": (
        {"class": "link_models:Recommender", "args": {"users": USERS, "widths": WIDTHS}},
        lambda: link_models.Recommender(USERS, WIDTHS),
        recommender,
        "mlp",
    ),
}


def check_typed(ratings, kind, resources):
    (folder, ingest, held, users), (keys, make, encode, name) = ratings, TYPED[kind]
    twin, decoder, negatives = make(), PlainDecoder(name, 8), held.negatives(MOVIES, 2)
    encode(twin, held.data.clone().apply(lambda x: x.float() if x.is_floating_point() else x))  # lazy weights
    table = pd.DataFrame({"movieId": 100 + negatives[:, 1], "userId": users[negatives[:, 0]]})
    table.to_csv(folder / "negatives.csv", index=False)
    stages = link_stages(ingest, model=keys, decoder=name, loss="bpr", negatives="negatives.csv")

    def loss_of(epoch):
        rows = encode(twin, held.data)
        return link_loss("bpr", decoder(*rows, held.pairs["train"]), decoder(*rows, negatives))

    # bpr gives the mlp's last bias a gradient of pure rounding, which Adam would magnify.
    steps = (
        {"epochs": 2, "optimizer": "sgd", "lr": 1} if name == "mlp" else {"epochs": 2, "optimizer": "adam", "lr": 0.01}
    )
    check_trains_alike(folder, stages, resources, twin, decoder, loss_of, **steps)
    stages["model"] |= steps | {"eval_every": 0, "init": "init.pt"}
    found = predicted(folder, stages, resources, pairs="negatives.csv", probabilities=True)
    assert list(found) == ["src", "dst", "score", "probability"]
    assert (found["src"], found["dst"]) == (table.userId.tolist(), table.movieId.tolist())
    scores = decoder(*(rows := encode(twin, held.data)), negatives).detach()[:, 0]
    np.testing.assert_allclose([found["score"], found["probability"]], [scores, scores.sigmoid()], atol=2e-5)
    return stages, rows


@pytest.mark.parametrize("kind", TYPED)
def test_a_typed_encoder_trains_and_predicts_as_in_pyg(ratings, starved, kind):
    stages, (_, movies) = check_typed(ratings, kind, CPU)
    found = predicted(ratings[0], stages, CPU, embeddings=True, target="movie")
    assert list(found) == ["id", "embedding"] and found["id"] == list(range(100, 100 + MOVIES))
    np.testing.assert_allclose(found["embedding"], movies.detach(), atol=1e-4)


def test_lightgcn_on_a_gpu(ratings, gpu):
    check_typed(ratings, "lightgcn", GPU)


def test_lightgcn_goes_on_by_id_on_a_graph_with_a_new_node(triples):
    folder, ingest, _ = triples
    (folder / "more.csv").write_text("src,dst\n500,7\n7,3\n")
    keys = {"use": "train", "task": "link", "model": {"name": "lightgcn", "hidden": 4}, "eval_every": 0}
    later = {"more": {"use": "ingest", "edges": "more.csv"}, "cut": {"use": "partition", "input": "more"}}
    later |= {"tiled": {"use": "bcsr", "input": "cut"}}
    later |= {"again": keys | {"input": "tiled", "init": {"stage": "model"}, "epochs": 0}}
    reports = run_stages(folder, link_stages(ingest) | {"model": keys | {"input": "tiles", "epochs": 1}} | later)
    first, again = (weights_of(reports[name])["embedding.weight"] for name in ("model", "again"))
    assert again.shape == (3, 4) and torch.equal(again[:2], first[[3, 7]])


def test_triples_are_scored_under_their_relations(triples):
    folder, ingest, held = triples
    stages = link_stages(ingest, model={"name": "gcn", "hidden": 8}, decoder="distmult", eval_every=0)
    state = weights_of(run_stages(folder, stages)["model"])
    relations, twin = state.pop("decoder.rel_emb"), GCN(6, 8, 2)
    twin.load_state_dict(state)
    other = stages["model"] | {"decoder": "mlp", "init": {"stage": "model"}, "epochs": 0}
    taken = weights_of(run_stages(folder, stages | {"other": other})["other"])
    torch.testing.assert_close({name: taken[name] for name in state}, state)
    rows, (src, dst, relation) = twin(held.data.x.float(), held.data.edge_index).detach(), held.pairs["test"].T
    found = predicted(folder, stages, pairs="test")
    np.testing.assert_allclose(found.pop("score"), (rows[src] * relations[relation] * rows[dst]).sum(1), atol=1e-5)
    assert found == {"src": src.tolist(), "dst": dst.tolist(), "relation": relation.tolist()}
    empty = write_pairs(folder / "none.parquet", np.empty((0, 3), int), relations=True)
    assert predicted(folder, stages, pairs=empty) == {"src": [], "dst": [], "relation": [], "score": []}
    for keys, message in [({}, "Give `pairs` a table"), ({"pairs": "test", "embeddings": True}, "of its own")]:
        with pytest.raises(outcrop.OutcropError, match=message):
            predicted(folder, stages, **keys)


def test_an_edge_task_predicts_the_users_labels(tmp_path):
    names = np.array(["bad", "fair", "good"])
    ingest = link_graph(tmp_path, label=names[np.arange(500) % 3])
    stages = link_stages(ingest, level="edge", model={"name": "gcn", "hidden": 8}, decoder="mlp", epochs=0)
    state, twin = weights_of(run_stages(tmp_path, stages)["model"]), GCN(6, 8, 2)
    twin.decoder, data = PlainDecoder("mlp", 8, 3), tiles(tmp_path).to_pyg()
    twin.load_state_dict(state)
    pairs, rows = np.random.default_rng(0).integers(120, size=(50, 3)) * [1, 1, 0], twin(data.x, data.edge_index)
    found = predicted(tmp_path, stages, pairs=write_pairs(tmp_path / "pairs.parquet", pairs), probabilities=True)
    logits = twin.decoder(rows, rows, pairs).detach()
    assert list(found) == ["src", "dst", "prediction", "logits", "probabilities"]
    np.testing.assert_allclose([found["logits"], found["probabilities"]], [logits, logits.softmax(1)], atol=1e-5)
    assert found["prediction"] == names[logits.argmax(1)].tolist()


class Relational(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relations = RGCNConv(6, 20, 3), torch.nn.Parameter(torch.randn(3, 20))

    def forward(self, x, edge_index, edge_type):
        return self.conv(x, edge_index, edge_type)


def check_loop(session, model, ours, theirs):
    """Positives and negatives are scored by a call each, so backward must run the first again."""
    net = session.bind(model)
    twin = copy.deepcopy(model).double()
    start, optimizers = flat(model.state_dict()), [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    for _ in range(2):
        losses, lists = [], (session.pairs("train"), session.negatives(count=2))
        for score, optimizer in zip((ours(net), theirs(twin)), optimizers, strict=True):
            positive, negative = (score(*each) for each in lists)
            optimizer.zero_grad()
            (loss := F.softplus(negative.view(-1, 2) - positive[:, None]).mean()).backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert (flat(model.state_dict()) - flat(twin.state_dict())).norm() <= 5e-4 * (
        flat(twin.state_dict()) - start
    ).norm()
    assert session.peak_buffer_bytes <= 4 << 20
    return net, theirs(twin)


def check_distmult(triples, resources):
    (folder, _, held), model = triples, Relational()

    def theirs(twin):
        rows = twin(held.data.x, held.data.edge_index, held.data.edge_type)
        return lambda src, dst, relation: (rows[src] * twin.relations[relation] * rows[dst]).sum(1)

    with outcrop.Session(tiles(folder), **{"device": "cpu"} | resources) as session:
        net, _ = check_loop(session, model, lambda net: lambda *pairs: net.scores(*pairs, model.relations), theirs)
        model.conv.requires_grad_(False).zero_grad()
        model.relations.grad = None
        net.scores([3], [4], [1], model.relations).sum().backward()
        expected = net([3, 4]).prod(0) * torch.tensor([[0], [1], [0]])
        torch.testing.assert_close(model.relations.grad, expected)


def test_distmult_in_a_loop(triples, starved):
    check_distmult(triples, CPU)


def test_distmult_in_a_loop_on_a_gpu(triples, gpu):
    check_distmult(triples, GPU)


def test_a_loop_on_a_typed_graph_with_no_labels(ratings):
    folder, _, held, users = ratings

    def theirs(twin):
        left, right = recommender(twin, held.data)
        return lambda src, dst: (left[np.searchsorted(users, src.astype("U3"))] * right[dst - 100]).sum(-1)

    with outcrop.Session(tiles(folder), device="cpu", **CPU) as session:
        net, plain = check_loop(session, link_models.Factors(USERS, 5), lambda net: net.scores, theirs)
        grid = users[[5, 2], None], 100 + np.arange(MOVIES)
        with torch.no_grad():
            torch.testing.assert_close(net.scores(*grid), plain(*grid).float())
        assert net.scores([], []).shape == (0,)
        for given, message in [
            (("u01", [100, 99]), "`dst` has 99, which is the id of no movie node"),
            (([100], ["u01"]), "`src` has 100"),
            ((["u01"] * 2, [100] * 3), r"shapes \(2,\) and \(3,\)"),
            ((np.full((10**6, 1), "u01"), np.full(10**6, 100)), "Score fewer pairs"),
            (("u01", 100, None, torch.ones(2, 5)), "Give `relation` too"),
            (("u01", 100, 2, torch.ones(2, 5)), "`weight` has 2 rows"),
            (("u01", 100, 0, torch.ones(2, 4)), r"shape \(relations, 5\)"),
        ]:
            with pytest.raises(InputError, match=message):
                net.scores(*given)


def test_a_loops_negatives_belong_to_their_pairs_and_are_no_edges(triples):
    folder, _, held = triples
    with outcrop.Session(tiles(folder), device="cpu") as session:
        draws = []
        for seed in (0, 0, 1):
            torch.manual_seed(seed)
            draws.append(np.stack(session.negatives("train", 3), 1))
        positives, fixed = np.stack(session.pairs(), 1), np.stack(session.negatives("test"), 1)
    assert np.array_equal(positives, held.pairs["train"])
    assert np.array_equal(*draws[:2]) and not np.array_equal(*draws[1:])
    same = draws[0] == positives.repeat(3, 0)
    assert same[:, 2].all() and (same[:, 0] != same[:, 1]).all()
    assert held.known("train").isdisjoint(map(tuple, draws[0].tolist()))
    assert len(fixed) == len(held.pairs["test"]) and held.known().isdisjoint(map(tuple, fixed.tolist()))
