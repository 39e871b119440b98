"""Put a plan's stages in waves that run side by side, project their memory and disk, and refuse what cannot fit."""

from dataclasses import dataclass

from outcrop.pipeline.errors import placed
from outcrop.pipeline.exporting import check_targets
from outcrop.pipeline.memory import budget
from outcrop.pipeline.planning import Plan, Step
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.space import check_disk, has_room, peak_disk
from outcrop.pipeline.stage import Estimate, Facts

MOST_SIDE_BY_SIDE = 8  # each holds a little outside the budget, and all of its scratch


@dataclass(frozen=True)
class Projection:
    """`estimates` and `overheads` are of the stages that would run."""

    waves: list[list[str]]
    estimates: dict[str, Estimate]
    overheads: dict[str, int]  # resident bytes other than buffers
    limits: dict[str, int]  # of buffers

    def _running(self) -> list[list[str]]:
        return [wave for wave in self.waves if wave[0] in self.estimates]

    def memory(self, *wave: str) -> int:
        buffers = [self.estimates[name].buffers for name in wave]
        return self.overheads[wave[0]] + max(*buffers, min(sum(buffers), self.limits[wave[0]]))

    @property
    def peak_memory(self) -> int:
        return max((self.memory(*wave) for wave in self._running()), default=0)

    @property
    def peak_disk(self) -> int:
        return peak_disk([[self.estimates[name] for name in wave] for wave in self._running()])


def _waves(steps: dict[str, Step], resources: Resources) -> list[list[str]]:
    """Stages made of tasks share a wave once their inputs are there. Any other, or one on a GPU, runs alone."""
    depths: dict[str, int] = {}
    for name, step in steps.items():
        inputs = step.stage.references().values()
        depths[name] = max((depths[other] + (not steps[other].result) for other in inputs), default=0)
    waves: list[list[str]] = []
    open_waves: dict[int, list[str]] = {}
    for name in sorted(steps, key=lambda name: (depths[name], not steps[name].result)):
        step, wave = steps[name], open_waves.get(depths[name], [])
        alone = step.result or not step.stage.spreads or step.use.modules or "cupy" in step.stage.libraries(resources)
        if alone or step.key in [steps[each].key for each in wave]:
            waves.append([name])
        elif 0 < len(wave) < MOST_SIDE_BY_SIDE:
            wave.append(name)
        else:
            waves.append([name])
            open_waves[depths[name]] = waves[-1]
    return waves


def _may_link(step: Step, plan: Plan) -> bool:
    """Tell whether it may take pieces from an earlier result or a stopped run, and so need next to no disk."""
    linked = any(result.pieces for result in plan.store.results(step.use.prefix))
    return not step.forced and (linked or plan.store.has_begun(step.key))


def project(plan: Plan) -> Projection:
    resources, steps, waves = plan.recipe.resources, plan.steps, _waves(plan.steps, plan.recipe.resources)
    libraries: set[str] = {"distributed"} if resources.cluster else set()
    overheads, estimates = dict[str, int](), dict[str, Estimate]()
    for wave in (wave for wave in waves if not steps[wave[0]].result):  # first: an estimate may itself load libraries
        for name in wave:
            with placed(f"stage {name}"):
                libraries |= steps[name].stage.libraries(resources)
        overheads |= dict.fromkeys(wave, budget.projected_overhead(libraries, resources.thread_count()))
    check_targets(plan.recipe, steps, plan.store)
    limits = {name: budget.Budget(resources, overhead).limit for name, overhead in overheads.items()}
    facts: dict[str, Facts] = {}
    for name, step in steps.items():
        if not step.result:
            inputs = {key: facts[other] for key, other in step.stage.references().items()}
            with placed(f"stage {name}"):
                estimates[name] = step.stage.estimate(inputs, limits[name], resources)
            overheads[name] += estimates[name].other_memory
        facts[name] = step.result.facts if step.result else estimates[name].facts
    if estimates:
        budget.check_all(resources, [(name, overheads[name], each.least_buffers) for name, each in estimates.items()])
        places = plan.store.path, resources.scratch or plan.store.path
        if not has_room([[estimates[name] for name in wave if name in estimates] for wave in waves], *places):
            waves = [[name] for wave in waves for name in wave]
        check_disk([[each] for name, each in estimates.items() if not _may_link(steps[name], plan)], *places)
    return Projection(waves, estimates, overheads, limits)
