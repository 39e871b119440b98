"""The slab schedule, for aggregations that treat columns apart.

The source is held in memory while the tiles stream past it. One too large for that is held a slab of columns at a time,
and failing that a band of rows at a time. All but the last such pass spill their sums, and the last one feeds the
row-wise ops.
"""

from dataclasses import replace

from outcrop.stages.runtime.program.op import Aggregate
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.passes import Aggregation, Pass
from outcrop.stages.runtime.scan.spills import Spilled, SpillSpace
from outcrop.stages.runtime.scan.storage import Columns, ResidentPart, Stored


def aggregate(graph: DeviceGraph, work: Pass, op: Aggregate, source: Stored, space: SpillSpace) -> None:
    output, scaling = op.output or "", graph.scalings[op.edges, op.norm, op.weighted][op.transposed]
    weighted = op.weighted or graph.nodes[op.own].counted

    def adding(part: ResidentPart, sums: dict[Columns, Stored]) -> tuple[Aggregation, Columns]:
        """Return the pass over a part, and the columns that it adds to. All but the last read only their own sums."""
        (tiles, bands, slab), low = graph.locate(source, part, op), part.columns[0]
        if op.coded and work.vectors.codebook:
            low, codebook = work.vectors.codebook.part(*part.columns)
            slab = replace(slab, codebook=codebook)
        columns = low, low + slab.width
        earlier = [each for key, each in sums.items() if part.last or key == columns]
        return Aggregation(output, tiles, bands, slab, earlier, scaling, low, weighted), columns

    sums: dict[Columns, Stored] = {}
    for part in source.resident_parts():
        aggregation, columns = adding(part, sums)
        if part.last:
            graph.scan(replace(work, aggregation=aggregation))
            continue
        half = part.ends_slab and work.program.activations[output].half  # sums that will grow stay float32
        sums[columns] = new = Spilled(work.subset, [columns], space, half=half)
        graph.scan(replace(work, aggregation=aggregation, ops=(), loads={}, stores={output: new}, send=None))
        for stale in aggregation.sums:
            stale.release()
    for done in sums.values():
        done.release()
