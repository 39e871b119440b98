"""Put Ctrl-C and SIGTERM off until a safe point. Raised just anywhere, they can leave a thread pool's lock held."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

STOPPING = signal.SIGINT, signal.SIGTERM

_guards: list[None] = []  # one for each `uninterrupted` block that is open
_put_off: list[Callable[[], object]] = []
_ignoring = threading.local()


def _is_main() -> bool:
    """Handlers run on the main thread alone."""
    return threading.current_thread() is threading.main_thread()


class Noting:
    """From now on a signal is only noted, as in a rank, which must not stop before the others."""

    def __init__(self) -> None:
        self.signalled = False
        for number in STOPPING:
            signal.signal(number, self)
            signal.siginterrupt(number, False)
            os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)

    def __call__(self, *_: object) -> None:
        self.signalled = True


def guarded() -> bool:
    return bool(_guards)


def signal_waits() -> bool:
    return bool(_put_off) and _is_main() and not getattr(_ignoring, "now", False)


def heed_signals() -> None:
    while signal_waits():
        _put_off.pop()()


@contextmanager
def no_safe_point() -> Iterator[None]:
    """`heed_signals` does nothing inside this, as while something is half changed."""
    before, _ignoring.now = getattr(_ignoring, "now", False), True
    try:
        yield
    finally:
        _ignoring.now = before


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals take effect at `heed_signals`, and at the end."""
    numbers: tuple[int, ...] = STOPPING if _is_main() else ()
    handlers = ((number, signal.getsignal(number)) for number in numbers)
    usual = {number: each for number, each in handlers if callable(each) and not isinstance(each, Noting)}

    def put_off(number: int, _: object) -> None:
        _put_off[:] = [partial(usual[number], number, None)]

    _guards.append(None)
    try:
        for number in usual:
            signal.signal(number, put_off)
        yield
    finally:
        _guards.pop()
        for number, handler in usual.items():
            signal.signal(number, handler)
        heed_signals()
