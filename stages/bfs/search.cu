// Breadth-first search on a strip of tiles; see levels.py. A thread stands for one node of [low, high).

constexpr int NONE = 0x7FFFFFFF;

HELPER bool is_visited(const u32* visited, i64 node) { return visited[node >> 5] >> (node & 31) & 1; }

// The lanes whose nodes are on the frontier take turns to share their edges among the warp.
KERNEL push(const i64* bounds, i64 parts, const i64* directory, const u64* bits, const u32* rank, const u32* starts,
            i64 first_slot, i64 first_edge, i64 edges, const void* columns, i64 column_bytes, i64 first_column, i64 low,
            i64 high, const u32* visited, int* parents, const int* levels, i64 level) {
    const StripIndex strip = {bounds, parts, directory, bits, rank, starts, first_slot, first_edge, edges};
    const i64 node = low + thread_number();
    i64 begin = 0, end = 0;
    if (node < high && levels[node] == level) strip.find(node, begin, end);
    for (u32 lanes = __ballot_sync(ALL_LANES, begin < end); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const i64 first = __shfl_sync(ALL_LANES, begin, lane);
        const i64 last = __shfl_sync(ALL_LANES, end, lane);
        for (i64 edge = first + lane_number(); edge < last; edge += 32) {
            const i64 other = column_at(columns, column_bytes, first_column, edge);
            if (!is_visited(visited, other)) atomicMin(parents + other, (int)(node - lane_number() + lane));
        }
    }
}

KERNEL pull(const i64* bounds, i64 parts, const i64* directory, const u64* bits, const u32* rank, const u32* starts,
            i64 first_slot, i64 first_edge, i64 edges, const void* columns, i64 column_bytes, i64 first_column, i64 low,
            i64 high, const u32* visited, int* parents) {
    const StripIndex strip = {bounds, parts, directory, bits, rank, starts, first_slot, first_edge, edges};
    const i64 node = low + thread_number();
    if (node >= high || parents[node] != NONE) return;
    i64 begin, end;
    strip.find(node, begin, end);
    for (i64 edge = begin; edge < end; ++edge) {
        const i64 other = column_at(columns, column_bytes, first_column, edge);
        if (is_visited(visited, other)) return (void)(parents[node] = other);
    }
}

// `block_rows` is a multiple of 32, so a warp's nodes share a word of `visited` and a count.
KERNEL settle(i64 nodes, u32* visited, const int* parents, int* levels, i64 level, i64 block_rows, u32* counts) {
    const i64 node = thread_number();
    const bool fresh = node < nodes && parents[node] != NONE && levels[node] < 0;
    if (fresh) levels[node] = level;
    const u32 found = __ballot_sync(ALL_LANES, fresh);
    if (!found || lane_number()) return;
    visited[node >> 5] |= found;
    atomicAdd(counts + node / block_rows, (u32)__popc(found));
}
