"""Choose how an activation is stored: in which slabs of columns, and whether packed. All ranks choose alike."""

from collections.abc import Container

from outcrop.pipeline.base.sizes import PAGE, ceil_div, ranges, round_up
from outcrop.stages.kernels.record_sizes import dense_row_bytes, most_record_bytes, packed_row_bytes
from outcrop.stages.runtime.planner.block_sizes import SLAB_STEP, Blocking, kept_packed, slab_step
from outcrop.stages.runtime.planner.row_counts import Shapes
from outcrop.stages.runtime.program.program import Activation
from outcrop.stages.runtime.program.scans import Compiled

DENSITY_MARGIN = 1.04


def slab_bytes(rows: int, columns: int, density: float | None, half: bool, blocks: int) -> int:
    """Return the size of a slab's records: dense, or packed at this density."""
    row = (
        dense_row_bytes(columns, half) if density is None else packed_row_bytes(columns, density * DENSITY_MARGIN, half)
    )
    return int(rows * row) + blocks * PAGE * 3 // 4


def packed_density(
    compiled: Compiled, name: str, rows: int, density: float, blocking: Blocking, blocks: int, arena: int
) -> float | None:
    """Return `density` if a spill that has it is to be packed, and None if it stays dense."""
    activation = compiled.program.activations[name]
    overflows = name in compiled.sources and slab_bytes(rows, activation.width, None, activation.half, blocks) > arena
    return density if blocking.packs(activation, density, overflows) else None


def cut_slabs(
    rows: int, activation: Activation, density: float | None, blocking: Blocking, blocks: int, arena: int
) -> list[tuple[int, int]]:
    """Cut columns into the fewest even slabs that fit the arena, or the narrowest if none does."""
    width, half, narrowest = activation.width, activation.half, slab_step(activation.width)
    step = narrowest if blocking.on_gpu or density is not None else SLAB_STEP // 2  # a CPU adds dense half lines too
    for count in range(1, ceil_div(width, narrowest) + 1):
        columns = min(width, max(narrowest, round_up(ceil_div(width, count), step)))
        gaps = slab_bytes(min(rows, blocking.rows), columns, density, half, 1)  # between records
        densest = round_up(most_record_bytes(min(rows, blocking.rows), columns, density is not None, half))
        if max(slab_bytes(rows, columns, density, half, blocks) + gaps, densest) <= arena:
            break
    return list(ranges(0, width, columns))


def stored_form(
    shapes: Shapes, name: str, density: float, blocking: Blocking, kept: Container[str], arena: int
) -> tuple[list[tuple[int, int]], float | None]:
    """Return the slabs of an activation that has this density, and the density again if they are packed."""
    compiled, activation = shapes.compiled, shapes.compiled.program.activations[name]
    if name in kept:
        return [(0, activation.width)], density if kept_packed(compiled, name, blocking) else None
    if name in compiled.paired:
        return compiled.pair_slabs(shapes.graph, kept, arena), None
    rows, blocks = shapes.stored(name)
    packed = packed_density(compiled, name, rows, density, blocking, blocks, arena)
    if name in compiled.sources:
        return cut_slabs(rows, activation, packed, blocking, blocks, arena), packed
    return [(0, activation.width)], packed
