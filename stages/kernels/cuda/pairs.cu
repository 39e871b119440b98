// Score pairs of nodes, go back through that, and draw negatives. `Device` has the equations.
//
// Backward has no atomics. The pairs are sorted by the row that they add to, and each warp takes a stretch of them. It
// adds every run that begins there to its row, and leaves what it has of an earlier run for a second launch to add.

constexpr int PAIR_LANES = 8, STRETCH = 256;

HELPER float pair_term(float a, float b, bool rectified) { return rectified ? (a + b < 0.0f ? 0.0f : a + b) : a * b; }

KERNEL score_pairs(const int* pairs, i64 count, const float* left, i64 left_stride, const float* right,
                   i64 right_stride, const float* weight, i64 weight_stride, i64 width, i64 rectified, i64 relational,
                   i64 add, i64 outputs, float* scores) {
    const i64 wanted = thread_number() / PAIR_LANES, at = least(wanted, count - 1);
    const int lane = threadIdx.x % PAIR_LANES, source = pairs[3 * at];
    left += greatest(source, 0) * left_stride, right += greatest(pairs[3 * at + 1], 0) * right_stride;
    for (i64 output = 0; output < outputs; ++output) {
        const i64 row = (relational ? pairs[3 * at + 2] : output) * weight_stride;
        float total = 0.0f;
        for (int column = lane; column < width; column += PAIR_LANES)
            total += (weight ? weight[row + column] : 1.0f) * pair_term(left[column], right[column], rectified);
        for (int apart = PAIR_LANES / 2; apart; apart /= 2) total += __shfl_xor_sync(ALL_LANES, total, apart);
        float* out = scores + at * outputs + output;
        if (!lane && wanted < count) *out = source < 0 ? __int_as_float((int)0xFF800000u) : add ? *out + total : total;
    }
}

// `keys` are the sorted rows of `out`, and `order` their pairs; with neither, all add to row 0. `side` is 0 or 1 for the
// gradient of that end, and 2 for the weight's, from the one output that `gradient` points at. blockIdx.y picks 32 columns.
KERNEL pairs_back(const int* keys, const i64* order, i64 side, const int* pairs, i64 count, const float* left,
                  i64 left_stride, const float* right, i64 right_stride, const float* weight, i64 weight_stride,
                  i64 width, i64 rectified, i64 relational, const float* gradient, i64 outputs, float* out, i64 stride,
                  float* partials) {
    const i64 low = warp_number() * STRETCH, high = least(low + STRETCH, count);
    if (low >= count) return;
    const int wanted = 32 * blockIdx.y + lane_number(), column = least(wanted, width - 1);
    int current = keys ? keys[low] : 0;
    bool continued = low && (!keys || keys[low - 1] == current);
    float sum = 0.0f;
    const auto finish = [&] {
        if (wanted < width && continued) partials[warp_number() * width + column] = sum;
        else if (wanted < width && current >= 0) out[current * stride + column] += sum;
    };
    for (i64 done = low; done < high; done += 32) {
        const i64 entry = least(done + lane_number(), high - 1);
        const int mine = order ? order[entry] : entry, my_key = keys ? keys[entry] : 0;
        const int my_source = pairs[3 * (i64)mine], my_target = pairs[3 * (i64)mine + 1];
        const int my_row = relational ? pairs[3 * (i64)mine + 2] : 0;
        const float my_scale = gradient[mine * outputs];
        for (int lane = 0; lane < least(32, high - done); ++lane) {
            const int key = __shfl_sync(ALL_LANES, my_key, lane), at = __shfl_sync(ALL_LANES, mine, lane);
            const int source = __shfl_sync(ALL_LANES, my_source, lane), row = __shfl_sync(ALL_LANES, my_row, lane);
            const int target = __shfl_sync(ALL_LANES, my_target, lane);
            float scale = __shfl_sync(ALL_LANES, my_scale, lane);
            if (key != current) finish(), current = key, continued = false, sum = 0.0f;
            if (source < 0) continue;
            const float a = side != 0 || rectified ? left[source * left_stride + column] : 0.0f;
            const float b = side != 1 || rectified ? right[target * right_stride + column] : 0.0f;
            if (weight && side < 2) {
                scale *= weight[row * weight_stride + column];
                for (i64 output = 1; output < outputs; ++output)
                    scale += gradient[at * outputs + output] * weight[output * weight_stride + column];
            }
            sum += scale * (side == 2 ? pair_term(a, b, rectified) : rectified ? (float)(a + b > 0.0f) : a + b);
        }
    }
    finish();
}

// The first stretch that continues a run adds up all that do.
KERNEL join_stretches(const int* keys, i64 count, const float* partials, i64 width, float* out, i64 stride) {
    const i64 stretch = warp_number(), low = stretch * STRETCH, column = 32 * (i64)blockIdx.y + lane_number();
    if (!stretch || low >= count || column >= width) return;
    const int key = keys ? keys[low] : 0;
    if (key < 0 || (keys && keys[low - 1] != key) || (stretch > 1 && (!keys || keys[low - STRETCH - 1] == key))) return;
    i64 last = stretch, beyond = (count + STRETCH - 1) / STRETCH;
    while (beyond - last > 1) {
        const i64 middle = (last + beyond) >> 1;
        if (!keys || keys[middle * STRETCH] == key) last = middle;
        else beyond = middle;
    }
    float sum = 0.0f;
    for (i64 each = stretch; each <= last; ++each) sum += partials[each * width + column];
    out[key * stride + column] += sum;
}

KERNEL place_pairs(const int* pairs, i64 count, const int* sources, const int* targets, int* out) {
    const i64 at = 3 * thread_number();
    if (at >= 3 * count) return;
    out[at] = pairs[at] < 0 ? -1 : sources[pairs[at]];
    out[at + 1] = pairs[at] < 0 ? -1 : targets[pairs[at + 1]];
    out[at + 2] = pairs[at + 2];
}

// `outcrop.stages.graph.jit.rng.uniform`, times a count, rounded down.
HELPER i64 draw_below(u64 key, u64 counter, i64 count) {
    return (i64)((double)(i64)(draw64(key, counter) >> 12) * 0x1p-52 * (double)count);
}

// How many of the ascending `known` are at most `value`, each less `step` times its place.
HELPER i64 known_up_to(const int* known, i64 count, int step, i64 value) {
    i64 low = 0;
    while (low < count) {
        const i64 middle = (low + count) >> 1;
        if (known[middle] - step * middle <= value) low = middle + 1;
        else count = middle;
    }
    return low;
}

// A thread makes one row of `out`, bit for bit as the CPU does.
KERNEL draw_pairs(const i64* groups, i64 group_count, const int* others, const int* known, i64 first, i64 first_known,
                  i64 tags, i64 nodes, i64 one_type, i64 key, const int* names, const int* places, i64 count,
                  i64 negatives, int* out) {
    const i64 at = thread_number() / (negatives + 1), slot = thread_number() % (negatives + 1);
    if (at >= count) return;
    const i64* group = groups + 4 * last_at_most(groups + 1, 4, group_count, first + at);
    const i64 anchor = group[0] / tags, tag = group[0] % tags, name = names[anchor], size = group[3] - group[2];
    i64 other = others[at];
    if (slot) {
        known += group[2] - first_known;
        const i64 before = known_up_to(known, size, 0, name - 1);
        const bool hidden = one_type && !(before < size && known[before] == name);
        const i64 free = nodes - size - hidden, counter = (first + at - group[1]) * (negatives + 1);
        const i64 start = (slot - 1) * free / negatives, stop = slot * free / negatives;
        const u64 stream = draw64(draw64(key, name), tag);
        i64 pick = draw_below(stream, counter, free) + start + draw_below(stream, counter + slot, stop - start);
        if (pick >= free) pick -= free;
        if (hidden && pick >= name - before) ++pick;
        other = stop > start ? pick + known_up_to(known, size, 1, pick) : -1;
    }
    out += 3 * thread_number();
    out[tag & 1] = other < 0 ? -1 : anchor;
    out[1 - (tag & 1)] = other < 0 ? -1 : places[other];
    out[2] = tag >> 1;
}
