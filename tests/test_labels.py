"""Lists and numbers as labels, in every form that they come in."""

import numpy as np
import pytest
import scipy.sparse as sp
from graphs import TINY, arrays_of
from ingesting import ingest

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


def test_a_stray_word_among_numbers_is_named(tmp_path, capsys):
    assert labelled(tmp_path, column("0.5", "1.5", "2 kg"))[1] == ["0.5", "1.5", "2 kg"]
    assert "line 4, 'label': the label is '2 kg'" in capsys.readouterr().err


def test_an_infinite_label_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"row 1 .*the label is inf"):
        labelled(tmp_path, {"labels.npy": [0.5, np.inf]})


@pytest.mark.parametrize("rows", [[[0, 1], [1, 0]], [[5, 5, 3], [1, 0, 2]]])
def test_equally_long_lists_with_flags_or_repeats_are_vectors(tmp_path, rows):
    assert labelled(tmp_path, {"nodes.parquet": {"id": [0, 1], "label": rows}})[0].tolist() == rows


def test_missing_values_as_r_writes_them(tmp_path, capsys):
    assert labelled(tmp_path, column("TRUE", "NA", "FALSE"))[0].tolist() == [1, -1, 0]
    assert labelled(tmp_path, column("DE", "NA"))[1] == ["DE", "NA"]
    assert "warning: 'NA' is a class" in capsys.readouterr().err
