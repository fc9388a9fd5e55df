// Products of matrices that the callers keep small enough for the caches.
#pragma once

#include <algorithm>

#include "simd.h"

struct Matrix {
  float* data;
  Index row_stride;
  Index column_stride = 1;

  float* at(Index row, Index column = 0) const {
    return data + row * row_stride + column * column_stride;
  }
  Matrix from(Index row, Index column) const {
    return {at(row, column), row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// `rows` and `columns` describe `source`, and are whole cache lines.
inline void transpose(Matrix target, const float* source, Index rows, Index columns) {
  for (Index top = 0; top < rows; top += kLine)
    for (Index column = 0; column < columns; ++column) {
      float* line = target.at(column, top);
      UNROLL for (Index i = 0; i < kLine; ++i) line[i] = source[(top + i) * columns + column];
    }
}

namespace product {

// Vectors across a block: AVX-512 has twice the registers.
constexpr int kWidest = kLanes == 16 ? 4 : 2;
// A panel of `b` this deep stays in the first-level cache.
constexpr Index kDepth = kLanes == 16 ? 128 : 256;
// And this many rows of `a` stay in the second-level cache.
constexpr Index kHeight = 264;

// A block of the result that stays in registers.
template <int kRows, int kVectors>
INLINE void block(Matrix c, Matrix a, Matrix b, Index depth, bool accumulate) {
  Vector sums[kRows][kVectors];
  UNROLL for (int i = 0; i < kRows; ++i)
    UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = Vector{};
  const float *left = a.data, *right = b.data;
  _Pragma("GCC unroll 2")
  for (Index k = 0; k < depth; ++k, left += a.column_stride, right += b.row_stride) {
    Vector row[kVectors];
    UNROLL for (int j = 0; j < kVectors; ++j) row[j] = load(right + j * kLanes);
    UNROLL for (int i = 0; i < kRows; ++i)
      UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] += left[i * a.row_stride] * row[j];
  }
  UNROLL for (int i = 0; i < kRows; ++i)
    UNROLL for (int j = 0; j < kVectors; ++j) {
      float* target = c.data + i * c.row_stride + j * kLanes;
      store(target, accumulate ? load(target) + sums[i][j] : sums[i][j]);
    }
}

template <int kVectors>
OUTLINE void panel(const Matrix& c, const Matrix& a, const Matrix& b, Index rows, Index depth,
                   bool accumulate) {
  constexpr int kRows = kVectors == 1 ? 8 : 6;
  Index i = 0;
  // Eight rows go faster as four and four than as six and two.
  for (; rows - i >= kRows && (kRows == 8 || rows - i != 8); i += kRows)
    block<kRows, kVectors>(c.from(i, 0), a.from(i, 0), b, depth, accumulate);
  for (; rows - i >= 4; i += 4)
    block<4, kVectors>(c.from(i, 0), a.from(i, 0), b, depth, accumulate);
  for (; i < rows; ++i) block<1, kVectors>(c.from(i, 0), a.from(i, 0), b, depth, accumulate);
}

template <int kVectors = kWidest>
void panels(Matrix c, Matrix a, Matrix b, Index rows, Index columns, Index depth, bool accumulate) {
  constexpr Index kWidth = kVectors * kLanes;
  alignas(64) float packed[kDepth * kWidth];
  Index j = 0;
  for (; j + kWidth <= columns; j += kWidth) {
    Matrix right = b.from(0, j);
    if (b.row_stride > 9 * kLine) {  // Rows this far apart overrun the address cache.
      for (Index k = 0; k < depth; ++k) write(packed + k * kWidth, right.at(k), kWidth);
      right = {packed, kWidth};
    }
    panel<kVectors>(c.from(0, j), a, right, rows, depth, accumulate);
  }
  if constexpr (kVectors * kLanes > kLine)
    if (j < columns)
      panels<kVectors / 2>(c.from(0, j), a, b.from(0, j), rows, columns - j, depth, accumulate);
}

}  // namespace product

// c = a b, or c += a b. `columns` is whole cache lines, and only `a` may be transposed.
inline void multiply(Matrix c, Matrix a, Matrix b, Index rows, Index columns, Index depth,
                     bool accumulate = false) {
  using product::kDepth, product::kHeight;
  for (Index i = 0; i < rows; i += kHeight)
    for (Index k = 0; k < depth; k += kDepth)
      product::panels(c.from(i, 0), a.from(i, k), b.from(k, 0), std::min(kHeight, rows - i),
                      columns, std::min(kDepth, depth - k), accumulate || k);
}
