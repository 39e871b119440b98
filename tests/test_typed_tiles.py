"""The sheets of a typed graph hold its edge types and nothing else."""

from pathlib import Path

import numpy as np
import pytest
from graphs import preprocessing, run_stages
from typed_graphs import EDGES, TARGET, ingest_keys, typed_graph

from outcrop.pipeline.store.result import Result
from outcrop.stages.graph.edge_sets import sheets_of
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.graph.tiles import Tiles
from outcrop.stages.kernels.cpu.bcsr import edges_of

RARE = {("author", f"r{number}", TARGET): number for number in range(6)}


def entries(tiles, device):
    """Yield each edge's row, column, weight and place."""
    tiles.keep(device.allocate, device.transfers)
    for block, low in enumerate(range(0, tiles.nodes, 64)):
        rows = np.arange(low, min(low + 64, tiles.nodes))
        for strip in tiles.fetch(block, range(tiles.bands), None, device.transfers)[0]:
            spans, columns, _, _, values, first = edges_of(strip, rows)
            for row, span in zip(rows, spans, strict=True):
                yield from ((row, first + int(columns[at]), values[at], strip.first_edge + at) for at in range(*span))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(("undirected", "parts", "bands"), [(False, 7, 5), (True, 200, None)])
def test_every_sheet(tmp_path, device, undirected, parts, bands):
    ingest = ingest_keys(tmp_path, typed_graph(edges=EDGES | RARE), undirected)
    rows = typed_graph(edges=EDGES | RARE)["writes"].edge_index.T.tolist()
    (tmp_path / "writes.csv").write_text("a,b,w\n" + "".join(f"{a},{b},{a + b + 1}\n" for a, b in rows))
    ingest["edge_types"]["writes"]["edges"] = {"path": "writes.csv", "src": "a", "dst": "b", "weight": "w"}
    result = Result(Path(run_stages(tmp_path, preprocessing(ingest, parts, bands))["tiles"]["path"]))
    graph, data = GraphFacts(**result.facts), typed_graph(edges=EDGES | RARE, undirected=undirected)
    orders, sides = [each.cold("order").load() for each in node_types(result)], sheets_of(graph).sides
    assert list(sides) == ["in", "out"][: 2 - undirected]
    assert sum(len(sheet.links) >= 6 for sheet in sides["in"].values()) == 1 + undirected

    for sheet in (sheet for side in sides.values() for sheet in side.values()):
        tiles, link = Tiles(result, sheet.side, True, 64, sheet.number), graph.links[sheet.links[0]]
        found, kinds = [], tiles.edge_array("edge_types").read() if sheet.links[1:] else None
        for row, column, weight, place in entries(tiles, device):
            source, target = (column, row) if sheet.side == "in" else (row, column)
            kind = sheet.number if kinds is None else kinds[place]
            found.append((kind, orders[link.source][source], orders[link.target][target], weight))
        expected = [
            (number, a, b, a + b + 1 if "writes" in link.name else 1)
            for number in sheet.links
            for a, b in data[graph.triple(number)].edge_index.T.tolist()
        ]
        assert sorted(found) == sorted(expected)
        ends = np.array([each[2 if sheet.side == "in" else 1] for each in expected], int)
        assert tiles.degrees().tolist() == np.bincount(ends, minlength=sheet.rows)[orders[sheet.domain]].tolist()


def test_rare_types_take_room_by_their_edges(tmp_path):
    edges = {(TARGET, f"r{number}", TARGET): 5 for number in range(30)}
    ingest = ingest_keys(tmp_path, typed_graph((1,), {TARGET: 40_000}, edges))
    assert run_stages(tmp_path, preprocessing(ingest))["tiles"]["metrics"]["bytes"] < 40 * 5 * 30
