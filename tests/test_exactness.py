"""Training and prediction against in-memory PyG."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from graphs import (
    TINY,
    awkward_graph,
    flat,
    public_graph,
    pyg_logits,
    pyg_model,
    run_stages,
    weights_of,
    whole_pipeline,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from outcrop.stages.graph.cpu import Cpu
from outcrop.stages.graph.randomness import stream
from outcrop.stages.train import placement, storage

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def with_our_masks(model, keys, data, epoch):
    """PyG's forward pass, with dropout masks from our generator."""

    def dropped(x, rate, layer):
        mask, rows = torch.empty_like(x), np.arange(len(x), dtype=np.int32)
        Cpu().activate(torch.ones_like(x), None, False, rate, stream(0, epoch, layer), rows, mask)
        return x * mask

    x = dropped(data.x, keys.get("input_dropout", 0), 0)
    for layer, conv in enumerate(model.convs, 1):
        x = conv(x, data.edge_index, *[data.edge_weight] * model.supports_edge_weight)
        x = dropped(x.relu(), keys.get("dropout", 0), layer) if layer < len(model.convs) else x
    return x


def check_matches_pyg(
    folder, files, keys, resources, *, parts=None, bands=None, optimizer="sgd", store="test.store", **rates
):
    """From the same weights, five epochs give PyG's losses, change in the weights, scores and logits."""
    data, rates = files.data, {"lr": 0.1, **rates}
    model = pyg_model(keys, data)
    torch.save(model.state_dict(), folder / "init.pt")
    start = flat(model.state_dict())
    steps, losses = OPTIMIZERS[optimizer](model.parameters(), **rates), []
    for epoch in range(1, 6):
        steps.zero_grad()
        dropout = keys.get("dropout") or keys.get("input_dropout")
        logits = with_our_masks(model, keys, data, epoch) if dropout else pyg_logits(model, data)
        loss = torch.nn.functional.cross_entropy(logits[data.train_mask], data.y[data.train_mask])
        loss.backward()
        steps.step()
        losses.append(loss.item())

    stages = whole_pipeline(
        files.ingest, keys, parts, bands, epochs=5, eval_every=0, init="init.pt", optimizer=optimizer, **rates
    )
    reports = run_stages(folder, stages, resources, store, force=["model", "scores"])
    metrics, weights = reports["model"]["metrics"], weights_of(reports["model"])
    np.testing.assert_allclose(metrics["loss"], losses, rtol=0, atol=1e-4)
    change = flat(model.state_dict()) - start
    assert (flat(weights) - start - change).norm() <= 5e-4 * change.norm()

    model.load_state_dict(weights)
    logits = pyg_logits(model, data).detach()
    table = pq.read_table(folder / "predictions.parquet")
    assert table["id"].to_pylist() == files.ids.tolist()
    ours = np.array(table["logits"].to_pylist())
    np.testing.assert_allclose(ours, logits, rtol=1e-4, atol=1e-4)
    assert table["prediction"].to_pylist() == ours.argmax(1).tolist()
    for split in ("val", "test"):
        mask = data[f"{split}_mask"]
        expected = pytest.approx((ours.argmax(1) == data.y.numpy())[mask].mean(), abs=1e-3) if mask.any() else None
        assert metrics[split] == expected
    if "buffers" in resources:
        assert all(report["peak_buffer_bytes"] <= 4 << 20 for report in reports.values())
    return metrics


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Preprocessing is shared between the cases of one graph and budget."""
    return tmp_path_factory.mktemp("stores")


@pytest.mark.parametrize("resources", [TINY, {}], ids=["4MiB", "default"])
@pytest.mark.parametrize("name", ["gcn", "sage"])
@pytest.mark.parametrize(("graph", "undirected"), [("cora", True), ("citeseer", True), ("amazon-photo", False)])
def test_public_graphs(tmp_path, stores, graph, undirected, name, resources):
    files, store = public_graph(graph, undirected), stores / f"{graph}{len(resources)}"
    metrics = check_matches_pyg(tmp_path, files, {"name": name, "layers": 3}, resources, parts=4, store=store)
    assert (metrics["bytes_read"] > 0) == bool(resources)


@pytest.mark.parametrize("resources", [TINY, {}], ids=["4MiB", "default"])
@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_weighted_graph_with_loops_isolated_nodes_and_a_hub(tmp_path, name, resources):
    files = awkward_graph(tmp_path, nodes=12_000, edges=40_000, features=40)
    metrics = check_matches_pyg(tmp_path, files, {"name": name, "layers": 3, "hidden": 96}, resources, parts=7, bands=3)
    assert (metrics["bytes_written"] > 0) == (metrics["bytes_read"] > 0) == bool(resources)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("decay", [{}, {"weight_decay": 0.05}])
def test_optimisers_are_torchs(tmp_path, small, optimizer, decay):
    check_matches_pyg(tmp_path, small, {"name": "gcn"}, {}, optimizer=optimizer, lr=0.01, **decay)


def test_more_nodes_than_a_narrow_column_holds(tmp_path):
    files = awkward_graph(tmp_path, nodes=70_000, edges=100_000, features=3)
    check_matches_pyg(tmp_path, files, {"name": "gcn", "hidden": 8}, {})


@pytest.fixture
def starved(monkeypatch):
    """Keep nothing and shrink the arena, so that small graphs take slabs, bands and overflows. Yields what was seen."""
    seen, settings = set(), {"arena": 0, "rows": 64}
    lay_out, residences = placement.Planner._lay_out, storage.Spilled.residences

    def small_arena(planner, schedule, kept, constants, room):
        room = planner.blocking.least_arena + settings["arena"]
        return None if kept or constants else lay_out(planner, schedule, kept, constants, room)

    def watched(spilled):
        parts = 0
        for parts, part in enumerate(residences(spilled), 1):  # noqa: B007
            yield part
        seen.add((spilled.packed, len(spilled.slabs) > 1, parts > len(spilled.slabs)))

    monkeypatch.setattr(placement.Planner, "_lay_out", small_arena)
    monkeypatch.setattr(storage.Spilled, "residences", watched)
    monkeypatch.setattr("outcrop.stages.train.blocking.MOST_ROWS", settings["rows"])
    return seen, settings


def test_every_way_through_a_spilled_source(tmp_path, small, starved):
    seen, settings = starved
    for settings["arena"] in (0, 96 << 10, 4 << 20):
        for keys in ({"name": "gcn", "dropout": 0.5}, {"name": "sage", "input_dropout": 0.2, "hidden": 300}):
            check_matches_pyg(tmp_path, small, {"layers": 3, **keys}, {}, parts=5, bands=2)
    # (packed, several slabs, several bands)
    assert seen >= {
        (True, True, True),
        (True, True, False),
        (True, False, False),
        (False, False, True),
        (False, False, False),
    }


@settings(max_examples=30)
@given(data=st.data())
def test_any_small_graph_and_model(tmp_path_factory, starved, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    folder = tmp_path_factory.mktemp("case")
    files = awkward_graph(
        folder,
        nodes=draw(7, 65, 300),
        edges=draw(0, 40, 900),
        features=draw(1, 17, 50),
        classes=draw(2, 7),
        seed=draw(1, 2, 3),
        train=draw(0.01, 0.5),
        duplicates=draw("merge", "keep"),
        dtype=draw("f2", "f4", "f8"),
    )
    keys = draw({"name": "gcn"}, {"name": "sage"}, {"name": "sage", "aggr": "sum"}) | {
        "layers": draw(1, 2, 3, 4),
        "hidden": draw(3, 17, 50),
        "dropout": draw(0, 0.5),
        "input_dropout": draw(0, 0, 0.6),
    }
    if keys.get("aggr"):  # sums over a hub grow too fast for an absolute tolerance
        keys["layers"] = 1
    starved[1]["arena"] = draw(0, 64 << 10, 1 << 20)
    check_matches_pyg(folder, files, keys, {"threads": draw(1, 3)}, parts=draw(1, 3, 90), bands=draw(1, 2, 9), lr=0.02)


@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_dropout_does_not_depend_on_budget_threads_or_parts(tmp_path, name):
    files = awkward_graph(tmp_path, nodes=6000, edges=30_000, features=30)
    keys, runs = {"name": name, "layers": 3, "hidden": 128, "dropout": 0.5, "input_dropout": 0.1}, []
    for resources, parts in [({}, 1), (TINY, 1), ({**TINY, "threads": 1}, 9), ({"buffers": "24MiB", "threads": 3}, 64)]:
        stages = whole_pipeline(files.ingest, keys, parts, epochs=5, lr=0.01, eval_every=0)
        runs.append(
            run_stages(tmp_path, stages, resources, stages=["model"], force=["model"])["model"]["metrics"]["loss"]
        )
    np.testing.assert_allclose(runs[1:], [runs[0]] * 3, rtol=0, atol=1e-4)
