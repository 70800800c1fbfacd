// A few rows times a few columns, summed in registers: the inner loop of float products and of attention.
// Each sum takes its terms one at a time and in order, so its bits do not depend on the shape of its tile.
#pragma once
#include "layout.h"
#include "simd.h"

constexpr int TILE_ROWS = 6;  // twelve sums, two weights and an input fill AVX2's registers
constexpr int RUN = 8;        // terms between one prefetch and the next

template <int N> struct Constant { static constexpr int value = N; };

// Calls body(Constant<rows>), which turns a run-time row count into a compile-time one.
template <int MOST, class Body> INLINE void with_constant(int rows, const Body& body) {
    if (rows == MOST) return body(Constant<MOST>{});
    if constexpr (MOST > 1) with_constant<MOST - 1>(rows, body);
}

template <int ROWS> struct Tile {
    // A tile takes two panels if one would give it too few independent sums to keep the CPU busy.
    static constexpr int PANELS = ROWS <= 2 || WIDE == PANEL ? 2 : 1;
    static constexpr int COLUMNS = PANELS * PANEL, VECTORS = COLUMNS / WIDE;
    Wide sums[ROWS][VECTORS];

    INLINE Tile() {
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int vector = 0; vector < VECTORS; vector++) sums[row][vector] = Wide{};
    }

    // Adds inputs [ROWS, depth] times columns [depth, PANEL], whose second panel lies `panel_gap` further on.
    template <class T>
    INLINE void add(const float* inputs, long input_stride, const T* columns, long column_stride, long panel_gap,
                    int depth) {
        _Pragma("GCC unroll 4") for (int k = 0; k < depth; k++, inputs++, columns += column_stride) {
            Wide weights[VECTORS];
            UNROLLED for (int vector = 0; vector < VECTORS; vector++)
                weights[vector] = load_wide(columns + vector * WIDE / PANEL * panel_gap + vector * WIDE % PANEL);
            UNROLLED for (int row = 0; row < ROWS; row++) {
                Wide input = spread(inputs[row * input_stride]);
                UNROLLED for (int vector = 0; vector < VECTORS; vector++)
                    sums[row][vector] = multiply_add(input, weights[vector], sums[row][vector]);
            }
        }
    }

    INLINE void write(float* outputs, long stride) const {
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int vector = 0; vector < VECTORS; vector++)
                store(outputs + row * stride + vector * WIDE, sums[row][vector]);
    }
};

// Asks for memory a few lines at a time, so that it arrives while the arithmetic goes on.
struct Prefetcher {
    const char* next;
    int lines;

    INLINE void advance() {
        for (int line = 0; line < lines; line++, next += CACHE_LINE) __builtin_prefetch(next);
    }
};
