// The whole sweep of a small call on a ReLU network, where torch's calls would take longer than the
// arithmetic. It follows `BoxSweep` step by step, and `nodes.py` describes the nodes.

#pragma once

#include <atomic>
#include <chrono>
#include <cmath>
#include <limits>
#include <map>
#include <memory>
#include <vector>

#include "job.h"
#include "products.h"

extern "C" Index deviation_of_rows(const Job* job);

namespace {

// The structures mirror what `nodes.py` and `sweep.py` write. Every field has 64 bits.

enum Step : Index { INPUT, DIAGONAL, PRODUCT, RECTIFIER };
enum Policy : Index { WONG_KOLTER, CROWN, ZERO, ONE };

// The plan of one node's rows, with the node that each stage and each edge takes its numbers from.
struct RowPlan {
    Index target;  // the rows start here, before the scales that lead to the box; −1 if none
    Index symmetric;
    const Stage* stages;
    const Index* stage_nodes;
    const Edge* edges;
    const Index* edge_nodes;
    Index stage_count, edge_count;
};

struct Node {
    Step step;
    Index size, boxed, keeps_screen;
    const Index* inputs;
    Index input_count;
    Product product;
    RowPlan rows;
};

// What a node reads and writes in this call. Null stands for what it lacks.
struct Tensors {
    // An input's centre, radius and two ends; an affine layer's weight or scale, and its bias; or
    // room for a rectifier's α.
    void* parts[4];
    void *lower, *upper;
};

struct Call {
    const Node* nodes;
    const Tensors* tensors;
    Index node_count, examples;
    // The rows of C, through one more dense layer after the output. There may be none.
    const RowPlan* objective_rows;
    const void* c;         // (examples, objectives, outputs)
    void *lower, *upper;   // (examples, objectives); `upper` may be null
    Index objectives;
    Policy policy;
    Index lopsided_ratio, radius_roundings;  // as in `interval.py`
    Index loosest_far_end;                   // as in `ends.py`
    Index scalar_bytes, vector_bytes, threads, bytes_per_thread;
};

// How far a call has got. It is handed in again until all its groups of examples are done.
struct Outcome {
    Index groups_done, groups, products, has_boxes, has_bounds;
};

struct Irregular {};  // an overflow, a crossed box or a lack of memory, which torch's sweep handles

// A thread takes about this many entries' worth of examples at a time, which stay in its cache.
constexpr Index GROUP_ENTRIES = 1 << 14;

template <typename Scalar>
class Sweep {
    using Array = std::vector<Scalar>;
    struct Ends {
        Array lower, upper;
    };
    // Each is (examples, size). A reshape points at its input's.
    struct State {
        const Scalar *middle, *centre, *radius;
        Lines lines;
    };

    const Call& call;
    const Index first, examples, threads;
    const Scalar share;  // of a radius, by which an end near 0 moves outward
    std::vector<State> states;
    std::vector<std::unique_ptr<Scalar[]>> arrays;

public:
    Index products = 0;
    bool has_bounds = true;  // false if one has overflowed, or is within rounding of 0

    Sweep(const Call& call, Index first, Index examples, Index threads)
        : call(call), first(first), examples(examples), threads(threads),
          share(call.radius_roundings * std::numeric_limits<Scalar>::epsilon()),
          states(call.node_count) {}

    void run() {
        for (Index n = 0; n < call.node_count; ++n) {
            const Node& node = call.nodes[n];
            if (node.step == INPUT)
                states[n] = {part(n, 0), part(n, 0), part(n, 1), {nullptr, nullptr, part(n, 1), 0}};
            else if (node.step == RECTIFIER) rectify(n);
            else node.step == PRODUCT ? multiply(n) : add_and_scale(n);
            if (node.boxed) find_box(n);
        }
        if (call.objectives) bound_objectives();
    }

private:
    // A tensor of the whole call, from the first of these examples on.
    Scalar* own_part(const void* tensor, Index each) const {
        return tensor ? static_cast<Scalar*>(const_cast<void*>(tensor)) + first * each : nullptr;
    }
    Scalar* part(Index n, int i) const {
        const Node& node = call.nodes[n];
        const bool shared = node.step == PRODUCT || node.step == DIAGONAL;
        return own_part(call.tensors[n].parts[i], shared ? 0 : node.size);
    }
    Scalar* lower_of(Index n) const { return own_part(call.tensors[n].lower, call.nodes[n].size); }
    Scalar* upper_of(Index n) const { return own_part(call.tensors[n].upper, call.nodes[n].size); }
    Index entries(Index n) const { return examples * call.nodes[n].size; }
    Scalar* fresh(Index n) {
        arrays.push_back(std::unique_ptr<Scalar[]>(new Scalar[entries(n)]));
        return arrays.back().get();
    }

    void multiply(Index n) {
        const Node& node = call.nodes[n];
        const State from = states[node.inputs[0]];
        Scalar *middle = fresh(n), *centre = fresh(n), *radius = fresh(n);
        for (Index e = 0; e < examples; ++e) {
            const Index in = e * call.nodes[node.inputs[0]].size, out = e * node.size;
            const Scalar* inputs[] = {from.middle + in, from.centre + in, from.radius + in};
            Scalar* outputs[] = {middle + out, centre + out, radius + out};
            screen(call.vector_bytes, node.product, part(n, 0), part(n, 1), inputs, outputs);
        }
        states[n] = {middle, centre, radius, {}};
    }

    void add_and_scale(Index n) {
        const Node& node = call.nodes[n];
        const Scalar *scale = part(n, 0), *bias = part(n, 1);
        if (node.input_count == 1 && !scale && !bias) {
            states[n] = states[node.inputs[0]];
            states[n].lines = {};
            return;
        }
        Scalar *middle = fresh(n), *centre = fresh(n), *radius = fresh(n);
        for (Index e = 0, i = 0; e < examples; ++e)
            for (Index own = 0; own < node.size; ++own, ++i) {
                Scalar m = 0, c = 0, r = 0;
                for (const Index* j = node.inputs; j < node.inputs + node.input_count; ++j)
                    m += states[*j].middle[i], c += states[*j].centre[i], r += states[*j].radius[i];
                const Scalar a = scale ? scale[own] : 1, b = bias ? bias[own] : 0;
                middle[i] = a * m + b, centre[i] = a * c + b, radius[i] = std::abs(a) * r;
            }
        states[n] = {middle, centre, radius, {scale, nullptr, nullptr, 1}};
    }

    void rectify(Index n) {
        const Index source = call.nodes[n].inputs[0], count = entries(n);
        const Scalar *lower = lower_of(source), *upper = upper_of(source);
        const Scalar* before = states[source].middle;
        Scalar *alpha = part(n, 0), *middle = fresh(n), *centre = fresh(n), *radius = fresh(n);
        Scalar *slope = fresh(n), *skew = fresh(n), *gap = fresh(n);
        for (Index i = 0; i < count; ++i) {
            const Scalar l = lower[i], u = upper[i];
            const bool unstable = (l < 0) & (u > 0);
            const Scalar chord = unstable ? u / (u - l) : Scalar(u > 0);
            const Scalar by_policy[] = {chord, Scalar(u + l > 0), 0, 1};
            alpha[i] = by_policy[call.policy];
            const Scalar shallow = unstable ? alpha[i] : chord, offset = unstable ? chord * -l : 0;
            const Scalar below = shallow * before[i], above = offset + chord * before[i];
            gap[i] = (above - below) / 2, middle[i] = below + gap[i];
            skew[i] = (chord - shallow) / 2, slope[i] = chord - skew[i];
            const Scalar least = shallow * l, most = offset + chord * u;
            radius[i] = (most - least) / 2, centre[i] = least + radius[i];
        }
        states[n] = {middle, centre, radius, {slope, call.policy == WONG_KOLTER ? nullptr : skew, gap, 0}};
    }

    // `deviation`, with room for rounding if it puts an end near 0. It came from such `terms`.
    Scalar with_room(Scalar deviation, Scalar middle, Scalar terms) const {
        const bool lopsided = std::abs(std::abs(middle) - deviation) * call.lopsided_ratio <= terms;
        return lopsided ? deviation + terms * share : deviation;
    }

    void find_box(Index n) {
        const Node& node = call.nodes[n];
        const State state = states[n];
        Scalar *lower = lower_of(n), *upper = upper_of(n);
        for (Index e = 0, i = 0; e < examples; ++e) {
            std::map<Index, Ends> known;
            for (Index own = 0; own < node.size; ++own, ++i) {
                const Scalar radius = with_room(state.radius[i], state.centre[i], state.radius[i]);
                lower[i] = state.centre[i] - radius, upper[i] = state.centre[i] + radius;
                const Scalar past = std::min(upper[i], -lower[i]);
                if (!((past > 0) & (past <= (upper[i] - lower[i]) * 2 * share))) continue;
                const Ends& ends = interval(n, e, known);
                if (ends.lower[own] >= 0) lower[i] = ends.lower[own];
                if (ends.upper[own] <= 0) upper[i] = ends.upper[own];
            }
        }
        if (node.rows.target >= 0) until_stable(n);
        const Scalar most = std::numeric_limits<Scalar>::max() / (2 * entries(n));
        bool regular = true;
        for (Index i = 0; i < entries(n); ++i)
            regular &= (upper[i] - lower[i] >= 0) & (upper[i] - lower[i] <= most);
        if (!regular) throw Irregular{};
        if (node.keeps_screen) return;
        Scalar *centre = fresh(n), *radius = fresh(n);
        for (Index i = 0; i < entries(n); ++i)
            radius[i] = (upper[i] - lower[i]) / 2, centre[i] = lower[i] + radius[i];
        states[n].centre = centre, states[n].radius = radius;
    }

    // One example's box end by end, from the rectifiers and inputs before it. A true 0 stays 0.
    const Ends& interval(Index target, Index example, std::map<Index, Ends>& known) const {
        if (known.count(target)) return known[target];
        std::vector<char> needed(target + 1);
        needed[target] = true;
        for (Index n = target; n >= 0; --n)
            if (const Node& node = call.nodes[n]; needed[n] && node.step != RECTIFIER)
                for (Index j = 0; j < node.input_count; ++j) needed[node.inputs[j]] = true;
        for (Index n = 0; n <= target; ++n)
            if (needed[n]) known[n] = ends_of(n, example, known);
        return known[target];
    }

    Ends ends_of(Index n, Index example, std::map<Index, Ends>& known) const {
        const Node& node = call.nodes[n];
        Ends ends{Array(node.size), Array(node.size)};
        if (node.step == PRODUCT) {
            const Ends& from = known[node.inputs[0]];
            const Scalar* inputs[] = {from.lower.data(), from.upper.data()};
            Scalar* outputs[] = {ends.lower.data(), ends.upper.data()};
            apply<EndByEnd, 16>(node.product, part(n, 0), part(n, 1), inputs, outputs);
            return ends;
        }
        for (Index own = 0, i = example * node.size; own < node.size; ++own, ++i) {
            Scalar l = 0, u = 0;
            if (node.step == RECTIFIER) {
                l = std::max<Scalar>(0, lower_of(node.inputs[0])[i]);
                u = std::max<Scalar>(0, upper_of(node.inputs[0])[i]);
            } else if (node.step == INPUT) {
                const Scalar c = part(n, 0)[i], r = with_room(part(n, 1)[i], c, part(n, 1)[i]);
                l = part(n, 2) ? part(n, 2)[i] : c - r, u = part(n, 3) ? part(n, 3)[i] : c + r;
            } else {
                for (const Index* j = node.inputs; j < node.inputs + node.input_count; ++j)
                    l += known[*j].lower[own], u += known[*j].upper[own];
                const Scalar a = part(n, 0) ? part(n, 0)[own] : 1, b = part(n, 1) ? part(n, 1)[own] : 0;
                if (a < 0) std::swap(l, u);
                l = a * l + b, u = a * u + b;
            }
            ends.lower[own] = l, ends.upper[own] = u;
        }
        return ends;
    }

    // First the end that faces 0, and the other only if the neuron is still unstable, or it is loose.
    void until_stable(Index n) {
        const State state = states[n];
        Scalar *lower = lower_of(n), *upper = upper_of(n);
        std::vector<Index> neurons, again;
        for (Index i = 0; i < entries(n); ++i)
            if (lower[i] < 0 && upper[i] > 0) neurons.push_back(i);
        if (call.policy == WONG_KOLTER || call.nodes[n].rows.symmetric) {
            const Array both = deviations(n, neurons, 0);
            for (std::size_t k = 0; k < neurons.size(); ++k) {
                const Index i = neurons[k];
                lower[i] = state.middle[i] - both[k], upper[i] = state.middle[i] + both[k];
            }
            return;
        }
        for (const int side : {1, -1}) {
            const Array found = deviations(n, neurons, side);
            for (std::size_t k = 0; k < neurons.size(); ++k) {
                const Index i = neurons[k];
                const Scalar sign = state.middle[i] > 0 ? -side : side;
                const Scalar end = (sign > 0 ? upper : lower)[i] = state.middle[i] + sign * found[k];
                const bool is_loose = state.middle[i] > 0 &&
                    upper[i] - state.middle[i] > call.loosest_far_end * std::abs(found[k]);
                if (side > 0 && (sign * end > 0 || is_loose)) again.push_back(i);
            }
            neurons.swap(again);
        }
    }

    // H for these neurons: towards 0 if `side` is 1, away from it if −1, and either way if 0.
    Array deviations(Index n, const std::vector<Index>& neurons, int side) {
        const RowPlan& plan = call.nodes[n].rows;
        const State state = states[n];
        const Index count = neurons.size();
        Array scales(count, 1), found(count), signs(side ? entries(n) : 0);
        for (Index j = n; j != plan.target; j = call.nodes[j].inputs[0])
            for (Index k = 0; part(j, 0) && k < count; ++k)
                scales[k] *= part(j, 0)[neurons[k] % call.nodes[n].size];
        for (Index k = 0; side && k < count; ++k)
            signs[neurons[k]] = (state.middle[neurons[k]] > 0) == (scales[k] >= 0) ? -side : side;
        run_rows(plan, plan.stages, nullptr, neurons, side ? signs.data() : nullptr, found);
        for (Index k = 0; k < count; ++k) {
            const Scalar deviation = found[k] * std::abs(scales[k]);
            const Scalar middle = state.middle[neurons[k]], screen = state.radius[neurons[k]];
            const bool may_cross = std::abs(std::abs(middle) - deviation) <= share * screen;
            found[k] = with_room(deviation, middle, may_cross ? std::max(deviation, screen) : deviation);
        }
        return found;
    }

    // c·m − H(−c) ≤ c·output ≤ c·m + H(c). Each example's −c are channels of the target's stage.
    void bound_objectives() {
        const RowPlan& plan = *call.objective_rows;
        const State output = states[plan.target];
        const Index size = call.nodes[plan.target].size, count = examples * call.objectives;
        const Scalar* c = own_part(call.c, call.objectives * size);
        Scalar *lower = own_part(call.lower, call.objectives), *upper = own_part(call.upper, call.objectives);
        Array negated(count * size), found(upper && call.policy != WONG_KOLTER ? 2 * count : count);
        for (Index i = 0; i < count * size; ++i) negated[i] = -c[i];
        std::vector<Index> rows(count);
        for (Index k = 0; k < count; ++k) rows[k] = k / call.objectives * count + k;
        std::vector<Stage> stages(plan.stages, plan.stages + plan.stage_count);
        stages[0].channels = count;
        run_rows(plan, stages.data(), negated.data(), rows, nullptr, found);

        for (Index k = 0; k < count; ++k) {
            const Index start = k / call.objectives * size;
            Scalar middle = 0, terms = 0;
            for (Index i = 0; i < size; ++i) {
                middle += c[k * size + i] * output.middle[start + i];
                terms += std::abs(c[k * size + i] * output.middle[start + i]);
            }
            // In centred coordinates a bound of exactly 0 would come out a rounding to either side.
            auto checked = [&](Scalar deviation, Scalar end) {
                const Scalar room = share * (terms + std::abs(deviation));
                has_bounds &= std::abs(end) > room && std::isfinite(end);
                return end;
            };
            const Scalar below = found[k], above = found[found.size() - count + k];
            lower[k] = checked(below, middle - below);
            if (upper) upper[k] = checked(above, middle + above);
        }
    }

    // `found` has one entry for each neuron, or two for both its signs. `own` are the target's weights.
    void run_rows(const RowPlan& plan, const Stage* stages, const Scalar* own,
                  const std::vector<Index>& neurons, const Scalar* signs, Array& found) {
        if (neurons.empty()) return;
        std::vector<Lines> lines(plan.stage_count);
        for (Index s = 1; s < plan.stage_count; ++s) lines[s] = states[plan.stage_nodes[s]].lines;
        std::vector<Weights> weights(plan.edge_count);
        for (Index e = 0; e < plan.edge_count; ++e) {
            const Edge& edge = plan.edges[e];
            const Index taps = edge.down.taps * edge.across.taps;
            const Index row = plan.stages[edge.end].channels / edge.groups * taps;
            if (edge.kind != FILTER) continue;
            const Scalar* values = own && !edge.start ? own : part(plan.edge_nodes[e], 0);
            weights[e] = {values, row, taps, edge.across.taps, 1};
        }
        const Index count = neurons.size(), sides = found.size() / count;
        const Job job{stages, lines.data(), plan.edges, weights.data(), neurons.data(), signs,
                      found.data(), plan.stage_count, plan.edge_count, count, sides, examples,
                      call.scalar_bytes, call.vector_bytes, threads, call.bytes_per_thread};
        const Index done = deviation_of_rows(&job);
        if (done < 0) throw Irregular{};
        products += done;
    }
};

// Threads take groups of examples. If there are too few of those, they share each layer's rows.
template <typename Scalar>
void run_sweeps(const Call& call, Outcome& outcome, Index microseconds) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(microseconds);
    Index entries = 0;
    for (Index n = 0; n < call.node_count; ++n) entries += call.nodes[n].size;
    const Index teams = call.examples >= 2 * call.threads ? call.threads : 1;
    const Index least = (call.examples * entries + GROUP_ENTRIES - 1) / GROUP_ENTRIES;
    const Index groups = std::min(call.examples, (least + teams - 1) / teams * teams);
    std::atomic<Index> next{outcome.groups_done}, products{outcome.products};
    std::atomic<bool> failed{false}, unbounded{!outcome.has_bounds};
    auto take_groups = [&] {
        try {
            for (Index group; !failed && (group = next++) < groups;) {
                const Index first = call.examples * group / groups, end = call.examples * (group + 1) / groups;
                Sweep<Scalar> sweep(call, first, end - first, call.threads / teams);
                sweep.run();
                products += sweep.products;
                if (!sweep.has_bounds) unbounded = true;
                if (std::chrono::steady_clock::now() >= deadline) break;
            }
        } catch (const std::bad_alloc&) {
            failed = true;
        } catch (const Irregular&) {
            failed = true;
        }
    };
    // Inside any parallel region, even one of a single thread, OpenMP would start new threads.
    if (teams == 1) {
        take_groups();
    } else {
#pragma omp parallel num_threads(teams)
        take_groups();
    }
    outcome = {next, groups, products, !failed, !unbounded};
}

}  // namespace

// Fills the boxes, α and the bounds, for as many examples as it starts in this time.
extern "C" void sweep_of_boxes(const Call* call, Outcome* outcome, Index microseconds) {
    (call->scalar_bytes == 4 ? run_sweeps<float> : run_sweeps<double>)(*call, *outcome, microseconds);
}
