"""Features from the columns of several tables, or from columns that are encoded, as one array in the nodes' order.

Each table's columns are spilled as words, in the table's own order. The words of a joined table are then reordered.
Only as the features are stored are the words of all tables expanded and put side by side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import KIB, PAGE, ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.ingest.encoding.encoding import Encoded, feature_names, find_columns
from outcrop.stages.ingest.encoding.expansion import Expansion, WordWriter
from outcrop.stages.ingest.encoding.fitting import BYTES_PER_ITEM, ColumnReader, group_columns
from outcrop.stages.ingest.encoding.treatments import Treatment
from outcrop.stages.ingest.features import node_features
from outcrop.stages.ingest.nodes.joins import MatchedTable, add_reordering, order_of
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.columns import ColumnArray
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Columns, Table

PIECE_BYTES = 256 * KIB

Block = tuple[DiskArray, Expansion]


@dataclass(frozen=True)
class _SideBySide(DiskArray):
    """Reads several spills with equally many rows as if they were one."""

    parts: Sequence[DiskArray]

    def read_into(self, low: int, high: int, buffer: np.ndarray) -> np.ndarray:
        out, start = buffer[self.place(low, high)].view(self.dtype).reshape(high - low, self.shape[1]), 0
        for part in self.parts:
            columns, rows = slice(start, start := start + part.shape[1]), max(1, PIECE_BYTES // part.row_bytes)
            for (first, last), piece in zip(ranges(0, high - low, rows), part.batches(rows, low, high), strict=True):
                out[first:last, columns] = piece
        return out

    def delete(self) -> None:
        for part in self.parts:
            part.delete()


class TableFeatures(Array):
    dtype = np.dtype(np.float32)

    def __init__(self, path: Path, blocks: Sequence[Block], shape: tuple[int, int]) -> None:
        self.path, self.shape, self._blocks, self.working_bytes = path, shape, blocks, 2 * PAGE * len(blocks)

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        for words in zip(*(spill.batches(rows, low, high) for spill, _ in self._blocks), strict=True):
            out = np.zeros((len(words[0]), self.width), np.float32)
            for each, (_, expansion) in zip(words, self._blocks, strict=True):
                expansion.fill(each, out)
            yield out

    @property
    def spills(self) -> list[DiskArray]:
        return [spill for spill, _ in self._blocks]


def plain_features(tasks: Tasks, sources: Sequence[Columns], count: int) -> TableFeatures:
    blocks, width = list[Block](), 0
    for number, source in enumerate(sources):
        with tasks.scope(f"table {number}"):
            array, table = feature_array(source, count), source.table
            listed = count - (table.match.added if isinstance(table, MatchedTable) else 0)
            read = partial(_spill_numbers, array, listed, tasks.scratch)
            words = tasks.run_one("reading columns", read, fixed=array.row_bytes, useful=count * array.row_bytes)
            blocks.append((_in_node_order(tasks, number, [words], table), Expansion.of_copy(width, array.width)))
            width += array.width
    return TableFeatures(sources[0].table.path, blocks, (count, width))


def encoded_features(
    tasks: Tasks, sources: Sequence[Columns], treatments: Sequence[Treatment], count: int
) -> TableFeatures:
    blocks = list[Block]()
    for number, each in enumerate(find_columns(treatments, sources)):
        with tasks.scope(f"table {number}"):
            rows = _in_node_order(tasks, number, _encode(tasks, each, count), each.source.table)
            blocks.append((rows, Expansion.of(each.treatments, each.starts)))
    return TableFeatures(sources[0].table.path, blocks, (count, len(feature_names(treatments))))


def _encode(tasks: Tasks, encoded: Encoded, count: int) -> list[DiskArray]:
    reader, treatments = ColumnReader(*encoded.source), encoded.treatments
    sizes = [BYTES_PER_CELL + BYTES_PER_ITEM * each.word_count for each in treatments]
    groups = group_columns(tasks, "encoding columns", reader.table, sizes)
    writers = [
        partial(_spill_words, reader.of(each), treatments[each.start : each.stop], tasks.scratch) for each in groups
    ]
    fixed = reader.table.working_bytes + 2 * max(sum(sizes[at] for at in group) for group in groups)
    return tasks.run("encoding columns", writers, fixed=fixed, useful=4 * count * sum(sizes))


def _spill_words(reader: ColumnReader, treatments: Sequence[Treatment], folder: Path, room: int) -> DiskArray:
    writer = WordWriter(treatments)
    spool = Spool(folder, np.float32, room // 8, (writer.width,))
    for batch in reader.batches(room * 7 // 8, writer.width):
        spool.append(writer.words(batch))
    writer.note_novelties()
    return spool.close()


def _spill_numbers(array: ColumnArray, listed: int, folder: Path, room: int) -> DiskArray:
    """The rows from `listed` on are those of added nodes, which get zeros."""
    spool = Spool(folder, np.float32, room // 8, (array.width,))
    for first, rows in array.read(0, array.shape[0], room * 7 // 8):
        given = node_features(array, first, rows[: max(0, listed - first)])
        spool.append(given)
        spool.append(np.zeros((len(rows) - len(given), array.width), np.float32))
    return spool.close()


def _in_node_order(tasks: Tasks, number: int, parts: list[DiskArray], table: Table) -> DiskArray:
    shape = len(parts[0]), sum(part.shape[1] for part in parts)
    words = _SideBySide(parts[0].path, parts[0].dtype, shape, parts) if len(parts) > 1 else parts[0]
    if (order := order_of(table)) is None:
        return words
    target = RawArray.create(tasks.scratch / f"words-{number}", shape, np.float32, overwrite=False)
    add_reordering(tasks, "columns", words, order, target)
    tasks.wait()
    words.delete()
    return target
