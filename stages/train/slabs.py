"""The slab schedule, for aggregations that treat columns apart.

The source is held in memory while the tiles stream past it. One too large for that is held a slab of columns at a time,
and failing that a band of rows at a time. All but the last such pass spill their sums, and the last one feeds the
row-wise steps.
"""

from dataclasses import replace

from outcrop.stages.train.passes import Aggregation, Pass
from outcrop.stages.train.rig import Rig
from outcrop.stages.train.steps import Aggregate
from outcrop.stages.train.storage import Residence, Spilled, SpillSpace, Stored


def aggregate(rig: Rig, work: Pass, step: Aggregate, source: Stored, space: SpillSpace) -> None:
    output, scaling = step.output or "", rig.scalings[step.norm][step.transposed]

    def adding(part: Residence, earlier: list[Stored]) -> Aggregation:
        return Aggregation(output, *rig.locate(source, part, step.transposed), earlier, scaling, part.columns[0])

    sums: dict[tuple[int, int], Stored] = {}
    for part in source.residences():
        if part.last:
            rig.sweep(replace(work, aggregation=adding(part, list(sums.values()))))
            continue
        earlier = [sums[part.columns]] if part.columns in sums else []
        sums[part.columns] = new = Spilled(work.subset, [part.columns], space)
        rig.sweep(replace(work, aggregation=adding(part, earlier), steps=(), loads={}, stores={output: new}))
        for stale in earlier:
            stale.release()
    for done in sums.values():
        done.release()
