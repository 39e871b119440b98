// What an algorithm's functions call once they are translated. operations.py says which operation needs which.

typedef __int128 i128;
typedef unsigned __int128 u128;

template <class T>
HELPER T loaded(const void* at, int bytes) {
    T value = 0;
    memcpy(&value, at, bytes);
    return value;
}

template <class To, class From>
HELPER To same_bits(From value) {
    return loaded<To>(&value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
}

template <class T>
HELPER void store(void* at, T value, int bytes) {
    memcpy(at, &value, bytes);
}

HELPER i64 as_signed(u64 value, int bits) { return (i64)(value << (64 - bits)) >> (64 - bits); }
HELPER i128 as_signed(u128 value, int bits) { return (i128)(value << (128 - bits)) >> (128 - bits); }

// What does not fit becomes the least integer, as on x86. A GPU's own conversion would give the nearest.
HELPER i64 truncated(double value) { return fabs(value) < 0x1p63 ? (i64)value : (i64)(1ull << 63); }

HELPER i128 clamped(i128 value, int bits) {
    const i128 most = ((i128)1 << (bits - 1)) - 1;
    return value > most ? most : value < ~most ? ~most : value;
}

HELPER i64 saturated(double value, int bits) {
    return value != value ? 0 : (i64)clamped(value >= 0x1p63 ? (i128)1 << 63 : truncated(value), bits);
}

HELPER int bit_length(u64 value) {
    for (int shift = 1; shift < 64; shift *= 2) value |= value >> shift;
    return __popcll(value);
}

// The groups of `group` bits in the opposite order.
HELPER u64 reversed(u64 value, int bits, int group) {
    u64 result = 0;
    for (int at = 0; at < bits; at += group) result = result << group | (value >> at & ((1u << group) - 1));
    return result;
}

// The bit of `llvm.is.fpclass`. Two stand for NaN, and eight for the numbers from -infinity up to infinity.
template <class T>
HELPER u64 class_of(T value) {
    if (value != value) return 3;
    const double size = fabs((double)value), least_normal = sizeof(T) == 8 ? 0x1p-1022 : 0x1p-126;
    const int rank = (size > 0) + (size >= least_normal) + (size > 0x1.fffffffffffffp1023);
    return copysign(1.0, (double)value) < 0 ? 32 >> rank : 64 << rank;
}

// In polar form, as CPython does it. Each number is a real and an imaginary part.
HELPER void complex_power(const double* base, const double* exponent, double* out) {
    const double size = hypot(base[0], base[1]), angle = atan2(base[1], base[0]);
    double length = pow(size, exponent[0]), phase = angle * exponent[0];
    if (exponent[1] != 0) length /= exp(angle * exponent[1]), phase += exponent[1] * log(size);
    if (exponent[0] == 0 && exponent[1] == 0) out[0] = 1, out[1] = 0;
    else if (size != 0) out[0] = length * cos(phase), out[1] = length * sin(phase);
    else out[0] = out[1] = exponent[1] != 0 || exponent[0] < 0 ? same_bits<double>(~0ull) : 0;
}
