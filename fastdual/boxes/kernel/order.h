// Cuts a job's neurons into bundles, whose rows go through the network together.
//
// A bundle costs as much as the union of its rows' windows, so its neurons should lie close
// together. They are taken along strips of the map, about as high as a bundle is wide, and each
// strip starts where the one before it ends.

#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "job.h"

namespace {

constexpr Index MOST_CELLS = 512;  // between a bundle's first neuron and its last

struct Bundles {
    std::vector<Index> order;   // positions in the job's list of neurons
    std::vector<Index> starts;  // of each bundle in `order`, and then its end

    Bundles(const Job& job, Index neurons_each) : order(job.neuron_count) {
        const Stage& target = job.stages[0];
        const Index cells = target.height * target.width;
        const double density = double(job.neuron_count) / (job.examples * cells);
        const std::vector<Index> ranks = ranks_along_strips(target, neurons_each / density);
        std::vector<Index> places(cells + 1), own_ranks;
        for (Index first = 0, end; first < job.neuron_count; first = end) {
            const Index next_example = (job.neurons[first] / target.size() + 1) * target.size();
            const Index* all = job.neurons;
            end = std::lower_bound(all + first, all + job.neuron_count, next_example) - all;

            own_ranks.resize(end - first);
            std::fill(places.begin(), places.end(), 0);
            for (Index i = first; i < end; ++i) {
                own_ranks[i - first] = ranks[all[i] % cells];
                ++places[own_ranks[i - first] + 1];
            }
            std::partial_sum(places.begin(), places.end(), places.begin());
            for (Index i = first; i < end; ++i) order[first + places[own_ranks[i - first]]++] = i;

            // Each place is now the end of its cell's neurons.
            for (Index i = first; i < end;) {
                starts.push_back(i);
                const Index last = std::min(cells - 1, own_ranks[order[i] - first] + MOST_CELLS);
                i = std::min(i + neurons_each, first + places[last]);
            }
        }
        starts.push_back(job.neuron_count);
    }

    Index count() const { return starts.size() - 1; }

private:
    static std::vector<Index> ranks_along_strips(const Stage& stage, double cells_each) {
        const double side = std::sqrt(std::clamp<double>(cells_each, 1, MOST_CELLS));
        const Index strips = std::max<Index>(1, std::lround(stage.height / side));
        std::vector<Index> ranks(stage.height * stage.width);
        Index rank = 0;
        for (Index strip = 0; strip < strips; ++strip) {
            const Range down{stage.height * strip / strips, stage.height * (strip + 1) / strips};
            for (Index step = 0; step < stage.width; ++step) {
                const Index x = strip % 2 ? stage.width - 1 - step : step;
                for (Index y = down.begin; y < down.end; ++y) ranks[y * stage.width + x] = rank++;
            }
        }
        return ranks;
    }
};

}  // namespace
