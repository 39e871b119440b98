"""How a user's model is refused: with the layer or line, the cause, and what would work."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from outcrop.pipeline.base.errors import InputError, OutcropError

ADVICE = (
    "Each node's output may depend only on its own row and, through message-passing layers, on one hop of "
    "in-neighbours for each. Change that place, or use a named model."
)
_NOT_THE_MODEL = Path(torch.__file__).parent, Path(__file__).parent


class Refusal(InputError):
    """The model would not give the same numbers when cut."""


def refusal(place: str, cause: str, advice: str = ADVICE) -> Refusal:
    return Refusal(f"the model cannot be trained exactly: {place} {cause}. {advice}")


def model_line(frames: Iterable[traceback.FrameSummary]) -> str | None:
    """Word the innermost of these frames that is the user's, or failing that a library model's."""
    inside = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, _NOT_THE_MODEL))]
    own = [frame for frame in inside if "site-packages" not in frame.filename and Path(frame.filename).is_file()]
    own = [frame for frame in own if not frame.filename.endswith(("_propagate.py", "_edge_updater.py"))]
    return next((f"{Path(frame.filename).name}, line {frame.lineno}" for frame in reversed(own or inside)), None)


@contextmanager
def blaming(doing: str, advice: str, place: str = "") -> Iterator[None]:
    """Turn an exception in the user's code into one message."""
    try:
        yield
    except OutcropError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "contextlib" not in frame.filename]
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(".")
        raise InputError(
            f"{doing} failed at {place or model_line(frames) or 'its start'} ({cause}). {advice}"
        ) from error
