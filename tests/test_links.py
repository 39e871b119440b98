"""Link and edge tasks against PyG, and their metrics against brute force."""

import itertools

import numpy as np
import pytest
from graphs import pyg_model, run_stages
from links import Held, PlainDecoder, check_trains_alike, link_graph, link_loss, link_stages, write_pairs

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
@pytest.mark.parametrize("where", ["held", "sliced", "gpu"])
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

    for fixture in {"held": (), "sliced": ["sliced"], "gpu": ["simulated"]}[where]:
        request.getfixturevalue(fixture)
    *modules, score = twins(held, "mlp", relations)

    def loss_of(epoch):
        return link_loss(loss, score(epochs[epoch - 1][:, 0]), score(epochs[epoch - 1][:, 1:].reshape(-1, 3)))

    check_trains_alike(folder, stages, {"device": "cuda" if where == "gpu" else "cpu"}, *modules, loss_of)
