"""A text that several tasks read gives what one reader gives, wherever the cuts fall."""

import random
import re
import time
from functools import partial

import numpy as np
import pytest
from graphs import arrays_of
from ingesting import ingest

from outcrop.pipeline import InputError
from outcrop.pipeline.base.progress import taking_notes, worded
from outcrop.pipeline.store import chunks
from outcrop.stages.graph.sort import external_sort
from outcrop.stages.ingest import features
from outcrop.stages.io.formats.joined import JoinedTable
from outcrop.stages.io.formats.table import Layout, Promise
from outcrop.stages.io.text import cuts
from outcrop.stages.io.text.text_table import TextTable

CELLS = [
    "1",
    "é",
    "à",
    "\ufeff2",
    '"a"',
    '""',
    '5"',
    ' "b" ',
    '"a""b"',
    '"x{end}1{part}2{end}y"',
    '"{end}"',
    '"{end}# c"',
]
ESCAPED = ['"a\\"{end}1{part}2{end}\\"b"', '"c\\\\"']
LINES = ["", "a{part}b", '# a{part}"b', '# 5"', "{part}", '1{part}"2{part}"', '1 "2 {{x"}}{end}3 4"']
FAULTS = ['"', '"', "\\", "{part}", "{end}", "\xa0", " ", "#", "\0", "\udce9"]
CASES = 120


def awkward_text(rng, part):
    cells = rng.sample(CELLS + ESCAPED, 3) + ["7"] * rng.choice([0, 9])
    odd = rng.sample(LINES[: -1 if part != " " else None], 2)
    lines = [rng.choice(odd) if rng.random() < 0.15 else "{part}".join(rng.choices(cells, k=2)) for _ in range(9)]
    if rng.random() < 0.4:
        lines[at] = rng.choice(["{0}{1}", "{1}{0}"]).format(lines[at := rng.randrange(9)], rng.choice(FAULTS))
    ends = rng.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n", "\r"]])
    return "".join(f"{line}{{end}}".format(part=part, end=rng.choice(ends)) for line in lines)[: rng.choice([None, -1])]


def read(table, parts):
    """Return the rows, the place of the last in each batch, and the notes; or else the error."""
    rows, places = [], {}
    with taking_notes() as notes:
        try:
            for first, cells in (batch for part in parts for batch in table.batches([0, 1], 4, part)):
                rows += zip(*(each.to_pylist() for each in cells), strict=True)
                places[len(rows) - 1] = partial(table.place, first + len(cells[0]) - 1)
        except InputError as error:
            return str(error), {}
        return (rows, sorted(worded(notes))), places


def test_awkward_files_are_read_alike_wherever_they_are_cut(tmp_path, monkeypatch):
    divided = 0
    for seed in range(CASES):
        rng, tables = random.Random(seed), []
        monkeypatch.setattr(cuts, "CHUNK", rng.choice([12, 50, 1000]))
        monkeypatch.setattr("outcrop.stages.io.text.text_table.LEAST_BLOCK", rng.choice([1, 20, 1000]))
        part, above = rng.choice(", \t"), rng.choice(["", "\ufeff", '\ufeffa "title\r\n\ra,b\n'])
        for name in "ab"[: rng.choice([1, 1, 2])]:
            (path := tmp_path / name).write_bytes((above + awkward_text(rng, part)).encode(errors="surrogateescape"))
            layout = Layout(part, ["a", "b"], skip=3 * (len(above) > 1), row_bytes=1)
            tables.append(table := TextTable(path, layout, keep_empty=False))
            table.pieces = cuts.whole_rows([scan(0) for scan in table.scans(rng.choice([3, 7, 200]))], layout.skip)
        table.promised = rng.choice([None, None, Promise(9, "a test")]) if len(tables) == 1 else None
        table = JoinedTable(tmp_path, tmp_path, tables) if tables[1:] else table
        (found, places), (expected, _) = read(table, parts := table.parts(rng.choice([3, 99]))), read(table, [None])
        assert found == expected, seed
        for row in rng.sample(sorted(places), min(2, len(places))):
            assert places[row]() == table.place(row), seed
        divided += len(parts) > len(tables)
    assert divided > CASES // 2


@pytest.mark.parametrize("row", ["1,2\n", '"a","b"\r\n', '1,""\r', '1,"two\nlines"\n', '1,"a\\"b"\n'])
@pytest.mark.parametrize("first", ["", '1,"Doe, J"\n'])
def test_usual_files_are_cut_evenly(tmp_path, monkeypatch, first, row):
    monkeypatch.setattr(cuts, "CHUNK", 64)
    (path := tmp_path / "table").write_bytes(f'"a","b"\n{first}{row * 800}'.encode())
    scans = TextTable(path, Layout(",", ["a", "b"], skip=1), keep_empty=False).scans(8)
    sizes = [piece.high - piece.low for piece in cuts.whole_rows([scan(0) for scan in scans], 1)]
    assert len(sizes) == 8 and min(sizes) > 0.9 * max(sizes)


def outcome(folder, capsys, threads, files, keys):
    """Return the log and the arrays of an ingest, or else its error."""
    try:
        report = ingest(folder := folder / str(threads), files, {"threads": threads}, **keys)[1]
    except InputError as error:
        return f"refused: {error}".replace(str(folder), "")
    said = re.findall(r"(?m)^graph: (?!done in|.*\d/\d+$).*", capsys.readouterr().err.replace(str(folder), ""))
    return sorted(said), {name: each.tolist() for name, each in arrays_of(report).items()}


def listed(form, changed=None):
    pairs = np.random.default_rng(0).integers(2, 60, (300, 2))
    rows = [form.format(*pair, at, ["train", "val", "test"][at % 3]) for at, pair in enumerate(pairs)]
    return "".join((changed or {}).get(at, row) for at, row in enumerate(rows))


COMMENTS = dict.fromkeys(range(40, 300, 35), "# a remark\n")
BANNER = "%%MatrixMarket matrix coordinate real general\n60 60 300\n"
ROWS = {"path": "edges.csv", "features": ["x"], "split": "split", "relation": "kind"}
INPUTS = {
    "weights": ({"edges.txt": listed("{0} {1} 0.{2}\r\n", COMMENTS)}, {"edges": {"path": "edges.txt", "weight": 2}}),
    "a word among numbers": ({"edges.csv": "src,dst\n" + listed("{0},{1}\n", {170: "x,y\n", 290: "z,y\n"})}, {}),
    "names": ({"edges/a.csv": "src,dst\n" + listed('"n{0}","n\n{1}"\n'), "edges/b.csv": "src,dst\nm,n\n"}, {}),
    "rows": ({"edges.csv": "src,dst,x,split,kind\n" + listed("{0},{1},{2},{3},k{0}\n")}, {"edges": ROWS}),
    "arrays": (
        {"edges.csv": "src,dst\n" + listed("{0},{1}\n", COMMENTS), "x.npy": np.arange(292.0)},
        {"edge_features": "x.npy"},
    ),
    "added": ({"edges.csv": "src,dst\n" + listed("{0},{1}\n"), "nodes.csv": "id\n9\n3\n"}, {"unknown_ids": "add"}),
    "dropped": ({"edges.csv": "src,dst\n" + listed("{0},{1}\n"), "features.npy": np.eye(40)}, {"unknown_ids": "drop"}),
    "words": ({"edges.csv": "src,dst\n" + listed("{0},{1}\n", {170: "1,y\n", 171: "x,1\n"})}, {}),
    "matrix market": ({"edges.mtx": BANNER + listed("{0} {1} {2}\n")}, {}),
    "a row too few": ({"edges.mtx": BANNER + listed("{0} {1} {2}\n", {200: "\n"})}, {}),
    "two kinds": ({"edges.csv": "userId,movieId\n" + listed("{0},{1}\n")}, {}),
    "empty ids": ({"edges.csv": "src,dst\n" + listed("{0},{1}\n", {119: "1,\n", 190: ",1\n", 250: "1\n"})}, {}),
    "a total above empty rows": (
        {"edges.csv": "note,src,dst\n" + listed("a,{0},{1}\n") + "Total,9,9\n" + ",,\n" * 900},
        {"edges": {"path": "edges.csv", "src": "src", "dst": "dst"}},
    ),
    "unknown ids": (
        {
            "edges.csv": "src,dst\n" + listed("{0},{1}\n", COMMENTS | {118: "1,77\n", 250: "1\n"}),
            "features.npy": np.eye(60),
        },
        {},
    ),
}


@pytest.mark.parametrize("case", INPUTS)
def test_many_tasks_ingest_what_one_does(tmp_path, monkeypatch, capsys, case):
    monkeypatch.setattr(external_sort, "LEAST_PER_TASK", 20)
    monkeypatch.setattr("outcrop.stages.io.formats.table.READER_ROOM", 1000)
    monkeypatch.setattr("outcrop.stages.io.text.text_table.MOST_BLOCK", 400)
    (files, keys), pieces, blocks = INPUTS[case], set(), TextTable._blocks
    monkeypatch.setattr(TextTable, "_blocks", lambda *given: pieces.add(given[1]) or blocks(*given))
    one, many = (outcome(tmp_path, capsys, threads, files, keys) for threads in (1, 5))
    assert one == many and len(pieces) > 4 and ("refused" in one) == (case in list(INPUTS)[-5:])


BAD_ROWS = [",2,1,1", "2,,1,1", "77,2,1,1", "2,x,1,1", "2,2,,1", "2,2,w,1", "2,2,1,", "2,2,1,f", "2,2", "2,\0,1,1"]


@pytest.mark.parametrize("seed", range(len(BAD_ROWS)))
def test_the_first_of_many_bad_rows_is_named(tmp_path, monkeypatch, capsys, seed):
    monkeypatch.setattr(external_sort, "LEAST_PER_TASK", 200)
    rng, rows = random.Random(seed), ["src,dst,w,x", *["1,2,0.5,3"] * 12_000]
    line = rng.randrange(9000, 11_000)
    rows[line - 1 : line - 1] = [BAD_ROWS[seed], *rng.sample(BAD_ROWS, len(BAD_ROWS))]
    files = {"edges.csv": rng.choice(["\n", "\r\n"]).join(rows), "features.npy": np.eye(3)}
    keys = {"edges": {"path": "edges.csv", "weight": "w", "features": ["x"]}}
    one, many = (outcome(tmp_path, capsys, threads, files, keys) for threads in (1, 5))
    assert one == many and re.search(rf"line {line}\b", one)


def node_rows(form="{0},{0}.5,1\n"):
    return "".join(map(form.format, range(2100)))


NODES = {"nodes": {"path": "nodes.csv", "features": ["x", "y"]}}
FEATURES = {
    "text": ({"nodes.csv": "id,x,y\n" + node_rows()}, NODES),
    "lists": ({"nodes.csv": "id,x,y\n" + node_rows('{0},"[{0}, 1]",2\r\n')}, NODES),
    "parquet": (
        {f"nodes/{at}.parquet": {"id": (ids := np.arange(1050) + 1050 * at), "x": ids / 2, "y": -ids} for at in (0, 1)},
        {"nodes": {"path": "nodes", "features": ["x", "y"]}},
    ),
    "a gap": ({"nodes.csv": "id,x,y\n" + node_rows().replace(",1500.5", ",")}, NODES),
    "a gap above a word": (
        {"nodes.csv": "id,x,y\n" + node_rows().replace("1500.5,1", "1500.5,").replace(",1501.5", ",x")},
        NODES,
    ),
    "an empty line": (
        {"x.csv": node_rows().replace("900,900.5,1", ""), "nodes.csv": "id\n" + node_rows("{0}\n")},
        {"features": {"path": "x.csv", "header": False}},
    ),
}


@pytest.mark.parametrize("case", FEATURES)
def test_many_tasks_read_the_features_that_one_does(tmp_path, monkeypatch, capsys, case):
    monkeypatch.setattr(external_sort, "LEAST_PER_TASK", 20)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 4096)
    (files, keys), starts, write = FEATURES[case], set(), features._write
    monkeypatch.setattr(features, "_write", lambda *given: starts.add(given[2]) or write(*given))
    one, many = (
        outcome(tmp_path, capsys, threads, files | {"edges.csv": "src,dst\n1,2\n"}, keys) for threads in (1, 5)
    )
    assert one == many and len(starts) > 1 and ("refused" in one) == case.startswith("a")
    assert "a gap" not in case or "line 1502," in one


def test_the_first_fault_is_named_though_a_later_is_met_sooner(make_tasks):
    def task(number, room):
        time.sleep(0.05 * (number == 1))
        if number:
            raise InputError(f"fault {number}")

    with pytest.raises(InputError, match="fault 1"):
        make_tasks("16MiB", 4).run("reading", [partial(task, number) for number in range(6)])
