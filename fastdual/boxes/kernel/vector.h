// One number for each row of a bundle, in as many registers as it takes.

#pragma once

#include <type_traits>

#include "job.h"

#define UNROLLED _Pragma("GCC unroll 16")

namespace {

template <typename Number, int BYTES, int REGISTERS>
struct alignas(BYTES) Lanes {
    using Scalar = Number;
    using Single = Lanes<Number, BYTES, 1>;
    using Integer = std::conditional_t<sizeof(Scalar) == 4, std::int32_t, std::int64_t>;
    typedef Scalar Register __attribute__((vector_size(BYTES)));
    typedef Integer Bits __attribute__((vector_size(BYTES)));

    static constexpr Index EACH = BYTES / sizeof(Scalar), COUNT = REGISTERS * EACH;
    // The sums in flight: enough to hide a multiply-add's latency, if there are the registers.
    static constexpr int BLOCK = BYTES < 64 && REGISTERS > 1 ? 6 : 9;

    Register parts[REGISTERS];

    const Scalar* scalars() const { return reinterpret_cast<const Scalar*>(parts); }
    Scalar lane(Index i) const { return parts[i / EACH][i % EACH]; }
    Scalar sum() const {
        Scalar total = 0;
        UNROLLED for (int i = 0; i < COUNT; ++i) total += lane(i);
        return total;
    }
    void load(const Scalar* first) {
        typedef Register Unaligned __attribute__((aligned(sizeof(Scalar))));
        UNROLLED for (int r = 0; r < REGISTERS; ++r)
            parts[r] = *reinterpret_cast<const Unaligned*>(first + r * EACH);
    }
    void set(Index i, Scalar value) { parts[i / EACH][i % EACH] = value; }
    void clear() {
        UNROLLED for (int r = 0; r < REGISTERS; ++r) parts[r] = Register{};
    }
    void assign(const Lanes& other) {
        UNROLLED for (int r = 0; r < REGISTERS; ++r) parts[r] = other.parts[r];
    }
    void assign(const Lanes& other, Scalar factor) {
        UNROLLED for (int r = 0; r < REGISTERS; ++r) parts[r] = other.parts[r] * factor;
    }
    void add(const Lanes& other) {
        UNROLLED for (int r = 0; r < REGISTERS; ++r) parts[r] += other.parts[r];
    }
    void add(const Lanes& other, Scalar factor) {
        UNROLLED for (int r = 0; r < REGISTERS; ++r) parts[r] += other.parts[r] * factor;
    }
    template <typename Factor>  // a scalar or a register
    void add_absolute(const Lanes& other, const Factor& factor) {
        constexpr Integer all_but_sign = std::make_unsigned_t<Integer>(-1) / 2;
        UNROLLED for (int r = 0; r < REGISTERS; ++r)
            parts[r] += Register(Bits(other.parts[r]) & all_but_sign) * factor;
    }
};

template <int N, typename Work>
void with_constant(Index size, Index first, Work& work) {
    if (size == N) return work(std::integral_constant<int, N>{}, first);
    if constexpr (N > 1) with_constant<N - 1>(size, first, work);
}

// Cuts a range into blocks, whose sizes `work` gets at compile time. The last two are even, since
// a very small block takes as long as a half-full one.
template <int MOST, typename Work>
void in_blocks(Index count, Work work) {
    for (Index first = 0, size; first < count; first += size) {
        const Index left = count - first;
        size = left <= MOST ? left : std::min<Index>(MOST, (left + 1) / 2);
        with_constant<MOST>(size, first, work);
    }
}

}  // namespace
