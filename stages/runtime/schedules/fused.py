"""The regather schedule for fused kernels, which read their source straight from the cache.

A wave's running results stay in memory while the records that it needs pass through the cache. So no gathered copy is
made, no partial result is written, and neither a halo nor a hub has to fit.
"""

from dataclasses import replace

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.transfers import Buffer
from outcrop.stages.runtime.planner.arena import share_arena
from outcrop.stages.runtime.program.ops import Reduce
from outcrop.stages.runtime.scan.device_graph import Rig
from outcrop.stages.runtime.scan.passes import Pass, Reduction
from outcrop.stages.runtime.scan.storage import Kept, Residence, Stored
from outcrop.stages.runtime.schedules.cache import Cache, Needs


class Reducer:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._needs: dict[tuple[object, ...], Needs] = {}

    def run(self, work: Pass, step: Reduce, source: Stored, arena: Buffer) -> None:
        rig, output, blocks = self._rig, step.output or "", work.subset.blocks()

        def adding(part: Residence, begun: bool) -> Reduction:
            return Reduction(output, *rig.locate(source, part, step.transposed), (), step, begun)

        if source.in_memory() or not blocks:
            for part in source.residences():
                rig.counts.update(cache_hits=len(part.offsets))
                rig.sweep(replace(work, aggregation=adding(part, False)))
            return
        width, record = work.program.width(output), source.staging_bytes()
        results_bytes = 4 * width * work.subset.most_rows
        shares = share_arena(len(arena), record * len(source.subset.blocks()), record, least_wave=results_bytes)
        count = shares.wave // results_bytes
        waves = [blocks[low:high] for low, high in ranges(0, len(blocks), count)]
        key = work.program.target, work.program.activations[output].hops, step.transposed
        if (*key, count) not in self._needs:
            marks = (rig.edges.blocks_needed(key[0], key[1], wave, key[2]) for wave in waves)
            self._needs[*key, count] = Needs.collect(marks, rig.nodes.blocks)
        cache = Cache(rig, source, arena[: shares.cache], needs := self._needs[*key, count])
        own = replace(work, steps=(), loads={name: work.loads[name] for name in step.inputs[1:]}, stores={})
        for number, wave in enumerate(waves):
            results = {output: Kept(width, work.subset, arena[shares.cache :], wave[0])}
            for turn, (held, last) in enumerate(cache.visit(number, needs.of(number))):
                offsets = {block: offset for block, (offset, _) in held.items()}
                part, chosen = Residence(arena, offsets, (0, source.width), False, last), work if last else own
                rig.sweep(replace(chosen, aggregation=adding(part, turn > 0), stores=chosen.stores | results), wave)
