// Breadth-first search on tiles; see search_kernels.py. A level is three launches, and needs no number from the host:
//
//   cross         a thread stands for a node, which pushes or pulls. What a row has beyond CHUNK edges goes on a list
//   cross_chunks  a warp takes each chunk on that list, so that a hub is spread over the GPU
//   settle        the nodes just found become the frontier, and their edges are counted to choose the next direction
//
// After the last level they return at once, so the host may queue more levels than there are.

constexpr int NONE = 0x7FFFFFFF;
constexpr int ALONE = 8, CHUNK = 512;  // edges that a lane takes by itself, and that a warp takes
enum Way { PUSH, PULL, CHOOSE };

// Counters that come in pairs are used by turns, so that one is read while the other is set.
struct Tally {
    u64 depth;             // the last level that has a node
    u64 spent, before[2];  // out-edges of the visited nodes, and of those before the frontier
    u64 listed[2];         // chunks
    u64 found[1];          // visited nodes, for each block
};

struct Chunk {
    const void* columns;
    int first_column, count, node, pulls;
};

HELPER bool is_visited(const u32* visited, i64 node) { return visited[node >> 5] >> (node & 31) & 1; }

KERNEL start(i64 nodes, i64 root, u32* visited, int* parents, int* levels, u64* tally, i64 tally_words) {
    const i64 index = thread_number();
    if (index < nodes) parents[index] = index == root ? root : NONE, levels[index] = -1;
    if (index < mask_words(nodes)) visited[index] = 0;
    if (index < tally_words) tally[index] = 0;
}

// The whole warp follows a chunk's edges. Return whether a pull found a parent, which is the lowest as columns ascend.
HELPER bool follow(const Chunk& chunk, i64 column_bytes, const u32* visited, int* parents) {
    for (int done = 0; done < chunk.count; done += 32) {
        const bool inside = done + lane_number() < chunk.count;
        const i64 other = inside ? column_at(chunk.columns, column_bytes, chunk.first_column, done + lane_number()) : 0;
        const bool seen = inside && is_visited(visited, other);
        if (!chunk.pulls) {
            if (inside && !seen) atomicMin(parents + other, chunk.node);
        } else if (const u32 lanes = __ballot_sync(ALL_LANES, seen)) {
            if (lane_number() == __ffs(lanes) - 1) atomicMin(parents + chunk.node, (int)other);
            return true;
        }
    }
    return false;
}

// The first strip is for pushing, and the second for pulling. Each has `bands` bands, whose directories lie end to end.
KERNEL cross(const i64* bounds, i64 parts, const i64* directory, const u64* bits, const u32* rank, const u32* starts,
             i64 first_slot, i64 first_edge, i64 edges, const void* columns, const i64* in_bounds, i64 in_parts,
             const i64* in_directory, const u64* in_bits, const u32* in_rank, const u32* in_starts, i64 in_first_slot,
             i64 in_first_edge, i64 in_edges, const void* in_columns, i64 column_bytes, i64 first_band, i64 bands,
             i64 band_width, i64 low, i64 high, i64 way, i64 pull_share, const u32* visited, int* parents,
             const int* levels, Tally* tally, i64 level, Chunk* chunks, i64 turn) {
    if (tally->depth < level) return;
    bool pulls = way == PULL;
    if (way == CHOOSE) {
        const i64 spent = tally->spent, frontier = spent - tally->before[level & 1];
        pulls = pull_share * frontier > edges - spent + bands * (high - low) / 8;
        if (!thread_number()) tally->before[~level & 1] = spent;
    }
    StripIndex strip = {bounds, parts, directory, bits, rank, starts, first_slot, first_edge, edges};
    if (pulls) {
        strip = {in_bounds, in_parts, in_directory, in_bits, in_rank, in_starts, in_first_slot, in_first_edge, in_edges};
        columns = in_columns;
    }
    const i64 node = low + thread_number();
    bool active = node < high && (pulls ? parents[node] == NONE : levels[node] == level);
    for (i64 band = first_band; band < first_band + bands; ++band, strip.directory += 3 * parts) {
        const int first_column = (int)(band * band_width);
        i64 begin = 0, end = 0;
        if (active) strip.find(node, begin, end);
        // Most pulls end at one of their first edges. A push has to see them all, which a warp does in one read.
        for (const i64 stop = pulls || end - begin <= ALONE ? least(end, begin + ALONE) : begin; begin < stop; ++begin) {
            const i64 other = column_at(columns, column_bytes, first_column, begin);
            if (is_visited(visited, other) != pulls) continue;
            atomicMin(parents + (pulls ? node : other), (int)(pulls ? other : node));
            if (!pulls) continue;
            active = false;
            break;
        }
        for (u32 lanes = __ballot_sync(ALL_LANES, active && begin < end); lanes; lanes &= lanes - 1) {
            const int lane = __ffs(lanes) - 1, owner = (int)(node - lane_number() + lane);
            const i64 first = __shfl_sync(ALL_LANES, begin, lane);
            const i64 last = __shfl_sync(ALL_LANES, end, lane);
            const auto chunk_at = [&](i64 edge) -> Chunk {
                return {(const char*)columns + edge * column_bytes, first_column, (int)least(CHUNK, last - edge), owner, pulls};
            };
            if (follow(chunk_at(first), column_bytes, visited, parents)) {
                active &= lane != lane_number();
                continue;
            }
            for (i64 edge = first + CHUNK * (1 + lane_number()); edge < last; edge += 32 * CHUNK)
                chunks[atomicAdd(tally->listed + (turn & 1), 1ull)] = chunk_at(edge);
        }
    }
}

KERNEL cross_chunks(i64 warps, i64 column_bytes, const u32* visited, int* parents, Tally* tally, const Chunk* chunks,
                    i64 turn) {
    if (!thread_number()) tally->listed[~turn & 1] = 0;
    if (warp_number() >= warps) return;
    for (i64 index = warp_number(); index < tally->listed[turn & 1]; index += warps)
        follow(chunks[index], column_bytes, visited, parents);
}

// `block_rows` is a multiple of 32, so a warp's nodes share a word of `visited` and a count. The strip has the
// out-edges of `bands` bands, which are none where the host chooses the direction.
KERNEL settle(const i64* bounds, i64 parts, const i64* directory, const u64* bits, const u32* rank, const u32* starts,
              i64 first_slot, i64 first_edge, i64 edges, i64 bands, i64 nodes, i64 block_rows, u32* visited,
              const int* parents, int* levels, Tally* tally, i64 level) {
    if (tally->depth + 1 < level) return;  // another warp may set it, but only where this is false either way
    const i64 node = thread_number();
    const bool fresh = node < nodes && parents[node] != NONE && levels[node] < 0;
    const u32 found = __ballot_sync(ALL_LANES, fresh);
    if (!found) return;
    if (fresh) levels[node] = level;
    StripIndex strip = {bounds, parts, directory, bits, rank, starts, first_slot, first_edge, edges};
    i64 degree = 0;
    for (i64 band = 0, begin, end; fresh && band < bands; ++band, strip.directory += 3 * parts)
        strip.find(node, begin, end), degree += end - begin;
    for (int apart = 1; bands && apart < 32; apart *= 2) degree += __shfl_xor_sync(ALL_LANES, degree, apart);
    if (lane_number()) return;
    visited[node >> 5] |= found, tally->depth = level;
    atomicAdd(tally->found + node / block_rows, (u64)__popc(found));
    if (degree) atomicAdd(&tally->spent, (u64)degree);
}

KERNEL count_visited(i64 words, const u32* visited, int* counts) {
    if (thread_number() < words) counts[thread_number()] = __popc(visited[thread_number()]);
}

// Row i of `out` is (node, level, parent), in ingest rows, of the visited node that has `first + i` others before it.
// `ends` counts the visited nodes up to the end of each word.
KERNEL list_reached(i64 words, const u32* visited, const int* parents, const int* levels, const int* ends,
                    const int* order, i64 first, i64 count, int* out) {
    const i64 row = thread_number();
    if (row >= count) return;
    i64 word = 0;
    for (i64 last = words - 1; word < last;) {
        const i64 middle = (word + last) >> 1;
        if (ends[middle] > first + row) last = middle;
        else word = middle + 1;
    }
    u32 nodes = visited[word];
    for (i64 before = ends[word] - __popc(nodes); before < first + row; ++before) nodes &= nodes - 1;
    const i64 node = 32 * word + __ffs(nodes) - 1;
    out[3 * row] = order[node], out[3 * row + 1] = levels[node], out[3 * row + 2] = order[parents[node]];
}
