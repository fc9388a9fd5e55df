// Products in float32 with a third fewer multiplications, for weights that no longer change.
//
// Winograd (1968) gets two terms of a dot product from one multiplication and two additions:
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
// The last two products are summed once for a row and once for a column. AMD's CPUs have as many
// adders as multipliers, and keep all of them busy if a third term is multiplied plainly.
//
// The additions would round the smaller operand away. So each row and each column is first divided
// by its root mean square, which bounds the error by the product of their lengths. Values must
// stay below 1e17, so that their squares can be summed.
#pragma once

#include <cmath>

#include "matrix.h"
#include "resources.h"

namespace paired {

// A group is three vectors along the depth. Each lane has a pair and a plain term.
constexpr Index kGroup = 3 * kLanes;
// The depth that is multiplied at a time, and the distance between the rows of the left operand.
constexpr Index kDepth = 384, kStride = spread(kDepth);
// A tile has registers for half the width of a plain one.
constexpr Index kWidth = 2 * kLanes;

constexpr Index padded(Index depth) { return round_up(depth, kGroup); }

// Where the first value of this pair is, along the depth.
constexpr Index place_of(Index pair) { return pair + pair / kLanes * 2 * kLanes; }

struct Scaled {
  // What the values were divided by, and the sum of the products within their pairs.
  float scale, excess;
};

// Scales a row or a column. Each `kDepth` of its values goes to the next row of `target`.
template <class T>
INLINE Scaled scale_down(const T* values, Index depth, Matrix target) {
  Vector squares{};
  for_each_vector(depth, [&](Index at, auto span) INLINED {
    squares += load(values + at, span) * load(values + at, span);
  });
  const float scale = std::sqrt(total(squares) / depth), inverse = 1 / std::max(scale, 1e-30f);
  const auto scaled = [=](Index at) INLINED {
    if (at + kLanes <= depth) return load(values + at) * inverse;
    return at < depth ? load(values + at, Part{depth - at}) * inverse : Vector{};
  };
  // With these in both operands, the excess stays small even if all values are positive.
  Vector signs;
  UNROLL for (int i = 0; i < kLanes; ++i) signs[i] = i % 2 ? -1 : 1;
  Vector excess{};
  for (Index at = 0; at < depth; at += kGroup) {
    const Vector first = scaled(at), second = scaled(at + kLanes) * signs;
    float* const group = target.at(at / kDepth, at % kDepth);
    store(group, first);
    store(group + kLanes, second);
    store(group + 2 * kLanes, scaled(at + 2 * kLanes));
    excess += first * second;
  }
  return {scale, total(excess)};
}

// Activations [rows, depth], as the left operand.
class Rows {
 public:
  Rows(Index rows, Index depth, const Resources& resources)
      : values_{resources.scratch(ceil_div(depth, kDepth) * rows * kStride), rows * kStride},
        scaled_(as<Scaled>(resources.scratch(2 * rows))),
        depth_(depth) {}

  OUTLINE void fill(const Element* x, Index begin, Index end, Index) const {
    for (Index i = begin; i < end; ++i)
      scaled_[i] = scale_down(x + i * depth_, depth_, values_.from(0, i * kStride));
  }

  // From this row on, the part of the depth that begins at `first`.
  View<float> values(Index row, Index first) const {
    return {values_.at(first / kDepth, row * kStride), kStride};
  }
  const Scaled* scaled(Index row) const { return scaled_ + row; }

 private:
  Matrix values_;
  Scaled* scaled_;
  Index depth_;
};

// A kernel [inputs, outputs], as the right operand.
class Kernel {
 public:
  using Left = Rows;

  // Each `kDepth` rows of a panel hold one tile's columns after another, a pair at a time.
  const Packed<float> packed;
  float *const scales, *const excesses;

  Kernel(Index inputs, Index outputs, float* data)
      : packed{data, padded(inputs), outputs},
        scales(data ? data + packed.size() : data),
        excesses(data ? scales + round_up(outputs, kLanes) : data),
        inputs_(inputs) {}

  Index floats() const { return packed.size() + 2 * round_up(packed.columns, kLanes); }
  Index block_depth() const { return std::min(kDepth, packed.rows); }

  // The rows from `first` on of the tile that starts at `column`.
  Matrix tile(Index first, Index column) const {
    const Index inside = column % kPanel, depth = std::min(kDepth, packed.rows - first);
    const Index width = std::min(kWidth, round_up(packed.columns - column, kLanes));
    return {packed.panel(first, column - inside).data + inside * depth, width};
  }

  void fill(const float* weights) const {
    clear(packed.data, floats());
    std::vector<float> scaled(packed.rows);
    for_each_column({weights, packed.columns}, inputs_, packed.columns, [&](Index j, float* values) {
      const Scaled found = scale_down(values, inputs_, {scaled.data(), kDepth});
      scales[j] = found.scale;
      excesses[j] = found.excess;
      for (Index first = 0; first < packed.rows; first += kDepth) {
        const Matrix target = tile(first, j - j % kWidth).from(0, j % kWidth);
        for (Index k = 0; k < std::min(kDepth, packed.rows - first); ++k)
          *target.at(k) = scaled[first + place_of(k / 3) + k % 3 * kLanes];
      }
    });
  }

 private:
  Index inputs_;
};

template <int kRows, int kVectors>
INLINE void accumulate(Vector (&sums)[kRows][kVectors], const float* a, const float* b, Index pairs,
                       Upcoming::Lines lines) {
  // Each row's plain term comes this many rows after its pair, so that it does not wait for it.
  constexpr int kLag = kRows / 2;
  for (Index pair = 0; pair < pairs; ++pair) {
    __builtin_prefetch(lines.first + pair * lines.stride, 0, 2);
    const auto x = [left = a + place_of(pair)](int row, int term) INLINED {
      return (Vector)broadcast(left + row * kStride + term * kLanes);
    };
    Vector w[3][kVectors];
    UNROLL for (int term = 0; term < 3; ++term)
      UNROLL for (int j = 0; j < kVectors; ++j)
        w[term][j] = load(b + ((3 * pair + term) * kVectors + j) * kLanes);
    UNROLL for (int i = 0; i < kRows + kLag; ++i)
      UNROLL for (int j = 0; j < kVectors; ++j) {
        if (i < kRows) sums[i][j] += (x(i, 0) + w[1][j]) * (x(i, 1) + w[0][j]);
        if (i >= kLag) sums[i - kLag][j] += x(i - kLag, 2) * w[2][j];
      }
  }
}

template <int kRows, int kVectors>
INLINE void block(const ScaledProduct<Kernel>& p, Index row, Index column, Upcoming& upcoming) {
  const Index pairs = std::min(kDepth, p.b.packed.rows - p.first) / 3, left = p.left + column;
  const float* const b = p.b.tile(p.first, left).data;
  const Scaled* const scaled = p.a.scaled(p.top + row);
  const Matrix c = p.c.floats.from(row, column);
  product::fetch_to_write<kRows, kVectors>(c);
  Vector sums[kRows][kVectors];
  UNROLL for (int i = 0; i < kRows; ++i)
    UNROLL for (int j = 0; j < kVectors; ++j) {
      const Vector excess = load(p.b.excesses + left + j * kLanes) + scaled[i].excess;
      sums[i][j] = p.first ? Vector{} : -excess;
    }
  accumulate(sums, p.a.values(p.top + row, p.first).data, b, pairs, upcoming.take(pairs, b));
  UNROLL for (int i = 0; i < kRows; ++i)
    UNROLL for (int j = 0; j < kVectors; ++j)
      sums[i][j] *= load(p.b.scales + left + j * kLanes) * scaled[i].scale;
  product::write(c, sums, p.start.from(row, column), std::min(kWidth, p.columns - column));
}

template <int kVectors>
OUTLINE void blocks(const ScaledProduct<Kernel>& p, Index column, Upcoming& upcoming) {
  Index i = 0;
  for (; p.rows - i >= kBlockRows; i += kBlockRows)
    block<kBlockRows, kVectors>(p, i, column, upcoming);
  for (; i < p.rows; ++i) block<1, kVectors>(p, i, column, upcoming);
}

// The result must be floats.
inline void multiply_panel(const ScaledProduct<Kernel>& p, Upcoming& upcoming) {
  for (Index column = 0; column < p.columns; column += kWidth)
    if (p.columns - column > kLanes) blocks<2>(p, column, upcoming);
    else blocks<1>(p, column, upcoming);
}

}  // namespace paired
