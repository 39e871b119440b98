"""The sources that are still to be ranked for, in ingest order, each beside the nodes that it is not recommended."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.pipeline.stage import Result
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.edge_types import POSITION_BYTES
from outcrop.stages.graph.facts import SPLITS, GraphFacts, PairFacts
from outcrop.stages.graph.node_types import end_types
from outcrop.stages.graph.pair_groups import PairGroups, PairIndex, from_both_ends, group_pairs, index_pairs
from outcrop.stages.graph.pairs import stored_pairs
from outcrop.stages.graph.permutation import inverse
from outcrop.stages.graph.sort.external_sort import MOST_PLACES
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.recommend import Recommend

Marks = DiskArray | ColdArray | None  # a byte for each ingest row; None where all are sources


@dataclass(frozen=True)
class Sources:
    groups: PairGroups  # whose anchors are ingest rows
    positions: DiskArray  # of each ingest row of the sources' type
    order: DiskArray  # the ingest row of each candidate

    def __len__(self) -> int:
        return len(self.groups.groups) - 1


def find_sources(
    stage: Recommend, tasks: Tasks, graph: Result, decoder: Decoder, relation: int | None, done: int
) -> Sources:
    """Leave out the first `done`."""
    ends = end_types(graph, decoder.node_types)
    marks: Marks = ends[0].cold("split") if stage.split else None
    if isinstance(stage.nodes, File):
        from outcrop.stages.io.ids.id_lists import mark_listed

        marks = mark_listed(tasks, ends[0].cold("ids"), stage.nodes)
    nodes, bits = max(end.facts["nodes"] for end in ends), SPLITS[stage.split] if stage.split else 1
    find = partial(_list_sources, [end.cold("order") for end in ends], marks, bits, done, tasks.scratch)
    wanted, nothing, positions, order = tasks.run_one(
        "listing sources", find, fixed=POSITION_BYTES * nodes, useful=64 * nodes
    )
    known, plain = nothing, PairFacts(0, 0)
    if pairs := stage.excluded(GraphFacts(**graph.facts), decoder):
        stored = stored_pairs(tasks, graph, decoder.node_types)
        lists = [own for split, own in stored.items() if stage.exclude in ("all", split)]
        plain = replace(pairs, relations=0, undirected=pairs.undirected and not pairs.relations)
        turn = _Known(plain, relation, marks, bits).turn
        known = index_pairs(tasks, "known pairs", graph, plain, lists, turn, distinct=True, by_position=(False, True))
    return Sources(group_pairs(tasks, "sources", plain, wanted, known), positions, order)


@dataclass
class _Known:
    """Turns the pairs of one relation, or of all, into pairs that have none. It keeps only those of the sources."""

    pairs: PairFacts
    relation: int | None
    marks: Marks
    bits: int

    @cached_property
    def _marked(self) -> np.ndarray | None:
        return _load(self.marks)

    def turn(self, batch: np.ndarray, first: int) -> np.ndarray:
        own = batch if self.relation is None else batch[batch[:, 2] == self.relation]
        turned = from_both_ends(self.pairs, own * np.array([1, 1, 0], np.int32))
        return turned if self._marked is None else turned.compress(self._marked[turned[:, 0]] & self.bits, 0)


def _load(marks: Marks) -> np.ndarray | None:
    return None if marks is None else marks.load() if isinstance(marks, ColdArray) else marks.read()


def _list_sources(
    orders: Sequence[ColdArray], marks: Marks, bits: int, done: int, folder: Path, room: int
) -> tuple[PairIndex, PairIndex, DiskArray, DiskArray]:
    """Return the sources as groups with no pairs; an index with no groups; and the two arrays of `Sources`."""
    positions, order = spill(folder, inverse(orders[0].load()), room // 2), spill(folder, orders[1].load(), room // 2)
    marked = _load(marks)
    spool, end = Spool(folder, np.int64, room // 4, (2,)), np.array([[MOST_PLACES, 0]])
    for low, high in ranges(0, len(positions), room // 64):
        rows = np.arange(low, high) if marked is None else low + np.flatnonzero(marked[low:high] & bits)
        rows, done = rows[done:], max(0, done - len(rows))
        spool.append(np.stack([rows, np.zeros_like(rows)], 1))
    spool.append(end)
    none = spill(folder, np.empty(0, np.int32), room // 4)
    return PairIndex(spool.close(), none), PairIndex(spill(folder, end, room // 4), none), positions, order
