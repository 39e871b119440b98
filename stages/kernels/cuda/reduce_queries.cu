// Attention between queries and keys. It follows reduce.cu, and shares out rows, heads and hubs as `attend` does there.
//
// A warp queues up to 32 edges. Groups of eight lanes then lie across the columns to score them, which leaves each lane
// with the score of one edge. Lastly all lanes lie across the columns to add up the edges' rows.

enum Way { FORWARD, TO_TARGETS, TO_SOURCES };
constexpr int DOT_LANES = 8;

struct QueuedEdges {
    i64 word[32];
    int node[32];
    float weight[32];
};

// Return, for the lane's slot of the queue, Σ own·row over some columns; or with a vector, Σ vector·leaky(own + row).
HELPER float queued_dot(const QueuedEdges& queue, int count, const float* __restrict__ rows, const float* own,
                        const float* vector, float slope, int columns) {
    const int member = lane_number() % DOT_LANES, first = lane_number() - member;
    float parts[DOT_LANES] = {};
#pragma unroll 1
    for (int column = member; column < columns && first < count; column += DOT_LANES) {
        const float mine = own[column], factor = vector ? vector[column] : mine;
#pragma unroll
        for (int slot = 0; slot < DOT_LANES; ++slot) {
            float term = rows[queue.word[first + slot < count ? first + slot : first] + column];
            if (vector) term += mine, term = term > 0.0f ? term : term * slope;
            parts[slot] = fmaf(factor, term, parts[slot]);
        }
    }
    // In each round a lane hands half of its parts to another, and adds that one's to the rest.
#pragma unroll
    for (int round = 1; round <= 3; ++round) {
        const int half = DOT_LANES >> round;
#pragma unroll
        for (int slot = 0; slot < DOT_LANES / 2; ++slot) {
            if (slot >= half) continue;
            const float low = parts[slot], high = parts[slot + half];
            parts[slot] = (member & half ? high : low) + __shfl_xor_sync(ALL_LANES, member & half ? low : high, half);
        }
    }
    return parts[0];
}

// Shrink some sums, and add each queued row times its lane's weight. With `own`, the slope of leaky at own + row stands
// for the row.
HELPER void add_queued(QueuedEdges& queue, int count, float weight, const float* __restrict__ rows, const float* own,
                       float slope, int columns, float shrink, float* sums) {
    queue.weight[lane_number()] = weight;
    __syncwarp();
#pragma unroll 1
    for (int column = lane_number(); column < columns; column += 32) {
        const float mine = own ? own[column] : 0.0f;
        float sum = 0.0f;
#pragma unroll 4
        for (int slot = 0; slot < count; ++slot) {
            const float value = rows[queue.word[slot] + column];
            sum += queue.weight[slot] * (!own ? value : value + mine > 0.0f ? 1.0f : slope);
        }
        sums[column] = sums[column] * shrink + sum;
    }
    __syncwarp();
}

// See `outcrop.stages.kernels.device.QueryAttention`. `vector` is null for a dot product.
KERNEL attend_queries(i64 hubs, i64 chunk_shift, float* partials, const i64* spans, const void* columns,
                      i64 column_bytes, i64 first_column, const i64* nodes, i64 count, const i64* where,
                      const float* __restrict__ memory, i64 drop_loops, i64 loops, i64 way, i64 heads, i64 keys,
                      i64 values, i64 first_value, double scale, double slope, const float* vector, const float* own,
                      i64 own_stride, double dropout, i64 key, const int* names, const int* far_names, float* sums) {
    __shared__ QueuedEdges queues[WARPS];
    Share share;
    if (!share.take(hubs, spans, count, chunk_shift)) return;
    QueuedEdges& queue = queues[threadIdx.x >> 5];
    const Strip strip = {columns, column_bytes, first_column, where};
    const bool forward = way == FORWARD, transposed = way == TO_SOURCES;
    const int lane = lane_number(), head = blockIdx.y;
    const int key_size = (int)keys / (int)heads, size = (int)values / (int)heads;
    const int key_at = head * key_size, values_at = head * size, summed_at = (transposed ? (int)keys : 0) + values_at;
    const int stride = (int)(forward ? values + 2 * heads : keys + transposed * values);
    const int own_node = (int)nodes[share.row];
    const u32 threshold = (u32)(dropout * 0x1p32);
    const float survivor = 1.0f / (float)(1 - dropout);
    const float* far_values = memory + (transposed ? keys : first_value) + values_at;
    own += share.row * own_stride;
    sums = hubs ? partials + warp_number() * stride : sums + share.row * stride;
    float total = 0.0f, top = LOWEST;
    if (forward && !hubs) total = sums[values + head], top = sums[values + heads + head];
    for (int column = lane; hubs && !forward && column < key_size; column += 32) sums[key_at + column] = 0.0f;
    for (int column = lane; hubs && way != TO_TARGETS && column < size; column += 32) sums[summed_at + column] = 0.0f;

    for (i64 first = hubs ? 0 : -loops; first < share.count; first += 32) {
        i64 node = 0;
        const i64 word = find_source(strip, share, first + lane, own_node, drop_loops, node);
        const u32 present = __ballot_sync(ALL_LANES, word >= 0);
        if (!present) continue;
        const int queued = __popc(present), slot = __popc(present & lanes_before());
        if (word >= 0) queue.word[slot] = word, queue.node[slot] = (int)node;
        __syncwarp();
        // The product is rounded by itself, so that all three ways find the very same score.
        const float dot = queued_dot(queue, queued, memory + key_at, own + key_at, vector ? vector + key_at : nullptr,
                                     (float)slope, key_size);
        const float score = __fmul_rn(dot, (float)scale);
        float mask = 1.0f, shrink = 1.0f, weight = 0.0f;
        if (threshold && lane < queued) {
            const int a = far_names[queue.node[lane]], b = names[own_node];
            const u64 luck = draw64(key, transposed ? edge_name(b, a) : edge_name(a, b));
            mask = draw32(luck, (u32)head) >= threshold ? survivor : 0.0f;
        }
        if (forward) {
            shrink = raise_top(top, lane < queued ? score : top);
            if (lane < queued) weight = expf(score - top);
            total = total * shrink + warp_sum(weight);
        } else {
            const float* own_values = own + (transposed ? first_value : keys) + values_at;
            float change = queued_dot(queue, queued, far_values, own_values, nullptr, 0.0f, size);
            if (lane < queued) {
                const float* scalars = (transposed ? memory + queue.word[lane] : own) + keys + values + head;
                weight = expf(score - scalars[0]), change = (float)scale * weight * (mask * change - scalars[heads]);
            }
            add_queued(queue, queued, change, memory + key_at, vector ? own + key_at : nullptr, (float)slope, key_size,
                       1.0f, sums + key_at);
        }
        if (way != TO_TARGETS)
            add_queued(queue, queued, weight * mask, far_values, nullptr, 0.0f, size, shrink, sums + summed_at);
    }
    // Forward, a chunk is merged like an edge whose score is its top. Going back, the chunks' sums just add up.
    for (i64 first = 0; first < share.chunks; first += 32) {
        const int queued = (int)least(32, share.chunks - first);
        const i64 word = queue.word[lane] = (share.first_chunk + first + least(lane, queued - 1)) * stride;
        float shrink = 1.0f, weight = 1.0f;
        if (forward) {
            const float* scalars = partials + word + values + head;
            shrink = raise_top(top, scalars[heads]), weight = expf(scalars[heads] - top);
            total = total * shrink + warp_sum(lane < queued ? weight * scalars[0] : 0.0f);
        } else {
            add_queued(queue, queued, weight, partials + key_at, nullptr, 0.0f, key_size, shrink, sums + key_at);
        }
        if (way != TO_TARGETS)
            add_queued(queue, queued, weight, partials + summed_at, nullptr, 0.0f, size, shrink, sums + summed_at);
    }
    __syncwarp();  // every lane has read the scalars
    if (forward && lane == 0) sums[values + head] = total, sums[values + heads + head] = top;
}
