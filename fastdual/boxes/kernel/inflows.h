// The ways in which duals reach a stage. Each is set up for a bundle, and then read cell by cell.

#pragma once

#include <vector>

#include "storage.h"
#include "vector.h"

namespace {

// One cell's dual by channel, from every edge that is not worth a product in registers.
template <typename Vector>
struct CellSums {
    Vector* sums;
    char* touched;
    Index channels;
    bool any = false;

    void open() {
        if (any) return;
        any = true;
        for (Index channel = 0; channel < channels; ++channel) sums[channel].clear();
        std::memset(touched, 0, channels);
    }
    Vector& at(Index channel) {
        touched[channel] = 1;
        return sums[channel];
    }
};

// Wᵀv through a convolution. The cells of one line that reach a cell are neighbours, and so are
// their entries, so that one loop runs over them all.
template <typename Vector>
class Filter {
    using Scalar = typename Vector::Scalar;
    struct Line {
        const Index* starts;
        Index weights;
    };
    struct Span {
        Index begin, end, weights;
    };

    const Edge edge;
    const Weights weights;
    const Duals<Vector>& from;
    const Index group_start, group_end;  // the channels of one group, in each stage
    Buffer<Index> keys;                  // each entry's part of the index of its weights
    std::vector<Line> lines;
    std::vector<Span> spans;
    Index line_count = 0, span_count = 0;

public:
    Index products = 0;  // multiply-adds of vectors

    Filter(const Job& job, Index e, const Duals<Vector>& from)
        : edge(job.edges[e]), weights(job.weights[e]), from(from),
          group_start(job.stages[edge.start].channels / edge.groups),
          group_end(job.stages[edge.end].channels / edge.groups), lines(edge.down.taps),
          spans(edge.down.taps * (edge.across.dilation > 1 ? edge.across.taps : 1)) {}

    Window reached() const { return edge.reached(from.window); }

    void start_bundle(Room& room) {
        const Axis& axis = edge.across;
        const Index step = edge.offset(axis, 1, 0) - edge.offset(axis, 0, 0), count = from.count();
        const Index by_column = axis.dilation > 1 ? 0 : step * weights.across;
        const Index by_channel = weights.start;
        Index* own = keys.reserve(count, room);
        for (Index i = 0; i < count; ++i)
            own[i] = from.places[i].channel * by_channel + from.places[i].column * by_column;
    }

    void start_line(Index y) {
        line_count = 0;
        if (!from.window.cells()) return;
        const Axis& axis = edge.down;
        const Range sources = edge.reaching(axis, y).within(from.window.down);
        for (Index source = sources.begin; source < sources.end; ++source) {
            Index tap = edge.offset(axis, source, y);
            if (axis.dilation > 1) {
                if (tap % axis.dilation) continue;
                tap /= axis.dilation;
            }
            const Index first = from.window.cell(source, from.window.across.begin);
            lines[line_count++] = {&from.starts[first], tap * weights.down};
        }
    }

    // Says whether anything reaches the cell.
    bool start_cell(Index x) {
        const Axis& axis = edge.across;
        const Range sources = edge.reaching(axis, x).within(from.window.across);
        Index count = 0;
        auto add = [&](Index begin, Index end, Index tap) {
            const Index left = from.window.across.begin;
            for (Index i = 0; i < line_count; ++i) {
                const Span span{lines[i].starts[begin - left], lines[i].starts[end - left],
                                lines[i].weights + tap * weights.across};
                spans[count] = span;
                count += span.begin < span.end;
            }
        };
        if (axis.dilation == 1) {
            if (!sources.empty()) add(sources.begin, sources.end, edge.offset(axis, 0, x));
        } else {
            for (Index source = sources.begin; source < sources.end; ++source)
                if (const Index offset = edge.offset(axis, source, x); offset % axis.dilation == 0)
                    add(source, source + 1, offset / axis.dilation);
        }
        span_count = count;
        return count;
    }

    // Adds the cell's Wᵀv for these neurons. If nothing has reached the cell, it sets their sums.
    template <typename Neuron>
    void multiply(CellSums<Vector>& cell, const Neuron* all, Index count) {
        if (!span_count) return;
        Vector* const by_channel = cell.sums;
        const bool adds = cell.any;
        in_blocks<std::min(Vector::BLOCK, 8)>(count, [&](auto size, Index first) {
            constexpr int N = decltype(size)::value;
            const Neuron* neurons = all + first;
            const Scalar* own[N];
            Vector sums[N];
            UNROLLED for (int k = 0; k < N; ++k) {
                own[k] = values() + neurons[k].channel * weights.end;
                sums[k].clear();
            }
            if (adds)
                UNROLLED for (int k = 0; k < N; ++k) sums[k].assign(by_channel[neurons[k].channel]);
            for (const Span* span = spans.data(); span < spans.data() + span_count; ++span) {
                const Vector* dual = &from.values[span->begin];
                const Index *key = &keys[span->begin], *end = &keys[0] + span->end;
                const Index offset = span->weights;
                do {
                    const Index at = *key + offset;
                    UNROLLED for (int k = 0; k < N; ++k) sums[k].add(*dual, own[k][at]);
                    ++dual;
                } while (++key < end);
            }
            UNROLLED for (int k = 0; k < N; ++k) by_channel[neurons[k].channel].assign(sums[k]);
        });
        cell.any = true;
        for (Index s = 0; s < span_count; ++s) products += count * (spans[s].end - spans[s].begin);
    }

    // The same for a grouped convolution, in which an entry reaches only a few channels.
    void add_by_groups(CellSums<Vector>& cell) {
        cell.open();
        for (Index s = 0; s < span_count; ++s) {
            const Span span = spans[s];
            for (Index i = span.begin; i < span.end; ++i) {
                const std::uint32_t channel = from.places[i].channel, each = group_start;
                const Index group = each > 1 ? channel / each : channel;
                const Scalar* own = values() + (keys[i] + span.weights);
                for (Index k = 0; k < group_end; ++k)
                    cell.at(group * group_end + k).add(from.values[i], own[k * weights.end]);
            }
            products += group_end * (span.end - span.begin);
        }
    }

    // Adds all of Wᵀv to a canvas (channel, *window). The weights must be contiguous.
    void scatter(Vector* canvas, const Window& window, Room& room) {
        const Index count = group_end * edge.down.taps * edge.across.taps;
        Index* offsets = keys.reserve(count, room);
        for (Index channel = 0, i = 0; channel < group_end; ++channel)
            for (Index y = 0; y <= edge.down.span(); y += edge.down.dilation)
                for (Index x = 0; x <= edge.across.span(); x += edge.across.dilation)
                    offsets[i++] = channel * window.cells() + y * window.across.length() + x;
        const Index* starts = from.starts.data();
        for (Index y = from.window.down.begin; y < from.window.down.end; ++y)
            for (Index x = from.window.across.begin; x < from.window.across.end; ++x, ++starts) {
                const Index begin = starts[0], end = starts[1];
                if (begin == end) continue;
                Vector* corner = canvas + window.cell(y * edge.down.stride - edge.down.padding,
                                                      x * edge.across.stride - edge.across.padding);
                in_blocks<Vector::BLOCK>(count, [&](auto size, Index first) {
                    constexpr int N = decltype(size)::value;
                    Vector sums[N];
                    UNROLLED for (int k = 0; k < N; ++k) sums[k].assign(corner[offsets[first + k]]);
                    for (Index i = begin; i < end; ++i) {
                        const Scalar* own = values() + from.places[i].channel * count + first;
                        UNROLLED for (int k = 0; k < N; ++k) sums[k].add(from.values[i], own[k]);
                    }
                    UNROLLED for (int k = 0; k < N; ++k) corner[offsets[first + k]].assign(sums[k]);
                });
            }
        products += count * from.count();
    }

private:
    const Scalar* values() const { return static_cast<const Scalar*>(weights.values); }
};

// The entries that moves bring to a stage, chained by the cell at which they arrive.
template <typename Vector>
class Arrivals {
    struct Arrival {
        const Vector* dual;
        Index next;
        std::uint32_t channel, y, x;
    };
    Buffer<Arrival> arrivals;
    Buffer<Index> firsts;
    Index count = 0;

public:
    void clear() { count = 0; }

    // Gives the cells that the edge reaches.
    Window list(const Job& job, const Edge& edge, const Duals<Vector>& from, Room& room) {
        if (!from.count()) return {};
        const Stage &source = job.stages[edge.start], &stage = job.stages[edge.end];
        const std::uint32_t width = stage.width, height = stage.height;
        const Index before = count, pitch = source.width * source.depth;
        Arrival* own = arrivals.reserve(count + from.count(), room, count);
        Window window{{height, 0}, {width, 0}};
        const Index* starts = from.starts.data();
        for (Index y = from.window.down.begin; y < from.window.down.end; ++y) {
            const Index begin = *starts, end = *(starts += from.window.across.length());
            for (Index i = begin; i < end; ++i) {
                const auto [channel, column] = from.places[i];
                const Index flat = (channel * source.height + y) * pitch + column;
                const Index place = edge.places ? edge.places[flat] - 1 : flat;
                if (place < 0) continue;
                const std::uint32_t line = std::uint32_t(place) / width;
                const std::uint32_t down = line % height, across = std::uint32_t(place) % width;
                own[count++] = {&from.values[i], 0, line / height, down, across};
                window.down = window.down.with({down, down + 1});
                window.across = window.across.with({across, across + 1});
            }
        }
        return count > before ? window : Window{};
    }

    void chain(const Window& window, Room& room) {
        if (!count) return;
        std::fill_n(firsts.reserve(window.cells(), room), window.cells(), -1);
        for (Index i = 0; i < count; ++i) {
            Index& first = firsts[window.cell(arrivals[i].y, arrivals[i].x)];
            arrivals[i].next = first;
            first = i;
        }
    }

    void add_to(CellSums<Vector>& cell, Index number) const {
        if (!count || firsts[number] < 0) return;
        cell.open();
        for (Index i = firsts[number]; i >= 0; i = arrivals[i].next)
            cell.at(arrivals[i].channel).add(*arrivals[i].dual);
    }
};

}  // namespace
