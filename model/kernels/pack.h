// Quantises weights as they are loaded. Unlike torch's operators, this rounds alike on every CPU.
#pragma once
#include "int8.h"
#include "pointwise.h"
#include "pool.h"

// Four bytes at a time, into the place of one output.
INLINE void interleave(uint8_t (*to)[PANEL][4], int output, const int8_t* bytes, int quads) {
    for (int quad = 0; quad < quads; quad++) memcpy(to[quad][output], bytes + 4 * quad, 4);
}

// The twin of `round_weights` in rounding.py.
INLINE void quantise(const Floats x[4], Int8Block& block, int output) {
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

template <class Block, class T> void pack_panels(Pool& pool, const Matrix& matrix, const T* source) {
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
                quantise(x, ((Block*)matrix.panels)[panel * blocks + block], output);
            }
        }
    });
}

// `source` is [outputs, inputs]. A gated matrix has twice the rows.
template <class Block> void pack(Pool& pool, const Matrix& matrix, const Table& source) {
    if (source.format == FLOAT32) pack_panels<Block>(pool, matrix, (const float*)source.rows);
    if (source.format == FLOAT16) pack_panels<Block>(pool, matrix, (const Half*)source.rows);
    if (source.format == BFLOAT16) pack_panels<Block>(pool, matrix, (const Brain*)source.rows);
}
