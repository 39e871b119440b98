"""What it means to match PyG."""

import math

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from graphs import flat, pyg_logits, pyg_model, run_stages, weights_of, whole_pipeline

from outcrop.pipeline.resources import Resources
from outcrop.stages.graph.checks import dropout_mask
from outcrop.stages.graph.randomness import stream

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def with_our_masks(model, keys, data, epoch):
    """PyG's forward pass, with dropout masks from our generator."""

    def dropped(x, rate, layer):
        return x * torch.from_numpy(dropout_mask(rate, stream(0, epoch, layer), np.arange(len(x)), x.shape[1]))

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
    limits = Resources(**resources)
    for report in reports.values():
        assert report["peak_buffer_bytes"] <= (limits.buffers or math.inf)
        assert report["metrics"].get("peak_device_bytes", 0) <= (limits.device_memory or math.inf)
    return metrics
