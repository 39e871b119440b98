"""What the ranks of a stage have and take, each and together."""

from collections.abc import Set
from dataclasses import dataclass, replace

from outcrop.pipeline.base.errors import BudgetError, InputError
from outcrop.pipeline.base.sizes import MIB, format_bytes, round_up
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import MARGIN, USABLE_SHARE, Budget, Footprint, Need
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.memory.shares import Seat, Share, local_shares, share_out, usable_gpus
from outcrop.pipeline.stage.protocol import Estimate, Stage

INTERPRETER = 48 * MIB  # a rank before its libraries, with gloo's threads and sockets
UNSHARED = 0.5  # of a rank's libraries, at least; the rest is code, of which the machine keeps one copy


def has_ranks(stage: Stage, resources: Resources) -> bool:
    return stage.ranked and not stage.spreads and resources.trainers > 1


def poorest_share(resources: Resources, held: int) -> Share:
    """All ranks follow its plan. A cluster is not asked: each rank is taken to have a machine like this one."""
    if not resources.has_cluster():
        return max(local_shares(resources, held), key=lambda share: share.on_gpu)
    try:
        gpus = usable_gpus(resources)
    except InputError:  # only the workers have one
        resources, gpus = resources.model_copy(update={"device": "cpu"}), []
    return share_out(resources, [Seat(str(rank), gpus) for rank in range(resources.trainers)])[0]


@dataclass(frozen=True)
class RankNeeds:
    share: Share
    libraries: int  # a rank's resident bytes other than its buffers and its model
    here: int  # the ranks on this machine

    @classmethod
    def of(cls, share: Share, libraries: Set[str]) -> "RankNeeds":
        overhead = Footprint(INTERPRETER, set()).overhead(share.thread_count(), libraries)
        return cls(share, overhead, 0 if share.whole.has_cluster() else share.trainers)

    @property
    def limit(self) -> int:
        return Budget(self.share, self.libraries).limit

    def memory(self, own: Estimate) -> int:
        return self.libraries + own.other_memory + own.buffers

    def least_memory(self, own: Estimate) -> int:
        return round_up(int((self.libraries + own.other_memory + own.least_buffers + MARGIN) / USABLE_SHARE), MIB)

    def check_machine(self, stage: str, own: Estimate) -> None:
        """Refuse ranks whose libraries and weights alone are too much for this machine, whatever `memory` says."""
        each, allowed = self.libraries * UNSHARED + own.other_memory, system.allowed_memory()
        if self.here * each > allowed:
            raise BudgetError(
                f"stage {stage} needs about {format_bytes(self.least_memory(own))} of memory for each of its "
                f"{self.here:,} ranks, and this machine allows {format_bytes(allowed)} in all. Lower "
                "`resources.trainers`, or name a `resources.cluster`."
            )

    def advice(self, memory: int) -> str:
        """Return the end of a refusal that asks for so much `memory`."""
        if not self.here:
            return ""
        allowed = system.allowed_memory()
        beyond = f" This machine allows only {format_bytes(allowed)}." * (memory > allowed)
        return f" That is for all {self.here:,} ranks together; fewer `resources.trainers` need less.{beyond}"

    def on_workers(self, stage: str, own: Estimate) -> list[Need]:
        """Hold a cluster's ranks to the keys that the recipe sets. Only they know what else they have."""
        overhead = self.libraries + own.other_memory if self.share.memory else -own.least_buffers
        return [] if self.here else [Need(stage, overhead, own.least_buffers)]

    def together(self, own: Estimate) -> Estimate:
        """Turn one rank's estimate into that of all on this machine."""
        return replace(
            own,
            least_buffers=self.here * own.least_buffers,
            buffers=self.here * own.buffers,
            other_memory=self.here * (self.libraries + own.other_memory),
            scratch_bytes=self.here and own.scratch_bytes + (self.here - 1) * (own.scratch_bytes - own.leader_scratch),
        )
