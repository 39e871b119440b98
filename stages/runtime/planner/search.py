"""Search the sizes of block, and a workload's choices of programs, for the quickest plan."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.runtime.planner.block_sizes import blockings, leanest_blocking
from outcrop.stages.runtime.planner.placement import WORST, Planner, Rank
from outcrop.stages.runtime.planner.row_counts import Guessed
from outcrop.stages.runtime.program.scans import Compiled
from outcrop.stages.runtime.program.workload import Room, Workload

ASIDE_SHARE = 8
MOST_SHRINKING = 4  # blocks smaller than a quarter of the best so far free too little memory to be better


def _planners(programs: Sequence[Compiled], graph: GraphFacts, hardware: Hardware) -> Iterator[Planner]:
    """Yield one for each blocking that fits, the most generous first."""
    counts = Guessed(programs, graph, hardware.ranks)
    for option in blockings(programs, graph, hardware):
        if option.fits(hardware):
            yield Planner(programs, graph, hardware, option, counts, looks_ahead=False)


def _quickest(planners: Iterable[Planner]) -> tuple[Rank, Planner | None]:
    """Larger blocks mean fewer calls and transfers, and leave less memory for slabs, which means more passes."""
    best, chosen = WORST, None
    for planner in planners:
        if chosen and not best[0] and planner.blocking.rows * MOST_SHRINKING < chosen.blocking.rows:
            continue
        if (False, planner.least_seconds()) < best and ((rank := planner.rank()) < best or not chosen):
            best, chosen = rank, planner
    return best, chosen and replace(chosen, looks_ahead=True)


def set_aside(workload: Workload, graph: GraphFacts, hardware: Hardware) -> tuple[Room, Hardware]:
    """Return the caller's room, and what that leaves. It gets its least, and a share of what the programs can spare."""
    if not workload.aside:
        return Room(), hardware
    lean, (least, useful) = (
        leanest_blocking(workload.compiled(hardware.ranks)[-1], graph, hardware),
        workload.aside(hardware),
    )
    spare = hardware.buffers - (lean.least_host or lean.least), hardware.memory - lean.least
    room = Room(
        *(
            min(most, low + max(0, left - low) // ASIDE_SHARE)
            for low, most, left in zip(least, useful, spare, strict=True)
        )
    )
    return room, replace(
        hardware, buffers=max(0, hardware.buffers - room.host), model_bytes=hardware.model_bytes + room.device
    )


def choose_planner(workload: Workload, graph: GraphFacts, hardware: Hardware) -> Planner:
    """Return the planner of the quickest blocks that fit, or of the smallest if none does.

    It has the workload's last choice, which stores least, unless another can stay wholly in memory and is quicker.
    """
    *others, last = workload.compiled(hardware.ranks)
    rank, best = _quickest(_planners(last, graph, hardware))
    for programs in others:
        held_rank, held = _quickest(each for each in _planners(programs, graph, hardware) if each.everything())
        if held and held_rank <= rank:
            return _quickest(_planners(programs, graph, hardware))[1] or held
    return best or Planner(
        last, graph, hardware, leanest_blocking(last, graph, hardware), Guessed(last, graph, hardware.ranks)
    )
