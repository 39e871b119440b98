// Choosing a hop's edges; see hop_kernels.py, whose kernels have the same names. A warp serves one unit.
//
// The arrays are those of the units in hand. `slots` count from the first draw in hand, so the first may be negative.

constexpr int MOST_FOR_FLOYD = 64;
constexpr u64 OF_UPDATE = (u64)-3ll;

struct BiasPass {
    i64 cursor, entry, filled, pass;  // the third pass is the end
    double total;
};
static_assert(sizeof(BiasPass) == 40, "as gpu_subgraph_sampler.py has it");

HELPER u64 key_of(u64 key, i64 hop, i64 instance, i64 node) { return draw64(draw64(key, instance), hop << 32 | node); }

// Floyd's method. All lanes draw at once, and then a vote on each draw in turn finds whether it collides.
HELPER void pick_few(u64 key, i64 first, i64 degree, int count, i64* picks) {
    const int lane = lane_number();
    const i64 eligible = degree - count + lane;
    i64 early = (i64)(uniform(key, lane) * (eligible + 1)), late = (i64)(uniform(key, lane + 32) * (eligible + 33));
    for (int index = 1; index < count; ++index) {
        const i64 pick = __shfl_sync(ALL_LANES, index < 32 ? early : late, index & 31);
        if (!__ballot_sync(ALL_LANES, (lane < index && early == pick) || (lane + 32 < index && late == pick))) continue;
        if (lane == index) early = eligible;
        if (lane + 32 == index) late = eligible + 32;
    }
    if (lane < count) picks[lane] = first + early;
    if (lane + 32 < count) picks[lane + 32] = first + late;
}

// Selection sampling. Each taken edge raises the bar for the lanes after it.
HELPER void pick_in_order(u64 key, i64 first, i64 degree, i64 count, i64* picks) {
    for (i64 base = 0, left = count; base < degree && left; base += 32) {
        const i64 index = base + lane_number();
        const double bar = uniform(key, index) * (degree - index);
        for (int next = 0;; --left) {
            next = __ffs(__ballot_sync(ALL_LANES, lane_number() >= next && index < degree && bar < left));
            if (!next) break;
            if (lane_number() == next - 1) picks[count - left] = first + index;
        }
    }
}

// If `biased`, it draws for whole units only, and makes the rest ready for `draw_by_bias`.
KERNEL draw_evenly(i64 seed, i64 hop, i64 first_instance, const int* owners, const int* nodes, const i64* firsts,
                   const i64* units, const i64* slots, i64 unit_count, i64* picks, i64 draws, i64 replace,
                   const bool* whole, i64 pooled, BiasPass* passes, double* lots) {
    const i64 unit = warp_number();
    if (unit >= unit_count) return;
    const i64 entry = units[unit], first = firsts[entry], degree = firsts[units[unit + 1]] - first;
    const i64 at = slots[unit], count = slots[unit + 1] - at;
    const u64 key = key_of(seed, hop, first_instance + owners[entry], nodes[entry]);
    if (passes && !lane_number()) passes[unit] = {first, entry, 0, whole[unit] || !count ? 2 : 0, 0.0};
    if (whole[unit]) {
        for (i64 index = greatest(0, -at) + lane_number(); index < least(count, draws - at); index += 32)
            picks[at + index] = first + index;
    } else if (passes) {
        const double infinity = __int_as_float(0x7F800000);
        for (i64 index = lane_number(); index < count; index += 32) picks[at + index] = NONE, lots[at + index] = infinity;
    } else if (replace) {
        for (i64 index = lane_number(); index < count; index += 32)
            picks[at + index] = first + (i64)(uniform(key, index) * degree);
        if (pooled) sort_in_warp(picks + at, count);
    } else if (count <= MOST_FOR_FLOYD && !pooled) {
        pick_few(key, first, degree, count, picks + at);
    } else {
        pick_in_order(key, first, degree, count, picks + at);
    }
}

// Put a pair in place of the top of a heap that has its greatest lot on top.
HELPER void sink(double* lots, i64* picks, i64 count, double lot, i64 pick) {
    i64 at = 0;
    for (i64 child = 1; child < count; child = 2 * at + 1) {
        child += child + 1 < count && lots[child + 1] > lots[child];
        if (lots[child] <= lot) break;
        lots[at] = lots[child], picks[at] = picks[child], at = child;
    }
    lots[at] = lot, picks[at] = pick;
}

// Without replacement: each lane draws Exp(1) / bias for its edge, and those under the greatest kept take turns.
HELPER void keep_least(double* lots, i64* picks, i64 count, double bias, double luck, i64 pick) {
    const double lot = bias > 0 && luck < lots[0] * bias ? -log1p(-luck) / bias : lots[0];
    for (u32 under = __ballot_sync(ALL_LANES, lot < lots[0]); under; under &= under - 1) {
        __syncwarp();
        if (lane_number() == __ffs(under) - 1 && lot < lots[0]) sink(lots, picks, count, lot, pick);
    }
    __syncwarp();
}

// With it: the lanes hold running sums, and each searches them for one of the sorted lots.
HELPER void place_lots(const double* lots, i64* picks, i64 count, BiasPass& own, double sum) {
    for (int placed = 32; placed == 32; own.filled += placed) {
        const i64 index = own.filled + lane_number();
        const double lot = index < count ? lots[index] : own.total;
        int edge = 0;
        for (int half = 16; half; half /= 2) edge += __shfl_sync(ALL_LANES, sum, edge + half - 1) > lot ? 0 : half;
        if (own.total > lot) picks[index] = own.cursor + edge;
        placed = __popc(__ballot_sync(ALL_LANES, own.total > lot));
    }
}

KERNEL draw_by_bias(const i64* offsets, const i64* bases, i64 shift, const int* columns, const float* weights,
                    const double* sums, double p, double q, double probability, u64* tally, i64 seed, i64 hop,
                    i64 first_instance, const int* owners, const int* nodes, const i64* firsts, const i64* units,
                    const i64* slots, i64 unit_count, i64* picks, i64 draws, i64 replace, i64 weighted, BiasPass* passes,
                    double* lots) {
    const Graph graph = {offsets, bases, shift, columns, weights, sums, p, q, probability, tally};
    const i64 unit = warp_number();
    if (unit >= unit_count) return;
    BiasPass own = passes[unit];
    if (own.pass == 2) return;
    const i64 start = firsts[units[unit]], stop = firsts[units[unit + 1]], count = slots[unit + 1] - slots[unit];
    const u64 key = key_of(seed, hop, first_instance + owners[units[unit]], nodes[units[unit]]);
    picks += slots[unit], lots += slots[unit];
    while (own.pass != 2) {
        if (own.cursor == stop && replace && !own.pass && own.total > 0) {
            for (i64 index = lane_number(); index < count; index += 32) lots[index] = uniform(key, index) * own.total;
            sort_in_warp(lots, count);
            own = {start, units[unit], 0, 1, 0.0};
        } else if (own.cursor == stop) {
            if (!replace) sort_in_warp(picks, count);
            own.pass = 2;
            break;
        }
        while (own.cursor >= firsts[own.entry + 1]) ++own.entry;
        const i64 edge = offsets[nodes[own.entry]] + own.cursor - firsts[own.entry], place = graph.place(edge);
        if (place == ABSENT) {
            if (!lane_number()) graph.queue_for(edge);
            break;
        }
        const i64 degree = firsts[own.entry + 1] - firsts[own.entry], cursor = own.cursor + lane_number();
        const int run = graph.run(edge, firsts[own.entry + 1] - own.cursor);
        double bias = 0;
        if (lane_number() < run) {
            bias = bias_of_edge(graph, hop, degree, place + lane_number(), NONE, false);
            bias = bias_of_node(graph, hop, degree) * (weighted ? bias * graph.weight(place + lane_number()) : bias);
        }
        if (!replace) {
            keep_least(lots, picks, count, bias, uniform(key, cursor - start), cursor);
        } else {
            const double sum = add_in_order(own.total, bias, run);
            if (own.pass) place_lots(lots, picks, count, own, sum);
        }
        own.cursor += run;
    }
    __syncwarp();
    if (!lane_number()) passes[unit] = own;
}

// From here on a thread serves one draw.
KERNEL find_edges(const i64* offsets, const int* nodes, const i64* firsts, const i64* units, const i64* slots,
                  i64 unit_count, i64* picks, i64 draws, int* entries, int* sources, bool* joins) {
    const i64 index = thread_number();
    if (index >= draws) return;
    const i64 unit = last_at_most(slots, 1, unit_count, index), pick = picks[index];
    const i64 entry = units[unit] + last_at_most(firsts + units[unit], 1, units[unit + 1] - units[unit], pick);
    if (pick != NONE) picks[index] = offsets[nodes[entry]] + pick - firsts[entry];
    entries[index] = entry, sources[index] = NONE, joins[index] = true;
}

KERNEL read_edges(const i64* offsets, const i64* bases, i64 shift, const int* columns, const float* weights,
                  const double* sums, double p, double q, double probability, u64* tally, i64 seed, i64 hop,
                  i64 first_instance, const int* owners, const int* nodes, i64* edges, i64 draws, i64 weighted,
                  const int* entries, int* sources, bool* joins) {
    const Graph graph = {offsets, bases, shift, columns, weights, sums, p, q, probability, tally};
    const i64 index = thread_number();
    if (index >= draws || edges[index] == NONE) return;
    const i64 edge = edges[index], place = graph.place(edge);
    if (place == ABSENT) return graph.queue_for(edge);
    edges[index] = NONE;
    const int entry = entries[index], other = columns[place];
    const i64 degree = graph.degree(nodes[entry]);
    if (!(bias_of_edge(graph, hop, degree, place, NONE, false) * (weighted ? graph.weight(place) : 1.0) > 0)) return;
    if (HAS(UPDATE)) {
        const u64 key = draw64(key_of(seed, hop, first_instance + owners[entry], nodes[entry]), OF_UPDATE);
        const i64 action =
            ask(update, graph, hop, degree, graph.degree(other), graph.weight(place), false, false, uniform(key, edge));
        joins[index] = action == MOVE;
        if (action != MOVE && action != STAY && action != STOP) graph.report(BAD_ACTION);
        if (action != MOVE && action != STAY) return;
    }
    sources[index] = other;
}
