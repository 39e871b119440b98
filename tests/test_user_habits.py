"""Edge weights, in-place operations, final activations and embeddings of users' models: PyG's numbers, or a refusal."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import user_habits
from graphs import awkward_graph, run_stages, weights_of, whole_pipeline
from matching import check_matches_pyg
from sklearn.metrics import roc_auc_score

from outcrop.pipeline import InputError
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.models import make_model
from outcrop.stages.nn.recording.probe import Probe
from outcrop.stages.nn.traced.attempts import trace
from outcrop.stages.nn.traced.outputs import find_logits
from outcrop.stages.nn.traced.whole import Whole


def keys_of(kind, classes=5, **args):
    return {"class": f"user_habits:{kind}", "args": {"features": 12, "classes": classes, **args}}


def twin(keys):
    torch.manual_seed(0)
    return getattr(user_habits, keys["class"].partition(":")[2])(**keys["args"])


def build(folder, keys, task):
    checked = ModelKeys.model_validate(keys, context={"folder": folder})
    return make_model(
        checked, GraphFacts(1, 1, weighted=True, features=12), keys["args"]["classes"], 0, True, task=task
    )


@pytest.mark.parametrize("where", ["cpu", "simulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_edge_weights_reach_the_layers_that_are_given_them(tmp_path, request, where):
    if where != "real":
        request.getfixturevalue("starved" if where == "cpu" else where)
    files, keys = awkward_graph(tmp_path, nodes=100, edges=250, duplicates="keep"), keys_of("Weighted")
    resources = {"device": "cpu" if where == "cpu" else "cuda"}
    check_matches_pyg(tmp_path, files, keys, resources, model=twin(keys), parts=2, bands=2)


@pytest.mark.parametrize(
    "step", ["computed weights", "changed weights", "scaled weights", "weights on nodes", "changed argument"]
)
def test_what_is_computed_from_weights_or_changed_in_a_layer(tmp_path, step):
    files, keys = awkward_graph(tmp_path, nodes=100, edges=250), keys_of("Headed", step=step)
    check_matches_pyg(tmp_path, files, keys, {}, model=twin(keys), parts=2, lr=0.01)


def test_operations_in_place(tmp_path):
    files, keys = awkward_graph(tmp_path, nodes=100, edges=250), keys_of("InPlace")
    np.save(tmp_path / "features.npy", files.data.x.mul_(40).numpy())
    check_matches_pyg(tmp_path, files, keys, {}, model=twin(keys), parts=2, lr=0.01)


def test_a_final_sigmoid_gives_the_loss_and_score_of_probabilities_and_the_head_has_the_embeddings(tmp_path):
    files, keys = awkward_graph(tmp_path, nodes=100, edges=250, classes=2), keys_of("Headed", 1, step="sigmoid")
    stages = whole_pipeline(files.ingest, keys, task="binary", epochs=3, eval_every=0, lr=0.05)
    stages["scores"]["embeddings"] = True
    report, model, data = run_stages(tmp_path, stages)["model"], twin(keys), files.data
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for ours in report["metrics"]["loss"]:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask].float())
        assert ours == pytest.approx(loss.item(), abs=1e-4)
        loss.backward()
        optimizer.step()
    model.load_state_dict(weights_of(report))
    chances, table = (
        model(data.x, data.edge_index).detach(),
        pq.read_table(tmp_path / "predictions.parquet").to_pydict(),
    )
    assert report["metrics"]["test"] == pytest.approx(roc_auc_score(data.y[data.test_mask], chances[data.test_mask]))
    assert table["prediction"] == (chances > 0.5).int().tolist()
    np.testing.assert_allclose(torch.tensor(table["logits"]).sigmoid()[:, 0], chances, atol=1e-5)
    np.testing.assert_allclose(table["embedding"], model.conv(data.x, data.edge_index).relu().detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("task", "step", "taken"),
    [
        ("binary", "sigmoid method", "none"),
        ("binary", "sigmoid to evaluate", "none"),
        ("multilabel", "sigmoid module", "none"),
        ("multilabel", "sigmoid by hand", "none"),
        ("multiclass", "softmax", "none"),
        ("multiclass", "softmax module", "none"),
        ("multiclass", "log_softmax", "log_softmax"),
        ("regression", "sigmoid", "sigmoid"),
    ],
)
def test_what_the_loss_is_taken_of(task, step, taken):
    classes, probe = 1 if task == "binary" else 3, Probe(GraphFacts(1, 1, features=12))
    expected = twin(keys_of("Headed", classes, step=taken))
    expected = expected(probe.arrays["x", 0], probe.arrays["edge_index", 0]).detach()
    for training in (False, True):
        model = twin(keys_of("Headed", classes, step=step)).train(training)
        found = trace(model, probe.graph, lambda *_: [0], training)
        (logits,) = Whole(probe, model.state_dict()).of(find_logits(found, found.outputs[0], task))
        torch.testing.assert_close(logits.view(expected.shape), expected)


@pytest.mark.parametrize(
    ("kind", "step", "task", "cause"),
    [
        ("Headed", "sigmoid", "multiclass", "returns probabilities.*set `task: binary` or `multilabel`"),
        ("Headed", "softmax", "multilabel", "returns probabilities.*set `task: multiclass`"),
        *(
            ("Headed", step, "multilabel", r"user_habits.py, line \d+ returns probabilities")
            for step in ("log_softmax", "logsigmoid", "clamped sigmoid", "dropped sigmoid")
        ),
        ("Headed", "softmax over nodes", "multiclass", "returns probabilities"),
        ("Headed", "weights as size", "multiclass", "each layer which is given `edge_weight` takes it"),
        ("Headed", "ignored weights", "multiclass", r"layer gat \(GATConv\).*ignores them"),
        ("Misnamed", "none", "multiclass", "takes `weights`.*Call it `edge_weight`"),
        ("Headed", "clamped weight", "multiclass", "changes the weight head.weight"),
        ("Headed", "changed under a gradient", "multiclass", "fails so in PyG too"),
        ("Headed", "without gradient", "multiclass", "hidden from its gradient"),
        ("Headed", "assigning data", "multiclass", r"user_habits.py, line \d+ assigns to"),
    ],
)
def test_what_would_differ_is_refused(tmp_path, kind, step, task, cause):
    with pytest.raises(InputError, match=cause):
        build(tmp_path, keys_of(kind, 3, step=step), task)
