// Products of 8-bit blocks. A block's sum is exact on every CPU. rounding.py explains why it fits in 16 bits.
#pragma once
#include <math.h>

#include "tile.h"

constexpr float NORM = 179, LIMIT = 127, LEAST_SCALE = 1e-30f;

struct InputBlock {
    int8_t values[BLOCK];
    int32_t offsets;  // where the sum starts, or its two 16-bit halves; it cancels the 128 added to each stored weight
    float scale;
    float shift;  // only in a row's first block: the starting value of every output (see Balance in rounding.py)
};

struct Int8Block {
    uint8_t values[BLOCK / 4][PANEL][4];
    Brain scales[PANEL];

    // Weights 4 * quad to 4 * quad + 3 of WIDE outputs.
    INLINE WideInts weights(int quad, int output) const { return read<WideInts>(values[quad][output]); }
};

// These treat each eight lanes as a block of their own.
template <int BIT, class V> INLINE V butterfly(V x) {
    decltype(x < x) signs;
    UNROLLED for (int i = 0; i < int(sizeof x / 4); i++) signs[i] = i & BIT ? INT32_MIN : 0;
    return partner<BIT>(x) + (V)((decltype(signs))x ^ signs);
}

template <class V> INLINE void hadamard(V x[4]) {
    UNROLLED for (int i = 0; i < 4; i++) x[i] = butterfly<4>(butterfly<2>(butterfly<1>(x[i])));
    V a = x[0] + x[1], b = x[0] - x[1], c = x[2] + x[3], d = x[2] - x[3];
    x[0] = a + c, x[1] = b + d, x[2] = a - c, x[3] = b - d;
}

// Adds up lanes 0, 1, 4 and 5, which feed one 16-bit sum, and lanes 2, 3, 6 and 7, which feed the other.
template <class V> INLINE V by_sum(V x) {
    x += partner<4>(x);
    return x + partner<1>(x);
}

// Rounds `count` blocks. `read_eight(i)` gives the eight inputs from i on.
template <class Read> INLINE void round_blocks(const Read& read_eight, int count, InputBlock* blocks) {
    Wide x[4], squares{}, peaks{};
    UNROLLED for (int i = 0; i < 4; i++) {
        Floats eights[WIDE / LANES];
        UNROLLED for (int at = 0; at < WIDE / LANES; at++) eights[at] = read_eight(at * BLOCK + i * LANES);
        x[i] = join(eights);
    }
    hadamard(x);
    UNROLLED for (int i = 0; i < 4; i++) {
        squares = multiply_add(x[i], x[i], squares);
        peaks = larger(peaks, larger(magnitude(x[i]), magnitude(x[i] + partner<1>(x[i]))));
    }
    squares = by_sum(squares);
    peaks = larger(peaks, partner<4>(peaks)), peaks = larger(peaks, partner<2>(peaks));
    peaks = larger(peaks, partner<1>(peaks));
    // The order of these arguments lets a NaN reach the scale, and so the outputs, instead of being hidden.
    Wide scales = larger(peaks * (1 / LIMIT), root(larger(squares, partner<2>(squares))) * (1 / NORM));
    Wide inverses = 1 / larger(scales, spread(LEAST_SCALE));
    WideInts whole[4];
    UNROLLED for (int i = 0; i < 4; i++) whole[i] = nearest(x[i] * inverses);
    WideBits offsets{};
    UNROLLED for (int i = 0; i < 4; i++) offsets -= (WideBits)whole[i];
    offsets = by_sum(offsets) << 7;
    offsets = WIDE == PANEL ? offsets + partner<2>(offsets) : (offsets & 0xffff) | partner<2>(offsets) << 16;
    UNROLLED for (int at = 0; at < WIDE / LANES; at++) {
        if (at == count) break;
        Ints own[] = {eight(whole[0], at), eight(whole[1], at), eight(whole[2], at), eight(whole[3], at)};
        store_bytes(blocks[at].values, own);
        blocks[at].offsets = offsets[at * LANES], blocks[at].scale = scales[at * LANES];
    }
}

inline void round_row(const Matrix& matrix, const float* row, InputBlock* blocks) {
    const int width = matrix.inputs;
    const float* gains = matrix.gains;
    Floats shifts{};
    for (int i = 0; matrix.centres && i < width; i += LANES)
        shifts = multiply_add(load(row + i, width - i), load(matrix.centres + i, width - i), shifts);
    blocks->shift = total(shifts);

    int first = 0;
    auto gained = [&](int at) { return gains ? load(row + at) * load(gains + at) : load(row + at); };
    for (; first + 4 * WIDE <= width; first += 4 * WIDE)
        round_blocks([&](int i) { return gained(first + i); }, WIDE / LANES, blocks + first / BLOCK);
    if (first == width) return;
    float end[4 * WIDE] = {};
    for (int i = first; i < width; i++) end[i - first] = gains ? row[i] * gains[i] : row[i];
    round_blocks([&](int i) { return load(end + i); }, parts(width - first, BLOCK), blocks + first / BLOCK);
}

// Both tiles multiply inputs [ROWS, blocks] by INTEGER_PANELS panels, into outputs [ROWS, STRIP].
constexpr int INTEGER_PANELS = WIDE / LANES;

#ifdef HAS_AVX512

// Fetches a little ahead in each of the two panels, and then in the two that follow them.
template <class Block> INLINE void prefetch_both_panels(const Block* weights, const Block* end, long blocks) {
    constexpr int AHEAD = 4608 / sizeof(Block);
    const Block* later = weights + AHEAD + (weights + AHEAD >= end ? blocks : 0);
    UNROLLED for (int at = 0; at < int(sizeof(Block)); at += CACHE_LINE)
        __builtin_prefetch((const char*)later + at), __builtin_prefetch((const char*)(later + blocks) + at);
}

template <int ROWS, class Block>
APART void integer_tile(const InputBlock* inputs, const Block* weights, long blocks, float* outputs,
                        Prefetcher& shared) {
    Prefetcher ahead = shared;
    Wide totals[ROWS][2];
    UNROLLED for (int row = 0; row < ROWS; row++) totals[row][0] = totals[row][1] = spread(inputs[row * blocks].shift);
    for (const Block* end = weights + blocks; weights < end; weights++, inputs++) {
        if (ahead.next) ahead.advance();
        else prefetch_both_panels(weights, end, blocks);
        WideInts sums[ROWS][2];
        UNROLLED for (int row = 0; row < ROWS; row++)
            sums[row][0] = sums[row][1] = spread<WideInts>(inputs[row * blocks].offsets);
        UNROLLED for (int quad = 0; quad < BLOCK / 4; quad++) {
            WideInts left = weights->weights(quad, 0), right = weights[blocks].weights(quad, 0);
            UNROLLED for (int row = 0; row < ROWS; row++) {
                WideInts input = spread<WideInts>(read<int32_t>(inputs[row * blocks].values + 4 * quad));
                add_quad_products(sums[row][0], left, input);
                add_quad_products(sums[row][1], right, input);
            }
        }
        Wide scales[2] = {load_wide(weights->scales), load_wide(weights[blocks].scales)};
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int panel = 0; panel < 2; panel++) {
                Wide sum = __builtin_convertvector(sums[row][panel], Wide);
                totals[row][panel] = multiply_add(sum, scales[panel] * inputs[row * blocks].scale, totals[row][panel]);
            }
    }
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int panel = 0; panel < 2; panel++)
            store(outputs + row * STRIP + panel * PANEL, totals[row][panel]);
    shared = ahead;
}

#else

template <int ROWS, class Block>
APART void integer_tile(const InputBlock* inputs, const Block* weights, long blocks, float* outputs,
                        Prefetcher& shared) {
    Prefetcher ahead = shared;
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int i = 0; i < PANEL; i += LANES)
            store(outputs + row * STRIP + i, splat(inputs[row * blocks].shift));
    for (const Block* end = weights + blocks; weights < end; weights++, inputs++) {
        ahead.advance();
        asm("" ::: "memory");  // Keeps the outputs in memory, so that the registers are free for the sums.
        Words sums[ROWS][2];
        UNROLLED for (int row = 0; row < ROWS; row++)
            sums[row][0] = sums[row][1] = (Words)splat(inputs[row * blocks].offsets);
        UNROLLED for (int quad = 0; quad < BLOCK / 4; quad++) {
            Words low = (Words)weights->weights(quad, 0), high = (Words)weights->weights(quad, LANES);
            pin(low), pin(high);
            UNROLLED for (int row = 0; row < ROWS; row++) {
                Words input = (Words)splat(read<int32_t>(inputs[row * blocks].values + 4 * quad));
                pin(sums[row][0] += pair_products(low, input));
                pin(sums[row][1] += pair_products(high, input));
            }
        }
        Floats scales[2] = {load(weights->scales), load(weights->scales + LANES)};
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int half = 0; half < 2; half++) {
                float* output = outputs + row * STRIP + half * LANES;
                Floats sum = __builtin_convertvector(pair_sums(sums[row][half]), Floats);
                store(output, multiply_add(sum, scales[half] * inputs[row * blocks].scale, load(output)));
            }
    }
    shared = ahead;
}

#endif
