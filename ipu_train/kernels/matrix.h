// Products of matrices, a block of registers at a time.
#pragma once

#include "simd.h"

template <class T>
struct Strided {
  T* data = nullptr;
  Index row_stride = 0;
  Index column_stride = 1;

  T* at(Index row, Index column = 0) const {
    return data + (row * row_stride + column * column_stride);
  }
  // A matrix that is absent stays so.
  Strided from(Index row, Index column) const {
    return data ? Strided{at(row, column), row_stride, column_stride} : *this;
  }
  Strided transposed() const { return {data, column_stride, row_stride}; }
  operator Strided<const T>() const { return {data, row_stride, column_stride}; }
};

using Matrix = Strided<float>;
using Operand = Strided<const float>;

// Vectors across a block. AVX2 has half the registers of AVX-512 and NEON.
constexpr int kWidest = kLanes == 8 ? 2 : 4;
// Columns in a panel of the right operand.
constexpr Index kPanel = kWidest * kLanes;
// Rows in a block of that width.
constexpr Index kBlockRows = 6;

// A right operand [rows, columns], stored as one panel after another. Zeros fill the last panel up
// to whole vectors.
template <class T>
struct Packed {
  T* data;
  Index rows, columns;

  Index floats() const { return rows * round_up(columns, kLanes); }
  // From this row on, in the panel that starts at `column`.
  Strided<T> panel(Index row, Index column) const {
    const Index width = std::min(kPanel, round_up(columns - column, kLanes));
    return {data + column * rows + row * width, width};
  }
};

// Writes `source` [rows, all columns], which may be transposed, to `target` from row `top` on.
OUTLINE inline void pack(const Packed<float>& target, Index top, Operand source, Index rows) {
  const Index columns = target.columns;
  if (source.column_stride == 1) {
    constexpr Index kRows = 16;  // A few at a time, so that reads and writes both come in runs.
    for (Index first = 0; first < rows; first += kRows)
      for (Index j = 0; j < columns; j += kPanel) {
        const Matrix panel = target.panel(top, j);
        for (Index row = first; row < std::min(first + kRows, rows); ++row)
          for_each_vector(std::min(kPanel, columns - j), [=](Index c, auto span) INLINED {
            store(panel.at(row, c), load(source.data + row * source.row_stride + j + c, span));
          });
      }
    return;
  }
  for (Index j = 0; j < columns; j += kLanes) {
    const Matrix panel = target.panel(top, j / kPanel * kPanel).from(0, j % kPanel);
    const Index present = std::min(kLanes, columns - j);
    for_each_vector(rows, [=](Index k, auto span) INLINED {
      Vector square[kLanes];
      UNROLL for (Index i = 0; i < kLanes; ++i)
        square[i] = i < present ? load(source.at(0, j + i) + k, span) : Vector{};
      transpose(square);
      UNROLL for (Index i = 0; i < kLanes; ++i)
        if (i < as_part(span).lanes) store(panel.at(k + i), square[i]);
    });
  }
}

// Memory that is needed next. Products fetch it into the cache, up to a line for each step.
class Upcoming {
 public:
  struct Lines {
    const char* first;
    Index stride;
  };

  // `afterwards` gets the steps that are left over.
  explicit Upcoming(Upcoming* afterwards = nullptr) : afterwards_(afterwards) {}

  // At most twice.
  template <class T>
  void add(const T* data, Index count) {
    regions_[count_++] = {reinterpret_cast<const char*>(data), count * Index{sizeof(T)}, 0};
  }

  // A block of a matrix. Each product fetches one line of each of its runs in memory.
  void add(Operand block, Index rows, Index columns) {
    if (block.column_stride != 1) block = block.transposed(), columns = rows;
    regions_[count_++] = {reinterpret_cast<const char*>(block.data), 4 * columns,
                          4 * block.row_stride};
  }

  // `idle` is fetched once nothing is left.
  Lines take(Index steps, const void* idle) {
    while (next_ < count_ && regions_[next_].bytes < (regions_[next_].apart ? 1 : steps)) ++next_;
    if (next_ == count_ && afterwards_) return afterwards_->take(steps, idle);
    if (next_ == count_) return {static_cast<const char*>(idle), 0};
    Region& region = regions_[next_];
    if (region.apart) {
      region.bytes -= kLineBytes;
      return {std::exchange(region.data, region.data + kLineBytes), region.apart};
    }
    const bool is_last = region.bytes < steps * kLineBytes;
    const Lines lines{region.data, is_last ? region.bytes / steps : kLineBytes};
    region.data += steps * lines.stride, region.bytes -= steps * lines.stride;
    return lines;
  }

 private:
  struct Region {
    const char* data;
    // Of each run, and between runs if there are several.
    Index bytes, apart;
  } regions_[2];
  Upcoming* afterwards_;
  int count_ = 0, next_ = 0;
};

// c [rows, columns] = start + a [rows, depth] b [depth, columns], for up to `kPanel` columns.
// The rows of `b` are whole vectors, and only `a` may be transposed. `start` may be absent, or `c`
// itself, or a bias with a row stride of 0.
struct Product {
  Matrix c;
  Operand start, a, b;
  Index rows, columns, depth;
};

namespace product {

template <int kRows, int kVectors>
INLINE void block(const Product& p, Index top, Upcoming& upcoming) {
  const Operand a = p.a.from(top, 0), b = p.b, start = p.start.from(top, 0);
  const Matrix c = p.c.from(top, 0);
  const Index depth = p.depth;
  const Upcoming::Lines lines = upcoming.take(depth, b.data);
  if (kVectors > 1)
    UNROLL for (int i = 0; i < kRows; ++i)
      UNROLL for (int j = 0; j < kVectors * kLanes; j += kLine)
        __builtin_prefetch(c.data + (i * c.row_stride + j), 1);
  Vector sums[kRows][kVectors];
  UNROLL for (int i = 0; i < kRows; ++i)
    UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = Vector{};
  _Pragma("GCC unroll 2")
  for (Index k = 0; k < depth; ++k) {
    __builtin_prefetch(lines.first + k * lines.stride, 0, 2);
    const float *left = a.data + k * a.column_stride, *right = b.data + k * b.row_stride;
    Vector row[kVectors];
    UNROLL for (int j = 0; j < kVectors; ++j) row[j] = load(right + j * kLanes);
    UNROLL for (int i = 0; i < kRows; ++i)
      UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] += left[i * a.row_stride] * row[j];
  }
  const auto finish = [&](int j, auto span) INLINED {
    if (start.data)
      UNROLL for (int i = 0; i < kRows; ++i)
        sums[i][j] += load(start.data + (i * start.row_stride + j * kLanes), span);
    UNROLL for (int i = 0; i < kRows; ++i)
      store(c.data + (i * c.row_stride + j * kLanes), sums[i][j], span);
  };
  const Index last = p.columns - (kVectors - 1) * kLanes;
  UNROLL for (int j = 0; j < kVectors - 1; ++j) finish(j, Whole{});
  if (last == kLanes) finish(kVectors - 1, Whole{});
  else finish(kVectors - 1, Part{last});
}

template <int kVectors>
OUTLINE void panel(const Product& p, Upcoming& upcoming) {
  constexpr int kRows = kVectors == kWidest ? kBlockRows : 8;
  const Index rows = p.rows;
  Index i = 0;
  // Eight rows go faster as four and four than as six and two.
  for (; rows - i >= kRows && (kRows == 8 || rows - i != 8); i += kRows)
    block<kRows, kVectors>(p, i, upcoming);
  for (; rows - i >= 4; i += 4) block<4, kVectors>(p, i, upcoming);
  for (; i < rows; ++i) block<1, kVectors>(p, i, upcoming);
}

}  // namespace product

template <int kVectors = kWidest>
INLINE void multiply_panel(const Product& p, Upcoming& upcoming) {
  if constexpr (kVectors > 1)
    if (p.columns <= (kVectors - 1) * kLanes) return multiply_panel<kVectors - 1>(p, upcoming);
  product::panel<kVectors>(p, upcoming);
}

// The same for any number of columns.
INLINE void multiply(const Product& p, Upcoming& upcoming) {
  for (Index j = 0; j < p.columns; j += kPanel)
    multiply_panel({p.c.from(0, j), p.start.from(0, j), p.a, p.b.from(0, j), p.rows,
                    std::min(kPanel, p.columns - j), p.depth}, upcoming);
}
