// Products of whole matrices.
//
// A packed block of the right operand stays in the second-level cache while the left one goes by, a
// strip of rows at a time.
#pragma once

#include "matrix.h"
#include "resources.h"

// Some rows and columns of a matrix.
struct Block {
  Index top, left, rows, columns;
};

// The sizes of c [rows, columns] = a [rows, depth] b [depth, columns], in values.
struct Extent {
  Index rows, columns, depth;
};

// Rows of the left operand that are taken at a time.
constexpr Index kStrip = 2 * kBlockRows;
// The depth in words and the width of a block of the right operand.
constexpr Index kBlockDepth = 384, kBlockWidth = 192;

// A product of matrices that nobody has laid out beforehand, with one thread's buffers.
class Gemm {
  // Rows of a transposed left operand that are gathered at a time, which fill whole cache lines.
  static constexpr Index kBand = 8 * kStrip;

 public:
  static constexpr Index kFloats = kBlockDepth * (kBlockWidth + spread(kBand));

  // Work on each block of `b`, just before it is read. It may read a second matrix of that shape.
  template <class B>
  struct Hook {
    std::function<void(Block)> before;
    View<B> reads;
  };

  // `scratch` has `kFloats`.
  explicit Gemm(float* scratch)
      : packed_(as<Word>(scratch)), band_(packed_ + kBlockDepth * kBlockWidth) {}

  // c = start + a b. Either operand may be transposed.
  template <class A, class B>
  OUTLINE void operator()(Matrix c, View<float> start, View<A> a, View<B> b, Extent size,
                          const Hook<B>& hook = {}) const {
    const Index depth = even_block(size.depth, kBlockDepth * kPerWord, kLine);
    const Index width = even_block(size.columns, kBlockWidth, kPanel);
    const auto block_at = [&](Index k, Index j) {
      return Block{k, j, std::min(depth, size.depth - k), std::min(width, size.columns - j)};
    };
    for (Index j = 0; j < size.columns; j += width)
      for (Index k = 0; k < size.depth; k += depth) {
        const Block block = block_at(k, j);
        const Block next = k + depth < size.depth ? block_at(k + depth, j) : block_at(0, j + width);
        if (hook.before) hook.before(block);
        if (!size.rows) continue;
        const Packed<Word> packed{packed_, words(block.rows), block.columns};
        pack(packed, 0, b.from(k, j), block.rows);
        Upcoming later;
        if (next.columns > 0) {
          for (const View<B> read : {b, hook.reads})
            if (read.data) later.add(read.from(next.top, next.left), next.rows, next.columns);
          later.add(a.from(0, next.top), std::min(kBand, size.rows), next.rows);
        }
        pass(c.from(0, j), k ? c.from(0, j) : start.from(0, j), a.from(0, k), packed,
             {size.rows, block.columns, block.rows}, later);
      }
  }

 private:
  // Adds the share of one block of `b` to all rows of `c`. The last band fetches `later`.
  template <class A>
  void pass(Matrix c, View<float> start, View<A> a, const Packed<Word>& b, Extent size,
            Upcoming& later) const {
    for (Index top = 0; top < size.rows; top += kBand) {
      const Index end = std::min(top + kBand, size.rows);
      const Index next_rows = std::min(kBand, size.rows - end);
      Upcoming upcoming(next_rows < kBand ? &later : nullptr);
      const bool is_transposed = a.column_stride != 1;
      if (is_transposed && next_rows) upcoming.add(a.from(end, 0), next_rows, size.depth);
      const Strided<Word> gathered{band_, spread(kBand)}, spare{band_, kBlockDepth + kLine};
      if (is_transposed) down_columns(gathered, a.from(top, 0).transposed(), size.depth, end - top);
      for (Index i = top; i < end; i += kStrip) {
        const Index rows = std::min(kStrip, end - i);
        const View<Word> left = is_transposed ? View<Word>(gathered.from(0, i - top).transposed())
                                              : along_rows(a.from(i, 0), rows, size.depth, spare);
        for (Index j = 0; j < b.columns; j += kPanel)
          multiply_panel({c.from(i, j), start.from(i, j), left, b.panel(0, j), rows,
                          std::min(kPanel, b.columns - j), b.rows}, upcoming);
      }
    }
  }

  Word *packed_, *band_;
};
