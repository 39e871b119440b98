"""What `train` and `predict` do around the arithmetic."""

import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from graphs import flat, public_graph, pyg_logits, pyg_model, run_stages, weights_of, whole_pipeline

from outcrop.pipeline import InputError


def train(folder, files, model=None, **keys):
    return run_stages(folder, whole_pipeline(files.ingest, model, **{"lr": 0.05, **keys}), stages=["model"])["model"]


def test_cora_reaches_pygs_accuracy(tmp_path):
    keys = {"epochs": 100, "lr": 0.01, "weight_decay": 5e-4}
    report = train(tmp_path, public_graph("cora", True), {"name": "gcn", "dropout": 0.5}, **keys)
    assert report["metrics"]["test"] > 0.806 - 2 * 0.009  # PyG's mean, less two deviations


def test_the_best_evaluation_is_kept(tmp_path, small):
    report = train(tmp_path, small, epochs=21, eval_every=2)
    metrics = report["metrics"]
    assert [each["epoch"] for each in metrics["history"]] == [*range(2, 21, 2), 21]
    best = max(metrics["history"], key=lambda each: each["score"])
    assert best["epoch"] < 21
    last = train(tmp_path, small, epochs=best["epoch"], eval_every=0)
    assert flat(weights_of(last)).equal(flat(weights_of(report)))
    assert (metrics["val"], metrics["test"]) == (best["score"], last["metrics"]["test"])
    assert last["metrics"]["history"] == [best]


def test_patience_counts_evaluations(tmp_path, small):
    metrics = train(tmp_path, small, epochs=200, eval_every=2, patience=3)["metrics"]
    best = max(metrics["history"], key=lambda each: each["score"])
    assert len(metrics["loss"]) == len(metrics["epoch_seconds"]) == best["epoch"] + 6


@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_first_weights_are_spread_like_pygs(tmp_path, small, name):
    keys = {"name": name, "hidden": 512, "layers": 3}
    ours, other = (weights_of(train(tmp_path, small, keys, epochs=0, seed=seed)) for seed in (0, 1))
    theirs = pyg_model(keys, small.data)
    theirs.reset_parameters()
    for key, weight in theirs.state_dict().items():
        if weight.numel() > 100:
            assert ours[key].std().item() == pytest.approx(weight.std().item(), rel=0.1)
    assert not flat(ours).equal(flat(other))


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda model, path: torch.save(model, path), "not a state dict"),
        (lambda model, path: path.write_text("weights"), "not a state dict"),
        (lambda model, path: torch.save(model.state_dict(), path), r"\(9, 12\) for 'convs.0.lin.weight'.*\(64, 12\)"),
    ],
)
def test_a_wrong_init_is_named(tmp_path, small, save, message):
    save(pyg_model({"name": "gcn", "hidden": 9}, small.data), tmp_path / "init.pt")
    with pytest.raises(InputError, match=message):
        train(tmp_path, small, init="init.pt")


def tiny_graph(folder, nodes, edges="src,dst,w\na,b,1\n"):
    (folder / "nodes.csv").write_text("id,label,split\n" + nodes)
    (folder / "edges.csv").write_text(edges)
    np.save(folder / "features.npy", np.eye(nodes.count("\n")))
    return {"edges": {"path": "edges.csv", "weight": "w"}, "nodes": "nodes.csv", "features": "features.npy"}


@pytest.mark.parametrize(
    ("nodes", "weight", "message"),
    [
        ("a,0.5,train\nb,1,train\n", 1, "not whole numbers"),
        ("a,1;2,train\nb,1,train\n", 1, "several labels"),
        ("a,,train\nb,1,test\n", 1, "no training nodes"),
        ("a,0,train\nb,1,train\n", -3, "into node b add up to -2"),
    ],
)
def test_a_graph_that_cannot_be_trained_is_named(tmp_path, nodes, weight, message):
    with pytest.raises(InputError, match=message):
        run_stages(tmp_path, whole_pipeline(tiny_graph(tmp_path, nodes, f"src,dst,w\na,b,{weight}\n")))


def test_csv_predictions_use_the_users_labels_and_keep_text_as_text(tmp_path):
    keys = tiny_graph(tmp_path, 'a,cat,train\nb,,train\n=1+1,"dog, big",train\n007,cat,train\n')
    stages = whole_pipeline(keys, epochs=50, lr=0.1)
    stages["scores"]["to"] = "out.csv"
    run_stages(tmp_path, stages)
    with (tmp_path / "out.csv").open() as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    assert list(rows) == ["a", "b", "'=1+1", "007"]
    assert [rows[name]["prediction"] for name in ("a", "'=1+1", "007")] == ["cat", "dog, big", "cat"]
    assert np.argmax(json.loads(rows["'=1+1"]["logits"])) == 1


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_predicting_a_split_with_embeddings(tmp_path, small, layers):
    keys = {"name": "sage", "layers": layers}
    stages = whole_pipeline(small.ingest, keys, parts=4)
    stages["scores"] |= {"nodes": "test", "embeddings": True, "logits": False}
    model, seen = pyg_model(keys, small.data), []
    model.load_state_dict(weights_of(run_stages(tmp_path, stages)["model"]))
    model.convs[-1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    logits, mask = pyg_logits(model, small.data), small.data.test_mask.numpy()
    table = pq.read_table(tmp_path / "predictions.parquet").to_pydict()
    assert list(table) == ["id", "prediction", "embedding"]
    assert (table["id"], table["prediction"]) == (small.ids[mask].tolist(), logits.argmax(1)[mask].tolist())
    np.testing.assert_allclose(table["embedding"], seen[0][mask], atol=1e-5)


def test_predicting_an_empty_split_gives_an_empty_table(tmp_path):
    stages = whole_pipeline(tiny_graph(tmp_path, "a,0,train\nb,1,train\n"))
    stages["scores"]["nodes"] = "val"
    run_stages(tmp_path, stages)
    assert pq.read_table(tmp_path / "predictions.parquet").to_pydict() == {"id": [], "prediction": [], "logits": []}
