// One thread's memory. It grows with the windows of its rows, and not with the maps.

#pragma once

#include <cstring>
#include <memory>

#include "job.h"

// For code that needs no vector instruction. Kept out of line, it is far quicker to compile.
#ifdef __clang__
#define OUT_OF_LINE  // there everything in the walker is marked as always inlined
#else
#define OUT_OF_LINE __attribute__((noinline))
#endif

namespace {

struct OverBudget {};

// The bytes that a thread may still take.
struct Room {
    Index bytes;
};

// An array that only grows, and leaves new entries as they are.
template <typename T>
class Buffer {
    std::unique_ptr<T[]> entries;
    Index capacity = 0;

    __attribute__((noinline)) void grow(Index size, Index kept, Room& room) {
        const Index most = capacity + room.bytes / Index(sizeof(T));
        if (size > most) throw OverBudget{};
        size = std::max(size, std::min(capacity + capacity / 2, (size + most) / 2));
        std::unique_ptr<T[]> larger(new T[size]);
        if (kept) std::memcpy(larger.get(), entries.get(), kept * sizeof(T));
        entries = std::move(larger);
        room.bytes -= (size - capacity) * sizeof(T);
        capacity = size;
    }

public:
    T* reserve(Index size, Room& room, Index kept = 0) {
        if (size > capacity) grow(size, kept, room);
        return entries.get();
    }
    T* data() const { return entries.get(); }
    T& operator[](Index i) const { return entries[i]; }
};

// What a stage hands back for one bundle, cell by cell over a window. Most zeros are left out.
template <typename Vector>
struct Duals {
    struct Place {
        std::int32_t channel, column;  // a deep stage has `depth` columns for each cell
    };
    Window window;
    Buffer<Index> starts;  // of each cell's entries, and then their end
    Buffer<Vector> values;
    Buffer<Place> places;

    Index count() const { return window.cells() ? starts[window.cells()] : 0; }
    Range at(Index y, Index x) const {
        if (!window.holds(y, x)) return {};
        return {starts[window.cell(y, x)], starts[window.cell(y, x) + 1]};
    }
    void reserve(Index size, Room& room, Index kept) {
        values.reserve(size, room, kept);
        places.reserve(size, room, kept);
    }
};

// The lines of the neurons that are not off, for the cells that rows have met lately.
template <typename Scalar>
class LiveNeurons {
public:
    struct Neuron {
        std::int32_t channel;
        std::uint32_t part : 31, passes : 1;
        Scalar slope, skew, gap;
    };
    struct List {
        const Neuron* neurons;
        Index count;
    };

    LiveNeurons(const Stage& stage, const Lines& lines, bool hands_back, Index bytes, Room& room)
        : stage(stage), lines(lines), hands_back(hands_back),
          varies(lines.slope || lines.skew || lines.gap), pitch(std::min(stage.width, SIDE)) {
        const Index each = stage.channels * stage.depth;
        while (mask && (!varies || (mask + 1) * each * Index(sizeof(Neuron)) > bytes)) mask /= 2;
        const Index count = std::min(mask + 1, (stage.height - 1) * pitch + stage.width);
        std::fill_n(slots.reserve(count, room), count, Slot{-1, 0});
        neurons.reserve(count * each, room);
    }

    List at(Index example, Index y, Index x) {
        const Index own = (y * pitch + x) & mask, cells = stage.height * stage.width;
        const Index cell = y * stage.width + x, base = lines.shared ? 0 : example * stage.size();
        Neuron* list = &neurons[own * stage.channels * stage.depth];
        Slot& slot = slots[own];
        if (const Index tag = varies ? base + cell : 0; slot.tag != tag) {
            Index count = 0;
            for (std::int32_t channel = 0; channel < stage.channels; ++channel)
                for (std::uint32_t part = 0; part < stage.depth; ++part) {
                    const Index i = base + (channel * cells + cell) * stage.depth + part;
                    const Scalar slope = entry(lines.slope, i, hands_back);
                    const Scalar skew = entry(lines.skew, i, 0), gap = entry(lines.gap, i, 0);
                    // A NaN counts as live, so it reaches the result.
                    const bool passes = (slope != 0) | (skew != 0);
                    list[count] = {channel, part, passes, slope, skew, gap};
                    count += passes | (gap != 0);
                }
            slot = {tag, count};
        }
        return {list, slot.count};
    }

private:
    static constexpr Index SIDE = 64;  // the cells of a square this large never share a slot
    struct Slot {
        Index tag, count;
    };

    static Scalar entry(const void* values, Index i, Scalar otherwise) {
        return values ? static_cast<const Scalar*>(values)[i] : otherwise;
    }

    const Stage stage;
    const Lines lines;
    const bool hands_back, varies;
    const Index pitch;
    Index mask = SIDE * SIDE - 1;
    Buffer<Slot> slots;
    Buffer<Neuron> neurons;
};

}  // namespace
