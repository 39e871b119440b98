"""What it means to match PyG."""

import math
from copy import deepcopy
from itertools import chain, count

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import user_models
import xxhash
from graphs import flat, pyg_logits, pyg_model, run_stages, weights_of, whole_pipeline
from torch.overrides import TorchFunctionMode

from outcrop.pipeline.memory.resources import Resources
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.kernels.reference.checks import dropout_mask, edge_names
from outcrop.stages.runtime.planner import placement

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
TRAINED = {}  # PyG's losses and weights, by all that they were computed from


class OurMasks(TorchFunctionMode):
    """Give each dropout in PyG's forward pass the mask from our generator. `streams` yields their numbers in turn."""

    def __init__(self, data, epoch, streams):
        super().__init__()
        self.data, self.epoch, self.streams = data, epoch, streams

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is not F.dropout or not (keywords["p"] and keywords["training"]):
            return function(*arguments, **(keywords or {}))
        x, edges, names = arguments[0], self.data.edge_index.numpy(), np.arange(self.data.num_nodes)
        if len(x) == edges.shape[1]:
            names = edge_names(*edges)
        elif len(x) != len(names):  # the layer put one loop on each node
            names = np.concatenate([edge_names(*edges[:, edges[0] != edges[1]]), names])
        mask = dropout_mask(keywords["p"], stream(0, self.epoch, next(self.streams)), names, x[0].numel())
        return (x.mul_ if keywords["inplace"] else x.mul)(torch.from_numpy(mask).view(x.shape))


def with_our_masks(model, keys, data, epoch):
    if "class" in keys:
        streams = count()
    else:
        layers = range(1, keys.get("layers", 2) + 1)
        streams = chain([0] * bool(keys.get("input_dropout")), *([-n, n][keys["name"] != "gat" :] for n in layers))
    with OurMasks(data, epoch, streams):
        return pyg_logits(model, data.clone().update({"x": F.dropout(data.x, keys.get("input_dropout", 0))}))


def share_the_host(monkeypatch, spills):
    """Let the host hold only this many bytes of a GPU's spills."""
    monkeypatch.setattr(placement.Planner, "_cache", lambda *_: {placement.SPILLS: spills})


def is_statistic(name):
    return "running" in name or "batches" in name


def train_in_pyg(model, keys, data, optimizer, rates):
    """Train for five epochs and return the losses. Many tests in a row differ only in Outcrop's settings."""
    given = xxhash.xxh3_128(repr([model, model.training, keys, optimizer, rates]).encode())
    for name, tensor in chain(model.state_dict().items(), data):
        given.update(repr([name, tensor.dtype, tensor.shape]).encode())
        given.update(tensor.contiguous().numpy())
    if (key := (type(model), given.digest())) not in TRAINED:
        steps, losses = OPTIMIZERS[optimizer](model.parameters(), **rates), []
        for epoch in range(1, 6):
            steps.zero_grad()
            logits = with_our_masks(model, keys, data, epoch)
            loss = torch.nn.functional.cross_entropy(logits[data.train_mask], data.y[data.train_mask])
            loss.backward()
            steps.step()
            losses.append(loss.item())
        TRAINED[key] = losses, deepcopy(model.state_dict())
    losses, state = TRAINED[key]
    model.load_state_dict(state)
    return losses


def check_matches_pyg(
    folder,
    files,
    keys,
    resources,
    *,
    parts=None,
    bands=None,
    optimizer="sgd",
    store="test.store",
    model=None,
    first=None,
    **rates,
):
    """From the same weights, five epochs give PyG's losses, change in the weights, scores and logits.

    PyG trains in float64 here. With a batch norm, its own float32 run can stray from that by more than the tolerance.
    """
    data, rates = files.data.clone().apply(lambda x: x.double() if x.is_floating_point() else x), {"lr": 0.1, **rates}
    model = model or pyg_model(keys, data)
    torch.save(model.state_dict(), folder / "init.pt")
    start = flat(model.double().state_dict(), lambda name: not is_statistic(name))
    losses = train_in_pyg(model, keys, data, optimizer, rates)

    stages = whole_pipeline(
        files.ingest, keys, parts, bands, epochs=5, eval_every=0, init="init.pt", optimizer=optimizer, **rates
    )
    if first:  # stages that make the graph, which is the last of them
        stages["parts"]["input"] = list(first)[-1]
    reports = run_stages(folder, stages | (first or {}), resources, store, force=["model", "scores"])
    metrics, weights = reports["model"]["metrics"], weights_of(reports["model"])
    np.testing.assert_allclose(metrics["loss"], losses, rtol=0, atol=1e-4)
    theirs, ours = (flat(each, lambda name: not is_statistic(name)) for each in (model.state_dict(), weights))
    assert (ours - theirs).norm() <= 5e-4 * (theirs - start).norm(), "another change in the weights"
    for name in filter(is_statistic, weights):
        torch.testing.assert_close(weights[name], model.state_dict()[name], rtol=1e-3, atol=1e-4, check_dtype=False)

    model.eval().load_state_dict(weights)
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


def check_user_model(folder, files, resources, kind="Net", parts=None, bands=None, weight_decay=0, **args):
    args |= {"features": files.data.num_features, "classes": int(files.data.y.max()) + 1}
    torch.manual_seed(0)
    model, keys = getattr(user_models, kind)(**args), {"class": f"user_models:{kind}", "args": args}
    model.eval()(files.data.x, files.data.edge_index)  # lazy weights
    options = {"parts": parts, "bands": bands, "lr": 0.02, "weight_decay": weight_decay}
    return check_matches_pyg(folder, files, keys, resources, model=model.train(), **options)
