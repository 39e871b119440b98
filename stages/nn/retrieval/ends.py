"""A model's forward pass for all nodes, whose two ends are spilled by position for ranking."""

from pathlib import Path

from outcrop.pipeline.base.sizes import KIB
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.stages.nn.core.model import Model
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.program.row_ops import Output
from outcrop.stages.runtime.session import Session

Ends = tuple[DiskArray, DiskArray]  # the rows of `src` and of `dst`: float32, by position. They may be one array
SPOOL_BYTES = 256 * KIB  # for each end; the least room of a ranking covers both


def ends_program(model: Model, runs: int = 1) -> Program:
    program = Program("ends", None, runs, domain=model.target)
    ends = zip(dict.fromkeys(model.forward(program).ends), ("src rows", "dst rows"), strict=False)
    program.results = tuple(program.add(Output((end,), name), 0, program.width(end)) for end, name in ends)
    return program


def spill_ends(session: Session, program: Program, run: Run, folder: Path) -> Ends:
    """Run an `ends_program`. The caller deletes the spills."""
    spools = {name: Spool(folder, "float32", SPOOL_BYTES, (program.width(name),)) for name in program.results}
    session.run(program.name, run, {name: spool.append for name, spool in spools.items()})
    ends = [spool.close() for spool in spools.values()]
    return ends[0], ends[-1]
