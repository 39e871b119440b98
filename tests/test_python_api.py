"""`import outcrop`: recipes as dicts that hold a program's own objects, and `from_pyg`."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy import sparse
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData

import outcrop
import outcrop.pipeline
from outcrop import InputError
from outcrop.pipeline.recipe.object_files import write_object
from outcrop.pipeline.stage.code_digest import code_digest

NODES = 12
RING = np.stack([np.arange(NODES), (np.arange(NODES) + 1) % NODES])
X = np.arange(3 * NODES, dtype=np.float32).reshape(NODES, 3) % 5
GRAPH = {"edges": RING, "features": X, "labels": np.arange(NODES) % 2, "split": {"train": np.arange(8)}}

NOTEBOOK = """
import torch
from torch_geometric.nn import MessagePassing

SCALE, NAMES = 2.0, {"a", "b", "c"}

def activate(x):
    return (SCALE * len(NAMES) * x).tanh()

class Conv(MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j):
        return x_j

class Net(torch.nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.first, self.conv, self.last = torch.nn.Linear(3, width), Conv(), torch.nn.Linear(width, 2)

    def forward(self, x, edge_index):
        return self.last(self.conv(activate(self.first(x)), edge_index))
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def notebook(monkeypatch):
    """Runs a cell in `__main__`, with no file that holds its source."""
    main = type(sys)("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    return lambda cell: exec(cell, vars(main)) or main


def ingest(**keys):
    status = outcrop.run({"store": "g.store", "stages": {"graph": {"use": "ingest", **keys}}})["graph"]["status"]
    return status, outcrop.open_store("g.store")["graph"]


def training(model, **keys):
    stages = {
        "graph": {"use": "ingest", **GRAPH},
        "parts": {"use": "partition", "input": "graph"},
        "tiles": {"use": "bcsr", "input": "parts"},
        "model": {"use": "train", "input": "tiles", "model": model, "epochs": 1, **keys},
    }
    return {"store": Path("g.store"), "stages": stages}


def test_the_package_exports_the_engines_names_and_imports_nothing_large():
    assert all(getattr(outcrop, name) is getattr(outcrop.pipeline, name) for name in outcrop.pipeline.__all__)
    script = "import sys, outcrop; outcrop.run; assert not {'torch', 'numba', 'pyarrow', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_objects_are_keyed_by_contents_and_leave_nothing_behind(tmp_path):
    keys = GRAPH | {"features": X.copy()}
    assert ingest(**keys)[0] == "ran"
    assert keys["edges"] is RING and keys["split"].keys() == {"train"}
    strided = torch.from_numpy(X).t().contiguous().t().requires_grad_()
    assert ingest(**keys | {"features": strided, "edges": {"path": EdgeIndex(torch.from_numpy(RING))}})[0] == "reused"
    keys["features"][5, 1] += 1
    status, graph = ingest(**keys)
    assert status == "ran" and np.array_equal(graph.features.compute(), keys["features"])
    assert [path.name for path in tmp_path.iterdir()] == ["g.store"] and not any(tmp_path.glob("g.store/scratch/*"))
    assert not any("objects-" in path.read_text() for path in tmp_path.glob("g.store/*.json"))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x > 0,
        lambda x: x.astype(">f8"),
        np.asmatrix,
        lambda x: torch.from_numpy(x).bfloat16(),
        lambda x: torch.from_numpy(x).to_sparse(),
        sparse.csc_array,
        sparse.lil_matrix,
        lambda x: pd.Series(list(x)),
        lambda x: pa.chunked_array([list(x[:5]), list(x[5:])]),
    ],
)
@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_kinds_of_array(convert):
    eye = np.eye(NODES, dtype=np.float32)
    assert np.array_equal(ingest(edges=RING, features=convert(eye))[1].features.compute(), eye)


def test_frames_with_an_index_categories_gaps_and_numbers_as_names():
    names = pd.Index(["c", "a", "b"], name="id")
    nodes = pd.DataFrame({"label": pd.array([7, None, 3], "Int64"), 5: [0.5, 1.5, 2.5]}, names)
    edges = pd.DataFrame({0: pd.Categorical(["a", "b", "z"]), 1: ["b", "c", "z"]}, [9, 4, 2]).iloc[:2]
    before = nodes.copy()
    graph = ingest(edges=edges, nodes={"path": nodes, "features": "5"}, split={"train": names[:1]})[1]
    data = graph.to_pyg()
    assert graph.ids.tolist() == ["c", "a", "b"] and data.edge_index.tolist() == [[2, 1], [0, 2]]
    assert data.y.tolist() == [1, -1, 0] and data.x[:, 0].tolist() == [0.5, 1.5, 2.5] and nodes.equals(before)
    assert data.train_mask.tolist() == [True, False, False]
    words = pd.Series(["y", None, "x"], dtype="category")
    assert ingest(edges=edges, nodes=nodes[[]], labels=words)[1].to_pyg().y.tolist() == [1, -1, 0]


def test_an_unnamed_index_of_text_holds_ids_and_mixed_columns_are_text():
    nodes = pd.DataFrame({"label": pd.cut([1, 9, np.nan], [0, 5, 10]), "notes": [1, pd.NA, {}]}, ["b", "1", "a"])
    graph = ingest(edges=pd.DataFrame({"src": [1, "a"], "dst": "b"}), nodes=nodes)[1]
    assert graph.ids.tolist() == ["b", "1", "a"] and graph.to_pyg().y.tolist() == [0, 1, -1]


def test_a_tables_bytes_do_not_depend_on_its_chunks_or_its_library(tmp_path):
    class Stream:  # as Polars hands over a frame
        def __arrow_c_stream__(self, requested_schema=None):
            return table.cast(pa.schema({"n": pa.int64(), "text": pa.string_view()})).__arrow_c_stream__()

    table = pa.table({"n": np.arange(70_000), "text": np.arange(70_000).astype(str)})
    coded = table.set_column(1, "text", table["text"].dictionary_encode())
    for at, each in enumerate([table, pa.concat_tables([table[:3], table[3:]]), coded, table.to_pandas(), Stream()]):
        write_object(each, tmp_path / str(at))
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    assert pq.read_table("0").cast(table.schema).equals(table)


def test_a_large_array_is_not_copied_whole(tmp_path):
    edges = np.broadcast_to(np.int64(1), (4_000_000, 2)).T
    tracemalloc.start()
    write_object(edges, tmp_path / "edges")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < edges.nbytes / 4 and np.load(tmp_path / "edges", "r").shape == edges.shape


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"features": np.where(X == 4, np.nan, X)}, r"graph: stages\.graph\.features, row 1, column 1 "),
        ({"features": sparse.eye_array(5)}, r"one for each row of stages\.graph\.features\)"),
        ({"features": X[..., None]}, r"^stages\.graph\.features: it holds float32 in shape \(12, 3, 1\)"),
        ({"edges": pd.DataFrame({"src": [1j], "dst": 2})}, r"^stages\.graph\.edges: cannot read this DataFrame"),
        ({"edges": {"path": pa.table({"a": [1], "b": [2]}), "src": "c"}}, r": stages\.graph\.edges has no column 'c'"),
        ({"undirected": X}, r"^stages\.graph\.undirected: this key takes no table or array"),
        ({"edge": RING}, r"^stages\.graph\.edge: unknown key"),
    ],
)
def test_errors_name_the_key(tmp_path, keys, message):
    with pytest.raises(InputError, match=message) as caught:
        ingest(**GRAPH | keys)
    assert "objects-" not in str(caught.value) and not any(tmp_path.glob("g.store/scratch/*"))


def test_what_is_no_class_and_no_path_is_refused():
    with pytest.raises(InputError, match=r"stages\.model\.model\.class: got a model that is already built"):
        outcrop.run(training({"class": torch.nn.Linear(1, 1)}))
    with pytest.raises(InputError, match=r"stages\.model\.model\.args\.w.*takes no table or array"):
        outcrop.run(training({"class": torch.nn.Linear, "args": {"w": X}}))
    recipe = training({"name": "gcn"})
    recipe["stages"]["out"] = {"use": "predict", "input": "tiles", "trained": "model", "to": X}
    with pytest.raises(InputError, match=r"stages\.out\.to: this key takes no table"):
        outcrop.run(recipe)


def test_a_notebooks_class_trains_predicts_and_runs_again_when_edited(notebook):
    def statuses():
        recipe = training({"class": main.Net, "args": {"width": np.int64(4)}})
        recipe["stages"]["out"] = {"use": "predict", "input": "tiles", "trained": "model", "to": "out.parquet"}
        return [report["status"] for report in outcrop.run(recipe).values()][-2:]

    def predict_elsewhere():
        stages = {name: {"use": "open", "store": "g.store", "name": name} for name in ("tiles", "model")}
        stages["out"] = {"use": "predict", "input": "tiles", "trained": "model", "logits": False}
        return outcrop.run({"store": "other.store", "stages": stages}, force=["out"])

    main = notebook(NOTEBOOK)
    assert statuses() == ["ran", "ran"] and len(pq.read_table("out.parquet")) == NODES
    assert statuses() == ["reused", "reused"]  # though PyG has since added to `Conv`
    notebook("SCALE = 3.0")
    with pytest.raises(InputError, match=r"Net of __main__ was given from Python.*has changed"):
        predict_elsewhere()
    assert statuses() == ["ran", "ran"]
    assert predict_elsewhere()["out"]["status"] == "ran"
    notebook("del Net")
    with pytest.raises(InputError, match=r"Net of __main__ was given from Python.*not defined here"):
        predict_elsewhere()


def test_a_class_of_a_module_runs_as_it_was_imported(tmp_path, monkeypatch):
    (tmp_path / "imported_nets.py").write_text(NOTEBOOK)
    monkeypatch.syspath_prepend(tmp_path)
    nets = __import__("imported_nets")
    (tmp_path / "imported_nets.py").write_text("raise RuntimeError")
    losses = outcrop.run(training({"class": nets.Net}))["model"]["metrics"]["loss"]
    nets.SCALE = 0.1
    assert outcrop.run(training({"class": nets.Net}))["model"]["metrics"]["loss"] != losses
    del sys.modules["imported_nets"]


def test_a_loss_may_be_a_closure():
    def trained(scale):
        def loss(outputs, labels):
            return scale * torch.nn.functional.cross_entropy(outputs, labels, reduction="none")

        return outcrop.run(training({"name": "gcn"}, loss=loss))["model"]

    first, doubled, again = trained(1), trained(2), trained(1)
    assert doubled["metrics"]["loss"] == pytest.approx([2 * each for each in first["metrics"]["loss"]])
    assert again["status"] == "reused"


@pytest.mark.parametrize(
    ("uses", "edit"),
    [
        ("def f(): return g()\ndef g(): return 1", "def g(): return 1.0"),
        ("def f(): return [K for _ in 'a']\nK = [1]", "K.append(2)"),
        ("def f(k=1): return k", "f.__defaults__ = (2,)"),
        ("class B:\n k = 1\nclass f(B): pass", "B.k = 2"),
        ("class f:\n @property\n def p(self): return K\nK = 1", "K = 2"),
        ("import torch\n@torch.no_grad()\ndef f(): return W\nW = torch.ones(3)[::2]", "W[1] = 2"),
        ("import numpy\ndef f(): return W\nW = numpy.ones((3, 3))[:, 1]", "W[1] = 2"),
        ("import pandas\ndef f(): return T\nT = pandas.DataFrame({'a': ['x'], 'b': [1]})", "T.loc[0, 'a'] = 'y'"),
        ("import argparse\ndef f(): return args.k\nargs = argparse.Namespace(k=1)", "args.k = 2"),
        ("import functools\n@functools.cache\ndef g(): return K\nf = functools.partial(g)\nK = 1", "K = 2"),
        ("import torch\ndef f(x): return act(x)\nact = torch.relu", "act = torch.tanh"),
        ("import torch\nf = torch.nn.CrossEntropyLoss(torch.ones(2))", "f.weight[0] = 2"),
        ("def f(): return globals()['K']\nK = 1", "K = 2"),
        ("import helper\ndef f(): return g(helper)\ndef g(module): return module.K", "helper.K = 2"),
        ("import dataclasses as d\ndef f(): return C()\nC = d.make_dataclass('C', [('k', int, 1)])", "C.k = 2"),
        ("import helper\ndef f(): return helper.K", "helper.K = 2"),
        ("def f():\n from helper import K\n return K", "import helper; helper.K = 2"),
    ],
)
def test_a_hash_covers_all_that_the_code_uses_and_no_more(notebook, tmp_path, monkeypatch, uses, edit):
    (tmp_path / "helper.py").write_text("K, other = 1, 1")
    monkeypatch.syspath_prepend(tmp_path)
    first = code_digest(notebook(uses).f)
    assert code_digest(notebook(f"# a comment\n\n{uses}\nimport helper; helper.other = unused = [2]").f) == first
    assert code_digest(notebook(edit).f) != first
    del sys.modules["helper"]


def test_code_that_cannot_be_read_is_never_reused(notebook):
    main = notebook("def f(): return next(numbers)\nnumbers = (each for each in (1, 2))")
    assert code_digest(main.f) != code_digest(main.f)


def test_a_hash_is_the_same_in_another_process(notebook):
    cell = "import re\nNAMES = {'a', 'b', 'c', 'd'}\nclass A:\n def f(self): return NAMES, 'x' in {'y', 'z'}, re, A"
    script = f"{cell}\nfrom outcrop.pipeline.stage.code_digest import code_digest\nprint(code_digest(A)[0])"
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True).strip() == code_digest(notebook(cell).A)[0]
    )


def edge_rows(data):
    values = [data[name].reshape(data.num_edges, -1) for name in ("edge_weight", "edge_attr", "edge_type")]
    return sorted(torch.cat([data.edge_index.t(), *values], 1).tolist())


def test_from_pyg_keeps_everything_as_listed():
    everyone = torch.ones(6, dtype=torch.bool)
    data = Data(
        x=torch.rand(6, 2, requires_grad=True),
        y=torch.tensor([0, 4, -1, 255, 4, 0]),
        edge_index=torch.tensor([[0, 1], [0, 1], [2, 2], [1, 0], [3, 1]]).t(),
        edge_weight=torch.tensor([0.0, -2, 1, 5, 0.5]),
        edge_attr=torch.rand(5, 3),
        edge_type=torch.tensor([3, 0, 0, 3, 1]),
        train_mask=everyone,
        val_mask=everyone[:, None],
    )
    graph = outcrop.from_pyg(data, store="g.store", parts=2, threads=1)
    found = graph.to_pyg()
    assert edge_rows(found) == edge_rows(data) and graph.ids.tolist() == list(range(6))
    assert found.x.equal(data.x) and found.y.equal(data.y)
    assert found.train_mask.all() and found.val_mask.all() and not found.test_mask.any()
    assert list(json.loads(Path("g.store/names.json").read_text())) == ["graph", "parts", "tiles"]


NAN = float("nan")


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([[1], [-1], [1]], [1, -1, 1]),
        ([True, False, True], [1, 0, 1]),
        ([7.0, NAN, -1.0], [7.0, NAN, -1.0]),
        ([-3, 2, -999], [-3.0, 2.0, -999.0]),
        ([[0, 1], [-1, -1], [1, 1]], [[0.0, 1.0], [NAN, NAN], [1.0, 1.0]]),
        ([[0.5, 1], [-1, -1], [-999, 1]], [[0.5, 1], [-1, -1], [-999, 1]]),
    ],
)
def test_from_pyg_gives_the_labels_back(y, expected):
    data = Data(y=torch.tensor(y), edge_index=torch.tensor([[0], [1]]), num_nodes=3)
    found = outcrop.from_pyg(data, "g.store").to_pyg().y
    torch.testing.assert_close(found, torch.tensor(expected), equal_nan=True)


@pytest.mark.parametrize("edges", [[[], []], [[0, 0], [1, 1]]])
def test_from_pyg_needs_only_the_number_of_nodes(edges):
    found = outcrop.from_pyg(Data(edge_index=torch.tensor(edges).long(), num_nodes=4), "g.store").to_pyg()
    assert (found.num_nodes, found.edge_index.tolist(), found.x, found.y) == (4, edges, None, None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train_mask": torch.ones(3, 10, dtype=torch.bool)}, r"data\.train_mask has 10 columns.*Choose one split"),
        ({"val_mask": torch.tensor([0, 1, 2])}, "index_to_mask"),
        ({"y": torch.tensor([1])}, r"data\.y is int64 in shape \(1,\), and there are 3 nodes"),
        ({"edge_index": torch.tensor([[0], [3]])}, r"data\.edge_index names node 3"),
        ({"x": torch.full((3, 1), NAN)}, r"data\.x, row 0, column 0"),
    ],
)
def test_from_pyg_names_the_attribute_at_fault(keys, message):
    with pytest.raises(InputError, match=message):
        outcrop.from_pyg(Data(**{"edge_index": torch.tensor([[0], [1]]), "num_nodes": 3} | keys), "g.store")


def test_from_pyg_refuses_other_things():
    with pytest.raises(InputError, match="no edge types"):
        outcrop.from_pyg(HeteroData(), "g.store")
    with pytest.raises(InputError, match=r"unknown key 'memroy'\. Did you mean 'memory'"):
        outcrop.from_pyg(Data(num_nodes=1), "g.store", memroy="1GiB")
