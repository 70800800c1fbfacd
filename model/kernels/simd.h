// Vectors. Every instruction that belongs to one kind of CPU is in this file, and every kind gives the same bits.
// `Floats` has eight lanes everywhere. `Wide` is the CPU's widest, so no result may depend on how many lanes it has.
#pragma once
#include <stdint.h>
#include <string.h>

#include <utility>

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define HAS_AVX2 1
#include <immintrin.h>
#if defined(__AVX512VNNI__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define HAS_AVX512 1
#endif
#endif

#define INLINE inline __attribute__((always_inline))
#define APART __attribute__((noinline))  // a hot loop that should have the registers to itself
#define UNROLLED _Pragma("GCC unroll 16")

constexpr int LANES = 8, CACHE_LINE = 64;
typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint32_t Bits __attribute__((vector_size(32)));
typedef int16_t Shorts __attribute__((vector_size(32)));
typedef uint16_t Words __attribute__((vector_size(32)));  // their sums wrap around
typedef uint16_t HalfBits __attribute__((vector_size(16)));
#ifdef HAS_AVX512
constexpr int WIDE = 16;
#else
constexpr int WIDE = 8;
#endif
typedef float Wide __attribute__((vector_size(4 * WIDE)));
typedef int32_t WideInts __attribute__((vector_size(4 * WIDE)));
typedef uint32_t WideBits __attribute__((vector_size(4 * WIDE)));
struct Half { uint16_t bits; };
struct Brain { uint16_t bits; };  // bfloat16

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T most(T a, T b) { return a > b ? a : b; }
INLINE int parts(int whole, int part) { return (whole + part - 1) / part; }

template <class T> INLINE T read(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE Floats splat(float x) { return Floats{x, x, x, x, x, x, x, x}; }
INLINE Ints splat(int32_t x) { return Ints{x, x, x, x, x, x, x, x}; }
template <class V = Wide, class T> INLINE V spread(T x) { return x - V{}; }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
template <class V> INLINE V magnitude(V x) { return (V)((decltype(x < x))x & 0x7fffffff); }
INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const Brain* from) { return (Floats)(__builtin_convertvector(read<HalfBits>(from), Bits) << 16); }
template <class V> INLINE void store(float* to, V x) { memcpy(to, &x, sizeof x); }

// Rounds to the nearest integer, for magnitudes below 2^22. Adding 1.5 * 2^23 leaves that integer in the low bits.
template <class V> INLINE auto nearest(V x) { return (decltype(x < x))(x + 0x1.8p23f) - 0x4b400000; }

#ifdef HAS_AVX2

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE HalfBits to_half(Floats x) { return (HalfBits)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Words pair_products(Words a, Words b) { return (Words)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE Ints pair_sums(Words x) { return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }

INLINE void store_bytes(int8_t* to, const Ints x[4]) {
    __m256i low = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]);
    __m256i high = _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]);
    __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7});
    memcpy(to, &bytes, sizeof bytes);
}

// Holds a value in a register here, so that the compiler neither regroups a sum nor loads an operand twice.
INLINE void pin(Words& x) { asm("" : "+x"(x)); }

#else

INLINE bool any(Bits x) {
    uint64_t words[4];
    memcpy(words, &x, sizeof x);
    return words[0] | words[1] | words[2] | words[3];
}

INLINE Floats each_multiply_add(Floats a, Floats b, Floats c) {
    for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}

#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return each_multiply_add(a, b, c); }
#else
APART inline Floats multiply_add(Floats a, Floats b, Floats c) {
    // The product is exact in double. Rounding the sum twice equals rounding it once, unless the first rounding lands
    // halfway between two floats or among the subnormal ones. Only then is the C library's slow function needed.
    typedef double Doubles __attribute__((vector_size(64)));
    typedef uint64_t Longs __attribute__((vector_size(64)));
    Doubles sum = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);
    sum += __builtin_convertvector(c, Doubles);
    Floats rounded = __builtin_convertvector(sum, Floats);
    Bits halfway = (__builtin_convertvector((Longs)sum, Bits) & 0x1fffffff) ^ 0x10000000;
    Bits size = (Bits)rounded & 0x7fffffff, doubts = ((halfway - 1) | ((size - 0x800001) & ~(size - 1))) >> 31;
    return __builtin_expect(any(doubts), 0) ? each_multiply_add(a, b, c) : rounded;
}
#endif

INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }

// The factors 2^112 and 2^-112 move between the two formats' exponent biases.
INLINE Floats load(const Half* from) {
    Bits half = __builtin_convertvector(read<HalfBits>(from), Bits), size = half & 0x7fff;
    Bits not_finite = (0 - ((size + 0x400) >> 15)) & 0x7f800000;
    return (Floats)((Bits)((Floats)(size << 13) * 0x1p112f) | not_finite | (half & 0x8000) << 16);
}

INLINE HalfBits to_half(Floats x) {
    Bits size = (Bits)(magnitude(x) * 0x1p-112f);
    size = ((size + 0xfff + (size >> 13 & 1)) >> 13 & 0x7fff) | ((Bits)(x != x) & 0x7e00);
    return __builtin_convertvector(size | ((Bits)x >> 16 & 0x8000), HalfBits);
}

// Unsigned bytes times signed bytes, with neighbouring products added.
INLINE Words pair_products(Words a, Words b) {
    return (a & 0xff) * (Words)((Shorts)(b << 8) >> 8) + (a >> 8) * (Words)((Shorts)b >> 8);
}

INLINE Ints pair_sums(Words x) { return ((Ints)((Bits)x << 16) >> 16) + ((Ints)x >> 16); }

INLINE void store_bytes(int8_t* to, const Ints x[4]) {
    for (int i = 0; i < 4 * LANES; i++) to[i] = x[i / LANES][i % LANES];
}

INLINE void pin(Words&) {}

#endif

#ifdef HAS_AVX512

INLINE Wide multiply_add(Wide a, Wide b, Wide c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Wide larger(Wide a, Wide b) { return _mm512_max_ps(a, b); }
INLINE Wide choose(WideInts mask, Wide yes, Wide no) { return mask ? yes : no; }
INLINE Wide load_wide(const float* from) { return read<Wide>(from); }
INLINE Wide load_wide(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE Wide load_wide(const Brain* from) { return (Wide)((WideBits)_mm512_cvtepu16_epi32(read<__m256i>(from)) << 16); }

// Adds four products of unsigned and signed bytes to each sum. With the intrinsic, GCC copies the sums about.
INLINE void add_quad_products(WideInts& sums, WideInts a, WideInts b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}

INLINE Wide root(Wide x) { return _mm512_sqrt_ps(x); }
INLINE Wide join(const Floats* eights) { return _mm512_insertf32x8(_mm512_castps256_ps512(eights[0]), eights[1], 1); }
INLINE Ints eight(WideInts x, int at) {
    return (Ints)(at ? _mm512_extracti32x8_epi32((__m512i)x, 1) : _mm512_castsi512_si256((__m512i)x));
}

INLINE uint32_t lanes_above(Wide a, Wide b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

INLINE WideInts look_up(const uint8_t table[16], WideBits places) {
    return (WideInts)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)places);
}

#else

template <class T> INLINE Wide load_wide(const T* from) { return load(from); }
INLINE Wide join(const Floats* eights) { return *eights; }
INLINE Ints eight(WideInts x, int) { return x; }

INLINE Wide root(Wide x) {
#ifdef HAS_AVX2
    return _mm256_sqrt_ps(x);
#else
    UNROLLED for (int i = 0; i < WIDE; i++) x[i] = __builtin_sqrtf(x[i]);
    return x;
#endif
}

// A bit for each lane in which a > b.
INLINE uint32_t lanes_above(Wide a, Wide b) {
#ifdef HAS_AVX2
    return _mm256_movemask_ps((Wide)(a > b));
#else
    uint32_t lanes = 0;
    UNROLLED for (int i = 0; i < WIDE; i++) lanes |= (a[i] > b[i]) << i;
    return lanes;
#endif
}

// Each byte of `places` is below 16, and is replaced by that byte of the table.
#ifdef HAS_AVX2
INLINE WideInts look_up(const uint8_t table[16], WideBits places) {
    return (WideInts)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)places);
}
#else
APART inline WideInts look_up(const uint8_t table[16], WideBits places) {
    uint8_t bytes[sizeof places];
    memcpy(bytes, &places, sizeof places);
    for (uint8_t& byte : bytes) byte = table[byte];
    return read<WideInts>(bytes);
}
#endif

#endif

INLINE void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// A load and a store for the end of a row. Lanes past `count` read as zero and are not written.
template <class T> INLINE Floats load(const T* from, int count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    T padded[LANES] = {};
    UNROLLED for (int i = 0; i < LANES - 1; i++)
        if (i < count) padded[i] = from[i];
    return load(padded);
}

INLINE void store(float* to, Floats x, int count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, x);
    UNROLLED for (int i = 0; i < LANES - 1; i++)
        if (i < count) to[i] = x[i];
}

template <int BIT, class V, size_t... LANE> INLINE V partner(V x, std::index_sequence<LANE...>) {
    return V{x[LANE ^ BIT]...};
}

// Lane i takes lane i ^ BIT.
template <int BIT, class V> INLINE V partner(V x) { return partner<BIT>(x, std::make_index_sequence<sizeof x / 4>()); }

INLINE float total(Floats x) {
    x += partner<4>(x);
    x += partner<2>(x);
    return x[0] + x[1];
}

INLINE float largest(Floats x) {
    x = larger(x, partner<4>(x));
    x = larger(x, partner<2>(x));
    return most(x[0], x[1]);
}

// exp(x). It returns exactly zero below -87, which attention's masking relies on.
INLINE Wide exponential(Wide x) {
    WideInts vanishes = x < -87.0f;
    x = choose(x > 88.0f, spread(88.0f), larger(spread(-87.0f), x));
    WideInts power = nearest(x * 1.44269504f);
    Wide twos = __builtin_convertvector(power, Wide);
    // ln 2 is split in two for accuracy. The larger part has so few bits that its product is exact.
    Wide rest = multiply_add(twos, spread(-1.42860682e-6f), multiply_add(twos, spread(-0.693145752f), x));
    constexpr float TAYLOR[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1, 1};
    Wide series = spread(1 / 5040.0f);
    UNROLLED for (float term : TAYLOR) series = multiply_add(series, rest, spread(term));
    return choose(vanishes, Wide{}, series * (Wide)((WideBits)(power + 127) << 23));
}
