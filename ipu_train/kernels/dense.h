// A dense layer with the activation that follows it.
//
// x, dx: [rows, inputs]   kernel, dkernel: [inputs, outputs]   bias, dbias: [outputs]
// y, dy, and the activation's slopes: [rows, outputs]
// The kernel comes prepared, as the filter of a 1x1 convolution, in int8 or in pairs.
#pragma once

#include "activation.h"
#include "filter.h"
#include "gemm.h"
#include "paired.h"
#include "quantized.h"

namespace dense {

struct Shape {
  Index rows, inputs, outputs;

  Filter::Shape filter_shape() const { return {1, 1, inputs, outputs, false}; }
};

// Calls `visit(row, column, span)` for each vector in a block, counted from its corner.
template <class Visit>
INLINE void for_each_value(Block block, Visit visit) {
  for (Index row = 0; row < block.rows; ++row)
    for_each_vector(block.columns, [&](Index c, auto span) INLINED { visit(row, c, span); });
}

// The result of a product, and what is done to it on the way there.
class Output {
 public:
  // `bias` may be null, and so may `slopes`, which only a backward pass needs.
  Output(Element* data, Index width, const float* biases = nullptr,
         Index kind = activation::kIdentity, Element* slopes = nullptr)
      : y_{data, width}, bias_{biases, 0}, slopes_(slopes) {
    if (kind == activation::kIdentity) return;
    activation::with(kind, [&](auto exact) {
      const auto function = activation::for_elements(exact);
      activate_ = [=](Block block, const float* sums) {
        const Index corner = block.top * width + block.left;
        for_each_value(block, [=](Index row, Index c, auto span) INLINED {
          const Index at = corner + row * width + c;
          const Vector z = load(sums + row * kPanel + c, span);
          if (!slopes) return store(data + at, function.of(z), span);
          const Vector value = function.of(z), slope = function.back(z, splat(1));
          store(data + at, value, span);
          store(slopes + at, slope, span);
        });
      };
    });
  }

  // Calls `multiply(its place, target, start)` for each panel of a strip, to add the share of a
  // block of the kernel, which has this depth in all. Unfinished sums wait in `y`.
  template <class Multiply>
  INLINE void for_each_panel(Block strip, Block block, Index depth, Multiply multiply) const {
    for (Index j = 0; j < strip.columns; j += kPanel) {
      const Block own{strip.top, strip.left + j, strip.rows, std::min(kPanel, strip.columns - j)};
      const Matrix partial = Target(y_).floats.from(own.top, own.left);
      const View<float> start = block.top ? partial : bias_.from(0, own.left);
      if (block.top + block.rows < depth) multiply(own, partial, start);
      else finish(own, [&](Target c) { multiply(own, c, start); });
    }
  }

 private:
  // Has `multiply(target)` give a block of up to a strip by a panel.
  template <class Multiply>
  INLINE void finish(Block block, Multiply multiply) const {
    if (!activate_) return multiply(Target(y_.from(block.top, block.left)));
    for (Index i = block.top; i < block.top + block.rows; ++i)
      for (Index j = block.left; j < block.left + block.columns; j += kLineBytes / sizeof(Element)) {
        __builtin_prefetch(y_.at(i, j), 1);
        if (slopes_) __builtin_prefetch(slopes_ + (i * y_.row_stride + j), 1);
      }
    alignas(kLineBytes) float sums[kStrip * kPanel];
    multiply(Target(Matrix{sums, kPanel}));
    activate_(block, sums);
  }

  Strided<Element> y_;
  View<float> bias_;
  Element* slopes_;
  std::function<void(Block, const float*)> activate_;
};

// Goes through the rows from `begin` to `end` once for each block of `b`, and calls
// `visit(strip, block, upcoming)`. The next block is fetched during the last rows.
template <class W, class Visit>
INLINE void for_each_strip(Index begin, Index end, const Packed<W>& b, Index depth, Visit visit) {
  constexpr Index kWords = kBlockDepth * kBlockWidth;
  const Index width = even_block(b.columns, std::max(kWords / depth, kPanel), kPanel);
  for (Index j = 0; j < b.columns; j += width)
    for (Index k = 0; k < b.rows; k += depth) {
      const Block block{k, j, std::min(depth, b.rows - k), std::min(width, b.columns - j)};
      const bool moves_on = k + depth >= b.rows;
      const Index next_row = moves_on ? 0 : k + depth, next_column = moves_on ? j + width : j;
      Upcoming later;
      if (next_column < b.columns) {
        const Index panels = ceil_div(std::min(width, b.columns - next_column), kPanel);
        const View<W> next{b.panel(next_row, next_column).data, kPanel * b.rows};
        later.add(next, panels, std::min(depth, b.rows - next_row) * kPanel);
      }
      // A strip has time to fetch a line for each word of its depth, in each of its tiles.
      constexpr Index kLead = 2 * kBlockRows * kPanel / kLine + kStrip;
      for (Index i = begin; i < end; i += kStrip) {
        const Index rows = std::min(kStrip, end - i);
        Upcoming upcoming(end - i <= kLead ? &later : nullptr);
        visit(Block{i, j, rows, block.columns}, block, upcoming);
      }
    }
}

// out = x [rows, filter.depth] times the filter.
inline void multiply(const Element* x, Index rows, const Filter& filter, const Output& out,
                     const Resources& resources) {
  const Packed<Word>& b = filter.taps;
  const View<Element> a{x, filter.depth};
  // Only floats can hold a sum that is not finished.
  const Index depth = kIsFloat ? even_block(b.rows, kBlockDepth, kLine) : b.rows;
  const Index stride = are_words<Element>(filter.depth) ? 0 : spread(depth);
  const Scratch strips(kStrip * stride, resources.parts(rows), resources);
  resources.share_out(rows, [&](Index part, Index begin, Index end) {
    for_each_strip(begin, end, b, depth, [&](Block strip, Block block, Upcoming& upcoming) {
      const Index values = std::min(block.rows * kPerWord, filter.depth - block.top);
      const View<Word> left = along_rows(a.from(strip.top, block.top), strip.rows, values,
                                         {as<Word>(strips.of(part)), stride});
      const Index next_rows = std::min(kStrip, end - strip.top - strip.rows);
      if (depth == b.rows) upcoming.add(a.at(strip.top + strip.rows), next_rows * filter.depth);
      out.for_each_panel(strip, block, b.rows, [&](Block own, Target c, View<float> start) {
        multiply_panel({c, start, left, b.panel(block.top, own.left), own.rows, own.columns,
                        block.rows}, upcoming);
      });
    });
  });
}

// The same for a kernel of `quantized.h` or `paired.h`. Rows are laid out as they are first needed.
template <class Kernel>
void multiply(const Element* x, Shape shape, const Kernel& kernel, const Output& out,
              const Resources& resources) {
  const typename Kernel::Left a(shape.rows, shape.inputs, resources);
  const auto& b = kernel.packed;
  const Index depth = kernel.block_depth();
  resources.share_out(shape.rows, [&](Index part, Index begin, Index end) {
    for_each_strip(begin, end, b, depth, [&](Block strip, Block block, Upcoming& upcoming) {
      const Index next = strip.top + strip.rows, next_rows = std::min(kStrip, end - next);
      if (block.top == 0 && block.left == 0) {
        a.fill(x, strip.top, next, part);
        upcoming.add(x + next * shape.inputs, next_rows * shape.inputs);
      } else {
        const auto later = a.values(next, block.top);
        upcoming.add(later.data, next_rows * later.row_stride);
      }
      out.for_each_panel(strip, block, b.rows, [&](Block own, Target c, View<float> start) {
        const ScaledProduct<Kernel> product{c, start, a, kernel, own.top, own.left, block.top,
                                            own.rows, own.columns};
        multiply_panel(product, upcoming);
      });
    });
  });
}

// `slopes` is null without an activation. With one, `dz` gets the gradient of its input, and may be
// `slopes` itself. `dx` may be null, and so may `dkernel`. `earlier` is null, or a sum that
// `dkernel` is added to, and the two may be one array.
struct Gradients {
  const Element *dy, *slopes;
  Element *dz, *dx;
  float *dkernel, *dbias;
  const float* earlier;
};

// Passes a block of `dy` back through the activation, and adds it to the gradient of the bias.
inline void pass_back(Gradients arrays, Block block, Index outputs) {
  float sums[kBlockWidth] = {};
  const Index corner = block.top * outputs + block.left;
  for_each_value(block, [&, arrays](Index row, Index c, auto span) INLINED {
    const Index at = corner + row * outputs + c;
    Vector gradient = load(arrays.dy + at, span);
    if (arrays.slopes) {
      gradient *= load(arrays.slopes + at, span);
      store(arrays.dz + at, gradient, span);
    }
    store(sums + c, load(sums + c) + gradient);
  });
  add(arrays.dbias + block.left, sums, block.columns);
}

// `filter` is the kernel, prepared for the backward direction.
inline void backward(Shape shape, const Element* x, const Filter& filter, Gradients arrays,
                     const Resources& resources) {
  const Index inputs = shape.inputs, outputs = shape.outputs;
  const Scratch scratch(Gemm::kFloats, resources.threads, resources);
  const View<Element> dz{arrays.slopes ? arrays.dz : arrays.dy, outputs}, xs{x, inputs};
  clear(arrays.dbias, outputs);
  resources.share_out(outputs, [&](Index part, Index begin, Index end) {
    const Matrix dkernel = Matrix{arrays.dkernel, outputs}.from(0, begin);
    const Extent size{arrays.dkernel ? inputs : 0, end - begin, shape.rows};
    const auto before = [&](Block block) {
      block.left += begin;
      pass_back(arrays, block, outputs);
    };
    const View<Element> dy{arrays.slopes ? arrays.dy : nullptr, outputs};
    const View<float> earlier{arrays.earlier, outputs};
    const Gemm gemm(scratch.of(part));
    gemm(dkernel, earlier.from(0, begin), xs.transposed(), dz.from(0, begin), size,
         {before, dy.from(0, begin)});
  });
  if (arrays.dx) multiply(dz.data, shape.rows, filter, {arrays.dx, inputs}, resources);
}

}  // namespace dense
