// Attention, read straight from the pages of the KV cache.
// A masked key adds exactly zero to each sum, so a query's result does not depend on the other queries in its tile.
#pragma once
#include <math.h>

#include "tile.h"

INLINE void scatter(float* to, int stride, Floats x, int count) {
    for (int i = 0; i < least(count, LANES); i++) to[i * stride] = x[i];
}

INLINE void scatter(Half* to, int stride, Floats x, int count) {
    constexpr float LIMIT = 65504;
    HalfBits halves = to_half(-larger(splat(-LIMIT), -larger(splat(-LIMIT), x)));
    if (stride == 1 && count >= LANES) return (void)memcpy(to, &halves, sizeof halves);
    for (int i = 0; i < least(count, LANES); i++) to[i * stride].bits = halves[i];
}

// One row's keys and values, for one layer and one key head.
template <class T> struct Past {
    T* base;
    const int32_t* pages;
    long page_stride;
    int head_size;

    Past(const Network& network, int layer, int kv_head, const int32_t* pages)
        : pages(pages), head_size(network.head_size) {
        long head_stride = 2 * PAGE_SIZE * head_size;
        base = (T*)network.cache + (layer * network.kv_heads + kv_head) * head_stride;
        page_stride = network.layer_count * network.kv_heads * head_stride;
    }

    T* keys(int page) const { return base + pages[page] * page_stride; }
    T* values(int page) const { return keys(page) + PAGE_SIZE * head_size; }

    void append(int position, const float* key, const float* value) const {
        int page = position / PAGE_SIZE, slot = position % PAGE_SIZE;
        for (int i = 0; i < head_size; i += LANES) {
            int left = head_size - i;
            scatter(keys(page) + i * PAGE_SIZE + slot, PAGE_SIZE, load(key + i, left), left);
            scatter(values(page) + slot * head_size + i, 1, load(value + i, left), left);
        }
    }
};

struct Query {
    const float* head;
    float* answer;
    int first, end;  // it attends to positions from `first` up to, but not including, `end`
};

// How many floats of scratch memory `attend` needs for a row of `length` tokens.
inline long attention_room(int head_size, int length) {
    return TILE_ROWS * (long(parts(length, PAGE_SIZE) + 3) * PAGE_SIZE + parts(head_size, PANEL) * PANEL);
}

// Turns scores [length] into unnormalised softmax weights, zero outside first..end, and returns their sum.
inline float weigh(float* scores, int length, int first, int end) {
    for (int at = 0; at < first; at++) scores[at] = -INFINITY;
    for (int at = end; at < length; at++) scores[at] = -INFINITY;
    Floats peaks = splat(-INFINITY), sums{};
    for (int at = 0; at < length; at += LANES) peaks = larger(peaks, load(scores + at));
    float peak = largest(peaks);
    for (int at = 0; at < length; at += WIDE) {
        Wide weights = exponential(load_wide(scores + at) - peak);
        store(scores + at, weights);
        UNROLLED for (int i = 0; i < WIDE; i += LANES) sums += load((float*)&weights + i);
    }
    return total(sums);
}

// The queries are in rising order of position.
template <int ROWS, class T> APART void attend(const Past<T>& past, const Query* queries, float* room) {
    constexpr int COLUMNS = Tile<ROWS>::COLUMNS;
    int head_size = past.head_size, end = queries[ROWS - 1].end;
    int first_page = queries[0].first / PAGE_SIZE, last_page = (end - 1) / PAGE_SIZE, origin = first_page * PAGE_SIZE;
    // The stride has a spare page, because a tile may write one page past the end. It is also an odd number of cache
    // lines, which keeps the rows in different cache sets.
    long length = (last_page + 1) * PAGE_SIZE - origin, stride = (length + PAGE_SIZE) | PAGE_SIZE;
    float *scores = room, *heads = room + ROWS * stride;

    float gain = 1 / sqrtf(head_size);
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < head_size; i += LANES)
            store(heads + row * head_size + i, load(queries[row].head + i, head_size - i) * gain, head_size - i);
    for (int page = first_page; page <= last_page; page += Tile<ROWS>::PANELS) {
        const T *keys = past.keys(page), *next = past.keys(least(page + 1, last_page));
        Tile<ROWS> tile;
        // While multiplying these keys, prefetch their values and the keys of later pages.
        constexpr int PANELS = Tile<ROWS>::PANELS, RUN_LINES = RUN * PAGE_SIZE * sizeof(T) / CACHE_LINE;
        Prefetcher ahead[2 * PANELS];
        UNROLLED for (int panel = 0; panel < PANELS; panel++) {
            ahead[2 * panel] = {(const char*)past.keys(least(page + panel + 2, last_page)), RUN_LINES};
            ahead[2 * panel + 1] = {(const char*)past.values(least(page + panel, last_page)), RUN_LINES};
        }
        for (int i = 0; i < head_size; i += RUN) {
            UNROLLED for (Prefetcher& stream : ahead) stream.advance();
            tile.add(heads + i, head_size, keys + i * PAGE_SIZE, PAGE_SIZE, next - keys, least(RUN, head_size - i));
        }
        tile.write(scores + page * PAGE_SIZE - origin, stride);
    }

    float totals[ROWS];
    for (int row = 0; row < ROWS; row++)
        totals[row] = weigh(scores + row * stride, length, queries[row].first - origin, queries[row].end - origin);

    for (int column = 0; column < head_size; column += COLUMNS) {
        // Columns past the head's size read neighbouring data and are discarded. Slots past `end` are never read.
        Tile<ROWS> tile;
        for (int page = first_page; page <= last_page; page++) {
            int at = page * PAGE_SIZE, slots = least(PAGE_SIZE, end - at);
            tile.add(scores + at - origin, stride, past.values(page) + column, head_size, PANEL, slots);
        }
        float sums[ROWS * COLUMNS];
        tile.write(sums, COLUMNS);
        for (int row = 0; row < ROWS; row++)
            for (int i = 0; i < COLUMNS; i += LANES) {
                Floats answer = load(sums + row * COLUMNS + i) / totals[row];
                store(queries[row].answer + column + i, answer, head_size - column - i);
            }
    }
}
