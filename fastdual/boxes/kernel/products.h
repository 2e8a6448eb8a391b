// A convolution or a dense layer going forward, for a few vectors of one example at once.

#pragma once

#include <cstring>
#include <vector>

#include "job.h"
#include "vector.h"

namespace {

// A dense layer has maps of one cell. Its weights are (outputs, inputs / groups, down, across).
struct Product {
    Index inputs, input_height, input_width, outputs, height, width, groups;
    Axis down, across;
};

#define INLINED __attribute__((always_inline))

// A middle point and a centre go through W, and a radius through |W|.
struct Screening {
    static constexpr int VECTORS = 3, BIASED = 2;

    template <typename Register>
    INLINED static void add(const Register& w, const Register* z, Register* sums) {
        sums[0] += w * z[0], sums[1] += w * z[1], sums[2] += (w < 0 ? -w : w) * z[2];
    }
};

// A lower and an upper end, each from the ends that the weights' signs pick.
struct EndByEnd {
    static constexpr int VECTORS = 2, BIASED = 2;

    template <typename Register>
    INLINED static void add(const Register& w, const Register* z, Register* sums) {
        sums[0] += w * (w > 0 ? z[0] : z[1]), sums[1] += w * (w > 0 ? z[1] : z[0]);
    }
};

// The entries that one output cell reads, in the weights' order. The padding gives zeros.
template <typename Scalar>
void read_patch(const Product& p, const Scalar* map, Index y, Index x, Scalar* patch) {
    const Index cells = p.input_height * p.input_width, taps = p.down.taps * p.across.taps;
    const Index channels = p.inputs / p.groups;
    for (Index tap = 0; tap < taps; ++tap) {
        const Index i = y * p.down.stride - p.down.padding + tap / p.across.taps * p.down.dilation;
        const Index j = x * p.across.stride - p.across.padding + tap % p.across.taps * p.across.dilation;
        const bool inside = 0 <= i && i < p.input_height && 0 <= j && j < p.input_width;
        for (Index channel = 0; channel < channels; ++channel)
            patch[channel * taps + tap] = inside ? map[channel * cells + i * p.input_width + j] : 0;
    }
}

template <typename Scalar, int BYTES>
INLINED inline Scalar sum_of_lanes(const void* lanes) {
    typedef Scalar Narrow __attribute__((vector_size(16)));
    Narrow parts[BYTES / 16];
    std::memcpy(parts, lanes, BYTES);
    if constexpr (BYTES == 32) parts[0] += parts[1];
    if constexpr (sizeof(Scalar) == 8) return parts[0][0] + parts[0][1];
    else return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// `bias` has an entry for each output neuron, or is null.
template <typename Rule, int BYTES, typename Scalar>
INLINED inline void apply(const Product& p, const Scalar* weight, const Scalar* bias,
                          const Scalar* const* inputs, Scalar* const* outputs) {
    typedef Scalar Register __attribute__((vector_size(BYTES)));
    constexpr int K = Rule::VECTORS, EACH = BYTES / sizeof(Scalar);
    const Index length = p.inputs / p.groups * p.down.taps * p.across.taps;
    const Index whole = length - length % EACH, pitch = whole + EACH;
    const Index cells = p.height * p.width, each = p.outputs / p.groups;
    // The end of each row of W, and of each patch, is filled up with zeros.
    std::vector<Scalar> patches(K * pitch), tails(whole < length ? p.outputs * EACH : 0);
    for (Index channel = 0; whole < length && channel < p.outputs; ++channel)
        std::copy_n(weight + channel * length + whole, length - whole, &tails[channel * EACH]);
    for (Index group = 0; group < p.groups; ++group)
        for (Index cell = 0; cell < cells; ++cell) {
            const Index start = group * (p.inputs / p.groups) * p.input_height * p.input_width;
            for (int k = 0; k < K; ++k)
                read_patch(p, inputs[k] + start, cell / p.width, cell % p.width, &patches[k * pitch]);
            for (Index channel = group * each; channel < (group + 1) * each; ++channel) {
                Register sums[K] = {}, z[K], w;
                for (Index i = 0; i < length; i += EACH) {
                    std::memcpy(&w, i < whole ? &weight[channel * length + i] : &tails[channel * EACH], BYTES);
                    UNROLLED for (int k = 0; k < K; ++k) std::memcpy(&z[k], &patches[k * pitch + i], BYTES);
                    Rule::add(w, z, sums);
                }
                const Index place = channel * cells + cell;
                UNROLLED for (int k = 0; k < K; ++k) {
                    const Scalar sum = sum_of_lanes<Scalar, BYTES>(&sums[k]);
                    outputs[k][place] = bias && k < Rule::BIASED ? sum + bias[place] : sum;
                }
            }
        }
}

#ifdef __x86_64__
template <typename... Arguments>
__attribute__((target("avx2,fma"))) void screen_32(const Arguments&... arguments) {
    apply<Screening, 32>(arguments...);
}
#endif

template <typename Scalar>
void screen([[maybe_unused]] Index vector_bytes, const Product& p, const Scalar* weight,
            const Scalar* bias, const Scalar* const* inputs, Scalar* const* outputs) {
#ifdef __x86_64__
    if (vector_bytes >= 32) return screen_32(p, weight, bias, inputs, outputs);
#endif
    apply<Screening, 16>(p, weight, bias, inputs, outputs);
}

}  // namespace
