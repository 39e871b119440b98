"""The one way to get threads. Each is named for its role, as `outcrop-io_0`, so that a stack dump can be read."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait  # noqa: TID251
from contextlib import ExitStack, closing
from contextvars import copy_context
from itertools import repeat, takewhile
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Role = Literal["stage", "task", "compute", "io", "exchange", "monitor"]


class Threads(ThreadPoolExecutor):
    """A pool whose threads each call `start` first. If its `with` block raises, the calls that wait are cancelled.

    A call sees the context variables of whoever submitted it, so the journal credits its files to the right task.
    """

    def __init__(self, count: int, role: Role, start: Callable[[], object] | None = None) -> None:
        super().__init__(count, f"outcrop-{role}", start)
        self._cancelled = False

    def submit(self, call: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        def run() -> Any:
            if self._cancelled:  # with `cancel_futures` instead, `concurrent.futures.wait` would never return
                raise CancelledError
            return call(*arguments, **named)

        return super().submit(copy_context().run, run)

    def in_order(self, call: Callable[[Any], Any], items: Iterable[Any], ahead: int) -> Iterator[Any]:
        """Like `map`, with at most `ahead` results under way or waiting, so that their memory is bounded."""
        started: deque[Future[Any]] = deque()
        for item in items:
            if len(started) == ahead:
                yield started.popleft().result()
            started.append(self.submit(call, item))
        while started:
            yield started.popleft().result()

    def close(self, cancel: bool = True) -> None:
        """Wait for the calls that are running, and for the rest unless they are to be cancelled."""
        self._cancelled = cancel
        self.shutdown()

    def __exit__(self, error: object, *_: object) -> None:
        self.close(cancel=error is not None)


def made_ahead(items: Generator[T, None, None], ahead: int) -> Generator[T, None, None]:
    """Run a generator that never yields None on another thread, with at most `ahead` items under way or waiting."""
    with closing(items), Threads(1, "io") as thread:
        made = thread.in_order(lambda _: next(items, None), repeat(None), ahead)
        yield from takewhile(lambda item: item is not None, made)


def in_rounds(streams: Sequence[Iterator[T]]) -> Iterator[T]:
    """Take an item from each stream on a thread of its own, and yield those while the threads rest. None ends a stream.

    Of several errors, the earliest stream's is raised, as if they had been read one after another.
    """
    if len(streams) == 1:
        yield from streams[0]
        return
    with ExitStack() as threads:
        going, fault = [(stream, threads.enter_context(Threads(1, "compute"))) for stream in streams], None
        while going:
            made = {thread.submit(next, stream, None): (stream, thread) for stream, thread in going}
            wait(made)
            going = []
            for future, each in made.items():
                if error := future.exception():
                    fault = error
                    break
                if (item := future.result()) is not None:
                    going.append(each)
                    yield item
    if fault:
        raise fault


def start_daemon(role: Role, call: Callable[[], object]) -> Callable[..., None]:
    """Start a thread that cannot keep the process from ending. Return its `join`."""
    (thread := threading.Thread(target=call, name=f"outcrop-{role}", daemon=True)).start()  # noqa: TID251
    return thread.join
