"""Tell a rank that is stuck from one that works while the others wait for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from outcrop.pipeline.launch.messages import Gone, Look, Message, Status

STOPPED_SECONDS = 10.0
SILENT_SECONDS = 32.0  # by when a worker that is cut off has killed its rank
STUCK_SECONDS = 36.0


@dataclass
class Seen:
    """What is known of one rank. Times are on the watch's clock."""

    status: Status = field(default_factory=Status)
    peak: int = 0
    stopped_at: float | None = None  # by a signal
    heard_at: float = 0
    active_at: float = 0
    gone: bool = False


class Watch:
    """The ranks are stuck if for a long time none has computed, read, written, or ended a collective.

    Its clock stands still while the supervisor itself does, as after Ctrl-Z.
    """

    def __init__(self, count: int, on_gpus: bool = False) -> None:
        self._on_gpus = on_gpus
        self.ranks = [Seen() for _ in range(count)]
        self.now = 0.0
        self.stopping = False  # then computing is no excuse: a rank comes to a safe point, or saves

    def tick(self, seconds: float) -> None:
        self.now += min(seconds, 1.0)
        for seen in self.ranks:
            if seen.status.locked_out:
                seen.active_at = self.now

    def hear(self, rank: int, message: Message) -> None:
        seen, active = self.ranks[rank], False
        seen.heard_at, seen.gone = self.now, seen.gone or isinstance(message, Gone)
        if isinstance(message, Status):
            active, seen.status = message.collectives != seen.status.collectives, message
        elif isinstance(message, Look):
            seen.peak = max(seen.peak, message.peak)
            seen.stopped_at = (seen.stopped_at or self.now) if message.stopped else None
            computes = message.computes and not (seen.status.waiting or seen.status.circling or self.stopping)
            active = computes or message.moves_data
        if active:
            seen.active_at = self.now

    def verdict(self) -> tuple[Sequence[int], str] | None:
        """Return the ranks that are to blame, and what they do."""
        for rank, seen in enumerate(self.ranks):
            if self.now - seen.heard_at > SILENT_SECONDS and not seen.gone:
                alone = any(self.now - each.heard_at < SILENT_SECONDS / 2 for each in self.ranks)
                return [rank], f"has not answered for {SILENT_SECONDS:g} s" + ", nor has any other" * (not alone)
            if seen.stopped_at is not None and seen.heard_at - seen.stopped_at > STOPPED_SECONDS:
                return [rank], f"has been suspended for {STOPPED_SECONDS:g} s, as by SIGSTOP"
            # Ranks that wait for NCCL spin, and look busy. So there, their work excuses no other's sleep.
            asleep = self._on_gpus and seen.status.line and not seen.status.waiting
            if asleep and self.now - seen.active_at > STUCK_SECONDS:
                return self._stuck(rank)
        if self.now - max(each.active_at for each in self.ranks) <= STUCK_SECONDS:
            return None
        statuses = [each.status for each in self.ranks]
        idle = [rank for rank, each in enumerate(statuses) if not each.waiting]
        if not idle and not all(each.line for each in statuses):  # one thread may wait while another hangs
            idle = [rank for rank, each in enumerate(statuses) if each.line]
        if not idle:
            return range(len(statuses)), f"have waited for each other for {STUCK_SECONDS:g} s, as when a link is down"
        return self._stuck(idle[0])

    def _stuck(self, rank: int) -> tuple[Sequence[int], str]:
        status = self.ranks[rank].status
        doing = "gone round a loop that changes nothing" if status.circling else "done nothing"
        return [rank], f"is stuck: it has {doing} for {STUCK_SECONDS:g} s" + f", at {status.line}" * bool(status.line)
