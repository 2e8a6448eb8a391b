// Backward rows of the centred dual network, fused into one pass. `plan.py` describes the stages.
//
// Each lane of a vector holds one row of the same example. The rows then share their slopes, so a
// neuron that is off is neither computed nor read, and only cells that a row reaches are visited.
// The order of a row's sums does not depend on the other lanes, or on the number of threads.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>
#include <optional>
#include <type_traits>
#include <vector>

namespace {

using Index = std::int64_t;

// These four mirror the structures in `native.py`.
struct Stage {
    Index channels, height, width;
    const void *slope, *skew, *gap;  // (examples, channels, height, width); null stands for zeros
};

struct Axis {
    Index taps, stride, padding, dilation;

    // How many places of the padded input this many outputs read.
    Index extent(Index outputs) const { return (outputs - 1) * stride + (taps - 1) * dilation + 1; }
};

struct Edge {
    Index start, end;    // the dual goes from an earlier stage in the list to a later one
    const void* weight;  // (taps down, taps across, channels of start, of end), or null for I
    Axis down, across;
};

struct Job {
    const Stage* stages;  // the first is the target
    const Edge* edges;
    const Index* rows;  // sorted, each (example · cells + cell) · channels + channel of the target
    const void* signs;  // one for each row, or null for +1
    void* reach;
    Index stage_count, edge_count, row_count, scalar_bytes, vector_bytes, threads;
};

constexpr int BLOCK = 8;     // sums in flight; enough to hide the latency of a multiply-add
constexpr Index NARROW = 4;  // a cell with so few channels is not worth gathering for

struct Range {
    Index begin = 0, end = 0;

    bool empty() const { return begin >= end; }
    bool holds(Index i) const { return begin <= i && i < end; }
    void include(Range other) {
        if (other.empty()) return;
        *this = empty() ? other : Range{std::min(begin, other.begin), std::max(end, other.end)};
    }
    Range through(const Axis& axis, Index length) const {
        if (empty()) return {};
        return {std::max<Index>(0, begin * axis.stride - axis.padding),
                std::min(length, axis.extent(end) - axis.padding)};
    }
};

// For each place along one axis of a convolution's input, the outputs that read it.
struct Reader {
    Index place, tap;
};
using Readers = std::vector<std::vector<Reader>>;

Readers readers_along(const Axis& axis, Index outputs, Index inputs) {
    Readers readers(inputs);
    for (Index place = 0; place < outputs; ++place)
        for (Index tap = 0; tap < axis.taps; ++tap) {
            Index input = place * axis.stride + tap * axis.dilation - axis.padding;
            if (0 <= input && input < inputs) readers[input].push_back({place, tap});
        }
    return readers;
}

// Clang's `flatten`, below, goes only one call deep.
#ifdef __clang__
#pragma clang attribute push(__attribute__((always_inline)), apply_to = function)
#endif

// Cuts a range into blocks, whose sizes `work` gets at compile time.
template <int N = BLOCK, typename Work>
void in_blocks(Index first, Index end, Work work) {
    for (; end - first >= N; first += N) work(std::integral_constant<int, N>{}, first);
    if constexpr (N > 1)
        if (first < end) in_blocks<N - 1>(first, end, work);
}

// One thread's memory, and its work on one vector of rows at a time.
template <typename Scalar, int BYTES>
class Walker {
    typedef Scalar Lanes __attribute__((vector_size(BYTES)));
    struct alignas(BYTES) Vector {
        Lanes lanes;
    };
    struct Neuron {
        Scalar slope, skew, gap;
    };
    // The ways into a stage: each cell gathers from its readers, or they scatter over a canvas.
    struct Inflow {
        const Edge* edge;
        Readers down, across;
    };
    struct Canvas {
        std::vector<Vector> sums;  // (line, column, channel) of the padded stage
        Index width;
        std::vector<Index> weights, places;  // by tap and channel, as offsets
    };
    // A stage's live neurons, listed cell by cell, and the dual that each hands back.
    struct Map {
        std::vector<Index> starts;
        std::vector<std::int32_t> channels;
        std::vector<Neuron> neurons;
        std::vector<Vector> duals;
        std::vector<char> reached;  // by cell; valid within `lines` and `columns`
        Range lines, columns;
        std::vector<Inflow> products;
        std::vector<Index> copies;  // the stages that hand their dual on as it is
        std::optional<Canvas> canvas;
        bool hands_back = false;
    };
    // The duals of one cell, and the weights of the tap through which they reach the current one.
    struct Span {
        const Vector* duals;
        const std::int32_t* channels;
        const Scalar* weights;
        Index count;
    };

    const Job& job;
    std::vector<Map> maps;
    std::vector<Span> spans;
    std::vector<Vector> copied;  // by channel
    Index example = -1, span_count = 0;
    Lanes total;

public:
    static constexpr Index LANES = BYTES / sizeof(Scalar);
    Index products = 0;  // multiply-adds of vectors

    explicit Walker(const Job& job) : job(job), maps(job.stage_count) {
        for (Index e = 0; e < job.edge_count; ++e) {
            const Edge& edge = job.edges[e];
            const Stage &from = job.stages[edge.start], &to = job.stages[edge.end];
            maps[edge.start].hands_back = true;
            if (!edge.weight) {
                maps[edge.end].copies.push_back(edge.start);
                copied.resize(std::max<Index>(copied.size(), to.channels));
                continue;
            }
            maps[edge.end].products.push_back({&edge,
                                               readers_along(edge.down, from.height, to.height),
                                               readers_along(edge.across, from.width, to.width)});
            spans.resize(spans.size() + edge.down.taps * edge.across.taps);
        }
        for (Index s = 0; s < job.stage_count; ++s) {
            const Stage& stage = job.stages[s];
            Index cells = stage.height * stage.width, size = s ? cells * stage.channels : LANES;
            maps[s].starts.resize(cells + 1);
            maps[s].reached.resize(cells);
            maps[s].channels.resize(size);
            maps[s].neurons.resize(size);
            if (stage.channels <= NARROW && maps[s].products.size() == 1 && maps[s].copies.empty())
                maps[s].canvas = canvas_for(*maps[s].products[0].edge);
        }
        maps[0].duals.resize(LANES);
    }

    // At most LANES rows, all of one example.
    void run(Index first, Index count) {
        seed(first, count);
        total = Lanes{};
        for (Index s = 1; s < job.stage_count; ++s) visit(job.stages[s], maps[s]);
        for (Index lane = 0; lane < count; ++lane)
            static_cast<Scalar*>(job.reach)[first + lane] = total[lane];
    }

private:
    std::optional<Canvas> canvas_for(const Edge& edge) const {
        const Stage &source = job.stages[edge.start], &stage = job.stages[edge.end];
        const Index channels = stage.channels;
        Canvas canvas{{}, edge.across.extent(source.width), {}, {}};
        const Index cells = edge.down.extent(source.height) * canvas.width;
        if (cells > 2 * stage.height * stage.width) return {};  // it would be mostly padding
        canvas.sums.resize(cells * channels);
        for (Index tap = 0; tap < edge.down.taps * edge.across.taps; ++tap) {
            Index y = tap / edge.across.taps * edge.down.dilation;
            Index x = tap % edge.across.taps * edge.across.dilation;
            for (Index channel = 0; channel < channels; ++channel) {
                canvas.weights.push_back(tap * source.channels * channels + channel);
                canvas.places.push_back((y * canvas.width + x) * channels + channel);
            }
        }
        return canvas;
    }

    void seed(Index first, Index count) {
        const Stage& target = job.stages[0];
        const Index cells = target.height * target.width;
        if (Index own = job.rows[first] / target.channels / cells; own != example) list_live(own);
        Map& map = maps[0];
        map.lines = map.columns = {};
        std::fill(map.reached.begin(), map.reached.end(), 0);
        for (Index lane = 0; lane < count; ++lane) {
            Index row = job.rows[first + lane], cell = row / target.channels % cells;
            if (!map.reached[cell]) map.starts[cell] = lane;
            map.starts[cell + 1] = lane + 1;
            map.reached[cell] = 1;
            map.lines.include({cell / target.width, cell / target.width + 1});
            map.columns.include({cell % target.width, cell % target.width + 1});
            map.channels[lane] = row % target.channels;
            map.duals[lane].lanes = Lanes{};
            auto signs = static_cast<const Scalar*>(job.signs);
            map.duals[lane].lanes[lane] = signs ? signs[first + lane] : 1;
        }
    }

    void list_live(Index own) {
        example = own;
        for (Index s = 1; s < job.stage_count; ++s) {
            const Stage& stage = job.stages[s];
            Map& map = maps[s];
            const Index cells = stage.height * stage.width, base = own * cells * stage.channels;
            auto at = [base](const void* values, Index i) {
                return values ? static_cast<const Scalar*>(values)[base + i] : Scalar(0);
            };
            Index live = 0;
            for (Index cell = 0; cell < cells; ++cell) {
                for (Index channel = 0; channel < stage.channels; ++channel) {
                    Index i = channel * cells + cell;
                    Neuron neuron{at(stage.slope, i), at(stage.skew, i), at(stage.gap, i)};
                    map.channels[live] = channel;
                    map.neurons[live] = neuron;
                    // A NaN counts as live, so it reaches the result.
                    live += (neuron.slope != 0) | (neuron.skew != 0) | (neuron.gap != 0);
                }
                map.starts[cell + 1] = live;
            }
            if (map.hands_back && Index(map.duals.size()) < live) map.duals.resize(live);
        }
    }

    void visit(const Stage& stage, Map& map) {
        map.lines = map.columns = {};
        for (const Inflow& inflow : map.products) {
            const Map& from = maps[inflow.edge->start];
            map.lines.include(from.lines.through(inflow.edge->down, stage.height));
            map.columns.include(from.columns.through(inflow.edge->across, stage.width));
        }
        for (Index from : map.copies) {
            map.lines.include(maps[from].lines);
            map.columns.include(maps[from].columns);
        }
        if (map.lines.empty() || map.columns.empty()) return;
        if (map.canvas) scatter(*map.products[0].edge, *map.canvas);
        for (Index y = map.lines.begin; y < map.lines.end; ++y)
            map.canvas ? read_line(stage, map, y) : gather_line(stage, map, y);
    }

    // Wᵀv for every neuron that the edge reaches, live or not.
    void scatter(const Edge& edge, Canvas& canvas) {
        const Map& from = maps[edge.start];
        const Index width = job.stages[edge.start].width, channels = job.stages[edge.end].channels;
        auto at = [&](Index y, Index x) {
            return canvas.sums.data() + (y * canvas.width + x) * channels;
        };
        const Index left = from.columns.begin * edge.across.stride;
        const Index right = edge.across.extent(from.columns.end);
        const Index bottom = edge.down.extent(from.lines.end);
        for (Index y = from.lines.begin * edge.down.stride; y < bottom; ++y)
            std::fill(at(y, left), at(y, right), Vector{});
        for (Index y = from.lines.begin; y < from.lines.end; ++y)
            for (Index x = from.columns.begin; x < from.columns.end; ++x) {
                if (!from.reached[y * width + x]) continue;
                const Span span = span_of(from, y * width + x, edge, 0);
                Vector* corner = at(y * edge.down.stride, x * edge.across.stride);
                in_blocks(0, canvas.places.size(), [&](auto size, Index first) {
                    constexpr int N = decltype(size)::value;
                    Lanes sums[N] = {};
                    multiply<N>(sums, &canvas.weights[first], span, channels);
#pragma GCC unroll 8
                    for (int k = 0; k < N; ++k) corner[canvas.places[first + k]].lanes += sums[k];
                });
            }
    }

    void read_line(const Stage& stage, Map& map, Index y) {
        const Edge& edge = *map.products[0].edge;
        const Index shift = (y + edge.down.padding) * map.canvas->width + edge.across.padding;
        Lanes line{};
        for (Index x = map.columns.begin; x < map.columns.end; ++x) {
            const Index cell = y * stage.width + x;
            const Vector* sums = &map.canvas->sums[(shift + x) * stage.channels];
            map.reached[cell] = map.starts[cell] < map.starts[cell + 1];
            for (Index i = map.starts[cell]; i < map.starts[cell + 1]; ++i)
                pass_band(map, i, sums[map.channels[i]].lanes, line);
        }
        total += line;
    }

    void gather_line(const Stage& stage, Map& map, Index y) {
        Lanes line{};  // summing in stages keeps the rounding small
        for (Index x = map.columns.begin; x < map.columns.end; ++x) {
            const Index cell = y * stage.width + x;
            const Index begin = map.starts[cell], end = map.starts[cell + 1];
            if (!(map.reached[cell] = begin < end && gather(stage, map, y, x))) continue;
            in_blocks(begin, end, [&](auto size, Index first) {
                constexpr int N = decltype(size)::value;
                Lanes sums[N], term{};
                Index own[N];
#pragma GCC unroll 8
                for (int k = 0; k < N; ++k) {
                    own[k] = map.channels[first + k];
                    sums[k] = map.copies.empty() ? Lanes{} : copied[own[k]].lanes;
                }
                for (Index s = 0; s < span_count; ++s)
                    multiply<N>(sums, own, spans[s], stage.channels);
#pragma GCC unroll 8
                for (int k = 0; k < N; ++k) pass_band(map, first + k, sums[k], term);
                line += term;
            });
        }
        total += line;
    }

    // Collect what flows into one cell, and say whether anything does.
    bool gather(const Stage& stage, const Map& map, Index y, Index x) {
        span_count = 0;
        for (const Inflow& inflow : map.products) {
            const Edge& edge = *inflow.edge;
            const Stage& source = job.stages[edge.start];
            const Map& from = maps[edge.start];
            for (const Reader& down : inflow.down[y]) {
                if (!from.lines.holds(down.place)) continue;
                for (const Reader& across : inflow.across[x]) {
                    Index cell = down.place * source.width + across.place;
                    if (!from.columns.holds(across.place) || !from.reached[cell]) continue;
                    Index tap = down.tap * edge.across.taps + across.tap;
                    Index offset = tap * source.channels * stage.channels;
                    spans[span_count++] = span_of(from, cell, edge, offset);
                }
            }
        }
        bool any = span_count > 0;
        if (!map.copies.empty()) std::fill_n(copied.begin(), stage.channels, Vector{});
        for (Index source : map.copies) {
            const Map& from = maps[source];
            Index cell = y * stage.width + x;
            if (!from.lines.holds(y) || !from.columns.holds(x) || !from.reached[cell]) continue;
            for (Index i = from.starts[cell]; i < from.starts[cell + 1]; ++i)
                copied[from.channels[i]].lanes += from.duals[i].lanes;
            any = true;
        }
        return any;
    }

    static Span span_of(const Map& map, Index cell, const Edge& edge, Index offset) {
        const Index start = map.starts[cell];
        return {&map.duals[start], &map.channels[start],
                static_cast<const Scalar*>(edge.weight) + offset, map.starts[cell + 1] - start};
    }

    // Adds a span's part of Wᵀv to N sums, whose weights lie at `own` in each row of W.
    template <int N>
    void multiply(Lanes* sums, const Index* own, const Span span, Index channels) {
        for (Index i = 0; i < span.count; ++i) {
            const Lanes dual = span.duals[i].lanes;
            const Scalar* weights = span.weights + span.channels[i] * channels;
#pragma GCC unroll 8
            for (int k = 0; k < N; ++k) sums[k] += dual * weights[own[k]];
        }
        products += N * span.count;
    }

    // H gains |v̂|·gap, and slope·v̂ + skew·|v̂| goes on.
    static void pass_band(Map& map, Index i, const Lanes& dual, Lanes& term) {
        const Neuron neuron = map.neurons[i];
        const Lanes size = dual < 0 ? -dual : dual;
        term += size * neuron.gap;
        if (map.hands_back) map.duals[i].lanes = dual * neuron.slope + size * neuron.skew;
    }
};

// Threads take turns at this list, whose entries each start one vector of rows.
struct Queue {
    std::vector<Index> starts;
    Index helping;
    std::atomic<Index> next{0};

    explicit Queue(const Job& job) {
        const Stage& target = job.stages[0];
        const Index size = target.channels * target.height * target.width;
        for (Index row = 0; row < job.row_count;) {
            starts.push_back(row);
            Index end = std::min(job.row_count, row + job.vector_bytes / job.scalar_bytes);
            Index next_example = (job.rows[row] / size + 1) * size;
            row = std::lower_bound(job.rows + row, job.rows + end, next_example) - job.rows;
        }
        // Large helpings keep a thread on one example, and small ones let all end together.
        helping = 1 + starts.size() / (16 * job.threads);
        starts.push_back(job.row_count);
    }
};

template <typename Scalar, int BYTES>
Index drain(const Job& job, Queue& queue) {
    Walker<Scalar, BYTES> walker(job);
    const Index count = queue.starts.size() - 1;
    for (Index first; (first = queue.next.fetch_add(queue.helping)) < count;)
        for (Index i = first; i < std::min(count, first + queue.helping); ++i)
            walker.run(queue.starts[i], queue.starts[i + 1] - queue.starts[i]);
    return walker.products * walker.LANES;
}

template <int BYTES>
Index drain_any(const Job& job, Queue& queue) {
    if (job.scalar_bytes == 4) return drain<float, BYTES>(job, queue);
    return drain<double, BYTES>(job, queue);
}

#ifdef __clang__
#pragma clang attribute pop
#endif

// One build serves every x86 processor: `flatten` compiles all of the above for each target.
#ifdef __x86_64__
__attribute__((flatten, target("avx512f,fma"))) Index drain_64(const Job& job, Queue& queue) {
    return drain_any<64>(job, queue);
}
__attribute__((flatten, target("avx2,fma"))) Index drain_32(const Job& job, Queue& queue) {
    return drain_any<32>(job, queue);
}
#endif

Index drain_vectors(const Job& job, Queue& queue) {
#ifdef __x86_64__
    if (job.vector_bytes == 64) return drain_64(job, queue);
    if (job.vector_bytes == 32) return drain_32(job, queue);
#endif
    return drain_any<16>(job, queue);
}

}  // namespace

extern "C" const std::uint32_t source_checksum = SOURCE_CHECKSUM;  // from `setup.py`

extern "C" Index widest_vector() {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return 64;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 32;
#endif
    return 16;
}

// Fills `reach`. It returns the number of multiply-adds in products, or -1 if memory ran out.
extern "C" Index reach_of_rows(const Job* job) try {
    Queue queue(*job);
    std::atomic<Index> products{0};
    std::atomic<bool> failed{false};
#pragma omp parallel num_threads(job->threads)
    try {
        products += drain_vectors(*job, queue);
    } catch (const std::bad_alloc&) {
        failed = true;
    }
    return failed ? -1 : products.load();
} catch (const std::bad_alloc&) {
    return -1;
}
