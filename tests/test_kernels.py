"""The CPU device against NumPy and SciPy."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from graphs import awkward_graph, preprocessing, run_stages
from hypothesis import given
from hypothesis import strategies as st

from outcrop.pipeline import open_store
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.prefetch import Transfers, wait_all
from outcrop.pipeline.sizes import PAGE, ranges
from outcrop.pipeline.store.store import Store
from outcrop.stages.graph.cpu import Cpu
from outcrop.stages.graph.device import Scaling, Slab
from outcrop.stages.graph.randomness import stream
from outcrop.stages.graph.rows import most_record_bytes
from outcrop.stages.graph.tiles import Tiles

cpu = Cpu()


@given(st.integers(1, 9), st.integers(0, 20), st.integers(1, 300), st.sampled_from([0, 0.25, 1]), st.booleans())
def test_records_give_their_rows_back(rows, low, columns, density, packed):
    rng, high = np.random.default_rng(columns), low + columns
    block = torch.tensor(rng.standard_normal((rows, high + 3)) * (rng.random((rows, high + 3)) < density)).float()
    most = most_record_bytes(rows, columns, packed)
    buffer = np.full(most + 64, 255, np.uint8)  # NaNs, which must not leak
    size = cpu.encode(block, low, high, packed, buffer)
    assert size <= most
    assert (buffer[size:] == 255).all()
    pick, out = np.array([rows - 1, -1, 0]), torch.full((3, high + 3), 7.0)
    cpu.decode(
        buffer[:size] if packed else buffer[:size].view(np.float32).reshape(rows, -1), packed, pick, out, low, high
    )
    expected = torch.full((3, high + 3), 7.0)
    expected[:, low:high] = block[pick, low:high] * torch.tensor([[1], [0], [1]])
    assert out.equal(expected)


def test_records_on_a_cpu_without_avx2(tmp_path):
    script = """
import numpy as np
from outcrop.stages.graph.cpu import records
block = np.float32(np.arange(3 * 21).reshape(3, 21) % 3 * np.arange(21))
buffer, out = np.zeros(4096, np.uint8), np.empty_like(block)
views = buffer.view(np.uint32), buffer.view(np.float32), buffer
records.pack(block, 0, 21, *views)
records.unpack(*views, np.arange(3), out, 0, 21)
print((out == block).all())
"""
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "True\n"


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiled")
    run_stages(folder, preprocessing(awkward_graph(folder, nodes=9000, edges=20_000).ingest, parts=70, bands=3))
    result = Store(folder / "test.store").named("tiles")
    order = result.cold("order").load()
    return result, open_store(folder / "test.store")["tiles"].to_scipy()[order][:, order]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("width", [1, 16, 127, 300])
@pytest.mark.parametrize("side", ["in", "out"])
def test_aggregation_is_the_sparse_product(tiled, side, width, packed):
    """The buffer is too small for the hub, a third of the sources are absent, and half of the rows are wanted."""
    result, matrix = tiled
    rng, count, transfers = np.random.default_rng(0), matrix.shape[0], Transfers()
    x = np.float32(rng.standard_normal((count, width)) * (rng.random((count, width)) < 0.3))
    present, wanted = (
        np.flatnonzero(rng.random(count) < 0.67),
        (rng.random(count) < 0.5) | (np.diff(matrix.T.tocsr().indptr) > 999),
    )
    scaling = Scaling(*np.float32(rng.random((3, count))))
    slab = Slab(aligned_bytes(PAGE + most_record_bytes(count, width, packed)), np.full(count, -1), width, packed)
    cpu.encode(torch.from_numpy(x[present]), 0, width, packed, slab.memory[PAGE:])
    cpu.locate(slab, PAGE, present)

    tiles, outputs = Tiles(result, side, True, 500), []
    for block, (low, high) in enumerate(ranges(0, count, 500)):
        nodes = np.flatnonzero(wanted[low:high]) + low
        outputs.append(torch.ones(len(nodes), width + 2))
        strips, reads = tiles.fetch(block, range(3), aligned_bytes(8 * PAGE), transfers)
        wait_all(reads)
        for number, strip in enumerate(strips):
            cpu.aggregate(strip, nodes, slab, scaling, number == 0, outputs[-1], 1)
    transfers.close()

    operator = (matrix.T if side == "in" else matrix).tolil()
    operator.setdiag(scaling.loops)
    x[np.setdiff1d(np.arange(count), present)] = 0
    expected = scaling.target[:, None] * (operator.tocsr() @ (scaling.source[:, None] * x.astype(float)))
    np.testing.assert_allclose(torch.cat(outputs), 1 + np.pad(expected[wanted], [(0, 0), (1, 1)]), rtol=1e-4, atol=1e-3)


def mask(rate, key, names, width=257):
    out = torch.empty(len(names), width)
    cpu.activate(torch.ones_like(out), None, False, rate, key, np.int32(names), out)
    return out.numpy()


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_is_unbiased_and_independent(rate):
    names = np.arange(4000)
    drawn = mask(rate, stream(0, 1, 1), names)
    np.testing.assert_allclose(np.unique(drawn), [0, 1 / (1 - rate)], rtol=1e-6)
    sigma = (rate / (1 - rate)) ** 0.5
    assert abs(drawn.mean() - 1) < 4 * sigma / drawn.size**0.5
    assert abs(drawn.mean(0) - 1).max() < 5 * sigma / 4000**0.5
    assert abs(np.corrcoef(drawn.T) - np.eye(257)).max() < 6 / 4000**0.5
    others = [np.roll(drawn, 1, 0), *(mask(rate, stream(*key), names) for key in [(1, 1, 1), (0, 2, 1), (0, 1, 2)])]
    assert all(abs(np.corrcoef(drawn.ravel(), other.ravel())[0, 1]) < 4 / drawn.size**0.5 for other in others)
    np.testing.assert_array_equal(mask(rate, stream(0, 1, 1), [3999, 5], 20), drawn[[3999, 5], :20])


def test_activation_is_relu_of_the_biased_input_and_lets_nan_through():
    source, bias, out = torch.randn(5, 37), torch.randn(37), torch.empty(5, 37)
    source[2, 3] = torch.nan
    cpu.activate(source, bias, True, 0.0, 0, np.arange(5, dtype=np.int32), out)
    torch.testing.assert_close(out, (source + bias).relu(), equal_nan=True)
