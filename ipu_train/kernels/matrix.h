// Products of matrices, a block of registers at a time.
#pragma once

#include "packing.h"

// Rows in a block that is a panel wide.
constexpr Index kBlockRows = 6;

// Memory that is needed next. Products fetch it into the cache, up to a line for each step.
class Upcoming {
 public:
  struct Lines {
    const char* first;
    Index stride;
  };

  // `afterwards` gets the steps that are left over.
  explicit Upcoming(Upcoming* afterwards = nullptr) : afterwards_(afterwards) {}

  // There is room for three regions.
  template <class T>
  void add(const T* data, Index count) {
    add(View<T>{data, 0}, 1, count);
  }

  template <class T>
  void add(View<T> block, Index rows, Index columns) {
    constexpr Index kBytes = sizeof(T);
    if (block.column_stride != 1) return add(block.transposed(), columns, rows);
    regions_[count_++] = {reinterpret_cast<const char*>(block.data), rows, kBytes * columns,
                          kBytes * block.row_stride};
  }

  // `idle` is fetched once nothing is left.
  Lines take(Index steps, const void* idle) {
    while (next_ < count_ && regions_[next_].is_fetched()) ++next_;
    if (next_ < count_) return regions_[next_].take(steps);
    return afterwards_ ? afterwards_->take(steps, idle) : Lines{static_cast<const char*>(idle), 0};
  }

 private:
  // Rows of bytes, which are fetched along their longer side.
  struct Region {
    const char* data;
    Index rows, bytes, stride;
    Index row = 0, offset = 0;

    bool is_fetched() const { return row >= rows || offset >= bytes; }

    Lines take(Index steps) {
      const char* const first = data + row * stride + offset;
      if (rows > 1 && bytes < rows * kLineBytes) {
        row += steps;
        if (row >= rows) row = 0, offset += kLineBytes;
        return {first, stride};
      }
      const Index left = bytes - offset;
      offset += steps * kLineBytes;
      if (offset >= bytes) offset = 0, ++row;
      return {first, left < steps * kLineBytes ? left / steps : kLineBytes};
    }
  } regions_[3];
  Upcoming* afterwards_;
  int count_ = 0, next_ = 0;
};

// Where a product goes: to floats, or else to bfloat16, for which it is rounded.
struct Target {
  Matrix floats;
  Strided<Bfloat16> halves;

  Target(Matrix matrix) : floats(matrix) {}
  Target(Strided<Bfloat16> matrix) : halves(matrix) {}

  bool rounds() const { return !kIsFloat && halves.data; }
  Target from(Index row, Index column) const {
    return rounds() ? Target(halves.from(row, column)) : Target(floats.from(row, column));
  }
};

// c [rows, columns] = start + a [rows, depth] b [depth, columns], for up to `kPanel` columns.
// The depth is in words. The rows of `b` are whole vectors, and only `a` may be transposed. `start`
// may be absent, or `c` itself, or a bias with a row stride of 0.
struct Product {
  Target c;
  View<float> start;
  View<Word> a, b;
  Index rows, columns, depth;
};

// The same for operands with a scale for each row and column, which `Kernel` and its `Left` have
// laid out. `c` is some rows from `top` by the panel at `left`, for the depth from `first` on.
template <class Kernel>
struct ScaledProduct {
  Target c;
  View<float> start;
  const typename Kernel::Left& a;
  const Kernel& b;
  Index top, left, first, rows, columns;
};

namespace product {

// The inner loop of every product: adds `a` [kRows, depth] times `b` to a tile of registers.
template <class W, int kRows, int kVectors>
INLINE void accumulate(typename Arithmetic<W>::Sums (&sums)[kRows][kVectors], View<W> a, View<W> b,
                       Index depth, Upcoming::Lines lines) {
  _Pragma("GCC unroll 2")
  for (Index k = 0; k < depth; ++k) {
    __builtin_prefetch(lines.first + k * lines.stride, 0, 2);
    const W *left = a.data + k * a.column_stride, *right = b.data + k * b.row_stride;
    Bits row[kVectors];
    UNROLL for (int j = 0; j < kVectors; ++j) row[j] = load_bits<Bits>(right + j * kLanes, Whole{});
    UNROLL for (int i = 0; i < kRows; ++i) {
      const Bits word = broadcast(left + i * a.row_stride);
      UNROLL for (int j = 0; j < kVectors; ++j)
        sums[i][j] = Arithmetic<W>::add(sums[i][j], word, row[j]);
    }
  }
}

template <int kRows, int kVectors, class T>
INLINE void fetch_to_write(Strided<T> c) {
  UNROLL for (int i = 0; i < kRows; ++i)
    UNROLL for (int j = 0; j < kVectors * kLanes; j += kLineBytes / sizeof(T))
      __builtin_prefetch(c.data + (i * c.row_stride + j), 1);
}

template <int kRows, int kVectors, class T>
INLINE void write(Strided<T> c, Vector (&sums)[kRows][kVectors], View<float> start, Index columns) {
  const auto finish = [&](int j, auto span) INLINED {
    if (start.data)
      UNROLL for (int i = 0; i < kRows; ++i)
        sums[i][j] += load(start.data + (i * start.row_stride + j * kLanes), span);
    UNROLL for (int i = 0; i < kRows; ++i)
      store(c.data + (i * c.row_stride + j * kLanes), sums[i][j], span);
  };
  const Index last = columns - (kVectors - 1) * kLanes;
  UNROLL for (int j = 0; j < kVectors - 1; ++j) finish(j, Whole{});
  if (last == kLanes) finish(kVectors - 1, Whole{});
  else finish(kVectors - 1, Part{last});
}

template <int kRows, int kVectors>
INLINE void block(const Product& p, Index top, Upcoming& upcoming) {
  const Upcoming::Lines lines = upcoming.take(p.depth, p.b.data);
  if (kVectors > 1 && p.c.rounds()) fetch_to_write<kRows, kVectors>(p.c.halves.from(top, 0));
  else if (kVectors > 1) fetch_to_write<kRows, kVectors>(p.c.floats.from(top, 0));
  Vector sums[kRows][kVectors];
  UNROLL for (int i = 0; i < kRows; ++i)
    UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = Vector{};
  accumulate(sums, p.a.from(top, 0), p.b, p.depth, lines);
  if (p.c.rounds()) write(p.c.halves.from(top, 0), sums, p.start.from(top, 0), p.columns);
  else write(p.c.floats.from(top, 0), sums, p.start.from(top, 0), p.columns);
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
