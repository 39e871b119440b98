"""Spill a model's two ends by position, for ranking."""

from pathlib import Path

from outcrop.pipeline.base.sizes import KIB
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.session import Session

SpilledEnds = tuple[DiskArray, DiskArray]  # the rows of `src` and of `dst`: float32, by position. They may be one array
SPOOL_BYTES = 256 * KIB  # for each end; the least room of a ranking covers both


def spill_ends(session: Session, program: Program, run: Run, folder: Path) -> SpilledEnds:
    """Run an `ends_program`. Each rank gets spills of its own with all rows, and deletes them."""
    spools = {name: Spool(folder, "float32", SPOOL_BYTES, (program.width(name),)) for name in program.results}
    for _ in session.start(program.name, run, {name: spool.append for name, spool in spools.items()}, everywhere=True):
        pass
    ends = [spool.close() for spool in spools.values()]
    return ends[0], ends[-1]
