"""How much disk a plan takes, and whether there is that much."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from outcrop.pipeline.base.errors import BudgetError
from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.stage.protocol import Estimate

# A projection can be this many times too high: edges merge, and text has to be sized by its length.
MARGIN, ROUGH_MARGIN = 1.25, 3

Generations = Sequence[Sequence[Estimate]]  # in order, each with the stages that run side by side


def peak_disk(generations: Generations, store: bool = True, scratch: bool = True) -> int:
    """Results add up, and each stage's scratch is freed when it ends."""
    stored = peak = 0
    for generation in generations:
        stored += sum(estimate.store_bytes for estimate in generation) * store
        spilled = sum(estimate.scratch_bytes - estimate.moved_bytes * store for estimate in generation)
        peak = max(peak, stored + spilled * scratch)
    return peak


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _free(path: Path) -> int:
    return shutil.disk_usage(_existing(path)).free


def _needs(generations: Generations, store: Path, scratch: Path) -> list[tuple[Path, str, int]]:
    if _existing(store).stat().st_dev == _existing(scratch).stat().st_dev:
        return [(store, "its results and scratch", peak_disk(generations))]
    return [
        (store, "its results", peak_disk(generations, scratch=False)),
        (scratch, "its scratch", peak_disk(generations, store=False)),
    ]


def has_room(generations: Generations, store: Path, scratch: Path) -> bool:
    return all(needed <= _free(path) for path, _, needed in _needs(generations, store, scratch))


def check_disk(generations: Generations, store: Path, scratch: Path) -> None:
    """Refuse only what cannot fit. A run that comes close may still end at a full disk."""
    margin = ROUGH_MARGIN if any(estimate.rough for generation in generations for estimate in generation) else MARGIN
    for path, what, needed in _needs(generations, store, scratch):
        if needed > margin * (free := _free(path)):
            raise BudgetError(
                f"the run needs about {format_bytes(needed)} of disk for {what}, and {path} has {format_bytes(free)} "
                "free. Free space, or put `store` or `resources.scratch` on another disk."
            )
