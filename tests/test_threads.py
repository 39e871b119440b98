"""The pool that all threads come from."""

import threading
import time
from concurrent.futures import CancelledError, wait
from contextlib import closing

import pytest

from outcrop.pipeline.base.files import listing_writes, wrote
from outcrop.pipeline.base.threads import Crew, Threads, made_ahead, start_daemon


@pytest.mark.parametrize("ahead", [1, 3, 50])
def test_results_come_in_order_and_few_are_ahead(ahead):
    taken = []

    def items():
        for item in range(20):
            taken.append(item)
            yield item

    with Threads(3, "compute") as pool:
        for expected, found in zip(range(20), pool.in_order(abs, items(), ahead), strict=True):
            assert found == expected and len(taken) <= expected + ahead + 1


def test_items_made_ahead_come_before_the_error_that_follows_them():
    def items():
        yield from (0, "", threading.current_thread().name)
        raise KeyError

    found = []
    with pytest.raises(KeyError):
        found.extend(made_ahead(items(), 2))
    assert found == [0, "", "outcrop-io_0"]


def test_a_caller_that_stops_early_ends_the_generator_and_its_thread():
    made, threads = [], set()

    def items():
        try:
            for item in range(99):
                threads.add(threading.current_thread())
                made.append(item)
                yield item
        finally:
            made.append("closed")

    ahead = made_ahead(items(), 2)
    assert next(ahead) == 0
    ahead.close()
    assert made in ([0, "closed"], [0, 1, "closed"]) and not threads.pop().is_alive()


def test_threads_are_named_started_and_write_for_their_task(tmp_path):
    names, path = [], tmp_path / "spill"
    path.write_text("x")

    def start():
        names.append(threading.current_thread().name)

    with listing_writes() as written, Threads(1, "io", start) as pool:
        pool.submit(wrote, path)
    start_daemon("monitor", start)()
    assert names == ["outcrop-io_0", "outcrop-monitor"] and list(written) == [path]


def test_a_crew_gives_results_and_errors_and_cancels_what_waits_when_closed(tmp_path):
    (path := tmp_path / "spill").write_text("x")
    crew, running = Crew(1, "io"), threading.Event()
    with listing_writes() as written:
        crew.submit(wrote, path).wait()
    assert list(written) == [path] and (thread := crew.submit(threading.current_thread).result()).name == "outcrop-io_0"
    with pytest.raises(KeyError):
        crew.submit({}.pop, 1).result()

    def until_closed():
        running.set()
        with pytest.raises(CancelledError):
            while True:
                crew.submit(time.sleep(0.001) or int)
        return 1

    first, second = crew.submit(until_closed), crew.submit(int)
    running.wait()
    crew.close()
    assert first.result() == first.result() == 1 and not thread.is_alive()
    with pytest.raises(CancelledError):
        second.result()
    with closing(Crew(2, "io", lambda: 1 / 0)) as broken, pytest.raises(ZeroDivisionError):
        broken.submit(int).result()


def test_an_error_cancels_the_calls_that_wait(monkeypatch):
    running, ending, pool = threading.Event(), threading.Event(), Threads(1, "task")
    shutdown = pool.shutdown
    monkeypatch.setattr(pool, "shutdown", lambda: ending.set() or shutdown())
    with pytest.raises(KeyError), pool:
        first, second = pool.submit(lambda: running.set() or ending.wait()), pool.submit(int)
        running.wait()
        raise KeyError
    assert not wait([first, second], 0).not_done
    assert first.result() and isinstance(second.exception(), CancelledError)
