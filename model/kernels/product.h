// A matrix product, with the norm that comes before it and the bias, activation or residual that follows.
#pragma once
#include "int4.h"
#include "int8.h"
#include "pointwise.h"
#include "pool.h"
#include "tile.h"

constexpr int BAND_ROWS = 96;  // rows in one task, few enough that their inputs stay in the second-level cache
constexpr int PREFETCH_BYTES = 2048;

// Calls body(row) for each row. A task has several rows, because one is too little work to hand to a thread.
template <class Body> void for_each_row(Pool& pool, int rows, const Body& body) {
    constexpr int AT_ONCE = 4;
    pool.run(parts(rows, AT_ONCE), [&](int task, int) {
        for (int row = task * AT_ONCE; row < least(rows, (task + 1) * AT_ONCE); row++) body(row);
    });
}

template <int ROWS, class T>
APART void float_tile(const float* inputs, const T* panels, long depth, float* outputs, Prefetcher& shared) {
    Prefetcher ahead = shared;
    Tile<ROWS> tile;
    for (long k = 0; k < depth; k += RUN) {
        ahead.advance();
        if (k + RUN <= depth) tile.add(inputs + k, depth, panels + k * PANEL, PANEL, depth * PANEL, RUN);
        else tile.add(inputs + k, depth, panels + k * PANEL, PANEL, depth * PANEL, depth - k);
    }
    tile.write(outputs, STRIP);
    shared = ahead;
}

// Inputs [rows, depth] times one strip, into sums [rows, STRIP].
template <class T> void float_strip(const float* inputs, int rows, const T* strip, long depth, float* sums) {
    constexpr int COLUMNS = Tile<TILE_ROWS>::COLUMNS, RUN_LINES = RUN * COLUMNS * sizeof(T) / CACHE_LINE;
    if (rows <= 2) {
        Prefetcher none{nullptr, 0};  // The read is sequential, so the hardware prefetcher does best unaided.
        return with_constant<2>(rows, [&](auto count) { float_tile<count.value>(inputs, strip, depth, sums, none); });
    }
    int tiles = parts(rows, TILE_ROWS);
    for (int column = 0; column < STRIP; column += COLUMNS) {
        const T* panel = strip + column * depth;
        Prefetcher ahead{(const char*)(panel + COLUMNS * depth), 0};
        for (int tile = 0; tile < tiles; tile++) {
            // Tiles of about equal height, because a very short one has too few sums to keep the CPU busy.
            int first = rows * tile / tiles, end = rows * (tile + 1) / tiles;
            ahead.lines = (RUN_LINES + tiles - 1 - tile) / tiles;
            with_constant<TILE_ROWS>(end - first, [&](auto count) {
                float_tile<count.value>(inputs + first * depth, panel, depth, sums + first * STRIP + column, ahead);
            });
        }
    }
}

template <class Block>
void integer_strip(const InputBlock* inputs, int rows, const Block* strip, long blocks, float* sums) {
    int tiles = parts(rows, TILE_ROWS), lines = parts(INTEGER_PANELS * sizeof(Block), CACHE_LINE);
    for (int column = 0; column < STRIP; column += INTEGER_PANELS * PANEL, strip += INTEGER_PANELS * blocks) {
        bool reads_in_order = tiles == 1 && INTEGER_PANELS == 1;  // Otherwise it fetches the next panels.
        long distance = reads_in_order ? PREFETCH_BYTES : INTEGER_PANELS * blocks * sizeof(Block);
        Prefetcher ahead{(const char*)strip + distance, 0};
        // For weights that are read only once, the tile's own prefetching is up to a tenth faster.
        if (tiles == 1 && INTEGER_PANELS == 2) ahead.next = nullptr;
        for (int tile = 0; tile < tiles; tile++) {
            int first = rows * tile / tiles, end = rows * (tile + 1) / tiles;
            ahead.lines = (lines + tiles - 1 - tile) / tiles;
            with_constant<TILE_ROWS>(end - first, [&](auto count) {
                integer_tile<count.value>(inputs + first * blocks, strip, blocks, sums + first * STRIP + column, ahead);
            });
        }
    }
}

struct Product {
    const Matrix& matrix;
    const float* inputs;  // [rows, matrix.inputs]
    float* outputs;       // [rows, matrix.outputs]
    int rows;
    const Norm* norm = nullptr;
    Activation activation = IDENTITY;
    bool adds_to_outputs = false;

    // `normed` and `rounded` are scratch memory for the normalised inputs and their int8 blocks.
    void run(Pool& pool, float* normed, InputBlock* rounded) const {
        long width = matrix.inputs, blocks = parts(width, BLOCK);
        const float* floats = norm ? normed : inputs;
        bool is_quantised = matrix.format == INT8 || matrix.format == INT4;
        if (norm || is_quantised)
            for_each_row(pool, rows, [&](int row) {
                if (norm) normalise(*norm, inputs + row * width, width, normed + row * width);
                if (is_quantised) round_row(matrix, floats + row * width, rounded + row * blocks);
            });
        for (int row = 0; matrix.squares && row < rows; row++)
            for (int i = 0; i < width; i++) matrix.squares[i] += floats[row * width + i] * floats[row * width + i];

        int strips = parts(matrix.outputs, matrix.is_gated ? PANEL : STRIP), bands = parts(rows, BAND_ROWS);
        pool.run(bands * strips, [&](int task, int) {
            long band = task / strips, strip = task % strips;
            long first = rows * band / bands, count = rows * (band + 1) / bands - first;
            alignas(CACHE_LINE) float sums[BAND_ROWS * STRIP];
            const float* band_inputs = floats + first * width;
            if (matrix.format == INT8)
                integer_strip(rounded + first * blocks, count, panels<Int8Block>() + strip * 2 * blocks, blocks, sums);
            else if (matrix.format == INT4)
                integer_strip(rounded + first * blocks, count, panels<Int4Block>() + strip * 2 * blocks, blocks, sums);
            else if (matrix.format == FLOAT16)
                float_strip(band_inputs, count, panels<Half>() + strip * STRIP * width, width, sums);
            else
                float_strip(band_inputs, count, panels<float>() + strip * STRIP * width, width, sums);
            finish(sums, count, strip, outputs + first * matrix.outputs);
        });
    }

private:
    template <class T> const T* panels() const { return (const T*)matrix.panels; }

    void finish(float* sums, int count, int strip, float* band) const {
        if (matrix.bias)
            for (int row = 0; row < count; row++) add_row(matrix.bias + strip * STRIP, STRIP, sums + row * STRIP);
        const bool is_gated = matrix.is_gated, adds = adds_to_outputs;
        const int run = is_gated ? PANEL : STRIP, stride = matrix.outputs, columns = least(run, stride - strip * run);
        activate(activation, sums, count, run, STRIP);
        for (float* output = band + strip * run; count--; sums += STRIP, output += stride) {
            // Prefetch the next strip's outputs. The rows are far apart, so the hardware would not.
            __builtin_prefetch(output + 2 * run - 1 - PANEL, 1), __builtin_prefetch(output + 2 * run - 1, 1);
            UNROLLED for (int i = 0; i < STRIP; i += LANES) {
                if (i >= columns) break;
                Floats x = load(sums + i);
                if (is_gated) x *= load(sums + PANEL + i % PANEL);
                if (adds) x += load(output + i, columns - i);
                store(output + i, x, columns - i);
            }
        }
    }
};
