"""Allocation, direct I/O and the ring."""

import errno
import fcntl
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outcrop.pipeline.base.errors import StoreError
from outcrop.pipeline.base.sizes import MIB, PAGE, ceil_div
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.disk import Spool, joined_batches, spill
from outcrop.pipeline.memory.extents import Extents
from outcrop.pipeline.memory.transfers import ScratchFile


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 9 * PAGE)), max_size=60))
def test_extents_are_first_fit(actions):
    extents, used, taken = Extents(32 * PAGE), [False] * 32, []
    for free, size in actions:
        if free and taken:
            offset, size = taken.pop(size % len(taken))
            extents.give(offset, size)
        else:
            pages = ceil_div(size, PAGE)
            first = next((page * PAGE for page in range(33 - pages) if not any(used[page : page + pages])), None)
            offset = extents.take(size)
            assert offset == first
            if offset is None:
                continue
            taken.append((offset, size))
        for page in range(offset // PAGE, ceil_div(offset + size, PAGE)):
            used[page] = not used[page]


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=4), st.integers(1, 700), st.data())
def test_spills_read_back_in_any_range(tmp_path, lengths, batch, data):
    rows = np.arange(3 * sum(lengths), dtype=np.int32).reshape(-1, 3)
    arrays = []
    for part in np.split(rows, np.cumsum(lengths)[:-1]):
        spool = Spool(tmp_path, np.int32, 3 * PAGE, (3,))
        for piece in np.array_split(part, 3):
            spool.append(piece)
        arrays.append(spool.close())
    low, high = sorted(data.draw(st.integers(0, len(rows))) for _ in range(2))
    read = [piece.copy() for piece in joined_batches(arrays, batch, low, high)]
    np.testing.assert_array_equal(np.concatenate([rows[:0], *read]), rows[low:high])


def test_search_on_disk_is_searchsorted(tmp_path):
    values = np.sort(np.random.default_rng(0).integers(0, 5000, 40_000))
    array = spill(tmp_path, values, MIB)
    for value in (-1, 0, 17, 2500, 4999, 5000):
        assert array.search(value) == np.searchsorted(values, value)


def test_spills_are_direct_where_allowed_and_leave_no_file(tmp_path):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_RDWR | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct I/O")
    with ScratchFile(tmp_path) as file:
        assert fcntl.fcntl(file.descriptor, fcntl.F_GETFL) & os.O_DIRECT
        assert os.listdir(tmp_path) == ["probe"]


def test_spills_work_without_direct_io(tmp_path, monkeypatch):
    def refusing(path, flags, *rest, real=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *rest)

    monkeypatch.setattr(os, "open", refusing)
    assert spill(tmp_path, np.arange(5000), MIB).read(4000, 4003).tolist() == [4000, 4001, 4002]


def test_a_short_spill_is_noticed(tmp_path):
    array = spill(tmp_path, np.arange(5000), MIB)
    os.truncate(array.path, 2 * PAGE)
    with pytest.raises(StoreError, match="early"):
        array.read()


def test_container_and_job_limits_are_found(tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("0::/job/step\n4:memory:/old\n")
    for name, text in {
        "job/memory.max": "1000",
        "job/step/memory.max": "max",
        "job/step/memory.high": "900",
        "memory/old/memory.limit_in_bytes": "7",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system._cgroup_limits(tmp_path / "membership", tmp_path) == [900, 1000, 7]
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "300")
    assert system.allowed_memory() == 300 * MIB


def test_what_a_thread_frees_does_not_stay_resident():
    script = """
import threading, numpy as np
from outcrop.pipeline.memory import system
def work():
    for size in (30 << 20, 28 << 20):  # the first would raise glibc's thresholds, and the second then stay
        np.ones(size, np.uint8)
system.release_freed_memory()
before = system.resident()
(thread := threading.Thread(target=work)).start()
thread.join()
system.release_freed_memory()
print(system.resident() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 8 * MIB
