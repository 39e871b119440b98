"""How much disk a plan takes, and whether there is that much."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from outcrop.pipeline.errors import BudgetError
from outcrop.pipeline.sizes import format_bytes
from outcrop.pipeline.stage import Estimate

# A projection can be this many times too high: edges merge, and text has to be sized by its length.
MARGIN, ROUGH_MARGIN = 1.25, 3


def peak_disk(estimates: Sequence[Estimate], store: bool = True, scratch: bool = True) -> int:
    """Results add up, and each stage's scratch is freed when it ends."""
    stored = peak = 0
    for estimate in estimates:
        stored += estimate.store_bytes * store
        peak = max(peak, stored + estimate.scratch_bytes * scratch)
    return peak


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def check_disk(estimates: Sequence[Estimate], store: Path, scratch: Path) -> None:
    """Refuse only what cannot fit. A run that comes close may still end at a full disk."""
    margin = ROUGH_MARGIN if any(estimate.rough for estimate in estimates) else MARGIN
    if _existing(store).stat().st_dev == _existing(scratch).stat().st_dev:
        needs = [(store, "its results and scratch", peak_disk(estimates))]
    else:
        needs = [
            (store, "its results", peak_disk(estimates, scratch=False)),
            (scratch, "its scratch", peak_disk(estimates, store=False)),
        ]
    for path, what, needed in needs:
        if needed > margin * (free := shutil.disk_usage(_existing(path)).free):
            raise BudgetError(
                f"the run needs about {format_bytes(needed)} of disk for {what}, and {path} has {format_bytes(free)} "
                "free. Free space, or put `store` or `resources.scratch` on another disk."
            )
