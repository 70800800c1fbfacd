// A work-stealing thread pool. Its threads spin briefly within a step, and sleep between steps.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <time.h>

#include <atomic>

#include "simd.h"

class Pool {
public:
    // Goes on with fewer threads if the system refuses some.
    explicit Pool(int threads) : seats(new Seat[threads]) {
        for (; size < threads; size++) {
            seats[size].pool = this;
            if (pthread_create(&seats[size].thread, nullptr, serve, &seats[size])) break;
        }
    }

    ~Pool() {
        is_closing = true;
        announce();
        for (int seat = 1; seat < size; seat++) pthread_join(seats[seat].thread, nullptr);
        delete[] seats;
    }

    int threads() const { return size; }

    // Calls task(index, thread) for each index below `count`, and returns when all are done.
    template <class Task> void run(int count, const Task& task) {
        if (count == 1 || size == 1) {
            for (int index = 0; index < count; index++) task(index, 0);
            return;
        }
        job = &task;
        call = [](const void* job, int index, int thread) { (*(const Task*)job)(index, thread); };
        share_out(count);
    }

    // Call at the end of a step, so that the other threads stop spinning and sleep at once.
    void rest() { is_resting = true; }

private:
    static constexpr int64_t SPIN_NANOSECONDS = 100'000;

    // A thread's share of the tasks. It takes from the front, to read memory in order; others take from the back.
    struct alignas(8) Range { int32_t next, end; };
    struct alignas(CACHE_LINE) Seat {
        std::atomic<Range> range{Range{0, 0}};
        Pool* pool;
        pthread_t thread;
    };

    struct alignas(CACHE_LINE) Bell {
        pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
        pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
        std::atomic<int> sleepers{0};

        template <class Test> void sleep_until(const Test& is_met) {
            pthread_mutex_lock(&mutex);
            sleepers++;
            while (!is_met()) pthread_cond_wait(&condition, &mutex);
            sleepers--;
            pthread_mutex_unlock(&mutex);
        }

        void ring() {
            if (!sleepers) return;
            // Taking the mutex prevents a lost wake-up: each counted sleeper is then waiting or has seen the change.
            pthread_mutex_lock(&mutex);
            pthread_mutex_unlock(&mutex);
            pthread_cond_broadcast(&condition);
        }
    };

    Seat* seats;
    std::atomic<int> size{1};
    // These need no lock: a thread reads them only while it holds a task, and `run` waits for every task.
    const void* job;
    void (*call)(const void* job, int index, int thread);
    std::atomic<uint32_t> announcements{0};
    std::atomic<bool> is_resting{true}, is_closing{false};
    alignas(CACHE_LINE) std::atomic<int> unfinished{0};
    Bell work_came, work_ended;
    int avoided_core = -1;

    void announce() {
        announcements++;
        work_came.ring();
    }

    // Linux tends to wake a thread on its waker's core, and takes most of a short step to move it to an idle one.
    void keep_others_off_this_core() {
#ifdef __linux__
        cpu_set_t cores;
        int core = sched_getcpu();
        if (core == avoided_core || core < 0 || sched_getaffinity(0, sizeof cores, &cores)) return;
        avoided_core = core;
        if (CPU_COUNT(&cores) > 1) CPU_CLR(core, &cores);
        for (int seat = 1; seat < size; seat++) pthread_setaffinity_np(seats[seat].thread, sizeof cores, &cores);
#endif
    }

    // Waits for tasks and never for threads, so a descheduled thread delays at most the one task that it holds.
    void share_out(int count) {
        unfinished.store(count, std::memory_order_relaxed);
        if (is_resting.exchange(false, std::memory_order_relaxed)) keep_others_off_this_core();
        for (int64_t seat = 0; seat < size; seat++) {
            Range range{int32_t(count * seat / size), int32_t(count * (seat + 1) / size)};
            seats[seat].range.store(range, std::memory_order_release);
        }
        announce();
        work(0);
        wait(work_ended, [&] { return unfinished == 0; });
    }

    void work(int own) {
        int done = 0;
        for (int offset = 0; offset < size; offset++) {
            std::atomic<Range>& shared = seats[(own + offset) % size].range;
            for (Range seen = shared; seen.next < seen.end; seen = shared) {
                Range left = offset ? Range{seen.next, seen.end - 1} : Range{seen.next + 1, seen.end};
                if (!shared.compare_exchange_weak(seen, left)) continue;
                call(job, offset ? left.end : seen.next, own);
                done++;
            }
        }
        if (done && (unfinished -= done) == 0) work_ended.ring();
    }

    template <class Test> void wait(Bell& bell, const Test& is_met) {
        for (int64_t deadline = 0; !is_resting;) {
            for (int spin = 0; spin < 64; spin++, relax())
                if (is_met()) return;
            timespec time;
            clock_gettime(CLOCK_MONOTONIC, &time);
            int64_t now = time.tv_sec * 1'000'000'000ll + time.tv_nsec;
            if (!deadline) deadline = now + SPIN_NANOSECONDS;
            if (now > deadline) break;
            sched_yield();  // The thread that we are waiting for may be queued on this core.
        }
        bell.sleep_until(is_met);
    }

    static void* serve(void* argument) {
        Seat* seat = (Seat*)argument;
        Pool& pool = *seat->pool;
        for (uint32_t seen = 0;;) {
            pool.wait(pool.work_came, [&] { return pool.announcements != seen; });
            seen = pool.announcements;
            if (pool.is_closing) return nullptr;
            pool.work(seat - pool.seats);
        }
    }
};
