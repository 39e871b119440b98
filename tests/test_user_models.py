"""Users' own PyG models: the same numbers as in memory, or a refusal that names the place."""

import sys
from pathlib import Path

import pytest
import torch
import user_models
from graphs import TINY, awkward_graph, public_graph, run_stages, weights_of, whole_pipeline
from matching import check_matches_pyg, check_user_model
from torch_geometric.nn import models

from outcrop.pipeline import InputError

NETS = {
    "summing": {"layers": ["gcn", "sage", "graph"], "jump": "cat", "norm": True, "dropout": 0.3},
    "attending": {"layers": ["squashed", "transformer", "gated"], "jump": "max", "dropout": 0.3},
    "norms inside": {"layers": ["gin", "edge mlp"], "norm": True},
}


@pytest.mark.parametrize("resources", [TINY, {}], ids=["4MiB", "default"])
@pytest.mark.parametrize("name", NETS)
def test_on_a_directed_graph_whose_hub_needs_more_than_the_buffers(tmp_path, name, resources):
    files = awkward_graph(tmp_path, nodes=3000, edges=4000, features=24)
    metrics = check_user_model(tmp_path, files, resources, hidden=48, parts=7, bands=2, **NETS[name])
    assert (metrics["bytes_written"] > 0) == bool(resources)
    assert (metrics["cache_misses"] > 0) == (bool(resources) and name != "summing")


@pytest.mark.parametrize("resources", [TINY, {}], ids=["4MiB", "default"])
def test_on_an_undirected_public_graph(tmp_path, resources):
    layers = ["gcn", "sage", "gatv2", "transformer", "gin", "graph", "gated"]
    check_user_model(tmp_path, public_graph("cora", True), resources, layers=layers, jump="cat", norm=True, parts=4)


@pytest.mark.parametrize("arena", [0, 1 << 20])
@pytest.mark.parametrize(
    "args",
    [
        {"layers": ["sage max", "gcn without loops", "gcn"], "jump": "lstm"},
        {"layers": ["edge mlp", "squashed"], "dropout": 0.5},
        {"layers": ["gcn", "two hops", "reversed", "own degrees"], "dropout": 0.2},
        {"kind": "Branches"},
    ],
)
def test_with_few_training_nodes_in_the_least_memory(tmp_path, starved, args, arena):
    files = awkward_graph(tmp_path, nodes=400, edges=500, train=0.01, duplicates="keep", dtype="f2")
    starved[1]["arena"] = arena
    check_user_model(tmp_path, files, {}, parts=3, weight_decay=0.01, **args)


@pytest.mark.parametrize("name", ["GraphSAGE", "GAT"])
def test_pygs_own_models_by_their_class(tmp_path, small, name):
    args = {"in_channels": -1, "hidden_channels": 8, "num_layers": 2, "out_channels": 5, "jk": "cat", "norm": "batch"}
    (model := getattr(models, name)(**args)).eval()(small.data.x, small.data.edge_index)
    keys = {"class": f"torch_geometric.nn.models:{name}", "args": args}
    check_matches_pyg(tmp_path, small, keys, {}, model=model.train(), lr=0.02)


def line_of(mark):
    lines = Path(user_models.__file__).read_text().splitlines()
    return f"user_models.py, line {next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {mark}'))} "


@pytest.mark.parametrize(
    ("kind", "args", "named"),
    [
        ("Faulty", {"fault": "branch"}, line_of("branch")),
        ("Faulty", {"fault": "counted"}, "buffer calls changes"),
        ("Faulty", {"fault": "remembered"}, "gives another result each time"),
        ("Faulty", {"fault": "pooled"}, r"returns shape \(1, 5\)"),
        ("Faulty", {"fault": "", "features": 3}, "with 12 features"),
        ("Faulty", {"fault": "", "classes": 3}, "returns 3 logits.*5 classes"),
        ("Faulty", {}, "missing 1 required.*`args`"),
        ("Absent", {}, "no attribute 'Absent'"),
    ],
)
def test_what_would_differ_is_refused_by_name(tmp_path, small, kind, args, named):
    keys = {"class": f"user_models:{kind}", "args": {"features": 12, "classes": 5, **args}}
    with pytest.raises(InputError, match=named):
        run_stages(tmp_path, whole_pipeline(small.ingest, keys))
    assert not list(tmp_path.glob("test.store/results/train-*"))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"class": "absent:Net"}, "no module 'absent'. Put it at .*absent.py"),
        ({"class": "user_models.Net"}, "module:Name"),
        ({"class": "user_models:Net", "hidden": 8}, "Move `hidden`"),
        ({"klass": "user_models:Net"}, "Did you mean 'class'"),
        ({"layers": 2}, "give a `name`"),
        ({"name": "gcn", "heads": 2}, "`heads` is for gat"),
        ({"name": "gat", "heads": 3}, "Make it a multiple"),
    ],
)
def test_wrong_keys(tmp_path, small, keys, named):
    with pytest.raises(InputError, match=named):
        run_stages(tmp_path, whole_pipeline(small.ingest, keys))


def test_modules_beside_the_recipe_key_the_result_and_are_read_afresh(tmp_path, small):
    (tmp_path / "nets.py").write_text(
        "from torch_geometric.nn import SAGEConv\nfrom sizes import BIAS\nNet = lambda: SAGEConv(12, 5, bias=BIAS)\n"
    )
    stages, seen = whole_pipeline(small.ingest, {"class": "nets:Net"}), []
    stages["scores"]["embeddings"] = True
    for bias in (1, 1, 0):
        (tmp_path / "sizes.py").write_text(f"BIAS = {bias}\n")
        report = run_stages(tmp_path, stages)["model"]
        seen.append((report["status"], "lin_l.bias" in weights_of(report)))
    assert seen == [("ran", True), ("reused", True), ("ran", False)]
    assert str(tmp_path) not in sys.path and not (tmp_path / "__pycache__").exists()


def test_a_module_whose_name_is_taken_is_refused(tmp_path, small):
    (tmp_path / "random.py").write_text("Net = None")
    with pytest.raises(InputError, match=r"is taken.*Rename .*random.py"):
        run_stages(tmp_path, whole_pipeline(small.ingest, {"class": "random:Net"}))


def test_the_seed_draws_the_weights_as_torch_would(tmp_path, small):
    args = {"features": 12, "classes": 5, "layers": ["gatv2"], "norm": True}
    stages = whole_pipeline(small.ingest, {"class": "user_models:Net", "args": args}, epochs=0, seed=3)
    torch.manual_seed(3)
    expected = user_models.Net(**args).state_dict()
    torch.testing.assert_close(weights_of(run_stages(tmp_path, stages)["model"]), expected, rtol=0, atol=0)
