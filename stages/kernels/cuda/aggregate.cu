// Aggregation straight from a strip of BCSR tiles, with no atomics, so that sums repeat exactly.
//
// A warp sums one output row, for one group of columns (blockIdx.y). It takes 32 edges at a time: each lane resolves
// one edge to an address and a weight, and those whose source is present go into a queue in shared memory. Then the
// lanes lie across the columns, so that a source row is one coalesced read. Where the columns need under half the
// lanes, teams of lanes take different edges and add up by shuffles at the end.
//
// For hubs, the strip's edges are cut into chunks of equal length. A first launch gives each chunk that lies wholly in
// one row a warp of its own. In the second, a row's warp adds those sums to the edges on either side of them.

KERNEL find_spans(const i64* bounds, i64 parts, const i64* directory, const u64* bits, const u32* rank,
                  const u32* starts, i64 first_slot, i64 first_edge, i64 edges, const i64* nodes, i64 count,
                  i64* spans) {
    const i64 index = thread_number();
    if (index >= count) return;
    const StripIndex strip = {bounds, parts, directory, bits, rank, starts, first_slot, first_edge, edges};
    strip.find(nodes[index], spans[2 * index], spans[2 * index + 1]);
}

// How a lane reads a source row: one column, four aligned ones, four of a packed row, or one of a row of codes.
// The last two read four bfloat16 values, of a dense row and of a packed one.
enum Form { SINGLE, QUAD, PACKED, CODES, HALVES, PACKED_HALVES };

struct Queue {
    i64 word[32];  // of the row; if it is packed, of its first value
    float weight[32];
    u32 mask[32][4], before[32][4];  // packed rows: the masks of this warp's columns, and the row's bits before each
};

struct Source {
    const void* columns;
    i64 column_bytes;
    const void* values;
    i64 value_bytes, first_column;
    const float* scale;
    const i64* where;
    const float* memory;
    i64 width;
    const float* entries;
    int span;
};

// Edges [begin, gap) and [resume, end), after a loop on node `own` if `looped`. Edges from `own` itself are left out.
struct Edges {
    i64 begin, gap, resume, end, own;
    bool looped;
    float loop;
};

// Put edges [done, done + 32) of a row into the queue, and return how many are present.
template <Form FORM>
HELPER int resolve(const Source& source, const Edges& edges, i64 done, i64 total, Queue& queue) {
    const i64 index = done + lane_number();
    i64 place = -1;
    float weight = edges.loop;
    if (index < total) {
        i64 edge = edges.begin + index - edges.looped, node = edges.own;
        const bool is_loop = edge < edges.begin;
        if (!is_loop) {
            if (edge >= edges.gap) edge += edges.resume - edges.gap;
            node = column_at(source.columns, source.column_bytes, source.first_column, edge);
            if (!source.values) weight = 1.0f;
            else if (source.value_bytes == 2) weight = ((const unsigned short*)source.values)[edge];
            else weight = ((const float*)source.values)[edge];
        }
        if (is_loop || node != edges.own) place = source.where[node];
        if (source.scale) weight *= source.scale[node];
    }
    const u32 present = __ballot_sync(ALL_LANES, place >= 0);
    if (place >= 0) {
        const int slot = __popc(present & lanes_before());
        i64 word = place >> 16;
        if (FORM == PACKED || FORM == PACKED_HALVES) {
            const u32* masks = (const u32*)source.memory + word;
            const int words = (int)mask_words(source.width), first = 4 * blockIdx.y;
            word += words;
            u32 before = 0;
            for (int each = 0; each < first; ++each) before += __popc(masks[each]);
#pragma unroll
            for (int each = 0; each < 4; ++each) {
                const u32 mask = first + each < words ? masks[first + each] : 0;
                queue.mask[slot][each] = mask;
                queue.before[slot][each] = before;
                before += __popc(mask);
            }
        }
        queue.word[slot] = word;
        queue.weight[slot] = weight;
    }
    return __popc(present);
}

template <Form FORM>
HELPER void add_row(const Source& source, const Queue& queue, int slot, int column, float (&sum)[4]) {
    const float* row = source.memory + queue.word[slot];
    const float weight = queue.weight[slot];
    if (FORM == SINGLE) {
        sum[0] += weight * row[column];
    } else if (FORM == CODES) {
        sum[0] += weight * decoded(row, source.entries, source.span, column);
    } else if (FORM == QUAD) {
        const float4 four = *(const float4*)(row + column);
        sum[0] += weight * four.x, sum[1] += weight * four.y, sum[2] += weight * four.z, sum[3] += weight * four.w;
    } else if (FORM == HALVES) {
        const u32* pairs = (const u32*)row + column / 2;
        const u32 low = pairs[0], high = column + 2 < source.width ? pairs[1] : 0;
        sum[0] += weight * __int_as_float((int)(low << 16)), sum[1] += weight * __int_as_float((int)(low & ~0xFFFFu));
        sum[2] += weight * __int_as_float((int)(high << 16)), sum[3] += weight * __int_as_float((int)(high & ~0xFFFFu));
    } else {
        const int word = column >> 5 & 3, shift = column & 31;
        const u32 mask = queue.mask[slot][word], mine = mask >> shift;
        const u32 before = queue.before[slot][word] + __popc(mask & ((1u << shift) - 1));
#pragma unroll
        for (int each = 0; each < 4; ++each) {
            const u32 index = before + __popc(mine & ((1u << each) - 1));
            sum[each] += weight * (mine >> each & 1 ? value_at(row, index, FORM == PACKED_HALVES) : 0.0f);
        }
    }
}

// target = (target, unless `overwrite`) + scale * (the edges' rows + `chunks` rows of `sums`), in this warp's columns.
template <Form FORM>
HELPER void sum_edges(const Source& source, const Edges& edges, const float* sums, i64 chunks, float scale,
                      bool overwrite, float* target, Queue& queue) {
    constexpr int EACH = FORM == SINGLE || FORM == CODES ? 1 : 4;
    const int width = (int)source.width, first = blockIdx.y * 32 * EACH;
    int team = 1;
    while (team < 32 && first + team * EACH < width) team *= 2;
    const int teams = 32 / team, side = lane_number() / team, column = first + lane_number() % team * EACH;

    float sum[4] = {};
    const i64 total = edges.looped + (edges.gap - edges.begin) + (edges.end - edges.resume);
    for (i64 done = 0; done < total; done += 32) {
        const int count = resolve<FORM>(source, edges, done, total, queue);
        __syncwarp();
        if (column < width) {
            int slot = side;
            for (; slot + 3 * teams < count; slot += 4 * teams) {  // four rows in flight
#pragma unroll
                for (int each = 0; each < 4; ++each) add_row<FORM>(source, queue, slot + each * teams, column, sum);
            }
            for (; slot < count; slot += teams) add_row<FORM>(source, queue, slot, column, sum);
        }
        __syncwarp();
    }
    for (i64 chunk = side; chunk < chunks; chunk += teams) {
#pragma unroll
        for (int each = 0; each < EACH; ++each)
            if (column + each < width) sum[each] += sums[chunk * width + column + each];
    }
    for (int apart = team; apart < 32; apart *= 2) {
#pragma unroll
        for (int each = 0; each < EACH; ++each) sum[each] += __shfl_xor_sync(ALL_LANES, sum[each], apart);
    }
    if (side || column >= width) return;
    target += column;
    if (EACH == 4 && column + 4 <= width && (u64)target % 16 == 0) {
        float4 four = {};
        if (!overwrite) four = *(float4*)target;
        four.x += scale * sum[0], four.y += scale * sum[1], four.z += scale * sum[2], four.w += scale * sum[3];
        *(float4*)target = four;
    } else {
#pragma unroll
        for (int each = 0; each < EACH; ++each)
            if (column + each < width) target[each] = (overwrite ? 0.0f : target[each]) + scale * sum[each];
    }
}

// With `hubs`, warp c sums chunk c into `sums`. Without, warp i sums the edges of nodes[i] into row i of `out`.
KERNEL aggregate(i64 hubs, i64 form, const i64* spans, const i64* nodes, i64 count, const void* columns,
                 i64 column_bytes, const void* values, i64 value_bytes, i64 first_column, const float* source_scale,
                 const float* target_scale, const float* loops, i64 with_loops, const i64* where, const float* memory,
                 i64 width, const float* entries, i64 span, i64 chunk_shift, float* sums, i64 overwrite, float* out,
                 i64 stride) {
    __shared__ Queue queues[WARPS];
    const Source source = {columns, column_bytes, values, value_bytes, first_column, source_scale,
                           where,   memory,       width,  entries,     (int)span};
    const i64 warp = warp_number(), chunk = 1ll << chunk_shift;
    Edges edges = {};
    i64 row = warp, chunks = 0;
    float scale = 1.0f;
    float* target;
    if (hubs) {
        edges.begin = warp << chunk_shift;
        edges.gap = edges.resume = edges.end = edges.begin + chunk;
        row = last_at_most(spans, 2, count, edges.begin);
        if (spans[2 * row] > edges.begin || spans[2 * row + 1] < edges.end) return;
        target = sums + warp * width;
    } else {
        if (row >= count) return;
        edges.begin = spans[2 * row];
        edges.gap = edges.resume = edges.end = spans[2 * row + 1];
        const i64 first_chunk = (edges.begin + chunk - 1) >> chunk_shift;
        chunks = greatest((edges.end >> chunk_shift) - first_chunk, 0);
        if (chunks) {
            edges.gap = first_chunk << chunk_shift;
            edges.resume = (first_chunk + chunks) << chunk_shift;
            sums += first_chunk * width;
        }
        edges.looped = loops && with_loops;
        if (edges.begin == edges.end && !edges.looped && !overwrite) return;
        if (edges.looped) edges.loop = loops[nodes[row]];
        if (target_scale) scale = target_scale[nodes[row]];
        target = out + row * stride;
    }
    edges.own = loops ? nodes[row] : -1;
    Queue& queue = queues[threadIdx.x >> 5];
    const bool fresh = hubs || overwrite;
    if (form == QUAD) sum_edges<QUAD>(source, edges, sums, chunks, scale, fresh, target, queue);
    else if (form == HALVES) sum_edges<HALVES>(source, edges, sums, chunks, scale, fresh, target, queue);
    else if (form == PACKED_HALVES) sum_edges<PACKED_HALVES>(source, edges, sums, chunks, scale, fresh, target, queue);
    else if (form == PACKED) sum_edges<PACKED>(source, edges, sums, chunks, scale, fresh, target, queue);
    else if (form == CODES) sum_edges<CODES>(source, edges, sums, chunks, scale, fresh, target, queue);
    else sum_edges<SINGLE>(source, edges, sums, chunks, scale, fresh, target, queue);
}
