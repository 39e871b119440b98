"""The ranks of a stage, as one of them sees them.

Every method is a collective: all ranks make the same calls in the same order, from one thread at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from outcrop.pipeline.base.errors import ClusterError

if TYPE_CHECKING:
    import numpy as np

T = TypeVar("T")
How = Literal["sum", "min", "max"]


class LostRankError(ClusterError):
    """Another rank ended, or could not be reached, while this one waited for it."""


class Ranks:
    """A process that is alone. `gloo.Group` is one of several. Arrays are contiguous, and on the host."""

    rank, size = 0, 1
    sent = 0  # the bytes that this rank has sent so far

    @property
    def leads(self) -> bool:
        """Tell whether this is rank 0, which gets the results and writes the store."""
        return not self.rank

    def gather(self, value: Any) -> list[Any]:
        """Return each rank's value, which is small and is JSON."""
        return [value]

    def of_leader(self, value: T) -> T:
        """Return rank 0's value, so that all decide alike."""
        found: T = self.gather(value if self.leads else None)[0]
        return found

    def reduce(self, array: np.ndarray, how: How = "sum") -> None:
        """Combine the ranks' arrays, in place. All get the same bits."""

    def broadcast(self, array: np.ndarray, root: int = 0) -> None:
        """Overwrite the array with that of `root`."""

    def swap(self, out: np.ndarray, sizes: Sequence[int], into: np.ndarray, expected: Sequence[int]) -> None:
        """Send the next `sizes[r]` of `out` to each rank r, and receive `expected[r]` from it likewise."""
        into[: expected[0]] = out[: sizes[0]]

    def stop_if_asked(self) -> None:
        """Raise KeyboardInterrupt in every rank, if any was asked to stop."""


ALONE = Ranks()
