"""Build a stage's result on `resources.trainers` ranks."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.launch.log import Log
from outcrop.pipeline.launch.messages import Hear
from outcrop.pipeline.launch.orders import Orders, Parcel
from outcrop.pipeline.launch.process import Handle, RankProcess
from outcrop.pipeline.launch.supervisor import Peaks, supervise
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.memory.shares import Share, local_shares
from outcrop.pipeline.stage.assignment import Assignment

LOOPBACK = "127.0.0.1"


class Launcher:
    """Starts the ranks on this machine."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.machines: Sequence[str] = [""] * resources.trainers  # of each rank; this one has no name
        self.hosts: Sequence[str] = [LOOPBACK] * resources.trainers

    def place(self, assignment: Assignment, folder: Path, progress: Progress) -> list[Share]:
        """Decide where the ranks run, and return the resources of each. They will meet in `folder`."""
        system.release_freed_memory()
        shares, cores = local_shares(self.resources, system.resident()), system.allowed_cores()
        each = f"{format_bytes(shares[0].memory_limit())} and {shares[0].thread_count()} thread(s)"
        crowded = f"; they have only {cores} core(s), so fewer may be faster" * (len(shares) > cores)
        progress.say(f"starting {len(shares)} ranks, each with {each}{crowded}")
        return shares

    def start(self, orders: Orders, hear: Hear) -> Handle:
        return RankProcess(orders, hear)

    def build(self, assignment: Assignment, folder: Path, progress: Progress) -> Peaks:
        """The caller owns `folder`. Return the peaks of the machine that had the highest, with this process's own."""
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as private, Log(progress) as log:
            parcel, meeting = Parcel(assignment), Path(private, "ranks")
            orders = [
                Orders(rank, share, meeting, self.hosts[rank], progress.title, assignment.store, assignment.key, parcel)
                for rank, share in enumerate(self.place(assignment, meeting.parent, progress))
            ]
            with system.PeakMemory() as own:
                peaks = supervise(orders, self.start, log, assignment.check_unchanged)
        machines = defaultdict(list, {"": [Peaks(own.peak, 0)]})
        for machine, each in zip(self.machines, peaks, strict=True):
            machines[machine].append(each)
        return Peaks(*(max(sum(each[at] for each in group) for group in machines.values()) for at in range(2)))
