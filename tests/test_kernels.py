"""Every device's kernels against NumPy and SciPy. The simulated GPU runs the real CUDA source."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from graphs import awkward_graph, preprocessing, run_stages
from hypothesis import given, settings
from hypothesis import strategies as st

from outcrop.pipeline import open_store
from outcrop.pipeline.base.sizes import PAGE, ranges
from outcrop.pipeline.memory.transfers import wait_all
from outcrop.pipeline.store.store import Store
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.tiles import Tiles
from outcrop.stages.kernels.cpu.dense_products import multiply_dense
from outcrop.stages.kernels.device import Attention, QueryAttention, Scaling, Slab
from outcrop.stages.kernels.record_sizes import most_record_bytes
from outcrop.stages.kernels.reference import checks, inputs, pair_checks

WIDTHS = st.integers(1, 40) | st.sampled_from([47, 48, 64, 127, 128, 129, 132, 256, 300, 509])


@settings(max_examples=60)
@given(
    WIDTHS,
    st.sampled_from(["float32", "float16", "packed", "bfloat16", "packed bfloat16"]),
    st.integers(1, 200),
    st.integers(0, 20),
    st.data(),
)
def test_records_give_their_rows_back(device, width, form, count, low, data):
    checks.check_records(device, width, form, count, low, data.draw(st.sampled_from([0, 0.25, 1])))


@settings(max_examples=15)
@given(WIDTHS, st.sampled_from([0, 0.5]), st.sampled_from([1, 33, 120]), st.sampled_from([1, 40, 500]))
def test_sparse_features(device, width, rate, count, features):
    checks.check_sparse(device, width, rate, count, features)


@settings(max_examples=40)
@given(WIDTHS, st.booleans(), st.sampled_from([2, 70, 900]), st.sampled_from([0, 1, 4]), st.data())
def test_aggregation_with_empty_rows_hubs_and_any_width(device, width, packed, count, low, data):
    checks.check_aggregation(
        device,
        width,
        packed,
        count,
        low,
        data.draw(st.sampled_from([2, 4])),
        *data.draw(st.tuples(st.booleans(), st.booleans())),
    )


@settings(max_examples=25)
@given(WIDTHS, st.sampled_from([0, 0.05, 0.25, 1]), st.sampled_from([1, 256, 333, 700]), WIDTHS)
def test_products_on_the_way_back(device, width, density, count, other):
    checks.check_linear_backward(device, width, density, count, other)


@settings(max_examples=60)
@given(WIDTHS, WIDTHS | st.just(600), WIDTHS | st.just(530), st.tuples(*[st.booleans()] * 3))
def test_dense_products_of_any_shape_and_order(rows, depth, columns, choices):
    rng, (*transposed, add) = np.random.default_rng(rows), choices
    left, right, out = (
        np.float32(rng.integers(-4, 5, each)) for each in ((rows, depth), (depth, columns), (rows + 2, columns + 2))
    )
    left, right = (
        np.asfortranarray(each) if flip else each for each, flip in zip((left, right), transposed, strict=True)
    )
    wanted = out.copy()
    wanted[1:-1, 1:-1] = left @ right + add * out[1:-1, 1:-1]
    out[1:-1, 1:-1] += 0 if add else np.nan
    multiply_dense(left, right, out[1:-1, 1:-1], add)
    np.testing.assert_array_equal(out, wanted)


@settings(max_examples=25)
@given(WIDTHS, st.sampled_from([0, 0.1, 0.5, 0.999]), st.booleans(), st.integers(1, 700))
def test_row_wise_kernels(device, width, dropout, relu, count):
    checks.check_activation(device, width, dropout, relu, count)
    checks.check_sums(device, width, count)
    checks.check_loss(device, width, count)


@settings(max_examples=25)
@given(WIDTHS, st.integers(1, 5), st.booleans(), st.booleans(), st.sampled_from([0, 0.5]), st.sampled_from([2, 9, 200]))
def test_attention_and_maximum_in_pieces(device, width, heads, slopes, transposed, dropout, count):
    checks.check_attention(device, Attention(heads, heads * width, slopes, transposed), dropout, count)
    checks.check_maximum(device, width, count)


@settings(max_examples=30)
@given(WIDTHS, st.integers(1, 40), st.integers(1, 4), st.sampled_from([None, 0, 0.2, -2]), st.integers(0, 2), st.data())
def test_attention_by_queries_in_pieces(device, keys, values, heads, slope, way, data):
    shared, drops_loops, adds_loops, dropping = data.draw(st.tuples(*[st.booleans()] * 4))
    widths = heads * keys, heads * (keys if shared else values)
    attention = QueryAttention(heads, *widths, shared, slope, keys**-0.5, drops_loops, adds_loops, way)
    checks.check_query_attention(device, attention, 0.5 * dropping, data.draw(st.sampled_from([2, 9, 150])))


@settings(max_examples=20)
@given(WIDTHS, st.sampled_from([1, 2, 3, 8]), st.sampled_from([2, 70, 300]), st.booleans())
def test_codes_decode_and_aggregate(device, width, span, count, sliced):
    checks.check_codes(device, width, span, count, int(sliced and width > 8 * span))


def test_a_hub_longer_than_the_queue_streams(device):
    """On a GPU it spans many chunks, each of which has a warp."""
    checks.check_attention(device, Attention(2, 6, True, False), 0.5, 4500, spread=2)
    checks.check_attention(device, Attention(2, 70, False, False), 0, 1200)
    for back in (False, True):
        checks.check_attention(device, Attention(2, 6, True, back, loops=False), 0.5)
    checks.check_attention(device, Attention(2, 70, True, True), 0.5, 1200)
    checks.check_maximum(device, 3, 4500)
    for way, slope in enumerate((None, 0.2, None)):
        attention = QueryAttention(2, 4, 6, False, slope, adds_loops=True, way=way)
        checks.check_query_attention(device, attention, 0.5, 1200 if way else 4500, spread=2)


@pytest.mark.parametrize("features", ["", "+avx2,+fma"], ids=["no vectors", "AVX2"])
def test_the_vector_loops_on_other_cpus(tmp_path, features):
    """Only these modules are compiled again, which is far quicker than the whole device."""
    if features and not np._core._multiarray_umath.__cpu_features__.get("AVX2"):
        pytest.skip("this CPU has no AVX2")
    script = """
import numpy as np
from outcrop.stages.kernels.cpu import dense_products, records, sparse_activations
block = np.float32(np.arange(70 * 189).reshape(70, 189) % 5 // 3 * np.arange(189))
for half in (False, True):
    buffer, out = np.zeros(1 << 16, np.uint8), np.empty_like(block)
    records.pack(block, 0, 189, half, buffer)
    records.unpack(buffer, np.arange(70), out, 0, 189, half)
    assert (out == block).all()
dense, weight = np.float32(block[::-1] % 7), np.float32(np.arange(189**2).reshape(189, 189) % 4)
dense_products.multiply_dense(dense, weight.T, out, True)
assert (out == block + dense @ weight.T).all()
sparse_activations.linear_back(dense, block, weight, total := 0 * weight, passed := 0 * block, False)
print((total == dense.T @ block).all() and (passed == dense @ weight * (block != 0)).all())
"""
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "True\n"


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiled")
    run_stages(folder, preprocessing(awkward_graph(folder, nodes=9000, edges=20_000).ingest, parts=70, bands=3))
    result = Store(folder / "test.store").named("tiles")
    order = result.cold("order").load()
    return result, open_store(folder / "test.store")["tiles"].to_scipy()[order][:, order]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("width", [16, 127])
@pytest.mark.parametrize("side", ["in", "out"])
def test_aggregation_of_stored_tiles_is_the_sparse_product(device, tiled, side, width, packed):
    """The buffer is too small for the hub, a third of the sources are absent, and half of the rows are wanted."""
    result, matrix = tiled
    rng, count = np.random.default_rng(0), matrix.shape[0]
    x = np.float32(rng.standard_normal((count, width)) * (rng.random((count, width)) < 0.3))
    present, wanted = rng.random(count) < 0.67, (rng.random(count) < 0.5) | (np.diff(matrix.T.tocsr().indptr) > 999)
    scaling = Scaling(*np.float32(rng.random((3, count))))
    on_device = Scaling(*map(device.put, (scaling.source, scaling.target, scaling.loops)))
    memory = device.allocate(PAGE + most_record_bytes(count, width, packed))
    slab = Slab(memory, device.put(np.zeros(count, np.int64)), width, packed)
    device.encode(device.place(torch.from_numpy(x[present])), 0, width, packed, memory[PAGE:])
    device.locate(slab, [(PAGE, inputs.rows_of(device, present))])

    tiles, outputs = Tiles(result, side, True, 500), []
    tiles.index = tiles.index.moved(device.put)
    for block, (low, high) in enumerate(ranges(0, count, 500)):
        nodes = device.list_nodes(inputs.rows_of(device, wanted[:high], low))
        out = device.place(torch.ones(len(nodes), width + 2))
        strips, reads = tiles.fetch(block, range(3), device.allocate(8 * PAGE), device.transfers)
        wait_all(reads)
        for number, strip in enumerate(strips):
            device.aggregate(strip, nodes, slab, on_device, out, 1, loops=number == 0, add=True)
        outputs.append(out.cpu())

    operator = (matrix.T if side == "in" else matrix).tolil()
    operator.setdiag(scaling.loops)
    x[~present] = 0
    expected = scaling.target[:, None] * (operator.tocsr() @ (scaling.source[:, None] * x.astype(float)))
    np.testing.assert_allclose(torch.cat(outputs), 1 + np.pad(expected[wanted], [(0, 0), (1, 1)]), rtol=1e-4, atol=1e-3)


def mask(rate, key, names, width=257):
    return checks.dropout_mask(rate, key, np.array(names), width)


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


@settings(max_examples=12)
@given(
    st.integers(1, 70), st.booleans(), st.sampled_from([0, 1, 3]), st.booleans(), st.sampled_from([1, 256, 257, 1300])
)
def test_pairs_forward_and_backward(device, width, rectified, rows, relational, count):
    pair_checks.check_pairs(device, width, rectified and rows > 0, rows, relational and rows > 0, count)


@pytest.mark.parametrize(("negatives", "one_type", "tags"), [(1, True, 1), (2, False, 1), (5, True, 4), (20, True, 1)])
def test_negatives_are_drawn_as_from_a_list_of_all_non_edges(device, negatives, one_type, tags):
    pair_checks.check_draws(device, negatives, one_type, tags)
