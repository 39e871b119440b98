"""OGB's link folders, with their splits in every form."""

import io
import os
import pickle

import numpy as np
import pytest
import torch
from graphs import run_stages
from ingesting import write_files
from links import link_stages
from test_datasets import csv

from outcrop.pipeline import InputError, open_store
from outcrop.pipeline.cli.commands import write_starter
from outcrop.pipeline.store.result import Result
from outcrop.stages.ingest.datasets.saved_arrays import NotPlainError, saved_arrays

RNG, NODES = np.random.default_rng(0), 300
PAIRS = np.stack(np.divmod(RNG.permutation(NODES**2)[:900], NODES), 1)
EDGES = dict(zip(("train", "valid", "test"), np.split(PAIRS, [700, 780]), strict=True))
POOLED = {name: {"edge": pairs, "edge_neg": RNG.integers(NODES, size=(90, 2))} for name, pairs in EDGES.items()}
HELD = {"val": "valid", "test": "test"}


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def raw(edges=EDGES["train"], **more):
    files = {"edge": edges, "num-node-list": [NODES], "num-edge-list": [len(edges)], **more}
    return {f"raw/{name}.csv.gz": csv(values) for name, values in files.items()}


def split(folder, files, dataset=None, held=None, **keys):
    write_files(folder / "ogbl", files)
    graph = {"use": "ingest", "dataset": {"path": "ogbl", **(dataset or {})}, **keys}
    reports = run_stages(folder, {"graph": graph, "held": {"use": "split_edges", "input": "graph", **(held or {})}})
    return Result(folder / reports["held"]["path"]), open_store(folder / "test.store")["held"].to_pyg()


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"pickle_protocol": 5}])
@pytest.mark.parametrize("archive", [True, False])
def test_saved_arrays_are_streamed_as_torch_loads_them(tmp_path, archive, options):
    wide, long = RNG.integers(-(1 << 40), 1 << 40, (40, 11)), RNG.integers(1 << 20, size=(2, 20_000))
    arrays = [wide, long.T, wide[0], wide[:0], wide.astype(">i4"), wide.astype("f4")[:, 3], np.array(["ab", "é"] * 99)]
    tensor = torch.from_numpy(wide)
    arrays += [tensor, tensor.T, tensor[3:, 2], tensor[::3, 1:9:2], tensor.T[2:4].T, tensor.float(), tensor[:0]]
    path = tmp_path / "split.pt"
    path.write_bytes(saved(dict(enumerate(arrays)), _use_new_zipfile_serialization=archive, **options))
    for at, found in saved_arrays(path).items():
        expected = np.asarray(arrays[at])
        assert found.shape == expected.shape
        for low, rows in ((0, 7001), (1, 7 + len(expected) // 9)) * bool(len(expected)):
            batches = list(found.batches(low, len(expected), rows))
            np.testing.assert_array_equal(np.concatenate(batches), expected.reshape(len(expected), -1)[low:])
            assert max(map(len, batches)) <= rows
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged"):
        [list(each.batches(0, each.shape[0], 9999)) for each in saved_arrays(path).values()]


class Makes:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickles_code_never_runs(tmp_path, capsys):
    for content in (pickle.dumps({"edge": Makes(made := tmp_path / "made")}), saved({"edge": np.array([Makes(made)])})):
        (tmp_path / "valid.pt").write_bytes(content)
        with pytest.raises(NotPlainError, match="never loaded"):
            saved_arrays(tmp_path / "valid.pt")
    files = raw() | {"split/time/valid.pt": saved({"edge": Makes(made)})}
    assert split(tmp_path, files)[0].facts["pairs"]["test"] == 70
    assert "numpy.savez" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"valid.pt is a pickle with \w+.mkdir.*numpy.savez"):
        split(tmp_path, files, {"split": "time"})
    assert not made.exists()


def in_files(name, spell):
    return {name.format(each, key): spell(values) for each in POOLED for key, values in POOLED[each].items()}


FORMS = {
    "pt": {f"{name}.pt": saved(arrays) for name, arrays in POOLED.items()},
    "dict": {"split_dict.pt": saved(POOLED)},
    "npz": {f"{name}.npz": arrays for name, arrays in POOLED.items()} | {"valid.pt": b"unread"},
    "npy": in_files("{}/{}.npy", np.transpose),
    "csv": {name.replace("_edge", ""): text for name, text in in_files("{}_{}.csv.gz", csv).items()},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_split_and_its_pool(tmp_path, form):
    listed = PAIRS if form == "npz" else EDGES["train"]  # held-out edges that `raw/` has too are no training edges
    held, data = split(tmp_path, raw(listed) | {f"split/target/{name}": each for name, each in FORMS[form].items()})
    assert sorted(data.edge_index.T.tolist()) == sorted(EDGES["train"].tolist())
    for ours, theirs in HELD.items():
        np.testing.assert_array_equal(held.raw(f"pairs_{ours}").read()[:, :2], EDGES[theirs])
        np.testing.assert_array_equal(held.raw(f"negatives_{ours}").read()[:, :2], POOLED[theirs]["edge_neg"])
        assert (held.facts["pairs"][f"{ours}_negatives"], held.facts["pairs"]["candidates"]) == (90, 0)


def test_weights_years_and_features_and_other_ways_to_split(tmp_path):
    weights, features = RNG.integers(1, 9, 700), RNG.random((700, 2)).round(2)
    files = raw(edge_weight=weights, edge_year=np.arange(700) // 100 + 2000, **{"edge-feat": features})
    for year, name in enumerate(HELD.values(), 2018):
        files[f"split/time/{name}.pt"] = saved(POOLED[name] | {"year": np.full(len(EDGES[name]), year)})
    _, data = split(tmp_path, files, {"edge_features": True})
    found = torch.column_stack([data.edge_index.T, data.edge_weight, data.edge_attr]).tolist()
    np.testing.assert_allclose(sorted(found), sorted(np.c_[EDGES["train"], weights, features].tolist()), 1e-6)
    pairs = split(tmp_path, files, held={"by": "time", "val": 0, "test": 200 / 900})[0].facts["pairs"]
    assert (pairs["test"], pairs["test_negatives"]) == (200, 0)
    assert split(tmp_path, files, {"split": False})[0].facts["pairs"]["train"] == 595


def triples(name, **more):
    (head, tail), count = EDGES[name].T, len(EDGES[name])
    negatives = {"head_neg": np.random.default_rng(count).integers(NODES, size=(count, 5))}
    negatives["tail_neg"] = (negatives["head_neg"] + 1) % NODES
    return {"head": head, "relation": np.arange(count) % 3 * 2, "tail": tail, **negatives, **more}


def expected_candidates(arrays, rows, relations):
    groups = []
    for row, relation in zip(rows, relations, strict=True):
        head, tail = arrays["head"][row], arrays["tail"][row]
        groups += [[head, each, relation] for each in (tail, *arrays["tail_neg"][row])]
        groups += [[each, tail, relation] for each in (head, *arrays["head_neg"][row])]
    return groups


def test_triples_come_with_their_candidates_for_either_end(tmp_path):
    files = {f"split/time/{name}.pt": saved(triples(name)) for name in HELD.values()}
    held, _ = split(tmp_path, raw(edge_reltype=triples("train")["relation"]) | files, undirected=True)
    assert (held.facts["pairs"]["relations"], held.facts["pairs"]["candidates"]) == (3, 5)
    for ours, theirs in HELD.items():
        arrays, found = triples(theirs), held.raw(f"candidates_{ours}").read().tolist()
        assert found == expected_candidates(arrays, range(len(EDGES[theirs])), arrays["relation"] // 2)
        assert held.facts["pairs"][f"{ours}_negatives"] == len(found)


def test_a_typed_folder_is_split_by_the_edge_type_that_is_named(tmp_path, capsys):
    types = [("drug", "treats", "ill"), ("drug", "causes", "ill"), ("ill", "like", "ill")]
    files = {
        "raw/num-node-dict.csv.gz": csv([["drug", "ill"], [NODES] * 2]),
        "raw/triplet-type-list.csv.gz": csv(types),
    }
    for at, triple in enumerate(types):
        own = {"edge": EDGES["train"][at::3], "edge_reltype": [2 * at] * (count := len(EDGES["train"][at::3]))}
        own["num-edge-list"] = [count]
        files |= {f"raw/relations/{'___'.join(triple)}/{name}.csv.gz": csv(each) for name, each in own.items()}
    for name in HELD.values():
        heads, _, tails = zip(*(types[at % 3] for at in range(len(EDGES[name]))), strict=True)
        files[f"split/random/{name}.pt"] = saved(triples(name, head_type=list(heads), tail_type=list(tails)))
    held, data = split(tmp_path, files, {"task": "causes"}, undirected=True)
    assert [data[each].num_edges for each in types[:2]] == [234, 233]
    assert held.raw("candidates_test").read().tolist() == expected_candidates(
        triples("test"), range(1, 120, 3), [0] * 40
    )
    split(tmp_path, files, held={"edge_type": "like"})
    assert "name that in `dataset.task`" in capsys.readouterr().err
    text = write_starter(tmp_path / "ogbl").read_text()
    assert "task: treats" in text and "by: column, edge_type: treats" in text and "metric: mrr" in text


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        ({"pairs": PAIRS}, r"has \['pairs'\] for the split valid"),
        ({"edge": PAIRS[:, :1]}, r"`edge` holds int64 in shape \(900, 1\)"),
        ({"edge": PAIRS + 1}, r"valid.npz, edge \d+ \(from 0\).*300"),
        ({"edge": PAIRS, "edge_neg": PAIRS - 1}, "`edge_neg` has -1, and the nodes are 0 to 299"),
        ({"source_node": [1, 2], "target_node": [3, 4], "target_node_neg": [[5, 6]]}, "`target_node_neg` has 1 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_split_is_named(tmp_path, valid, message):
    with pytest.raises(InputError, match=message):
        split(tmp_path, raw() | {"split/time/valid.npz": valid})


def ogb_scores(folder, files, metric):
    """Score by dot products of small whole numbers, which tie often. Return the metrics, and the nodes' rows."""
    rows = np.arange(NODES * 3).reshape(NODES, 3) ** 2 % 101 % 5 - 2.0
    write_files(folder / "ogbl", files | {"raw/node-feat.csv.gz": csv(rows)})
    torch.save({"lins.0.weight": torch.eye(3), "lins.0.bias": torch.zeros(3)}, folder / "init.pt")
    keys = {"model": {"name": "mlp", "layers": 1, "out": 3}, "epochs": 0, "init": "init.pt", "metric": metric}
    return run_stages(folder, link_stages({"dataset": "ogbl"}, **keys))["model"]["metrics"], rows


@pytest.mark.parametrize("k", [1, 20, 90, 91])
def test_hits_against_a_pool_are_ogbs(tmp_path, k):
    files = raw() | {f"split/target/{name}": each for name, each in FORMS["pt"].items()}
    metrics, rows = ogb_scores(tmp_path, files, f"hits@{k}")
    for ours, theirs in HELD.items():
        positive, pool = (rows[POOLED[theirs][key]].prod(1).sum(1) for key in ("edge", "edge_neg"))
        assert metrics[ours] == (1 if len(pool) < k else (positive > np.sort(pool)[-k]).mean())


@pytest.mark.parametrize("metric", ["mrr", "hits@3"])
def test_ranks_among_a_data_sets_candidates_are_ogbs(tmp_path, metric):
    files = {f"split/time/{name}.pt": saved(triples(name)) for name in HELD.values()}
    metrics, rows = ogb_scores(tmp_path, raw(edge_reltype=triples("train")["relation"]) | files, metric)
    groups = np.array(expected_candidates(triples("test"), range(120), [0] * 120))
    own, others = np.split(rows[groups[:, :2]].prod(1).sum(1).reshape(-1, 6), [1], 1)
    ranks = 1 + ((others > own).sum(1) + (others >= own).sum(1)) / 2
    assert (ranks % 1).any()
    assert metrics["test"] == pytest.approx((1 / ranks if metric == "mrr" else ranks <= 3).mean())
