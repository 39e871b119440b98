"""Each task's loss against PyG, each metric against scikit-learn, and what `predict` answers."""

import csv
import json
import math

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import user_models
from graphs import (
    TINY,
    Files,
    awkward_graph,
    flat,
    preprocessing,
    public,
    pyg_logits,
    pyg_model,
    run_stages,
    weights_of,
    whole_pipeline,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_sample_weight
from torch.optim import lr_scheduler
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from outcrop.pipeline import InputError, open_store
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.objectives.metrics import Scorer
from outcrop.stages.nn.objectives.objective import DEFAULT_METRICS, Objective

NAMES = np.array([f'l"{label:02}' for label in range(19)])


def reference(task, metric, truth, logits):
    logits = logits.astype(np.float64)
    if metric in ("rmse", "mae"):
        return (sk.root_mean_squared_error if metric == "rmse" else sk.mean_absolute_error)(truth, logits)
    if task == "multiclass":
        scores, predicted = torch.tensor(logits).softmax(1).numpy(), logits.argmax(1)
    else:
        scores, predicted = (logits[:, 0], logits[:, 0] > 0) if task == "binary" else (logits, logits > 0)
        truth = truth.reshape(scores.shape)
    if metric == "roc_auc":
        return sk.roc_auc_score(truth, scores, multi_class="ovr")
    if metric == "average_precision":
        return sk.average_precision_score(truth, scores)
    if metric == "accuracy":
        return sk.accuracy_score(truth, predicted)
    return sk.f1_score(truth, predicted, average=metric[3:], zero_division=0)


CASES = [
    (task, metric)
    for task in ("multiclass", "binary", "multilabel")
    for metric in ("accuracy", "roc_auc", "average_precision", "f1_micro", "f1_macro")
]


@pytest.mark.parametrize(("task", "metric"), [*CASES, ("regression", "rmse"), ("regression", "mae")])
@settings(max_examples=4)
@given(seed=st.integers(0, 99), rows=st.sampled_from([40, 9000]))
def test_metrics_are_scikit_learns(tmp_path, task, metric, seed, rows):
    """Scores tie, the last class is never predicted, and the larger case spills."""
    rng, outputs = np.random.default_rng(seed), 1 if task == "binary" else 3
    logits = rng.standard_normal((rows, outputs)).astype("f4")
    logits = logits if task == "multiclass" else logits.round(1)
    logits[:, 2:] -= 9
    kind = {"multilabel": "lists", "regression": "numbers"}.get(task, "classes")
    truth = (
        rng.integers(outputs + (task == "binary"), size=rows) if kind == "classes" else rng.integers(2, size=(rows, 3))
    )
    targets = truth @ [1, 2, 4] if kind == "lists" else truth
    scorer = Scorer(
        Objective(task, metric, False, GraphFacts(rows, 0, classes=max(2, outputs), labels=kind)), tmp_path, 1 << 17
    )
    for block in np.array_split(np.column_stack([logits, targets]).astype("f4"), 3):
        scorer.add(block)
    assert scorer.score() == pytest.approx(reference(task, metric, truth, logits), abs=1e-6)
    assert not list(tmp_path.iterdir())


def test_average_precision_leaves_out_labels_that_all_or_no_nodes_have(tmp_path):
    def score(targets):
        graph = GraphFacts(4, 0, classes=3, labels="lists")
        scorer = Scorer(Objective("multilabel", "average_precision", False, graph), tmp_path, 1 << 17)
        scorer.add(np.column_stack([scores, scores, scores, targets]).astype("f4"))
        return scorer.score()

    scores = [0.0, -0.0, -1, 2]
    assert score([3, 2, 3, 2]) == pytest.approx(sk.average_precision_score([1, 0, 1, 0], scores))
    assert score([2, 2, 2, 2]) is None


def relabelled(folder, task, width=1, **size):
    """Give the awkward graph labels for a task, and leave a tenth of its nodes unlabelled."""
    files, rng = awkward_graph(folder, **size), np.random.default_rng(1)
    frame, data = pd.read_csv(folder / "nodes.csv"), files.data
    y = {
        "multiclass": lambda: rng.choice(3, len(frame), p=[0.7, 0.2, 0.1]),
        "binary": lambda: rng.random((len(frame), 1)) < 0.2,
        "multilabel": lambda: (rng.random((len(frame), 19)) < 0.2) | np.eye(19, dtype=bool)[np.arange(len(frame)) % 19],
        "regression": lambda: data.x[:, :width].numpy() * 3 + 1,
    }[task]()
    known, keys = rng.random(len(frame)) > 0.1, dict(files.ingest)
    if task == "regression":
        np.save(folder / "labels.npy", np.where(known[:, None], y, np.nan))
        keys["labels"] = "labels.npy"
    else:
        cells = [";".join(NAMES[row]) for row in y] if task == "multilabel" else NAMES[y.astype(int).ravel()]
        frame.assign(label=np.where(known, cells, "")).to_csv(folder / "nodes.csv", index=False)
    data.y = torch.tensor(y) if task == "multiclass" else torch.tensor(y).double()
    for split in ("train", "val", "test"):
        data[f"{split}_mask"] &= torch.tensor(known)
    return Files(keys, data, files.ids)


def loss_of(task, logits, y, balanced):
    if task == "regression":
        return F.mse_loss(logits, y)
    weights = torch.tensor(
        np.column_stack(
            [compute_sample_weight("balanced" if balanced else None, each) for each in y.reshape(len(y), -1).T.numpy()]
        )
    )
    if task == "multiclass":
        return (F.cross_entropy(logits, y, reduction="none") * weights[:, 0]).sum() / weights.sum()
    return F.binary_cross_entropy_with_logits(logits, y, weights)


def check_task(folder, files, keys, resources, schedule=None, **train):
    task, data = train["task"], files.data.clone().apply(lambda x: x.double() if x.is_floating_point() else x)
    model = pyg_model(keys, data, None if task == "multiclass" else data.y.shape[1])
    torch.save(model.state_dict(), folder / "init.pt")
    start, steps, losses = flat(model.double().state_dict()), torch.optim.SGD(model.parameters(), 0.05), []
    rates = schedule and schedule(steps)
    for _ in range(6):
        steps.zero_grad()
        loss = loss_of(task, pyg_logits(model, data)[data.train_mask], data.y[data.train_mask], "class_weight" in train)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.get("clip_grad_norm", math.inf))
        steps.step()
        losses.append(loss.item())
        if rates:
            rates.step()
    train |= {"epochs": 6, "eval_every": 0, "init": "init.pt", "optimizer": "sgd", "lr": 0.05}
    report = run_stages(folder, whole_pipeline(files.ingest, keys, parts=3, **train), resources)["model"]
    np.testing.assert_allclose(report["metrics"]["loss"], losses, rtol=0, atol=1e-4)
    theirs = flat(model.state_dict())
    assert (flat(weights_of(report)) - theirs).norm() <= 5e-4 * (theirs - start).norm()
    table = pq.read_table(folder / "predictions.parquet").to_pydict()
    logits, metric = np.array(table["logits"]), train.get("metric", DEFAULT_METRICS[task])
    np.testing.assert_allclose(logits, pyg_logits(model, data).detach(), rtol=1e-3, atol=1e-4)
    for split in ("val", "test"):
        mask = data[f"{split}_mask"].numpy()
        assert report["metrics"][split] == pytest.approx(
            reference(task, metric, data.y.numpy()[mask], logits[mask]), abs=1e-3
        )
    return table["prediction"], logits


@pytest.mark.parametrize(
    ("task", "name", "train"),
    [
        ("binary", "gat", {}),
        ("binary", "gcn", {"class_weight": "balanced", "metric": "f1_macro"}),
        ("multilabel", "sage", {}),
        ("multilabel", "gcn", {"class_weight": "balanced", "metric": "roc_auc"}),
        ("multiclass", "sage", {"class_weight": "balanced", "metric": "average_precision"}),
        ("multiclass", "gcn", {"metric": "f1_macro"}),
        ("regression", "gcn", {}),
        ("regression", "sage", {"metric": "mae", "width": 3}),
    ],
)
@pytest.mark.parametrize("spilling", [False, True])
def test_tasks_match_pyg(tmp_path, request, task, name, train, spilling):
    if spilling:
        request.getfixturevalue("starved")
    train = {"task": task, **train}
    files = relabelled(tmp_path, task, train.pop("width", 1))
    predictions, logits = check_task(tmp_path, files, {"name": name, "hidden": 16}, TINY if spilling else {}, **train)
    expected = {
        "multiclass": lambda: NAMES[logits.argmax(1)].tolist(),
        "binary": lambda: NAMES[(logits[:, 0] > 0).astype(int)].tolist(),
        "multilabel": lambda: [NAMES[row > 0].tolist() for row in logits],
        "regression": lambda: logits.squeeze().tolist(),
    }
    assert predictions == expected[task]()


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_tasks_match_pyg_on_a_gpu(tmp_path, gpu, task):
    files, train = relabelled(tmp_path, task, nodes=300, edges=600), {"class_weight": "balanced", "metric": "f1_macro"}
    check_task(
        tmp_path, files, {"name": "gcn", "hidden": 8}, {"device": "cuda"}, task=task, clip_grad_norm=0.1, **train
    )


def test_blogcatalog_matches_pyg(tmp_path):
    folder = public("blogcatalog3")
    nodes, edges = pd.read_csv(folder / "nodes.csv", dtype={"label": str}), pd.read_csv(folder / "edges.csv")
    keys = {
        "edges": folder / "edges.csv",
        "nodes": folder / "nodes.csv",
        "features": {"random": 16},
        "undirected": True,
    }
    run_stages(tmp_path, preprocessing(keys, parts=3))
    data = Data(
        x=torch.tensor(open_store(tmp_path / "test.store")["graph"].features.compute()),
        y=torch.tensor(nodes["label"].str.get_dummies(";").rename(columns=int).sort_index(axis=1).to_numpy(float)),
        edge_index=to_undirected(torch.tensor(edges.to_numpy().T)),
        **{f"{name}_mask": torch.tensor((nodes["split"] == name).to_numpy()) for name in ("train", "val", "test")},
    )
    check_task(
        tmp_path,
        Files(keys, data, nodes["id"]),
        {"name": "gcn", "hidden": 16},
        TINY,
        task="multilabel",
        metric="roc_auc",
    )


def test_minesweeper_reaches_pygs_roc_auc(tmp_path):
    folder = public("minesweeper")
    keys = {
        "edges": folder / "edges.csv",
        "nodes": folder / "nodes.csv",
        "features": folder / "features.npy",
        "undirected": True,
    }
    stages = whole_pipeline(keys, {"name": "sage", "layers": 3}, task="binary", epochs=200, lr=0.01)
    assert run_stages(tmp_path, stages, stages=["model"])["model"]["metrics"]["test"] >= 0.910 - 0.015


def warmed(steps):
    parts = [lr_scheduler.LinearLR(steps, 0.5, total_iters=1), lr_scheduler.LinearLR(steps, 1, 0, 4)]
    return lr_scheduler.SequentialLR(steps, parts, [2])


@pytest.mark.parametrize(
    ("keys", "schedule"),
    [
        ("cosine", lambda steps: lr_scheduler.CosineAnnealingLR(steps, 6)),
        ({"name": "step", "every": 2, "factor": 0.5}, lambda steps: lr_scheduler.StepLR(steps, 2, 0.5)),
        ({"name": "linear", "warmup": 2}, warmed),
    ],
)
def test_schedules_and_clipping_are_torchs(tmp_path, keys, schedule):
    files = relabelled(tmp_path, "regression")
    check_task(tmp_path, files, {"name": "gcn"}, {}, schedule, task="regression", lr_schedule=keys, clip_grad_norm=2)


def test_regression_on_whole_numbers_keeps_the_least_error(tmp_path, small):
    frame = pd.read_csv(tmp_path / "nodes.csv")
    frame.assign(label=frame["label"] * 10 + 100).to_csv(tmp_path / "nodes.csv", index=False)
    stages = whole_pipeline(small.ingest, {"name": "sage"}, task="regression", epochs=200, lr=0.3, patience=5)
    metrics = run_stages(tmp_path, stages)["model"]["metrics"]
    scores = [each["score"] for each in metrics["history"]]
    assert metrics["val"] == min(scores) == scores[-6]
    assert pd.read_parquet(tmp_path / "predictions.parquet")["prediction"].median() == pytest.approx(120, abs=30)


@pytest.mark.parametrize(
    ("labels", "train", "message"),
    [
        ("multiclass", {"task": "binary"}, "needs two classes, and the graph has 3"),
        ("multiclass", {"task": "regression"}, "needs numbers, and the labels are text"),
        ("multiclass", {"metric": "rmse"}, "does not score a multiclass task"),
        ("regression", {"task": "regression", "class_weight": "balanced"}, "no classes to weigh"),
        ("binary", {"lr_schedule": "step"}, "needs the epochs between steps"),
    ],
)
def test_a_task_that_does_not_suit_is_named(tmp_path, labels, train, message):
    with pytest.raises(InputError, match=message):
        run_stages(tmp_path, whole_pipeline(relabelled(tmp_path, labels).ingest, **train))


def test_several_predicted_labels_are_json_in_csv(tmp_path):
    stages = whole_pipeline(relabelled(tmp_path, "multilabel").ingest, task="multilabel")
    run_stages(tmp_path, stages | {"text": {**stages["scores"], "to": "out.csv"}})
    with (tmp_path / "out.csv").open() as file:
        predicted = [json.loads(row["prediction"]) for row in csv.DictReader(file)]
    assert predicted == pq.read_table(tmp_path / "predictions.parquet")["prediction"].to_pylist()
    assert any(predicted)


@pytest.mark.parametrize("task", ["multiclass", "binary", "multilabel"])
def test_probabilities_are_the_softmax_or_sigmoid_of_the_logits(tmp_path, task):
    files = relabelled(tmp_path, task, nodes=100, edges=300)
    np.save(tmp_path / "features.npy", files.data.x * torch.logspace(0, 4, 100)[:, None])  # which would overflow exp
    stages = whole_pipeline(files.ingest, {"name": "mlp"}, parts=3, task=task)
    stages["alone"] = stages["scores"] | {"probabilities": True, "logits": False, "to": "out.csv"}
    run_stages(tmp_path, stages)
    stages["scores"] |= {"probabilities": True, "embeddings": True}
    stages["alone"] |= {"nodes": "test"}
    run_stages(tmp_path, stages)  # it replaces both files
    table = pq.read_table(tmp_path / "predictions.parquet")
    assert table.column_names == ["id", "prediction", "logits", "probabilities", "embedding"]
    assert table["probabilities"].type == table["logits"].type
    logits = torch.tensor(table["logits"].to_pylist()).double()
    expected = logits.softmax(1) if task == "multiclass" else logits.sigmoid()
    np.testing.assert_allclose(table["probabilities"].to_pylist(), expected, rtol=1e-5, atol=1e-30)
    alone = pd.read_csv(tmp_path / "out.csv")
    assert list(alone) == ["id", "prediction", "probabilities"]
    wanted = expected[np.isin(files.ids, alone["id"])]
    np.testing.assert_allclose(alone["probabilities"].map(json.loads).tolist(), wanted, atol=1e-3)


def test_probabilities_of_a_regression_are_refused_before_any_work(tmp_path, small):
    stages = whole_pipeline(small.ingest, task="regression")
    stages["scores"]["probabilities"] = True
    with pytest.raises(InputError, match=r"'model' is a regression.*Remove `probabilities`"):
        run_stages(tmp_path, stages)
    assert not list(tmp_path.glob("test.store/results/*"))


def test_predicting_listed_nodes_of_another_graph(tmp_path, small):
    (tmp_path / "other").mkdir()
    other, keys = awkward_graph(tmp_path / "other", nodes=250, seed=5), {"name": "sage"}
    pd.DataFrame({"id": other.ids}).to_csv(tmp_path / "other/nodes.csv", index=False)
    (tmp_path / "wanted.txt").write_text("\n".join(other.ids[[200, 3, 77, 3]]))
    stages = whole_pipeline(small.ingest, keys) | {
        "new": {"use": "ingest", **other.ingest},
        "new_parts": {"use": "partition", "input": "new", "parts": 2},
        "new_tiles": {"use": "bcsr", "input": "new_parts"},
    }
    stages["scores"] |= {"input": "new_tiles", "nodes": "wanted.txt"}
    model = pyg_model(keys, small.data)
    model.load_state_dict(weights_of(run_stages(tmp_path, stages)["model"]))
    table = pq.read_table(tmp_path / "predictions.parquet").to_pydict()
    assert table["id"] == other.ids[[3, 77, 200]].tolist()
    np.testing.assert_allclose(table["logits"], pyg_logits(model, other.data).detach()[[3, 77, 200]], atol=1e-5)
    (tmp_path / "wanted.txt").write_text("n1\nghost\n")
    with pytest.raises(InputError, match=r"wanted\.txt, line 2: unknown node 'ghost'"):
        run_stages(tmp_path, stages)
    np.save(tmp_path / "other/features.npy", np.eye(250, 3))
    with pytest.raises(InputError, match=r"has 3 features, and 'model' was trained on 12"):
        run_stages(tmp_path, stages)


def test_a_users_model_may_return_one_number_for_each_node(tmp_path):
    files, args = relabelled(tmp_path, "regression"), {"features": 12}
    model, data = user_models.Squeezed(**args), files.data
    torch.save(model.state_dict(), tmp_path / "init.pt")
    steps, losses = torch.optim.SGD(model.parameters(), 0.05), []
    for _ in range(3):
        steps.zero_grad()
        losses.append(F.mse_loss(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask, 0].float()))
        losses[-1].backward()
        steps.step()
    train = {"task": "regression", "epochs": 3, "init": "init.pt", "optimizer": "sgd", "lr": 0.05}
    reports = run_stages(
        tmp_path, whole_pipeline(files.ingest, {"class": "user_models:Squeezed", "args": args}, **train)
    )
    np.testing.assert_allclose(reports["model"]["metrics"]["loss"], torch.stack(losses).detach(), atol=1e-4)
