// Runs CUDA source on the CPU. Each thread of a block is a fibre, which runs until its next barrier, vote or shuffle.
//
// So lanes are as far out of step as CUDA allows, and a missing barrier gives a wrong answer in one of the two orders.
// A launch fails if the threads that must meet do not all come to the same line.

#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static

struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x, y; } threadIdx, blockIdx;

namespace host {

enum State { READY, AT_WARP, AT_BLOCK, DONE };
constexpr int MOST_THREADS = 1024;

static struct Fibre {
    jmp_buf jump;  // unlike swapcontext, this makes no system call
    bool started;
    State state;
    int line;
    unsigned long long offered, shared;
    char stack[1 << 16];
} fibres[MOST_THREADS];
static jmp_buf scheduler;
static void (*body)(const unsigned long long*);
static const unsigned long long* arguments;

static __attribute__((noinline)) void pause(State state, int line) {
    Fibre& fibre = fibres[threadIdx.x];
    fibre.state = state, fibre.line = line;
    if (!_setjmp(fibre.jump)) _longjmp(scheduler, 1);
}

static void live() {
    for (;;) body(arguments), pause(DONE, 0);
}

static __attribute__((noinline)) void resume(int thread) {
    static ucontext_t context;
    Fibre& fibre = fibres[threadIdx.x = thread];
    if (_setjmp(scheduler)) return;
    if (fibre.started) _longjmp(fibre.jump, 1);
    fibre.started = true;
    getcontext(&context);
    context.uc_stack.ss_sp = fibre.stack, context.uc_stack.ss_size = sizeof fibre.stack;
    makecontext(&context, live, 0);
    setcontext(&context);
}

static bool together(int first, int count) {
    for (int thread = first; thread < first + count; ++thread)
        if (fibres[thread].state != fibres[first].state || fibres[thread].line != fibres[first].line) return false;
    return true;
}

static bool run_block(int threads, bool backwards) {
    do {
        for (int each = 0; each < threads; each += 32) {
            const int first = backwards ? threads - 32 - each : each;
            do {
                for (int lane = 0; lane < 32; ++lane) resume(first + (backwards ? 31 - lane : lane));
                if (!together(first, 32)) return false;
                for (int thread = first; thread < first + 32; ++thread) fibres[thread].shared = fibres[thread].offered;
            } while (fibres[first].state == AT_WARP);
        }
        if (!together(0, threads)) return false;
    } while (fibres[0].state == AT_BLOCK);
    return true;
}

static bool launch(void (*kernel)(const unsigned long long*), const unsigned long long* values, unsigned across,
                   unsigned down, int threads, bool backwards, unsigned skipped) {
    body = kernel, arguments = values;
    for (unsigned block = skipped; block < across * down; ++block) {
        const unsigned number = backwards ? across * down - 1 - block : block;
        blockIdx.x = number % across, blockIdx.y = number / across;
        if (run_block(threads, backwards)) continue;
        for (Fibre& fibre : fibres) fibre.started = false;
        return false;
    }
    return true;
}

template <class To, class From> To bits_as(const From& value) {
    To result{};
    memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

template <class... Types, size_t... Numbers>
void call(void (*kernel)(Types...), const unsigned long long* values, std::index_sequence<Numbers...>) {
    static_assert(((sizeof(Types) == 8) && ...), "every argument is eight bytes");
    kernel(bits_as<Types>(values[Numbers])...);
}

template <class... Types> void call(void (*kernel)(Types...), const unsigned long long* values) {
    call(kernel, values, std::index_sequence_for<Types...>{});
}

// Offer a value, wait for the whole warp, and return its first lane.
template <class T> const Fibre* meet(unsigned mask, T value, int line) {
    if (mask != 0xFFFFFFFFu) __builtin_trap();
    fibres[threadIdx.x].offered = bits_as<unsigned long long>(value);
    pause(AT_WARP, line);
    return fibres + (threadIdx.x & ~31);
}

template <class T> T shuffle(unsigned mask, T value, int lane, int line) {
    return bits_as<T>(meet(mask, value, line)[lane & 31].shared);
}

static unsigned ballot(unsigned mask, bool vote, int line) {
    const Fibre* warp = meet(mask, vote, line);
    unsigned votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= (unsigned)warp[lane].shared << lane;
    return votes;
}

template <class T> T swap_if(T* at, T old, T value) {
    const T found = *at;
    if (found == old) *at = value;
    return found;
}

template <class T, class Value> T exchange(T* at, Value value) { return std::exchange(*at, value); }

}  // namespace host

#define __syncthreads() host::pause(host::AT_BLOCK, __LINE__)
#define __syncwarp() host::pause(host::AT_WARP, __LINE__)
#define __ballot_sync(mask, vote) host::ballot(mask, vote, __LINE__)
#define __shfl_sync(mask, value, lane) host::shuffle(mask, value, lane, __LINE__)
#define __shfl_xor_sync(mask, value, apart) host::shuffle(mask, value, threadIdx.x ^ (apart), __LINE__)
#define __ffs __builtin_ffs
#define atomicAdd(at, value) host::exchange(at, *(at) + (value))
#define atomicOr(at, value) host::exchange(at, *(at) | (value))
#define atomicMax(at, value) (*(at) = *(at) > (value) ? *(at) : (value))
#define atomicMin(at, value) (*(at) = *(at) < (value) ? *(at) : (value))
#define atomicCAS(at, old, value) host::swap_if(at, old, value)
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __float_as_uint host::bits_as<unsigned>
#define __int_as_float host::bits_as<float>
#define __double_as_longlong host::bits_as<long long>
#define __longlong_as_double host::bits_as<double>

#define EXPORT(kernel)                                                                                             \
    extern "C" bool launch_##kernel(const unsigned long long* values, unsigned across, unsigned down, int threads, \
                                    bool backwards, unsigned skipped) {                                            \
        const auto body = [](const unsigned long long* values) { host::call(kernel, values); };                    \
        return host::launch(body, values, across, down, threads, backwards, skipped);                              \
    }
