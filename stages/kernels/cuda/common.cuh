// What every kernel shares. The sources are joined into one text, this file first, and include no header.
//
// Every argument is eight bytes: a pointer, an i64 or a double, which is how CuPy passes Python's int and float.
// A null pointer stands for an empty vector. Offsets are 64-bit throughout.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;

constexpr int THREADS = 128, WARPS = THREADS / 32;
constexpr u32 ALL_LANES = 0xFFFFFFFFu;

// Room for five blocks on a multiprocessor is 96 registers a thread. Left to choose, ptxas spills to reach 64.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 5)
#define HELPER __device__ __forceinline__

HELPER int lane_number() { return threadIdx.x & 31; }
HELPER i64 thread_number() { return (i64)blockIdx.x * THREADS + threadIdx.x; }
HELPER i64 warp_number() { return thread_number() >> 5; }
HELPER u32 lanes_before() { return (1u << lane_number()) - 1; }

HELPER i64 least(i64 a, i64 b) { return a < b ? a : b; }
HELPER i64 greatest(i64 a, i64 b) { return a > b ? a : b; }
HELPER i64 mask_words(i64 columns) { return (columns + 31) >> 5; }

// Value `index` of a row that is bfloat16 if `half`.
HELPER float value_at(const void* row, i64 index, bool half) {
    return half ? __int_as_float((int)((u32)((const unsigned short*)row)[index] << 16)) : ((const float*)row)[index];
}

HELPER bool is_set(const u64* bits, i64 index) { return bits[index >> 6] >> (index & 63) & 1; }

// How many bits are set before `index`, given that count for the start of each word.
HELPER i64 set_before(const u64* bits, const u32* rank, i64 index) {
    return (i64)rank[index >> 6] + __popcll(bits[index >> 6] & ((1ull << (index & 63)) - 1));
}

// The last of `count` ascending values, `stride` apart, that is at most `value`; 0 if none is.
HELPER i64 last_at_most(const i64* values, int stride, i64 count, i64 value) {
    i64 low = 0, high = count;
    while (high - low > 1) {
        const i64 middle = (low + high) >> 1;
        if (values[middle * stride] <= value) low = middle;
        else high = middle;
    }
    return low;
}

// A bitonic sort whose comparisons all point one way, so that it can leave out those past the end.
template <class T>
HELPER void sort_in_warp(T* values, i64 count) {
    __syncwarp();
    for (i64 size = 2; size < 2 * count; size *= 2) {
        for (i64 half = size / 2; half; half /= 2) {
            for (i64 low = lane_number(); low < count; low += 32) {
                const i64 high = low ^ (2 * half == size ? size - 1 : half);
                if (high < low || high >= count) continue;
                const T left = values[low], right = values[high];
                if (right < left) values[low] = right, values[high] = left;
            }
            __syncwarp();
        }
    }
}

// `outcrop.stages.graph.tiles.Strip`, without its columns. `directory` is that of its band.
struct StripIndex {
    const i64* bounds;
    i64 parts;
    const i64* directory;
    const u64* bits;
    const u32 *rank, *starts;
    i64 first_slot, first_edge, edges;

    // Where a node's edges begin and end, within the strip's columns.
    HELPER void find(i64 node, i64& begin, i64& end) const {
        const i64 part = last_at_most(bounds, 1, parts, node);
        const i64* tile = directory + 3 * part;
        const i64 bit = 64 * tile[0] + node - bounds[part];
        const i64 slot = tile[1] - first_slot + set_before(bits, rank, bit), shift = tile[2] - first_edge;
        begin = least(greatest(shift + starts[slot], 0), edges);
        end = least(greatest(shift + starts[slot + is_set(bits, bit)], 0), edges);
    }
};

// The source of an edge of a strip.
HELPER i64 column_at(const void* columns, i64 column_bytes, i64 first_column, i64 edge) {
    if (column_bytes == 2) return first_column + ((const unsigned short*)columns)[edge];
    return first_column + ((const u32*)columns)[edge];
}

// One column of a row of codes. See `outcrop.stages.kernels.device.Codebook`.
HELPER float decoded(const void* codes, const float* entries, int span, int column) {
    const int code = column / span, entry = ((const u32*)codes)[code >> 3] >> 4 * (code & 7) & 15;
    return entries[(16 * code + entry) * span + column % span];
}

// These three are `outcrop.stages.graph.jit.rng`, bit for bit.
HELPER u64 draw64(u64 key, u64 counter) {
    u64 x = key + (counter + 1) * 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    return x ^ x >> 31;
}

HELPER u32 draw32(u64 key, u32 counter) {
    u32 x = (u32)key + counter * 0x9E3779B9u;
    x = (x ^ x >> 16) * 0x85EBCA6Bu ^ (u32)(key >> 32);
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

HELPER int edge_name(int source, int target) { return source == target ? source : (int)(draw64(target, source) >> 33); }
