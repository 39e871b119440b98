"""Learned tables stream, and come out as an `nn.Embedding` does under torch's dense optimisers."""

import copy
import signal
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import table_models
import torch
import torch.nn.functional as F
import zarr
from graphs import awkward_graph, flat, pyg_logits, pyg_model, run_stages, weights_of, whole_pipeline
from matching import OPTIMIZERS, share_the_host, with_our_masks
from torch import nn
from torch_geometric.nn import GraphSAGE, to_hetero
from typed_graphs import COUNTS, TARGET, ingest_keys, typed_graph

from outcrop.pipeline.base.errors import InputError
from outcrop.stages.nn.core.state_files import load_state, save_state, saved_rows
from outcrop.stages.nn.traced import deferred
from outcrop.stages.train import checkpoints
from outcrop.stages.train.optimizer import Optimizer

NODES, WIDTH, CLASSES = 200, 40, 5
SAGE = {"name": "sage", "hidden": 48, "embedding": WIDTH}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A graph with no features, of which few rows reach a training node; and a folder whose store the tests share."""
    files = awkward_graph(folder := tmp_path_factory.mktemp("bare"), nodes=NODES, edges=300, train=0.15)
    del files.ingest["features"], files.data.x
    return folder, files


def run(bare, model, resources=None, wanted=("model",), parts=3, **keys):
    folder, files = bare
    stages = whole_pipeline(files.ingest, model, parts, **{"lr": 0.05, **keys})
    return run_stages(folder, stages, resources, stages=wanted, force=wanted if keys.get("init") else ())


def embedding_of(report, kind=""):
    return torch.from_numpy(zarr.open_array(Path(report["path"], "embedding", kind), mode="r")[...])


def check_as_torch(bare, keys, model, resources=None, epochs=4, optimizer="adam", clip=None, schedule=None, **rates):
    """With `embedding` among the keys, the model is given the rows of one more `nn.Embedding`."""
    (folder, files), rates = bare, {"lr": 0.05, **rates}
    data = files.data.clone().apply(lambda x: x.double() if x.is_floating_point() else x)
    whole = copy.copy(model)
    if "embedding" in keys:
        whole._modules = model._modules | {"embedding": nn.Embedding(NODES, WIDTH)}
    torch.save(whole.state_dict(), folder / "init.pt")
    start, steps = flat(whole.double().state_dict()), OPTIMIZERS[optimizer](whole.parameters(), **rates)
    if "embedding" in keys:
        data.x = whole.embedding.weight
    losses, best = [], (-1, None, None)
    for epoch in range(1, epochs + 1):
        steps.zero_grad()
        steps.param_groups[0]["lr"] = rates["lr"] * (1 - (epoch - 1) / epochs if schedule else 1)
        logits = with_our_masks(model.train(), keys, data, epoch) if "x" in data else pyg_logits(model, data)
        (loss := F.cross_entropy(logits[data.train_mask], data.y[data.train_mask])).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(whole.parameters(), clip) > clip
        steps.step()
        losses.append(loss.item())
        logits = pyg_logits(model.eval(), data).detach()
        if (score := (logits.argmax(1) == data.y)[data.val_mask].double().mean()) > best[0]:
            best = score, copy.deepcopy(whole.state_dict()), logits, epoch

    given = {"optimizer": optimizer, "clip_grad_norm": clip, "lr_schedule": schedule or "constant", **rates}
    reports = run(bare, keys, resources, ("model", "scores"), epochs=epochs, init="init.pt", **given)
    metrics, ours, (_, theirs, logits, kept) = reports["model"]["metrics"], weights_of(reports["model"]), best
    assert ours.keys() == model.state_dict().keys()
    ours |= {"embedding.weight": embedding_of(reports["model"])} if "embedding" in keys else {}
    np.testing.assert_allclose(metrics["loss"], losses, rtol=0, atol=1e-4)
    assert (flat(ours) - flat(theirs)).norm() <= 5e-4 * (flat(theirs) - start).norm()
    assert metrics["test"] == pytest.approx((logits.argmax(1) == data.y)[data.test_mask].double().mean())
    predicted = pq.read_table(folder / "predictions.parquet")["logits"].to_pylist()
    np.testing.assert_allclose(predicted, logits, rtol=1e-3, atol=1e-3)
    return metrics, kept


def named(bare, keys):
    return pyg_model(keys, bare[1].data.clone().update({"x": torch.zeros(NODES, WIDTH)}))


@pytest.mark.parametrize(
    ("keys", "options", "spills"),
    [
        (SAGE, {"weight_decay": 0.01}, True),
        (SAGE | {"name": "gcn", "input_dropout": 0.3}, {"optimizer": "adamw", "schedule": "linear"}, False),
        (SAGE | {"name": "gat", "layers": 1}, {"clip": 0.05}, True),
        (SAGE | {"name": "gin"}, {"optimizer": "sgd", "weight_decay": 0.1, "clip": 0.5}, False),
    ],
    ids=["sage", "gcn", "gat", "gin"],
)
def test_an_embedding_is_trained_as_in_torch(bare, request, capsys, keys, options, spills):
    seen, _ = request.getfixturevalue("starved") if spills else (None, None)
    metrics, kept = check_as_torch(bare, keys, named(bare, keys), **options)
    assert (metrics["bytes_written"] > 3 * 4 * NODES * WIDTH) if spills else not metrics["bytes_written"]
    if keys is SAGE:
        assert "4 of the 4 part(s) of learned tables spill" in capsys.readouterr().err
        assert kept < 4, "the best rows are not the last"
        assert any(in_slabs for _, in_slabs, _ in seen)


@pytest.mark.parametrize("spills", [True, False], ids=["spilled", "held"])
def test_an_embedding_on_a_gpu(bare, gpu, request, monkeypatch, spills):
    if spills:
        request.getfixturevalue("starved")
        share_the_host(monkeypatch, 48 << 10)
    check_as_torch(bare, SAGE, named(bare, SAGE), {"device": "cuda"}, epochs=3, clip=None if spills else 0.05)


@pytest.mark.parametrize(
    ("kind", "args", "options"),
    [
        ("OwnTable", {"nodes": NODES, "width": WIDTH}, {"clip": 0.01, "weight_decay": 0.01}),
        ("TableAlone", {"nodes": NODES}, {}),
        ("TakesRows", {}, {"optimizer": "sgd"}),
    ],
)
def test_tables_of_a_users_model(bare, starved, monkeypatch, kind, args, options):
    monkeypatch.setattr(deferred, "LEAST_BYTES", 4 * NODES * WIDTH)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    torch.manual_seed(0)
    model = getattr(table_models, kind)(**args, classes=CLASSES)
    keys = {"class": f"table_models:{kind}", "args": args | {"classes": CLASSES}}
    if kind == "OwnTable":
        torch.testing.assert_close(weights_of(run(bare, keys, epochs=0)["model"]), model.state_dict(), rtol=0, atol=0)
    if kind == "TakesRows":
        keys["embedding"] = WIDTH
        model(torch.zeros(NODES, WIDTH), bare[1].data.edge_index)
    metrics, _ = check_as_torch(bare, keys, model, epochs=3, **options)
    assert metrics["bytes_written"] > 4 * NODES * CLASSES


@pytest.mark.parametrize("clip", [None, 0.05])
def test_each_node_type_with_no_features_has_a_table(tmp_path, starved, clip):
    """In one layer, a topic cannot reach a paper, and the one venue does so by no edge.

    The root weights are applied as their sum, whose gradient must be handed on before it is clipped.
    """
    data, kinds = typed_graph(widths=(0, 10, 0, 0)), ("author", "venue", "topic")
    keys, rates = {"name": "sage", "layers": 1, "embedding": 8}, {"lr": 0.05, "weight_decay": 0.01}
    stages = whole_pipeline(ingest_keys(tmp_path, data), keys, 3, epochs=3, eval_every=0, init="init.pt", **rates)
    stages["model"]["clip_grad_norm"] = clip
    model = to_hetero(GraphSAGE((-1, -1), 4, 1), data.metadata())
    model.embedding = nn.ModuleDict({kind: nn.Embedding(COUNTS[kind], 8) for kind in kinds})

    def forward():
        rows = {kind: table.weight for kind, table in model.embedding.items()}
        return model(data.x_dict | rows, data.edge_index_dict)[TARGET]

    forward()
    torch.save(start := copy.deepcopy(model.state_dict()), tmp_path / "init.pt")
    steps, trained = torch.optim.Adam(model.parameters(), **rates), data[TARGET].train_mask
    for _ in range(3):
        steps.zero_grad()
        F.cross_entropy(forward()[trained], data[TARGET].y[trained]).backward()
        assert not clip or nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        steps.step()
    report = run_stages(tmp_path, stages)["model"]
    ours = weights_of(report) | {f"embedding.{kind}.weight": embedding_of(report, kind) for kind in kinds}
    torch.testing.assert_close(ours, dict(model.state_dict()), rtol=0, atol=1e-4)
    moved = [not torch.equal(ours[key], start[key]) for key in map("embedding.{}.weight".format, kinds)]
    assert moved == [True, True, False]
    predicted = pq.read_table(tmp_path / "predictions.parquet")["logits"].to_pylist()
    np.testing.assert_allclose(predicted, forward().detach(), atol=1e-3)


def test_first_rows_depend_on_the_seed_alone(bare):
    first, parted, seeded = (
        embedding_of(run(bare, SAGE, epochs=0, **keys)["model"]) for keys in ({}, {"parts": 7}, {"seed": 1})
    )
    assert torch.equal(first, parted) and (first != seeded).float().mean() > 0.99
    assert float(first.std()) == pytest.approx(0.1, rel=0.03) and abs(first.mean()) < 0.005


def test_a_stopped_run_goes_on_to_the_same_rows(bare, starved, monkeypatch, capsys):
    def outcome(report):
        return [*report["metrics"]["loss"], report["metrics"]["test"], *embedding_of(report).flatten().tolist()]

    def stopped(owner, method, call, action, error):
        calls, usual = iter(range(1, 1000)), getattr(owner, method)

        def wrapped(*arguments):
            if next(calls) == call:
                action()
            return usual(*arguments)

        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(owner, method, wrapped)
            run(bare, SAGE, {"checkpoint_seconds": 1e-9} if error is SystemExit else None, **keys)
        return sorted(path.name.split("-")[1] for path in bare[0].glob("test.store/checkpoints/*/epoch-*"))

    keys = {"epochs": 5, "seed": 3}
    # In the first of the second epoch's four blocks; and then between a checkpoint's tables and its state.
    assert (
        stopped(Optimizer, "update_rows", 5, lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt) == ["2"] * 2
    )
    assert stopped(checkpoints.State, "save", 2, exit, SystemExit) == ["3"] * 2
    assert run(bare, SAGE, **keys)["model"]["metrics"]["resumed_from"] == 3
    longer = run(bare, SAGE, **keys | {"epochs": 7})["model"]
    assert longer["metrics"]["resumed_from"] == 5 and not list(bare[0].glob("test.store/checkpoints/*"))
    found, stages = outcome(longer), whole_pipeline(bare[1].ingest, SAGE, 3, lr=0.05, **keys | {"epochs": 7})
    assert found == outcome(run_stages(bare[0], stages, stages=["model"], force=["model"])["model"])

    keys["seed"] = 4
    stopped(checkpoints.State, "save", 2, exit, SystemExit)
    next(bare[0].glob("test.store/checkpoints/*/epoch-*/*")).write_bytes(b"damage")
    assert run(bare, SAGE, **keys)["model"]["metrics"]["resumed_from"] == 0
    assert "is damaged" in capsys.readouterr().err


def test_rows_follow_ids_to_another_graph(bare):
    folder, files = bare
    nodes = pyarrow.csv.read_csv(files.ingest["nodes"])
    new = pyarrow.table({"id": ["new"], "label": [0], "split": ["train"]})
    pyarrow.csv.write_csv(pyarrow.concat_tables([new, nodes[:-2][::-1]]), folder / "other.csv")
    stages = whole_pipeline(files.ingest, SAGE, 3, lr=0.05) | {
        "other": {"use": "ingest", **files.ingest, "nodes": "other.csv"},
        "other_parts": {"use": "partition", "input": "other"},
        "other_tiles": {"use": "bcsr", "input": "other_parts"},
        "more": {"use": "train", "input": "other_tiles", "model": SAGE, "init": {"stage": "model"}, "epochs": 0},
    }
    reports = run_stages(folder, stages, stages=["more"])
    known, matched = embedding_of(reports["model"]), embedding_of(reports["more"])
    assert torch.equal(matched[1:], known[:-2].flip(0)) and 0.05 < matched[0].std() < 0.15
    stages["scores"]["input"] = "other_tiles"
    with pytest.raises(InputError, match=r"no embedding for 1 node\(s\), such as 'new'"):
        run_stages(folder, stages, stages=["scores"])


def test_an_embedding_is_for_nodes_with_no_features(tmp_path, small):
    with pytest.raises(InputError, match=r"`model\.embedding` is for nodes that have no features"):
        run_stages(tmp_path, whole_pipeline(small.ingest, SAGE))


def test_a_large_tensor_is_never_built_and_has_torchs_numbers(tmp_path, monkeypatch):
    def build():
        torch.manual_seed(0)
        model = nn.ModuleDict({name: nn.Embedding(1043, 7) for name in ("plain", "reset", "read", "part")})
        model.scaled, model["after"] = nn.Parameter(torch.randn(1043, 7) / 3), nn.Linear(3, 4)
        nn.init.xavier_uniform_(model.reset.weight)
        model.read.weight.data.numpy()[5] = 1
        model.part.weight.data[3].zero_()
        model["copied"] = copy.deepcopy(model.plain)
        return model.state_dict()

    monkeypatch.setattr(deferred, "LEAST_BYTES", 4096)
    with deferred.deferring(deferrals := deferred.Deferrals()):
        state = build()
    waiting = {name: rows for name, each in state.items() if (rows := deferrals.find(each))}
    assert waiting.keys() == {"plain.weight", "reset.weight", "scaled", "copied.weight"}
    assert not any(state[name].any() for name in waiting)
    save_state(state, waiting, path := tmp_path / "state.pt")
    torch.testing.assert_close(torch.load(path), expected := build(), rtol=0, atol=0)
    for rows in (1, 16, 1040):
        parts = [each.copy() for each in waiting["scaled"].batches(rows)]
        assert np.array_equal(np.concatenate(parts), expected["scaled"])

    torch.save(expected | {"scaled": expected["scaled"].T.contiguous().double().T}, path)
    loaded = load_state(path, ["scaled"])
    assert np.array_equal(
        np.concatenate([*saved_rows(path, "scaled", loaded.pop("scaled")).batches(100)]), expected.pop("scaled")
    )
    torch.testing.assert_close(loaded, dict(expected), rtol=0, atol=0)
