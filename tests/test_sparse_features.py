"""Sparse features stay sparse, and `mlp`."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from graphs import TINY, arrays_of, awkward_graph, preprocessing, run_stages, whole_pipeline, with_sparse_features
from matching import check_matches_pyg, check_user_model

from outcrop.pipeline import InputError, open_store


@pytest.fixture
def files(tmp_path):
    return with_sparse_features(awkward_graph(tmp_path, nodes=300, edges=700), tmp_path)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_they_are_stored_sparse_and_open_dense(tmp_path, small, layout):
    files = with_sparse_features(small, tmp_path, layout=layout)
    arrays = arrays_of(run_stages(tmp_path, preprocessing(files.ingest), TINY)["graph"])
    stored = sp.csr_array(tuple(arrays[f"feature_{name}"] for name in ("values", "columns", "offsets")))
    assert "features" not in arrays and stored.has_canonical_format
    graph = open_store(tmp_path / "test.store")["tiles"]
    batch = next(iter(graph.neighbor_loader([2], batch_size=9, buffers="2200KiB")))
    np.testing.assert_allclose(batch.x, files.data.x[batch.n_id], atol=1e-6)
    for found in (stored.toarray(), graph.features.compute(), graph.to_pyg().x):
        np.testing.assert_allclose(found, files.data.x, atol=1e-6)


def test_fuller_ones_are_stored_dense_and_a_nan_is_named(tmp_path, small):
    matrix, keys = sp.csr_array(np.eye(600, 80)), small.ingest | {"features": "x.npz"}
    sp.save_npz(tmp_path / "x.npz", sp.csr_array(np.random.default_rng(0).random((600, 80)) < 0.3))
    assert arrays_of(run_stages(tmp_path, preprocessing(keys), stages=["graph"])["graph"])["features"].shape == (
        600,
        80,
    )
    matrix.data[7] = np.nan
    sp.save_npz(tmp_path / "x.npz", matrix)
    with pytest.raises(InputError, match=r"x.npz, row 7, column 7 .*NaN"):
        run_stages(tmp_path, preprocessing(keys))


@pytest.mark.parametrize("kept", [True, False], ids=["kept", "streamed"])
@pytest.mark.parametrize(
    "keys",
    [
        {"name": "gcn", "input_dropout": 0.4, "dropout": 0.2},
        {"name": "sage", "layers": 1},
        {"name": "sage", "aggr": "max"},
        {"name": "gin", "norm": "batch"},
        {"name": "gat", "heads": 2, "input_dropout": 0.2},
        {"name": "mlp", "layers": 3, "input_dropout": 0.2},
    ],
    ids=str,
)
def test_training_matches_pyg(tmp_path, files, request, keys, kept):
    if not kept:
        request.getfixturevalue("starved")
    check_matches_pyg(tmp_path, files, keys | {"hidden": 8}, {}, parts=3, lr=0.02)


def test_a_users_model_gets_dense_rows(tmp_path, files, starved):
    check_user_model(tmp_path, files, {}, layers=["squashed", "gcn"], parts=3)


def test_on_a_gpu(tmp_path, files, gpu):
    keys = {"name": "sage", "hidden": 8, "input_dropout": 0.3}
    check_matches_pyg(tmp_path, files, keys, {"device": "cuda"}, optimizer="adam", lr=0.01)


def test_a_longer_run_goes_on_and_one_layer_hands_out_its_features(tmp_path, files):
    def losses(epochs, **options):
        stages = whole_pipeline(files.ingest, {"name": "gcn", "layers": 1}, epochs=epochs)
        stages["scores"]["embeddings"] = True
        return run_stages(tmp_path, stages, **options)["model"]["metrics"]["loss"]

    assert losses(2) == (longer := losses(4))[:2] and longer == losses(4, force=["model"])
    embeddings = pq.read_table(tmp_path / "predictions.parquet")["embedding"].to_pylist()
    np.testing.assert_allclose(embeddings, files.data.x, atol=1e-6)


@pytest.mark.parametrize("keys", [{"dropout": 0.3}, {"norm": "batch", "residual": True, "layers": 4}], ids=str)
def test_mlp_matches_pyg(tmp_path, small, keys):
    check_matches_pyg(tmp_path, small, {"name": "mlp", "hidden": 16, **keys}, TINY, lr=0.02)
