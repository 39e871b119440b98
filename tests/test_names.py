"""Features and labels are matched by name; labels that teach nothing are refused; old results are doubted."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from graphs import preprocessing, pyg_model, run_stages, whole_pipeline, write_recipe
from ingesting import write_files

from outcrop.pipeline import InputError, run
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.ingest import Ingest, graph_writer
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.models import make_model
from outcrop.stages.predict import Predict
from outcrop.stages.train import Train, supervision

COUNT, FEATURES, LABELS = 40, ["a", "b", "c"], ["p", "q", "r"]
OWN = {"class": "user_habits:Headed", "args": {"features": 3, "classes": 3}}


@pytest.fixture
def graph(tmp_path):
    rng, rows = np.random.default_rng(0), np.arange(COUNT)
    nodes = {name: rng.standard_normal(COUNT) for name in [*FEATURES, "d"]}
    nodes |= {name: rng.integers(2, size=COUNT) for name in LABELS}
    nodes |= {"id": rows, "split": np.where(rows % 4, "train", "val"), "kind": np.array(["x", "y", "z"])[rows % 3]}
    nodes |= {"other": np.array(["w", "x", "y"])[rows % 3], "one": ["x"] * COUNT, "parted": np.sign(rows % 4)}
    nodes |= {"half": np.full(COUNT, 0.5), "always": np.ones(COUNT, int)}
    write_files(tmp_path, {"nodes.parquet": nodes, "edges.parquet": {"src": rows, "dst": rng.permutation(COUNT)}})

    def keys(features=FEATURES, label="kind"):
        nodes = {"path": "nodes.parquet", "features": features, "label": label, "split": "split"}
        return {"edges": "edges.parquet", "nodes": nodes}

    return keys


def with_later_graph(stages, ingest):
    """Add a second graph, with the first model's predictions on it, and a model that starts from the first."""
    later = {f"later_{name}": stage for name, stage in preprocessing(ingest).items()}
    later["later_parts"]["input"], later["later_tiles"]["input"] = "later_graph", "later_parts"
    tuned = stages["model"] | {"input": "later_tiles", "init": {"stage": "model"}}
    return (
        stages
        | later
        | {
            "applied": {"use": "predict", "input": "later_tiles", "trained": "model", "to": "applied.parquet"},
            "tuned": tuned,
            "tuned_scores": {"use": "predict", "input": "later_tiles", "trained": "tuned", "to": "tuned.parquet"},
        }
    )


def logits_in(path):
    return np.array(pq.read_table(path)["logits"].to_pylist())


@pytest.mark.parametrize("keys", [{"name": "gcn"}, {"name": "gat", "heads": 2}, {"name": "gin"}, {"name": "mlp"}])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_named_model_reorders_its_weights(small, keys, layers):
    keys, columns, outputs = keys | {"layers": layers}, [*range(1, 12), 0], [1, 2, 0, 4, 3]
    ours, theirs = (
        make_model(ModelKeys(**keys), GraphFacts(1, 1, features=12), 5, 0, False),
        pyg_model(keys, data := small.data),
    )
    expected, weights = theirs(data.x, data.edge_index)[:, outputs], dict(theirs.state_dict())
    ours.reorder_features(weights, columns)
    ours.reorder_outputs(weights, outputs)
    theirs.load_state_dict(weights)
    torch.testing.assert_close(theirs(data.x[:, columns], data.edge_index), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("model", "outputs"), [({"name": "sage"}, [1, 2, 0]), (OWN, [0, 1, 2])])
def test_reordered_columns_give_the_same_results(tmp_path, graph, model, outputs):
    stages = whole_pipeline(graph(label=LABELS), model, task="multilabel", eval_every=0, optimizer="sgd", lr=0.1)
    stages = with_later_graph(stages, graph(["c", "a", "b"], [LABELS[at] for at in outputs]))
    stages["longer"] = stages["model"] | {"epochs": 4}
    stages["longer_scores"] = stages["scores"] | {"trained": "longer", "to": "longer.parquet"}
    run_stages(tmp_path, stages)
    first, applied, tuned, longer = (
        logits_in(tmp_path / f"{name}.parquet") for name in ("predictions", "applied", "tuned", "longer")
    )
    np.testing.assert_allclose(applied, first, atol=1e-5)
    np.testing.assert_allclose(tuned, longer[:, outputs], atol=1e-5)


@pytest.mark.parametrize(
    ("later", "stage", "cause"),
    [
        ({"features": ["a", "b", "d"]}, "applied", "lacks 'c'; it adds 'd'.*`nodes.features`"),
        ({"features": ["a", "b"]}, "applied", "lacks 'c'"),
        ({"features": ["a", "b", "c", "d"]}, "tuned", "features that 'model' was trained on: it adds 'd'"),
        ({"label": "other"}, "tuned", "labels that 'model' was trained on: it lacks 'z'; it adds 'w'.*`init: "),
    ],
)
def test_other_names_are_refused(tmp_path, graph, later, stage, cause):
    with pytest.raises(InputError, match=cause):
        run(write_recipe(tmp_path, with_later_graph(whole_pipeline(graph(), epochs=0), graph(**later))), [stage])


@pytest.mark.parametrize(
    ("label", "split", "train", "cause"),
    [
        ("one", None, {}, "all 30 training node.* the label 'x'.*`nodes.label`"),
        ("parted", None, {"task": "binary"}, "all 30 training node.* the label 1.*`split`"),
        (["parted", "always"], None, {"task": "multilabel"}, "the same labels"),
        ("half", None, {"task": "regression"}, "the same labels"),
        ("kind", {"train": 0.5, "test": 0.5}, {"patience": 2}, "no validation nodes.*remove `patience`"),
        ("kind", None, {"patience": 2, "eval_every": 0}, "`eval_every: 0` makes none"),
    ],
)
def test_training_that_cannot_learn_or_stop_is_refused(tmp_path, graph, label, split, train, cause):
    ingest = graph(label=label)
    if split:
        ingest["split"], ingest["nodes"]["split"] = split, None
    with pytest.raises(InputError, match=cause):
        run_stages(tmp_path, whole_pipeline(ingest, **train))


@pytest.fixture
def as_released(monkeypatch):
    """Returns a function that runs stages at revision 0, with no names and no check of the labels."""

    def run_so(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(graph_writer, "write_feature_names", lambda *_: None)
            patch.setattr(supervision, "check_supervision", lambda *_: None)
            for module in ("nn.name_matches", "train.run_train"):
                patch.setattr(f"outcrop.stages.{module}.feature_names", lambda _: None)
            for stage in (Ingest, Train, Predict):
                patch.setattr(stage, "revision", 0)
            return run_stages(*arguments)

    return run_so


def test_only_old_results_that_may_be_wrong_are_made_again(tmp_path, graph, as_released):
    stages = with_later_graph(whole_pipeline(graph([0, 1, 2])), graph(["c", "a", "b"]))
    for name, step in (("plain", "log_softmax"), ("soft", "softmax")):
        stages[name] = stages["model"] | {"model": OWN | {"args": OWN["args"] | {"step": step}}}
    stages["embedded"] = {"use": "predict", "input": "tiles", "trained": "plain", "embeddings": True}
    as_released(tmp_path, stages)
    assert not np.allclose(
        logits_in(tmp_path / "applied.parquet"), logits_in(tmp_path / "predictions.parquet"), atol=0.01
    )
    reports = run_stages(tmp_path, stages)
    made = {name for name, report in reports.items() if report["status"] == "ran"}
    assert made == {"graph", "applied", "tuned", "tuned_scores", "soft", "embedded"}
    assert reports["soft"]["metrics"]["resumed_from"] == 0
    np.testing.assert_allclose(
        logits_in(tmp_path / "applied.parquet"), logits_in(tmp_path / "predictions.parquet"), atol=1e-5
    )


def test_an_old_result_of_one_class_is_not_reused(tmp_path, graph, as_released):
    stages = whole_pipeline(graph(label="one"))
    assert as_released(tmp_path, stages)["model"]["metrics"]["val"] == 1
    with pytest.raises(InputError, match="nothing to learn"):
        run_stages(tmp_path, stages)
