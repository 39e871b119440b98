"""What a rank and its supervisor tell each other."""

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

# Stop at the next safe point; all ranks have done their work, so commit; exit.
Command = Literal["stop", "commit", "exit"]


class Status(NamedTuple):
    """What a rank says of itself, whenever that changes."""

    waiting: bool = False  # for other ranks
    collectives: int = 0
    locked_out: bool = False  # it waits for another run
    guarded: bool = False  # it has put signals off, and will save its work when it stops
    signalled: bool = False
    line: str = ""  # of the user's code, if it is in that
    circling: bool = False  # in a loop of the user's that changes nothing


class Look(NamedTuple):
    """What the operating system says of a rank, since the last look."""

    stopped: bool
    computes: bool
    moves_data: bool
    peak: int  # of resident bytes, since it started


class Output(NamedTuple):
    stream: Literal["stdout", "stderr"]
    text: str


class Shown(NamedTuple):
    """A call of the leader's `Progress`."""

    method: Literal["say", "track", "advance", "end"]
    arguments: tuple[Any, ...]


class Worked(NamedTuple):
    peak_buffers: int


class Committed(NamedTuple):
    pass


class Gone(NamedTuple):
    how: str  # as in "rank 1 was killed"


class RankTracebackError(Exception):
    """The traceback of an error that was raised in a rank."""


class Failed(NamedTuple):
    pickled: bytes
    text: str
    summary: str

    @classmethod
    def of(cls, error: BaseException) -> "Failed":
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
        return cls(pickled, "".join(traceback.format_exception(error)), f"{type(error).__name__}: {error}")

    def error(self, who: str) -> BaseException:
        error: BaseException = RuntimeError(self.summary)
        with suppress(Exception):
            error = pickle.loads(self.pickled)
        error.__cause__ = RankTracebackError(f"in {who}:\n{self.text}")
        return error


Message = Status | Look | Output | Shown | Worked | Committed | Gone | Failed
Hear = Callable[[Message], None]
