// Where a matrix's cells lie. Each instruction set packs in the order that it reads fastest.
#pragma once

#include "simd.h"

namespace twinpool {
namespace {

// A Zen 3 core reads four streams a third faster than one, so for AVX2 each run of a cell lies in
// a plane of its own; kPlaneGap keeps the planes out of each other's cache sets. Zen 4 reads one
// stream fastest.
#if defined(ISA_AVX2)
constexpr bool kPlanes = true;
#else
constexpr bool kPlanes = false;
#endif

constexpr int kRunStep = kPlanes ? sizeof(Run) : kCellBytes;
constexpr int kScaleStep = kPlanes ? kPanel * sizeof(uint16_t) : kCellBytes;

template <class Byte>
struct Cell {
    Byte* first_run;
    Byte* scales;
    size_t plane;

    Cell(Byte* matrix, size_t cells, size_t index) : plane(cells * sizeof(Run) + kPlaneGap) {
        first_run = matrix + index * kRunStep;
        scales = matrix + kRuns * run_distance() + index * kScaleStep;
    }

    size_t run_distance() const { return kPlanes ? plane : sizeof(Run); }

    // The four weights of one quad for one output; those of the next outputs follow.
    Byte* at(int quad, int column) const {
        return first_run + quad / kRunQuads * run_distance() +
               (quad % kRunQuads * kPanel + column) * 4;
    }

    void advance() { first_run += kRunStep, scales += kScaleStep; }
};

using Weights = Cell<const uint8_t>;

}  // namespace
}  // namespace twinpool
