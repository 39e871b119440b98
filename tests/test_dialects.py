"""What a file says of itself, and how its writer spells quotes and numbers, holds however the file is reached."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ingesting import edges_of, ingest

from outcrop.pipeline import InputError
from outcrop.stages.io.formats.table import Layout
from outcrop.stages.io.text.text_table import TextTable

BOTH_WAYS = [(1, 2, 0.5), (2, 1, 0.5), (2, 3, 4.0), (3, 2, 4.0)]
KONECT = "% sym posweighted\n% {} 3 3\n"
MARKET = "%%MatrixMarket matrix coordinate real symmetric\n3 3 {}\n"
ONE, TWO = "2 1 0.5\n", "3 2 4\n"


@pytest.mark.parametrize("header", [KONECT, MARKET], ids=["konect", "market"])
@pytest.mark.parametrize(
    ("parts", "path"),
    [
        ({"deep/a": (2, ONE + TWO)}, "edges"),
        ({"deep/a": (2, ONE + TWO)}, "edges/*/*"),
        ({"a": (1, ONE), "b": (1, TWO)}, "edges"),
        ({"a": (2, ONE), "b": (2, TWO)}, "edges/*"),
        ({"a": (2, ONE), "b": (None, TWO), "c": (None, "")}, "edges"),
    ],
    ids=["folder", "glob", "own counts", "whole count", "one header"],
)
def test_a_header_holds_in_a_folder(tmp_path, header, parts, path):
    files = {f"edges/{name}": (header.format(count) if count else "") + rows for name, (count, rows) in parts.items()}
    assert edges_of(ingest(tmp_path, files, edges=path)[0]) == BOTH_WAYS


@pytest.mark.parametrize(
    "content",
    [
        "% from my notes\n\n" + KONECT.format(2) + ONE + TWO,
        "Exported today\n" + MARKET.format(2) + ONE + TWO,
        "% sym posweighted undirected\n2,1,0.5\n3,2,4\n% the end\n",
        "% sym positive\n% 2 3 3\n2 1 0.25 7\n2 1 0.25 8\n3 2 4 9\n",  # it counts distinct pairs
        '"% sym posweighted",,\n"% 2 3 3",,\n"2","1","0.5"\n"3","2","4"\n',
        MARKET.format(2) + "2 1 5.0D-01\n3 2 4.d0\n",
        MARKET.format(2) + "002 001 0.5\n+3 02 4\n",
        b"%%MatrixMarket matrix coordinate real hermitian\n  % caf\xe9\n\t%\n 3 3 2\n2 1 0.5\n  % a b\n3 2 4\n",
    ],
    ids=range(8),
)
def test_spellings_of_konect_and_matrix_market(tmp_path, content):
    assert edges_of(ingest(tmp_path, {"edges.txt": content})[0]) == BOTH_WAYS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"edges/deep/a": "% bip unweighted\n1 1\n"}, "bipartite"),
        ({"edges/a": "% asym unweighted\n1 2\n", "edges/b": "% bip unweighted\n1 1\n"}, "not have the same header"),
        ({"edges/a": "% asym unweighted\n1 2\n", "edges/b": "% sym unweighted\n1 3\n"}, "not have the same header"),
        ({"edges/a": ONE, "edges/b": MARKET.format(1) + TWO}, "not have the same header"),
        ({"edges.txt": KONECT.format(3) + ONE + TWO}, "has 2 rows, and its line 2 says 3"),
        ({"edges.txt": KONECT.format(1) + ONE + TWO}, "has 2 rows, and its line 2 says 1"),
        ({"edges.txt": "% asym positive\n% 3 3 3\n" + ONE}, "has 1 rows, and its line 2 says 3"),
        ({"edges/a": KONECT.format(3) + ONE, "edges/b": TWO}, "has 2 rows, and its line 2 says 3"),
        ({"edges/a": MARKET.format(1) + ONE, "edges/b": MARKET.format(2) + TWO}, "sum of its headers says 3"),
    ],
    ids=range(9),
)
def test_a_header_that_the_rows_belie(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        ingest(tmp_path, files)


def as_spark(cell):
    """Spark quotes a cell only where it must, and escapes only inside quotes."""
    needed = set(cell) & set('",\n')
    return '"' + cell.replace("\\", "\\\\").replace('"', '\\"') + '"' if needed else cell


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


AWKWARD = ["a\\b, c", "C:\\dir\\", "x,\\", '5"', 'say "hi"', 'a",b', 'two\n"lines"', 'a\\"b']


@pytest.mark.parametrize("writer", ["spark", "minimal", "all"])
@pytest.mark.parametrize("plain_rows", [0, 300])
def test_quotes_and_backslashes_in_ids(tmp_path, writer, plain_rows):
    edges = [(f"n{at}", "hub") for at in range(plain_rows)] + list(zip(AWKWARD, AWKWARD[::-1], strict=True))
    if writer == "spark":
        text = "".join(",".join(map(as_spark, edge)) + "\n" for edge in edges)
    else:
        text = as_csv(edges, quoting=csv.QUOTE_ALL if writer == "all" else csv.QUOTE_MINIMAL)
    assert edges_of(ingest(tmp_path, {"edges.csv": "src,dst\n" + text})[0]) == sorted(edges)


def test_the_parts_of_a_folder_share_their_quoting(tmp_path):
    files = {"edges/part-0.csv": 'src,dst\n"a\\\\b,c",x\n', "edges/part-1.csv": 'src,dst\n"a\\\\b,c","5\\""\n'}
    assert edges_of(ingest(tmp_path, files)[0]) == [("a\\b,c", '5"'), ("a\\b,c", "x")]


CELLS = st.text('a,"\\', min_size=1, max_size=5)


@settings(max_examples=200)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3), st.booleans())
def test_either_quoting_reads_back(tmp_path, rows, spark):
    rows = [*rows, ('say "hi" twice', "a")]
    text = "".join(",".join(map(as_spark, row)) + "\n" for row in rows) if spark else as_csv(rows)
    (path := tmp_path / "table").write_text(text)
    batches = TextTable(path, Layout(",", ["", ""], skip=0), keep_empty=False).batches([0, 1], 8)
    assert [row for _, cells in batches for row in zip(*(each.to_pylist() for each in cells), strict=True)] == rows
