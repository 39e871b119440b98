"""The external sort and permutation, against dictionaries and NumPy."""

from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outcrop.pipeline.memory.disk import Spool, spill
from outcrop.pipeline.store import arrays, chunks
from outcrop.stages.base.graph_stage import task_buffers
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.facts import MAX_NODES
from outcrop.stages.graph.permutation import RunSorter, add_merge, ascending, permute_rows
from outcrop.stages.graph.sort import external_sort, runs
from outcrop.stages.graph.sort.external_sort import Rules, sort_entries


def plainly(rows, columns, weights, rules):
    entries = list(zip(rows.tolist(), columns.tolist(), weights.tolist(), strict=True))
    if rules.merge:
        sums = defaultdict(float)
        for row, column, weight in entries:
            sums[row, column] += weight
        entries = [(*pair, weight) for pair, weight in sums.items()]
    if rules.mirror:
        entries += [(column, row, weight) for row, column, weight in entries if row != column]
    if rules.merge:
        entries = list({entry[:2]: entry for entry in sorted(entries)}.values())
    return sorted((entry for entry in entries if not rules.drop_loops or entry[0] != entry[1]), key=lambda e: e[:2])


def check_sort(tasks, rows, columns, weights, rules, sources=3):
    def source(part, room):
        for batch in np.array_split(part, 1 + len(part) // 2000):
            yield rows[batch], columns[batch], weights[batch] if rules.weighted else runs.NO_VALUES

    parts = np.array_split(np.arange(len(rows)), sources)
    entries = sort_entries(tasks, "test", [partial(source, part) for part in parts], rules, expected=len(rows))
    expected = plainly(rows, columns, weights, rules)
    found = [np.repeat(segment.rows.read(), segment.counts.read()) for segment in entries.segments]
    assert np.concatenate(found).tolist() == [entry[0] for entry in expected]
    assert np.concatenate([array.read() for array in entries.columns]).tolist() == [entry[1] for entry in expected]
    if rules.weighted and expected:
        found = np.concatenate([array.read() for array in entries.weights])
        np.testing.assert_array_equal(found, np.float32([entry[2] for entry in expected]))
    assert sum(each.repeats for each in entries.segments) == len(rows) - len(Counter(zip(rows, columns, strict=True)))
    assert sum(each.loops for each in entries.segments) == np.count_nonzero(rows == columns)
    return entries, expected


@settings(max_examples=60)
@given(st.integers(1, 9), st.integers(0, 60), st.tuples(*[st.booleans()] * 4), st.integers(0, 99), st.integers(1, 12))
def test_any_rules(make_tasks, nodes, count, flags, seed, sources):
    rng, tasks = np.random.default_rng(seed), make_tasks("2MiB")
    rules, weights = Rules(nodes, *flags), rng.standard_normal(count).astype(np.float32)
    entries, expected = check_sort(tasks, *rng.integers(nodes, size=(2, count)), weights, rules, sources)
    low, high = sorted(rng.integers(len(expected) + 1, size=2).tolist())
    batches = Adjacency.spilled(tasks, entries, nodes).entries(300, low, high)
    pairs = [pair for rows, columns, _ in batches for pair in zip(rows.tolist(), columns.tolist(), strict=True)]
    assert pairs == [entry[:2] for entry in expected[low:high]]


@pytest.mark.parametrize("merge", [False, True])
def test_a_hub_and_one_edge_repeated_past_the_buffers(make_tasks, merge):
    rng, count = np.random.default_rng(0), 300_000
    rows, columns = rng.integers(50_000, size=(2, count))
    rows[::2], columns[::4] = 7, 9
    weights = rng.standard_normal(count).astype(np.float32)
    check_sort(make_tasks("2MiB"), rows, columns, weights, Rules(50_000, True, merge, mirror=True))


@pytest.mark.parametrize("spread", [1, 2**40], ids=["narrow keys", "wide keys"])
@pytest.mark.parametrize("words", [(), (3,)], ids=str)
def test_merging_many_runs_is_stable_and_takes_long_steps(tmp_path, words, spread):
    """A step for each read of each run would make the merge's time grow with the square of the runs."""
    rng = np.random.default_rng(0)
    keys, values = rng.integers(5000, size=(40, 3000)) * spread, rng.random((40, 3000, *words), np.float32)
    written = [runs.write_run(tmp_path, *each, 1 << 16) for each in zip(keys, values, strict=True)]
    written[:3] = [runs.combine(written[:3], tmp_path, 1 << 20)]
    low, high, room = 100 * spread, 4000 * spread, 2 << 20
    batches = list(runs.merge(written, low, high, room, 0))
    inside = (keys >= low) & (keys < high)
    order = np.argsort(keys[inside] >> len(words), kind="stable")
    for found, expected in zip(zip(*batches, strict=True), (keys, values), strict=True):
        np.testing.assert_array_equal(np.concatenate(found), expected[inside][order])
    assert len(batches) <= 1 + 2 * len(order) // runs.batch_size(written, room, 0)


def test_the_largest_node_numbers_fit_a_key(make_tasks):
    ends = np.array([MAX_NODES - 1, 0, MAX_NODES - 2, MAX_NODES - 1])
    check_sort(make_tasks("2MiB"), ends, ends[::-1], np.ones(4, np.float32), Rules(MAX_NODES, True, True, True))


@pytest.mark.parametrize(("shape", "dtype"), [((1, 1), "f4"), ((90_000, 7), "f2"), ((20, 200_000), "f4")])
def test_permuting_rows(tmp_path, make_tasks, monkeypatch, shape, dtype):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200_000)
    rng = np.random.default_rng(0)
    rows, order = rng.standard_normal(shape).astype(dtype), rng.permutation(shape[0]).astype(np.int32)
    target = arrays.RawArray.create(tmp_path / "target", shape, dtype)
    tasks = make_tasks(max(2 << 20, 6 * rows[0].nbytes))
    permute_rows(tasks, "test", spill(tmp_path, rows, 1 << 20), lambda: order, target, order.nbytes)
    np.testing.assert_array_equal(target.read(), rows[order])
    np.testing.assert_array_equal(arrays.zarr.open_array(target.path)[:], rows[order])


@pytest.mark.parametrize("dtype", ["i4", "u2", "i8"])
def test_an_order_leaves_ties_as_they_are(dtype):
    ends = np.iinfo("i4" if dtype == "i8" else dtype)
    keys = np.random.default_rng(0).choice(np.array([ends.min, 0, 1, 7, ends.max], dtype), 40_000)
    np.testing.assert_array_equal(ascending(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("run_rows", [1000, 7_001, 50_000, 60_000])
def test_rows_that_are_sorted_as_they_come_are_merged(tmp_path, make_tasks, monkeypatch, run_rows):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200_000)
    rng, spool = np.random.default_rng(0), Spool(tmp_path, "f4", 1 << 16, (3,))
    rows, keys = rng.standard_normal((50_000, 3), "f4"), rng.permutation(90_000)[:50_000].astype(np.int32)
    sorter = RunSorter(spill(tmp_path, keys, 1 << 16), run_rows, 3, spool.append)
    for batch in np.split(rows, np.sort(rng.integers(len(rows), size=20))):
        sorter.append(batch)
    target, tasks = arrays.RawArray.create(tmp_path / "target", rows.shape, "f4"), make_tasks("2MiB")
    add_merge(tasks, "test", [spool.close()], run_rows, spill(tmp_path, ascending(keys), 1 << 16), target)
    tasks.wait()
    np.testing.assert_array_equal(target.read(), rows[keys.argsort()])


@pytest.mark.parametrize(
    ("entries", "buffers", "room"), [(1 << 28, 4096, 96), (1 << 31, 4096, 256), (1 << 31, 128, 128)]
)
def test_a_sort_of_billions_takes_more_room_but_only_within_the_budget(make_tasks, monkeypatch, entries, buffers, room):
    rooms = []
    monkeypatch.setattr(external_sort, "_write_runs", lambda *given: rooms.append(given[-1]) or [])
    sort_entries(make_tasks(buffers << 20), "edges", [None], Rules(10, weighted=False), expected=entries)
    assert rooms == [room << 20]
    assert task_buffers(buffers << 20, 1, 0, 32 * entries) == room << 20
