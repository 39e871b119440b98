"""Byte counts and other figures: units, rounding and wording."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from outcrop.pipeline.base.urls import redacted

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PAGE = 4096  # direct I/O moves whole pages, from and to page boundaries
SPAN_SLACK = 2 * PAGE  # the most that the pages of a range of bytes take beyond it
MOST_SPELT = 1e9  # a larger float, such as the loss of a run that diverged, gets an exponent


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int = PAGE) -> int:
    return ceil_div(value, multiple) * multiple


def ranges(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Cut [start, stop) into pieces of at most `step`."""
    return ((low, min(low + step, stop)) for low in range(start, stop, step))


def format_bytes(count: float) -> str:
    """Spell a size as a recipe would."""
    power = min(max(int(count), 1).bit_length() - 1, 40) // 10
    count, unit = count / 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{count:.1f}".removesuffix(".0") + unit


def format_value(value: Any) -> str:
    """Spell a key's value as it is typed after `--set`, but for the credentials in a URL."""
    return redacted(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def format_figure(name: str, value: float, digits: int = 4) -> str:
    if "bytes" in name:
        return format_bytes(value)
    is_whole = isinstance(value, int) or 10 ** (digits - 1) <= abs(value) < MOST_SPELT
    return f"{value:,.0f}" if is_whole else f"{value:.{digits}g}"


def format_figures(metrics: Mapping[str, Any]) -> str:
    """Word the metrics that are single numbers, other than counts of no bytes."""
    return ", ".join(
        f"{name} {format_figure(name, value)}"
        for name, value in metrics.items()
        if isinstance(value, int | float) and (value or "bytes" not in name)
    )
