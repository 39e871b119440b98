"""A table is a learned activation. Its rows and its optimiser's moments outlive a program, in memory or spilled.

Backward updates each block as soon as it has that block's gradient, so the gradient of a whole table never exists.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from outcrop.pipeline.base.sizes import MIB, PAGE
from outcrop.stages.runtime.program.op import Memory, Op, Widths
from outcrop.stages.runtime.program.program import ALL, Program

if TYPE_CHECKING:
    from outcrop.stages.runtime.program.block import Block

ROWS, BEST, MOMENTS = "rows", "best rows", ("moment 1", "moment 2")  # the parts of a table
SQUARES = "squares of the tables' gradients"  # among a run's sums


def part_of(table: str, part: str) -> str:
    """Name the activation that holds a part of a table."""
    return table if part == ROWS else f"{part} of {table}"


def spool_bytes(tables: int) -> int:
    """Return the buffer that tables of so many bytes are saved through."""
    return tables and min(4 * MIB, max(2 * PAGE, tables // 64))


def declare_table(program: Program, name: str, width: int, domain: int) -> str:
    program.constant(name, width, domain)
    program.activations[name] = replace(program.activations[name], learned=True)
    program.precise.add(name)
    return name


@dataclass(frozen=True)
class Update(Op):
    """From (gradient, rows, moments...): one step of the optimiser, in place. A row with no gradient moves too."""

    clipped: bool = False

    @property
    def changes(self) -> tuple[str, ...]:
        return self.inputs[1:]

    def memory(self, width: Widths) -> Memory:
        return Memory(temporaries=width(self.inputs[0]) * self.clipped)

    def run(self, block: Block) -> None:
        assert block.update_rows
        block.update_rows(*(block[name] for name in self.inputs))


@dataclass(frozen=True)
class SumSquares(Op):
    """Add the squares of the input's values to SQUARES."""

    def sums(self) -> dict[str, tuple[int, ...]]:
        return {SQUARES: (1,)}

    def memory(self, width: Widths) -> Memory:
        return Memory(temporaries=4)

    def run(self, block: Block) -> None:
        block.add(SQUARES, block[self.inputs[0]].norm(dim=1).double().square_().sum())


def plan_updates(program: Program, moments: int, clipped: bool, keeps_best: bool) -> None:
    """Give a training program's tables their other parts.

    Clipping needs the norm of all gradients. The updates then wait until the program's end, after a pause.
    """
    waiting = []
    for place, (op, _, domain) in enumerate(program.ops):
        if isinstance(op, Update):
            gradient, table = op.inputs
            like = program.activations[table]
            parts = [part_of(table, part) for part in (*MOMENTS[:moments], *[BEST] * keeps_best)]
            for name in parts:
                declare_table(program, name, like.width, domain)
            update = Update((*op.inputs, *parts[:moments]), None, clipped)
            summed = SumSquares((gradient,), None), program.activations[gradient].hops, domain
            program.ops[place] = summed if clipped else (update, ALL, domain)
            waiting += [update] * clipped
    if waiting:
        program.pause = len(program.ops)
    for update in waiting:
        program.barrier()
        program.add(update, ALL)
