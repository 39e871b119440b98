"""The scan runners, and how a scan shares the ring out."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outcrop.pipeline.memory.transfers import ScratchFile, Transfers
from outcrop.stages.runtime.planner.ring_sizes import BlockBytes, RingCounts, fill_cpu_ring, fill_gpu_ring
from outcrop.stages.runtime.scan.runner import Ring, StreamRunner, ThreadRunner


class Squares:
    """Its transfers are late. Odd blocks write nothing."""

    def __init__(self, threads):
        self.threads, self.delays, self.written, self.calls = threads, random.Random(0), {}, []

    def late(self, action):
        delay = self.delays.random() / 200
        return [self.threads.submit(lambda: (time.sleep(delay), action()))]

    def fetch(self, block, slot):
        self.calls.append(("fetch", block))
        return self.late(lambda: slot.update(value=block))

    def compute(self, block, slot, workspace, outbound):
        self.calls.append(("compute", block))
        if block % 2 == 0:
            (buffer := outbound())["value"] = slot["value"] ** 2
            return buffer

    def commit(self, block, buffer):
        self.calls.append(("commit", block))
        return [] if buffer is None else self.late(lambda: self.written.update({block: buffer["value"]}))


def ring_of(*counts):
    return Ring(*([{} for _ in range(count)] for count in counts))


def check_squares(runner, ring):
    with ThreadPoolExecutor(4) as threads:
        runner.run(work := Squares(threads), range(40), ring)
        assert work.written == {block: block**2 for block in range(0, 40, 2)}
    assert [block for call, block in work.calls if call == "commit"] == list(range(40))
    return work.calls


def test_threads_wait_for_late_transfers_and_commit_in_order():
    with closing(ThreadRunner(3)) as runner:
        check_squares(runner, ring_of(4, 3, 4))


@pytest.mark.parametrize(("slots", "outbound"), [(1, 1), (5, 1), (2, 3)])
def test_one_thread_keeps_every_slot_reading_and_commits_a_block_late(tmp_path, slots, outbound):
    with ScratchFile(tmp_path) as file, closing(Transfers(file)) as transfers:
        calls = check_squares(StreamRunner(transfers), ring_of(slots, 1, outbound))
    for block in range(1, 41 - slots):
        assert calls.index(("fetch", block + slots - 1)) < calls.index(("compute", block))
        assert calls.index(("compute", block)) < calls.index(("commit", block - 1))


@given(st.lists(st.integers(0, 50), min_size=4, max_size=4), st.integers(0, 600), st.integers(1, 4))
def test_a_cpus_scan_takes_all_the_slots_that_fit(sizes, spare, threads):
    block = BlockBytes(*sizes)
    ring = RingCounts(threads).bytes(block) + spare
    counts = fill_cpu_ring(ring, block, threads, 7)
    assert counts.bytes(block) <= ring
    assert counts.slots == 7 or RingCounts(threads, counts.slots + 1, counts.slots + 1).bytes(block) > ring


@given(st.lists(st.integers(0, 50), min_size=5, max_size=5), st.integers(0, 600), st.integers(1, 4))
def test_a_scan_stays_within_the_ring_and_reads_ahead_first(sizes, spare, most_group):
    block = BlockBytes(*sizes)
    ring = RingCounts().bytes(block) + spare
    counts = fill_gpu_ring(ring, block, most_group)
    assert counts.bytes(block) <= ring
    assert counts.group <= (most_group if block.aggregated else 1)
    assert (counts.slots > 1) == (spare >= block.inbound + block.strip)
