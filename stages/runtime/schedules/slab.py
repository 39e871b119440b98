"""The slab schedule, for aggregations that treat columns apart.

The source is held in memory while the tiles stream past it. One too large for that is held a slab of columns at a time,
and failing that a band of rows at a time. All but the last such pass spill their sums, and the last one feeds the
row-wise steps.
"""

from dataclasses import replace

from outcrop.stages.runtime.program.ops import Aggregate
from outcrop.stages.runtime.scan.device_graph import Rig
from outcrop.stages.runtime.scan.passes import Aggregation, Pass
from outcrop.stages.runtime.scan.spills import Spilled, SpillSpace
from outcrop.stages.runtime.scan.storage import Columns, Residence, Stored


def aggregate(rig: Rig, work: Pass, step: Aggregate, source: Stored, space: SpillSpace) -> None:
    output, scaling = step.output or "", rig.scalings[step.norm, step.weighted][step.transposed]
    weighted = step.weighted or rig.nodes.counted

    def adding(part: Residence, sums: dict[Columns, Stored]) -> tuple[Aggregation, Columns]:
        """Return the pass over a part, and the columns that it adds to. All but the last read only their own sums."""
        (tiles, bands, slab), low = rig.locate(source, part, step.transposed), part.columns[0]
        if step.coded and rig.machine.codebook:
            low, codebook = rig.machine.codebook.part(*part.columns)
            slab = replace(slab, codebook=codebook)
        columns = low, low + slab.width
        earlier = [each for key, each in sums.items() if part.last or key == columns]
        return Aggregation(output, tiles, bands, slab, earlier, scaling, low, weighted), columns

    sums: dict[Columns, Stored] = {}
    for part in source.residences():
        aggregation, columns = adding(part, sums)
        if part.last:
            rig.sweep(replace(work, aggregation=aggregation))
            continue
        half = part.ends_slab and work.program.activations[output].half  # sums that will grow stay float32
        sums[columns] = new = Spilled(work.subset, [columns], space, half=half)
        rig.sweep(replace(work, aggregation=aggregation, steps=(), loads={}, stores={output: new}))
        for stale in aggregation.sums:
            stale.release()
    for done in sums.values():
        done.release()
