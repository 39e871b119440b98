// Sparse features: rows of a CSR, whose entries from `first` on are in memory. blockIdx.y picks 32 of `width` columns.

KERNEL densify(const i64* offsets, i64 first, const int* columns, const float* values, const i64* nodes, i64 count,
               i64 width, float* out) {
    if (warp_number() >= count) return;
    const i64 node = nodes[warp_number()];
    out += warp_number() * width;
    for (i64 column = lane_number(); column < width; column += 32) out[column] = 0.0f;
    __syncwarp();
    for (i64 entry = offsets[node] - first + lane_number(); entry < offsets[node + 1] - first; entry += 32)
        out[columns[entry]] = values[entry];
}

HELPER float after_dropout(float value, double dropout, u64 row_key, int column) {
    return draw32(row_key, column) >= (u32)(dropout * 0x1p32) ? value * (float)(1 / (1 - dropout)) : 0.0f;
}

// A warp makes one row of `out`. Each lane reads one entry, and hands it to the others.
KERNEL sparse_product(const i64* offsets, i64 first, const int* columns, const float* values, const i64* nodes,
                      i64 count, double dropout, i64 key, const int* names, const float* weights, i64 width,
                      float* out) {
    if (warp_number() >= count) return;
    const i64 node = nodes[warp_number()], mine = 32 * (i64)blockIdx.y + lane_number(), end = offsets[node + 1] - first;
    const u64 own = draw64(key, names[node]);
    float sum = 0.0f;
    for (i64 done = offsets[node] - first; done < end; done += 32) {
        const i64 entry = least(done + lane_number(), end - 1);
        const int column = columns[entry];
        const float value = after_dropout(values[entry], dropout, own, column);
        for (int lane = 0; lane < least(32, end - done); ++lane) {
            const i64 row = __shfl_sync(ALL_LANES, column, lane);
            const float scale = __shfl_sync(ALL_LANES, value, lane);
            if (mine < width) sum += scale * weights[row * width + mine];
        }
    }
    if (mine < width) out[warp_number() * width + mine] = sum;
}

// A warp owns `share` rows of `out`, so it needs no atomics. Each lane searches one node's entries for those.
KERNEL sparse_gradient(const i64* offsets, i64 first, const int* columns, const float* values, const i64* nodes,
                       i64 count, double dropout, i64 key, const int* names, const float* gradient, i64 width,
                       float* out, i64 share) {
    const i64 low = warp_number() * share, mine = 32 * (i64)blockIdx.y + lane_number();
    for (i64 done = 0; done < count; done += 32) {
        const i64 node = nodes[least(done + lane_number(), count - 1)], end = offsets[node + 1] - first;
        i64 entry = done + lane_number() < count ? offsets[node] - first : end;
        for (i64 high = end; entry < high;) {
            const i64 middle = (entry + high) >> 1;
            if (columns[middle] < low) entry = middle + 1;
            else high = middle;
        }
        for (;; ++entry) {
            const bool found = entry < end && columns[entry] < low + share;
            u32 lanes = __ballot_sync(ALL_LANES, found);
            if (!lanes) break;
            const int column = found ? columns[entry] : 0;
            const float value = found ? after_dropout(values[entry], dropout, draw64(key, names[node]), column) : 0.0f;
            for (; lanes; lanes &= lanes - 1) {
                const int lane = __ffs(lanes) - 1;
                const i64 row = __shfl_sync(ALL_LANES, column, lane);
                const float scale = __shfl_sync(ALL_LANES, value, lane);
                if (mine < width) out[row * width + mine] += scale * gradient[(done + lane) * width + mine];
            }
        }
    }
}
