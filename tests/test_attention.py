"""Attention between queries and keys takes its fused kernel, whatever class computes it, and nothing else does."""

import re

import pytest
import torch
import torch_geometric.nn as gnn
from attention_models import FUSED, UNFUSED, Inspected, Maxima, Stack, W
from graphs import awkward_graph, with_sparse_features
from looping import CLASSES, FEATURES, check_loop
from matching import check_user_model
from model_zoo import Two

import outcrop
from outcrop.stages.runtime.scan.spills import Spilled
from outcrop.stages.runtime.schedules import fused


def schedules(plan):
    return set(re.findall(r": ([a-z, ]+) schedule", plan))


@pytest.mark.parametrize("name", [*FUSED, *UNFUSED])
def test_what_is_fused_and_what_is_not_match_pyg(hubs, starved, name):
    torch.manual_seed(0)
    plan = check_loop(Stack(FEATURES, CLASSES, (FUSED | UNFUSED)[name]()), *hubs, epochs=2)
    assert schedules(plan) == {"regather, fused" if name in FUSED else "regather"}


@pytest.mark.parametrize("kind", [Inspected, Maxima])
def test_a_fused_kernels_results_reach_a_later_scan(hubs, starved, kind):
    torch.manual_seed(0)
    assert "regather, fused" in schedules(check_loop(Stack(FEATURES, CLASSES, [kind()]), *hubs, epochs=1))


def test_a_spilled_source_that_fits_needs_no_cache(hubs, starved, monkeypatch):
    monkeypatch.setattr(Spilled, "fits", starved[1]["fits"])
    monkeypatch.delattr(fused, "Cache")
    torch.manual_seed(0)
    check_loop(Stack(FEATURES, CLASSES, [gnn.TransformerConv(W, W), Maxima()]), *hubs, epochs=2)
    assert starved[0], "a spill was read"


def test_on_a_gpu(hubs, gpu):
    torch.manual_seed(0)
    convs = [FUSED["GATv2Conv"]()[0], FUSED["by hand"]()[0]]
    assert schedules(check_loop(Stack(FEATURES, CLASSES, convs), *hubs, epochs=1, device="cuda")) == {"regather, fused"}


def test_with_dropout_sparse_features_and_few_training_nodes(tmp_path, starved):
    files = with_sparse_features(awkward_graph(tmp_path, 400, 500, train=0.01, duplicates="keep"), tmp_path)
    check_user_model(tmp_path, files, {}, layers=["gatv2", "transformer"], parts=3, bands=2)


@pytest.mark.parametrize("frozen", ["lin_l", "lin_r"])
def test_frozen_projections(hubs, frozen):
    torch.manual_seed(0)
    for name, weight in (model := Two(gnn.GATv2Conv)).named_parameters():
        weight.requires_grad_(frozen not in name)
    check_loop(model, *hubs, epochs=1)


def test_scores_far_beyond_the_range_of_exp(tmp_path, hubs):
    data = hubs[1].clone().update({"x": 100 * hubs[1].x})
    torch.manual_seed(0)
    conv = gnn.TransformerConv(FEATURES, CLASSES, heads=2, concat=False, root_weight=False).requires_grad_(False)
    conv.lin_value.weight.div_(100).requires_grad_()
    model = gnn.Sequential("x, edge_index", [(conv, "x, edge_index -> x")])
    check_loop(model, outcrop.from_pyg(data, tmp_path / "store"), data, epochs=1, lr=1e-3)
