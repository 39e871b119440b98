"""Where a table's rows come from, and where they go. Users see them in ingest order, and a session by position."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from outcrop.pipeline.base.files import digest
from outcrop.pipeline.base.sizes import MIB, ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context, InputError, Result
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.tasks.json_values import from_json_value, to_json_value
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.jit.noise import add_normal, add_uniform
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.graph.permutation import inverse, permute_rows
from outcrop.stages.io.ids.matching import Matches, match_ids
from outcrop.stages.nn.core.state_files import Rows, batch_rows
from outcrop.stages.nn.lowering.tables import BYTES_PER_NODE, TableFacts

EMBEDDING = "embedding"  # the array of a `train` result
DEVIATION = 0.1


@dataclass(frozen=True)
class DrawnRows:
    """Each depends on the seed, the table's name and its own ingest row alone."""

    table: TableFacts
    seed: int

    def at(self, rows: np.ndarray) -> np.ndarray:
        values = np.zeros((len(rows), self.table.width), np.float32)
        add = add_uniform if self.table.bound else add_normal
        add(stream(self.seed, int(digest(self.table.weight), 16)), rows.astype(np.int64), values)
        return np.multiply(values, np.float32(self.table.bound or DEVIATION), out=values)

    def batches(self, rows: int) -> Iterator[np.ndarray]:
        return (self.at(np.arange(*span)) for span in ranges(0, self.table.shape[0], rows))

    def picked(self, wanted: np.ndarray, rows: int) -> Iterator[np.ndarray]:
        return (self.at(wanted[low:high]) for low, high in ranges(0, len(wanted), rows))


def _spooled(
    tasks: Tasks, table: TableFacts, batches: Callable[[int], Iterable[np.ndarray]], label: str, folder: Path
) -> DiskArray:
    def write(room: int) -> DiskArray:
        spool = Spool(folder, np.float32, room // 4, (table.width,))
        for batch in batches(batch_rows(table.shape, min(room // 8, 4 * MIB))):
            spool.append(batch)
        return spool.close()

    useful = min(8 * table.nbytes, 32 * MIB)
    return tasks.run_one(label, write, fixed=table.reordering_bytes, useful=useful)


def _permuted(tasks: Tasks, label: str, source: DiskArray, origins: Callable[[], np.ndarray], folder: Path) -> RawArray:
    target = RawArray.create(folder / uuid4().hex, source.shape, np.float32)
    permute_rows(tasks, label, source, origins, target, len(source) * BYTES_PER_NODE)
    return target


def _discard(rows: Rows, folder: Path) -> None:
    """Delete them if they are the stage's own spill, in that folder."""
    if isinstance(rows, DiskArray) and rows.path.is_relative_to(folder):
        rows.delete()


def _common_folder(context: Context) -> Path:
    """Return where rank 0 puts a spill that all ranks read. Their machines may share nothing but the store."""
    return context.tasks.scratch if context.ranks.size == 1 else context.folder.parent.absolute()


def by_position(context: Context, table: TableFacts, rows: Rows) -> DiskArray:
    """Put rank 0's rows in the order of the stage's input. All ranks get the one spill, and later `release` it."""
    told: list[Any] = []
    if context.ranks.leads:
        folder = _common_folder(context)
        told = [str(folder), to_json_value(_order(context, table, rows, folder), [folder])]
    place, described = context.ranks.of_leader(told)
    ordered: DiskArray = from_json_value(described, [Path(place)])
    return ordered


def _order(context: Context, table: TableFacts, rows: Rows, folder: Path) -> DiskArray:
    tasks, name = context.tasks, table.weight
    order = node_types(context.inputs["input"])[table.domain].cold("order")
    if isinstance(rows, DrawnRows):
        return _spooled(tasks, table, lambda count: rows.picked(order.load(), count), f"drawing {name}", folder)
    source = (
        rows if isinstance(rows, DiskArray) else _spooled(tasks, table, rows.batches, f"reading {name}", tasks.scratch)
    )
    ordered = _permuted(tasks, f"{name} by position", source, order.load, folder)
    _discard(source, tasks.scratch)
    return ordered


def release(context: Context, rows: DiskArray) -> None:
    """Wait until every rank has read its own rows. Then delete them, if they came from `by_position`."""
    context.ranks.gather(None)
    if context.ranks.leads:
        _discard(rows, _common_folder(context))


def _positions(nodes: Result) -> np.ndarray:
    return inverse(nodes.cold("order").load())


def store_tables(
    context: Context, tables: Iterable[TableFacts], learned: Mapping[str, DiskArray], first: Mapping[str, Rows]
) -> dict[str, Rows]:
    """Make the embeddings arrays of the result, and return all tables in ingest order.

    `learned` has rows by position. A table that it lacks is one that no program read, so it has its `first` rows.
    """
    tasks, ordered = context.tasks, dict[str, Rows]()
    for table in tables:
        nodes, name = node_types(context.inputs["input"])[table.domain], table.weight
        origins = partial(_positions, nodes)
        if not table.is_embedding:
            ordered[name] = (
                _permuted(tasks, name, learned[name], origins, tasks.scratch) if name in learned else first[name]
            )
            continue
        context.draft.refer(nodes, "ids")
        draft = context.draft.member(nodes.facts["name"]) if nodes.suffix else context.draft
        ordered[name] = array = draft.raw(EMBEDDING, table.shape, np.float32)
        if name in learned:
            permute_rows(tasks, name, learned[name], origins, array, len(array) * BYTES_PER_NODE)
        else:
            array.write(0, len(array), first[name].batches(batch_rows(table.shape, MIB // 4)))
    return ordered


def trained_embedding(context: Context, trained: Result, table: TableFacts, seed: int | None) -> Rows:
    """Return a `train` result's rows for the nodes of the stage's input, matched by id.

    A node that it does not know gets a row that is drawn from `seed`, and without one is refused.
    """
    nodes, model = node_types(context.inputs["input"])[table.domain], trained.origin["stage"]
    kind, known = (
        (f"{nodes.facts['name']} ", trained.member(nodes.facts["name"], {})) if nodes.suffix else ("", trained)
    )
    if not known.has(EMBEDDING):
        raise InputError(
            f"the graph's {kind}nodes have no features, and {model!r} has no embedding for them. Give them the "
            "features that it was trained on."
        )
    if (rows := known.raw(EMBEDDING)).shape[1] != table.width:
        raise InputError(
            f"{model!r} has an embedding of {rows.shape[1]} columns, and `model.embedding` is {table.width}. "
            "Make them equal."
        )
    with context.tasks.scope(table.weight):
        if not (matches := match_ids(context.tasks, nodes.cold("ids"), known.cold("ids"))):
            return rows
        unknown = f"{model!r} has no embedding for {matches.missing:,} {kind}node(s), such as {matches.example!r}"
        if matches.missing and seed is None:
            raise InputError(f"{unknown}. Train on this graph; `init: {{stage: {model}}}` keeps the rows that it has.")
        if matches.missing:
            context.say(f"{unknown}; they start from random rows")
        return _matched(context.tasks, rows, matches, DrawnRows(table, seed or 0))


def _matched(tasks: Tasks, known: DiskArray, matches: Matches, drawn: DrawnRows) -> DiskArray:
    """Put the missing nodes' rows after the known ones. A permutation then brings the wanted rows to the front."""
    table, source = drawn.table, known

    def extended(count: int) -> Iterable[np.ndarray]:
        return chain(known.batches(count), drawn.picked(np.flatnonzero(matches.rows.read() < 0), count))

    def origins() -> np.ndarray:
        rows, left = matches.rows.read(), np.ones(len(source), bool)
        rows[rows < 0] = np.arange(len(known), len(source), dtype=np.int32)
        left[rows] = False
        return np.concatenate([rows, np.flatnonzero(left).astype(np.int32)])

    if matches.missing:
        source = _spooled(tasks, table, extended, "drawing new rows", tasks.scratch)
    ordered = _permuted(tasks, "matched rows", source, origins, tasks.scratch)
    _discard(source, tasks.scratch)
    return replace(ordered, shape=table.shape)
