"""Lists and numbers as labels, in every form that they come in."""

import numpy as np
import pytest
import scipy.sparse as sp
from graphs import TINY, arrays_of, flat, run_stages, weights_of
from ingesting import ingest, write_files

from outcrop.pipeline import InputError

NAN = np.nan
FLAGS = np.array([[1, 0, 1], [0, 1, 0], [NAN] * 3, [0, 0, 1]])


def labelled(folder, files, **keys):
    graph, report = ingest(folder, {"edges.csv": "0,1\n", **files}, TINY, **keys)
    return graph.to_pyg().y.numpy(), arrays_of(report)["classes"].tolist()


def column(*cells, delimiter=","):
    return {
        "nodes.csv": f"id{delimiter}label\n" + "".join(f'{at}{delimiter}"{cell}"\n' for at, cell in enumerate(cells))
    }


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        (column("10;2", "9", "", "10"), [2, 9, 10]),
        (column("c; a;", "b", ";", "c;c", delimiter=";"), ["a", "b", "c"]),
        ({"nodes.parquet": {"id": range(4), "label": [["a", "c"], ["b"], None, ["c"]]}}, ["a", "b", "c"]),
        ({"nodes.parquet": {"id": range(4), "label": [[0, 2], [1], [], [2]]}}, [0, 1, 2]),
        ({"nodes.parquet": {"id": range(4), "label": [[1, 0, 1], [0, 1, 0], None, [0, 0, 1]]}}, [0, 1, 2]),
        ({"labels.npy": FLAGS}, [0, 1, 2]),
        ({"labels.npy": np.nan_to_num(FLAGS, nan=-1).astype("i1")}, [0, 1, 2]),
        ({"labels.npz": sp.csc_array(FLAGS)}, [0, 1, 2]),
    ],
)
def test_several_labels(tmp_path, files, classes):
    y, found = labelled(tmp_path, files)
    np.testing.assert_array_equal(y, FLAGS)
    assert found == classes


def test_a_column_for_each_label(tmp_path):
    files = {"nodes.csv": "id,x,y,z\n0,1,0,True\n1,0,1,False\n2,,,\n3,0,0,True\n"}
    y, classes = labelled(tmp_path, files, nodes={"path": "nodes.csv", "label": "x..z"})
    np.testing.assert_array_equal(y, FLAGS)
    assert classes == ["x", "y", "z"]


@pytest.mark.parametrize(
    "files",
    [
        column("-1", ".5", "NA", "2e1"),
        column("-1,0", "0,5", "", "20", delimiter=";"),
        {"labels.npy": [-1, 0.5, NAN, 20]},
    ],
)
def test_numbers_keep_minus_one(tmp_path, files):
    np.testing.assert_array_equal(labelled(tmp_path, files)[0], [-1, 0.5, NAN, 20])


def test_minus_one_is_a_label_among_other_negative_numbers(tmp_path):
    assert labelled(tmp_path, column(-2, -1, 0))[1] == [-2, -1, 0]


def test_too_many_whole_numbers_for_classes_are_numbers(tmp_path):
    values = np.arange(100_010)
    np.testing.assert_array_equal(labelled(tmp_path, {"labels.npy": values})[0], values.astype("f4"), strict=True)


@pytest.mark.parametrize(
    ("files", "keys", "expected", "classes"),
    [
        (column(1, 2, "unknown"), {}, [0, 1, -1], [1, 2]),
        (column("cat", "Unknown", "?", "dog", "-1", "null"), {}, [0, -1, -1, 1, -1, -1], ["cat", "dog"]),
        (column(0, -100, 1, -1), {}, [0, -1, 1, -1], [0, 1]),
        ({"labels.npy": [0.0, -100, 1]}, {}, [0, -1, 1], [0, 1]),
        (column(-1, 1, "", -100), {}, [0, 1, -1, -1], [-1, 1]),
        ({"labels.npy": [1, -1, 1]}, {}, [1, 0, 1], [-1, 1]),
        (column("+1", "-1.0"), {}, [1, 0], [-1, 1]),
        (column("none", "mild"), {}, [1, 0], ["mild", "none"]),
        (column("None", "Mild"), {}, [1, 0], ["Mild", "None"]),
        (column("+", "-"), {}, [0, 1], ["+", "-"]),
        (column(1, 2, "other"), {}, [0, 1, 2], ["1", "2", "other"]),
        (column("[0, 10]", "(10, 20]"), {}, [1, 0], ["(10, 20]", "[0, 10]"]),
        (column("cat", "UNK", "no_label", "dog"), {}, [0, -1, -1, 1], ["cat", "dog"]),
        (column("a;unknown", "unknown", "b"), {}, [[1, 0], [NAN, NAN], [0, 1]], ["a", "b"]),
        (column(0.5, "unknown", 2), {}, [0.5, NAN, 2], [0]),
        (column(-1, 0, 1, "", "NaN"), {"unlabelled": []}, [0, 1, 2, -1, -1], [-1, 0, 1]),
        (column("unknown", "tbd", "NA"), {"unlabelled": ["tbd"]}, [1, -1, 0], ["NA", "unknown"]),
        (column(0, "255.0", 1, "x"), {"unlabelled": [255, "x"]}, [0, -1, 1, -1], [0, 1]),
        (column(-1, 1, 1), {"unlabelled": -1}, [-1, 0, 0], [1]),
        (column(0.5, -999, "tbd"), {"unlabelled": [-999, "tbd"]}, [0.5, NAN, NAN], [0]),
        ({"labels.npy": [[0.5, 1], [-9, -9]]}, {"unlabelled": [-9]}, [[0.5, 1], [NAN, NAN]], [0, 1]),
        ({"labels.npy": [[0, 1], [0, 0]]}, {"unlabelled": [0]}, [[0, 1], [NAN, NAN]], [0, 1]),
    ],
)
def test_what_means_no_label(tmp_path, files, keys, expected, classes):
    y, found = labelled(tmp_path, files, **keys)
    np.testing.assert_array_equal(y, expected)
    assert found == classes


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("0.5", "1.5", "2 kg"), "line 4, 'label': the label is '2 kg'"),
        ((0, 1, "tbd"), "'tbd' is the only label that is no number"),
        ((0, 1, "#DIV/0!"), "is the only label that is no number"),
        (("pear", "NA", "apple"), "'NA' could be a class"),
        (("pear", "-", "apple"), "'-' could be a class"),
        (("missing", "present"), "'missing' could be the other class"),
        ((0, 1, 2, 255), "255 lies far from the others"),
        ((0.5, 1.5, -9999), "-9999 lies far from the others"),
        (("Cat", "cat"), "'Cat' and 'cat' look alike"),
        (("['a', 'b']", "['a']"), "looks like several labels"),
        (("3 7", "3", "7", "7 3"), "looks like several labels"),
        (("Crime|Drama", "Drama"), "looks like several labels"),
    ],
)
def test_doubtful_labels_are_refused_until_a_key_settles_them(tmp_path, cells, message):
    with pytest.raises(InputError, match=f"{message}.*`unlabelled"):
        labelled(tmp_path, column(*cells))
    y, _ = labelled(tmp_path, column(*cells), unlabelled=[])
    assert len(set(y[y != -1])) == len(cells)


def test_display_names_may_have_namesakes(tmp_path):
    assert (
        ingest(tmp_path, {"edges.csv": "0,1\n", **column(*(f"P {node % 280}" for node in range(300)))})[0].to_pyg().y
        is None
    )


def test_a_display_name_is_a_target_only_if_it_is_named(tmp_path):
    files = {"edges.csv": "0,1\n", **column(*(f"Person {node}" for node in range(12)))}
    assert ingest(tmp_path, files)[0].to_pyg().y is None
    assert len(labelled(tmp_path, files, nodes={"path": "nodes.csv", "label": "label"})[1]) == 12


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_one_hot_labels_train_as_their_classes_do(tmp_path, task):
    classes = np.arange(30) % 3
    write_files(
        tmp_path, {"edges.npy": [np.arange(30), np.arange(30) * 7 % 30], "a.npy": classes, "b.npy": np.eye(3)[classes]}
    )

    def weights(labels):
        graph = {"use": "ingest", "edges": "edges.npy", "features": {"random": 4}, "labels": labels}
        stages = {
            "graph": graph | {"split": {"train": 0.6, "val": 0.4}},
            "parts": {"use": "partition", "input": "graph"},
            "tiles": {"use": "bcsr", "input": "parts"},
            "model": {
                "use": "train",
                "input": "tiles",
                "task": task,
                "model": {"name": "gcn"},
                "epochs": 2,
                "lr": 0.01,
            },
        }
        return flat(weights_of(run_stages(tmp_path, stages)["model"]))

    np.testing.assert_array_equal(weights("b.npy"), weights("a.npy"))


def test_an_infinite_label_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"row 1 .*the label is inf"):
        labelled(tmp_path, {"labels.npy": [0.5, np.inf]})


@pytest.mark.parametrize("rows", [[[0, 1], [1, 0]], [[5, 5, 3], [1, 0, 2]]])
def test_equally_long_lists_with_flags_or_repeats_are_vectors(tmp_path, rows):
    assert labelled(tmp_path, {"nodes.parquet": {"id": [0, 1], "label": rows}})[0].tolist() == rows


def test_missing_values_as_r_writes_them(tmp_path):
    assert labelled(tmp_path, column("TRUE", "NA", "FALSE"))[0].tolist() == [1, -1, 0]
    assert labelled(tmp_path, column("DE", "NA"))[1] == ["DE", "NA"]
