// Attention and the maximum over neighbours, straight from a strip of BCSR tiles, with no atomics.
//
// A warp takes one output row, and one head or 32 columns (blockIdx.y). As in aggregate.cu, each lane first resolves one
// of 32 edges into a queue in shared memory, and then the lanes lie across the columns. Results are running ones.

constexpr float LEAK = 0.2f;

struct Strip {
    const i64* spans;
    const void* columns;
    i64 column_bytes, first_column;
    const i64* where;
};

// Return the first word of the source row of this lane's edge, or -1. The edge before a row's first is its loop.
HELPER i64 find_source(const Strip& strip, i64 row, i64 edge, i64 own, bool drop_loops, i64& node) {
    if (edge >= strip.spans[2 * row + 1]) return -1;
    const bool is_loop = edge < strip.spans[2 * row];
    node = is_loop ? own : column_at(strip.columns, strip.column_bytes, strip.first_column, edge);
    return !is_loop && drop_loops && node == own ? -1 : strip.where[node] >> 16;
}

HELPER float warp_sum(float value) {
    for (int apart = 1; apart < 32; apart *= 2) value += __shfl_xor_sync(ALL_LANES, value, apart);
    return value;
}

// See `outcrop.stages.graph.device.Attention`.
KERNEL attend(const i64* spans, const void* columns, i64 column_bytes, i64 first_column, const i64* nodes, i64 count,
              const i64* where, const float* __restrict__ memory, i64 loops, i64 heads, i64 width, i64 slopes,
              i64 transposed, const float* own, double dropout, i64 key, const int* names, float* sums) {
    __shared__ struct { i64 word[32]; float plain[32], sloped[32]; } queues[WARPS];
    const i64 row = warp_number(), head = blockIdx.y, each = width / heads;
    if (row >= count) return;
    auto& queue = queues[threadIdx.x >> 5];
    const Strip strip = {spans, columns, column_bytes, first_column, where};
    const u32 threshold = (u32)(dropout * 0x1p32);
    const float scale = (float)(1 / (1 - dropout)), mine = own[row * heads + head];
    sums += row * (width * (1 + slopes) + 3 * heads);
    float* scalars = sums + width * (1 + slopes) + head;
    float total = scalars[0], tilted = scalars[heads], top = scalars[2 * heads];

    for (i64 first = spans[2 * row] - loops; first < spans[2 * row + 1]; first += 32) {
        i64 node = 0;
        const i64 word = find_source(strip, row, first + lane_number(), nodes[row], true, node);
        const u32 present = __ballot_sync(ALL_LANES, word >= 0);
        if (!present) continue;
        const float* far = memory + (word < 0 ? 0 : word) + width + head;
        float score = word < 0 ? top : far[0] + mine, shrink = 1.0f;
        const float slope = word < 0 || score > 0.0f ? 1.0f : LEAK;
        score *= slope;
        if (!transposed) {
            float most = fmaxf(score, top);
            for (int apart = 1; apart < 32; apart *= 2) most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, apart));
            shrink = expf(top - most), top = most;
        }
        float counted = 0.0f;
        if (word >= 0) {
            float weight = expf(score - (transposed ? far[heads] : top));
            counted = transposed ? weight * far[2 * heads] : weight;
            if (threshold) {
                const int a = names[node], b = names[nodes[row]];
                const u64 luck = draw64(key, transposed ? edge_name(b, a) : edge_name(a, b));
                weight = draw32(luck, (u32)head) >= threshold ? weight * scale : 0.0f;
            }
            const int slot = __popc(present & lanes_before());
            queue.word[slot] = word, queue.plain[slot] = weight, queue.sloped[slot] = weight * slope;
        }
        total = total * shrink + warp_sum(counted), tilted = tilted * shrink + warp_sum(counted * slope);
        __syncwarp();
        for (i64 column = head * each + lane_number(); column < (head + 1) * each; column += 32) {
            float plain = 0.0f, sloped = 0.0f;
#pragma unroll 4
            for (int slot = 0; slot < __popc(present); ++slot) {
                const float value = memory[queue.word[slot] + column];
                plain += queue.plain[slot] * value, sloped += queue.sloped[slot] * value;
            }
            sums[column] = sums[column] * shrink + plain;
            if (slopes) sums[width + column] = sums[width + column] * shrink + sloped;
        }
        __syncwarp();
    }
    __syncwarp();  // every lane has read the scalars
    if (lane_number() == 0) scalars[0] = total, scalars[heads] = tilted, scalars[2 * heads] = top;
}

// See `outcrop.stages.graph.device.Device.maximize`. `own` is null on the way forward.
KERNEL maximize(const i64* spans, const void* columns, i64 column_bytes, i64 first_column, const i64* nodes, i64 count,
                const i64* where, const float* __restrict__ memory, i64 width, const float* own, float* out) {
    __shared__ i64 queues[WARPS][32];
    const i64 row = warp_number(), column = 32 * (i64)blockIdx.y + lane_number();
    if (row >= count) return;
    i64* queue = queues[threadIdx.x >> 5];
    const Strip strip = {spans, columns, column_bytes, first_column, where};
    out += row * (own ? width : 2 * width);
    float greatest = 0.0f, sum = 0.0f;  // of the ties, or of the shares
    if (column < width) greatest = own ? own[row * width + column] : out[column], sum = out[own ? column : width + column];

    for (i64 first = spans[2 * row]; first < spans[2 * row + 1]; first += 32) {
        i64 node = 0;
        const i64 word = find_source(strip, row, first + lane_number(), nodes[row], false, node);
        const u32 present = __ballot_sync(ALL_LANES, word >= 0);
        if (word >= 0) queue[__popc(present & lanes_before())] = word;
        __syncwarp();
#pragma unroll 4
        for (int slot = 0; slot < (column < width ? __popc(present) : 0); ++slot) {
            const float value = memory[queue[slot] + column];
            if (own) sum += memory[queue[slot] + width + column] == greatest ? value : 0.0f;
            else if (value > greatest || value != value) greatest = value, sum = 0.0f;
            else sum += value == greatest && value != 0.0f;
        }
        __syncwarp();
    }
    if (column >= width) return;
    if (own) out[column] = sum;
    else out[column] = greatest, out[width + column] = sum;
}
