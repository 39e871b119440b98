"""Cut a program into sweeps over blocks of rows.

A sweep opens with at most one step across the edges, and runs the row-wise steps that follow on each block while it is
in cache. Only activations that cross from one sweep to another are stored.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from outcrop.pipeline.memory.extents import Extents
from outcrop.stages.runtime.program.ops import Across, Aggregate, Cut, Regather, Step
from outcrop.stages.runtime.program.program import Program


@dataclass
class Sweep:
    aggregate: Across | None
    hops: int = 0
    steps: list[Step] = field(default_factory=list)
    loads: list[str] = field(default_factory=list)  # stored activations that the steps read
    stores: list[str] = field(default_factory=list)
    dead: list[str] = field(default_factory=list)  # stored activations that no later sweep needs

    @property
    def source(self) -> str | None:
        return self.aggregate.inputs[0] if self.aggregate else None

    @property
    def all_steps(self) -> list[Step]:
        return [self.aggregate, *self.steps] if self.aggregate else self.steps

    @property
    def own_inputs(self) -> tuple[str, ...]:
        return self.aggregate.inputs[1:] if self.aggregate else ()

    @property
    def regathers(self) -> bool:
        """Tell whether it reads its source through the cache, which takes the whole arena."""
        return self.aggregate is not None and not isinstance(self.aggregate, Aggregate)

    @property
    def outputs(self) -> list[str]:
        return [step.output for step in self.all_steps if step.output]

    def add(self, step: Step, repeatable: Mapping[str, Step]) -> None:
        """Append a step, after repeating those that make its inputs cheaply."""
        for name in step.inputs:
            if name in repeatable and name not in self.outputs:
                self.add(repeatable[name], repeatable)
        self.steps.append(step)

    def takes(self, step: Step, hops: int) -> bool:
        """Tell whether a row-wise step can run at this sweep's end."""
        if isinstance(self.aggregate, Regather) or any(each.sums() for each in self.steps):
            return False
        return hops == self.hops or (hops < self.hops and not step.exact)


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
        """Name the activations that are aggregated in slabs."""
        return {sweep.source for sweep in self.sweeps if sweep.source and not sweep.regathers}

    @cached_property
    def regathered(self) -> set[str]:
        return {sweep.source for sweep in self.sweeps if sweep.source and sweep.regathers}

    @cached_property
    def crossings(self) -> list[Across]:
        return [sweep.aggregate for sweep in self.sweeps if sweep.aggregate]

    def hops(self, name: str) -> int:
        """Return which rows a stored activation has: those of the sweep that made it."""
        activation = self.program.activations[name]
        return activation.hops if activation.constant else self.sweeps[self.made_in[name]].hops

    def passes_straight_on(self, name: str) -> bool:
        """Tell whether the next sweep aggregates `name`, so that it is worth holding on to."""
        if name not in self.made_in or self.sweeps[self.made_in[name]].regathers:
            return False
        following = self.sweeps[self.made_in[name] + 1 :][:1]
        return any(sweep.source == name and not isinstance(sweep.aggregate, Regather) for sweep in following)

    def needed_again(self, name: str) -> bool:
        """Tell whether anything but the next sweep's aggregation reads `name`."""
        uses = sum((name in sweep.loads) + (name == sweep.source) for sweep in self.sweeps)
        return uses > 1 or not self.passes_straight_on(name)

    def workspace(self, sweep: Sweep, rows: int) -> tuple[dict[str, int], int]:
        """Place a sweep's blocks in a lane's buffer, reusing those that are dead. Return the offsets and the size."""
        extents, offsets = Extents(), {}

        def size(name: str) -> int:
            return rows * self.program.activations[name].width * 4

        for name in (*sweep.own_inputs, sweep.aggregate.output if sweep.aggregate else None):
            if name:
                offsets[name] = extents.grow(size(name))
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
    sweeps, cut = list[Sweep](), True
    repeatable: dict[str, Step] = {}
    for step, hops in program.steps:
        if isinstance(step, Across):
            sweeps.append(Sweep(step, hops))
        elif not isinstance(step, Cut) and (cut or not sweeps[-1].takes(step, hops)):
            sweeps.append(Sweep(None, hops))
        cut = isinstance(step, Cut)
        if isinstance(step, Across | Cut):
            continue
        sweeps[-1].add(step, repeatable)
        if step.output and step.cheap and all(activations[name].constant or name in repeatable for name in step.inputs):
            repeatable[step.output] = step

    last_use: dict[str, Sweep] = {}
    for sweep in sweeps:
        inputs = dict.fromkeys([*sweep.own_inputs, *(name for step in sweep.steps for name in step.inputs)])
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
