"""A codebook of product codes, laid out for kernels. `codes` has the stored format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from outcrop.pipeline.memory.transfers import Buffer


@dataclass(frozen=True)
class Codebook:
    """Turns codes into `width` columns. In a block or a slab, a row's codes pass for float32 values, eight to each."""

    entries: Buffer  # (codes, 16 × span) float32: for each code, its entries side by side
    span: int
    width: int

    def part(self, low: int, high: int) -> tuple[int, Codebook]:
        """Return the first column that the values [low, high) stand for, and their own codebook."""
        first = 8 * low * self.span
        return first, Codebook(self.entries[8 * low :], self.span, min(self.width, 8 * high * self.span) - first)
