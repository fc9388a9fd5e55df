// Products in int8, for a dense layer whose weights no longer change.
//
// Each row of the left operand and each column of the right one has a scale of its own. A few
// channels of a transformer are far larger than the rest, and would leave those few levels. So both
// operands are first turned by a Hadamard matrix, which keeps their product and spreads such a
// channel over its neighbours (Ashkboos et al., 2024).
#pragma once

#include "activation.h"
#include "matrix.h"
#include "resources.h"

namespace quantized {

// This many channels are turned together.
constexpr Index kTurned = 64;
// Levels run from -127 to 127. A left operand's are stored with this added, as the CPU wants them.
constexpr int kZero = 128;
// Beyond this depth, a sum could overflow.
constexpr Index kDeepest = 65536;

constexpr Index padded(Index depth) { return round_up(depth, kTurned); }

// One round of the transform, between the lanes that are `kApart` apart.
template <int kApart, int... kLane>
INLINE Vector butterfly(Vector value, std::integer_sequence<int, kLane...>) {
  const Vector partners = {value[kLane ^ kApart]...};
  return partners + value * Vector{(kLane & kApart ? -1.f : 1.f)...};
}

// Multiplies by Sylvester's Hadamard matrix, whose square is `kTurned` times the identity.
INLINE void turn(Vector (&values)[kTurned / kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  UNROLL for (Vector& value : values) {
    value = butterfly<2>(butterfly<1>(value, kAll), kAll);
    if constexpr (kLanes > 4) value = butterfly<4>(value, kAll);
    if constexpr (kLanes > 8) value = butterfly<8>(value, kAll);
  }
  UNROLL for (int apart = 1; apart < kTurned / kLanes; apart *= 2)
    UNROLL for (int i = 0; i < kTurned / kLanes; ++i)
      if (i & apart) {
        const Vector first = values[i - apart];
        values[i - apart] = first + values[i];
        values[i] = first - values[i];
      }
}

INLINE void store_low_bytes(std::uint8_t* target, Bits bits) {
#ifdef HAS_MASKS
  store_bits(target, _mm512_cvtepi32_epi8((__m512i)bits), Whole{});
#else
  UNROLL for (int i = 0; i < kLanes; ++i) target[i] = bits[i];
#endif
}

// Turns a row and writes its levels, plus `kZero`. Gives the value of one level, which is finite
// only if the row is. `turned` and `levels` have room for the padded depth.
template <class T>
INLINE float quantize(const T* row, Index depth, float* turned, std::uint8_t* levels) {
  Bits most{};  // Magnitudes have the order of their bits, in which NaN comes last.
  for (Index first = 0; first < depth; first += kTurned) {
    Vector values[kTurned / kLanes];
    UNROLL for (Index i = 0; i < kTurned / kLanes; ++i) {
      const Index at = first + i * kLanes;
      if (first + kTurned <= depth) values[i] = load(row + at);
      else values[i] = at < depth ? load(row + at, Part{std::min(kLanes, depth - at)}) : Vector{};
    }
    turn(values);
    UNROLL for (Index i = 0; i < kTurned / kLanes; ++i) {
      const Bits magnitude = (Bits)activation::magnitude(values[i]);
      most = most > magnitude ? most : magnitude;
      store(turned + first + i * kLanes, values[i]);
    }
  }
  const float largest = across((Vector)most, [](Vector a, Vector b) INLINED {
    return (Bits)a > (Bits)b ? a : b;
  });
  const float step = std::max(largest, 1e-30f) / (kZero - 1), inverse = 1 / step;
  for (Index at = 0; at < padded(depth); at += kLanes)
    store_low_bytes(levels + at, (Bits)(load(turned + at) * inverse + (kRounder + kZero)));
  return step;
}

// Activations [rows, depth], as the left operand.
class Rows {
 public:
  Rows(Index rows, Index depth, const Resources& resources)
      : levels_{as<Quad>(resources.scratch(rows * spread(padded(depth) / 4))),
                spread(padded(depth) / 4)},
        steps_(resources.scratch(rows)),
        turned_(padded(depth), resources.parts(rows), resources),
        depth_(depth) {}

  OUTLINE void fill(const Element* x, Index begin, Index end, Index part) const {
    for (Index i = begin; i < end; ++i)
      steps_[i] = quantize(x + i * depth_, depth_, turned_.of(part), as<std::uint8_t>(levels_.at(i)));
  }

  View<Quad> values(Index row, Index first) const { return levels_.from(row, first); }
  const float* steps(Index row) const { return steps_ + row; }

 private:
  Strided<Quad> levels_;
  float* steps_;
  Scratch turned_;
  Index depth_;
};

// A kernel [inputs, outputs], as the right operand.
class Kernel {
 public:
  using Left = Rows;

  const Packed<Quad> packed;
  // For each column, the value of a level, and the sum that takes `kZero` out again.
  float* const steps;
  std::int32_t* const offsets;

  Kernel(Index inputs, Index outputs, float* data)
      : packed{as<Quad>(data), padded(inputs) / 4, outputs},
        steps(data ? data + packed.size() : data),
        offsets(as<std::int32_t>(data ? steps + round_up(outputs, kLanes) : data)),
        inputs_(inputs) {}

  Index floats() const { return packed.size() + 2 * round_up(packed.columns, kLanes); }
  // Sums in integers are not kept unfinished.
  Index block_depth() const { return packed.rows; }

  void fill(const float* weights) const {
    clear(as<float>(packed.data), floats());
    for_each_column({weights, packed.columns}, inputs_, packed.columns,
                    [this](Index column, const float* values) { fill_column(column, values); });
  }

 private:
  void fill_column(Index column, const float* weights) const {
    std::vector<float> turned(padded(inputs_));
    std::vector<std::uint8_t> own(padded(inputs_));
    steps[column] = quantize(weights, inputs_, turned.data(), own.data()) / kTurned;
    std::int32_t sum = 0;
    for (std::uint8_t& level : own) {
      sum += level - kZero;
      level ^= kZero;
    }
    const std::int32_t offset = -kZero * sum;
    std::memcpy(offsets + column, &offset, sizeof offset);
    const Strided<Quad> target = packed.panel(0, column / kPanel * kPanel).from(0, column % kPanel);
    for (Index k = 0; k < packed.rows; ++k) std::memcpy(target.at(k), &own[4 * k], sizeof(Quad));
  }

  Index inputs_;
};

template <int kRows, int kVectors>
INLINE void block(const ScaledProduct<Kernel>& p, Index row, Upcoming& upcoming) {
  const View<Quad> panel = p.b.packed.panel(0, p.left);
  const Index depth = p.b.packed.rows;
  Bits sums[kRows][kVectors];
  UNROLL for (int i = 0; i < kRows; ++i)
    UNROLL for (int j = 0; j < kVectors; ++j)
      sums[i][j] = Bits{};
  if (p.c.rounds()) product::fetch_to_write<kRows, kVectors>(p.c.halves.from(row, 0));
  product::accumulate(sums, p.a.values(p.top + row, 0), panel, depth, upcoming.take(depth, panel.data));
  Vector values[kRows][kVectors];
  const float* const steps = p.a.steps(p.top + row);
  UNROLL for (int j = 0; j < kVectors; ++j) {
    const Vector own_steps = load(p.b.steps + p.left + j * kLanes);
    const Bits offsets = load_bits<Bits>(p.b.offsets + p.left + j * kLanes, Whole{});
    UNROLL for (int i = 0; i < kRows; ++i) {
      const Integers sum = (Integers)(sums[i][j] + offsets);
      values[i][j] = __builtin_convertvector(sum, Vector) * own_steps * steps[i];
    }
  }
  if (p.c.rounds()) product::write(p.c.halves.from(row, 0), values, p.start, p.columns);
  else product::write(p.c.floats.from(row, 0), values, p.start, p.columns);
}

template <int kVectors = kWidest>
OUTLINE void multiply_panel(const ScaledProduct<Kernel>& p, Upcoming& upcoming) {
  if constexpr (kVectors > 1)
    if (p.columns <= (kVectors - 1) * kLanes) return multiply_panel<kVectors - 1>(p, upcoming);
  Index i = 0;
  // Only a kernel's last panel is narrow, so those do without the large tile.
  if constexpr (kVectors == kWidest)
    for (; p.rows - i >= kBlockRows; i += kBlockRows) block<kBlockRows, kVectors>(p, i, upcoming);
  for (; i < p.rows; ++i) block<1, kVectors>(p, i, upcoming);
}

}  // namespace quantized
