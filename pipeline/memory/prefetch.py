"""Work ahead of a consumer, by a bounded number of items."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


def in_order(pool: ThreadPoolExecutor, call: Callable[[Any], Any], items: Iterable[Any], ahead: int) -> Iterator[Any]:
    """Like `pool.map`, with at most `ahead` results under way or waiting."""
    started: deque[Future[Any]] = deque()
    for item in items:
        if len(started) == ahead:
            yield started.popleft().result()
        started.append(pool.submit(call, item))
    while started:
        yield started.popleft().result()
