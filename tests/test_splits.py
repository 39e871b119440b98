"""Splits from mask columns, and no training node that is scored unless the recipe allows it."""

import numpy as np
import pytest
from graphs import arrays_of
from ingesting import ingest

from outcrop.pipeline import InputError

MASKS = {"path": "nodes.csv", "split": {"train": "train_mask", "test": 3}}
LISTS = {"train": "train.txt", "val": "val.txt"}


def test_mask_columns_are_no_features(tmp_path):
    files = {
        "edges.csv": "0,1\n",
        "nodes.csv": "id,label,train_mask,held,is_val,x\n0,0,True,0,0,5\n1,1,,1,0,6\n2,1,no,0,1,7\n",
    }
    arrays = arrays_of(ingest(tmp_path, files, nodes=MASKS | {"features": "*"})[1])
    assert (arrays["split"].tolist(), arrays["features"].tolist()) == ([1, 4, 0], [[5], [6], [7]])


def test_a_bad_mask_is_named(tmp_path):
    with pytest.raises(InputError, match=r"line 3: unknown split '2'\. Write true or false in 'held'"):
        ingest(
            tmp_path, {"edges.csv": "0,1\n", "nodes.csv": "id,label,train_mask,held\n0,0,1,0\n1,1,0,2\n"}, nodes=MASKS
        )


@pytest.mark.parametrize(("keys", "split"), [({"nodes": MASKS}, [1, 5]), ({"split": LISTS}, [1, 3])])
def test_a_training_node_is_scored_only_where_that_is_allowed(tmp_path, keys, split):
    files = {"nodes.csv": "id,label,train_mask,held\n5,0,1,0\n6,1,1,1\n", "train.txt": "5\n6\n", "val.txt": "6\n"}
    with pytest.raises(InputError, match=r"1 training node.*Node 6 .*`split\.overlap: allow`"):
        ingest(tmp_path, {"edges.csv": "5,6\n", **files}, **keys)
    allowed = keys | {"split": keys.get("split", {}) | {"overlap": "allow"}}
    assert arrays_of(ingest(tmp_path, {"edges.csv": "5,6\n", **files}, **allowed)[1])["split"].tolist() == split


@pytest.mark.parametrize("low", [20, 100])
def test_pandas_header_above_a_list_of_ids(tmp_path, low):
    files = {"edges.csv": "0,1\n", "labels.npy": [0, 1] * 60, "val.txt": "0\n" + "\n".join(map(str, range(low, 120)))}
    with pytest.raises(InputError, match="could be a node, or the header that pandas writes"):
        ingest(tmp_path, files, split={"val": "val.txt"})
    assert arrays_of(ingest(tmp_path, files, split={"val": {"path": "val.txt", "header": True}})[1])["split"][0] == 0


def split_of(folder, files, **keys):
    data = ingest(folder, {"edges.csv": "src,dst\n0,1\n"} | files, **keys)[0].to_pyg()
    return [data[f"{name}_mask"].nonzero().flatten().tolist() for name in ("train", "val", "test")]


@pytest.mark.parametrize(
    ("name", "content", "fold"),
    [
        ("m.npy", [False, True, True, False], None),
        ("m.npy", [0, 1, 1, 0], None),
        ("m.csv", "False\nTrue\nTrue\nFalse\n", None),
        ("m.csv", "train_mask\nFalse\nTrue\nTrue\nFalse\n", None),
        ("m.npy", np.array([[1, 0, 0, 0], [0, 1, 1, 0]], bool), 1),
        ("m.npy", np.array([[1, 0], [0, 1], [0, 1], [0, 0]], bool), 1),
    ],
)
def test_a_file_may_be_a_mask(tmp_path, name, content, fold):
    files = {"labels.npy": [0, 1, 0, 1], name: content}
    assert split_of(tmp_path, files, split={"train": name, "fold": fold}) == [[1, 2], [], []]
    with pytest.raises(InputError, match=r"Choose one with `split.fold`"):
        split_of(tmp_path, files, split={"train": name, "fold": None if fold else 1})


DAYS = [9, 1, 2, 3, 4, 5, 7, 7, 8, 2]
TIMED = {
    "nodes.csv": "id\n" + "".join(f"{node}\n" for node in range(12)),
    "late.csv": "id,label,at,step\n10,1,,\n"
    + "".join(f"{9 - at},{at % 2},2024-03-0{day} 12:00,{day}\n" for at, day in enumerate(DAYS[::-1])),
}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"time": "at", "val": "2024-03-05", "test": "2024-03-08T13:00+01:00"}, [[1, 2, 3, 4, 9], [5, 6, 7], [0, 8]]),
        ({"time": "step", "val": 5, "test": 8}, [[1, 2, 3, 4, 9], [5, 6, 7], [0, 8]]),
        ({"time": "at", "val": 0.3, "test": 0.2}, [[1, 2, 3, 4, 9], [5, 6, 7], [0, 8]]),
        ({"time": "at", "train": 0.3, "test": 0.3}, [[4, 5], [], [0, 6, 7, 8]]),
    ],
)
def test_a_split_by_time_keeps_equal_times_together(tmp_path, keys, expected):
    assert split_of(tmp_path, TIMED, nodes=["nodes.csv", "late.csv"], split=keys) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"time": "at", "test": "2025-01-01"}, "no labelled node falls in test.*2024-03-01 12:00:00 to 2024-03-09"),
        ({"time": "at", "val": "2024-03-08", "test": "2024-03-05"}, "no labelled node falls in val"),
        ({"time": "at", "val": 0.1, "test": "2024-03-05"}, "shares and times are mixed"),
        ({"time": "at", "test": "5 March"}, "such as 2024-03-01"),
        ({"time": "stp", "test": 0.1}, "Did you mean 'step'"),
    ],
)
def test_a_bad_split_by_time_is_named(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        split_of(tmp_path, TIMED, nodes=["nodes.csv", "late.csv"], split=keys)
