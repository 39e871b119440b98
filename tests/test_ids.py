"""One value is one node however it is spelt, and what is no id is no node."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ingesting import edges_of, ingest

from outcrop.pipeline import InputError
from outcrop.stages.io.ids.numeric_ids import as_integers

SPELLINGS = st.sampled_from(["{:d}", "{:.1f}", "{:.3f}", "{:.18e}", "{:.16E}"])


@given(st.lists(st.tuples(st.integers(1 - 2**53, 2**53 - 1), SPELLINGS), min_size=1, max_size=6))
def test_any_spelling_with_all_its_digits_is_the_number(cells):
    texts = pa.array([form.format(value) for value, form in cells], pa.large_string())
    assert as_integers(texts).to_pylist() == [value for value, _ in cells]


@given(st.integers(10**6, 10**18).filter(lambda value: value % 10 and f"{value:.5e}"[6] != "0"), st.sampled_from("gG"))
def test_six_digits_of_a_longer_number_are_no_id(value, form):
    assert as_integers(pa.array([format(value, form)], pa.large_string())) is None


@pytest.mark.parametrize(
    ("files", "ids"),
    [
        ({"edges.csv": "5,6.0\n6,5.0\n"}, [5, 6]),
        ({"edges.csv": "src;dst\n5;6,0\n6;5,00\n"}, [5, 6]),
        ({"edges.csv": "1.2e+07,100000\n1e+05,1.2E7\n"}, [100000, 12000000]),
        ({"edges.csv": f"{2**60},5.0\n5,{2**60}\n"}, [5, 2**60]),
        ({"edges.txt": "1.0e+00 0.0e+00\n0.0 1.0\n", "features.npy": np.eye(2)}, [0, 1]),
        ({"edges.csv": "6.0,5.0\n5.0,6.0\n", "nodes.parquet": {"id": [6, 5]}}, [6, 5]),
        ({"edges.csv": "src,dst\nann,1e5\nNA,5.0\n5,Total\n"}, ["1e5", "5", "5.0", "NA", "Total", "ann"]),
    ],
)
def test_spellings(tmp_path, files, ids):
    assert ingest(tmp_path, files)[0].ids.tolist() == ids


ROUNDED = [f"{value}0000" for value in (123456789012345, 223456789012347, 323456789012349)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        *(
            ({"edges.csv": f"1,2\n2,{word}\n"}, "line 2: .* marks a missing")
            for word in ("nan", "NULL", "-", r"\N", "#REF!")
        ),
        ({"edges.csv": "NaN,2\n2,3\n3,4\n"}, "line 1: .* marks a missing"),
        ({"edges.csv": "1,2\n2,3\nGrand Total,5\n"}, "line 3: .* row of totals"),
        ({"edges.csv": "1,2\n", "nodes.csv": "id\n1\n2\n3\n4\nYhteensä\n"}, "line 6: .* footer"),
        ({"edges.parquet": {"a": ["1", "nan"], "b": ["2", "1"]}}, "row 1 .* marks a missing"),
        ({"edges.csv": "1,2\n2,1.23457e+06\n"}, "line 2: .* has lost digits"),
        ({"edges.csv": "1,2\n2,9007199254740992.0\n"}, "line 2: .* has lost digits"),
        ({"edges.csv": "".join(f"{node},1\n" for node in ROUNDED)}, "all end in zeros"),
        ({"edges.csv": 'src,dst\n999,"1,000"\n'}, "line 2: .* formatted for reading"),
        ({"edges.csv": "src;dst\n999;1.000\n1.001;999\n"}, "line 2: .* formatted for reading"),
        ({"edges.csv": "src,dst\n12,\uff11\uff12\n"}, "line 2: .* formatted for reading"),
        ({"edges.csv": "src,dst\n1,2\nabout 2,1\n"}, "line 3: .* with other text"),
        (
            {
                "edges.csv": "when,src,dst\nday,key,other\n"
                + "".join(f"2026-01-02,{n},{(n + 1) % 12}\n" for n in range(12))
            },
            "line 2: .* header",
        ),
        ({"edges.csv": "007,5\n5.0,007\n"}, "two spellings"),
        ({"edges.csv": "src,dst\nZo\xeb,Zoe\u0308\n"}, "two spellings"),
    ],
)
def test_doubtful_ids_are_refused_unless_they_are_text(tmp_path, files, message):
    with pytest.raises(InputError, match=f"{message}.*`ids: text`"):
        ingest(tmp_path, files)
    assert ingest(tmp_path, files, ids="text")[0].ids.dtype.kind == "T"


@pytest.mark.parametrize("features", [{"features.npy": np.eye(3)}, {"x.txt": "1 0 0\n0 1 0\n0 0 1\n"}])
def test_row_0_belongs_to_the_first_id(tmp_path, features):
    files = {"edges.csv": "1,2\n2,3\n", "train.txt": "3\n", **features}
    keys = {"split": {"train": "train.txt"}} | (
        {"features": {"path": "x.txt", "header": False}} if "x.txt" in files else {}
    )
    with pytest.raises(InputError, match="`first_id: 1`"):
        ingest(tmp_path, files, **keys)
    graph, _ = ingest(tmp_path, files, first_id=1, **keys)
    assert (graph.ids.tolist(), edges_of(graph)) == ([1, 2, 3], [(1, 2), (2, 3)])
    np.testing.assert_array_equal(graph.features, np.eye(3))


def test_a_first_id_that_the_nodes_contradict_is_refused(tmp_path):
    with pytest.raises(InputError, match="do not count up from it"):
        ingest(tmp_path, {"edges.csv": "1,2\n", "nodes.csv": "id\n2\n1\n", "features.npy": np.eye(2)}, first_id=1)


def test_pandas_header_above_rows_of_nodes(tmp_path):
    files = {"edges.csv": "7,8\n", "x.csv": "0,1\n0.5,1.0\n1.5,2.0\n2.5,0.0\n", "nodes.csv": "0,1\n7,a\n8,b\n9,a\n"}
    nodes = {"path": "nodes.csv", "id": 0, "label": 1}
    with pytest.raises(InputError, match=r"the header that pandas writes.*`header: true`"):
        ingest(tmp_path, files, nodes=nodes, features={"path": "x.csv", "header": False})
    graph, _ = ingest(tmp_path, files, nodes=nodes, features={"path": "x.csv", "header": True})
    assert (graph.ids.tolist(), graph.features.compute()[:, 0].tolist()) == ([7, 8, 9], [0.5, 1.5, 2.5])


def test_a_row_of_totals_is_seen_beside_the_ids(tmp_path):
    with pytest.raises(InputError, match="line 4: 'Total' looks like"):
        ingest(tmp_path, {"edges.csv": "note,src,dst\na,1,2\nb,2,1\nTotal,3,3\n"})
