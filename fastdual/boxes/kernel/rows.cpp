// Backward rows of the centred dual network, fused into one pass. `plan.py` describes the stages.
//
// Each lane of a vector holds one row of the same example. The rows then share their slopes, so a
// neuron that is off is neither computed nor read, and only cells that a row reaches are visited.
// The order of a row's sums does not depend on the other lanes, or on the number of threads.

// The library comes first, so that the attribute below reaches none of it.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <limits>
#include <memory>
#include <new>
#include <numeric>
#include <optional>
#include <type_traits>
#include <vector>

#include "order.h"
#include "storage.h"
#include "sweep.h"

// Clang's `flatten`, below, goes only one call deep.
#ifdef __clang__
#pragma clang attribute push(__attribute__((always_inline)), apply_to = function)
#endif

#include "walker.h"

namespace {

// Two registers of rows share each weight and all the bookkeeping, but their windows' union is
// larger. That pays from this many registers of rows in each example, and this share in each cell.
constexpr double PAIRED_IN_EXAMPLE = 3, PAIRED_IN_CELL = 0.125;

Index registers_for(const Job& job) {
    const Stage& target = job.stages[0];
    const double bytes = double(job.neuron_count) * job.sides * job.scalar_bytes;
    const double each = bytes / job.vector_bytes / job.examples;
    const bool dense = each >= PAIRED_IN_CELL * target.height * target.width;
    return dense && each >= PAIRED_IN_EXAMPLE && job.vector_bytes > 16 ? 2 : 1;
}

// How many of a job's bundles are done. `native.py` mirrors it.
struct Progress {
    Index done, total;
};

// Threads take helpings of bundles from it.
struct Queue {
    using Clock = std::chrono::steady_clock;
    static constexpr Index MOST_HELPING = 32;

    const Index registers;
    const Bundles bundles;
    const Index helping;  // large ones keep a thread on one example, and small ones end together
    std::atomic<Index> next;
    const Clock::time_point start = Clock::now();
    const std::chrono::duration<double, std::micro> patience;

    Queue(const Job& job, Index first, Index microseconds)
        : registers(registers_for(job)),
          bundles(job, registers * job.vector_bytes / job.scalar_bytes / job.sides),
          helping(std::min(MOST_HELPING, 1 + bundles.count() / (16 * job.threads))), next(first),
          patience(microseconds) {}

    bool is_late() const { return Clock::now() - start >= patience; }
};

template <typename Vector>
Index drain(const Job& job, Queue& queue) {
    Walker<Vector> walker(job);
    const Bundles& bundles = queue.bundles;
    const Index* starts = bundles.starts.data();
    for (Index first; (first = queue.next.fetch_add(queue.helping)) < bundles.count();) {
        for (Index i = first; i < std::min(bundles.count(), first + queue.helping); ++i)
            walker.run(&bundles.order[starts[i]], starts[i + 1] - starts[i]);
        if (queue.is_late()) break;
    }
    return walker.products();
}

#ifdef __clang__
#pragma clang attribute pop
#endif

// One build serves every x86 processor: `flatten` compiles all of the above for each target.
#ifdef __x86_64__
template <typename Scalar, int REGISTERS>
__attribute__((flatten, target("avx512f,fma"))) Index drain_64(const Job& job, Queue& queue) {
    return drain<Lanes<Scalar, 64, REGISTERS>>(job, queue);
}
template <typename Scalar, int REGISTERS>
__attribute__((flatten, target("avx2,fma"))) Index drain_32(const Job& job, Queue& queue) {
    return drain<Lanes<Scalar, 32, REGISTERS>>(job, queue);
}
#endif

template <typename Scalar, int REGISTERS>
Index drain_at_width(const Job& job, Queue& queue) {
#ifdef __x86_64__
    if (job.vector_bytes == 64) return drain_64<Scalar, REGISTERS>(job, queue);
    if (job.vector_bytes == 32) return drain_32<Scalar, REGISTERS>(job, queue);
#endif
    return drain<Lanes<Scalar, 16, 1>>(job, queue);
}

template <typename Scalar>
Index drain_scalars(const Job& job, Queue& queue) {
    if (queue.registers == 2) return drain_at_width<Scalar, 2>(job, queue);
    return drain_at_width<Scalar, 1>(job, queue);
}

constexpr Index OUT_OF_MEMORY = -1, OVER_BUDGET = -2;

}  // namespace

extern "C" const std::uint32_t source_checksum = SOURCE_CHECKSUM;  // from `setup.py`

extern "C" Index widest_vector() {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return 64;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 32;
#endif
    return 16;
}

// Fills `deviation` from the bundle `progress->done` on, and starts no bundle after this long.
// It returns the number of multiply-adds in products, or one of the failures.
extern "C" Index deviation_in_turn(const Job* job, Progress* progress, Index microseconds) try {
    if (!job->neuron_count) return 0;
    Queue queue(*job, progress->done, microseconds);
    std::atomic<Index> products{0}, failure{0};
    [[maybe_unused]] const int threads = std::min(job->threads, queue.bundles.count());
#pragma omp parallel num_threads(threads) if (threads > 1)
    try {
        const auto work = job->scalar_bytes == 4 ? drain_scalars<float> : drain_scalars<double>;
        products += work(*job, queue);
    } catch (const OverBudget&) {
        failure = OVER_BUDGET;
        queue.next = queue.bundles.count();
    } catch (const std::bad_alloc&) {
        failure = OUT_OF_MEMORY;
        queue.next = queue.bundles.count();
    }
    *progress = {queue.next, queue.bundles.count()};
    return failure ? failure.load() : products.load();
} catch (const std::bad_alloc&) {
    return OUT_OF_MEMORY;
}

// The same for the whole job at once.
extern "C" Index deviation_of_rows(const Job* job) {
    Progress progress{};
    return deviation_in_turn(job, &progress, std::numeric_limits<Index>::max());
}
