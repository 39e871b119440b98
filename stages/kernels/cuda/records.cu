// Rows between blocks and records, whose forms `outcrop.stages.kernels.record_sizes` describes.
// (bits, rank, first) say which nodes a record has rows for. One warp moves one row.

// A node's row in a record, or -1. Null bits stand for every node.
HELPER i64 row_of(const u64* bits, const u32* rank, i64 first, i64 node) {
    if (!bits) return node - first;
    return is_set(bits, node) ? set_before(bits, rank, node) - first : -1;
}

KERNEL list_nodes(const u64* bits, const u32* rank, i64 first, i64 low, i64 high, i64* nodes) {
    const i64 node = low + thread_number(), row = node < high ? row_of(bits, rank, first, node) : -1;
    if (row >= 0) nodes[row] = node;
}

// Scatter the place of each row of the record at word `start` into `where`.
KERNEL locate(const u64* bits, const u32* rank, i64 first, i64 low, i64 high, const u32* memory, i64 start,
              i64 row_words, i64 packed, i64* where) {
    const i64 node = low + thread_number(), row = node < high ? row_of(bits, rank, first, node) : -1;
    if (row >= 0) where[node] = (start + (packed ? memory[start + row] : row * row_words)) << 16;
}

// The store holds only finite features. Scaling an integer keeps subnormal halves, though float ones are flushed.
HELPER float widen(u32 half) {
    const int exponent = half >> 10 & 31, fraction = half & 1023;
    const float size = exponent ? __int_as_float((exponent + 112) << 23 | fraction << 13) : fraction * 0x1p-24f;
    return half >> 15 ? -size : size;
}

// Row i of `out` = the record's row for nodes[i], or zeros. `value_bytes` is 4 or 2, or 0 for a packed record.
// With `half`, its values are bfloat16.
KERNEL gather_rows(const u64* bits, const u32* rank, i64 first, const void* record, i64 value_bytes, i64 half,
                   i64 columns, const i64* nodes, i64 count, float* out, i64 stride) {
    if (warp_number() >= count) return;
    const i64 row = row_of(bits, rank, first, nodes[warp_number()]);
    out += warp_number() * stride;
    if (row < 0) {
        for (i64 column = lane_number(); column < columns; column += 32) out[column] = 0.0f;
    } else if (value_bytes == 4 || (value_bytes && half)) {
        const u32* values = (const u32*)record + row * ((columns + half) >> half);
        for (i64 column = lane_number(); column < columns; column += 32) out[column] = value_at(values, column, half);
    } else if (value_bytes == 2) {
        const unsigned short* values = (const unsigned short*)record + row * columns;
        for (i64 column = lane_number(); column < columns; column += 32) out[column] = widen(values[column]);
    } else {
        const u32* masks = (const u32*)record + ((const u32*)record)[row];
        const u32* values = masks + mask_words(columns);
        i64 next = 0;
        for (i64 column = lane_number(); column < columns; column += 32) {
            const u32 mask = masks[column >> 5];
            out[column] = mask >> lane_number() & 1 ? value_at(values, next + __popc(mask & lanes_before()), half) : 0.0f;
            next += __popc(mask);
        }
    }
}

// Copy the rows of `nodes` to a record of their own. With no `row_words` both are packed, in two steps as in `pack_rows`.
KERNEL select_rows(i64 write, const u64* bits, const u32* rank, i64 first, const u32* record, i64 row_words,
                   const i64* nodes, i64 count, u32* out) {
    const i64 index = warp_number();
    if (index >= count) return;
    const i64 row = row_of(bits, rank, first, nodes[index]);
    const i64 low = row_words ? row * row_words : record[row], words = row_words ? row_words : record[row + 1] - low;
    if (write) {
        const i64 start = row_words ? index * row_words : out[index];
        for (i64 word = lane_number(); word < words; word += 32) out[start + word] = record[low + word];
    } else if (lane_number() == 0) {
        out[index + 1] = (u32)words;
        if (index == 0) out[0] = (u32)count + 1;
    }
}

KERNEL expand_codes(const u32* codes, i64 words, const float* entries, i64 span, i64 count, i64 width, float* out) {
    const i64 row = warp_number();
    if (row >= count) return;
    for (int column = lane_number(); column < width; column += 32)
        out[row * width + column] = decoded(codes + row * words, entries, (int)span, column);
}

// The nearest bfloat16, or the even one of two.
HELPER unsigned short narrow(float value) {
    const u32 bits = __float_as_uint(value);
    return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
}

// Without `write`, put the size of each packed row where a running sum turns it into the record's offsets.
// With it, scatter the rows to those offsets.
KERNEL pack_rows(i64 write, const float* block, i64 stride, i64 count, i64 columns, i64 half, u32* record) {
    const i64 row = warp_number(), words = mask_words(columns);
    if (row >= count) return;
    const i64 start = write ? record[row] : 0;
    i64 next = (start + words) << half;
    for (i64 word = 0; word < words; ++word) {
        const i64 column = 32 * word + lane_number();
        const float value = column < columns ? block[row * stride + column] : 0.0f;
        const u32 mask = __ballot_sync(ALL_LANES, value != 0.0f);
        if (write && value != 0.0f) {
            const i64 at = next + __popc(mask & lanes_before());
            if (half) ((unsigned short*)record)[at] = narrow(value);
            else ((float*)record)[at] = value;
        }
        if (write && lane_number() == 0) record[start + word] = mask;
        next += __popc(mask);
    }
    if (!write && lane_number() == 0) {
        record[row + 1] = (u32)((next + half) >> half);
        if (row == 0) record[0] = (u32)count + 1;
    }
}
