"""Expected failures. Each message names the cause, the place and the fix."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


class OutcropError(Exception):
    """A failure that one message explains."""

    exit_status = 1


class InputError(OutcropError):
    """The recipe or a file that it names is wrong."""

    exit_status = 2
    task = ""  # the name of the one that met it, if any


class BudgetError(InputError):
    """The memory budget is below what a stage needs."""


class StoreError(OutcropError):
    """Stored or spilled bytes are not what was written."""


class ClusterError(OutcropError):
    """The scheduler or the workers were lost. What they had finished is good."""


class WorkerError(ClusterError, InputError):
    """A worker was refused before it ran any task."""


@contextmanager
def placed(place: str) -> Iterator[None]:
    """Begin the message of any expected failure with where it happened."""
    try:
        yield
    except OutcropError as error:
        error.args = (f"{place}: {error}",)
        raise


@contextmanager
def writing_to(store: Path) -> Iterator[None]:
    """Explain the system's refusals to write."""
    try:
        yield
    except OSError as error:
        if error.errno not in FULL + READ_ONLY:
            raise
        fix = (
            "Free space, for one with `outcrop gc`, which keeps checkpoints"
            if error.errno in FULL
            else "Allow it, or name another `store` and `open` this one's results from there"
        )
        raise OutcropError(
            f"cannot write {error.filename or store}: {error.strerror}. {fix}; finished results are kept."
        ) from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the sentences that end a message about a misspelt name."""
    valid = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), valid, n=1, cutoff=0.3)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Valid: {', '.join(valid) or 'none'}."
