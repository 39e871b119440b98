"""Ranks follow one plan, so they plan for the least that any of them has, and check that they were given the same."""

from dataclasses import replace
from typing import Any

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.files import digest
from outcrop.pipeline.ranks.group import Ranks
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.runtime.planner.placement import Planner


def check_alike(ranks: Ranks, value: Any, what: str, advice: str) -> None:
    if ranks.size > 1:
        found = ranks.gather(digest(value))
        if (other := next((rank for rank, each in enumerate(found) if each != found[0]), None)) is not None:
            raise InputError(f"ranks 0 and {other} differ in {what}. {advice}.")


def check_programs(ranks: Ranks, graph: str, planner: Planner) -> None:
    """`graph` is the key of the tiles."""
    scans = [
        [scan.rows, scan.completes, [(name, each.program.width(name)) for name in scan.stores]]
        for each in planner.programs
        for scan in each.scans
        if ranks.size > 1
    ]
    given = graph, scans, planner.blocking.rows, planner.blocking.threads
    check_alike(ranks, given, "their graph, their model or the nodes that they ask for", "Make the same calls on all")


def least_hardware(ranks: Ranks, hardware: Hardware) -> Hardware:
    resources = hardware.resources
    limits = {
        "threads": resources.thread_count(),
        "buffers": resources.buffers,
        "device_memory": resources.device_memory,
    }
    found = ranks.gather(limits | {"free": hardware.gpu_free})
    least = {key: min((each[key] for each in found if each[key] is not None), default=None) for key in found[0]}
    free = least.pop("free")
    hardware = replace(hardware, ranks=ranks.size, most_sharers=max(ranks.gather(hardware.sharers)))
    return replace(hardware, resources=resources.model_copy(update=least), gpu_free=free or 0)
