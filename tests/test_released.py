"""A store of each released format opens whole, is reused, and feeds new stages."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import scipy.sparse as sp
import torch
from graphs import arrays_of, flat, pyg_logits, pyg_model, weights_of

from outcrop.pipeline import InputError, open_store, run
from outcrop.pipeline.store.result import FORMAT
from outcrop.pipeline.store.store import Store
from outcrop.pipeline.store.verification import verify


def moved(number, tmp_path):
    return shutil.copytree(Path(__file__).parent / "released" / f"format-{number}", tmp_path / "moved")


@pytest.fixture
def folder(tmp_path):
    return moved(1, tmp_path)


def test_the_latest_format_holds_types_and_relations(tmp_path):
    folder = moved(FORMAT, tmp_path)
    assert {report["status"] for report in run(folder / "recipe.yaml").values()} == {"reused"}
    assert verify(Store(folder / "store"))[2] == []
    results, rows = open_store(folder / "store"), pyarrow.csv.read_csv(folder / "ratings.csv").to_pylist()
    data, ids = results["graph"].to_pyg(), results["graph"].ids
    users, movies = data["rev_rates"].edge_index.flip(0).numpy()
    found = zip(ids["user"][users], ids["movie"][movies], data["rev_rates"].edge_weight.tolist(), strict=True)
    assert sorted(found) == sorted((row["user"], row["movie"], row["stars"]) for row in rows)
    assert data["movie"].y.tolist() == pyarrow.csv.read_csv(folder / "movies.csv")["label"].to_pylist()
    assert results["triples"].relation_names == ["remake", "sequel"]

    before = results["scores"].raw("logits").read()
    again = run(folder / "recipe.yaml", ["scores"], force=["scores"])["scores"]
    np.testing.assert_allclose(arrays_of(again)["logits"], before, atol=1e-5)
    assert (
        run(folder / "recipe.yaml", ["model"], overrides={"stages.model.epochs": 3})["model"]["metrics"]["resumed_from"]
        == 2
    )


def test_it_is_reused_and_gives_the_same_tables(folder):
    assert [name for name, report in run(folder / "recipe.yaml").items() if report["status"] == "ran"] == ["small"]
    assert verify(Store(folder / "store"))[::2] == (12, [])
    tables = list(folder.glob("expected/*.csv"))
    assert len(tables) == 5
    for table in tables:
        assert pyarrow.csv.read_csv(folder / table.name) == pyarrow.csv.read_csv(table)


def test_its_graphs_are_the_files_and_its_weights_give_its_predictions(folder):
    results, edges = open_store(folder / "store"), pyarrow.csv.read_csv(folder / "edges.csv").to_pydict()
    rows = {name: row for row, name in enumerate(pyarrow.csv.read_csv(folder / "nodes.csv")["id"].to_pylist())}
    ends = tuple([rows[name] for name in edges[end]] for end in ("src", "dst"))
    assert results["tiles"].ids.tolist() == list(rows)
    expected = sp.coo_array((edges["w"], ends), shape=(len(rows),) * 2)
    np.testing.assert_allclose(results["tiles"].to_scipy().toarray(), expected.toarray())
    np.testing.assert_array_equal(results["tiles"].features, np.load(folder / "features.npy"))
    np.testing.assert_allclose(results["words"].features, sp.load_npz(folder / "sparse.npz").toarray(), rtol=1e-6)
    assert results["small"].to_pyg().x.shape == (results["small"].groups.max() + 1, 4)
    model = pyg_model({"name": "gcn", "hidden": 8}, data := results["tiles"].to_pyg())
    model.load_state_dict(torch.load(results["model"].path / "weights.pt", weights_only=True))
    np.testing.assert_allclose(pyg_logits(model, data).detach(), results["scores"].raw("logits").read(), atol=1e-5)


def test_training_goes_on_from_it_as_from_the_files(folder):
    longer = {"stages.model.epochs": 5}
    old, new = (run(folder / "recipe.yaml", ["model"], overrides=longer | {"store": each}) for each in ("store", "new"))
    assert (old["model"]["metrics"]["resumed_from"], old["tiles"]["status"]) == (3, "reused")
    torch.testing.assert_close(flat(weights_of(old["model"])), flat(weights_of(new["model"])), rtol=1e-3, atol=1e-4)


def test_graphs_that_it_may_have_misread_are_ingested_again(tmp_path):
    recipe = shutil.copytree(Path(__file__).parent / "released" / "misread", tmp_path / "moved") / "recipe.yaml"
    assert len(open_store(recipe.parent / "store")["floats"].ids) == 24
    for name, key in (("ratings", "same_nodes"), ("leak", "overlap")):
        with pytest.raises(InputError, match=key):
            run(recipe, [name])
    names = ["plain", "weighted", "names", "parts", "built_on", "timed", "repeat", "word", "sign", "one_hot"]
    reused = [name for name, report in run(recipe, names).items() if report["status"] == "reused"]
    assert sorted(reused) == ["names", "parts", "plain", "weighted"]  # the input of `parts` came out the same
    results = open_store(recipe.parent / "store")
    assert [len(results[name].ids) for name in ("floats", "built_on", "timed")] == [12, 12, 12]
    assert results["repeat"].to_scipy().nnz == 2
    again = run(recipe, names)
    assert {report["status"] for report in again.values()} == {"reused"}
    assert [arrays_of(again[name])["classes"].tolist() for name in ("word", "sign")] == [["x", "y"], [-1, 1]]
    assert arrays_of(again["one_hot"])["labels"].tolist() == [1, 0] * 6
