"""Each of a device's kernels beside a plain reference. A check raises AssertionError if they differ.

`outcrop doctor` runs these on the device at hand, and the tests run them on every device with many more cases.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np
import torch
from scipy import sparse, special
from torch import Tensor

from outcrop.pipeline.base.sizes import PAGE
from outcrop.pipeline.memory.transfers import Buffer
from outcrop.stages.graph.codes import ProductCodes
from outcrop.stages.graph.facts import ENTRIES, code_bytes
from outcrop.stages.graph.jit.rng import draw32, draw64, edge_name
from outcrop.stages.graph.tiles import Strip
from outcrop.stages.kernels.device import (
    FORWARD,
    TO_SOURCES,
    TO_TARGETS,
    Attention,
    Codebook,
    Device,
    Dropout,
    Form,
    QueryAttention,
    Record,
    Scaling,
    Slab,
    SparseRows,
)
from outcrop.stages.kernels.record_sizes import most_record_bytes, packed_record_bytes
from outcrop.stages.kernels.reference.inputs import rows_of, strips_of
from outcrop.stages.kernels.reference.pair_checks import check_draws, check_pairs


def _place(device: Device, values: np.ndarray) -> Tensor:
    return device.place(torch.tensor(values, dtype=torch.float32))


def _assert_close(found: Tensor, expected: np.ndarray, tolerance: float = 1e-5) -> None:
    np.testing.assert_allclose(found.cpu().numpy(), expected, rtol=tolerance, atol=tolerance)


def _as_bfloat16(values: np.ndarray) -> np.ndarray:
    return torch.from_numpy(values).float().bfloat16().float().numpy()


def check_aggregation(
    device: Device,
    width: int,
    packed: bool,
    count: int = 900,
    low: int = 1,
    column_bytes: int = 2,
    loops: bool = True,
    half: bool = False,
) -> None:
    """Two hubs and many empty rows, of which half are wanted. A third of the sources are absent."""
    rng = np.random.default_rng(width)
    dense = rng.random((count, count)) * (rng.random((count, count)) < 8 / count) * (rng.random((count, 1)) < 0.7)
    present, wanted, hubs = rng.random(count) < 0.67, rng.random(count) < 0.5, [count // 3, count - 1]
    dense[hubs], wanted[hubs], present[hubs] = rng.random((2, count)), True, True
    x = rng.standard_normal((count, width)) * (rng.random((count, width)) < 0.3) * present[:, None]
    scales = rng.random((3, count), np.float32)

    memory = device.allocate(PAGE + most_record_bytes(count, width, packed, half))
    slab = Slab(memory, device.put(np.zeros(count, np.int64)), width, packed, half=half)
    device.encode(_place(device, x[present]), 0, width, packed, memory[PAGE:], half)
    x = _as_bfloat16(x) if half else x
    device.locate(slab, [(PAGE, rows_of(device, present))])
    scaling = Scaling(*map(device.put, (scales[0], scales[1], scales[2, : count * loops])))
    nodes = device.list_nodes(rows_of(device, wanted))
    out = _place(device, np.full((wanted.sum(), width + 2 * low), np.nan))
    strips = strips_of(device, sparse.csr_array(dense), [0, count // 7, count // 7, count // 2, count], 2, column_bytes)
    for number, strip in enumerate(strips):
        device.aggregate(strip, nodes, slab, scaling, out, low, loops=not number, add=number > 0)

    if loops:
        np.fill_diagonal(dense, scales[2])
    expected = scales[1, :, None] * (dense @ (scales[0, :, None] * x))
    _assert_close(out, np.pad(expected[wanted], [(0, 0), (low, low)], constant_values=np.nan), 1e-4)


def check_records(device: Device, width: int, form: Form, count: int = 200, low: int = 3, density: float = 0.3) -> None:
    """Some rows of a block go into a record, and others are asked of it."""
    rng, high, first = np.random.default_rng(width), low + width, count // 3
    x = rng.standard_normal((count, high + 2)) * 10.0 ** rng.integers(-7, 4, (count, 1))
    x = (x * (rng.random(x.shape) < density)).astype(np.float16 if form == "float16" else np.float32)
    x[-1, low] = 1 + 2**-8  # a tie in bfloat16
    stored, wanted = rng.random((2, count)) < 0.7
    stored[-1] = wanted[-1] = True
    values = x[first:][stored[first:]]
    if form == "float16":
        data = device.put(np.ascontiguousarray(values[:, low:high]).reshape(-1).view(np.uint8))
    else:
        packed, half = form.startswith("packed"), form.endswith("bfloat16")
        most, x = most_record_bytes(len(values), width, packed, half), _as_bfloat16(x) if half else x
        buffer = device.put(np.full(most + 64, 255, np.uint8))  # NaNs, which must not leak
        size = device.encode(_place(device, values), low, high, packed, buffer, half)
        np.testing.assert_array_less(size, most + 1)
        if packed:
            size = packed_record_bytes(int(device.get(buffer[4 * len(values) :][:4]).view(np.uint32)[0]))
        np.testing.assert_array_equal(device.get(buffer[size:]), 255)
        data = buffer[:size]
    expected = np.full((wanted[first:].sum(), high + 2), 7.0)
    out, nodes = _place(device, expected), device.list_nodes(rows_of(device, wanted, first))
    device.decode(record := Record(data, rows_of(device, stored, first), (low, high), form), nodes, out)
    expected[:, low:high] = (x * stored[:, None])[first:][wanted[first:], low:high]
    _assert_close(out, expected, 0)
    if form != "float16":  # a record of only the rows that are both has all that was found
        both, fewer = rows_of(device, stored & wanted, first), device.put(np.full(most, 255, np.uint8))
        size = device.select(record, device.list_nodes(both), fewer)
        device.decode(Record(fewer[:size], both, (low, high), form), nodes, out.fill_(7))
        _assert_close(out, expected, 0)


def check_sparse(device: Device, width: int, rate: float, count: int = 90, features: int = 150) -> None:
    """Half of the rows from some one on are wanted. One is full, and some are empty."""
    rng, low, key = np.random.default_rng(width), count // 4, 7
    x = rng.standard_normal((count, features)) * (
        rng.random((count, features)) < 0.1 * rng.integers(2, size=(count, 1))
    )
    wanted, names = rng.random(count) < 0.5, rng.permutation(count).astype(np.int32)
    x[-1], wanted[-1], wanted[:low] = 1 + np.arange(features) % 3, True, False
    matrix, nodes = sparse.csr_array(x), device.list_nodes(rows_of(device, wanted))
    first, arrays = int(matrix.indptr[low]), (matrix.indices.astype(np.int32), matrix.data.astype(np.float32))
    rows = SparseRows(
        device.put(matrix.indptr.astype(np.int64)), first, *(device.put(a[first:].view(np.uint8)) for a in arrays)
    )
    dense, out = (_place(device, np.full((wanted.sum(), each), np.nan)) for each in (features, width))
    device.decode(Record(rows.columns, rows_of(device, wanted), (0, features), "sparse", rows), nodes, dense)
    _assert_close(dense, x[wanted])

    dropout, dropped = Dropout(rate, key, device.put(names)), (x * dropout_mask(rate, key, names, features))[wanted]
    weights, gradient = rng.standard_normal((features, width)), rng.standard_normal((wanted.sum(), width))
    device.sparse_product(rows, nodes, dropout, placed := _place(device, weights), out)
    _assert_close(out, dropped @ weights, 1e-4)
    device.sparse_gradient(rows, nodes, dropout, _place(device, gradient), placed)
    _assert_close(placed, weights + dropped.T @ gradient, 1e-4)


def check_codes(device: Device, width: int, span: int, count: int = 300, first_word: int = 0) -> None:
    """Decode a block, and aggregate straight from the codes from `first_word` on, along counted edges with a hub."""
    rng = np.random.default_rng(width)
    codec = ProductCodes.of(span, rng.standard_normal((ENTRIES, width), np.float32))
    codes = rng.integers(256, size=(count, code_bytes(width, span)), dtype=np.uint8)
    codes[0] = 255  # as a float32, a NaN
    x, codebook, words = codec.decode(codes), Codebook.of(codec, device), codes.shape[1] // 4
    block, out = device.block(device.put(codes.reshape(-1)), count, words), _place(device, np.full(x.shape, np.nan))
    device.expand(block, codebook, out)
    _assert_close(out, x, 0)

    dense = rng.integers(1, 1 << 16, (count, count)) * (rng.random((count, count)) < 5 / count)
    dense[count // 2] = 1
    (low, part), rows = codebook.part(first_word, words), rows_of(device, np.ones(count, bool))
    slab = Slab(device.allocate(codes.nbytes), device.put(np.zeros(count, np.int64)), words - first_word, False, part)
    device.encode(block, first_word, words, False, slab.memory)
    device.locate(slab, [(0, rows)])
    scaling = Scaling(*map(device.put, (np.full(size, 2**-14, np.float32) for size in (count, 0, 0))))
    for strip in strips_of(device, sparse.csr_array(dense), [0, count // 3, count], 2, 2, np.uint16):
        device.aggregate(strip, device.list_nodes(rows), slab, scaling, out, low, loops=False, add=strip.band > 0)
    _assert_close(out, np.hstack([x[:, :low], dense @ x[:, low:] / 2**14]), 1e-4)


def dropout_mask(rate: float, key: int, names: np.ndarray, width: int) -> np.ndarray:
    """Return what dropout multiplies each value by."""
    own = draw64.py_func(key % (1 << 64), names[:, None])
    return (draw32.py_func(own, np.arange(width)) >= int(rate * 2**32)) * np.float32(1 / (1 - rate))


def edge_names(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.array([edge_name(*ends) for ends in zip(sources.tolist(), targets.tolist(), strict=True)], np.int64)


def _in_two_parts(device: Device, x: np.ndarray) -> tuple[np.ndarray, Buffer, Iterator[tuple[Strip, Slab, bool]]]:
    """Return edges with a hub and empty rows, the nodes, and calls that offer the even sources and then the odd."""
    rng, (count, width) = np.random.default_rng(x.shape), x.shape
    edges = (rng.random((count, count)) < 6 / count) & (rng.random((count, 1)) < 0.7)
    edges[count // 3] = True
    strips = strips_of(device, sparse.csr_array(edges), [0, count // 7, count], 2, 2)
    slab = Slab(device.allocate(PAGE + 4 * x.size), device.put(np.zeros(count, np.int64)), width, False)

    def calls() -> Iterator[tuple[Strip, Slab, bool]]:
        for present in (np.arange(count) % 2 == side for side in range(2)):
            device.encode(_place(device, x[present]), 0, width, False, slab.memory[PAGE:])
            device.locate(slab, [(PAGE, rows_of(device, present))])
            yield from ((strip, slab, not strip.band) for strip in strips)

    return edges, device.list_nodes(rows_of(device, np.ones(count, bool))), calls()


def check_attention(device: Device, attention: Attention, dropout: float, count: int = 150, spread: float = 40) -> None:
    """Forward, scores are far enough apart to overflow a plain exponential."""
    rng, heads, back = np.random.default_rng(attention.width), attention.heads, attention.transposed
    x, names = rng.standard_normal((count, heads, attention.width // heads)), rng.permutation(count).astype(np.int32)
    a, b, top, d = rng.standard_normal((4, count, heads), np.float32) * np.float32(1 if back else spread)
    edges, nodes, calls = _in_two_parts(device, np.hstack([x.reshape(count, -1), a, *[top, d] * back]))
    sums = _place(device, np.hstack([np.zeros((count, attention.sums_width - heads)), np.full(b.shape, -np.inf)]))
    far_names = names if attention.loops else names[::-1].copy()
    for strip, slab, first in calls:
        masks = Dropout(dropout, 7, device.put(names))
        device.attend(strip, nodes, slab, attention, _place(device, b), masks, device.put(far_names), sums, first=first)

    rows, sources = np.nonzero(edges | np.eye(count, dtype=bool) * attention.loops)
    (filled, starts), ends = np.unique(rows, return_index=True), (far_names[sources], names[rows])
    slope = np.where(a[sources] + b[rows] > 0, 1, 0.2)
    scores = (a[sources] + b[rows]) * slope
    most, expected = np.full(b.shape, -np.inf), np.zeros((count, attention.sums_width - heads))
    most[filled] = np.maximum.reduceat(scores, starts)
    weights = np.exp(scores - (top[sources] if back else most[rows]))
    kept = weights * dropout_mask(dropout, 7, edge_names(*ends[:: -1 if back else 1]), heads)
    weights *= d[sources] if back else 1
    terms = [(each[..., None] * x[sources]).reshape(len(rows), -1) for each in (kept, kept * slope)]
    expected[filled] = np.add.reduceat(np.hstack([*terms[: 1 + attention.slopes], weights, weights * slope]), starts)
    _assert_close(sums, np.hstack([expected, np.full(b.shape, -np.inf) if back else most]), 3e-4)


def check_query_attention(
    device: Device, attention: QueryAttention, dropout: float, count: int = 150, spread: float = 6
) -> None:
    """Forward, scores are far enough apart to overflow a plain exponential."""
    rng, heads, back = np.random.default_rng(attention.keys), attention.heads, attention.way != FORWARD
    q, k, a = (rng.standard_normal((rows, heads, attention.keys // heads), np.float32) for rows in (count, count, 1))
    x, g = rng.standard_normal((2, count, heads, attention.values // heads), np.float32)
    q, k = (each * np.float32(0.3 if back else spread) for each in (q, k))
    x, (top, d) = k if attention.shared else x, rng.standard_normal((2, count, heads), np.float32)
    names, far_names = (rng.permutation(count).astype(np.int32) for _ in range(2))
    far_names, transposed = names if attention.adds_loops else far_names, attention.way == TO_SOURCES

    def joined(*parts: np.ndarray) -> np.ndarray:
        return np.hstack([each.reshape(len(each), -1) for each in parts])

    far, own = (joined(k, *[x] * (not attention.shared)), joined(q, *[g, top, d] * back))[:: -1 if transposed else 1]
    edges, nodes, calls = _in_two_parts(device, far)
    expected = np.zeros((count, attention.sums_width))
    expected[:, -heads:] = 0 if back else np.finfo(np.float32).min
    sums, vector = _place(device, expected), None if attention.slope is None else _place(device, a.ravel())
    for strip, slab, first in calls:
        masks = Dropout(dropout, 7, device.put(names)), device.put(far_names)
        device.attend_queries(strip, nodes, slab, attention, vector, _place(device, own), *masks, sums, first=first)

    loops = np.eye(count, dtype=bool)
    rows, others = np.nonzero(np.hstack([edges & ~(loops & attention.drops_loops), loops & attention.adds_loops]))
    (filled, starts), others = np.unique(rows, return_index=True), others % count
    (u, v), ends = (each[:: -1 if transposed else 1] for each in ((others, rows), (far_names[others], names[rows])))
    pulls = q[v] if transposed else k[u]
    if attention.slope is not None:
        pulls = np.where(q[v] + k[u] > 0, 1, attention.slope)
    scores = attention.scale * (q[v].astype(float) * k[u] if vector is None else a * pulls * (q[v] + k[u])).sum(2)
    if not back:
        top = expected[:, -heads:]
        top[filled] = np.maximum.reduceat(scores, starts)
    weights, mask = np.exp(scores - top[v]), dropout_mask(dropout, 7, edge_names(*ends), heads)
    changes = (attention.scale * weights * (mask * (g[v] * x[u]).sum(2) - d[v]))[..., None] * pulls
    kept = (weights * mask)[..., None]
    terms = joined(*[(kept * x[u], weights), (changes,), (changes, kept * g[v])][attention.way])
    expected[filled, : terms.shape[1]] = np.add.reduceat(terms, starts)
    _assert_close(sums, expected, 1e-3)


def check_maximum(device: Device, width: int, count: int = 150) -> None:
    """Values are small whole numbers, so that there are ties."""
    x, shares, own = np.random.default_rng(width).integers(-2, 3, (3, count, width)).astype(np.float64)
    edges, nodes, calls = _in_two_parts(device, x)
    out = _place(device, np.hstack([np.full(x.shape, -np.inf), np.zeros(x.shape)]))
    for strip, slab, _ in calls:
        device.maximize(strip, nodes, slab, None, out)
    most = np.stack([x[row].max(0, initial=-np.inf) for row in edges])
    ties = np.stack([(x[row] == best).sum(0) for row, best in zip(edges, most, strict=True)])
    _assert_close(out, np.hstack([most, np.maximum(ties - 1, 0) * (most != 0)]), 0)

    edges, nodes, calls = _in_two_parts(device, np.hstack([shares, x]))
    out = _place(device, np.zeros(x.shape))
    for strip, slab, _ in calls:
        device.maximize(strip, nodes, slab, _place(device, own), out)
    _assert_close(out, np.stack([(shares * (x == mine))[row].sum(0) for row, mine in zip(edges, own, strict=True)]), 0)


def check_activation(device: Device, width: int, dropout: float, relu: bool = True, count: int = 70) -> None:
    """The result is the same bit for bit, and NaN goes through."""
    rng, key = np.random.default_rng(width), -0x123456789ABCDEF
    x, bias = rng.standard_normal((count, width), np.float32), rng.standard_normal(width, np.float32)
    x[0, 0] = np.nan
    names, wanted = rng.integers(2**31, size=2 * count, dtype=np.int32), np.arange(2 * count) % 2 == 1
    out, nodes = _place(device, np.full(x.shape, 7)), device.list_nodes(rows_of(device, wanted))
    device.activate(_place(device, x), _place(device, bias), relu, Dropout(dropout, key, device.put(names)), nodes, out)
    mask = dropout_mask(dropout, key, names[wanted], width)
    expected = np.where(mask, np.maximum(x + bias, 0 if relu else -np.inf) * mask, 0)
    _assert_close(out, expected, 0)

    gradient, back = rng.standard_normal(x.shape, np.float32), _place(device, np.full(x.shape, 7))
    device.mask_gradient(_place(device, gradient), out, 1.25, back)
    _assert_close(back, gradient * np.float32(1.25) * (expected != 0), 0)


def check_sums(device: Device, width: int, count: int = 700) -> None:
    """The sum of rows, dots by head, and torch's product, which would miss by far more if it ran in TF32."""
    x = np.random.default_rng(width).standard_normal((count, width), np.float32) / count**0.5
    block, out, product = _place(device, x), _place(device, np.ones(width)), _place(device, np.zeros((width, width)))
    device.sum_rows(block, out)
    _assert_close(out, 1 + x.sum(0, np.float64))
    _assert_close(product.addmm_(block.T, block), x.T.astype(np.float64) @ x, 5e-6)
    channels, heads = max(1, width // 3), min(2, width - 1)
    for right in (x[::-1].copy(), x[:1]) if heads else ():
        dots = _place(device, np.zeros((count, heads + 1)))
        device.dot_by_head(block, 1, _place(device, right), channels, dots[:, :heads])
        terms = (x[:, 1:] * right[:, :-1])[:, : heads * channels].reshape(count, heads, channels)
        _assert_close(dots, np.pad(terms.sum(2, np.float64), [(0, 0), (0, 1)]), 1e-4)


def check_linear_backward(device: Device, width: int, density: float, count: int = 333, other: int = 37) -> None:
    """One block has this share of non-zeros, and is first a gradient and then a product's input."""
    rng = np.random.default_rng(width)
    masked = rng.standard_normal((count, other)) * (rng.random((count, other)) < density)
    dense, weight = rng.standard_normal((count, width)), rng.standard_normal((width, other))
    blocks = [_place(device, each) for each in (dense, masked, weight)]
    change = _place(device, weight.T.copy())
    device.weight_gradient(blocks[1], blocks[0], change)
    _assert_close(change, weight.T + masked.T @ dense, 1e-4)
    wider = _place(device, np.full((count, width + 3), np.nan))
    for times in (1, 2):
        device.product(blocks[1], blocks[2].T, wider[:, :width], add=times > 1)
        _assert_close(wider, np.pad(times * masked @ weight.T, [(0, 0), (0, 3)], constant_values=np.nan), 2e-4)
    change, out = _place(device, weight), _place(device, masked * np.nan)
    for times in (1, 2):
        device.linear_back(blocks[0], blocks[1], blocks[2], change, out, add=times > 1)
        _assert_close(change, weight + times * dense.T @ masked, 1e-4)
        _assert_close(out * (blocks[1] != 0), times * dense @ weight * (masked != 0), 2e-4)


def check_loss(device: Device, width: int, count: int = 90) -> None:
    """Logits are whole numbers, so that there are ties, and some would overflow a plain exponential."""
    rng = np.random.default_rng(width)
    x = rng.integers(3, size=(count, width)) * 10.0 ** rng.integers(3, size=(count, 1))
    wanted = np.arange(count + 5) >= 5
    labels = np.where(rng.random(count) < 0.5, x.argmax(1), rng.integers(width, size=count))
    known = device.put(np.pad(labels, (5, 0)).astype(np.int32)), device.list_nodes(rows_of(device, wanted))
    gradient, hot = _place(device, np.full(x.shape, np.nan)), np.eye(width)[labels]
    loss = device.cross_entropy(_place(device, x), *known, 0.5, gradient)
    np.testing.assert_allclose(float(loss), -0.5 * (special.log_softmax(x, 1) * hot).sum(), rtol=1e-5)
    _assert_close(gradient, 0.5 * (special.softmax(x, 1) - hot))
    np.testing.assert_equal(float(device.count_correct(_place(device, x), *known)), (x.argmax(1) == labels).sum())
    for x[-1, -1] in (np.nan, np.inf):
        np.testing.assert_equal(float(device.count_correct(_place(device, x), *known)), np.nan)


CHECKS: dict[str, list[Callable[[Device], None]]] = {
    "aggregation": [partial(check_aggregation, width=width, packed=False, low=4) for width in (7, 47, 16, 256)],
    "packed aggregation": [partial(check_aggregation, width=width, packed=True, column_bytes=4) for width in (21, 300)],
    "attention": [
        partial(check_attention, attention=Attention(3, width, True, back), dropout=0.3, count=count)
        for width, count in ((141, 150), (6, 900))
        for back in (False, True)
    ],
    "attention by queries": [
        partial(check_query_attention, attention=replace(attention, way=way), dropout=0.3, count=count)
        for attention, count in ((QueryAttention(3, 141, 141, True, 0.2), 150), (QueryAttention(2, 4, 6, False), 900))
        for way in (FORWARD, TO_TARGETS, TO_SOURCES)
    ],
    "maximum": [partial(check_maximum, width=75), partial(check_maximum, width=5, count=900)],
    "records": [partial(check_records, width=75, form=form) for form in get_args(Form) if form != "sparse"],
    "bfloat16 aggregation": [partial(check_aggregation, width=299, packed=each, half=True) for each in (False, True)],
    "products that skip zeros": [partial(check_linear_backward, width=299, density=density) for density in (0.2, 1)],
    "sparse features": [partial(check_sparse, width=47, rate=rate) for rate in (0, 0.3)],
    "codes": [
        partial(check_codes, width=width, span=span, first_word=1) for width, span in ((75, 2), (40, 1), (98, 3))
    ],
    "bias, ReLU and dropout": [partial(check_activation, width=75, dropout=dropout) for dropout in (0, 0.3)],
    "sums and products": [partial(check_sums, width=136)],
    "pairs": [
        partial(check_pairs, width=37, rectified=rectified, rows=rows, relational=relational)
        for rectified, rows, relational in ((False, 0, False), (False, 3, True), (True, 2, False))
    ],
    "negatives": [partial(check_draws, negatives=3, one_type=True, tags=4)],
    "loss and accuracy": [partial(check_loss, width=width) for width in (7, 75)],
}
