"""Store the rows of an edge type with their times, splits and labels. `graph/kept_rows.py` describes the arrays."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context, Facts, InputError
from outcrop.pipeline.store.arrays import RawArray
from outcrop.stages.graph.edge_writer import add_copies
from outcrop.stages.graph.facts import RowFacts
from outcrop.stages.graph.kept_rows import KeptRows
from outcrop.stages.ingest.edge_reader import EdgeReader
from outcrop.stages.ingest.edges.label_copies import find_copies
from outcrop.stages.ingest.edges.shares import Indexes
from outcrop.stages.ingest.inputs.edge_values import EncodedColumns
from outcrop.stages.ingest.inputs.graph_inputs import Link
from outcrop.stages.ingest.nodes.labels import read_labels
from outcrop.stages.ingest.nodes.splits import split_bits
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Columns, in_row_order
from outcrop.stages.io.formats.times import as_seconds

USEFUL_ROOM = BYTES_PER_CELL << 19


def store_rows(link: Link, reader: EdgeReader, context: Context) -> RowFacts:
    tasks, draft, table = context.tasks, context.draft, link.edges.table
    fixed = reader.working_bytes + link.values.working_bytes + 2 * BYTES_PER_CELL * link.values.width
    writers = [partial(_spill_rows, link, reader, part, tasks.scratch) for part in range(len(reader.parts))]
    parts = tasks.run("reading rows", writers, fixed=fixed, useful=USEFUL_ROOM)
    count, arrays, copies = sum(len(each["pairs"]) for each in parts), dict[str, DiskArray](), []
    for name, first in parts[0].items():
        arrays[name] = target = draft.raw(f"row_{name}", (count, *first.shape[1:]), first.dtype)
        copies.append(([each[name] for each in parts], target))
    add_copies(tasks, "writing rows", copies, frees=[spill for each in parts for spill in each.values()])
    tasks.wait()
    facts = link.row_facts(reader.kind, count)
    if not (link.edges.label and count):
        return facts

    arrays["labels"] = labels = draft.raw("row_labels", (count,), np.int32)
    paths = {"classes": draft.cold("row_classes").path, "targets": draft.path_of("row_targets")}
    write = partial(_write_labels, link, labels, paths, tasks.scratch)
    found = tasks.run_one("reading labels", write, fixed=table.working_bytes, useful=USEFUL_ROOM)
    if found["labels"] != "classes":
        draft.cold("row_targets")  # which counts it among the arrays of the piece
    if found["labels"] == "numbers":
        arrays["targets"] = RawArray.open(paths["targets"], None)
    facts = replace(facts, labels=found["labels"], classes=found["classes"])
    if not facts.copies and (link.edges.weight is not None or link.values.width or link.values.typed):
        encoded = reader.columns.columns if isinstance(reader.columns, EncodedColumns) else []
        rows = KeptRows(arrays).only("pairs", "weights", "features", "labels", "targets")
        compare = partial(find_copies, link.edges, encoded, rows)
        fixed = (
            table.working_bytes
            + rows.row_bytes
            + 32 * (facts.classes if "targets" in arrays else 2) * link.values.width
        )
        facts = replace(facts, copies=tasks.run_one("comparing the labels", compare, fixed=fixed, useful=USEFUL_ROOM))
    return facts


def _spill_rows(link: Link, reader: EdgeReader, part: int, folder: Path, room: int) -> dict[str, DiskArray]:
    edges, table, width = link.edges, link.edges.table, link.values.width
    wanted: dict[str, tuple[bool, type, tuple[int, ...]]] = {
        "pairs": (True, np.int32, (3,)),
        "weights": (edges.weight is not None, np.float32, ()),
        "features": (width > 0, np.float32, (width,)),
        "times": (edges.time is not None, np.float64, ()),
        "splits": (edges.split is not None, np.uint8, ()),
    }
    spools = {name: Spool(folder, dtype, room // 20, shape) for name, (has, dtype, shape) in wanted.items() if has}
    more = [at for at in (edges.time, edges.split) if at is not None]

    def further(first: int, cells: list[pa.Array]) -> dict[str, np.ndarray]:
        values = {}
        if edges.time is not None:  # only their order counts, so numbers stay in their own unit
            place = partial(table.cell_place, edges.time, first)
            values["times"] = as_seconds(cells[0], table, place, link.file.time_form or "", np.asarray)
        if edges.split is not None:
            values["splits"] = split_bits(cells[-1], table, edges.split, first)
        return values

    for first, batch, cells in reader.batches(part, Indexes().of(reader.ends), 1 + width, room // 2, more):
        pairs = np.zeros((len(batch.sources), 3), np.int32)
        dropped = (batch.sources < 0) | (batch.targets < 0)
        if link.keys.self_loops == "drop" and link.source == link.target:
            dropped |= batch.sources == batch.targets
        pairs[:, 0], pairs[:, 1] = np.where(dropped, -1, batch.sources), batch.targets
        pairs[:, 2] = 0 if batch.types is None else batch.types
        (own,) = in_row_order(further, first, cells)
        values = {"pairs": pairs, "weights": batch.weights, "features": batch.features, **own}
        for name, spool in spools.items():
            spool.append(np.asarray(values[name]))
    return {name: spool.close() for name, spool in spools.items()}


class _FileVector:
    """Stands in for a vector of int32, which for edges may not fit in memory."""

    def __init__(self, file: BinaryIO, length: int) -> None:
        self._file, self._length = file, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: slice) -> np.ndarray:
        self._file.seek(4 * rows.start)
        return np.frombuffer(self._file.read(4 * (rows.stop - rows.start)), np.int32)

    def __setitem__(self, rows: slice, values: np.ndarray) -> None:
        self._file.seek(4 * rows.start)
        self._file.write(np.ascontiguousarray(values, np.int32).data)


def _write_labels(link: Link, target: RawArray, paths: Mapping[str, Path], folder: Path, room: int) -> Facts:
    source, count = Columns(link.edges.table, list(link.edges.label)), len(target)
    with TemporaryFile(dir=folder) as file:
        labels = _FileVector(file, count)
        facts = read_labels(source, labels, link.unlabelled, link.label_type, paths, room)
        target.write(0, count, (labels[low:high] for low, high in ranges(0, count, room // 16)))
    without = sum(int(np.count_nonzero(batch < 0)) for batch in target.batches(room // 16))
    if without == count:
        raise InputError(
            f"{source.table.path}: no edge has a label in {source.table.describe(*source.columns)}. Check "
            "`edges.label` and `unlabelled`."
        )
    if without:
        note(f"{without:,} edge(s) are unlabelled")
    return facts
