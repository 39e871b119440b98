// Bias, ReLU and dropout in one pass, their gradient, and the loss. One warp takes one row.

KERNEL activate(const float* __restrict__ source, const float* __restrict__ bias, i64 relu, double dropout, i64 key,
                const int* names, const i64* nodes, i64 count, i64 width, float* __restrict__ out) {
    const i64 row = warp_number();
    if (row >= count) return;
    const u32 threshold = (u32)(dropout * 0x1p32);
    const float scale = threshold ? (float)(1 / (1 - dropout)) : 1.0f;
    const u64 own = threshold ? draw64(key, names[nodes[row]]) : 0;
#pragma unroll 4
    for (i64 column = lane_number(); column < width; column += 32) {
        float value = source[row * width + column] + (bias ? bias[column] : 0.0f);
        if (relu && value <= 0.0f) value = 0.0f;  // so that NaN goes through
        out[row * width + column] = draw32(own, (u32)column) >= threshold ? value * scale : 0.0f;
    }
}

KERNEL mask_gradient(const float* __restrict__ gradient, const float* __restrict__ activation, double scale, i64 count,
                     i64 width, float* __restrict__ out) {
    const i64 row = warp_number();
    if (row >= count) return;
#pragma unroll 4
    for (i64 at = row * width + lane_number(); at < (row + 1) * width; at += 32) {
        const float value = gradient[at] * (float)scale;
        out[at] = activation[at] != 0.0f ? value : 0.0f;
    }
}

// Row b of `out` = the sum of the rows that fall to thread block b, of `blocks`; blockIdx.y picks 32 columns.
// With one thread block, the sum is added to `out`.
KERNEL sum_rows(const float* __restrict__ source, i64 count, i64 width, i64 blocks, float* __restrict__ out) {
    __shared__ float sums[WARPS][32];
    const i64 column = 32 * (i64)blockIdx.y + lane_number();
    float sum = 0.0f;
    if (column < width) {
#pragma unroll 4
        for (i64 row = warp_number(); row < count; row += blocks * WARPS) sum += source[row * width + column];
    }
    sums[threadIdx.x >> 5][lane_number()] = sum;
    __syncthreads();
    if (threadIdx.x >= 32 || column >= width) return;
    for (int warp = 1; warp < WARPS; ++warp) sum += sums[warp][lane_number()];
    out[blockIdx.x * width + column] = blocks == 1 ? out[column] + sum : sum;
}

// The first largest logit of a row, and its column, in every lane. The largest is NaN if any logit is.
HELPER float largest(const float* logits, i64 width, int& at) {
    float best = logits[0];
    at = 0;
    for (int column = lane_number(); column < width; column += 32)
        if (logits[column] > best || logits[column] != logits[column]) best = logits[column], at = column;
    for (int apart = 1; apart < 32; apart *= 2) {
        const float other = __shfl_xor_sync(ALL_LANES, best, apart);
        const int other_at = __shfl_xor_sync(ALL_LANES, at, apart);
        if (other > best || other != other || (other == best && other_at < at)) best = other, at = other_at;
    }
    return best;
}

KERNEL cross_entropy(const float* logits, const int* labels, const i64* nodes, i64 count, i64 width, double scale,
                     float* gradient, double* losses) {
    const i64 row = warp_number();
    if (row >= count) return;
    logits += row * width;
    int at;
    const float most = largest(logits, width, at);
    float sum = 0.0f;
    for (i64 column = lane_number(); column < width; column += 32) sum += expf(logits[column] - most);
    for (int apart = 1; apart < 32; apart *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, apart);
    const int label = labels[nodes[row]];
    for (i64 column = lane_number(); column < width; column += 32)
        gradient[row * width + column] = (expf(logits[column] - most) / sum - (column == label)) * (float)scale;
    if (lane_number() == 0) losses[row] = scale * (logf(sum) - (logits[label] - most));
}

// 1 where a row's largest logit is at its label, else 0, or NaN where that logit is not finite.
KERNEL mark_correct(const float* logits, const int* labels, const i64* nodes, i64 count, i64 width, double* marks) {
    const i64 row = warp_number();
    if (row >= count) return;
    int at;
    const float most = largest(logits + row * width, width, at);
    if (lane_number() == 0) marks[row] = (at == labels[nodes[row]]) + (most - most);
}

// out[row, head] = the dot product of that head's columns in two rows. A stride of 0 repeats one row.
KERNEL dot_by_head(const float* left, i64 left_stride, const float* right, i64 right_stride, i64 channels, i64 count,
                   i64 heads, float* out, i64 stride) {
    const i64 row = warp_number();
    if (row >= count) return;
    for (i64 head = 0; head < heads; ++head) {
        float total = 0.0f;
        for (i64 column = head * channels + lane_number(); column < (head + 1) * channels; column += 32)
            total += left[row * left_stride + column] * right[row * right_stride + column];
        for (int apart = 16; apart; apart /= 2) total += __shfl_xor_sync(ALL_LANES, total, apart);
        if (lane_number() == 0) out[row * stride + head] = total;
    }
}
