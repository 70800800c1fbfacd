// The structures that Python passes to the kernels. layout.py declares the same structures, field for field.
#pragma once
#include <stdint.h>

constexpr int PAGE_SIZE = 16;
constexpr int PANEL = 16;          // outputs whose weights are interleaved
constexpr int STRIP = 2 * PANEL;   // outputs in one pool task; in a gated matrix, a panel of gates and one of values
constexpr int BLOCK = 32;          // inputs that share a scale

enum Format : int32_t { FLOAT32, FLOAT16, BFLOAT16, INT8, INT4 };
enum Activation : int32_t { IDENTITY, SILU, GELU, GELU_TANH, RELU };

struct Matrix {
    const char* panels;
    const float* bias;  // in the panels' order, if any
    const float *centres, *gains;  // of a quantised matrix, if any; see Balance in rounding.py
    float* squares;                // while calibrating, the sum of each input's squares
    Format format;
    int32_t inputs, outputs, is_gated;
};

struct Norm {
    const float* weight;
    const float* bias;  // a layer norm has one, an RMS norm has none
    float epsilon;
};

struct Table {
    const void* rows;
    Format format;
};

struct Layer {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Matrix qkv, output, up, down;
    int32_t window;
};

struct Network {
    Table embedding, position_embedding;
    const Layer* layers;
    Norm norm;
    Matrix head;
    const float* frequencies;  // of the rotary embedding, if any
    float rotary_gain;
    float dynamic_factor;  // zero unless the rope scaling is dynamic
    int32_t trained_length;
    Activation activation;
    int32_t layer_count, width, heads, kv_heads, head_size;
    // [pages, layers, kv heads], each with keys [head size, PAGE_SIZE] and then values [PAGE_SIZE, head size].
    void* cache;
    Format cache_format;
};

struct Token {
    int32_t id, position;
    int32_t first_page;  // where its row's pages start in `Step::pages`
};

struct Step {
    const Token* tokens;
    const int32_t* pages;
    const int32_t* page_copies;  // source, destination, source...
    const int32_t* kept;         // the tokens whose hidden states are wanted, in rising order
    float* hidden;               // [kept, width]
    float* logits;               // [kept, vocab], if wanted
    int32_t token_count, copy_count, kept_count;
};

constexpr int MOST_LISTED = 1024, LEADERS = 8, RANKED_LEADERS = 4;

struct Bounds { double least, most; };

// A Question of model/survey.py, and then its answer.
struct Survey {
    int32_t row, likeliest;
    float temperature;
    uint64_t key;
    int32_t ranks_leaders, count, ranked;
    float peak, floor, most_speed;
    double weight;
    Bounds heavier[RANKED_LEADERS];
    int32_t leaders[RANKED_LEADERS], ids[MOST_LISTED];
};
