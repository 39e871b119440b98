"""`compress` against its definition, worked out in SciPy and torch, and training on what it stores."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numcodecs
import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
import zarr
from graphs import ROOT, TINY, Files, arrays_of, awkward_graph, public, public_graph, pyg_model, run_stages, weights_of
from ingesting import write_files
from matching import check_matches_pyg
from sklearn.metrics import f1_score, roc_auc_score
from zarr.codecs import BloscCodec

from outcrop.pipeline import InputError, open_store
from outcrop.pipeline.store import arrays, chunks
from outcrop.pipeline.store.result import Result
from outcrop.stages.compress import agreement
from outcrop.stages.graph.codes import ProductCodes
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.models import make_model
from outcrop.stages.runtime.program.scans import compile_program
from outcrop.stages.train import Train


def compressing(ingest, **keys):
    return {"graph": {"use": "ingest", **ingest}, "small": {"use": "compress", "input": "graph", **keys}}


def training(stages, model, **keys):
    return stages | {
        "parts": {"use": "partition", "input": "small", "parts": 3},
        "tiles": {"use": "bcsr", "input": "parts", "bands": 2},
        "model": {"use": "train", "input": "tiles", "model": model, "epochs": 3, "eval_every": 0, **keys},
        "scores": {"use": "predict", "input": "tiles", "trained": "model", "to": "predictions.parquet"},
    }


def opened(folder):
    store = open_store(folder / "test.store")
    return store["graph"], store["small"]


def membership(small):
    return sp.csr_array((np.ones(len(small.groups)), (np.arange(len(small.groups)), small.groups)))


def unweighted(files, **keys):
    return files.ingest | {"edges": files.ingest["edges"]["path"], **keys}


@pytest.mark.parametrize(("weighted", "undirected"), [(True, False), (False, True), (False, False), (True, True)])
def test_groups_edges_and_codes_are_as_defined(tmp_path, weighted, undirected):
    files = awkward_graph(tmp_path, features=13)
    keys = (files.ingest if weighted else unweighted(files)) | {"undirected": undirected}
    report = run_stages(tmp_path, compressing(keys, ratio=1, merge=0.3))["small"]
    (graph, small), arrays, metrics = opened(tmp_path), arrays_of(report), report["metrics"]
    members, matrix = membership(small), graph.to_scipy()
    assert members.shape == (600, 180) and (members.sum(0) == arrays["sizes"]).all()
    assert small.ids.tolist() == graph.ids[members.argmax(0)].tolist()
    np.testing.assert_allclose(small.to_scipy().toarray(), (members.T @ matrix @ members).toarray(), rtol=1e-6)
    assert arrays["edge_weights"].dtype == (np.float32 if weighted else np.uint16)
    looped = np.zeros(600)
    looped[(entries := matrix.tocoo()).row[entries.row == entries.col]] = 1
    assert (arrays["loops"] == members.T @ (1 - looped)).all()

    means = np.float32(members.T @ np.float64(graph.features.compute()) / arrays["sizes"][:, None])
    codec = ProductCodes.stored(Result(Path(report["path"])))
    decoded = codec.decode(codec.encode(means))
    assert (decoded == arrays["features"]).all() and (decoded == small.features.compute()).all()
    error = np.square(decoded - means).sum() / np.square(means).sum()
    assert metrics["quantization_error"] == pytest.approx(error, rel=1e-4) and error < 0.02

    data, group = files.data, small.groups
    known = np.flatnonzero(data.train_mask)
    counts = sp.csr_array((np.ones(len(known)), (group[known], data.y.numpy()[known]))).toarray()
    shared = counts[counts.sum(1) > 1]
    assert metrics["purity"] == pytest.approx(shared.max(1).sum() / shared.sum())


def test_the_arrays_do_not_depend_on_libraries(tmp_path, monkeypatch):
    stages = compressing({}, ratio=25)
    stages["graph"] = {"use": "generate", "nodes": 3000, "edges": 40_000, "features": 48}

    def arrays_in(store):
        run_stages(tmp_path, stages, None, store)
        small = open_store(tmp_path / store)["small"]
        return [small.groups, small.features.compute(), small.to_scipy().toarray()]

    expected, einsum = arrays_in("usual.store"), np.einsum
    monkeypatch.setattr(arrays, "BloscCodec", lambda **keys: BloscCodec(**keys | {"cname": "lz4"}))
    # Sums of whole numbers are exact in any order. Others are not.
    monkeypatch.setattr(np, "einsum", lambda *given: np.where((sums := einsum(*given)) % 1, sums * 1.001, sums))
    np.testing.assert_equal(arrays_in("other.store"), expected)


@pytest.mark.parametrize("keys", [{}, {"ratio": 25}, {"ratio": 2, "merge": 1}, {"ratio": 12, "merge": 0.3}])
def test_the_ratio_is_met_and_is_that_of_the_bytes_on_disk(tmp_path, keys):
    stages = compressing({}, **keys)
    stages["graph"] = {"use": "generate", "nodes": 5000, "edges": 40_000, "features": 48, "undirected": True}
    reports = run_stages(tmp_path, stages)
    metrics, edges, folders = reports["small"]["metrics"], reports["graph"]["metrics"]["edges"], {}
    for name in ("graph", "small"):
        folders |= {path.name: path for path in Path(reports[name]["path"]).iterdir() if path.is_dir()}
    read = [path for name, path in folders.items() if name not in ("ids", "labels", "classes", "split")]
    size = sum(file.stat().st_size for path in read for file in path.glob("c/**/*") if file.is_file())
    size += len(json.loads((folders["features"] / "zarr.json").read_text())["codecs"][0]["configuration"]["codebook"])
    assert metrics["ratio"] == pytest.approx(4 * (5000 * 48 + edges + 5001) / size)
    assert metrics["ratio"] >= keys.get("ratio", 10)
    graph, small = opened(tmp_path)
    whole, kept = (membership(small).T @ graph.to_scipy() @ membership(small)), small.to_scipy()
    assert metrics["edge_ratio"] == pytest.approx(edges / kept.nnz)
    assert (kept != kept.T).nnz == (whole.multiply(kept > 0) != kept).nnz == 0
    assert (kept.diagonal() == whole.diagonal()).all()
    assert (kept.nnz < whole.nnz) == (keys.get("merge") != 1)


def test_the_ratio_allows_for_padded_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 256 << 10)
    stages = compressing({}, ratio=12, merge=0.5)
    stages["graph"] = {"use": "generate", "nodes": 2200, "edges": 30_000, "features": 80}
    assert run_stages(tmp_path, stages)["small"]["metrics"]["ratio"] >= 12


def test_other_tools_read_the_decoded_features(tmp_path, small):
    report = run_stages(tmp_path, compressing(small.ingest, ratio=1, merge=1))["small"]
    path, expected = Path(report["path"], "features"), opened(tmp_path)[1].features.compute()
    script = "import sys, zarr, numpy; numpy.save(sys.argv[2], zarr.open_array(sys.argv[1], mode='r')[5:, 2:])"
    subprocess.run([sys.executable, "-c", script, path, tmp_path / "read.npy"], check=True)
    assert (np.load(tmp_path / "read.npy") == expected[5:, 2:]).all()
    config = json.loads((path / "zarr.json").read_text())["codecs"][0]["configuration"]
    codec = numcodecs.get_codec({"id": "outcrop_codes", **config})
    assert (codec.decode((path / "c/0/0").read_bytes()) == expected).all()
    copy = zarr.open_array(shutil.copytree(path, tmp_path / "copy"))
    copy[:] = expected[::-1]
    assert (copy[:] == expected[::-1]).all()


def test_no_budget_thread_count_or_held_out_label_changes_an_array(tmp_path):
    keys = awkward_graph(tmp_path, nodes=9000, edges=280_000, features=50).ingest

    def arrays(resources, store):
        report = run_stages(tmp_path, compressing(keys), resources, store)["small"]
        return Result(Path(report["path"])).guard.files, report["metrics"]

    expected = arrays({"threads": 1}, "a.store")
    rows = [line.split(",") for line in (tmp_path / "nodes.csv").read_text().splitlines()]
    for row in rows[1:]:
        row[1] = row[1] if "train" in row[2] else str(4 - int(row[1]))
    (tmp_path / "nodes.csv").write_text("\n".join(map(",".join, rows)))
    assert arrays({"threads": 2, "buffers": "4MiB"}, "b.store") == expected


@pytest.mark.parametrize(
    ("features", "keys"),
    [
        (13, {"name": "gcn", "layers": 3}),
        (13, {"name": "sage", "input_dropout": 0.3}),
        (150, {"name": "sage", "hidden": 80}),
        (150, {"name": "gcn", "hidden": 16, "dropout": 0.5, "input_dropout": 0.2}),
        (13, {"name": "gin", "norm": "batch"}),
        (13, {"name": "gat", "heads": 2, "hidden": 16}),
    ],
    ids=["gcn", "sage-dropout", "sage-slabs", "gcn-wide", "gin", "gat"],
)
@pytest.mark.parametrize("where", ["memory", "starved"])
def test_quantised_only_is_pyg_on_the_decoded_features(tmp_path, request, where, features, keys):
    if where == "starved":
        request.getfixturevalue("starved")
    check_on_decoded(tmp_path, features, keys, {})


@pytest.mark.parametrize("features", [150, 300])
def test_quantised_only_on_a_gpu(tmp_path, gpu, features):
    check_on_decoded(tmp_path, features, {"name": "sage", "hidden": 80}, {"device": "cuda"})


def check_on_decoded(folder, features, keys, resources):
    files = awkward_graph(folder, nodes=300, edges=1200, features=features)
    stages = compressing(files.ingest, ratio=1, merge=1)
    run_stages(folder, stages)
    data = files.data.update({"x": torch.from_numpy(opened(folder)[1].features.compute())})
    check_matches_pyg(
        folder, Files(files.ingest, data, files.ids), keys, resources, parts=3, bands=2, lr=0.02, first=stages
    )


@pytest.mark.parametrize("name", ["gcn", "sage", "gin", "gat"])
@pytest.mark.parametrize("features", [16, 500])
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_decoded_features_are_never_stored(name, features, dropout):
    stage = Train(input="tiles", model={"name": name, "input_dropout": dropout})
    graph = GraphFacts(99, 99, features=features, classes=3, labels="classes", train=9, val=9, test=9, span=2)
    model = make_model(stage.model, graph, 3, 0, training=True)
    choices = stage.workload(model, stage.objective(graph)).choices
    programs = [each for programs in choices for each in programs]
    stored = {name: each.width(name) for each in programs for name in compile_program(each).made_in}
    assert stored and all(name.startswith("spread") for name, width in stored.items() if width == features)


def coarse_logits(model, keys, graph, small):
    """Each layer's operator, from the definition: C = PᵀÂP, over the sizes and the degrees."""
    members, matrix = membership(small).toarray(), graph.to_scipy().T.tocoo()
    sizes, looped = members.sum(0)[:, None], np.zeros(len(members))
    looped[matrix.row[matrix.row == matrix.col]] = 1
    coarse = members.T @ (matrix.toarray() + np.diag(1 - looped) * (keys["name"] == "gcn")) @ members
    degrees = coarse.sum(1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        divisors = {"gcn": sizes * np.sqrt(degrees / sizes * (degrees / sizes).T), "mean": degrees, "sum": sizes}
        operator = torch.tensor(np.nan_to_num(coarse / divisors[keys.get("aggr", "gcn")], posinf=0))
    x = torch.tensor(small.features.compute()).double()
    for number, conv in enumerate(model.convs):
        x = x.relu() if number else x
        x = operator @ conv.lin(x) + conv.bias if keys["name"] == "gcn" else conv.lin_l(operator @ x) + conv.lin_r(x)
    return x[small.groups]


def check_merged(folder, files, ingest, keys, resources, loss, /, outputs=5, **train):
    model = pyg_model(keys, files.data, outputs)
    torch.save(model.state_dict(), folder / "init.pt")
    stages = training(compressing(ingest, ratio=1, merge=0.3), keys, init="init.pt", optimizer="sgd", lr=0.02, **train)
    metrics = run_stages(folder, stages, resources)["model"]["metrics"]
    steps, losses, mask = torch.optim.SGD(model.double().parameters(), 0.02), [], files.data.train_mask
    for _ in range(3):
        steps.zero_grad()
        losses.append(loss(coarse_logits(model, keys, *opened(folder))[mask], mask))
        losses[-1].backward()
        steps.step()
    np.testing.assert_allclose(metrics["loss"], [each.item() for each in losses], rtol=1e-5, atol=1e-4)
    table, logits = pq.read_table(folder / "predictions.parquet"), coarse_logits(model, keys, *opened(folder)).detach()
    assert table["id"].to_pylist() == files.ids.tolist()
    np.testing.assert_allclose(table["logits"].to_pylist(), logits, rtol=1e-4, atol=1e-4)
    return metrics, np.array(table["logits"].to_pylist()), stages


def check_merged_classes(folder, keys, resources, weighted=False, **options):
    files = awkward_graph(folder, nodes=900)
    ingest, y, test = files.ingest if weighted else unweighted(files, **options), files.data.y, files.data.test_mask
    metrics, logits, _ = check_merged(
        folder, files, ingest, keys, resources, lambda z, mask: F.cross_entropy(z, y[mask])
    )
    assert metrics["test"] == pytest.approx((logits.argmax(1) == y.numpy())[test].mean())


@pytest.mark.parametrize("where", ["memory", "starved"])
@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"name": "gcn", "layers": 3}, {"weighted": True}),
        ({"name": "gcn", "hidden": 4}, {"undirected": True}),
        ({"name": "sage", "aggr": "mean"}, {}),
        ({"name": "sage", "aggr": "sum", "hidden": 4}, {}),
    ],
    ids=["gcn-weighted", "gcn", "mean", "sum"],
)
def test_training_on_groups_has_a_term_for_each_original_node(tmp_path, request, where, keys, options):
    if where == "starved":
        request.getfixturevalue("starved")
    check_merged_classes(tmp_path, keys, {}, **options)


def test_training_on_groups_on_a_gpu(tmp_path, gpu):
    check_merged_classes(tmp_path, {"name": "gcn", "layers": 3}, {"device": "cuda"})


@pytest.mark.parametrize("task", ["binary", "multilabel", "regression"])
def test_other_tasks_on_groups(tmp_path, task):
    files, rng = awkward_graph(tmp_path), np.random.default_rng(0)
    y = {"binary": rng.integers(2, size=(600, 1)), "multilabel": rng.random((600, 19)) < 0.3}.get(
        task, rng.random((600, 2))
    )
    rows = [line.split(",") for line in (tmp_path / "nodes.csv").read_text().splitlines()]
    write_files(tmp_path, {"y.npy": y, "nodes.csv": "\n".join(f"{row[0]},{row[2]}" for row in rows)})
    function, test = F.mse_loss if task == "regression" else F.binary_cross_entropy_with_logits, files.data.test_mask
    metrics, logits, _ = check_merged(
        *(tmp_path, files, files.ingest | {"labels": "y.npy"}, {"name": "gcn"}, TINY),
        lambda z, mask: function(z, torch.tensor(y).double()[mask]),
        outputs=y.shape[1],
        task=task,
    )
    scores = {
        "binary": lambda: roc_auc_score(y[test], logits[test]),
        "multilabel": lambda: f1_score(y[test], logits[test] > 0, average="micro"),
        "regression": lambda: np.sqrt(np.square(y - logits)[test].mean(0)).mean(),
    }
    assert metrics["test"] == pytest.approx(scores[task](), abs=1e-5)


def test_predictions_for_some_nodes_and_on_the_full_graph(tmp_path, small):
    stages = training(compressing(unweighted(small), ratio=2, merge=0.2), {"name": "gcn"}, class_weight="balanced")
    (tmp_path / "some.csv").write_text("\n".join(small.ids[[400, 3, 77]]))
    for name, nodes in (("val", "val"), ("some", "some.csv")):
        stages[name] = stages["scores"] | {"nodes": nodes, "embeddings": True, "to": f"{name}.parquet"}
    stages["all parts"] = {"use": "partition", "input": "graph"}
    stages["all tiles"] = {"use": "bcsr", "input": "all parts"}
    stages["full"] = stages["scores"] | {"input": "all tiles", "to": "full.parquet"}
    weights = weights_of(run_stages(tmp_path, stages)["model"])
    everyone = pq.read_table(tmp_path / "predictions.parquet")
    for name, rows in (("val", np.flatnonzero(small.data.val_mask)), ("some", [3, 77, 400])):
        table = pq.read_table(tmp_path / f"{name}.parquet")
        assert table["id"] == everyone["id"].take(rows)
        np.testing.assert_allclose(table["logits"].to_pylist(), everyone["logits"].take(rows).to_pylist(), atol=1e-5)
    (model := pyg_model({"name": "gcn"}, small.data)).load_state_dict(weights)
    found = pq.read_table(tmp_path / "full.parquet")["logits"].to_pylist()
    np.testing.assert_allclose(found, model(small.data.x, small.data.edge_index).detach(), atol=1e-4)


@pytest.mark.parametrize("shape", ["star", "no edges", "path", "one node"])
@pytest.mark.parametrize("values", ["constant", "extreme"])
def test_awkward_graphs(tmp_path, shape, values):
    count = 1 if shape == "one node" else 3000
    others, rng = np.arange(1, count), np.random.default_rng(0)
    edges = {"star": [0 * others, others], "path": [others - 1, others]}.get(shape, np.zeros((2, 0), int))
    x = np.tile(np.float32([0, 7.1, -1e-3, 1e30, 1000]), (count, 1))
    if values == "extreme":
        x[:, 3:] = np.stack([rng.normal(0, 1e30, count), rng.normal(1000, 1e-2, count)], 1)
    write_files(tmp_path, {"edges.npy": np.array(edges), "x.npy": x})
    stages = compressing({"edges": "edges.npy", "features": "x.npy"}, ratio=1, merge=0.1)
    if count == 1:
        with pytest.raises(InputError, match="too small to compress"):
            run_stages(tmp_path, stages)
        return
    metrics = run_stages(tmp_path, stages)["small"]["metrics"]
    decoded = opened(tmp_path)[1].features.compute()
    assert metrics["nodes"] == len(decoded) == 300 and metrics["quantization_error"] < 0.05
    assert (decoded[:, :3] == x[0, :3]).all() and np.abs(decoded[:, 4] - 1000).max() < 0.05


@pytest.mark.parametrize("keys", [{}, {"merge": 1}, {"merge": 0.5}])
def test_a_ratio_out_of_reach_is_refused_with_the_best(tmp_path, small, keys):
    with pytest.raises(InputError, match="`ratio: 900` cannot be reached") as refusal:
        run_stages(tmp_path, compressing(small.ingest, ratio=900, **keys))
    best = float(re.search(r"best is ([\d.]+\d)", str(refusal.value))[1])
    assert run_stages(tmp_path, compressing(small.ingest, ratio=best, **keys))["small"]["metrics"]["ratio"] >= best
    with pytest.raises(InputError, match="cannot be reached"):
        run_stages(tmp_path, compressing(small.ingest, ratio=best * 1.01, **keys))


def test_what_cannot_be_compressed_or_trained_is_named(tmp_path, small):
    stages = compressing(small.ingest, ratio=2)
    shutil.copy(ROOT / "tests" / "user_models.py", tmp_path)
    for model, name in (({"name": "sage", "aggr": "max"}, "aggr: max`"), ({"class": "user_models:Plain"}, ":Plain")):
        with pytest.raises(InputError, match=f"{name} cannot run on a compressed graph"):
            run_stages(tmp_path, training(stages, model))
    with pytest.raises(InputError, match=r"'small' uses compress\. Name a stage that uses generate or ingest"):
        run_stages(tmp_path, stages | {"again": {"use": "compress", "input": "small"}})
    with pytest.raises(InputError, match="has no features"):
        run_stages(tmp_path, compressing({"edges": small.ingest["edges"]}))


def test_only_a_graph_that_is_not_homophilous_gives_the_warning(tmp_path, capsys):
    keys = {
        key: public("minesweeper") / f"{key}.{end}"
        for key, end in [("edges", "csv"), ("nodes", "csv"), ("features", "npy")]
    }
    homophily = run_stages(tmp_path, compressing(keys | {"undirected": True}))["small"]["metrics"]["homophily"]
    assert "warning: the graph is not homophilous" in capsys.readouterr().err and abs(homophily) < 0.05
    reports = run_stages(tmp_path, compressing(public_graph("amazon-photo", False).ingest, merge=0.25), TINY)
    metrics = reports["small"]["metrics"]
    assert "warning" not in capsys.readouterr().err and metrics["homophily"] > agreement.LEAST_HOMOPHILY
    assert metrics["purity"] > 0.85 and metrics["edge_ratio"] > 2.5
