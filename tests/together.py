"""Fork the ranks of a run from the test's process. They cost no imports, and inherit its monkeypatches.

    with forked_ranks():
        run_stages(folder, stages, {"trainers": 3})

The fixture `together` does the same for a whole test. All but the start of the interpreters is the product's launcher.
What a rank changes in memory stays in that rank: pass it back through a file, or a metric.
"""

import faulthandler
import io
import os
import sys
import threading
import traceback
import warnings
from contextlib import contextmanager
from multiprocessing.connection import Connection

import pytest

from outcrop.pipeline.base import signals
from outcrop.pipeline.launch import process, rank
from outcrop.pipeline.stage import user_imports


def _be_rank(channel, stdout, stderr):
    try:
        exec(process.DIE_WITH_PARENT)
        for descriptor, number, name in ((stdout, 1, "stdout"), (stderr, 2, "stderr")):
            os.dup2(descriptor, number)
            setattr(sys, name, io.TextIOWrapper(io.FileIO(number, "w", closefd=False), write_through=True))
        faulthandler.enable(2)
        signals._guards.clear()  # the supervisor's
        user_imports._lock = threading.RLock()  # which another thread may have held
        rank.serve(Connection(channel))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Forked:
    """A new thread forks, since one that has used OpenMP would wait in the child for a pool that is not there."""

    def __init__(self, *descriptors):
        self.status, started = None, threading.Event()
        self._thread = threading.Thread(target=self._parent, args=(descriptors, started), daemon=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*use of fork")
            self._thread.start()
            started.wait()

    def _parent(self, descriptors, started):
        if not (pid := os.fork()):
            _be_rank(*descriptors)
        self.pid = pid
        started.set()
        self.status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def poll(self):
        return self.status

    def wait(self):
        self._thread.join()
        return self.status


@contextmanager
def forked_ranks():
    import outcrop.pipeline.ranks.gloo  # noqa: F401
    from outcrop.pipeline.launch import launcher

    build = launcher.Launcher.build

    def loaded_first(self, assignment, *others):
        assignment.stage.load()  # once, and not in each rank
        return build(self, assignment, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "spawn", Forked)
        patch.setattr(launcher.Launcher, "build", loaded_first)
        yield


@pytest.fixture
def together():
    with forked_ranks():
        yield
