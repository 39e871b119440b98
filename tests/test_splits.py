"""Splits from mask columns, and no training node that is scored unless the recipe allows it."""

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
