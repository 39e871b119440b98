"""What `sample` and the mini-batch loader promise beyond their odds."""

import json
import runpy
import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from graphs import ROOT, TINY, arrays_of, awkward_graph, preprocessing, public_graph, run_stages
from ingesting import write_files
from scipy import stats

from outcrop.pipeline import InputError, open_store
from outcrop.stages.sample import run_sample, sample_task

ALGORITHMS = {
    "walk": {"length": 30},
    "node2vec": {"length": 10, "p": 0.5, "q": 2, "weighted": True},
    "metropolis_hastings": {"length": 10},
    "jump": {"length": 10},
    "restart": {"length": 10, "weighted": True},
    "multidimensional": {"length": 10, "pool": 3},
    "user_algorithms:scanned": {"length": 3, "starts": "some.npy"},
    "neighbor": {"fanout": [4, 3]},
    "layer": {"fanout": [70, 9], "weighted": True, "replace": True, "starts": "some.npy"},
    "forest_fire": {"hops": 3, "weighted": True, "starts": "some.npy"},
    "snowball": {"starts": [9, 2999], "weighted": True},
    "user_algorithms:biased": {"fanout": [3, 2], "starts": "some.npy"},
}


def sampling(stages, **keys):
    return stages | {"drawn": {"use": "sample", "input": "tiles", "to": "drawn.parquet", **keys}}


def drawn(folder, stages, resources=None, **keys):
    report = run_stages(folder, sampling(stages, **keys), resources)["drawn"]
    return pq.read_table(folder / "drawn.parquet"), report


@pytest.fixture(scope="module")
def hubbed(tmp_path_factory):
    """Node 0 has more edges each way than 4 MiB holds. The last hundred nodes are dead ends or isolated."""
    folder, rng = tmp_path_factory.mktemp("hubbed"), np.random.default_rng(0)
    spokes = np.stack([np.zeros(1_100_000, int), rng.integers(2900, size=1_100_000)])
    src, dst = np.hstack([rng.integers([[2900], [2950]], size=(2, 40_000)), spokes, spokes[::-1]])
    weights = (src + dst) % 4 * 0.5
    pq.write_table(pyarrow.table({"src": src, "dst": dst, "w": weights}), folder / "edges.parquet")
    write_files(folder, {"x.npy": np.zeros((3000, 1)), "some.npy": np.r_[0, 5, 2999, 10:40, 10]})
    shutil.copy(ROOT / "tests" / "user_algorithms.py", folder)
    keys = {"edges": {"path": "edges.parquet", "weight": "w"}, "features": "x.npy", "duplicates": "keep"}
    real = np.zeros((3000, 3000), np.int8)
    real[src, dst] = 1 + (weights > 0)
    stages = preprocessing(keys, parts=5, bands=2)
    drawn(folder, stages, algorithm="walk", length=0, weighted=True)  # whose rows the other walks reuse
    return folder, stages, real


@pytest.mark.parametrize("name", ALGORITHMS)
def test_real_edges_and_the_same_ones_at_any_budget(hubbed, name):
    (folder, stages, real), keys = hubbed, {"algorithm": name, **ALGORITHMS[name]}
    table, report = drawn(folder, stages, **keys)
    for threads in (1, 2):
        shutil.rmtree(report["path"])
        again, tight = drawn(folder, stages, TINY | {"threads": threads}, **keys)
        assert tight["status"] == "ran" and tight["peak_buffer_bytes"] <= 4 << 20 and again == table
    least = 1 + keys.get("weighted", False)
    if "walk" in table.column_names:
        walks = table["walk"].to_pylist()
        starts = np.load(folder / "some.npy") if "starts" in keys else range(3000)
        assert [walk[0] for walk in walks] == list(starts)
        lefts = table["sources"].to_pylist() if name == "multidimensional" else [walk[:-1] for walk in walks]
        steps = np.array(
            [
                (*step, walk[0])
                for walk, left in zip(walks, lefts, strict=True)
                for step in zip(left, walk[1:], strict=True)
            ]
        ).T
        own = {"metropolis_hastings": steps[0] == steps[1], "restart": steps[1] == steps[2]}.get(name, False)
        assert ((real[steps[0], steps[1]] >= least) | own).mean() >= (0.8 if name == "jump" else 1)
        ended = [walk[-1] for walk in walks if len(walk) <= keys["length"]]
        assert name == "multidimensional" or (ended and (":" in name or (real[ended] < least).all()))
        assert report["metrics"]["steps"] == steps.shape[1]
    else:
        instance, hop, src, dst = (table[column].to_numpy() for column in ("instance", "hop", "src", "dst"))
        assert (real[src, dst] >= least).all() and (np.diff(instance * 9 + hop) >= 0).all()
        assert len(np.unique(instance * 3000 + dst)) == len(np.unique((instance * 3000 + dst) * 9 + hop)), (
            "expanded once"
        )
        assert report["metrics"]["steps"] == len(table) > 0


def test_fanouts_above_the_degree_and_repeated_starts(tmp_path, small):
    stages, edges, ids = preprocessing(small.ingest), small.data.edge_index.numpy(), small.ids
    starts = [ids[3], ids[599], ids[3]]
    table, _ = drawn(tmp_path, stages, algorithm="neighbor", fanout=[10_000], starts=starts, repeats=2)
    senders = sorted(ids[edges[0][edges[1] == 3]])
    for instance in (0, 1, 4, 5):
        assert sorted(table["src"].filter(table["instance"].to_numpy() == instance).to_pylist()) == senders
    assert len(table) == 4 * len(senders) > 0
    walks = drawn(tmp_path, stages, algorithm="walk", starts=starts)[0]["walk"].to_pylist()
    assert walks[1] == [ids[599]] and walks[0] != walks[2] and walks[0][0] == walks[2][0] == ids[3]
    assert not len(drawn(tmp_path, stages, algorithm="snowball", starts=starts[1:2])[0])
    assert walks != drawn(tmp_path, stages, algorithm="walk", starts=starts, seed=1)[0]["walk"].to_pylist()
    run_stages(tmp_path, sampling(stages, algorithm="walk", starts=starts, to="walks.csv"))
    assert list(map(json.loads, pyarrow.csv.read_csv(tmp_path / "walks.csv")["walk"].to_pylist())) == walks


def test_a_large_fanout_is_even(tmp_path):
    write_files(tmp_path, {"edges.npy": np.stack([np.arange(1, 301), np.zeros(300, int)])})
    table, _ = drawn(
        tmp_path, preprocessing({"edges": "edges.npy"}), algorithm="neighbor", fanout=[100], starts=[0], repeats=300
    )
    assert len(table.group_by(["instance", "src"]).aggregate([])) == 30_000
    assert 1e-3 < stats.chi2.sf(stats.chisquare(np.bincount(table["src"])[1:]).statistic * 1.5, 299) < 1 - 1e-3


def test_later_walks_reuse_the_rows(tmp_path, small):
    first, second = (drawn(tmp_path, preprocessing(small.ingest), algorithm="walk", seed=seed)[1] for seed in (0, 1))
    assert Path(first["path"], "out_targets/c/0").samefile(Path(second["path"], "out_targets/c/0"))
    assert (arrays_of(first)["walks"][:, 0] == np.arange(600)).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algorithm": "walk", "starts": [1, 9]}, "`starts` has the unknown node 9"),
        ({"algorithm": "walk", "starts": "starts.csv"}, r"starts\.csv, line 2: unknown node"),
        ({"algorithm": "walk", "starts": 1}, r"write \[1\]"),
        ({"algorithm": "walk", "weighted": True}, "the edge from 2 to 3 has the weight -1"),
        ({"algorithm": "neighbor", "fanout": [1], "weighted": True}, "the edge from 2 to 3 has the weight -1"),
        ({"algorithm": "neighbour"}, "Did you mean 'neighbor'"),
        ({"algorithm": "neighbor"}, "needs the edges to draw"),
        ({"algorithm": "walk", "q": 2}, "walk takes no `q`"),
        ({"algorithm": "node2vec", "q": 1e9}, "factor of at most"),
        ({"algorithm": "walk", "repeats": 1 << 30}, "the limit is|of disk"),
        ({"algorithm": "user_algorithms:tiring"}, "is no algorithm"),
        ({"algorithm": "user_algorithms:negative"}, "negative or not finite"),
        ({"algorithm": "user_algorithms:too_high"}, "above its `most`"),
        ({"algorithm": "user_algorithms:no_most"}, "`most` of .* is 0"),
        ({"algorithm": "user_algorithms:never"}, "refused a million edges"),
        ({"algorithm": "user_algorithms:jumping"}, "only a walk can jump"),
        ({"algorithm": "user_algorithms:misspelt"}, "cannot compile the `edge_bias`.*wieght"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, message):
    write_files(tmp_path, {"edges.csv": "1,2,1\n2,3,-1\n", "starts.csv": "1\n7\n"})
    shutil.copy(ROOT / "tests" / "user_algorithms.py", tmp_path)
    with pytest.raises(InputError, match=message):
        drawn(tmp_path, preprocessing({"edges": {"path": "edges.csv", "weight": 2}}), **keys)


def test_mini_batches_are_subgraphs_with_their_features(tmp_path):
    files = awkward_graph(tmp_path, nodes=3000, edges=20_000, features=400)
    run_stages(tmp_path, preprocessing(files.ingest))
    graph, data = open_store(tmp_path / "test.store")["tiles"], files.data
    real, degrees = set(map(tuple, data.edge_index.T.tolist())), data.edge_index[1].bincount(minlength=3000)
    loaders = [
        graph.neighbor_loader([3, 2], "train", batch_size=200, shuffle=True, buffers=size) for size in (None, "3MiB")
    ]
    batches, others = map(list, loaders)
    assert len(batches) == len(loaders[0]) == -(-data.train_mask.sum() // 200)
    assert (
        torch.cat([each.n_id[: each.batch_size] for each in batches]).sort()[0].equal(data.train_mask.nonzero()[:, 0])
    )
    for batch, other in zip(batches, others, strict=True):
        assert all(batch[key].equal(other[key]) for key in ("n_id", "edge_index", "x", "input_id"))
        assert all(batch[key].equal(data[key][batch.n_id]) for key in ("x", "y", "val_mask"))
        edges = Counter(map(tuple, batch.n_id[batch.edge_index].T.tolist()))
        assert edges.keys() <= real and set(edges.values()) == {1} and batch.validate()
        found = batch.edge_index[1].bincount(minlength=batch.num_nodes)[: batch.batch_size]
        assert found.equal(degrees[batch.n_id[: batch.batch_size]].clamp(max=3))
    assert not next(iter(loaders[0])).n_id.equal(batches[0].n_id)
    for arguments, message in ((([1], [4, 4]), "distinct rows"), (([1], "dev"), "no split"), (([-2],), "fanout")):
        with pytest.raises(InputError, match=message):
            graph.neighbor_loader(*arguments)


def test_the_examples(tmp_path):
    run_stages(tmp_path, preprocessing(public_graph("cora", True).ingest))
    score = runpy.run_path(ROOT / "recipes" / "minibatch_sage.py")["train"](tmp_path / "test.store", "tiles", epochs=8)
    assert score > 0.72
    recipe = shutil.copy(ROOT / "recipes" / "node2vec.yaml", tmp_path)
    smaller = {"stages.graph.nodes": 800, "stages.graph.edges": 8000}
    assert runpy.run_path(ROOT / "recipes" / "node2vec.py")["embed"](recipe, smaller)[1] > 0.7


def test_a_stopped_run_keeps_the_subgraphs_that_other_threads_wrote(tmp_path, monkeypatch):
    stages, keys = preprocessing(awkward_graph(tmp_path).ingest), {"algorithm": "neighbor", "fanout": [3, 2]}
    table, _ = drawn(tmp_path, stages, **keys)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_sample, "copy_joined", Mock(side_effect=KeyboardInterrupt))
        run_stages(tmp_path, sampling(stages, **keys), None, "other.store")
    monkeypatch.delattr(sample_task, "SubgraphSampler")
    run_stages(tmp_path, sampling(stages, **keys), None, "other.store")
    assert pq.read_table(tmp_path / "drawn.parquet") == table
