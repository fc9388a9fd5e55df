// Products of whole matrices that nobody has laid out beforehand.
//
// A block of the right operand is packed, and stays in the second-level cache while the left one
// goes by, a strip of rows at a time.
#pragma once

#include "matrix.h"
#include "resources.h"

// Some rows and columns of a matrix.
struct Block {
  Index top, left, rows, columns;
};

// One thread's means to multiply.
class Gemm {
 public:
  static constexpr Index kDepth = 384, kWidth = 192, kStrip = 2 * kBlockRows;
  static constexpr Index kFloats = kDepth * (kWidth + kLine);
  using Hook = std::function<void(Block)>;

  // `scratch` has `kFloats`.
  explicit Gemm(float* scratch) : packed_(scratch), strip_(scratch + kDepth * kWidth) {}

  // As `Product` says, but either operand may be transposed. While their data is in the cache,
  // `before` gets each block of `b` that is about to be read, and `after` each finished one of `c`.
  OUTLINE void operator()(const Product& p, const Hook& before = {}, const Hook& after = {}) const {
    const Index depth = even_block(p.depth, kDepth, kLine);
    const Index width = even_block(p.columns, kWidth, kPanel);
    const auto block_at = [&](Index k, Index j) {
      return Block{k, j, std::min(depth, p.depth - k), std::min(width, p.columns - j)};
    };
    for (Index j = 0; j < p.columns; j += width)
      for (Index k = 0; k < p.depth; k += depth) {
        const Block block = block_at(k, j);
        const bool is_last = k + depth >= p.depth;
        if (before) before(block);
        pass(p, block, is_last ? block_at(0, j + width) : block_at(k + depth, j),
             is_last && after ? &after : nullptr);
      }
  }

 private:
  // The next block is fetched during this many of the last rows.
  static constexpr Index kLead = 8 * kStrip;

  // Adds the share of one block of `b` to all rows of `c`.
  void pass(const Product& p, Block block, Block next, const Hook* after) const {
    const auto [k, j, depth, columns] = block;
    const Packed<float> b{packed_, depth, columns};
    pack(b, 0, p.b.from(k, j), depth);
    Upcoming later;
    if (next.columns > 0) later.add(p.b.from(next.top, next.left), next.rows, next.columns);
    for (Index i = 0; i < p.rows; i += kStrip) {
      const Index rows = std::min(kStrip, p.rows - i), remaining = p.rows - i - rows;
      Upcoming upcoming(remaining < kLead ? &later : nullptr);
      Operand a = p.a.from(i, k);
      if (a.column_stride != 1) {
        if (remaining > kStrip) upcoming.add(a.from(2 * kStrip - 1, 0), 1, depth);
        a = gathered(a, rows, depth);
      } else if (remaining && depth == p.depth) {
        upcoming.add(a.at(rows), std::min(a.row_stride, kDepth) * kStrip);
      }
      const Matrix c = p.c.from(i, j);
      const Operand start = k ? c : p.start.from(i, j);
      for (Index n = 0; n < columns; n += kPanel)
        multiply_panel({c.from(0, n), start.from(0, n), a, b.panel(0, n), rows,
                        std::min(kPanel, columns - n), depth}, upcoming);
      if (after) (*after)({i, j, rows, columns});
    }
  }

  // The columns of a transposed strip are so far apart that they would evict each other.
  Operand gathered(Operand a, Index rows, Index depth) const {
    for (Index k = 0; k < depth; ++k) copy(strip_ + k * kLine, a.at(0, k), rows);
    return {strip_, 1, kLine};
  }

  float *packed_, *strip_;
};
