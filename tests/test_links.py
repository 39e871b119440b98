"""Link and edge tasks against PyG, and their metrics against brute force."""

import itertools
import re
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import REAL
from graphs import pyg_model, run_stages, weights_of
from links import Held, PlainDecoder, check_trains_alike, link_graph, link_loss, link_stages, write_pairs
from sklearn import metrics as sk

from outcrop.pipeline import InputError
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.nn.links import negatives
from outcrop.stages.runtime.program import pairs, scans
from outcrop.stages.runtime.scan.pair_sources import NEGATIVES
from outcrop.stages.runtime.schedules import pairs as schedule

KEYS = {"name": "gcn", "hidden": 8, "out": 12}
NODES = 120


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """By relations: a folder, ingest's keys and the split."""
    found = {}
    for relations in (0, 3):
        ingest = link_graph(folder := tmp_path_factory.mktemp("links"), relations=relations, undirected=True)
        found[relations] = folder, ingest, Held.of(folder, link_stages(ingest))
    return found


@pytest.fixture
def sliced(starved, monkeypatch):
    """Keep nothing, and give the pair op its narrowest slabs, several chunks and a share for each thread."""
    monkeypatch.setattr(scans, "cut_pair_slabs", lambda rows, width, arena: pairs.cut_pair_slabs(rows, width, 0))
    monkeypatch.setattr(pairs, "MOST_CHUNK", 500)
    monkeypatch.setattr(schedule, "LEAST_SHARE", 64)


def twins(held, decoder, relations=0, outputs=1):
    """Return PyG's encoder and decoder, and a function that scores pairs with them."""
    encoder = pyg_model(KEYS, held.data, KEYS["out"])
    plain = PlainDecoder(decoder, KEYS["out"], relations or outputs, bool(relations))
    return encoder, plain, lambda pairs: plain(z := encoder(held.data.x, held.data.edge_index), z, pairs)


def check_fixed(graph, decoder, loss, resources):
    folder, ingest, held = graph
    relations = held.result.facts["pairs"]["relations"]
    fixed = held.negatives(NODES, 2)[: -7 if loss == "bce" else None]
    table = write_pairs(folder / "negatives.parquet", fixed, bool(relations))
    stages = link_stages(ingest, model=KEYS, decoder=decoder, loss=loss, negatives=table)
    *modules, score = twins(held, decoder, relations)
    check_trains_alike(
        folder, stages, resources, *modules, lambda _: link_loss(loss, score(held.pairs["train"]), score(fixed))
    )


CASES = [
    (*each, 3 * (number % 2))
    for number, each in enumerate(itertools.product(("dot", "distmult", "mlp"), ("bce", "bpr", "softmax")))
]


@pytest.mark.parametrize(("decoder", "loss", "relations"), CASES)
def test_every_decoder_and_loss_matches_pyg_out_of_core(graphs, sliced, decoder, loss, relations):
    check_fixed(graphs[relations], decoder, loss, {"threads": 2})


@pytest.mark.parametrize(("decoder", "loss", "relations"), CASES)
def test_every_decoder_and_loss_matches_pyg_on_a_gpu(graphs, gpu, sliced, decoder, loss, relations):
    if gpu:
        gpu.hasty = {"bce": None, "bpr": "kernels", "softmax": "transfers"}[loss]
    check_fixed(graphs[relations], decoder, loss, {"device": "cuda"})


def watch_draws(monkeypatch, make):
    """Call make(negatives) as `train` prepares its own, and collect the results."""
    made, drawn = [], negatives.Negatives.drawn

    def watched(self, count):
        with self.tasks.scope("watched"):
            made.append(make(drawn(self, count, placed=False)))
        vars(self).pop("_training_known")
        return drawn(self, count)

    monkeypatch.setattr(negatives.Negatives, "drawn", watched)
    return made


@pytest.mark.parametrize(("relations", "loss"), [(0, "bce"), (3, "softmax")])
@pytest.mark.parametrize("where", ["held", "sliced", "simulated", REAL])
def test_drawn_negatives_are_fresh_no_training_edges_and_the_same_anywhere(
    graphs, request, monkeypatch, relations, loss, where
):
    folder, ingest, held = graphs[relations]
    stages = link_stages(ingest, 2 + len(where), model=KEYS, decoder="mlp", loss=loss, negatives=3, seed=5)
    with monkeypatch.context() as patch:
        keys = [stream(5, epoch, NEGATIVES) for epoch in range(1, 5)]
        made = watch_draws(patch, lambda pairs: [np.concatenate([*pairs.on_host(400, key, True)]) for key in keys])
        run_stages(folder, stages | {"model": stages["model"] | {"epochs": 0}}, force=["model"])
    epochs, known = made[0], held.known("train")
    assert sorted(epochs[0][:, 0].tolist()) == sorted(held.pairs["train"].tolist())
    assert (epochs[0] != epochs[1]).any(2)[:, 1:].mean() > 0.9
    for group in np.concatenate(epochs).tolist():
        assert len({*map(tuple, group[1:])} - known) == 3 and all(src != dst for src, dst, _ in group[1:])
    moved = (epochs[0][:, 1] != epochs[0][:, 0]).mean(0)
    assert moved.tolist() == pytest.approx([0.5, 0.5, 0] if relations else [0, 1, 0], abs=0.1)

    if where in ("sliced", "simulated"):
        request.getfixturevalue(where)
    *modules, score = twins(held, "mlp", relations)

    def loss_of(epoch):
        return link_loss(loss, score(epochs[epoch - 1][:, 0]), score(epochs[epoch - 1][:, 1:].reshape(-1, 3)))

    check_trains_alike(folder, stages, {"device": "cpu" if where in ("held", "sliced") else "cuda"}, *modules, loss_of)


def final_scores(folder, held, report, decoder, relations):
    """Return the trained model's function from pairs to scores, in PyG."""
    encoder, plain, score = twins(held, decoder, relations)
    weights = weights_of(report)
    encoder.load_state_dict({name: each for name, each in weights.items() if "decoder" not in name})
    plain.load_state_dict({name.removeprefix("decoder."): each for name, each in weights.items() if "decoder" in name})
    encoder.double(), plain.double()
    return lambda pairs: score(np.array(pairs)).detach().numpy()[:, 0]


@pytest.mark.parametrize(
    ("metric", "reference"), [("roc_auc", sk.roc_auc_score), ("average_precision", sk.average_precision_score)]
)
def test_areas_are_against_as_many_fixed_non_edges(graphs, sliced, monkeypatch, metric, reference):
    (folder, ingest, held), drawn, non_edges = graphs[0], [], negatives.Negatives.non_edges

    def watched(self, split):
        drawn.append((found := non_edges(self, split)).read().astype(np.int64))
        return found

    monkeypatch.setattr(negatives.Negatives, "non_edges", watched)
    for seed in (0, 1):
        report = run_stages(folder, link_stages(ingest, 2 + seed, model=KEYS, metric=metric, seed=seed))["model"]
    score = final_scores(folder, held, report, "dot", 0)
    for split, own, again in zip(("val", "test"), drawn[:2], drawn[2:], strict=True):
        np.testing.assert_array_equal(own, again)
        assert len(own) == len(held.pairs[split]) and not {*map(tuple, own.tolist())} & held.known()
        truth = np.arange(2 * len(own)) >= len(own)
        assert report["metrics"][split] == pytest.approx(reference(truth, score([*own, *held.pairs[split]])), abs=1e-3)


def brute_force(metric, held, score, relations, split="test"):
    """Rank among all nodes. With `candidates`, recall counts each held-out pair by its own rank."""
    known, k, ranks = held.known(), int(metric.partition("@")[2] or 0), defaultdict(list)
    queries = [(pair, 1) for pair in held.pairs[split].tolist()]
    if metric.startswith(("recall", "ndcg")):
        queries = [(list(pair), 1) for pair in held.known(split)]
    elif relations:
        queries += [(pair, 0) for pair, _ in queries]
    for number, (pair, end) in enumerate(queries):
        others = [(*pair[:end], node, *pair[end + 1 :]) for node in range(NODES) if node != pair[1 - end]]
        own, *rest = score([pair, *(each for each in others if each not in known)])
        rank = 1 + (np.sum(np.array(rest) > own + 1e-12) + np.sum(np.array(rest) >= own - 1e-12)) / 2
        ranks[(pair[0], pair[2]) if metric.startswith(("recall", "ndcg")) else number].append(rank)
    value = {"m": lambda r: 1 / r, "n": lambda r: (r <= k) / np.log2(1 + r)}.get(metric[0], lambda r: r <= k)
    return np.mean([np.mean(value(np.array(each))) for each in ranks.values()])


@pytest.mark.parametrize(
    ("metric", "decoder", "relations", "candidates"),
    [
        ("mrr", "distmult", 3, None),
        ("hits@10", "mlp", 0, None),
        ("mrr", "mlp", 3, 200),
        ("hits@10", "dot", 0, NODES),
        ("recall@10", "dot", 0, NODES),
        ("ndcg@10", "distmult", 3, NODES),
    ],
)
def test_ranks_among_all_nodes_or_as_many_candidates_are_brute_forces(graphs, metric, decoder, relations, candidates):
    folder, ingest, held = graphs[relations]
    stages = link_stages(ingest, model=KEYS, metric=metric, decoder=decoder, candidates=candidates)
    metrics = (report := run_stages(folder, stages)["model"])["metrics"]
    score = final_scores(folder, held, report, decoder, relations)
    assert metrics["test"] == pytest.approx(brute_force(metric, held, score, relations), abs=1e-6)
    assert ("baseline_test" in metrics) == (not candidates)


def test_nothing_leaks_on_a_random_graph(tmp_path):
    np.save(tmp_path / "edges.npy", np.random.default_rng(0).integers(1500, size=(2, 12000)))
    keys = {"model": {"name": "gcn", "embedding": 16, "hidden": 16}, "epochs": 50, "lr": 0.05, "eval_every": 0}
    stages = link_stages({"edges": tmp_path / "edges.npy", "undirected": True}, split={"test": 0.3}, **keys)
    report = run_stages(tmp_path, stages, {"buffers": "3MiB"})["model"]
    assert report["metrics"]["loss"][-1] < 0.6, "it has learned the training edges by heart"
    assert report["metrics"]["test"] == pytest.approx(0.5, abs=0.025)


@pytest.mark.parametrize(
    ("task", "decoder", "keys", "where"),
    [
        ("multiclass", "mlp", {"class_weight": "balanced", "metric": "f1_macro"}, "simulated"),
        pytest.param("multiclass", "mlp", {}, "real", marks=pytest.mark.gpu),
        ("multiclass", "distmult", {}, "cpu"),
        ("binary", "dot", {}, "cpu"),
        ("regression", "mlp", {}, "simulated"),
        ("multilabel", "mlp", {}, "cpu"),
    ],
)
def test_edge_tasks_match_pyg(tmp_path, request, sliced, task, decoder, keys, where):
    numbers = np.random.default_rng(0).choice(3, 500, p=[0.6, 0.3, 0.1]) % (2 if task == "binary" else 3)
    labels = {"regression": 2 * numbers + 1, "multilabel": np.array(["a", "a;b", "b;c"])[numbers]}.get(task, numbers)
    stages = link_stages(
        link_graph(tmp_path, label=labels), model=KEYS, level="edge", task=task, decoder=decoder, **keys
    )
    held, outputs = Held.of(tmp_path, stages), 1 if task in ("binary", "regression") else 3
    *modules, score = twins(held, decoder, outputs=outputs)

    def labelled(split):
        pairs, stored = (held.result.raw(f"{name}_{split}").read() for name in ("labelled_pairs", "edge_targets"))
        truth = torch.tensor(stored).long()
        truth = {"regression": 2 * truth + 1, "multilabel": truth >> torch.arange(3) & 1}.get(task, truth)
        return score(pairs.astype(np.int64)), truth[:, 0] if task == "multiclass" else truth.double()

    def loss_of(_):
        logits, truth = labelled("train")
        if task == "multiclass":
            return F.cross_entropy(logits, truth, 1 / truth.bincount().double() if keys else None)
        return (F.mse_loss if task == "regression" else F.binary_cross_entropy_with_logits)(logits, truth)

    if where == "simulated":
        request.getfixturevalue(where)
    report = check_trains_alike(tmp_path, stages, {"device": "cpu" if where == "cpu" else "cuda"}, *modules, loss_of)
    logits, truth = (each.detach().numpy() for each in labelled("test"))
    expected = {
        "multiclass": lambda: sk.f1_score(truth, logits.argmax(1), average="macro" if keys else "micro"),
        "binary": lambda: sk.roc_auc_score(truth, logits),
        "regression": lambda: sk.root_mean_squared_error(truth, logits),
        "multilabel": lambda: sk.f1_score(truth, logits > 0, average="micro"),
    }
    assert report["metrics"]["test"] == pytest.approx(expected[task](), abs=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"metric": "accuracy"}, "does not score a link task. Use roc_auc, .* or ndcg@K"),
        ({"metric": "hits@0"}, "needs a whole number of at least 1 for K"),
        ({"metric": "mmr"}, "Did you mean 'mrr'"),
        ({"loss": "brp"}, "Did you mean 'bpr'"),
        ({"negatives": 0}, "negatives"),
        ({"candidates": 5}, "`candidates` is for a metric that ranks"),
        ({"task": "binary", "decoder": "mlp"}, "`decoder` is for `task: link` and `level: edge`"),
        ({"task": "binary", "level": "edge"}, "needs edges with labels"),
        ({"negatives": "reversed.parquet"}, r"lists \(\d+, \d+\), which is a training edge"),
        ({"negatives": "reversed.parquet", "loss": "bpr"}, "has 1 rows, and this `loss` needs as many"),
    ],
)
def test_keys_that_do_not_suit_are_named(graphs, keys, message):
    folder, ingest, held = graphs[0]
    write_pairs(folder / "reversed.parquet", held.pairs["train"][9:10, [1, 0, 2]])
    with pytest.raises(InputError, match=message):
        run_stages(folder, link_stages(ingest, model=KEYS, **keys))


@pytest.mark.parametrize(
    ("split", "keys", "what"),
    [
        ({}, {"metric": "mrr"}, "negatives"),
        ({"val": 0, "test": 0}, {}, "negatives"),
        ({}, {"negatives": "loops.npy"}, "non-edges for the val score"),
    ],
)
def test_a_complete_graph_is_refused(tmp_path, split, keys, what):
    np.save(tmp_path / "loops.npy", np.tile(np.arange(3), (2, 1)))
    np.save(tmp_path / "edges.npy", np.argwhere(np.triu(np.ones((12, 12)), 1)).T)
    ingest = {"edges": tmp_path / "edges.npy", "undirected": True}
    stages = link_stages(ingest, split=split, model={"name": "lightgcn"}, **keys)
    with pytest.raises(InputError, match=f"too dense to draw {what} from"):
        run_stages(tmp_path, stages)


def test_the_least_buffers_named_are_enough_to_draw_many_candidates(tmp_path):
    keys = {"model": KEYS, "epochs": 0, "metric": "mrr", "candidates": 100_000}
    stages = link_stages(link_graph(tmp_path, edges=50), split={"val": 0, "test": 0.03}, **keys)
    with pytest.raises(InputError, match="minimum of") as refusal:
        run_stages(tmp_path, stages, {"buffers": "64KiB"})
    least = max(map(int, re.findall(r"minimum of (\d+)MiB", str(refusal.value))))
    assert 0 < run_stages(tmp_path, stages, {"buffers": f"{least}MiB"})["model"]["metrics"]["test"] <= 1
