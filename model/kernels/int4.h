// Weights of 4 bits. Each names one of 16 levels, which the tiles of int8.h multiply as they would an 8-bit weight.
#pragma once
#include "int8.h"

// After the Hadamard transform a block is close to normal, and Lloyd's algorithm gives these levels for such blocks.
// They lean to one side, which the sign of a block's scale chooses. Sixteen times 45 squared fits in a 16-bit sum.
constexpr int8_t LEVELS[16] = {-45, -36, -28, -22, -17, -12, -7, -3, 1, 5, 9, 13, 18, 23, 29, 38};

struct StoredLevels {
    uint8_t bytes[16] = {};
    constexpr StoredLevels() {
        for (int i = 0; i < 16; i++) bytes[i] = LEVELS[i] + 128;
    }
};

struct Int4Block {
    uint8_t values[BLOCK / 8][PANEL][4];  // an even quad in the bytes' low halves, and the next in their high halves
    Brain scales[PANEL];

    INLINE WideInts weights(int quad, int output) const {
        static constexpr StoredLevels STORED;
        return look_up(STORED.bytes, read<WideBits>(values[quad / 2][output]) >> 4 * (quad % 2) & 0x0f0f0f0f);
    }
};
