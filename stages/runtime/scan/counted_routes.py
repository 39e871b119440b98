"""Count in one process, for `outcrop plan`, the rows that each rank would own and need. It loads no torch."""

import tempfile
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.errors import writing_to
from outcrop.pipeline.memory.budget import LEAST_ROOM, Budget
from outcrop.pipeline.memory.disk import spill
from outcrop.pipeline.ranks.group import How, Ranks
from outcrop.pipeline.stage import Result
from outcrop.stages.runtime.planner.exchange import RecordBytes
from outcrop.stages.runtime.planner.placement import Planner
from outcrop.stages.runtime.program.halos import Halo
from outcrop.stages.runtime.program.merged_nodes import mark_groups
from outcrop.stages.runtime.program.op import ADDED_LOOPS
from outcrop.stages.runtime.program.scans import halos_of, scalings_of
from outcrop.stages.runtime.scan.host_graph import HostGraph
from outcrop.stages.runtime.scan.nodes import NodeInputs


class _Tally(Ranks):
    """A process that is alone, and notes what several would have to combine."""

    reduced = 0

    def reduce(self, array: np.ndarray, how: How = "sum") -> None:
        self.reduced += array.nbytes


def _inputs(graph: Result, labelled: bool, folder: Path) -> NodeInputs:
    if not (graph.facts.get("members") and graph.has("split")):
        return NodeInputs(labelled)
    split = graph.cold("split").load()  # of the groups' members
    if labelled:
        split[graph.cold("labels").load() < 0] = 0
    return NodeInputs(False, marks=spill(folder, mark_groups(graph, split), LEAST_ROOM))


class CountedRoutes:
    """The planner's `Routes`. It holds no more than one rank does before its buffers, and reads the tiles as all do."""

    def __init__(self, graph: Result, planner: Planner, labelled: bool) -> None:
        programs, ranks, tally = planner.programs, planner.hardware.ranks, _Tally()
        self._needed: dict[Halo, np.ndarray] = {}  # (ranks, blocks): the rows that each rank needs of each block
        with writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="outcrop-") as folder:
            self.counts = host = HostGraph(graph, programs, planner.blocking, _inputs(graph, labelled, Path(folder)))
            with host.scanning(Budget(planner.hardware.resources.whole, 0), Path(folder)) as scan:
                host.find_hops(scan, tally)
                host.share_out(ranks)
                for halo in halos_of(programs):
                    marks = (host.halo_marks(scan, halo, rank) for rank in range(ranks))
                    self._needed[halo] = np.stack([np.bitwise_count(each).sum(1, dtype=np.int32) for each in marks])
                    host.halo_rows[halo] = self._needed[halo].sum(1).tolist()
        scales = sum(
            4 * host.nodes[edges.target].count * ((norm != "sum") + (norm in ADDED_LOOPS))
            for edges, norm, _ in scalings_of(programs)
        )
        bits = sum(host.nodes[halo.domain].blocks * planner.blocking.rows // 8 for halo in self._needed)
        self.setup = float((ranks - 1) * (scales + bits + 2 * tally.reduced))

    def rows(self, split: str | None, hops: int, domain: int) -> np.ndarray:
        return np.diff(self.counts.nodes[domain].firsts(split, hops)[self.counts.owners[domain].cuts])

    def turns(self, domain: int) -> int:
        return self.counts.owners[domain].turns

    def halo_bytes(self, halo: Halo, record: RecordBytes, back: bool) -> np.ndarray:
        if back:
            return np.array([record(each).sum() for each in self._needed[halo]])
        by_block = np.cumsum(sum(map(record, self._needed[halo])))
        return np.diff(np.r_[0, by_block][self.counts.owners[halo.domain].cuts])
