// One forward pass of Llama or GPT-2, and the functions that Python calls.
#include <stdlib.h>

#include "attention.h"
#include "pack.h"
#include "product.h"
#include "survey.h"

namespace {

// The threads, and working memory that is kept from one call to the next.
struct Machine {
    Pool pool;
    char* memory = nullptr;
    size_t capacity = 0, used = 0;

    explicit Machine(int threads) : pool(threads) {}
    ~Machine() { free(memory); }

    template <class T> void take(T*& buffer, size_t count) {
        buffer = (T*)((uintptr_t)memory + used);
        used += (count * sizeof(T) / CACHE_LINE + 1) * CACHE_LINE;
    }

    // Calls `take_all` to place the buffers, and again if the memory had to grow. Returns false if it could not grow.
    template <class Take> bool lay_out(const Take& take_all) {
        used = 0;
        take_all();
        if (used <= capacity) return true;
        free(memory);
        memory = (char*)aligned_alloc(CACHE_LINE, used);
        capacity = memory ? used : 0;
        return memory && lay_out(take_all);
    }
};

class Pass {
public:
    Pass(Machine& machine, const Network& network, const Step& step)
        : machine(machine), pool(machine.pool), network(network), step(step), rows(step.token_count),
          width(network.width), head_size(network.head_size), qkv_width(network.layers[0].qkv.outputs),
          mixed_width(network.heads * head_size) {}

    // T is the cache's type.
    template <class T> bool run() {
        if (!lay_out()) return false;
        if (step.copy_count) copy_pages<T>();
        embed();
        for (int index = 0; index < network.layer_count; index++) {
            const Layer& layer = network.layers[index];
            multiply({layer.qkv, hidden, qkv, rows, &layer.attention_norm});
            // All keys are stored before any is read: a row may see pages that another fills in this step.
            store_keys_and_values<T>(index);
            if (index == network.layer_count - 1) drop_unwanted_rows();
            if (!rows) return true;
            attend_all<T>(index);
            multiply({layer.output, mixed, hidden, rows, nullptr, IDENTITY, true});
            multiply({layer.up, hidden, expanded, rows, &layer.mlp_norm, network.activation});
            multiply({layer.down, expanded, hidden, rows, nullptr, IDENTITY, true});
        }
        for_each_row(pool, rows, [&](int row) {
            normalise(network.norm, hidden + row * width, width, step.hidden + row * width);
        });
        if (step.logits) multiply({network.head, step.hidden, step.logits, rows});
        return true;
    }

private:
    Machine& machine;
    Pool& pool;
    const Network& network;
    const Step& step;
    int rows;
    const long width, head_size, qkv_width, mixed_width;
    long room_size;
    Token* tokens;
    int* span_starts;
    float *hidden, *normed, *qkv, *turns, *mixed, *expanded, *rooms;  // all but `rooms` have a row per token
    InputBlock* rounded;

    bool lay_out() {
        int length = 0;
        for (int row = 0; row < rows; row++) length = most(length, step.tokens[row].position + 1);
        room_size = attention_room(head_size, length);
        long mlp_width = network.layers[0].down.inputs;
        return machine.lay_out([&] {
            machine.take(tokens, rows);
            machine.take(span_starts, rows + 1);
            machine.take(hidden, rows * width);
            machine.take(normed, rows * width);
            machine.take(qkv, rows * qkv_width);
            machine.take(turns, rows * head_size);
            machine.take(mixed, rows * mixed_width);
            machine.take(expanded, rows * mlp_width);
            machine.take(rounded, long(rows) * parts(most(width, most(mixed_width, mlp_width)), BLOCK));
            machine.take(rooms, pool.threads() * room_size);
        });
    }

    void multiply(const Product& product) { product.run(pool, normed, rounded); }

    template <class T> void copy_pages() {
        long size = network.kv_heads * 2 * PAGE_SIZE * head_size;
        pool.run(network.layer_count, [&](int layer, int) {
            auto page = [&](long number) { return (T*)network.cache + (number * network.layer_count + layer) * size; };
            for (int copy = 0; copy < step.copy_count; copy++)
                memmove(page(step.page_copies[2 * copy + 1]), page(step.page_copies[2 * copy]), size * sizeof(T));
        });
    }

    void embed() {
        for_each_row(pool, rows, [&](int row) {
            Token token = tokens[row] = step.tokens[row];
            float* state = hidden + row * width;
            memset(state, 0, width * sizeof(float));
            add_embedding(network.embedding, token.id, width, state);
            if (network.frequencies) find_turns(network, token.position, turns + row * head_size);
            else add_embedding(network.position_embedding, token.position, width, state);
        });
    }

    template <class T> void store_keys_and_values(int index) {
        const Layer& layer = network.layers[index];
        int heads = network.heads, kv_heads = network.kv_heads;
        for_each_row(pool, rows, [&](int row) {
            auto head = [&](int number) { return qkv + row * qkv_width + number * head_size; };
            for (int number = 0; number < heads + kv_heads; number++) {
                const Norm& norm = number < heads ? layer.query_norm : layer.key_norm;
                if (norm.weight) normalise(norm, head(number), head_size, head(number));
                if (network.frequencies) rotate(head(number), head_size / 2, turns + row * head_size);
            }
            for (int kv_head = 0; kv_head < kv_heads; kv_head++)
                Past<T>(network, index, kv_head, step.pages + tokens[row].first_page)
                    .append(tokens[row].position, head(heads + kv_head), head(heads + kv_heads + kv_head));
        });
    }

    // Once the last layer has stored its keys and values, only the tokens in `kept` need any more work.
    void drop_unwanted_rows() {
        rows = step.kept_count;
        for (int row = 0; row < rows; row++) {
            int source = step.kept[row];
            if (source == row) continue;
            tokens[row] = tokens[source];
            memcpy(hidden + row * width, hidden + source * width, width * sizeof(float));
            memcpy(qkv + row * qkv_width, qkv + source * qkv_width, qkv_width * sizeof(float));
        }
    }

    // A pool task is one KV head for a few tokens of one chunk, so that their query heads share each read of a page.
    template <class T> void attend_all(int layer) {
        int spans = 0, group = network.heads / network.kv_heads, window = network.layers[layer].window;
        for (int row = 0; row < rows; row++) {
            bool starts_chunk = !row || tokens[row].first_page != tokens[row - 1].first_page;
            if (starts_chunk || row - span_starts[spans - 1] == TILE_ROWS) span_starts[spans++] = row;
        }
        span_starts[spans] = rows;

        pool.run(spans * network.kv_heads, [&](int task, int thread) {
            int kv_head = task / spans, first_row = span_starts[task % spans];
            int count = (span_starts[task % spans + 1] - first_row) * group;
            Past<T> past(network, layer, kv_head, step.pages + tokens[first_row].first_page);
            for (int first = 0; first < count; first += TILE_ROWS) {
                Query queries[TILE_ROWS];
                int height = least(TILE_ROWS, count - first);
                for (int i = 0; i < height; i++) {
                    int row = first_row + (first + i) / group, end = tokens[row].position + 1;
                    long head = (kv_head * group + (first + i) % group) * head_size;
                    float *asked = qkv + row * qkv_width + head, *answer = mixed + row * mixed_width + head;
                    queries[i] = {asked, answer, most(end - window, 0), end};
                }
                float* room = rooms + thread * room_size;
                with_constant<TILE_ROWS>(height, [&](auto tall) { attend<tall.value>(past, queries, room); });
            }
        });
    }
};

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT void* bridle_open(int threads) { return new Machine(threads); }

EXPORT void bridle_close(void* machine) { delete (Machine*)machine; }

EXPORT void bridle_pack(void* handle, const Matrix* matrix, const Table* source, bool is_rough) {
    Pool& pool = ((Machine*)handle)->pool;
    (matrix->format == INT4 ? pack<Int4Block> : pack<Int8Block>)(pool, *matrix, *source, is_rough);
    pool.rest();
}

// The rest return false when memory runs out.
EXPORT bool bridle_step(void* handle, const Network* network, const Step* step) {
    Machine& machine = *(Machine*)handle;
    Pass pass(machine, *network, *step);
    bool has_run = network->cache_format == FLOAT16 ? pass.run<Half>() : pass.run<float>();
    machine.pool.rest();
    return has_run;
}

EXPORT bool bridle_multiply(void* handle, const Matrix* matrix, const float* inputs, float* outputs, int rows) {
    Machine& machine = *(Machine*)handle;
    InputBlock* rounded;
    if (!machine.lay_out([&] { machine.take(rounded, long(rows) * parts(matrix->inputs, BLOCK)); })) return false;
    Product{*matrix, inputs, outputs, rows}.run(machine.pool, nullptr, rounded);
    machine.pool.rest();
    return true;
}

EXPORT bool bridle_survey(void* handle, const float* logits, int size, Survey* surveys, int count) {
    Machine& machine = *(Machine*)handle;
    float* weights;
    long room = parts(size, PANEL) * PANEL;
    if (!machine.lay_out([&] { machine.take(weights, machine.pool.threads() * room); })) return false;
    machine.pool.run(count, [&](int index, int thread) {
        Surveyor(logits + long(surveys[index].row) * size, size, weights + thread * room, surveys[index]).run();
    });
    machine.pool.rest();
    return true;
}
