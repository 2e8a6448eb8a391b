// The term |Wᵀv|·gap of a flat input that one wide dense layer reads.
//
// It is most of an MLP's work, and an example often has fewer rows than a vector has lanes. So here
// the lanes hold neighbouring inputs instead, and only the rows that exist are computed.

#pragma once

#include "storage.h"
#include "vector.h"

namespace {

template <typename Vector>
class DenseInput {
    using Scalar = typename Vector::Scalar;
    using Inputs = typename Vector::Single;
    // The rows and the registers of inputs in one tile, whose sums stay in registers.
    static constexpr int ROWS = sizeof(Inputs) < 64 ? 3 : 6, COLUMNS = 4;

    const Scalar *weights, *gaps;
    const Index stride, count;
    const Duals<Vector>& from;
    Inputs terms[Vector::COUNT];

public:
    static bool applies(const Job& job, Index e) {
        const Edge& edge = job.edges[e];
        const Stage &start = job.stages[edge.start], &end = job.stages[edge.end];
        return edge.kind == FILTER && edge.groups == 1 && job.weights[e].end == 1 &&
               start.size() == start.channels && end.size() == end.channels && end.channels >= 64 &&
               edge.down.taps * edge.across.taps == 1 && !edge.down.padding && !edge.across.padding;
    }

    DenseInput(const Weights& matrix, const Scalar* gaps, const Duals<Vector>& from)
        : weights(static_cast<const Scalar*>(matrix.values)), gaps(gaps), stride(matrix.start),
          count(from.count()), from(from) {}

    void add_to(Vector& total, Index rows, Index inputs) {
        for (Index row = 0; row < rows; ++row) terms[row].clear();
        constexpr Index EACH = Inputs::COUNT;
        Index first = 0;
        for (; first + COLUMNS * EACH <= inputs; first += COLUMNS * EACH)
            add_tiles<COLUMNS, ROWS>(rows, first, gaps + first);
        for (; first < inputs; first += EACH) {
            // The last register overlaps the one before it, whose inputs must not count twice.
            const Index start = std::min(first, inputs - EACH);
            Scalar own[EACH];
            for (Index i = 0; i < EACH; ++i) own[i] = start + i < first ? 0 : gaps[start + i];
            add_tiles<1, ROWS>(rows, start, own);
        }
        for (Index row = 0; row < rows; ++row) total.set(row, total.lane(row) + terms[row].sum());
    }

private:
    template <int C, int R>
    void add_tiles(Index rows, Index first, const Scalar* own_gaps) {
        in_blocks<R>(rows, [&](auto size, Index row) {
            constexpr int N = decltype(size)::value;
            Inputs sums[N][C], loaded[C];
            UNROLLED for (int r = 0; r < N; ++r)
                UNROLLED for (int c = 0; c < C; ++c) sums[r][c].clear();
            for (Index i = 0; i < count; ++i) {
                const Scalar* line = weights + from.places[i].channel * stride + first;
                const Scalar* duals = from.values[i].scalars() + row;
                UNROLLED for (int c = 0; c < C; ++c) loaded[c].load(line + c * Inputs::COUNT);
                UNROLLED for (int r = 0; r < N; ++r)
                    UNROLLED for (int c = 0; c < C; ++c) sums[r][c].add(loaded[c], duals[r]);
            }
            UNROLLED for (int c = 0; c < C; ++c) {
                loaded[c].load(own_gaps + c * Inputs::COUNT);
                UNROLLED for (int r = 0; r < N; ++r)
                    terms[row + r].add_absolute(sums[r][c], loaded[c].parts[0]);
            }
        });
    }
};

}  // namespace
