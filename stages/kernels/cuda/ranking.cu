// Ranking all candidates for many queries: see `outcrop.stages.nn.retrieval.scan`.
//
// A tile has a line of scores for each query, cut into segments. A segment is flagged if one of its scores reaches the
// query's floor, and only then is it written or read. NaN stands where there is no candidate.

namespace ranking {

constexpr int SEGMENT = 128, BLOCK_QUERIES = 64, WARP_QUERIES = BLOCK_QUERIES / WARPS, DEPTH = 16;
constexpr int LAST_ROW = 0x7FFFFFFF;
constexpr i64 NO_KEY = -0x7F800001ll * (1ll << 32);

HELPER float no_score() { return __int_as_float(0x7FC00000); }

// Every score is a chain of these, from the first column to the last.
HELPER float add_term(bool rectified, float total, float own, float weight, float other) {
    return rectified ? fmaf(weight, fmaxf(own + other, 0.0f), total) : fmaf(own, other, total);
}

// Turns a float's bits into a number that sorts as the float does, and back.
HELPER int ordered(int bits) { return bits < 0 ? bits ^ LAST_ROW : bits; }

// DEPTH columns of some rows, transposed. A column's spare values spread the columns over the banks.
template <int ROWS>
struct Panel {
    float4 columns[DEPTH][ROWS / 4 + 1];

    // Zeros stand for the rows and columns that are missing, and change no sum.
    HELPER void load(const float* rows, int count, int width, int first) {
        const int column = threadIdx.x % DEPTH, wanted = first + column < width ? count : 0;
        float* out = (float*)columns[column];
#pragma unroll 4
        for (int step = 0; step < ROWS * DEPTH / THREADS; ++step) {
            const int row = step * (THREADS / DEPTH) + threadIdx.x / DEPTH;
            out[row] = row < wanted ? rows[row * width + first + column] : 0.0f;
        }
    }
};

HELPER void add_terms(bool rectified, float4& totals, float own, float weight, const float4& others) {
    totals.x = add_term(rectified, totals.x, own, weight, others.x);
    totals.y = add_term(rectified, totals.y, own, weight, others.y);
    totals.z = add_term(rectified, totals.z, own, weight, others.z);
    totals.w = add_term(rectified, totals.w, own, weight, others.w);
}

// A block takes BLOCK_QUERIES queries and one segment. A lane has four candidates for each of its warp's queries.
template <bool RECTIFIED>
HELPER void score_block(const float* vectors, const float* weights, i64 queries, const float* rows, i64 count, int width,
                        const float* floors, float* scores, unsigned char* flags, i64 segments) {
    __shared__ Panel<BLOCK_QUERIES> own, scales;
    __shared__ Panel<SEGMENT> others;
    const i64 top = (i64)blockIdx.x * BLOCK_QUERIES, left = (i64)blockIdx.y * SEGMENT;
    const int height = (int)least(queries - top, BLOCK_QUERIES), length = (int)least(count - left, SEGMENT);
    const int lane = lane_number(), warp = threadIdx.x >> 5;
    float4 totals[WARP_QUERIES];
#pragma unroll
    for (int each = 0; each < WARP_QUERIES; ++each) totals[each] = float4{0.0f, 0.0f, 0.0f, 0.0f};
    for (int first = 0; first < width; first += DEPTH) {
        own.load(vectors + top * width, height, width, first);
        if (RECTIFIED) scales.load(weights + top * width, height, width, first);
        others.load(rows + left * width, length, width, first);
        __syncthreads();
#pragma unroll 4
        for (int column = 0; column < DEPTH; ++column) {
            const float4 other = others.columns[column][lane];
#pragma unroll
            for (int each = 0; each < WARP_QUERIES / 4; ++each) {
                const float4 four = own.columns[column][warp * (WARP_QUERIES / 4) + each];
                const float4 scale = RECTIFIED ? scales.columns[column][warp * (WARP_QUERIES / 4) + each] : four;
                add_terms(RECTIFIED, totals[4 * each], four.x, scale.x, other);
                add_terms(RECTIFIED, totals[4 * each + 1], four.y, scale.y, other);
                add_terms(RECTIFIED, totals[4 * each + 2], four.z, scale.z, other);
                add_terms(RECTIFIED, totals[4 * each + 3], four.w, scale.w, other);
            }
        }
        __syncthreads();
    }
#pragma unroll
    for (int each = 0; each < WARP_QUERIES; ++each) {
        if (warp * WARP_QUERIES + each >= height) continue;
        const i64 query = top + warp * WARP_QUERIES + each, segment = query * segments + blockIdx.y;
        const float4 four = totals[each];
        const bool wanted = __ballot_sync(ALL_LANES, fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)) >= floors[query]);
        if (wanted) ((float4*)scores)[segment * (SEGMENT / 4) + lane] = four;
        if (lane == 0) flags[segment] = wanted;
    }
}

// Call visit(the first candidate) for each flagged segment of a line, with the whole warp.
template <class Visit>
HELPER void visit_flagged(const unsigned char* flags, i64 segments, Visit visit) {
    for (i64 first = 0; first < segments; first += 32) {
        u32 flagged = __ballot_sync(ALL_LANES, first + lane_number() < segments && flags[first + lane_number()]);
        for (; flagged; flagged &= flagged - 1) visit((first + __ffs(flagged) - 1) * SEGMENT);
    }
}

// Return the heap's new least key.
HELPER i64 replace_least(i64* heap, i64 size, i64 key) {
    i64 place = 0;
    for (i64 child = 1; child < size; child = 2 * place + 1) {
        if (child + 1 < size && heap[child + 1] < heap[child]) ++child;
        if (heap[child] >= key) break;
        heap[place] = heap[child], place = child;
    }
    heap[place] = key;
    return heap[0];
}

}  // namespace ranking

// These two hold 64 sums in each thread, so they get 128 registers.
#undef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 4)

KERNEL score_tile(const float* vectors, const float* weights, i64 queries, const float* rows, i64 count, i64 width,
                  const float* floors, float* scores, unsigned char* flags, i64 segments) {
    ranking::score_block<false>(vectors, weights, queries, rows, count, (int)width, floors, scores, flags, segments);
}

KERNEL score_rectified_tile(const float* vectors, const float* weights, i64 queries, const float* rows, i64 count,
                            i64 width, const float* floors, float* scores, unsigned char* flags, i64 segments) {
    ranking::score_block<true>(vectors, weights, queries, rows, count, (int)width, floors, scores, flags, segments);
}

#undef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 5)  // as in common.cuh

// marks[p] = the score of query owners[p] for rows[p].
KERNEL score_marks(const float* vectors, const float* weights, const int* owners, const float* rows, i64 count,
                   i64 width, float* marks) {
    const i64 pair = thread_number();
    if (pair >= count) return;
    const i64 own = owners[pair] * width;
    float total = 0.0f;
    for (i64 column = 0; column < width; ++column) {
        const float weight = weights ? weights[own + column] : 0.0f;
        total = ranking::add_term(weights != nullptr, total, vectors[own + column], weight, rows[pair * width + column]);
    }
    marks[pair] = total;
}

// A query's floor is the least of its marks.
KERNEL find_floors(const i64* bounds, i64 queries, const float* marks, float* floors) {
    const i64 query = thread_number();
    if (query >= queries) return;
    float lowest = marks[bounds[query]];
    for (i64 pair = bounds[query] + 1; pair < bounds[query + 1]; ++pair) lowest = fminf(lowest, marks[pair]);
    floors[query] = lowest;
}

// A warp strikes out one query's own node, its known ones, and the places after the `count` candidates from `first` on.
KERNEL strike_known(const int* own, const i64* starts, const int* known, i64 queries, i64 first, i64 count,
                    float* scores, i64 segments) {
    const i64 query = warp_number(), length = segments * ranking::SEGMENT;
    if (query >= queries) return;
    float* line = scores + query * length;
    const i64 end = starts[query + 1], self = own[query] - first;
    i64 low = starts[query];
    for (i64 high = end; low < high;) {
        const i64 middle = (low + high) >> 1;
        if (known[middle] < first) low = middle + 1;
        else high = middle;
    }
    for (i64 at = low + lane_number(); at < end && known[at] < first + count; at += 32)
        line[known[at] - first] = ranking::no_score();
    for (i64 at = count + lane_number(); at < length; at += 32) line[at] = ranking::no_score();
    if (lane_number() == 0 && self >= 0 && self < count) line[self] = ranking::no_score();
}

// A warp takes one query's line into its heap, which only the first lane touches, and raises its floor.
KERNEL keep_best(const float* scores, const unsigned char* flags, i64 segments, i64 queries, const int* names,
                 i64* heaps, i64 k, float* floors) {
    using namespace ranking;
    const i64 query = warp_number();
    if (query >= queries) return;
    const int lane = lane_number();
    const float* line = scores + query * segments * SEGMENT;
    i64* heap = heaps + query * k;
    i64 lowest = __shfl_sync(ALL_LANES, lane == 0 ? heap[0] : 0ll, 0);
    visit_flagged(flags + query * segments, segments, [&](i64 first) {
        for (int part = 0; part < SEGMENT; part += 32) {
            const float score = line[first + part + lane];
            i64 key = NO_KEY;
            if (score == score) {
                const int bits = score == 0.0f ? 0 : (int)__float_as_uint(score);
                key = ordered(bits) * (1ll << 32) + (LAST_ROW - names[first + part + lane]);
            }
            while (const u32 better = __ballot_sync(ALL_LANES, key > lowest)) {
                const int from = __ffs(better) - 1;
                const i64 chosen = __shfl_sync(ALL_LANES, key, from);
                if (lane == from) key = NO_KEY;
                if (lane == 0) lowest = replace_least(heap, k, chosen);
                lowest = __shfl_sync(ALL_LANES, lowest, 0);
            }
        }
    });
    if (lane == 0) floors[query] = __int_as_float(ordered((int)(lowest >> 32)));
}

// A warp adds to one pair's count the scores above its mark, and those at or above it. The tile starts at query `top`.
KERNEL count_higher(const float* scores, const unsigned char* flags, i64 segments, i64 top, i64 begin, i64 end,
                    const int* owners, const float* marks, i64* counts) {
    using namespace ranking;
    const i64 pair = begin + warp_number();
    if (pair >= end) return;
    const i64 query = owners[pair] - top;
    const float4* line = (const float4*)(scores + query * segments * SEGMENT);
    const float mark = marks[pair];
    int count = 0;
    visit_flagged(flags + query * segments, segments, [&](i64 first) {
        const float4 four = line[first / 4 + lane_number()];
        count += (four.x > mark) + (four.y > mark) + (four.z > mark) + (four.w > mark);
        count += (four.x >= mark) + (four.y >= mark) + (four.z >= mark) + (four.w >= mark);
    });
    for (int apart = 16; apart; apart /= 2) count += __shfl_xor_sync(ALL_LANES, count, apart);
    if (lane_number() == 0) counts[pair] += count;
}
