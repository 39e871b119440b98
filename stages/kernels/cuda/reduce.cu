// Attention and the maximum over neighbours, straight from a strip of BCSR tiles, with no atomics.
//
// A warp takes one output row, and one head or 32 columns (blockIdx.y). As in aggregate.cu, each lane first resolves one
// of 32 edges into a queue in shared memory, and then the lanes lie across the columns. Results are running ones.
//
// Hubs are split as they are there. With `hubs`, warp c reduces chunk c to row c of `partials`, if the chunk lies wholly
// in one row. Without, a row's warp takes the edges on either side of its chunks, and then merges their results.

constexpr float LEAK = 0.2f, LOWEST = -0x1.fffffep127f;

HELPER float minus_infinity() { return __int_as_float((int)0xFF800000u); }

// What a warp does for its row: `count` edges from `begin` on, which skip `skipped` at `gap`, and some whole chunks.
struct Share {
    i64 row, begin, count, gap, skipped, first_chunk, chunks;

    // Return whether this warp has a row.
    HELPER bool take(bool hubs, const i64* spans, i64 rows, i64 chunk_shift) {
        row = warp_number(), skipped = first_chunk = chunks = 0;
        if (hubs) {
            gap = begin = row << chunk_shift, count = 1ll << chunk_shift;
            row = last_at_most(spans, 2, rows, begin);
            return spans[2 * row] <= begin && begin + count <= spans[2 * row + 1];
        }
        if (row >= rows) return false;
        begin = spans[2 * row], first_chunk = (begin + (1ll << chunk_shift) - 1) >> chunk_shift;
        chunks = greatest((spans[2 * row + 1] >> chunk_shift) - first_chunk, 0);
        gap = first_chunk << chunk_shift, skipped = chunks << chunk_shift;
        count = spans[2 * row + 1] - begin - skipped;
        return true;
    }
};

struct Strip {
    const void* columns;
    i64 column_bytes, first_column;
    const i64* where;
};

// Return the first word of the source row of a share's edge, or -1. The edge before its first is the row's loop.
HELPER i64 find_source(const Strip& strip, const Share& share, i64 index, i64 own, bool drop_loops, i64& node) {
    if (index >= share.count) return -1;
    const i64 edge = share.begin + index + (share.begin + index >= share.gap ? share.skipped : 0);
    node = index < 0 ? own : column_at(strip.columns, strip.column_bytes, strip.first_column, edge);
    return index >= 0 && drop_loops && node == own ? -1 : strip.where[node] >> 16;
}

HELPER float warp_sum(float value) {
    for (int apart = 1; apart < 32; apart *= 2) value += __shfl_xor_sync(ALL_LANES, value, apart);
    return value;
}

// Raise `top` to the greatest of the lanes' scores, and return what the sums so far must be multiplied by.
HELPER float raise_top(float& top, float score) {
    float most = fmaxf(score, top);
    for (int apart = 1; apart < 32; apart *= 2) most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, apart));
    const float shrink = expf(top - most);
    top = most;
    return shrink;
}

struct Weighted {
    i64 word[32];
    float plain[32], sloped[32];
};

// Shrink a head's columns of both sums, and add the queued rows. The second sum reads `apart` words further on.
HELPER void add_weighted(const Weighted& queue, int count, const float* __restrict__ rows, i64 apart, int each,
                         i64 width, bool slopes, float shrink, float* sums) {
    __syncwarp();
    for (int column = blockIdx.y * each + lane_number(); column < (blockIdx.y + 1) * each; column += 32) {
        float plain = 0.0f, sloped = 0.0f;
#pragma unroll 4
        for (int slot = 0; slot < count; ++slot) {
            const float* value = rows + queue.word[slot] + column;
            plain += queue.plain[slot] * value[0], sloped += queue.sloped[slot] * value[apart];
        }
        sums[column] = sums[column] * shrink + plain;
        if (slopes) sums[width + column] = sums[width + column] * shrink + sloped;
    }
    __syncwarp();
}

// See `outcrop.stages.kernels.device.Attention`.
KERNEL attend(i64 hubs, i64 chunk_shift, float* partials, const i64* spans, const void* columns, i64 column_bytes,
              i64 first_column, const i64* nodes, i64 count, const i64* where, const float* __restrict__ memory,
              i64 drop_loops, i64 loops, i64 heads, i64 width, i64 slopes, i64 transposed, const float* own,
              double dropout, i64 key, const int* names, const int* far_names, float* sums) {
    __shared__ Weighted queues[WARPS];
    Share share;
    if (!share.take(hubs, spans, count, chunk_shift)) return;
    Weighted& queue = queues[threadIdx.x >> 5];
    const Strip strip = {columns, column_bytes, first_column, where};
    const i64 row = share.row, head = blockIdx.y, vectors = width * (1 + slopes), stride = vectors + 3 * heads;
    const int each = (int)(width / heads);
    const u32 threshold = (u32)(dropout * 0x1p32);
    const float scale = (float)(1 / (1 - dropout)), mine = own[row * heads + head];
    sums = hubs ? partials + warp_number() * stride : sums + row * stride;
    float* scalars = sums + vectors + head;
    // A chunk's top starts finite, so that a score of minus infinity weighs nothing there, as it does later in a row.
    float total = 0.0f, tilted = 0.0f, top = LOWEST;
    if (!hubs) total = scalars[0], tilted = scalars[heads], top = scalars[2 * heads];
    for (i64 column = head * each + lane_number(); hubs && column < (head + 1) * each; column += 32)
        sums[column] = sums[slopes * width + column] = 0.0f;

    for (i64 first = hubs ? 0 : -loops; first < share.count; first += 32) {
        i64 node = 0;
        const i64 word = find_source(strip, share, first + lane_number(), nodes[row], drop_loops, node);
        const u32 present = __ballot_sync(ALL_LANES, word >= 0);
        if (!present) continue;
        const float* far = memory + (word < 0 ? 0 : word) + width + head;
        float score = word < 0 ? top : far[0] + mine;
        const float slope = word < 0 || score > 0.0f ? 1.0f : LEAK;
        score *= slope;
        const float shrink = transposed ? 1.0f : raise_top(top, score);
        float counted = 0.0f;
        if (word >= 0) {
            float weight = expf(score - (transposed ? far[heads] : top));
            counted = transposed ? weight * far[2 * heads] : weight;
            if (threshold) {
                const int a = far_names[node], b = names[nodes[row]];
                const u64 luck = draw64(key, transposed ? edge_name(b, a) : edge_name(a, b));
                weight = draw32(luck, (u32)head) >= threshold ? weight * scale : 0.0f;
            }
            const int slot = __popc(present & lanes_before());
            queue.word[slot] = word, queue.plain[slot] = weight, queue.sloped[slot] = weight * slope;
        }
        total = total * shrink + warp_sum(counted), tilted = tilted * shrink + warp_sum(counted * slope);
        add_weighted(queue, __popc(present), memory, 0, each, width, slopes, shrink, sums);
    }
    // A chunk is merged like an edge whose score is its top. On the way forward, a total of zero shows that it is empty.
    for (i64 first = 0; first < share.chunks; first += 32) {
        const i64 word = (share.first_chunk + least(first + lane_number(), share.chunks - 1)) * stride;
        const float* far = partials + word + vectors + head;
        const bool counts = first + lane_number() < share.chunks && (transposed || far[0] != 0.0f);
        const u32 present = __ballot_sync(ALL_LANES, counts);
        if (!present) continue;
        const float shrink = transposed ? 1.0f : raise_top(top, counts ? far[2 * heads] : top);
        const float weight = transposed ? 1.0f : expf(far[2 * heads] - top);
        if (counts) {
            const int slot = __popc(present & lanes_before());
            queue.word[slot] = word, queue.plain[slot] = queue.sloped[slot] = weight;
        }
        total = total * shrink + warp_sum(counts ? weight * far[0] : 0.0f);
        tilted = tilted * shrink + warp_sum(counts ? weight * far[heads] : 0.0f);
        add_weighted(queue, __popc(present), partials, slopes * width, each, width, slopes, shrink, sums);
    }
    __syncwarp();  // every lane has read the scalars
    if (lane_number() == 0) scalars[0] = total, scalars[heads] = tilted, scalars[2 * heads] = top;
}

// See `outcrop.stages.kernels.device.Device.maximize`. `own` is null on the way forward.
KERNEL maximize(i64 hubs, i64 chunk_shift, float* partials, const i64* spans, const void* columns, i64 column_bytes,
                i64 first_column, const i64* nodes, i64 count, const i64* where, const float* __restrict__ memory,
                i64 width, const float* own, float* out) {
    __shared__ i64 queues[WARPS][32];
    Share share;
    if (!share.take(hubs, spans, count, chunk_shift)) return;
    i64* queue = queues[threadIdx.x >> 5];
    const Strip strip = {columns, column_bytes, first_column, where};
    const i64 row = share.row, column = 32 * (i64)blockIdx.y + lane_number(), stride = own ? width : 2 * width;
    const i64 counted = own ? column : width + column;
    out = hubs ? partials + warp_number() * stride : out + row * stride;
    float most = minus_infinity(), sum = 0.0f;  // of the ties, or of the shares
    if (column < width && own) most = own[row * width + column];
    if (column < width && !hubs) most = own ? most : out[column], sum = out[counted];

    for (i64 first = 0; first < share.count; first += 32) {
        i64 node = 0;
        const i64 word = find_source(strip, share, first + lane_number(), nodes[row], false, node);
        const u32 present = __ballot_sync(ALL_LANES, word >= 0);
        if (word >= 0) queue[__popc(present & lanes_before())] = word;
        __syncwarp();
#pragma unroll 4
        for (int slot = 0; slot < (column < width ? __popc(present) : 0); ++slot) {
            const float value = memory[queue[slot] + column];
            if (own) sum += memory[queue[slot] + width + column] == most ? value : 0.0f;
            else if (value > most || value != value) most = value, sum = 0.0f;
            else sum += value == most && value != 0.0f;
        }
        __syncwarp();
    }
    if (column >= width) return;
#pragma unroll 4
    for (i64 chunk = share.first_chunk; chunk < share.first_chunk + share.chunks; ++chunk) {
        const float value = partials[chunk * stride + column], more = partials[chunk * stride + counted];
        if (own) sum += more;
        else if (value > most || value != value) most = value, sum = more;
        else if (value == most && value != 0.0f) sum += more + (value != minus_infinity());  // where a chunk starts
    }
    if (!own) out[column] = most;
    out[counted] = sum;
}
