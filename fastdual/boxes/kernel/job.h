// What Python hands to the kernel, and the geometry of maps. `plan.py` describes stages and edges.

#pragma once

#include <algorithm>
#include <cstdint>

namespace {

using Index = std::int64_t;

struct Range {
    Index begin = 0, end = 0;

    bool empty() const { return begin >= end; }
    bool holds(Index i) const { return begin <= i && i < end; }
    Index length() const { return std::max<Index>(0, end - begin); }
    Range within(Range other) const {
        return {std::max(begin, other.begin), std::min(end, other.end)};
    }
    Range with(Range other) const {
        return {std::min(begin, other.begin), std::max(end, other.end)};
    }
};

// A rectangle of a map's cells.
struct Window {
    Range down, across;

    Index cells() const { return down.length() * across.length(); }
    Index cell(Index y, Index x) const {
        return (y - down.begin) * (across.end - across.begin) + x - across.begin;
    }
    bool holds(Index y, Index x) const { return down.holds(y) && across.holds(x); }
    Window within(Window other) const {
        return {down.within(other.down), across.within(other.across)};
    }
    void include(Window other) {
        if (!other.cells()) return;
        *this = cells() ? Window{down.with(other.down), across.with(other.across)} : other;
    }
    void include(Index y, Index x) { include({{y, y + 1}, {x, x + 1}}); }
};

// The structures from here on mirror what `native.py` writes. Every field has 64 bits.

struct Stage {
    Index channels, height, width;
    Index depth;     // each neuron hands its dual to this many, each with lines of its own
    Index scatters;  // an input with so few channels that gathering for each cell does not pay

    Window whole() const { return {{0, height}, {0, width}}; }
    Index size() const { return channels * height * width * depth; }
};

// Each is (examples, channels, height, width, depth). Null is a slope of 1, or a skew or gap of 0.
struct Lines {
    const void *slope, *skew, *gap;
    Index shared;  // the tensors have one example, which stands for all
};

// Along one axis of a convolution, output i reads input i·stride − padding + tap·dilation.
struct Axis {
    Index taps, stride, padding, dilation;

    Index span() const { return (taps - 1) * dilation; }
    Range inputs_of(Range outputs) const {
        const Index last = (outputs.end - 1) * stride - padding + span();
        return {outputs.begin * stride - padding, last + 1};
    }
    Range outputs_of(Range inputs) const {
        return {in_strides(inputs.begin + padding - span() - 1) + 1,
                in_strides(inputs.end - 1 + padding) + 1};
    }
    Index in_strides(Index i) const {  // rounded down
        if (stride <= 2) return i >> (stride - 1);
        return (i < 0 ? i - stride + 1 : i) / stride;
    }
};

enum Kind : Index { COPY, MOVE, FILTER, TRANSPOSED_FILTER };

// The dual goes from the stage `start` to `end`, which comes later in the list.
struct Edge {
    Index start, end;
    Kind kind;
    Index groups;
    Axis down, across;
    const Index* places;  // of a move: 1 + where each flat entry goes, or 0. Null keeps the order.

    // The places of `end` that those of `start` reach, and the other way round.
    Range reached(const Axis& axis, Range range) const {
        return kind == FILTER ? axis.inputs_of(range) : axis.outputs_of(range);
    }
    Range reaching(const Axis& axis, Index place) const {
        const Range one{place, place + 1};
        return kind == FILTER ? axis.outputs_of(one) : axis.inputs_of(one);
    }
    Window reached(Window window) const {
        if (!window.cells()) return {};
        return {reached(down, window.down), reached(across, window.across)};
    }
    // The tap that joins two places, times the dilation. It is affine in each.
    Index offset(const Axis& axis, Index from, Index to) const {
        return axis.padding + (kind == FILTER ? to - from * axis.stride : from - to * axis.stride);
    }
};

// A filter's weights, with their strides by channel of either stage and by tap.
struct Weights {
    const void* values;
    Index start, end, down, across;
};

struct Job {
    const Stage* stages;  // the first is the target
    const Lines* lines;   // for each stage
    const Edge* edges;
    const Weights* weights;  // for each edge
    const Index* neurons;    // sorted flat indices into (examples, *target)
    const void* signs;       // (examples, *target); null is +1. A second side has the opposite.
    void* deviation;         // (sides, neurons)
    Index stage_count, edge_count, neuron_count, sides, examples;
    Index scalar_bytes, vector_bytes, threads, bytes_per_thread;
};

}  // namespace
