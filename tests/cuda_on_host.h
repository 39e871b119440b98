// Runs CUDA source on the CPU. Each thread of a block is a fibre, which runs until its next barrier, vote or shuffle.
//
// So lanes are as far out of step as CUDA allows, and a missing barrier gives a wrong answer in one of the two orders.
// A launch fails if the threads that must meet do not all come to the same line.

#include <math.h>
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

// Where a fibre goes on. The compiler's own jumps save three words, and make no system call.
typedef void* Place[5];

static struct Thread {
    State state;
    int line;
    unsigned long long offered, shared;
    Place* waiting;  // null until it first has to wait, and again when it is done
} threads[MOST_THREADS];

// A fibre whose thread is done runs the next one, so a thread that meets no other costs no switch.
static char stacks[MOST_THREADS][(1 << 16) + 320];  // the odd size spreads their tops over the cache
static Place *idle[MOST_THREADS], caller;
static int fibre_count, idle_count;

static struct Launch {
    void (*body)(const unsigned long long*);
    const unsigned long long* arguments;
    unsigned across, blocks, block;
    int size, turn;  // of a block; and how far its threads' turns have come
    bool backwards, failed;
} now;

static __attribute__((noinline)) void jump(Place* place) { __builtin_longjmp(*place, 1); }

static bool together(int first, int count) {
    for (int thread = first; thread < first + count; ++thread)
        if (threads[thread].state != threads[first].state || threads[thread].line != threads[first].line) return false;
    return true;
}

static void fail() { now.failed = true, jump(&caller); }

static void enter_block() {
    const unsigned number = now.backwards ? now.blocks - 1 - now.block : now.block;
    blockIdx.x = number % now.across, blockIdx.y = number / now.across;
}

// A warp goes round until it is done or waits for the block. Then comes the next warp, and at last the next block.
static void end_round() {
    const int first = threadIdx.x & ~31;
    if (!together(first, 32)) fail();
    for (int thread = first; thread < first + 32; ++thread) threads[thread].shared = threads[thread].offered;
    if (threads[first].state == AT_WARP) now.turn -= 32;
    if (now.turn < now.size) return;
    if (!together(0, now.size)) fail();
    now.turn = 0;
    if (threads[0].state == DONE) ++now.block, enter_block();
}

static Thread& in_turn() { return threads[threadIdx.x = now.backwards ? now.size - 1 - now.turn : now.turn]; }

// Return where the next thread waits, or null if it has yet to start.
static Place* pass_on(State state, int line, Place* place) {
    Thread& thread = threads[threadIdx.x];
    thread.state = state, thread.line = line, thread.waiting = place;
    if (++now.turn % 32 == 0) end_round();
    return in_turn().waiting;
}

static __attribute__((noinline)) void rest(Place* next) {
    Place place;
    idle[idle_count++] = &place;
    if (!__builtin_setjmp(place)) jump(next);
}

static void live() {
    for (;;) {
        now.body(now.arguments);
        Place* next = pass_on(DONE, 0, nullptr);
        if (now.block == now.blocks) next = &caller;
        if (next) rest(next);
    }
}

static __attribute__((noinline)) void start_thread() {
    if (idle_count) jump(idle[--idle_count]);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[fibre_count++], context.uc_stack.ss_size = sizeof stacks[0];
    makecontext(&context, live, 0);
    setcontext(&context);
}

static __attribute__((noinline)) void pause(State state, int line) {
    Place place;
    if (__builtin_setjmp(place)) return;
    if (Place* next = pass_on(state, line, &place)) jump(next);
    start_thread();
}

static __attribute__((noinline)) void run_blocks() {
    enter_block(), in_turn();
    if (!__builtin_setjmp(caller)) start_thread();
}

static bool launch(void (*kernel)(const unsigned long long*), const unsigned long long* values, unsigned across,
                   unsigned down, int size, bool backwards, unsigned skipped) {
    now = {kernel, values, across, across * down, skipped, size, 0, backwards, false};
    if (now.block < now.blocks) run_blocks();
    if (!now.failed) return true;
    for (Thread& thread : threads) thread.waiting = nullptr;
    fibre_count = idle_count = 0;
    return false;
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
template <class T> const Thread* meet(unsigned mask, T value, int line) {
    if (mask != 0xFFFFFFFFu) __builtin_trap();
    threads[threadIdx.x].offered = bits_as<unsigned long long>(value);
    pause(AT_WARP, line);
    return threads + (threadIdx.x & ~31);
}

template <class T> T shuffle(unsigned mask, T value, int lane, int line) {
    return bits_as<T>(meet(mask, value, line)[lane & 31].shared);
}

static unsigned ballot(unsigned mask, bool vote, int line) {
    const Thread* warp = meet(mask, vote, line);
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
#define __fmul_rn(left, right) ((left) * (right))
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
