"""Edge and byte offsets past 2^32, through each reader and CPU kernel. `test_cuda_source` has the CUDA kernels."""

import os
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch
import zarr
from graphs import arrays_of, awkward_graph, preprocessing, run_stages
from matching import check_matches_pyg, check_user_model
from numpy.lib import format as npy_format
from numpy.testing import assert_array_equal
from vast import FAR, far_in, vast, write_at

from outcrop.pipeline import InputError
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, joined_batches, spill
from outcrop.pipeline.memory.transfers import ScratchFile
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.store.result import Result
from outcrop.stages.bcsr import tile_index
from outcrop.stages.bfs import search_kernels
from outcrop.stages.bfs.cpu_tree import CpuTree
from outcrop.stages.generate import Generate, generator
from outcrop.stages.graph.adjacency import Adjacency, CsrBlock
from outcrop.stages.graph.edge_data import EdgeData
from outcrop.stages.graph.facts import MAX_NODES
from outcrop.stages.graph.sort import runs
from outcrop.stages.graph.sort.external_sort import Rules, Segment, SortedEntries, sort_entries
from outcrop.stages.graph.sort.payload import Payload
from outcrop.stages.graph.tiles import Index, Strip
from outcrop.stages.ingest.edge_rows import EdgeReader
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.edges.shares import Ends, Indexes
from outcrop.stages.ingest.inputs.edge_values import RowCursor, finite_features
from outcrop.stages.io.formats.npy import NpyFile
from outcrop.stages.io.formats.npz import SparseFile, open_npz
from outcrop.stages.io.formats.parquet import ParquetTable
from outcrop.stages.io.formats.zarr_array import ZarrArray
from outcrop.stages.io.ids import hash_table
from outcrop.stages.io.ids.node_set import NodeSet
from outcrop.stages.kernels.cpu import bcsr, formulas, halos
from outcrop.stages.kernels.cpu import device as cpu
from outcrop.stages.kernels.device import Dropout, SparseRows
from outcrop.stages.multiply.product_task import CpuRows
from outcrop.stages.multiply.row_kernels import Block, Held
from outcrop.stages.nn.tracing.formula import Formula, Operand, Term, read
from outcrop.stages.partition.level import Blocks, Level
from outcrop.stages.runtime.sampler.page_cache import PageCache
from outcrop.stages.runtime.sampler.sampler_memory import Needs, Shares
from outcrop.stages.runtime.scan import host_edges as edges
from outcrop.stages.runtime.scan import nodes

TAIL = np.arange(1, 41).reshape(20, 2)


def far_spill(path, values):
    write_at(path, FAR * values.itemsize, values)
    return DiskArray(path, values.dtype, (FAR + len(values),))


def joined(batches):
    return np.concatenate([batch.copy() for batch in batches])


@pytest.mark.parametrize("layout", ["(2, E)", "(E, 2)", "raw", "zarr"])
def test_edge_files(tmp_path, layout):
    count, path, keys = FAR + len(TAIL), tmp_path / "edges.npy", {}
    if layout == "zarr":
        path = tmp_path / "edges.zarr"
        zarr.create_array(path, shape=(2, count), chunks=(2, 4096), dtype="i8")[:, FAR:] = TAIL.T
    elif layout == "raw":
        path, keys = tmp_path / "edges.bin", {"dtype": "int64", "shape": [-1, 2]}
        write_at(path, 16 * FAR, TAIL)
    else:
        with path.open("wb") as file:
            shape = (2, count) if layout == "(2, E)" else (count, 2)
            npy_format.write_array_header_1_0(file, {"descr": "<i8", "fortran_order": False, "shape": shape})
            start = file.tell()
        for at, values in ((FAR, TAIL[:, 0]), (count + FAR, TAIL[:, 1])) if layout == "(2, E)" else ((2 * FAR, TAIL),):
            write_at(path, start + 8 * at, values)
    table = EdgeTable.open(EdgeFile.model_validate({"path": path, **keys}, context={"folder": tmp_path}))
    assert table.table.parts(3)[-1][1] == count

    def entries(nodes):
        ends = Ends(*[NodeSet(nodes, "these")] * 2)
        return list(EdgeReader(table, ends, [(FAR, count)]).entries(0, Indexes().of(ends), Rules(nodes, False), MIB))

    [(dst, src, _)] = entries(41)
    assert_array_equal(np.stack([src, dst], 1), TAIL)
    with pytest.raises(InputError, match=f"row {count - 1} .*unknown node 40"):
        entries(40)


def test_feature_files(tmp_path):
    rows, values = FAR // 2, np.float32(TAIL)
    write_at(tmp_path / "x.bin", 8 * rows, values)
    zarr.create_array(tmp_path / "x.zarr", shape=(rows + 20, 2), chunks=(7, 1), dtype="f4")[rows:] = values
    for array in (NpyFile.raw(tmp_path / "x.bin", "f4", (-1, 2)), ZarrArray.open(tmp_path / "x.zarr")):
        assert_array_equal(joined(array.batches(rows, rows + 20, 3)), values)


def test_parquet(tmp_path):
    """A hole lies before the second row group."""
    table, found = pa.table({"src": TAIL[:, 0], "dst": TAIL[:, 1]}), []
    for hole in (0, FAR):
        path = tmp_path / f"{hole}.parquet"
        with pa.OSFile(str(path), "w") as file, pq.ParquetWriter(file, table.schema) as writer:
            writer.write_table(table[:5])
            os.lseek(file.fileno(), hole, os.SEEK_CUR)
            writer.write_table(table[5:])
        assert pq.read_metadata(path).row_group(1).column(0).data_page_offset > hole
        opened = ParquetTable(path)
        assert_array_equal(joined(np.stack(cells, 1) for _, cells in opened.batches([0, 1], 4)), TAIL)
        found.append(opened.fingerprint([0, 1]))
    assert found[0] == found[1] is not None


def test_archives(tmp_path):
    """The members lie after a hole, and the row pointers count from past 2^32."""
    matrix = sp.csr_array(TAIL)
    members = {"format": np.array("csr"), "shape": np.array(matrix.shape), "data": matrix.data}
    members |= {"indices": matrix.indices, "indptr": matrix.indptr + np.int64(FAR), "dense": TAIL}
    with (path := tmp_path / "a.npz").open("wb") as file:
        file.seek(FAR)
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in members.items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, array)
    rows, columns, values = map(np.concatenate, zip(*SparseFile.open(path).entries(7), strict=True))
    assert_array_equal(sp.coo_array((values, (rows, columns))).toarray(), TAIL)
    assert_array_equal(joined(open_npz(path, "dense").batches(0, 20, 7)), TAIL)


def test_text_ids(tmp_path):
    ids = pa.array(["a", "a longer id", "é"], pa.large_string())
    offsets, data = hash_table.id_bytes(ids)
    slots, held, text = np.full(7, -1, np.int32), np.full(4, FAR), vast(FAR + 99, np.uint8)
    assert (
        hash_table.probe(slots, held, text, 0, offsets + FAR, far_in(data), hash_table.APPEND, 0, hash_table.NO_ROWS)
        == 3
    )
    assert hash_table.fill(slots, held, text) == 3
    assert hash_table.look_up(slots, held, text, hash_table.from_bytes(held, text, "text")[1:]).tolist() == [1, 2]
    spills = {"offsets": spill(tmp_path, held, MIB), "data": far_spill(tmp_path / "data", data)}
    assert NodeSet(3, "these", kind="text", **spills).read(1, 3).tolist() == ["a longer id", "é"]


def test_spills_and_runs(tmp_path):
    keys, values = np.arange(2, 20_000, 2), np.arange(9999, dtype=np.float32)
    array = far_spill(tmp_path / "keys", keys)
    assert array.search(10) == FAR + 4
    assert_array_equal(joined(joined_batches([array, array], 999, 2 * FAR + len(keys))), keys)
    run = runs.Run(array, far_spill(tmp_path / "values", values), np.zeros(runs.MOST_SAMPLES, np.int64))
    merged = joined(np.stack(batch, 1) for batch in runs.merge([run, run], 4, runs.END, MIB // 8, 0))
    assert_array_equal(merged.T, np.repeat([keys[1:], values[1:]], 2, axis=1))
    run = replace(run, samples=keys[: runs.MOST_SAMPLES])
    assert len(runs.key_ranges([run, run], 4)) == 4


def test_edge_features_and_types(tmp_path):
    values, count = np.arange(20, dtype=np.int32), FAR + 20
    numbers, floats = far_spill(tmp_path / "types", values), far_spill(tmp_path / "features", np.float32(values))
    given = NpyFile(floats.path, (count,), False, floats.dtype, 0)
    assert_array_equal(RowCursor(given, finite_features, FAR, count, 400).take(20)[:, 0], values)
    graph = Adjacency(spill(tmp_path, np.array([0, FAR, count]), MIB), [numbers], [])
    data = EdgeData(graph, DiskArray(floats.path, floats.dtype, (count, 1)), numbers, Payload(1, 20, False))
    found = joined(payloads for _, _, payloads in data.entries(FAR, count, 1000))
    assert_array_equal([found[:, 0], found[:, 1].view(np.int32)], [values, values])


def test_sorting_the_most_nodes_and_counting_rows(tmp_path, make_tasks):
    last, entries = MAX_NODES - 1, (np.array([MAX_NODES - 1, 5]), np.array([7, MAX_NODES - 1]), runs.NO_VALUES)
    rules = Rules(MAX_NODES, weighted=False, mirror=True)
    found = sort_entries(make_tasks(4 * MIB), "edges", [lambda room: iter([entries])], rules, expected=2)
    assert joined(joined_batches(found.columns, 9)).tolist() == [last, last, 5, 7]
    assert found.offsets(last - 1, last + 1, MIB).tolist() == [0, 0, 2]
    rows, counts = (spill(tmp_path, np.array(each), MIB) for each in ([0, 0, 2], [2**31, 2**31, 3]))
    offsets = SortedEntries([Segment(0, 0, [], rows, counts, rows, rows)]).offsets(0, 3, MIB)
    assert offsets.tolist() == [0, 2**32, 2**32, 2**32 + 3]


def test_generated_edges_do_not_come_round_again(tmp_path):
    stage, shuffle = Generate(nodes=1000, edges=2 * FAR), spill(tmp_path, np.arange(1000, dtype=np.int32), MIB)
    drawn = [next(generator._edges(stage, shuffle, low, low + 99, MIB))[0].tolist() for low in (0, 2**31, 2**32)]
    assert len(set(map(tuple, drawn))) == 3


def moved_far(folder, values):
    """Store an array after FAR rows whose chunks are never written. Small chunks would only be many."""
    array = replace(RawArray.create(folder, (FAR + len(values),), values.dtype), chunk_rows=FAR // 4 + 3072)
    low = FAR // array.chunk_rows * array.chunk_rows
    write_at(folder / "c" / str(FAR // array.chunk_rows), (FAR - low) * values.itemsize, values)
    return array


def test_stored_arrays_and_adjacency(tmp_path):
    array = replace(RawArray.create(tmp_path / "a", (FAR + 20, 2), np.int64), chunk_rows=FAR // 2)
    array.write(FAR, FAR + 20, [TAIL[:7], TAIL[7:]])
    assert_array_equal(array.read(FAR + 3), TAIL[3:])

    offsets, columns = spill(tmp_path, np.array([0, FAR, FAR, FAR + 3, FAR + 4]), MIB), np.int32([0, 1, 3, 2])
    graph = Adjacency(offsets, [moved_far(tmp_path / "c", columns)], [moved_far(tmp_path / "w", np.float32(columns))])
    [entries] = graph.entries(MIB, FAR - 1)
    assert_array_equal(entries, [[0, 2, 2, 2, 3], [0, *columns], [0, *columns]])
    later = replace(graph, offsets=spill(tmp_path, offsets.read(1), MIB))
    blocks = [
        (first, ends.tolist(), sources.tolist()) for first, ends, sources, _ in Blocks(Level(later, offsets), MIB)
    ]
    assert blocks == [(0, [0, 0, 3, 4], columns.tolist())]


def test_a_tile_with_over_2_to_the_31_edges():
    bits, rank, starts, sizes = np.zeros(2, "u8"), np.zeros(2, "u4"), np.zeros(6, "u4"), np.zeros((2, 3), "i8")
    bounds, offsets = np.array([0, 2, 4]), np.array([0, 2**32 - 9, 2**32 - 1, 2**32 + 2**31, 2**33 - 5])
    tile_index._index_tiles(offsets, bounds, bits, rank, starts, sizes)
    index = Index(bounds, [np.stack([[0, 0, 0], sizes[0]])], bits, rank, 4, 2)
    strip = Strip(index, 0, 0, 0, starts.view(np.uint8), vast(2 * offsets[-1], np.uint8), np.empty(0, np.uint8))
    assert_array_equal(bcsr.edges_of(strip, np.arange(4))[0], np.stack([offsets[:-1], offsets[1:]], 1))


def test_partitioning_kernels(tmp_path, monkeypatch):
    stages, read = preprocessing(awkward_graph(tmp_path, nodes=5000, edges=15_000).ingest, parts=4), Blocks._read
    expected = run_stages(tmp_path, stages, stages=["parts"])["parts"]
    order = arrays_of(expected)["order"]

    def far_blocks(blocks, overlap):
        for first, offsets, columns, weights in read(blocks, overlap):
            yield CsrBlock(first, offsets + FAR, far_in(columns), far_in(weights) if len(weights) else weights)

    monkeypatch.setattr(Blocks, "_read", far_blocks)
    found = run_stages(tmp_path, stages, stages=["parts"], force=["parts"])["parts"]
    assert found["metrics"] == expected["metrics"]
    assert_array_equal(arrays_of(found)["order"], order)


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": "node2vec", "q": 2, "weighted": True, "length": 5},
        {"algorithm": "neighbor", "fanout": [2, 2]},
        {"algorithm": "layer", "fanout": [2, 2], "weighted": True},
    ],
    ids=str,
)
def test_sampling(tmp_path, small, monkeypatch, keys):
    stages, start = (
        preprocessing(small.ingest) | {"drawn": {"use": "sample", "input": "tiles", **keys}},
        PageCache.__init__,
    )
    expected = arrays_of(run_stages(tmp_path, stages)["drawn"])

    def far(array):
        return far_spill(tmp_path / os.urandom(8).hex(), array.read())

    def far_pages(pages, graph, sums, shares):
        offsets = SimpleNamespace(read=lambda: graph.offsets.read() + FAR)
        moved = Adjacency(offsets, list(map(far, graph.columns)), list(map(far, graph.weights)))
        start(pages, moved, None if sums is None else far(sums), shares)

    monkeypatch.setattr(PageCache, "__init__", far_pages)
    monkeypatch.setattr(Needs, "share", lambda *_: Shares(MIB, 1, 4 * MIB, resident=False))
    np.testing.assert_equal(arrays_of(run_stages(tmp_path, stages, force=["drawn"])["drawn"]), expected)


def test_search_kernels():
    """Node 0 sends to 1 and 2, and they to it. The edges lie that far in."""
    index = Index(np.array([0, 3]), [np.array([[0, 0, FAR]])], np.uint64([7]), np.uint32([0]), 3, 4)
    arrays = (each.view(np.uint8) for each in (np.uint32([0, 2, 3, 4]), far_in(np.uint32([1, 2, 0, 0])), np.empty(0)))
    strip = Strip(index, 0, 0, 0, *arrays)
    for pulls in (False, True):
        (tree := CpuTree(np.int32([0, 1, 2]), 64, index, index)).start(0)
        tree.settle(0)
        tree.cross(strip, 0, pulls)
        assert tree.settle(1) == {0: 2}
    side, state = search_kernels.Side.of(index).holding(strip), search_kernels.State.clear(3)
    assert search_kernels.search(side, side, state, 1) == 2


def test_a_search_through_pages():
    """Node 0 sends to 1. That edge lies far in, and its page comes second in memory."""
    index, first = Index(np.array([0, 2]), [np.array([[0, 0, FAR]])], np.uint64([1]), np.uint32([0]), 2, 4), FAR >> 10
    memory, table, state = np.zeros(2048, np.uint32), vast(first + 2, np.int32), search_kernels.State.clear(2)
    memory[1] = memory[1024 + FAR % 1024] = table[1 + first] = 1
    state.queue[0] = state.parents[0] = 0
    side = search_kernels.Side.of(index)._replace(starts=memory, wide=memory)
    search_kernels.crawl(
        side, search_kernels.Pages(table, 1, table[:0]), state, 8, search_kernels.Progress(-1, 0, 0, 1)
    )
    assert state.levels.tolist() == [0, 1]


def test_product_and_sparse_feature_kernels():
    offsets, columns, values = FAR + np.array([0, 2, 2]), far_in(np.int32([0, 1])), far_in(np.float32([3, 4]))
    (device := CpuRows(Held(offsets, offsets, columns, values), 0)).start_thread()
    assert_array_equal(device.multiply(Block(offsets, columns, values, np.array([99, 0]))).weights, [9, 12])
    rows, out = SparseRows(offsets, 0, columns.view(np.uint8), values.view(np.uint8)), torch.empty(1, 1)
    cpu.CpuKernels().sparse_product(rows, np.array([0]), Dropout(0, 0, np.int32([0])), torch.ones(2, 1), out)
    assert out.item() == 7


def test_halo_kernels():
    spans, columns, sources = np.array([[0, 2], [2, 3]]), np.uint32([4, 2, 4]), vast(FAR + 3, np.int32)
    edges, weights = (spans, np.empty(0, "u2"), columns, np.empty(0, "u2"), np.float32([7, 8, 9])), vast(FAR + 3, "f4")
    halos.list_sources((*edges, 0), FAR, FAR + spans[:, 0], sources, weights, slots := vast(FAR + 3, np.int64))
    assert weights[FAR:].tolist() == [7, 8, 9]
    assert slots[FAR:].tolist() == [FAR, FAR + 1, FAR + 2]
    seen, found = np.zeros(5, bool), np.empty(6, np.int32)
    assert halos.take_rows(np.arange(2), FAR + np.array([0, 2, 3]), sources, True, 99, seen, found) == (2, 4)
    assert found[:4].tolist() == [0, 4, 2, 1]
    reached, in_wave, (places, near, far) = np.array([0, 1, 2, 4]), np.int32([0, 1, 2, 9, 3]), np.zeros((3, 5), int)
    offsets = FAR + np.array([0, 2, 3])
    assert halos.number_chunk(np.arange(2), offsets, sources, True, reached, in_wave, places, near, far) == 4
    assert (reached[places[far[:3]]].tolist(), near[:3].tolist()) == ([4, 2, 4], [0, 0, 1])
    assert in_wave.tolist() == [0, 1, 2, 9, 3]


def test_a_formula():
    rows, places = torch.from_numpy(vast(FAR + 8, np.float32)).view(-1, 4), torch.tensor([FAR // 4, FAR // 4 + 1])
    rows[places[0]] = torch.arange(4.0)
    squaring = Formula([Term(formulas.ADD_TO, (read(0) * read(0),), 1)])
    squaring.run([Operand(rows, places[:1]), Operand(rows, places[1:])], 1, 4)
    assert rows[-1].tolist() == [0, 1, 4, 9]


@pytest.fixture
def far_files(tmp_path, monkeypatch):
    """The tiles' starts, columns and values, and the spills, all lie that far into their files."""
    raw, start = Result.raw, ScratchFile.__init__

    def far_raw(result, name):
        array, kind = raw(result, name), name.partition("_")[2]
        if kind == "tiles":
            return spill(tmp_path, array.read() + np.array([0, FAR, FAR]), MIB)
        moved = kind in ("starts", "columns", "values")
        return moved_far(tmp_path / os.urandom(8).hex(), array.read()) if moved else array

    def far_scratch(file, folder):
        start(file, folder)
        file._allocated = FAR
        file.take(FAR)

    monkeypatch.setattr(Result, "raw", far_raw)
    monkeypatch.setattr(ScratchFile, "__init__", far_scratch)


@pytest.fixture
def far_memory(monkeypatch):
    """So do a strip's edges and a slab's rows, in what the kernels are given."""
    edges_of, locate, copies = bcsr.edges_of, cpu.CpuKernels.locate, {}

    def far_edges(strip, rows):
        skipped = {"columns": strip.columns.view(f"u{strip.index.column_bytes}"), "values": strip.values.view("f4")}
        skipped = {name: far_in(each).view(np.uint8) for name, each in skipped.items() if len(each)}
        return edges_of(replace(strip, first_edge=strip.first_edge - FAR * bool(skipped), **skipped), rows)

    def far_locate(device, slab, placed):
        copies["slab"] = replace(slab, memory=far_in(slab.memory.view(np.uint32)).view(np.uint8))
        locate(device, copies["slab"], [(4 * FAR + offset, rows) for offset, rows in placed])

    def with_far_slab(kernel):
        return lambda device, strip, rows, _, *rest, **named: kernel(
            device, strip, rows, copies["slab"], *rest, **named
        )

    for module in (cpu, nodes, edges):
        monkeypatch.setattr(module, "edges_of", far_edges)
    monkeypatch.setattr(cpu.CpuKernels, "locate", far_locate)
    for name in ("aggregate", "attend", "attend_queries", "maximize"):
        monkeypatch.setattr(cpu.CpuKernels, name, with_far_slab(getattr(cpu.CpuKernels, name)))


@pytest.mark.parametrize("model", ["gcn", "gat", "max", "user"])
def test_training(tmp_path, starved, far_files, far_memory, model):
    files, keys = awkward_graph(tmp_path, nodes=200, edges=900), {"hidden": 32, "dropout": 0.5}
    if model == "user":
        metrics = check_user_model(tmp_path, files, {}, parts=3, bands=2, layers=["squashed", "gatv2", "gcn"], **keys)
    else:
        keys |= {"name": "sage", "aggr": "max"} if model == "max" else {"name": model, "layers": 3}
        metrics = check_matches_pyg(tmp_path, files, keys, {}, parts=3, bands=2, lr=0.02)
    assert metrics["bytes_read"] > 0 < metrics["bytes_written"]


def test_training_on_a_gpu(tmp_path, gpu, starved, far_files, monkeypatch):
    monkeypatch.setattr("outcrop.stages.runtime.planner.placement.Planner._cache", lambda *_: {"spills": 0})
    keys = {"name": "gcn", "hidden": 32, "layers": 3}
    metrics = check_matches_pyg(tmp_path, awkward_graph(tmp_path, nodes=200), keys, {"device": "cuda"}, bands=2)
    assert metrics["bytes_read"] > 0 < metrics["bytes_written"]
