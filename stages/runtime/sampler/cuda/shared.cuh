// What the sampling kernels share. They repeat the CPU's draws and its order of additions, so they give its samples.
//
// An algorithm's functions are defined at the end, by translator.py. ROLES has a bit for each one that it has.

#define VIEW double, double, double, double, double, double, double, double, double, double  // `algorithms.View`
extern "C" __device__ double vertex_bias(VIEW);
extern "C" __device__ double edge_bias(VIEW);
extern "C" __device__ i64 update(VIEW);

#define HAS(role) (ROLES >> (role) & 1)
enum Role { VERTEX_BIAS, EDGE_BIAS, UPDATE };
enum Action { MOVE, STAY, STOP, JUMP, RESTART };
enum Fault { BAD_BIAS = 1, OVER_MOST, NO_LUCK, BAD_ACTION };
enum Tally { FAULT, STEPS, QUEUES };  // the length of each page's queue follows

constexpr i64 ABSENT = -0x7FFFFFFFFFFFFFFFll - 1, NONE = -1;

// `PagedCsr` of page_cache.py, the `Keys`, and where to report.
struct Graph {
    const i64 *offsets, *bases;
    i64 shift;
    const int* columns;
    const float* weights;
    const double* sums;
    double p, q, probability;
    u64* tally;

    HELPER i64 degree(i64 node) const { return offsets[node + 1] - offsets[node]; }
    HELPER double weight(i64 place) const { return weights ? weights[place] : 1.0f; }

    // Where an edge lies in memory, or ABSENT.
    HELPER i64 place(i64 edge) const { return bases[edge >> shift] == ABSENT ? ABSENT : edge + bases[edge >> shift]; }

    // How many of `count` edges from this one on a warp can read at once.
    HELPER int run(i64 edge, i64 count) const { return least(least(count, 32), (((edge >> shift) + 1) << shift) - edge); }

    HELPER void queue_for(i64 edge) const { atomicAdd(tally + QUEUES + (edge >> shift), 1ull); }
    HELPER void report(Fault fault) const { atomicMax(tally + FAULT, (u64)fault); }

    HELPER double checked(double bias) const {
        if (!(0 <= bias && bias < 1e300)) report(BAD_BIAS);
        return bias;
    }
};

template <class T>
HELPER T ask(T (*function)(VIEW), const Graph& graph, i64 step, i64 own, i64 degree, double weight, bool back,
             bool linked, double luck) {
    return function(step, own, degree, weight, back, linked, luck, graph.p, graph.q, graph.probability);
}

HELPER double bias_of_node(const Graph& graph, i64 step, i64 degree) {
    return HAS(VERTEX_BIAS) ? graph.checked(ask(vertex_bias, graph, step, degree, 0, 0, false, false, 0)) : 1.0;
}

HELPER double bias_of_edge(const Graph& graph, i64 step, i64 own, i64 place, int previous, bool linked) {
    if (!HAS(EDGE_BIAS)) return 1.0;
    const int other = graph.columns[place];
    const double weight = graph.weight(place);
    return graph.checked(ask(edge_bias, graph, step, own, graph.degree(other), weight, other == previous, linked, 0));
}

HELPER double uniform(u64 key, u64 counter) { return (double)(i64)(draw64(key, counter) >> 12) * 0x1p-52; }

// Add the first `count` lanes' values to `total` one by one, and return the sum up to and with this lane's.
HELPER double add_in_order(double& total, double value, int count) {
    double mine = total;
    for (int lane = 0; lane < count; ++lane) {
        total += __shfl_sync(ALL_LANES, value, lane);
        if (lane <= lane_number()) mine = total;
    }
    return mine;
}
