// One thread's work: a bundle of rows at a time, from the target through every stage.

#pragma once

#include <deque>
#include <numeric>
#include <optional>
#include <vector>

#include "dense_input.h"
#include "inflows.h"

namespace {

template <typename Vector>
class Walker {
    using Scalar = typename Vector::Scalar;
    using Neuron = typename LiveNeurons<Scalar>::Neuron;

    struct Station {
        Duals<Vector>* duals = nullptr;  // null if the stage hands nothing back
        std::optional<LiveNeurons<Scalar>> live;
        std::vector<Filter<Vector>> filters, grouped;
        std::vector<const Edge*> copies, moves;
        Index inflows = 0, last_inflow = 0;
        bool is_dense_input = false;
    };

    const Job& job;
    Room room;
    std::deque<Duals<Vector>> pool;
    std::vector<Station> stations;
    Arrivals<Vector> arrivals;
    Buffer<Vector> canvas, sums;
    Buffer<char> touched;
    Index example = 0, dense_products = 0;
    Vector total;

public:
    OUT_OF_LINE ~Walker() = default;
    OUT_OF_LINE explicit Walker(const Job& job)
        : job(job), room{job.bytes_per_thread}, stations(job.stage_count) {
        share_duals();
        for (Index e = 0; e < job.edge_count; ++e) {
            const Edge& edge = job.edges[e];
            Station& end = stations[edge.end];
            ++end.inflows, end.last_inflow = e;
            if (edge.kind == COPY) end.copies.push_back(&edge);
            else if (edge.kind == MOVE) end.moves.push_back(&edge);
            else (edge.groups > 1 ? end.grouped : end.filters).emplace_back(job, e, *from(edge));
        }
        const Index bytes = job.bytes_per_thread / 4 / job.stage_count;
        for (Index s = 1; s < job.stage_count; ++s) {
            Station& own = stations[s];
            own.is_dense_input = !own.duals && job.lines[s].gap && own.inflows == 1 &&
                                 DenseInput<Vector>::applies(job, own.last_inflow);
            if (!own.is_dense_input && !job.stages[s].scatters)
                own.live.emplace(job.stages[s], job.lines[s], own.duals, bytes, room);
        }
    }

    // `chosen` are positions in the job's list, of neurons of one example.
    void run(const Index* chosen, Index count) {
        seed(chosen, count);
        total.clear();
        for (Index s = 1; s < job.stage_count; ++s) {
            if (stations[s].is_dense_input) add_dense_input(s, count * job.sides);
            else if (job.stages[s].scatters) scatter(s);
            else gather(job.stages[s], stations[s]);
        }
        auto deviation = static_cast<Scalar*>(job.deviation);
        for (Index side = 0; side < job.sides; ++side)
            for (Index i = 0; i < count; ++i)
                deviation[side * job.neuron_count + chosen[i]] = total.lane(side * count + i);
    }

    Index products() const {
        Index count = 0;
        for (const Station& station : stations) {
            for (const auto& filter : station.filters) count += filter.products;
            for (const auto& filter : station.grouped) count += filter.products;
        }
        return count * Vector::COUNT + dense_products;
    }

private:
    const Duals<Vector>* from(const Edge& edge) const { return stations[edge.start].duals; }

    // A stage takes over the memory of one whose duals have all been read, which is in the cache.
    void share_duals() {
        std::vector<Index> last_reader(job.stage_count);
        for (const Edge* edge = job.edges; edge < job.edges + job.edge_count; ++edge)
            last_reader[edge->start] = std::max(last_reader[edge->start], edge->end);
        std::vector<Index> busy_until;
        for (Index s = 0; s < job.stage_count; ++s) {
            if (s && !last_reader[s]) continue;
            std::size_t own = 0;
            while (own < pool.size() && busy_until[own] >= s) ++own;
            if (own == pool.size()) pool.emplace_back(), busy_until.emplace_back();
            stations[s].duals = &pool[own];
            busy_until[own] = last_reader[s];
        }
    }

    void seed(const Index* chosen, Index count) {
        const Stage& target = job.stages[0];
        Duals<Vector>& duals = *stations[0].duals;
        example = job.neurons[chosen[0]] / target.size();
        std::uint32_t channels[Vector::COUNT], ys[Vector::COUNT], xs[Vector::COUNT];
        duals.window = {};
        for (Index i = 0; i < count; ++i) {
            const std::uint32_t place = job.neurons[chosen[i]] - example * target.size();
            const std::uint32_t width = target.width, height = target.height, line = place / width;
            channels[i] = line / height, ys[i] = line % height, xs[i] = place % width;
            duals.window.include(ys[i], xs[i]);
        }
        const Index cells = duals.window.cells();
        Index* starts = duals.starts.reserve(cells + 1, room);
        std::fill_n(starts, cells + 1, 0);
        for (Index i = 0; i < count; ++i) ++starts[duals.window.cell(ys[i], xs[i])];
        std::partial_sum(starts, starts + cells + 1, starts);
        duals.reserve(count, room, 0);
        const auto signs = static_cast<const Scalar*>(job.signs);
        for (Index i = 0; i < count; ++i) {
            const Index entry = --starts[duals.window.cell(ys[i], xs[i])];
            duals.places[entry] = {std::int32_t(channels[i]), std::int32_t(xs[i])};
            duals.values[entry].clear();
            const Scalar sign = signs ? signs[job.neurons[chosen[i]]] : 1;
            duals.values[entry].set(i, sign);
            if (job.sides == 2) duals.values[entry].set(count + i, -sign);
        }
    }

    const Scalar* gaps_of(Index s) const {
        const Index first = job.lines[s].shared ? 0 : example * job.stages[s].size();
        return static_cast<const Scalar*>(job.lines[s].gap) + first;
    }

    void add_dense_input(Index s, Index rows) {
        const Index e = stations[s].last_inflow, inputs = job.stages[s].channels;
        const Duals<Vector>& duals = *from(job.edges[e]);
        DenseInput<Vector>(job.weights[e], gaps_of(s), duals).add_to(total, rows, inputs);
        dense_products += rows * duals.count() * inputs;
    }

    void scatter(Index s) {
        const Stage& stage = job.stages[s];
        Window padded;
        for (const auto& filter : stations[s].filters) padded.include(filter.reached());
        const Window window = padded.within(stage.whole());
        if (!window.cells()) return;
        Vector* all = canvas.reserve(stage.channels * padded.cells(), room);
        for (Index i = 0; i < stage.channels * padded.cells(); ++i) all[i].clear();
        for (auto& filter : stations[s].filters)
            if (filter.reached().cells()) filter.scatter(all, padded, room);
        const Scalar* gaps = gaps_of(s);
        for (Index channel = 0; channel < stage.channels; ++channel)
            for (Index y = window.down.begin; y < window.down.end; ++y) {
                const Index left = window.across.begin;
                const Vector* duals = all + channel * padded.cells() + padded.cell(y, left);
                const Scalar* own = gaps + (channel * stage.height + y) * stage.width + left;
                Vector line;
                line.clear();
                for (Index x = 0; x < window.across.length(); ++x)
                    line.add_absolute(duals[x], own[x]);
                total.add(line);
            }
    }

    void gather(const Stage& stage, Station& station) {
        const Window window = start_bundle(stage, station);
        Duals<Vector>* duals = station.duals;
        if (duals) duals->window = window;
        if (!window.cells()) return;
        if (duals) duals->starts.reserve(window.cells() + 1, room)[0] = 0;
        sums.reserve(stage.channels, room);
        std::memset(touched.reserve(stage.channels, room), 0, stage.channels);
        Index count = 0, number = 0;
        for (Index y = window.down.begin; y < window.down.end; ++y) {
            for (auto& filter : station.filters) filter.start_line(y);
            for (auto& filter : station.grouped) filter.start_line(y);
            Vector line;  // summing in steps keeps the rounding small
            line.clear();
            for (Index x = window.across.begin; x < window.across.end; ++x, ++number) {
                count = gather_cell(stage, station, y, x, number, count, line);
                if (duals) duals->starts[number + 1] = count;
            }
            total.add(line);
        }
    }

    // Gives the window of the cells that anything reaches.
    OUT_OF_LINE Window start_bundle(const Stage& stage, Station& station) {
        Window window;
        for (auto* filters : {&station.filters, &station.grouped})
            for (auto& filter : *filters) {
                window.include(filter.reached().within(stage.whole()));
                filter.start_bundle(room);
            }
        for (const Edge* edge : station.copies) window.include(from(*edge)->window);
        arrivals.clear();
        for (const Edge* edge : station.moves)
            window.include(arrivals.list(job, *edge, *from(*edge), room));
        arrivals.chain(window, room);
        return window;
    }

    // Appends the cell's duals to the `count` before it, and gives the new count.
    Index gather_cell(const Stage& stage, Station& station, Index y, Index x, Index number,
                      Index count, Vector& line) {
        CellSums<Vector> cell{sums.data(), touched.data(), stage.channels};
        for (const Edge* edge : station.copies) {
            const Duals<Vector>& source = *from(*edge);
            const Range entries = source.at(y, x);
            if (!entries.empty()) cell.open();
            for (Index i = entries.begin; i < entries.end; ++i)
                cell.at(source.places[i].channel).add(source.values[i]);
        }
        arrivals.add_to(cell, number);
        for (auto& filter : station.grouped)
            if (filter.start_cell(x)) filter.add_by_groups(cell);
        bool multiplies = false;
        for (auto& filter : station.filters) multiplies |= filter.start_cell(x);
        if (!multiplies && !cell.any) return count;

        const auto live = station.live->at(example, y, x);
        for (auto& filter : station.filters) filter.multiply(cell, live.neurons, live.count);
        const Neuron *neuron = live.neurons, *end = neuron + live.count;
        // H gains |v̂|·gap, and slope·v̂ + skew·|v̂| goes on.
        Vector term;
        term.clear();
        if (Duals<Vector>* duals = station.duals) {
            duals->reserve(count + live.count, room, count);
            Vector* const values = duals->values.data();
            auto* const places = duals->places.data();
            const std::int32_t column = x * stage.depth;
            for (; neuron < end; ++neuron) {
                const Neuron own = *neuron;
                Vector dual, handed;
                dual.assign(cell.sums[own.channel]);
                term.add_absolute(dual, own.gap);
                handed.assign(dual, own.slope);
                handed.add_absolute(dual, own.skew);
                values[count].assign(handed);
                places[count] = {own.channel, column + std::int32_t(own.part)};
                count += own.passes & (multiplies | cell.touched[own.channel]);
            }
        } else {
            for (; neuron < end; ++neuron)
                term.add_absolute(cell.sums[neuron->channel], neuron->gap);
        }
        line.add(term);
        return count;
    }
};

}  // namespace
