"""Text tables as people save them give the clean file's graph, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import re
import tracemalloc

import pytest
from graphs import TINY, arrays_of
from hypothesis import given, settings
from hypothesis import strategies as st
from ingesting import edges_of, ingest

from outcrop.pipeline import InputError
from outcrop.stages.io.formats.table import Layout
from outcrop.stages.io.text.text_table import TextTable

NUMBERS = [(10, 30), (30, 10), (5, 10), (7, 7)]
NAMES = [("Zoë", "007"), ("NA", "1e5"), ("Doe, J", "Zoë"), ("007", "New York")]


def rows(form, edges=NUMBERS):
    return "".join(form.format(*edge) for edge in edges)


@pytest.mark.parametrize(
    "content",
    [
        rows("{} {}\n"),
        rows("  {} \t {}  \r\n"),
        rows("{}\t{}\t\n"),
        rows("{} {}\t1,5\n"),
        rows("{} {} # a remark\n", NUMBERS[:1]) + rows("{} {}\n", NUMBERS[1:]),
        "# it's a \"list\n#\n% of edges\n" * 100 + rows("{} {}\n#1 2\n# more\n"),
        "#FromNodeId\tToNodeId\n" + rows("{}\t{}\n"),
        "# source target\n" + rows("{} {}\n"),
        "#source,target\n" + rows("{},{}\n"),
        "My fine graph, as exported\n" + rows("{} {}\n"),
        "SOURCE|TARGET\n" + rows("{}|{}\n"),
        "sep=;\nSource;Target;Weight\n" + rows("{};{};0,5\n"),
        rows("{};{};0,5\n"),
        "src,dst\r\n10,30\r30,10\n \n\t\n5,10\r\n7,7",
        "\n\n,\nsrc,dst\n" + rows("{},{}\n,\n\n"),
        "Edges,2026\nsrc,dst\n" + rows("{},{}\n"),
        "Graph export, final\n\nuser,item\n" + rows("{},{}\n"),
        "Export,,\nby someone,,\nuser,item,when\n" + rows("{},{},2026-12-25 10:00\n"),
        "src,dst\n" + rows("{},{},\n"),
        "src,dst,\n" + rows("{},{}\n"),
        "src,dst,note\n" + rows('{},{},"two\nlines, and ""quotes"""\n'),
        "src,dst\n" + rows('"{}" , "{}" \n'),
        "src,dst\n" + rows("{}\xa0,\t{}\n"),
        rows("\ufeffsrc,dst\n{},{}\n"),
        rows("user,item\n{},{}\n"),
        rows("{} {} {{'weight': 2, 'colour': 'r'}}\n", NUMBERS[:3]) + "7 7 {}\n",
    ],
    ids=range(26),
)
def test_numeric_ids(tmp_path, content):
    graph, report = ingest(tmp_path, {"edges.txt": content})
    assert (edges_of(graph), report["metrics"]["duplicates"]) == (sorted(NUMBERS), 0)


@pytest.mark.parametrize(
    "content",
    [
        "Source,Target\n" + rows('"{}","{}"\n', NAMES),
        "Source, Target\n" + rows(' "{}" , "{}"\r', NAMES),
        rows('"{}","{}"\n', NAMES),
        rows('"{}" "{}"\n', NAMES),
        rows("{}\t{}\n", NAMES),
        "from;to\r\n" + rows("{};{}\r\n", NAMES),
        "follower,followed\n" + rows('"{}","{}"\n', NAMES),
    ],
    ids=range(7),
)
def test_text_ids(tmp_path, content):
    assert edges_of(ingest(tmp_path, {"edges.csv": content})[0]) == sorted(NAMES)


@pytest.mark.parametrize(
    "edges",
    [[("a", "b")], [("a", "b"), ("b", "c")], [("n1", "n2"), ("n3", "n4")], [("#a", "#b"), ("c", "#a"), ("#b", "c")]],
)
def test_a_first_row_like_the_others_is_an_edge(tmp_path, edges):
    assert edges_of(ingest(tmp_path, {"edges.txt": rows("{} {}\n", edges)})[0]) == sorted(edges)


@pytest.mark.parametrize(("suffix", "compress"), [("GZ", gzip.compress), ("bz2", bz2.compress)])
def test_compressed_text_is_read_whole_or_refused(tmp_path, suffix, compress):
    data = compress(rows("{}\t{}\n", [(node, node + 1) for node in range(100_000)]).encode())
    assert ingest(tmp_path, {f"edges.tsv.{suffix}": data})[1]["metrics"]["edges"] == 100_000
    with pytest.raises(InputError, match="cannot be read to its end"):
        ingest(tmp_path, {f"edges.tsv.{suffix}": data[:-2000]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 2\n3\n4 5\n", "line 2: 1 cell"),
        ("# a\n1 2\n\n3 4 5\n6 7\n", "line 4: 3 cell"),
        ('src,dst,note\n1,2,a\n3,4,"b\n5,6,c\n', "line 3: a quote opens here"),
        ("src,dst\n" + "1,2\n" * 70_000 + "3,4,5\n", "line 70002: 3 cell"),
        (b"src,dst\n" + b"1,2\n" * 70_000 + b"\xe9,4\n", "line 70002: this is not UTF-8"),
        ("src,dst\n1,2\n".encode("utf-16"), "not UTF-8"),
        ("Doe, J;Roe, R\nRoe, R;Poe, E\n", "semicolons or by commas"),
        ("gi|1 gi|2\ngi|2 gi|3\n", "bars or by blanks"),
        ("Export,final\nuser,item\n1,2\n3,4\n", "could be a title or the header"),
        ("0 1 2 3 4\n1 2 3 4 0\n", "Save its transpose"),
        ('"from" "to"\n"1" 10 11\n', "column of row names"),
        ("% bip unweighted\n1 1\n", "bipartite"),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 2\n", "has 1 rows, and its line 2 says 2"),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 1\n0 2\n", "line 3: unknown node '0'.* 1 to 3"),
        ("%%MatrixMarket matrix coordinate real general\n3 4 0\n", "must be square"),
        ("%%MatrixMarket matrix coordinate complex general\n3 3 0\n", "line 1: expected"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_for_sure_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        ingest(tmp_path, {"edges.txt": content})


@pytest.mark.parametrize(
    "content",
    ["user1,user2\nann,bob\nbob,cid\ncid,user88\nann,cid\n", "n1,n2,weight\nn3,n4,1\nn4,n5,2\nn5,n3,1\nn4,n3,1\n"],
)
def test_a_header_with_digits_is_no_edge(tmp_path, content):
    assert ingest(tmp_path, {"edges.csv": content})[1]["metrics"]["edges"] == 4


def test_keys_settle_what_is_doubtful(tmp_path):
    keys = {"path": "edges.txt", "skip": 1, "delimiter": ":", "header": True}
    assert edges_of(ingest(tmp_path, {"edges.txt": "a:b\n0:1\n5:6\n"}, edges=keys)[0]) == [(5, 6)]


def test_lists_of_labels_are_no_decimal_commas(tmp_path):
    _, report = ingest(tmp_path, {"edges.csv": "0,1\n", "nodes.csv": "id,label\n0,1;7\n1,2;7\n"})
    assert arrays_of(report)["classes"].tolist() == [1, 2, 7]


def test_a_point_among_decimal_commas_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 3: the point in '1\.234' could mark thousands"):
        ingest(tmp_path, {"edges.csv": "src;dst;w\n1;2;0,5\n2;3;1.234\n"}, edges={"path": "edges.csv", "weight": "w"})


def test_all_that_is_left_out_or_merged_is_said(tmp_path, capsys):
    content = "Export\nsrc,dst,w\n1,2,1\n# note\n1,2,1\nsrc,dst,w\n3,3,1\nn7,3,3\n"
    ingest(tmp_path, {"edges.csv": content}, self_loops="drop")
    said = capsys.readouterr().err
    for words in (
        "from 'src' to 'dst'; no weights; not read: 'w'",
        "skipped the title or comment on line(s) 1",
        "skipped the comment on line(s) 4",
        "skipped the header again on line(s) 6",
        "line 8: 'n7' is no plain integer, so all ids are text",
        "1 duplicate(s) merged; 1 self-loop(s) dropped",
    ):
        assert words in said


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("id,a,b,label\nx,0.5,2,u\ny,-1,1e3,v\n", {"features": ["a", "b"]}),
        ("Nodes;;;\r\nID; A; B; Label\r\nx; 0,5; 2; u\r\n;;;\r\ny; -1; 1000,0; v\r\n", {"features": "*"}),
        ("x 0.5 2 u\ny -1 1000 v\n", {"label": 3, "features": "1..2"}),
        ('it\'s,"f""1",f2,kind\nx,.5,2,u\ny,-1,1000,v\n', {"id": "it's", "label": "kind", "features": ["f*"]}),
    ],
)
def test_node_tables(tmp_path, content, keys):
    graph, report = ingest(
        tmp_path, {"edges.csv": "src,dst\nx,y\n", "nodes.txt": content}, TINY, nodes={"path": "nodes.txt", **keys}
    )
    assert (graph.ids.tolist(), graph.features.compute().tolist()) == (["x", "y"], [[0.5, 2], [-1, 1000]])
    assert arrays_of(report)["classes"].tolist() == ["u", "v"]


@pytest.mark.parametrize(("cell", "message"), [("", "empty or NaN"), ("NA", "empty or NaN"), ("1 kg", "'1 kg'")])
def test_a_bad_feature_gives_its_line_and_column(tmp_path, cell, message):
    files = {"edges.csv": "0,1\n", "nodes.csv": f"id,a,b\n0,1,2\n\n1,3,{cell}\n"}
    with pytest.raises(InputError, match=f"nodes.csv, line 4, 'b': the feature is {message}"):
        ingest(tmp_path, files, nodes={"path": "nodes.csv", "features": ["a", "b"]})


PIECES = st.sampled_from(
    ["1", "a", "é", ",", ",", " ", "\t", "\n", "\n", "\r", "\r\n", '"', "#", "\xa0", "1,2\n", "a b\n", "1 2 {a b}"]
)


def csv_rows(text, delimiter):
    """Yield the first line, whether it starts with `#`, and the cells of each row, by the standard library's reader."""
    start = None

    def lines():
        nonlocal start
        for number, line in enumerate(io.StringIO(text, newline=""), 1):
            if delimiter == " ":
                line = re.sub(r"^(\S+ \S+) \{.*\}$", r"\1 {}", line.strip(" \t\xa0\r\n").replace("\t", " "), flags=re.A)
                line = re.sub(r'^([^"#][^"]*?) +# [^"]*$', r"\1", line) + "\n"
            bare = line.lstrip(" " if delimiter == "\t" else " \t\xa0")
            if start or not re.match(r"[\r\n]|#[ \t\r\n#]", bare):
                start = start or (number, bare[0] == "#")
                yield line
        if start:
            raise InputError(f"line {start[0]}: a quote opens here")

    for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True):
        yield *start, [cell.strip(" \t\xa0") or None for cell in cells]
        start = None


def reference_table(text, delimiter, header):
    for line, marked, cells in csv_rows(text, delimiter):
        if len(cells) >= 2 and any(cells) and not any(cells[2:]) and not (marked and len(cells) > 2):
            yield from [] if header and cells[:2] == ["a", "b"] else [(line, cells[:2])]
        elif any(cells) and not marked:
            raise InputError(f"line {line}: {len(cells)} cell(s)")


@settings(max_examples=400)
@given(
    st.lists(PIECES, max_size=14).map("".join),
    st.sampled_from([",", " ", "\t"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 6, 1000]),
    st.booleans(),
)
def test_the_reader_agrees_with_the_standard_library(
    tmp_path, monkeypatch, text, delimiter, header, wide, block, ahead
):
    monkeypatch.setattr("outcrop.stages.io.text.text_table.LEAST_BLOCK_AHEAD", 1 if ahead else 9999)
    monkeypatch.setattr("outcrop.stages.io.text.parser.MOST_PARSED_COLUMNS", 0 if wide else 32)
    monkeypatch.setattr("outcrop.stages.io.text.text_table.LEAST_BLOCK", block)
    (path := tmp_path / "table").write_bytes((text := f"a{delimiter}b\n{text}\n").encode())
    table = TextTable(path, Layout(delimiter, ["a", "b"] if header else ["", ""], skip=int(header)), keep_empty=False)

    def read():
        batches = table.batches([0, 1], 2)
        return [list(row) for _, cells in batches for row in zip(*(each.to_pylist() for each in cells), strict=True)]

    try:
        expected = list(reference_table(text, delimiter, header))
    except InputError as error:
        with pytest.raises(InputError, match=re.escape(f"{path}, {error}")):
            read()
    else:
        assert read() == [cells for _, cells in expected]
        assert list(map(table.place, range(table.count(99)))) == [f"{path}, line {line}" for line, _ in expected]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("row", "cause"),
    [(b"1,2,a,b", "4 cell"), (b'1,2,"a', "a quote opens"), (b"#\xe9,2,a", "this is not UTF-8"), (b",2,", "an id is")],
)
def test_an_error_gives_the_line_in_a_later_compressed_part(tmp_path, monkeypatch, end, row, cause):
    monkeypatch.setattr("outcrop.stages.io.text.text_table.MOST_BLOCK", 50)
    above = ("src,dst,note\n" + '1,2,"two\n# lines"\n\n# a,"b\n3,4,\n' * 60).replace("\n", end).encode()
    with pytest.raises(InputError, match=f"b.csv.gz, line 302: {cause}"):
        ingest(tmp_path, {"edges/a.csv.gz": gzip.compress(above), "edges/b.csv.gz": gzip.compress(above + row)})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('3,"4\n' + "5,6\n" * 400_000, "line 302: a value is over 1"),
        ("3," + "4" * (2 << 20), "line 302: a value is over 1"),
        ("3," * (3 << 20), "line 302 is over 4"),
    ],
    ids=["open quote", "value", "line"],
)
def test_what_is_too_long_to_hold_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        ingest(tmp_path, {"edges.csv": "src,dst\n" + "1,2\n" * 300 + row})


@pytest.mark.parametrize("row", ["12,34,\n", ",\n", "\n", '1,"2\n3"\n'])
@pytest.mark.parametrize("room", [6 << 20, 12 << 20], ids=["one thread", "parsed ahead"])
def test_short_irregular_rows_are_read_within_the_room(tmp_path, row, room):
    (path := tmp_path / "table").write_text(row * (room // 20 // len(row)))
    table = TextTable(path, Layout(",", ["", ""], skip=0), keep_empty=False)
    tracemalloc.start()
    try:
        table.count_all(room)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * room
    finally:
        tracemalloc.stop()
