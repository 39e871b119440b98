"""Where in a user's code this process is, for the message about a rank that is stuck."""

import dis
import sys
import traceback
from functools import cache
from types import FrameType

from outcrop.pipeline.stage.code_digest import is_library


@cache
def _is_users(module: str, file: str) -> bool:
    """The user's classes and functions from `__main__` keep that name here, where it also means the rank's own."""
    return not (file.startswith(("<frozen", "<string>")) or file.endswith("launch/rank.py") or is_library(module))


def _users_frame(innermost: FrameType) -> FrameType | None:
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    return next(
        (each for each in frames if _is_users(each.f_globals.get("__name__", ""), each.f_code.co_filename)), None
    )


def _variables(frame: FrameType) -> list[object]:
    """A new number often takes the address of the one that it replaces, so numbers go by their values."""
    return [each if isinstance(each, int | float) else id(each) for each in list(frame.f_locals.values())]


class Whereabouts:
    def __init__(self) -> None:
        self._last: object = None

    def now(self) -> tuple[str, bool]:
        """Return the line, and whether it is in a loop whose variables are as they were at the last call."""
        for innermost in sys._current_frames().values():
            if frame := _users_frame(innermost):
                code = frame.f_code
                loops = frame is innermost and "JUMP_BACKWARD" in dis.opname[code.co_code[frame.f_lasti]]
                last, self._last = self._last, loops and (id(frame), _variables(frame))
                return f"{code.co_filename}, line {frame.f_lineno}, in {code.co_name}", loops and last == self._last
        return "", False
