// Walks; see walk_kernels.py. A thread takes one walker until it is done or needs an absent page.
//
// Where a row's biases are added up, a warp takes the walker. Its lanes weigh 32 edges at a time, and do all else alike.

enum Phase { BEGIN, SEARCH, WEIGH, READ, LINKED, UNLINKED, SETTLE, DONE };
enum Purpose { FOR_EDGE, FOR_JUDGING, FOR_UPDATE, FOR_JUMP, FOR_POOL };
constexpr int MOST_TRIES = 1 << 20;

struct Walker {
    int node, step, phase, low, high, neighbour, previous, tries;  // `low` and `high` count from the start of a row
    double total, target;                                          // of the biases, while weighing a row
};
static_assert(sizeof(Walker) == 48, "as sampler_memory.py has it");

HELPER double luck_of(u64 key, i64 step, i64 tries, Purpose purpose) {
    return uniform(key, step << 32 | tries << 3 | purpose);
}

// `starts` are ingest rows, as the walks in `out` are. All other nodes are positions.
KERNEL start_walks(const int* starts, const int* positions, i64 nodes, i64 key, i64 first, i64 count, i64 length,
                   Walker* walkers, int* pools, i64 pool, int* out, i64 width) {
    const i64 index = thread_number();
    if (index >= count) return;
    const int node = positions[starts[index]];
    walkers[index] = {node, 0, length ? BEGIN : DONE, 0, 0, 0, -1, 0, 0.0, 0.0};
    out[index * width] = starts[index];
    for (i64 each = 0; each < pool; ++each)
        pools[index * pool + each] = each ? (int)(luck_of(draw64(key, first + index), 0, each, FOR_POOL) * nodes) : node;
}

// Return the place in the pool of a node drawn by its bias, or NONE. Dead ends have none.
HELPER int pick_from_pool(const Graph& graph, const double* totals, const int* pool, int size, i64 step, double luck) {
    double total = 0;
    for (int turn = 0; turn < 2; ++turn) {
        const double target = total * luck;
        total = 0;
        for (int index = 0; index < size; ++index) {
            const i64 degree = graph.degree(pool[index]);
            if (!degree || (totals && !(totals[pool[index]] > 0))) continue;
            total += bias_of_node(graph, step, degree);
            if (turn && total > target) return index;
        }
    }
    return NONE;
}

// Each of these returns the edge that the walker has to wait for, or NONE.

// Find the first edge whose running sum is over `target`.
HELPER i64 search(const Graph& graph, Walker& own, i64 first, double target) {
    while (own.low < own.high) {
        const int middle = ((i64)own.low + own.high) >> 1;
        const i64 place = graph.place(first + middle);
        if (place == ABSENT) return first + middle;
        if (graph.sums[place] > target) own.high = middle;
        else own.low = middle + 1;
    }
    own.phase = READ;
    return NONE;
}

// Add up a row's biases, and go through it again up to the share `luck` of their sum. `high` counts the passes.
HELPER i64 weigh(const Graph& graph, Walker& own, i64 first, i64 degree, bool weighted, double luck) {
    for (;;) {
        if (own.low == degree) {
            if (own.high || !(own.total > 0)) return own.phase = DONE, NONE;
            own.target = own.total * luck, own.total = 0, own.low = 0, own.high = 1;
        }
        const i64 place = graph.place(first + own.low);
        if (place == ABSENT) return first + own.low;
        const int run = graph.run(first + own.low, degree - own.low);
        double bias = 0;
        if (lane_number() < run) {
            bias = bias_of_edge(graph, own.step + 1, degree, place + lane_number(), own.previous, false);
            if (weighted) bias *= graph.weight(place + lane_number());
        }
        const u32 over = __ballot_sync(ALL_LANES, add_in_order(own.total, bias, run) > own.target);
        if (own.high && over) return own.low += __ffs(over) - 1, own.phase = READ, NONE;
        own.low += run;
    }
}

// Search the neighbour's row for the previous node. The phase names the answer on which the edge is taken.
HELPER i64 look_up(const Graph& graph, Walker& own) {
    const i64 first = graph.offsets[own.neighbour];
    bool found = false;
    while (own.low < own.high && !found) {
        const int middle = ((i64)own.low + own.high) >> 1;
        const i64 place = graph.place(first + middle);
        if (place == ABSENT) return first + middle;
        found = graph.columns[place] == own.previous;
        if (graph.columns[place] < own.previous) own.low = middle + 1;
        else own.high = middle;
    }
    own.phase = found == (own.phase == LINKED) ? SETTLE : BEGIN;
    return NONE;
}

// Take or refuse the edge, unless that depends on whether the neighbour is linked.
HELPER void judge(const Graph& graph, Walker& own, i64 degree, i64 place, double most, double luck) {
    const double apart = bias_of_edge(graph, own.step + 1, degree, place, own.previous, false), bar = most * luck;
    const double near = own.previous < 0 ? apart : bias_of_edge(graph, own.step + 1, degree, place, own.previous, true);
    own.low = 0, own.high = graph.degree(own.neighbour);
    if ((bar < apart) == (bar < near)) own.phase = bar < near ? SETTLE : BEGIN;
    else own.phase = bar < near ? LINKED : UNLINKED;
    if (!(0 <= apart && apart <= most && 0 <= near && near <= most)) {
        if (0 <= apart && apart < 1e300 && 0 <= near && near < 1e300) graph.report(OVER_MOST);
        own.phase = DONE;
    } else if (++own.tries > MOST_TRIES) {
        graph.report(NO_LUCK), own.phase = DONE;
    }
}

// Return where `update` sends a walker, or NONE.
HELPER int destination(const Graph& graph, const Walker& own, u64 key, i64 nodes, const int* positions, const int* walk) {
    if (!HAS(UPDATE)) return own.neighbour;
    const i64 step = own.step + 1;
    const i64 action = ask(update, graph, step, graph.degree(own.node), graph.degree(own.neighbour), 0,
                           own.neighbour == own.previous, false, luck_of(key, step, 0, FOR_UPDATE));
    if (action == MOVE || action == STAY) return action == MOVE ? own.neighbour : own.node;
    if (action == JUMP) return (int)(luck_of(key, step, 0, FOR_JUMP) * nodes);
    if (action != RESTART && action != STOP) graph.report(BAD_ACTION);
    return action == RESTART ? positions[walk[0]] : NONE;
}

KERNEL advance_walks(const i64* offsets, const i64* bases, i64 shift, const int* columns, const float* weights,
                     const double* sums, double p, double q, double probability, u64* tally, const double* totals,
                     const int* order, double most, const int* positions, i64 nodes, i64 seed, i64 first_instance,
                     i64 count, i64 length, Walker* walkers, int* pools, i64 size, int* out, i64 width) {
    const Graph graph = {offsets, bases, shift, columns, weights, sums, p, q, probability, tally};
    const bool weighs = HAS(EDGE_BIAS) && !most, writes = !weighs || !lane_number();
    const i64 index = weighs ? warp_number() : thread_number();
    if (index >= count) return;
    Walker own = walkers[index];
    if (own.phase == DONE) return;
    const u64 key = draw64(seed, first_instance + index);
    const int before = own.step;
    int *pool = pools + index * size, *walk = out + index * width;
    i64 awaited = NONE;
    while (own.phase != DONE && awaited == NONE) {
        const i64 step = own.step + 1;
        if (HAS(VERTEX_BIAS) && own.phase == BEGIN && !own.tries) {
            const int picked = pick_from_pool(graph, totals, pool, size, step, luck_of(key, step, 0, FOR_POOL));
            if (picked == NONE) {
                own.phase = DONE;
                break;
            }
            own.node = pool[picked];
            if (weighs) __syncwarp();
            if (writes) pool[picked] = pool[0];
        }
        const i64 first = offsets[own.node], degree = graph.degree(own.node);
        const double luck = luck_of(key, step, own.tries, FOR_EDGE);
        if (own.phase == BEGIN) {
            if (!degree || (totals && !(totals[own.node] > 0))) own.phase = DONE;
            else if (weighs) own.low = own.high = 0, own.total = 0, own.phase = WEIGH;
            else if (totals) own.low = 0, own.high = degree - 1, own.phase = SEARCH;
            else own.low = (int)(luck * degree), own.phase = READ;
        }
        if (own.phase == SEARCH) awaited = search(graph, own, first, luck * totals[own.node]);
        if (HAS(EDGE_BIAS) && own.phase == WEIGH) awaited = weigh(graph, own, first, degree, totals, luck);
        if (own.phase == READ) {
            const i64 place = graph.place(first + own.low);
            if (place == ABSENT) {
                awaited = first + own.low;
                break;
            }
            own.neighbour = columns[place], own.phase = SETTLE;
            if (HAS(EDGE_BIAS) && most) judge(graph, own, degree, place, most, luck_of(key, step, own.tries, FOR_JUDGING));
        }
        if (HAS(EDGE_BIAS) && (own.phase == LINKED || own.phase == UNLINKED)) awaited = look_up(graph, own);
        if (own.phase != SETTLE) continue;
        const int next = destination(graph, own, key, nodes, positions, walk);
        own.phase = next == NONE || step == length ? DONE : BEGIN;
        if (next == NONE) break;
        if (writes) walk[step] = order[next];
        if (writes && HAS(VERTEX_BIAS)) pool[0] = next, walk[length + step] = order[own.node];
        if (weighs) __syncwarp();
        own.previous = own.node, own.node = next, own.step = step, own.tries = 0;
    }
    if (weighs) __syncwarp();
    if (!writes) return;
    walkers[index] = own;
    atomicAdd(tally + STEPS, (u64)(own.step - before));
    if (awaited != NONE) graph.queue_for(awaited);
}
