"""The reader of CSR matrices, against SciPy."""

import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import spill
from outcrop.stages.graph.adjacency import BYTES_PER_ENTRY, Adjacency, longest_row

WIDTH = 5000
LENGTHS = st.lists(st.sampled_from([0, 0, 1, 3, 40, 1024, 2500]), min_size=1, max_size=12)  # 1,024 fill a page


def spilled(matrix, cuts, weighted, folder):
    """The entries lie in several files, of which some may be empty."""
    arrays = matrix.indices.astype(np.int32), matrix.data
    columns, weights = ([spill(folder, part, MIB) for part in np.split(each, sorted(cuts))] for each in arrays)
    return Adjacency(spill(folder, matrix.indptr.astype(np.int64), MIB), columns, weights * weighted)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(LENGTHS, st.booleans(), st.booleans(), st.data())
def test_every_way_of_reading_gives_scipys_rows(lengths, weighted, priced, data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    rng, offsets = np.random.default_rng(0), np.append(0, np.cumsum(lengths))
    columns = np.concatenate([np.sort(rng.choice(WIDTH, length, replace=False)) for length in lengths])
    matrix = sparse.csr_array((rng.random(len(columns), np.float32), columns, offsets), (len(lengths), WIDTH))
    cuts = data.draw(st.lists(st.integers(0, matrix.nnz) | st.sampled_from(offsets.tolist()), max_size=4))
    low, high = sorted(number(0, len(lengths)) for _ in range(2))
    first, last = sorted(number(0, matrix.nnz) for _ in range(2))
    most_rows, capacity, costs = number(1, 12), number(1, 4000), np.array(lengths) + 700 * priced
    with tempfile.TemporaryDirectory() as folder:
        graph, coo = spilled(matrix, cuts, weighted, Path(folder)), matrix.tocoo()
        assert (graph.offset(high), longest_row(graph.offsets, 96)) == (offsets[high], max(lengths))

        wanted = [coo.row[first:last], coo.col[first:last], coo.data[first : last * weighted]]
        np.testing.assert_equal(graph.read_entries(first, last), wanted[1:])
        batches = [[each.copy() for each in batch] for batch in graph.entries(300 * BYTES_PER_ENTRY, first, last)]
        for index, expected in enumerate(wanted):
            assert_array_equal(np.concatenate([[], *(batch[index] for batch in batches)]), expected)

        cost = (lambda span: np.diff(span.offsets) + 700) if priced else None
        spans, buffers = list(graph.cut(low, high, most_rows, capacity, cost)), graph.buffers(capacity)
        bounds = [*(span.first for span in spans), high]
        assert bounds[0] == low
        for span, (start, stop) in zip(spans, pairwise(bounds), strict=True):
            assert span.oversized == (costs[start:stop].sum() > capacity)
            assert 0 < stop - start <= (1 if span.oversized else most_rows)
            assert stop == high or (stop - low) % most_rows == 0 or costs[start : stop + 1].sum() > capacity
            block, rows = graph.read(span, () if span.oversized else buffers), matrix[start:stop]
            np.testing.assert_equal(tuple(block), (start, rows.indptr, rows.indices, rows.data if weighted else []))
            assert span.oversized or not rows.nnz or np.shares_memory(block.columns, buffers[0])
