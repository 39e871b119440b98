// Rows of a sparse product; see accumulating.py. A warp makes one row, adding its terms in the CPU's order.
//
// Each row has a table of (key, sum) to itself, from `places[row]` on. One with a slot for every node is dense. Any other
// is a hash table that is at most half full, and is sorted afterwards.

constexpr u64 EMPTY = ~0ull;

// Leave each row's entries at the front of its keys, as column << 32 | the bits of the weight, and count them.
KERNEL multiply_rows(const i64* offsets, const int* columns, const float* weights, i64 count, const i64* right_offsets,
                     const i64* right_starts, const int* right_columns, const float* right_weights, i64 nodes,
                     const i64* places, u64* keys, double* sums, int* lengths) {
    const i64 row = warp_number();
    if (row >= count) return;
    const i64 size = places[row + 1] - places[row];
    keys += places[row], sums += places[row];
    for (i64 slot = lane_number(); slot < size; slot += 32) keys[slot] = EMPTY, sums[slot] = 0.0;
    for (i64 at = offsets[row]; at < offsets[row + 1]; ++at) {
        __syncwarp();
        const double scale = weights ? weights[at] : 1.0f;
        const i64 low = right_starts[columns[at]], high = low + right_offsets[columns[at] + 1] - right_offsets[columns[at]];
        for (i64 entry = low + lane_number(); entry < high; entry += 32) {
            const u64 column = right_columns[entry];
            if (entry > low && right_columns[entry - 1] == column) continue;  // repeats lie together, and share a lane
            i64 slot = size == nodes ? column : (u32)(column * 0x9E3779B9u) * (u64)size >> 32;
            while (size != nodes) {
                const u64 found = atomicCAS(keys + slot, EMPTY, column);
                if (found == EMPTY || found == column) break;
                slot = slot + 1 == size ? 0 : slot + 1;
            }
            for (i64 each = entry; each < high && right_columns[each] == column; ++each)
                sums[slot] += scale * (right_weights ? right_weights[each] : 1.0f);
        }
    }
    __syncwarp();
    i64 filled = 0;
    for (i64 done = 0; done < size; done += 32) {
        const i64 slot = least(done + lane_number(), size - 1);
        const u64 column = size == nodes ? slot : keys[slot];
        const float weight = done + lane_number() < size ? (float)sums[slot] : 0.0f;
        const u32 kept = __ballot_sync(ALL_LANES, weight != 0.0f);
        __syncwarp();
        if (weight != 0.0f) keys[filled + __popc(kept & lanes_before())] = column << 32 | __float_as_uint(weight);
        filled += __popc(kept);
    }
    if (size != nodes) sort_in_warp(keys, filled);
    if (!lane_number()) lengths[row] = filled;
}

KERNEL join_rows(const i64* places, const u64* keys, const i64* offsets, i64 count, int* columns, u32* weights) {
    const i64 row = warp_number();
    if (row >= count) return;
    for (i64 at = offsets[row] + lane_number(); at < offsets[row + 1]; at += 32) {
        const u64 entry = keys[places[row] + at - offsets[row]];
        columns[at] = entry >> 32, weights[at] = (u32)entry;
    }
}
