"""`outcrop init` writes a recipe that runs as it is."""

import numpy as np
import pytest
from graphs import public
from ingesting import write_files
from test_datasets import graphbolt, ogb
from typer.testing import CliRunner

from outcrop.pipeline import InputError, run
from outcrop.pipeline.cli.commands import app, write_starter
from outcrop.pipeline.recipe.yaml_document import parse_yaml


def init(folder):
    return CliRunner().invoke(app, ["init", str(folder)], catch_exceptions=False)


def started(folder):
    assert init(folder).exit_code == 0
    return run(folder / "recipe.yaml", overrides={"stages.model.epochs": 2})


@pytest.mark.parametrize(
    ("pattern", "metric", "features"),
    [
        ("cora/*", "accuracy", 1433),
        ("minesweeper/*", "roc_auc", 7),
        ("blogcatalog3/*", "f1_micro", 64),
        ("formats/cora.c*", "accuracy", 1433),
    ],
)
def test_public_folders(tmp_path, pattern, metric, features):
    for path in public("").glob(pattern):
        (tmp_path / path.name).symlink_to(path)
    reports = started(tmp_path)
    assert (reports["model"]["metrics"]["metric"], reports["graph"]["metrics"]["features"]) == (metric, features)
    assert (tmp_path / "predictions.parquet").exists()


ROWS = "".join(f"n{node},x,{node / 3},{node % 2},{node / 7}\n" for node in range(20))


@pytest.mark.parametrize(
    ("files", "metric", "features"),
    [
        (ogb(), "accuracy", 5),
        (graphbolt(), "accuracy", 5),
        ({"edges.csv": ",u,v\n0,1,2\n", "nodes.txt": "0 a train\n1 b train\n2 c test\n"}, "accuracy", 64),
        (
            {"edges.txt": "0 1\n", "x.txt": "0.5 1\n1.5 2\n0 0\n", "y.txt": "0\n1\n2\n", "split/train.txt": "0\n1\n"},
            "accuracy",
            2,
        ),
        (
            {
                "edge_index.npy": [[0, 1, 2], [1, 2, 3]],
                "x.npy": np.eye(9),
                "y.npy": np.arange(9) % 3,
                "train.npy": [0, 1, 2],
            },
            "accuracy",
            9,
        ),
        (
            {
                "it's: #links.csv": "id,Source,Target,Weight\n0,n1,n2,2\n",
                "nodes.csv": "node,note,a: b,on,target\n" + ROWS,
            },
            "rmse",
            2,
        ),
    ],
)
def test_other_folders(tmp_path, files, metric, features):
    write_files(tmp_path, files)
    reports = started(tmp_path)
    assert (reports["model"]["metrics"]["metric"], reports["graph"]["metrics"]["features"]) == (metric, features)


def test_with_no_labels_and_few_edges_it_stops_at_the_tiles_and_overwrites_nothing(tmp_path):
    assert "no file of edges" in init(tmp_path).stderr
    write_files(tmp_path, {"web.txt": "# a list\n1 2\n", "README.txt": "About it."})
    assert init(tmp_path).exit_code == 0
    assert list(run(tmp_path / "recipe.yaml")) == ["graph", "parts", "tiles"]
    (tmp_path / "recipe.yaml").write_text("mine")
    assert (init(tmp_path).exit_code, (tmp_path / "recipe.yaml").read_text()) == (2, "mine")


RING = {"edges.csv": "src,dst\n" + "".join(f"{node},{(node + 1) % 12}\n" for node in range(12))}
LABELS = {"labels.npy": np.arange(12) % 3}


def rows(header, form, order=range(12)):
    """`form` spells a row from its node n, a class k, a flag b and its opposite c, and a fraction f."""
    return header + "".join(form.format(n=n, k=n % 3, b=n % 2, c=1 - n % 2, f=n + 0.5) + "\n" for n in order)


def written(folder, files):
    write_files(folder, RING | files)
    text = write_starter(folder).read_text()
    stages = parse_yaml(text, "recipe")["stages"]
    return stages["graph"] | {"task": stages.get("model", {}).get("task")}, text


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"nodes.csv": rows("name,key,class,is_train,test,a\n", "p{n},{n},{k},{b},{c},{f}")},
            {
                "nodes": {
                    "path": "nodes.csv",
                    "id": "key",
                    "split": {"train": "is_train", "test": "test"},
                    "label": "class",
                    "features": ["a"],
                }
            },
        ),
        (
            {"nodes.csv": rows("id,x,y,target,part\n", "{n},{f},{f},{k},train")},
            {"nodes": {"path": "nodes.csv", "split": "part", "label": "target", "features": ["x", "y"]}},
        ),
        ({"features.csv": rows("", "{n},{f},{k}", range(11, -1, -1))}, {"task": None}),
        (
            {"nodes.csv": rows("id,label,valid,humid,group_id,target,y_true\n", "{n},{k},{b},{f},{k},{k},{k}")},
            {"nodes": {"path": "nodes.csv", "features": ["valid", "humid"]}},
        ),
        (
            {"nodeFeatures.npy": np.eye(12), "trainIdx.npy": [0, 1], "testset.txt": "2\n", **LABELS},
            {"features": "nodeFeatures.npy", "split": {"train": "trainIdx.npy", "test": "testset.txt"}},
        ),
        ({"nodes.txt": rows("", "{n} {f} {f}")}, {"task": None}),
        ({"labels.csv": rows("", "{k}"), "x.npy": np.eye(12)}, {"labels": {"path": "labels.csv", "header": False}}),
        ({"labels.csv": rows("0\n", "{k}"), "x.npy": np.eye(12)}, {"labels": {"path": "labels.csv", "header": True}}),
        ({"labels.csv": rows("", "{k}")}, {"labels": {"path": "labels.csv", "header": False}}),
        ({"x.csv": rows("a,b\n", "{f},{k}"), **LABELS}, {"features": {"path": "x.csv", "header": True}}),
        ({"labels.csv": rows("node,kind\n", "{n},{b}")}, {"task": "binary"}),
        ({"labels.npy": np.eye(4)[np.arange(12) % 4, 1:]}, {"task": "multiclass", "unlabelled": [0]}),
        ({"labels.npy": np.tri(12, 3)}, {"task": "multilabel"}),
        ({"edges.csv": rows(",u,v\n", "{n},{n},{k}")}, {"edges": "edges.csv"}),
        ({"nodes.csv": rows("id,label,age\n0,0,\n", "{n},{k},{f}", range(1, 12))}, {"encode": "auto"}),
        ({"nodes.csv": rows("id,label,income\n", "{n},{k},{n}000")}, {"encode": "auto"}),
        ({"nodes.csv": rows("id,label,a\n", "{n},{k},{f}")}, {"encode": None, "unknown_ids": None}),
        (
            {"nodes.csv": rows("id,label,born\n", "{n},{k},2{k}/1{b}/1990")},
            {"encode": {"columns": {"born": "%d/%m/%Y"}}},
        ),
        (
            {
                "users.csv": rows("id,city,churned\n", "{n},c{k},{b}"),
                "orders.csv": rows("id,user_id,total\n", "{n},{k},{f}", range(30)),
                "branches.csv": rows("id,size\n", "{n},{f}", range(7)),
                "cases.csv": rows("user_id,kind\n", "{n},x{b}", range(3)),
                "labels.csv": "id,user_id,verdict,reviewed\n"
                + "".join(f"{n},{11 - n},v{n % 3},{n % 2}\n" for n in range(12)),
            },
            {
                "nodes": [
                    {"path": "users.csv", "id": "id", "features": ["city"]},
                    {"path": "labels.csv", "id": "user_id", "label": "verdict"},
                ]
            },
        ),
        (
            {"users.csv": rows("id,score,is_fraud\n", "{n},{f},{b}")},
            {"nodes": {"path": "users.csv", "label": "is_fraud", "features": ["score"]}},
        ),
        ({"labels.csv": rows("id,label\n", "{n},{k}", range(9))}, {"nodes": "labels.csv", "unknown_ids": "add"}),
        (
            {
                "users.csv": rows("user_id,city,is_fraud\n", "{n},c{k},{b}"),
                "shops.csv": rows("shop_id,size\n", "{n},{f}"),
                "scores.csv": rows("id,prediction\n", "{n},{b}"),
                "labels.csv": rows("user_id,is_fraud,reviewer,reviewed\n", "{n},{b},r{k},20{n:02}-01-01"),
            },
            {
                "nodes": [
                    {"path": "users.csv", "id": "user_id", "features": ["city"]},
                    {"path": "labels.csv", "id": "user_id", "label": "is_fraud"},
                ],
                "split": {"time": "reviewed", "val": 0.2, "test": 0.2},
            },
        ),
        (
            {"nodes.csv": rows("id,label\n", "{n},{k}"), "splits.csv": rows("id,split\n", "{n},train", range(9))},
            {
                "nodes": [
                    {"path": "nodes.csv", "id": "id", "label": "label"},
                    {"path": "splits.csv", "id": "id", "split": "split"},
                ]
            },
        ),
    ],
)
def test_what_it_writes(tmp_path, files, expected):
    keys, _ = written(tmp_path, files)
    assert {key: keys.get(key) for key in expected} == expected
    assert run(tmp_path / "recipe.yaml", ["graph"])["graph"]["metrics"]["nodes"] == 12


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"nodes.csv": rows("id,x,y\n", "{n},{f},{f}")}, "or a coordinate.*`nodes.label`"),
        ({"nodes.csv": rows("id,class,target\n", "{n},{k},{b}")}, "could be the label.*`nodes.label`"),
        ({"nodes.csv": rows("id,category,is_fraud\n", "{n},{k},{b}")}, "could be the label.*`nodes.label`"),
        ({"nodes.txt": rows("", "{n} {f} {f} {b}")}, "column 3 could be the label.*`nodes.label`"),
        ({"nodes.csv": rows("id,label,train_mask_0,train_mask_1\n", "{n},{k},{b},{c}")}, "`nodes.split.train`"),
        ({"nodes.csv": rows("id,label,fold\n", "{n},{k},{k}")}, "'fold' could hold it.*`split`"),
        ({"nodes.csv": rows("id,label,test\n", "{n},{k},{b}")}, "'test' could hold it"),
        ({"nodes.csv": rows("id,label,holdout\n", "{n},{k},{b}")}, "'holdout' could hold it"),
        ({"nodes.csv": rows("id,label,usage\n0,0,eval\n", "{n},{k},Training", range(1, 12))}, "'usage' could hold it"),
        ({"nodes.csv": rows("f0,f1,label\n", "{f},{f},{k}")}, "no column of ids.*`nodes.id`"),
        ({"features.csv": rows("a,b,label\n", "{f},{f},{k}")}, "'label' does not look like that"),
        ({"features.csv": rows("a,train_mask\n", "{f},{b}"), **LABELS}, "'train_mask' does not look like that"),
        ({"train.csv": rows("id,label\n", "{n},{k}")}, "holds 'label' beside the ids"),
        ({"role.json": "{}", "x.npy": np.eye(12), **LABELS}, "role.json could hold it"),
        ({"labels.csv": rows("id,value,is_estimate\n", "{n},{f},{b}")}, "could be the label.*`nodes.label`"),
        ({"users.feather": b"", **LABELS}, "users.feather could hold them"),
        ({"users.csv": rows("user,age\n", "{k},{f}"), **LABELS}, "users.csv could hold them"),
        ({"nodes.csv": rows("id,a\n", "{n},{f}"), "nodes_2.csv": rows("id,a\n", "{n},{f}")}, "have the same columns"),
        ({"nodes.csv": rows("id,a\n", "{n},{f}"), "node_events.csv": rows("id,b\n", "{k},{b}")}, "several files"),
        ({"features.pt": b"", **LABELS}, "features.pt could hold them"),
        ({"bow.npy": np.eye(12), **LABELS}, "bow.npy could hold them"),
        ({"splits.npz": {"train": [0]}, **LABELS}, "splits.npz could hold it"),
        ({"y_train.npy": [0, 1]}, "labels of one split"),
        ({"labels.csv": rows("0\n", "{k}")}, "could be data, or a header"),
        ({"labels.csv": rows("id,label\n", "{n},{k}", range(11, -1, -1)), "x.npy": np.eye(12)}, "x.npy has none"),
    ],
)
def test_where_it_cannot_tell_it_stops(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        written(tmp_path, files)
    assert not (tmp_path / "recipe.yaml").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"users.csv": rows("id,label,born\n", "{n},{k},01/1{b}/1990")}, "line 2, 'born'.*its form"),
        ({"users.csv": rows("user_id,label,a\n", "{n},{k},{f}", [*range(30), 5])}, "line 32: id 5 is already"),
    ],
)
def test_what_cannot_be_read_is_named_by_the_run_and_not_left_out(tmp_path, files, message):
    written(tmp_path, files)
    with pytest.raises(InputError, match=message):
        run(tmp_path / "recipe.yaml", ["graph"])


def test_names_settle_the_endpoints_beside_a_serial_id(tmp_path):
    ends = np.random.default_rng(0).integers(1, 300, (900, 2))
    edges = "id,sender_id,receiver_id\n" + "".join(f"{at},{one},{other}\n" for at, (one, other) in enumerate(ends, 1))
    written(tmp_path, {"edges.csv": edges})
    assert run(tmp_path / "recipe.yaml", ["graph"])["graph"]["metrics"]["nodes"] == len(np.unique(ends))


def test_every_file_and_column_is_used_or_named(tmp_path):
    files = {
        "edges.csv": rows("src,dst,since\n", "{n},{k},2020"),
        "nodes.csv": rows('id,label,a,city,"two\nlines"\n', "{n},{k},{f},Oslo,"),
        "notes.pdf": b"",
        "README.md": "",
    }
    assert [line.strip() for line in written(tmp_path, files)[1].splitlines() if "Not used" in line] == [
        "# Not used: README.md",
        "# Not used: notes.pdf",
        "# Not used, of the columns of edges.csv: [since]",
        '# Not used, of the columns of nodes.csv: [city, "two\\nlines"]',
    ]
