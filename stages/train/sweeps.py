"""The slab schedule: cut a program into sweeps over blocks of rows.

A sweep opens with at most one aggregation, whose source is held in memory while the tiles stream past it, and runs the
row-wise steps that follow on each block while it is in cache. Only activations that cross from one sweep to another are
stored. A source too large for memory is held a slab of columns at a time, and failing that a band of rows at a time;
all but the last such pass spill their sums, and the last one feeds the row-wise steps.
"""

from dataclasses import dataclass, field
from functools import cached_property

from outcrop.pipeline.memory.extents import Extents
from outcrop.stages.train.graph import Program
from outcrop.stages.train.steps import Aggregate, Step


@dataclass
class Sweep:
    aggregate: Aggregate | None
    hops: int = 0
    steps: list[Step] = field(default_factory=list)
    loads: list[str] = field(default_factory=list)  # stored activations that the steps read
    stores: list[str] = field(default_factory=list)
    dead: list[str] = field(default_factory=list)  # stored activations that no later sweep needs

    @property
    def source(self) -> str | None:
        return self.aggregate.inputs[0] if self.aggregate else None

    @property
    def outputs(self) -> list[str]:
        return [step.output for step in (self.aggregate, *self.steps) if step and step.output]


@dataclass(frozen=True)
class Schedule:
    program: Program
    sweeps: list[Sweep]

    @property
    def stored(self) -> list[str]:
        """Name the activations that are stored and die within the program."""
        return [name for sweep in self.sweeps for name in sweep.dead]

    @cached_property
    def made_in(self) -> dict[str, int]:
        return {name: index for index, sweep in enumerate(self.sweeps) for name in sweep.stores}

    @cached_property
    def sources(self) -> set[str]:
        """Name the activations that are aggregated."""
        return {sweep.source for sweep in self.sweeps if sweep.source}

    def hops(self, name: str) -> int:
        """Return which rows a stored activation has: those of the sweep that made it."""
        activation = self.program.activations[name]
        return activation.hops if activation.constant else self.sweeps[self.made_in[name]].hops

    def passes_straight_on(self, name: str) -> bool:
        """Tell whether the next sweep aggregates `name`, so that it is worth holding on to."""
        return any(sweep.source == name for sweep in self.sweeps[self.made_in[name] + 1 :][:1])

    def needed_again(self, name: str) -> bool:
        """Tell whether anything but the next sweep's aggregation reads `name`."""
        uses = sum((name in sweep.loads) + (name == sweep.source) for sweep in self.sweeps)
        return uses > 1 or not self.passes_straight_on(name)

    def workspace(self, sweep: Sweep, rows: int) -> tuple[dict[str, int], int]:
        """Place a sweep's blocks in a lane's buffer, reusing those that are dead. Return the offsets and the size."""
        extents, offsets = Extents(), {}

        def size(name: str) -> int:
            return rows * self.program.activations[name].width * 4

        if sweep.aggregate:
            offsets[sweep.outputs[0]] = extents.grow(size(sweep.outputs[0]))
        for index, step in enumerate(sweep.steps):
            for name in (*step.inputs, step.output):
                if name and name not in offsets:
                    offsets[name] = extents.grow(size(name))
            later = {name for step in sweep.steps[index + 1 :] for name in step.inputs}
            for name in sorted({*step.inputs, *filter(None, [step.output])} - later):
                extents.give(offsets[name], size(name))
        return offsets, extents.high_water


def schedule(program: Program) -> Schedule:
    activations = program.activations
    sweeps = [Sweep(None)]
    repeatable: dict[str, Step] = {}
    for step, hops in program.steps:
        if isinstance(step, Aggregate):
            sweeps.append(Sweep(step, hops))
            continue
        sweep = sweeps[-1]
        sweep.steps += [repeatable[name] for name in step.inputs if name in repeatable and name not in sweep.outputs]
        sweep.steps.append(step)
        sweep.hops = max(sweep.hops, hops)
        if step.output and step.cheap and all(activations[name].constant for name in step.inputs):
            repeatable[step.output] = step

    last_use: dict[str, Sweep] = {}
    for sweep in sweeps:
        inputs = dict.fromkeys(name for step in sweep.steps for name in step.inputs)
        sweep.loads = [name for name in inputs if name not in sweep.outputs]
        last_use |= dict.fromkeys(filter(None, [*sweep.loads, sweep.source]), sweep)
    made: set[str] = set()
    for sweep in sweeps:
        fresh = [name for name in sweep.outputs if name not in made]
        sweep.stores = [
            name for name in fresh if name in last_use or name in program.results or activations[name].constant
        ]
        made.update(fresh)
    for name, sweep in last_use.items():
        if not activations[name].constant:
            sweep.dead.append(name)
    return Schedule(program, sweeps)
