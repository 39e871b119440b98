"""A user's `loss` against PyG in memory, its place in the key, and the functions that are refused."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import user_losses
from graphs import (
    TINY,
    awkward_graph,
    flat,
    pyg_logits,
    pyg_model,
    run_stages,
    weights_of,
    whole_pipeline,
    write_recipe,
)
from test_compress import check_merged, unweighted
from test_tasks import relabelled

from outcrop.pipeline import InputError
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.objectives.loss_probe import checked_loss
from outcrop.stages.nn.objectives.losses import USUAL_USER_TEMPORARIES, Loss
from outcrop.stages.nn.objectives.objective import Objective

GCN = {"name": "gcn", "hidden": 8}
SMALL = {"nodes": 300, "edges": 600}


def check_loss(folder, files, name, task, resources):
    data = files.data.clone().apply(lambda x: x.double() if x.is_floating_point() else x)
    model = pyg_model(GCN, data, None if task == "multiclass" else data.y.shape[1])
    torch.save(model.state_dict(), folder / "init.pt")
    start, steps, losses = flat(model.double().state_dict()), torch.optim.SGD(model.parameters(), 0.05), []
    for _ in range(3):
        steps.zero_grad()
        loss = getattr(user_losses, name)(pyg_logits(model, data)[data.train_mask], data.y[data.train_mask]).mean()
        loss.backward()
        steps.step()
        losses.append(loss.item())
    train = {"task": task, "epochs": 3, "eval_every": 0, "init": "init.pt", "optimizer": "sgd", "lr": 0.05}
    stages = whole_pipeline(files.ingest, GCN, parts=3, loss=f"user_losses:{name}", **train)
    report, theirs = run_stages(folder, stages, resources, stages=["model"])["model"], flat(model.state_dict())
    np.testing.assert_allclose(report["metrics"]["loss"], losses, rtol=0, atol=1e-4)
    assert (flat(weights_of(report)) - theirs).norm() <= 5e-4 * (theirs - start).norm()


@pytest.mark.parametrize(
    ("name", "task", "threads"),
    [("focal", "multiclass", 3), ("binary_focal", "multilabel", 1), ("huber", "regression", 2)],
)
def test_a_loss_matches_pyg_in_small_blocks(tmp_path, starved, name, task, threads):
    check_loss(tmp_path, relabelled(tmp_path, task, 3, **SMALL), name, task, TINY | {"threads": threads})


def test_a_loss_may_write_to_its_arguments(tmp_path):
    check_loss(tmp_path, relabelled(tmp_path, "binary", **SMALL), "softened_in_place", "binary", {})


def test_a_regression_is_tried_on_its_own_labels(tmp_path):
    files = awkward_graph(tmp_path, **SMALL)
    files.data.y = files.data.y[:, None].float()
    check_loss(tmp_path, files, "poisson", "regression", {})


def test_a_loss_object_with_a_users_model(tmp_path):
    keys = {"class": "user_models:Squeezed", "args": {"features": 12}}
    stages = whole_pipeline(relabelled(tmp_path, "regression", **SMALL).ingest, keys, task="regression")
    (tmp_path / "mine.py").write_text("import torch\nsquared = torch.nn.MSELoss(reduction='none')")
    stages["own"] = stages["model"] | {"loss": "mine:squared"}
    reports = run_stages(tmp_path, stages, stages=["model", "own"])
    assert reports["own"]["metrics"]["loss"] == pytest.approx(reports["model"]["metrics"]["loss"])


def test_a_loss_gets_the_probabilities_that_a_model_returns(tmp_path):
    (tmp_path / "sure.py").write_text(
        "import torch\ncrossed = torch.nn.BCELoss(reduction='none')\n"
        "class Net(torch.nn.Linear):\n    def forward(self, x):\n        return super().forward(x).sigmoid()"
    )
    keys = {"class": "sure:Net", "args": {"in_features": 12, "out_features": 1}}
    stages = whole_pipeline(relabelled(tmp_path, "binary", **SMALL).ingest, keys, task="binary")
    stages["own"] = stages["model"] | {"loss": "sure:crossed"}
    usual, own = (run_stages(tmp_path, stages, stages=[name])[name]["metrics"] for name in ("model", "own"))
    assert own["loss"] == pytest.approx(usual["loss"], rel=1e-5)
    assert own["test"] == pytest.approx(usual["test"])


def test_a_loss_matches_pyg_on_a_gpu(tmp_path, gpu):
    check_loss(tmp_path, relabelled(tmp_path, "multiclass", **SMALL), "focal", "multiclass", {"device": "cuda"})


def test_a_loss_on_groups_has_a_term_for_each_original_node(tmp_path, small):
    def loss(logits, mask):
        return user_losses.focal(logits, small.data.y[mask]).mean()

    check_merged(tmp_path, small, unweighted(small), GCN, {}, loss, loss="user_losses:focal")


def test_an_edit_trains_again_and_a_longer_run_goes_on(tmp_path):
    def train(epochs):
        stages = whole_pipeline(ingest, GCN, loss="mine:loss", epochs=epochs)
        return run_stages(tmp_path, stages, stages=["model"])["model"]["metrics"]

    ingest = awkward_graph(tmp_path, **SMALL).ingest
    (tmp_path / "mine.py").write_text("def loss(o, y):\n    import scale\n    return scale.BY * o.square().sum(1)")
    (tmp_path / "scale.py").write_text("BY = 1")
    first = train(1)
    assert train(2)["resumed_from"] == 1
    (tmp_path / "scale.py").write_text("BY = 2")
    edited = train(2)
    assert (edited["resumed_from"], edited["loss"][0]) == (0, pytest.approx(2 * first["loss"][0]))


def test_a_plan_does_not_import_the_loss(tmp_path, small):
    recipe = write_recipe(tmp_path, whole_pipeline(small.ingest, loss="torch.nn.functional:cross_entropy"))
    code = "import sys; from outcrop.pipeline.cli.commands import app; app(standalone_mode=False); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, "plan", recipe], text=True).split()
    assert "outcrop.stages.train" in printed and "torch" not in printed


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"loss": "user_losses:focal", "class_weight": "balanced"}, "Remove it, and weigh the rows in `loss`"),
        ({"loss": "focal"}, 'Name a function as "module:function"'),
        ({"loss": "absent:focal"}, "there is no module 'absent'"),
        ({"loss": "user_losses:absent"}, "importing user_losses:absent failed .* Check `loss`"),
        ({"loss": "torch.nn.functional:cross_entropy"}, 'cross_entropy returns one number .* `reduction="none"`'),
    ],
)
def test_a_recipe_with_a_wrong_loss_is_refused(tmp_path, train, message):
    with pytest.raises(InputError, match=message):
        run_stages(tmp_path, whole_pipeline(awkward_graph(tmp_path, nodes=50, edges=50).ingest, **train))


def objective_of(task="multiclass", classes=1000):
    return Objective(task, "accuracy", False, GraphFacts(9, 0, classes=classes, labels="classes"), True)


def each(outputs, labels):
    return F.cross_entropy(outputs, labels, reduction="none")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.nn.CrossEntropyLoss, "is a class"),
        (None, "is a NoneType"),
        (lambda o, y: each(o, y).sum().item(), "returns a float"),
        (lambda o, y: o.square(), r"returns shape \(23, 1000\) .* `.mean\(dim=1\)`"),
        (lambda o, y: (o.argmax(1) != y).float(), "has no gradient"),
        (lambda o, y: each(o.detach().requires_grad_(), y), "has no gradient"),
        (lambda o, y: each(o * torch.nn.Parameter(torch.ones(1)), y), "uses a weight"),
        (lambda o, y: o - y, r"failed at test_user_losses.py, line \d+ \(RuntimeError.* int64 of shape \(23,\)"),
        (lambda o: o, r"failed \(TypeError.* `fn\(outputs, labels\)`"),
        (lambda o, y: each(F.dropout(o), y), "called again on the same rows"),
        (lambda o, y: each(o, y) / len(y), "depends on the other rows"),
        (lambda o, y: each(o, y) / y.bincount()[y], "depends on the other rows"),
        (lambda o, y: each(o - o.mean(0), y), "depends on the other rows"),
        (lambda o, y: each(o + o.mean(0) - o.mean(0).detach(), y), "depends on the other rows"),
    ],
)
def test_a_function_that_cannot_be_trained_on_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        checked_loss(function, objective_of())


def test_the_op_declares_what_the_function_allocates():
    def wide(outputs, labels):
        return (outputs[:, :, None] * torch.linspace(0, 1, 100)).sin().sum((1, 2))

    objective = objective_of("multilabel", 10)
    assert checked_loss(user_losses.binary_focal, objective).temporaries <= USUAL_USER_TEMPORARIES * 10
    assert 2000 < Loss(("logits",), None, objective, checked_loss(wide, objective)).memory(len).temporaries < 8000
