"""The CUDA source under NVRTC, and on the host where a GPU's limits are hard to reach."""

import cuda_on_host
import numpy as np
import pytest
from vast import FAR, vast

from outcrop.stages.kernels.cuda import kernel_source
from outcrop.stages.runtime.sampler.cuda.nvrtc import compile_cubin

CUPY_OPTIONS = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]


@pytest.mark.parametrize("folder", ["kernels/cuda", "bfs", "multiply"])
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
def test_nvrtc_compiles_every_kernel_with_no_warning_and_no_spill(capability, folder):
    text, names = (
        call(kernel_source.HERE.parents[1] / folder) for call in (kernel_source.source, kernel_source.kernel_names)
    )
    options = [*CUPY_OPTIONS, "-Xptxas=-warn-spills", "-Xptxas=-warn-lmem-usage"]
    binary, warnings = compile_cubin(text, capability, options)
    assert warnings == ""
    assert len(names) > (10 if folder == "kernels/cuda" else 1)
    assert all(f".text.{name}\0".encode() in binary for name in names)


def test_the_launcher_and_the_kernels_agree_on_threads_and_there_are_no_atomics():
    assert f"THREADS = {kernel_source.THREADS}," in kernel_source.source()
    assert "atomicAdd" not in kernel_source.source()


def launch(name, threads, *arguments, source=None, skipped=0):
    kernel = cuda_on_host.build(source or kernel_source.source())[name]
    packed = kernel.pack([value.ctypes.data if isinstance(value, np.ndarray) else value for value in arguments])
    kernel.run(
        (-(-threads // kernel_source.THREADS), 1),
        kernel_source.THREADS,
        packed,
        False,
        skipped // kernel_source.THREADS,
    )


def test_the_harness_shows_a_missing_barrier_and_a_divergent_shuffle():
    source = """
#define KERNEL extern "C" __global__ void
KERNEL rotate(long long barrier, int* out) {
    __shared__ int values[128];
    values[threadIdx.x] = out[threadIdx.x];
    if (barrier) __syncthreads();
    out[threadIdx.x] = __shfl_xor_sync(~0u, values[(threadIdx.x + 32) % 128], 1);
}
KERNEL diverge(int* out) { if (threadIdx.x % 2) out[0] = __shfl_sync(~0u, 1, 0); }
"""
    for barrier in (0, 1):
        values = np.arange(128, dtype=np.int32) + 1000 * barrier
        expected = np.roll(values, -32)[np.arange(128) ^ 1]
        launch("rotate", 128, barrier, values, source=source)
        assert (values == expected).all() == barrier
    with pytest.raises(AssertionError, match="did not meet"):
        launch("diverge", 128, values, source=source)


@pytest.mark.parametrize(("form", "width"), [(0, 7), (1, 8), (2, 40), (4, 6), (5, 40)])
def test_offsets_past_2_to_the_32(form, width):
    """Edges, a slab's words and a block's values all lie that far in. Node 1 is a hub, with an edge from 0 and 2."""
    x = np.float32(np.arange(3 * width).reshape(3, width) % 5)
    block, memory, where = vast(3 * FAR, np.float32).reshape(3, FAR), vast(FAR + 999, np.uint32), np.full(3, -1)
    block[:, :width], nodes, packed, half = x, np.arange(3), int(form in (2, 5)), int(form > 3)
    if packed:
        launch("pack_rows", 96, 0, block, FAR, 3, width, half, memory[FAR:])
        memory[FAR : FAR + 4] = memory[FAR : FAR + 4].cumsum()
        launch("pack_rows", 96, 1, block, FAR, 3, width, half, memory[FAR:])
    elif half:
        memory[FAR:].view(np.uint16)[: x.size] = x.ravel().view(np.uint32) >> 16
    else:
        memory[FAR:].view(np.float32)[: x.size] = x.ravel()
    launch("locate", 3, 0, 0, 0, 0, 3, memory, FAR, width >> half, packed, where)
    launch(
        "gather_rows",
        96,
        0,
        0,
        0,
        memory[FAR:],
        0 if packed else 4 >> half,
        half,
        width,
        nodes[::-1].copy(),
        3,
        block,
        FAR,
    )
    np.testing.assert_array_equal(block[:, :width], x[::-1])

    columns, spans, first_edge = vast(FAR + 999, np.uint32), np.empty((3, 2), np.int64), 2**34
    columns[FAR + 5 : FAR + 605], columns[FAR + 605] = np.arange(600) % 2 * 2, 1
    index = np.array([0, 3]), 1, np.array([0, 2**32, first_edge + FAR]), np.uint64([0b110]), np.uint32([0])
    launch("find_spans", 3, *index, np.uint32([5, 605, 606]), 2**32, first_edge, len(columns), nodes, 3, spans)
    np.testing.assert_array_equal(spans - FAR, [[5, 5], [5, 605], [605, 606]])
    sums, edges = vast((FAR >> 7) * width + 999, np.float32), (spans, nodes, 3, columns, 4, 0, 4, 0, 0, 0, 0, 0)
    warps = len(columns) >> 7
    launch(
        "aggregate",
        32 * warps,
        1,
        form,
        *edges,
        where,
        memory,
        width,
        0,
        0,
        7,
        sums,
        1,
        0,
        0,
        skipped=32 * (warps - 16),
    )
    launch("aggregate", 96, 0, form, *edges, where, memory, width, 0, 0, 7, sums, 1, block, FAR)
    np.testing.assert_array_equal(block[:, :width], [0 * x[0], 300 * (x[0] + x[2]), x[1]])


def test_a_gather_from_a_row_past_2_to_the_32_values():
    record, out = vast(FAR + 8, np.float32), np.zeros(8, np.float32)
    record[FAR:] = np.arange(8)
    launch("gather_rows", 32, 0, 0, 0, record, 4, 0, 8, np.array([FAR // 8]), 1, out, 8)
    np.testing.assert_array_equal(out, np.arange(8))


def test_attention_and_maximum_past_2_to_the_32():
    """Node 0 has edges from nodes 1 and 2. The edges and the rows, which are [x | a], lie that far in."""
    memory, columns = vast(FAR + 9, np.float32), vast(FAR + 2, np.uint32)
    memory[FAR:], columns[FAR:] = [1, 2, 0, 3, 8, 0, 5, 4, 0], [1, 2]
    edges = np.array([FAR, FAR + 2]), columns, 4, 0, np.array([0]), 1, (FAR + 3 * np.arange(3)) << 16, memory
    sums, greatest = np.float32([0, 0, 0, 0, -np.inf]), np.float32([-np.inf, -np.inf, 0, 0])
    launch("attend", 32, 0, 7, 0, *edges, 1, 1, 1, 2, 0, 0, np.float32([1]), 0.0, 0, 0, 0, sums)
    launch("maximize", 32, 0, 7, 0, *edges, 2, 0, greatest)
    np.testing.assert_array_equal([*sums, *greatest], [9, 14, 3, 3, 1, 5, 8, 0, 0])
    sums = np.float32([0, 0, 0, -9])  # the rows are now [k | x], and the query is 0
    given = 0, 0, 0, 1, 1, 2, 1, 1.0, 0.0, 0, np.float32([0]), 1, 0.0, 0, 0, 0
    launch("attend_queries", 32, 0, 7, 0, *edges, *given, sums)
    np.testing.assert_array_equal(sums, [12, 0, 2, 0])


def reduced(kernel, values, shift, state, *arguments):
    """Reduce a row whose edges start at 3 and come from each of `values`, or from an absent node where that is None."""
    count, absent = len(values), np.array([value is None for value in values])
    memory = np.float32([(number % 7, value or 0) for number, value in enumerate(values)])
    where = np.append(np.where(absent, -1, (2 * np.arange(count) + (kernel == "maximize")) << 16), -1)
    edges = np.array([3, 3 + count]), np.arange(-3, count).astype(np.uint32), 4, 0, np.array([count]), 1, where, memory
    out, chunks = np.float32(state), (3 + count) >> shift
    partials = np.full((chunks, len(out)), np.nan, np.float32)
    for hubs in (1, 0) if chunks else (0,):
        launch(kernel, 32 * (chunks if hubs else 1), hubs, shift, partials, *edges, *arguments, out)
    return out


@pytest.mark.parametrize("usual", [None, -np.inf, 0, -2])
@pytest.mark.parametrize("rare", [None, -np.inf, 0, 5, np.inf, np.nan])
def test_a_hubs_chunks_merge_to_what_one_warp_finds(usual, rare):
    """There are 39 chunks, of which most hold one value throughout. In attention the values are scores."""
    values = [rare if edge in (70, 71, 600, 1290) else usual for edge in range(1300)]
    for kernel, state, arguments in (
        ("maximize", [-np.inf, 0], (1, 0)),
        ("attend", [1, 1, 1, 1, -3], (1, 0, 1, 1, 1, 0, np.float32([0]), 0.0, 0, 0, 0)),
    ):
        split, whole = (reduced(kernel, values, shift, state, *arguments) for shift in (5, 20))
        np.testing.assert_allclose(split, whole, rtol=1e-5 * (kernel == "attend"))
