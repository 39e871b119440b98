"""Expected failures. Each message names the cause, the place and the fix."""

import difflib
from collections.abc import Iterable


class OutcropError(Exception):
    """A failure that one message explains."""

    exit_status = 1


class InputError(OutcropError):
    """The recipe or a file that it names is wrong."""

    exit_status = 2


class BudgetError(InputError):
    """The memory budget is below what a stage needs."""


class StoreError(OutcropError):
    """Stored or spilled bytes are not what was written."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the sentences that end a message about a misspelt name."""
    valid = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), valid, n=1, cutoff=0.3)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Valid: {', '.join(valid) or 'none'}."
