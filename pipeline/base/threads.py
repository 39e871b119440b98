"""The one way to get threads. Each is named for its role, as `outcrop-io_0`, so that a stack dump can be read."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait  # noqa: TID251
from contextlib import ExitStack, closing
from contextvars import Context, copy_context
from functools import partial
from itertools import repeat, takewhile
from queue import SimpleQueue
from typing import Any, Literal, TypeVar, cast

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


class Call:
    """One that a `Crew` was given."""

    __slots__ = "_error", "_running", "_value"

    def __init__(self) -> None:
        self._running, self._value, self._error = threading.Lock(), None, cast(BaseException | None, None)
        self._running.acquire()

    def make(self, call: Callable[..., Any], *arguments: Any) -> None:
        try:
            self._value = call(*arguments)
        except BaseException as error:
            self._error = error
        self._running.release()

    def wait(self) -> None:
        with self._running:
            pass

    def result(self) -> Any:
        self.wait()
        if self._error:
            raise self._error
        return self._value


class Crew:
    """A pool for the thousands of calls of a scan, which can only be waited for.

    Python's lock is held for a fifth as long as for a call of `Threads`. Closing it cancels the calls that wait.
    """

    def __init__(self, count: int, role: Role, start: Callable[[], object] = lambda: None) -> None:
        self._waiting: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._closed = False
        self._joins = [start_daemon(role, partial(self._serve, start), f"_{number}") for number in range(count)]

    def _serve(self, start: Callable[[], object]) -> None:
        (started := Call()).make(start)
        while waiting := self._waiting.get():
            waiting[0].make(self._make, started, *waiting[1:])
            del waiting  # which may hold a large buffer

    def _make(self, started: Call, context: Context, call: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        started.result()
        if self._closed:
            raise CancelledError
        return context.run(call, *arguments)

    def submit(self, call: Callable[..., Any], *arguments: Any) -> Call:
        if self._closed:
            raise CancelledError
        self._waiting.put((given := Call(), copy_context(), call, arguments))
        return given

    def close(self) -> None:
        self._closed = True
        for _ in self._joins:
            self._waiting.put(())
        for join in self._joins:
            join()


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


def start_daemon(role: Role, call: Callable[[], object], suffix: str = "") -> Callable[..., None]:
    """Start a thread that cannot keep the process from ending. Return its `join`."""
    (thread := threading.Thread(target=call, name=f"outcrop-{role}{suffix}", daemon=True)).start()  # noqa: TID251
    return thread.join
