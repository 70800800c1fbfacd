// Surveys one row of logits; survey.py in model/ says what that means. The results are only bounds, which are used with
// a margin, so these sums need no fixed order.
#pragma once
#include <math.h>

#include <algorithm>
#include <functional>

#include "layout.h"
#include "simd.h"

class Surveyor {
public:
    // `weights` is scratch memory for `size` floats, rounded up to whole vectors.
    Surveyor(const float* logits, int size, float* weights, Survey& survey)
        : logits(logits), size(size), weights(weights), survey(survey) {}

    // Lists nothing if the row holds NaN, has no finite peak, or has too many ties.
    void run() {
        survey.count = survey.ranked = 0;
        survey.weight = survey.most_speed = INFINITY;
        if (!find_peak_and_floor() || !list_likeliest()) return (void)(survey.count = 0);
        if (survey.temperature) race();
    }

private:
    static constexpr int GROUPS = 1024;
    static constexpr float RANK_GAP = 1e-4f;
    static constexpr uint64_t GOLDEN = 0x9e3779b97f4a7c15;
    typedef uint64_t Longs __attribute__((vector_size(sizeof(Wide))));
    const float* logits;
    const int size;
    float* weights;
    Survey& survey;

    INLINE Wide at(int first) const {
        if (__builtin_expect(first + WIDE <= size, 1)) return load_wide(logits + first);
        Wide padded = spread(-INFINITY);
        memcpy(&padded, logits + first, (size - first) * sizeof(float));
        return padded;
    }

    // The best logits of many groups give a floor that enough tokens reach, and few others.
    bool find_peak_and_floor() {
        float best[GROUPS];
        std::fill_n(best, GROUPS, -INFINITY);
        WideInts not_numbers{};
        for (int first = 0; first < size; first += WIDE) {
            Wide x = at(first);
            not_numbers |= x != x;
            store(best + first % GROUPS, larger(x, load_wide(best + first % GROUPS)));
        }
        survey.peak = *std::max_element(best, best + GROUPS);
        std::nth_element(best, best + survey.likeliest - 1, best + GROUPS, std::greater<float>());
        survey.floor = best[survey.likeliest - 1];
        return isfinite(survey.peak) && !lanes_above(Wide{}, __builtin_convertvector(not_numbers, Wide));
    }

    bool list_likeliest() {
        Wide below = spread(nextafterf(survey.floor, -INFINITY));
        for (int first = 0; first < size; first += WIDE)
            for (uint32_t lanes = lanes_above(at(first), below); lanes; lanes &= lanes - 1) {
                if (survey.count == MOST_LISTED - LEADERS) return false;
                survey.ids[survey.count++] = first + __builtin_ctz(lanes);
            }
        return true;
    }

    // The twin of `highest_speeds` in decoding/sampling/nucleus.py. `counters` is for the even tokens.
    static INLINE Wide least_waits(Longs counters) {
        auto mix = [](Longs bits) {
            bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
            return (bits ^ bits >> 27) * 0x94d049bb133111eb;
        };
        WideBits tops = (WideBits)(mix(counters) >> 32 | (mix(counters + GOLDEN) & 0xffffffff00000000));
        return __builtin_convertvector((WideInts)(~tops >> 1), Wide) * 0x1p-31f + 1e-30f;
    }

    void race() {
        struct Leader { float speed; int id; } leaders[LEADERS + 1] = {};  // fastest first
        const float peak = survey.peak, below = nextafterf(survey.floor, -INFINITY), coldness = 1 / survey.temperature;
        Longs counters;
        for (int lane = 0; lane < WIDE / 2; lane++) counters[lane] = survey.key + 2 * lane * GOLDEN;
        for (int first = 0; first < size; first += WIDE, counters += WIDE * GOLDEN) {
            Wide x = at(first), weight = choose(x > below, Wide{}, exponential((x - peak) * coldness));
            store(weights + first, weight);
            Wide speeds = weight / least_waits(counters);
            for (uint32_t lanes = lanes_above(speeds, spread(leaders[LEADERS].speed)); lanes; lanes &= lanes - 1) {
                Leader next{speeds[__builtin_ctz(lanes)], first + __builtin_ctz(lanes)};
                for (Leader& leader : leaders)
                    if (next.speed > leader.speed) std::swap(leader, next);
            }
        }
        survey.most_speed = leaders[LEADERS].speed;
        int count = 0;
        for (; leaders[count].speed > survey.most_speed; count++)
            weights[survey.ids[survey.count++] = leaders[count].id] = 0;
        std::sort(survey.ids, survey.ids + survey.count);
        survey.weight = weight_above(-INFINITY, -INFINITY).least;
        for (; survey.ranks_leaders && survey.ranked < least(count, RANKED_LEADERS); survey.ranked++) {
            int id = survey.leaders[survey.ranked] = leaders[survey.ranked].id;
            survey.heavier[survey.ranked] = weight_above(logits[id] + RANK_GAP, logits[id] - RANK_GAP);
        }
    }

    // Short runs are added in float and their sums in double, so that the error does not grow with the vocabulary.
    Bounds weight_above(float high, float low) const {
        Bounds bounds{};
        for (int first = 0; first < size;) {
            Wide above_high{}, above_low{};
            for (int end = least(size, first + 128 * WIDE); first < end; first += WIDE) {
                Wide x = at(first), weight = load_wide(weights + first);
                above_high += choose(x > high, weight, Wide{}), above_low += choose(x > low, weight, Wide{});
            }
            for (int lane = 0; lane < WIDE; lane++) bounds.least += above_high[lane], bounds.most += above_low[lane];
        }
        return bounds;
    }
};
