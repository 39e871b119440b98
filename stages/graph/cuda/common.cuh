// What every kernel shares. The sources are joined into one text, this file first, and include no header.
//
// Every argument is eight bytes: a pointer, an i64 or a double, which is how CuPy passes Python's int and float.
// A null pointer stands for an empty vector. Offsets are 64-bit throughout.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;

constexpr int THREADS = 128, WARPS = THREADS / 32;
constexpr u32 ALL_LANES = 0xFFFFFFFFu;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define HELPER __device__ __forceinline__

HELPER int lane_number() { return threadIdx.x & 31; }
HELPER i64 thread_number() { return (i64)blockIdx.x * THREADS + threadIdx.x; }
HELPER i64 warp_number() { return thread_number() >> 5; }
HELPER u32 lanes_before() { return (1u << lane_number()) - 1; }

HELPER i64 least(i64 a, i64 b) { return a < b ? a : b; }
HELPER i64 greatest(i64 a, i64 b) { return a > b ? a : b; }
HELPER i64 mask_words(i64 columns) { return (columns + 31) >> 5; }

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
