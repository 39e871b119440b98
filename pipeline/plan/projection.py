"""Group stages into generations that run side by side, project their memory and disk, and refuse what cannot fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from typing import Any

from outcrop.pipeline.base.errors import BudgetError, placed
from outcrop.pipeline.memory.budget import (
    COMPILING_PROCESS,
    LEFT_BEHIND,
    MARGIN,
    Budget,
    Footprint,
    Need,
    ShortageError,
    name_shortfalls,
    shortfalls,
    usable_memory,
)
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.memory.shares import SUPERVISING
from outcrop.pipeline.plan.disk_space import check_disk, has_room, peak_disk
from outcrop.pipeline.plan.rank_memory import RankNeeds, has_ranks, poorest_share
from outcrop.pipeline.plan.steps import Plan, Step
from outcrop.pipeline.recipe.exports import EXPORT_LIBRARIES, check_targets, is_current
from outcrop.pipeline.stage.protocol import Census, Estimate, Facts
from outcrop.pipeline.store.result import Result

MOST_SIDE_BY_SIDE = 8  # each holds a little outside the budget, and all of its scratch


@dataclass(frozen=True)
class Projection:
    """`estimates` has the stages that would run. The other fields also have those that only write their `to` file."""

    generations: list[list[str]]
    estimates: dict[str, Estimate]
    overheads: dict[str, int]  # resident bytes other than buffers
    limits: dict[str, int]  # of buffers
    usable: int  # of `memory`
    needs: list[Need]
    footprint: Footprint  # of the process, before the plan
    ranks: dict[str, tuple[RankNeeds, Estimate]]  # of stages that have several. `estimates` adds up those that are here
    ahead: tuple[str, ...] = ()  # the kernels that a second process compiles
    accompanied: frozenset[str] = frozenset()  # the stages beside which it may run

    def running(self) -> list[list[str]]:
        return [generation for generation in self.generations if generation[0] in self.estimates]

    def memory(self, *generation: str) -> int:
        """A stage that held a model leaves some memory resident. It adds to a peak that is below the budget."""
        buffers, limit = [self.estimates[name].buffers for name in generation], self.limits[generation[0]]
        earlier = takewhile(lambda name: name not in generation, self.estimates)
        left = LEFT_BEHIND * any(self.estimates[name].other_memory for name in earlier)
        overhead = self.overheads[generation[0]] + COMPILING_PROCESS * (generation[0] in self.accompanied)
        own = overhead + max(*buffers, min(sum(buffers), limit))
        return max(own, min(own + left, self.usable))

    def of_ranks(self, name: str) -> dict[str, Any]:
        """Return what `outcrop plan` adds for a stage that has several ranks."""
        if name not in self.ranks:
            return {}
        rank, own = self.ranks[name]
        unknown = [0] * rank.share.trainers  # a user's stage may not say
        each = {"memory_bytes": rank.memory(own), "buffer_bytes": own.buffers, "device_bytes": own.device_bytes}
        return {
            "trainers": rank.share.trainers,
            "on_cluster": not rank.here,
            "ranks": [
                {"nodes": nodes, **each, "scratch_bytes": own.scratch_bytes - own.leader_scratch * bool(at)}
                | {"bytes_exchanged": sent}
                for at, (nodes, sent) in enumerate(zip(own.owned or unknown, own.sent or unknown, strict=True))
            ],
            "least_rank_memory_bytes": rank.least_memory(own),
            "device_bytes": own.device_bytes * rank.share.on_gpu,
            "bytes_exchanged": sum(own.sent),
            "exchange_bounds": list(own.sent_bounds),
            "exchange_counted": own.counted,
        }

    @property
    def peak_memory(self) -> int:
        return max((self.memory(*generation) for generation in self.running()), default=0)

    @property
    def peak_disk(self) -> int:
        return peak_disk([[self.estimates[name] for name in generation] for generation in self.running()])


def _generations(steps: dict[str, Step], resources: Resources) -> list[list[str]]:
    """Stages made of tasks share a generation once their inputs are there. Any other, or one on a GPU, runs alone."""
    depths: dict[str, int] = {}
    for name, step in steps.items():
        inputs = step.stage.references().values()
        depths[name] = max((depths[other] + (not steps[other].result) for other in inputs), default=0)
    generations: list[list[str]] = []
    unfilled: dict[int, list[str]] = {}
    for name in sorted(steps, key=lambda name: (depths[name], not steps[name].result)):
        step, generation = steps[name], unfilled.get(depths[name], [])
        alone = step.result or not step.stage.spreads or step.use.modules or "cupy" in step.stage.libraries(resources)
        if alone or step.key in [steps[each].key for each in generation]:
            generations.append([name])
        elif 0 < len(generation) < MOST_SIDE_BY_SIDE:
            generation.append(name)
        else:
            generations.append([name])
            unfilled[depths[name]] = generations[-1]
    return generations


def _may_link(step: Step, plan: Plan) -> bool:
    """Tell whether it may take pieces from an earlier result or a stopped run, and so need next to no disk."""
    linked = any(result.pieces for result in plan.store.results(step.use.prefix))
    return not step.forced and (linked or plan.store.has_begun(step.key))


def _has_work(step: Step, plan: Plan) -> bool:
    target = plan.recipe.target(step.name)
    return not step.result or bool(target and not is_current(target, step.result, plan.store))


def _overheads(plan: Plan, resources: Resources, footprint: Footprint) -> dict[str, int]:
    """Libraries stay loaded, so each generation bears those of the generations before it. Ranks load their own."""
    libraries: set[str] = {"distributed"} if resources.cluster else set()
    steps, overheads = plan.steps, dict[str, int]()
    for generation in (each for each in _generations(steps, resources) if _has_work(steps[each[0]], plan)):
        for name in generation:
            with placed(f"stage {name}"):
                if steps[name].result:
                    libraries |= EXPORT_LIBRARIES
                elif has_ranks(steps[name].stage, resources):
                    libraries |= {"numba"} | (EXPORT_LIBRARIES if plan.recipe.target(name) else set())
                else:
                    libraries |= steps[name].stage.libraries(resources)
        overheads |= dict.fromkeys(generation, footprint.overhead(resources.thread_count(), libraries))
    return overheads


def _stored_inputs(plan: Plan, step: Step) -> dict[str, Result]:
    """A result at a URL has only its description here, until a run downloads it."""
    found = {}
    for key, name in step.stage.references().items():
        while not plan.steps[name].result and (earlier := plan.steps[name].stage.references()):
            name = next(iter(earlier.values()))
        if (result := plan.steps[name].result) and name not in plan.recipe.remote:
            found[key] = result
    return found


def _size_up(
    plan: Plan, resources: Resources, footprint: Footprint, counted: Mapping[str, Census], thorough: bool = False
) -> Projection:
    steps, overheads = plan.steps, _overheads(plan, resources, footprint)
    limits = {name: Budget(resources, overhead).limit for name, overhead in overheads.items()}
    estimates, facts, least = dict[str, Estimate](), dict[str, Facts](), dict.fromkeys(overheads, 0)
    ranks, workers = dict[str, tuple[RankNeeds, Estimate]](), list[Need]()
    for name, step in steps.items():
        census = counted.get(name, Census())
        if not step.result:
            inputs = {key: facts[other] for key, other in step.stage.references().items()}
            with placed(f"stage {name}"):
                if has_ranks(step.stage, resources):
                    share, stored = poorest_share(resources, overheads[name]), _stored_inputs(plan, step)
                    rank = RankNeeds.of(share, step.stage.libraries(share))
                    own = step.stage.estimate_from(stored if thorough else {}, inputs, rank.limit, share)
                    ranks[name], estimates[name], limits[name] = (rank, own), rank.together(own), rank.here * rank.limit
                    overheads[name] += SUPERVISING
                    workers += rank.on_workers(name, own)
                else:
                    estimates[name] = step.stage.estimate(inputs, limits[name], resources)
            overheads[name] += estimates[name].other_memory
            least[name] = max(estimates[name].least_buffers, census.least_buffers)
        facts[name] = (step.result.facts if step.result else estimates[name].facts) | census.facts
    needs = [Need(name, overhead, least[name]) for name, overhead in overheads.items()] + workers
    usable = usable_memory(resources)
    return Projection(_generations(steps, resources), estimates, overheads, limits, usable, needs, footprint, ranks)


def _compiling_ahead(plan: Plan, projection: Projection) -> Projection:
    """Add a process that compiles, for as many generations from the first on as leave it the memory.

    It takes the last stage's kernels first, since the run itself begins with those of the first.
    """
    resources, running = plan.recipe.resources, projection.running()
    due = [[kernel for name in each for kernel in plan.steps[name].stage.kernels(resources)] for each in running]
    if not any(due) or resources.thread_count() < 2 or resources.has_cluster():
        return projection

    def has_room_beside(generation: list[str]) -> bool:
        known = all(projection.estimates[name].buffers and name not in projection.ranks for name in generation)
        need = Need("", projection.memory(*generation) + COMPILING_PROCESS, 0)
        return known and not shortfalls(resources, [need], MARGIN)

    last = max(number for number, kernels in enumerate(due) if kernels)
    accompanied = frozenset(chain(*takewhile(has_room_beside, running[: last + 1])))
    return replace(projection, ahead=tuple(dict.fromkeys(chain(*reversed(due)))), accompanied=accompanied)


def project(plan: Plan, thorough: bool = False) -> Projection:
    """If `thorough`, a stage with several ranks counts their rows in its stored inputs. A run leaves that to them."""
    resources, footprint = plan.recipe.resources, Footprint.now()  # first: what follows may itself load libraries
    check_targets(plan.recipe, plan.steps, plan.store)
    projection = _size_up(plan, resources, footprint, {})
    grown = footprint._replace(coming=Footprint.now().libraries)  # by torch, if a user's model was examined
    if _overheads(plan, resources, grown) != _overheads(plan, resources, footprint):
        projection = _size_up(plan, resources, footprint := grown, {})
    for name, (rank, own) in projection.ranks.items():
        rank.check_machine(name, own)
    if projection.needs and shortfalls(resources, projection.needs) and (error := refusal(plan, footprint, {})):
        raise error
    if thorough and projection.ranks:
        projection = _size_up(plan, resources, footprint, {}, thorough)
    if estimates := projection.estimates:
        places, generations = (plan.store.path, resources.scratch or plan.store.path), projection.generations
        if not has_room([[estimates[name] for name in each if name in estimates] for each in generations], *places):
            projection = replace(projection, generations=[[name] for generation in generations for name in generation])
        check_disk([[each] for name, each in estimates.items() if not _may_link(plan.steps[name], plan)], *places)
    return _compiling_ahead(plan, projection)


def _count(plan: Plan, made: Mapping[str, Result]) -> dict[str, Census]:
    """Take the census of each stage that is still to run, and of its inputs."""
    due = {name: step for name, step in plan.steps.items() if not step.result and name not in made}
    counted = {}
    for name in {*due, *(other for step in due.values() for other in step.stage.references().values())}:
        result = made.get(name, plan.steps[name].result)
        with placed(f"stage {name}"):
            census = Census() if plan.steps[name].previewed else plan.steps[name].stage.census(result)
        counted[name] = replace(census, facts=result.facts | census.facts) if result else census
    return counted


def refusal(
    plan: Plan,
    footprint: Footprint,
    made: Mapping[str, Result],
    generation: Sequence[str] = (),
    shortage: ShortageError | None = None,
) -> BudgetError | None:
    """Return an error that names a budget for the whole recipe, or None if exact counts show that it fits after all.

    If a `generation` met a `shortage`, what it needs beyond its projection is added for all stages that follow.
    """
    given, counted = plan.recipe.resources, _count(plan, made)
    projection = _size_up(plan, given, footprint, counted)
    needs, extra_overhead, extra_buffers = projection.needs, 0, 0
    if shortage and (own := [each for each in needs if each.stage in generation]):
        extra_overhead = max(0, shortage.need.overhead - max(each.overhead for each in own))
        extra_buffers = max(0, shortage.need.buffers - max(each.buffers for each in own))
    resources, found = given, dict[str, tuple[int, str]]()
    margin = MARGIN + LEFT_BEHIND * (len(needs) > 1)
    margin += MARGIN * max((rank.here for rank, _ in projection.ranks.values()), default=0)
    while True:  # more memory brings more threads, which need more again
        needs += [
            Need(stage, overhead + extra_overhead, buffers + extra_buffers)
            for stage, overhead, buffers in needs
            if stage not in made
        ]
        if not needs or not (more := shortfalls(resources, needs, margin * ("memory" in found))):
            break
        found |= more
        resources = given.model_copy(update={key: least for key, (least, _) in found.items()})
        needs = _size_up(plan, resources, footprint, counted).needs
    if not found:
        return None
    ranked = [projection.ranks[stage][0] for _, stage in found.values() if stage in projection.ranks]
    advice = ranked[0].advice(found.get("memory", (0, ""))[0]) if ranked else ""
    return BudgetError(name_shortfalls(given, found) + advice + (shortage.remark if shortage else ""))
