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
 public:
  static constexpr Index kFloats = kBlockDepth * (kBlockWidth + kLine);
  using Hook = std::function<void(Block)>;

  // `scratch` has `kFloats`.
  explicit Gemm(float* scratch)
      : packed_(as<Word>(scratch)), strip_(packed_ + kBlockDepth * kBlockWidth) {}

  // c = start + a b. Either operand may be transposed. `before` gets each block of `b` that is
  // about to be read, which then is in the cache.
  template <class A, class B>
  OUTLINE void operator()(Matrix c, View<float> start, View<A> a, View<B> b, Extent size,
                          const Hook& before = {}) const {
    const Index depth = even_block(size.depth, kBlockDepth * kPerWord, kLine);
    const Index width = even_block(size.columns, kBlockWidth, kPanel);
    const auto block_at = [&](Index k, Index j) {
      return Block{k, j, std::min(depth, size.depth - k), std::min(width, size.columns - j)};
    };
    for (Index j = 0; j < size.columns; j += width)
      for (Index k = 0; k < size.depth; k += depth) {
        const Block block = block_at(k, j);
        const Block next = k + depth < size.depth ? block_at(k + depth, j) : block_at(0, j + width);
        if (before) before(block);
        if (!size.rows) continue;
        const Packed<Word> packed{packed_, words(block.rows), block.columns};
        pack(packed, 0, b.from(k, j), block.rows);
        Upcoming later;
        if (next.columns > 0) later.add(b.from(next.top, next.left), next.rows, next.columns);
        pass(c.from(0, j), k ? c.from(0, j) : start.from(0, j), a.from(0, k), packed,
             {size.rows, block.columns, block.rows}, later);
      }
  }

 private:
  // The next block is fetched during this many of the last rows.
  static constexpr Index kLead = 8 * kStrip;

  // Adds the share of one block of `b` to all rows of `c`.
  template <class A>
  void pass(Matrix c, View<float> start, View<A> a, const Packed<Word>& b, Extent size,
            Upcoming& later) const {
    for (Index i = 0; i < size.rows; i += kStrip) {
      const Index rows = std::min(kStrip, size.rows - i), remaining = size.rows - i - rows;
      Upcoming upcoming(remaining < kLead ? &later : nullptr);
      constexpr Index kAhead = kStrip - 1 + kLineBytes / sizeof(A);
      if (a.column_stride != 1 && remaining >= kAhead)
        upcoming.add(a.from(i + kAhead, 0), 1, size.depth);
      const View<Word> left = strip(a.from(i, 0), rows, size.depth);
      for (Index j = 0; j < b.columns; j += kPanel)
        multiply_panel({c.from(i, j), start.from(i, j), left, b.panel(0, j), rows,
                        std::min(kPanel, b.columns - j), b.rows}, upcoming);
    }
  }

  template <class A>
  View<Word> strip(View<A> a, Index rows, Index depth) const {
    if (a.column_stride == 1) return along_rows(a, rows, depth, {strip_, kBlockDepth + kLine});
    // The columns of a transposed strip are so far apart that they would evict each other.
    const Strided<Word> gathered{strip_, kLine};
    down_columns(gathered, a.transposed(), depth, rows);
    return gathered.transposed();
  }

  Word *packed_, *strip_;
};
