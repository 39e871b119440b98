"""The CPU's loop for slabs that have every node gives the very sums of the general one."""

import numpy as np
import torch
from graphs import awkward_graph
from hypothesis import given, settings
from hypothesis import strategies as st
from matching import check_matches_pyg
from scipy import sparse
from vast import FAR, far_in

from outcrop.pipeline.base.sizes import ranges
from outcrop.stages.kernels.cpu import bcsr, whole_slabs
from outcrop.stages.kernels.cpu import device as cpu
from outcrop.stages.kernels.device import Scaling, Slab
from outcrop.stages.kernels.reference.inputs import rows_of, strips_of

NODES, BLOCK_ROWS = 300, 64


@settings(max_examples=60)
@given(st.integers(8, 128) | st.sampled_from([8, 15, 16, 17, 128]), st.tuples(*[st.booleans()] * 5))
def test_any_width_with_and_without_each_term(width, terms):
    """There is a hub and many empty rows. The records are out of order, and may lie past 2^32."""
    device, rng, (weighted, far, *scaled) = cpu.CpuKernels(), np.random.default_rng(width), terms
    scaled[2] &= scaled[0]  # loops come only with a scale for the source
    matrix = rng.random((NODES, NODES)) * (rng.random((NODES, NODES)) < 0.05) * (rng.random((NODES, 1)) < 0.7)
    matrix[-1], wanted = rng.random(NODES), np.append(rng.random(NODES - 1) < 0.8, True)
    x, scales = np.float32(rng.standard_normal((NODES, width))), rng.random((3, NODES), np.float32)
    words, placed, size = np.full(6 * (BLOCK_ROWS * width + 3), np.nan, np.float32), [], BLOCK_ROWS * width + 3
    for place, (low, high) in zip(rng.permutation(5).tolist(), ranges(0, NODES, BLOCK_ROWS), strict=True):
        words[place * size :][: (high - low) * width] = x[low:high].ravel()
        placed.append((4 * (place * size + FAR * far), rows_of(device, np.ones(high, bool), low)))
    slab = Slab((far_in(words) if far else words).view(np.uint8), np.zeros(NODES, np.int64), width, False)
    device.locate(slab, placed)
    assert slab.with_origins(placed[1:], NODES, BLOCK_ROWS).origins is None
    whole, nodes = slab.with_origins(placed[::-1], NODES, BLOCK_ROWS), wanted.nonzero()[0]
    scaling = Scaling(*(each[: NODES * used] for each, used in zip(scales, scaled, strict=True)))
    outputs = torch.full((2, len(nodes), width + 2), np.nan)
    for number, strip in enumerate(strips_of(device, sparse.csr_array(matrix), [0, 40, NODES], 2, 4)):
        strip = strip if weighted else strip.unweighted()
        assert [whole_slabs.suits(each, bcsr.edges_of(strip, nodes), nodes) for each in (slab, whole)] == [False, True]
        for each, out in zip((slab, whole), outputs, strict=True):
            device.aggregate(strip, nodes, each, scaling, out, 1, loops=not number, add=number > 0)

    np.testing.assert_array_equal(*outputs)
    matrix = matrix if weighted else np.float64(matrix > 0)
    if scaled[2]:
        np.fill_diagonal(matrix, scales[2])
    source, target = (scales[end, :, None] if scaled[end] else 1 for end in range(2))
    np.testing.assert_allclose(outputs[1, :, 1:-1], (target * (matrix @ (source * x)))[wanted], atol=1e-4)


def test_training_through_slabs_of_half_lines_matches_pyg(tmp_path, starved, monkeypatch):
    """The columns of the tiles are widened, as those of a large graph are."""
    aggregate_whole, widths = whole_slabs.aggregate_whole, set()

    def wide_edges(strip, nodes):
        spans, narrow, _, *rest = bcsr.edges_of(strip, nodes)
        return spans, narrow[:0], np.uint32(narrow), *rest

    def watched(edges, terms, output, *rest):
        widths.add(output[2])
        aggregate_whole(edges, terms, output, *rest)

    monkeypatch.setattr(cpu, "edges_of", wide_edges)
    monkeypatch.setattr(whole_slabs, "aggregate_whole", watched)
    starved[1]["arena"] = 140_000
    files = awkward_graph(tmp_path, nodes=1000, edges=9000, features=64)
    check_matches_pyg(tmp_path, files, {"name": "gcn", "layers": 3, "hidden": 64}, {}, parts=3, bands=2, lr=0.02)
    assert 24 in widths, widths
