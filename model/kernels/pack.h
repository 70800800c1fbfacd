// Quantises weights as they are loaded. Unlike torch's operators, this rounds alike on every CPU.
#pragma once
#include "int4.h"
#include "int8.h"
#include "pointwise.h"
#include "pool.h"

// Four bytes at a time, into the place of one output.
INLINE void interleave(uint8_t (*to)[PANEL][4], int output, const int8_t* bytes, int quads) {
    for (int quad = 0; quad < quads; quad++) memcpy(to[quad][output], bytes + 4 * quad, 4);
}

// The twin of `round_weights` in rounding.py.
APART inline void quantise(const Floats x[4], Int8Block& block, int output, bool) {
    Floats squares{}, peaks{};
    UNROLLED for (int i = 0; i < 4; i++) squares += x[i] * x[i], peaks = larger(peaks, magnitude(x[i]));
    squares = by_sum(squares);
    float least_scale = most(LEAST_SCALE, most(largest(peaks) / LIMIT, sqrtf(most(squares[0], squares[2])) / NORM));
    // Rounded up to a bfloat16 value. Rounding down could let a sum overflow.
    uint32_t bits = (read<uint32_t>(&least_scale) + 0xffff) & 0xffff0000;
    block.scales[output].bits = bits >> 16;
    Ints whole[4];
    UNROLLED for (int i = 0; i < 4; i++) whole[i] = nearest(x[i] / read<float>(&bits));
    int8_t bytes[BLOCK];
    store_bytes(bytes, whole);
    for (int8_t& byte : bytes) byte ^= 0x80;
    interleave(block.values, output, bytes, BLOCK / 4);
}

// For each lane, value(i) of the nearest level i.
template <class Value> INLINE Wide at_nearest_level(Wide x, const Value& value) {
    Wide found = spread(value(0));
    UNROLLED for (int i = 1; i < 16; i++)
        found = choose(x > (LEVELS[i - 1] + LEVELS[i]) / 2.0f, spread(value(i)), found);
    return found;
}

// Each lane tries one value for the block's largest weight, rounds the block, and fits a scale to the result.
inline float best_scale(const float* weights, float peak) {
    constexpr float TRIALS[] = {35, 37, 39, 41, 43, 45, 47, 49, -35, -37, -39, -41, -43, -45, -47, -49};
    float best_fit = 0, scale = 0, inverse = 1 / peak;
    for (int first = 0; first < 16; first += WIDE) {
        Wide trials = load_wide(TRIALS + first), products{}, squares{};
        for (int i = 0; i < BLOCK; i++) {
            float weight = weights[i] * inverse;
            Wide levels = at_nearest_level(trials * weight, [](int level) { return float(LEVELS[level]); });
            products += levels * weight, squares += levels * levels;
        }
        Wide scales = products / squares, fits = products * scales;
        for (int lane = 0; lane < WIDE; lane++)
            if (fits[lane] > best_fit) best_fit = fits[lane], scale = scales[lane];
    }
    return scale * peak;
}

APART inline void quantise(const Floats x[4], Int4Block& block, int output, bool is_rough) {
    float weights[BLOCK];
    memcpy(weights, x, sizeof weights);
    // A NaN reaches every value of a transformed block, and so the peak and the scale.
    float peak = largest(larger(larger(magnitude(x[0]), magnitude(x[1])), larger(magnitude(x[2]), magnitude(x[3]))));
    float scale = is_rough || !(peak > LEAST_SCALE) ? peak / 41 : best_scale(weights, peak);
    uint32_t bits = (read<uint32_t>(&scale) + 0x8000) & 0xffff0000;
    block.scales[output].bits = bits >> 16;
    Ints places[4];
    for (int i = 0; i < BLOCK; i += WIDE) {
        Wide scaled = load_wide(weights + i) / read<float>(&bits);
        store((float*)places + i, nearest(at_nearest_level(scaled, [](int level) { return float(level); })));
    }
    int8_t bytes[BLOCK], pairs[BLOCK / 2];
    store_bytes(bytes, places);
    UNROLLED for (int at = 0; at < BLOCK; at += 8) {
        uint32_t both = read<uint32_t>(bytes + at) | read<uint32_t>(bytes + at + 4) << 4;
        memcpy(pairs + at / 2, &both, 4);
    }
    interleave(block.values, output, pairs, BLOCK / 8);
}

template <class Block, class T> void pack_panels(Pool& pool, const Matrix& matrix, const T* source, bool is_rough) {
    const long width = matrix.inputs, blocks = parts(width, BLOCK), outputs = matrix.outputs;
    pool.run(2 * parts(outputs, matrix.is_gated ? PANEL : STRIP), [&](int panel, int) {
        // A gated matrix takes its panels from its two halves in turn.
        long first = (matrix.is_gated ? panel / 2 : panel) * PANEL, half = matrix.is_gated ? panel % 2 * outputs : 0;
        for (int output = 0; output < PANEL; output++) {
            const T* row = source + (half + first + output) * width;
            for (long block = 0; block < blocks; block++) {
                Floats x[4] = {};
                UNROLLED for (int i = 0; i < 4; i++) {
                    int at = block * BLOCK + i * LANES, left = width - at;
                    if (first + output >= outputs || left <= 0) break;
                    x[i] = load(row + at, left);
                    if (matrix.centres) x[i] -= load(matrix.centres + at, left);
                    if (matrix.gains) x[i] /= larger(load(matrix.gains + at, left), splat(LEAST_SCALE));
                    x[i] *= 1.0f / BLOCK;
                }
                hadamard(x);
                quantise(x, ((Block*)matrix.panels)[panel * blocks + block], output, is_rough);
            }
        }
    });
}

// `source` is [outputs, inputs]. A gated matrix has twice the rows.
template <class Block> void pack(Pool& pool, const Matrix& matrix, const Table& source, bool is_rough) {
    if (source.format == FLOAT32) pack_panels<Block>(pool, matrix, (const float*)source.rows, is_rough);
    if (source.format == FLOAT16) pack_panels<Block>(pool, matrix, (const Half*)source.rows, is_rough);
    if (source.format == BFLOAT16) pack_panels<Block>(pool, matrix, (const Brain*)source.rows, is_rough);
}
