// Rows of a sparse product; see row_kernels.py. A warp makes one row, adding its terms in the CPU's order.
//
// Each row has a table to itself, from `places[row]` on, and leaves its entries at the front of it, as
// column << 32 | the bits of the weight. The table's size shows which of two kinds it is:
//
//   [keys | sums]    a hash table that is at most half full, and is sorted afterwards. It is no longer than a bitmap
//   [sums | bitmap]  a first pass marks the row's columns, and a column's sum is at its rank, so nothing is sorted

constexpr u64 EMPTY = ~0ull;
constexpr u32 MAGNITUDE = 0x7FFFFFFFu, INFINITE = 0x7F800000u;

// One row of the left factor, and the right factor.
struct Terms {
    i64 begin, end;
    const int* columns;
    const float* weights;
    const i64 *right_offsets, *right_starts;
    const int* right_columns;
    const float* right_weights;

    // Add each term to `*place(column)`, unless that is null. The lanes look up 32 rows of the right factor at once,
    // and then share each row's entries.
    template <class Place>
    HELPER void add_to(Place place) const {
        for (i64 first = begin; first < end; first += 32) {
            const i64 at = least(first + lane_number(), end - 1), other = columns[at];
            const i64 start = right_starts[other], stop = start + right_offsets[other + 1] - right_offsets[other];
            const float weight = weights ? weights[at] : 1.0f;
            for (int lane = 0; lane < least(32, end - first); ++lane) {
                const i64 low = __shfl_sync(ALL_LANES, start, lane);
                const i64 high = __shfl_sync(ALL_LANES, stop, lane);
                const double scale = __shfl_sync(ALL_LANES, weight, lane);
                for (i64 entry = low + lane_number(); entry < high; entry += 32) {
                    const int column = right_columns[entry];
                    if (entry > low && right_columns[entry - 1] == column) continue;  // repeats share a lane
                    u64* sum = place(column);
                    if (!sum) continue;
                    double value = __longlong_as_double(*sum);
                    for (i64 each = entry; each < high && right_columns[each] == column; ++each)
                        value += scale * (right_weights ? right_weights[each] : 1.0f);
                    *sum = __double_as_longlong(value);
                }
                __syncwarp();
            }
        }
    }
};

HELPER u64 entry_of(u64 column, u64 sum) { return column << 32 | __float_as_uint((float)__longlong_as_double(sum)); }

// Move those of the first `count` entries that `keeps` to the front, and count them. All lanes ask it together.
template <class Keeps>
HELPER i64 compact(u64* entries, i64 count, Keeps keeps) {
    i64 filled = 0;
    for (i64 done = 0; done < count; done += 32) {
        const u64 entry = done + lane_number() < count ? entries[done + lane_number()] : 0;
        const bool wanted = keeps((u32)entry & MAGNITUDE);
        const u32 kept = __ballot_sync(ALL_LANES, wanted);
        __syncwarp();
        if (wanted) entries[filled + __popc(kept & lanes_before())] = entry;
        filled += __popc(kept);
    }
    __syncwarp();
    return filled;
}

HELPER i64 sum_by_hash(const Terms& terms, u64* keys, i64 slots) {
    u64* sums = keys + slots;
    for (i64 slot = lane_number(); slot < slots; slot += 32) keys[slot] = EMPTY, sums[slot] = 0;
    __syncwarp();
    terms.add_to([&](u64 column) {
        for (i64 slot = (u32)(column * 0x9E3779B9u) * (u64)slots >> 32;; slot = slot + 1 == slots ? 0 : slot + 1) {
            const u64 found = atomicCAS(keys + slot, EMPTY, column);
            if (found == EMPTY || found == column) return sums + slot;
        }
    });
    for (i64 slot = lane_number(); slot < slots; slot += 32) keys[slot] = entry_of(keys[slot], sums[slot]);
    return slots;
}

// A word of the bitmap has 32 columns in its low half, and how many come before them in its high half.
HELPER i64 sum_by_rank(const Terms& terms, u64* sums, u64* bitmap, i64 words) {
    for (i64 word = lane_number(); word < words; word += 32) bitmap[word] = 0;
    __syncwarp();
    terms.add_to([&](int column) -> u64* { return atomicOr(bitmap + (column >> 5), 1ull << (column & 31)), nullptr; });
    i64 count = 0;
    for (i64 done = 0; done < words; done += 32) {
        const u64 marks = done + lane_number() < words ? bitmap[done + lane_number()] : 0;
        if (!__ballot_sync(ALL_LANES, marks != 0)) continue;
        int through = __popcll(marks);
        for (int apart = 1; apart < 32; apart *= 2) {
            const int lower = __shfl_sync(ALL_LANES, through, (lane_number() - apart) & 31);
            if (lane_number() >= apart) through += lower;
        }
        if (marks) bitmap[done + lane_number()] = marks | (u64)(count + through - __popcll(marks)) << 32;
        count += __shfl_sync(ALL_LANES, through, 31);
    }
    for (i64 slot = lane_number(); slot < count; slot += 32) sums[slot] = 0;
    __syncwarp();
    terms.add_to([&](int column) {
        const u64 word = bitmap[column >> 5];
        return sums + (word >> 32) + __popc((u32)word & ((1u << (column & 31)) - 1));
    });
    for (i64 word = lane_number(); word < words; word += 32) {
        u64* sum = sums + (bitmap[word] >> 32);
        for (u32 marks = (u32)bitmap[word]; marks; marks &= marks - 1, ++sum)
            *sum = entry_of(32 * word + __ffs(marks) - 1, *sum);
    }
    __syncwarp();
    return count;
}

HELPER i64 count_from(const u64* entries, i64 count, u32 bar) {
    i64 found = 0;
    for (i64 at = lane_number(); at < count; at += 32) found += ((u32)entries[at] & MAGNITUDE) >= bar;
    for (int apart = 1; apart < 32; apart *= 2) found += __shfl_xor_sync(ALL_LANES, found, apart);
    return found;
}

// Keep the `most` largest entries, and the first of any that tie. Magnitudes sort as their bits do.
HELPER i64 keep_largest(u64* entries, i64 count, i64 most) {
    u32 bar = 0;
    for (u32 bit = 1u << 30; bit; bit >>= 1) bar += count_from(entries, count, bar + bit) >= most ? bit : 0;
    i64 ties = most - count_from(entries, count, bar + 1);
    return compact(entries, count, [&](u32 size) {
        const u32 tied = __ballot_sync(ALL_LANES, size == bar);
        const bool kept = size > bar || (size == bar && __popc(tied & lanes_before()) < ties);
        ties -= __popc(tied);
        return kept;
    });
}

// A row keeps its `most` largest entries of those whose magnitude has at least the bits `smallest`, which are not zero.
KERNEL multiply_rows(const i64* places, const i64* offsets, const int* columns, const float* weights, i64 count,
                     const i64* right_offsets, const i64* right_starts, const int* right_columns,
                     const float* right_weights, i64 nodes, i64 smallest, i64 most, u64* tables, i64* lengths) {
    const i64 row = warp_number();
    if (row >= count) return;
    const Terms terms = {offsets[row],  offsets[row + 1], columns,       weights,
                         right_offsets, right_starts,     right_columns, right_weights};
    const i64 size = places[row + 1] - places[row], words = mask_words(nodes);
    u64* table = tables + places[row];
    i64 filled = 0;
    if (size > words) filled = sum_by_rank(terms, table, table + size - words, words);
    else if (size) filled = sum_by_hash(terms, table, size / 2);
    filled = compact(table, filled, [&](u32 magnitude) { return magnitude >= smallest; });
    if (size <= words) sort_in_warp(table, filled);
    if (filled > most) filled = keep_largest(table, filled, most);
    if (!lane_number()) lengths[row] = filled;
}

// Lay the rows end to end, and set `overflow` if a weight is not finite.
KERNEL join_rows(const i64* places, const u64* tables, const i64* ends, i64 count, int* columns, u32* weights,
                 i64* overflow) {
    const i64 row = warp_number();
    if (row >= count) return;
    const i64 begin = row ? ends[row - 1] : 0;
    for (i64 at = begin + lane_number(); at < ends[row]; at += 32) {
        const u64 entry = tables[places[row] + at - begin];
        columns[at] = entry >> 32, weights[at] = (u32)entry;
        if (((u32)entry & MAGNITUDE) >= INFINITE) *overflow = 1;
    }
}
