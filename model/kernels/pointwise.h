// Operations on one row at a time: embeddings, norms, rotation and activations.
#pragma once
#include <math.h>

#include "layout.h"
#include "simd.h"

template <class T> void add_row(const T* row, int width, float* sums) {
    for (int i = 0; i < width; i += LANES)
        store(sums + i, load(sums + i, width - i) + load(row + i, width - i), width - i);
}

inline void add_embedding(const Table& table, long index, int width, float* sums) {
    if (table.format == FLOAT32) add_row((const float*)table.rows + index * width, width, sums);
    if (table.format == FLOAT16) add_row((const Half*)table.rows + index * width, width, sums);
    if (table.format == BFLOAT16) add_row((const Brain*)table.rows + index * width, width, sums);
}

// `outputs` may be `row` itself.
inline void normalise(const Norm& norm, const float* row, int width, float* outputs) {
    if (norm.bias) {
        Floats sums{};
        for (int i = 0; i < width; i += LANES) sums += load(row + i, width - i);
        float mean = total(sums) / width;
        for (int i = 0; i < width; i += LANES) store(outputs + i, load(row + i, width - i) - mean, width - i);
        row = outputs;
    }
    Floats squares{};
    for (int i = 0; i < width; i += LANES) {
        Floats x = load(row + i, width - i);
        squares = multiply_add(x, x, squares);
    }
    float gain = 1 / sqrtf(total(squares) / width + norm.epsilon);
    for (int i = 0; i < width; i += LANES) {
        Floats x = load(row + i, width - i) * gain * load(norm.weight + i, width - i);
        store(outputs + i, norm.bias ? x + load(norm.bias + i, width - i) : x, width - i);
    }
}

// Fills `turns` with this position's rotary cosines and then its sines, head_size / 2 of each.
inline void find_turns(const Network& network, int position, float* turns) {
    int pairs = network.head_size / 2;
    // Dynamic scaling lowers the frequencies of a token that lies past the trained length.
    int excess = most(position + 1 - network.trained_length, 0);
    float stretch = 1 + network.dynamic_factor * excess / network.trained_length;
    for (int i = 0; i < pairs; i++) {
        float frequency = network.frequencies[i];
        if (stretch > 1 && i) frequency *= powf(stretch, -float(i) / (pairs - 1));
        float angle = position * frequency;
        turns[i] = cosf(angle) * network.rotary_gain;
        turns[pairs + i] = sinf(angle) * network.rotary_gain;
    }
}

inline void rotate(float* head, int pairs, const float* turns) {
    for (int i = 0; i < pairs; i += LANES) {
        int left = pairs - i;
        Floats x = load(head + i, left), y = load(head + pairs + i, left);
        Floats cos = load(turns + i, left), sin = load(turns + pairs + i, left);
        store(head + i, x * cos - y * sin, left);
        store(head + pairs + i, y * cos + x * sin, left);
    }
}

// Applies the activation in place to `count` runs of `run` values, `stride` apart. `run` is a multiple of PANEL.
inline void activate(Activation activation, float* values, int count, int run, int stride) {
    auto apply = [&](auto function) {
        for (int first = 0; first < count * stride; first += stride)
            for (int i = first; i < first + run; i += WIDE) store(values + i, function(load_wide(values + i)));
    };
    if (activation == SILU) apply([](Wide x) { return x / (1 + exponential(-x)); });
    if (activation == RELU) apply([](Wide x) { return larger(Wide{}, x); });
    // (1 + tanh y) / 2 is the logistic function of 2y.
    if (activation == GELU_TANH)
        apply([](Wide x) { return x / (1 + exponential(-1.59576912f * (x + 0.044715f * x * x * x))); });
    if (activation == GELU)
        apply([](Wide x) {
            for (int i = 0; i < WIDE; i++) x[i] *= 0.5f * (1 + erff(x[i] * 0.707106781f));
            return x;
        });
}
