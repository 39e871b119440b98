"""Store the lists of each split."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context
from outcrop.stages.graph.edge_writer import add_copies
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.pairs import USEFUL_ROOM

# Takes the bytes that it may hold. Yields the split of each row, as `Bounds.splits` has it, and a batch of each list.
ListSource = Callable[[int], Iterator[tuple[np.ndarray, Sequence[np.ndarray]]]]
Shapes = Mapping[str, tuple[type, int]]  # the type and the width of each list


def write_lists(label: str, shapes: Shapes, sources: Sequence[ListSource], context: Context) -> dict[str, int]:
    """Deal the rows of some lists out to the arrays `NAME_SPLIT`, in order. Return the rows of each split."""
    tasks, least = context.tasks, 256 * sum(width for _, width in shapes.values())
    dealers = [partial(_deal, source, shapes, tasks.scratch) for source in sources]
    dealt = tasks.run(f"listing {label}", dealers, least=least, useful=USEFUL_ROOM)
    copies, counts = [], {}
    for name, (dtype, width) in shapes.items():
        for split in SPLITS:
            spills = [each[f"{name}_{split}"] for each in dealt]
            counts[split] = sum(map(len, spills))
            copies.append((spills, context.draft.raw(f"{name}_{split}", (counts[split], width), dtype)))
    add_copies(tasks, f"writing {label}", copies, frees=[spill for spills, _ in copies for spill in spills])
    tasks.wait()
    return counts


def _deal(source: ListSource, shapes: Shapes, folder: Path, room: int) -> dict[str, DiskArray]:
    spools = {
        f"{name}_{split}": Spool(folder, dtype, room // 12 // len(shapes), (width,))
        for name, (dtype, width) in shapes.items()
        for split in SPLITS
    }
    for splits, batches in source(room // 2):
        for number, split in enumerate(SPLITS):
            rows = np.flatnonzero(splits == number)
            for name, batch in zip(shapes, batches, strict=True):
                spools[f"{name}_{split}"].append(batch.take(rows, axis=0))
    return {name: spool.close() for name, spool in spools.items()}
