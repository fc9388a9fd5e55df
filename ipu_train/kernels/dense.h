// A dense layer with the activation that follows it, in float32.
//
// x, dx: [rows, inputs]   filter, dfilter: [inputs, outputs]   bias, dbias: [outputs]
// y, dy, and the activation's slopes: [rows, outputs]
#pragma once

#include "activation.h"
#include "gemm.h"

namespace dense {

struct Shape {
  Index rows, inputs, outputs;
};

// Calls `visit(offset, column, span)` for each vector in a block of a matrix `width` wide.
template <class Visit>
INLINE void for_each_value(Block block, Index width, Visit visit) {
  for (Index row = block.top; row < block.top + block.rows; ++row)
    for_each_vector(block.columns, [&](Index c, auto span) INLINED {
      visit(row * width + block.left + c, block.left + c, span);
    });
}

// `bias` may be null, and so may `slopes`, which only a backward pass needs.
inline void forward(Shape shape, const float* x, const float* filter, const float* bias,
                    Index activation, float* y, float* slopes, const Resources& resources) {
  const Index inputs = shape.inputs, outputs = shape.outputs;
  const Scratch scratch(Gemm::kFloats, resources.parts(shape.rows), resources);
  Gemm::Hook activate;
  if (activation != activation::kIdentity)
    activation::with(activation, [&](auto kind) {
      activate = [=](Block block) {
        for_each_value(block, outputs, [=](Index at, Index, auto span) INLINED {
          const Vector z = load(y + at, span);
          if (slopes) store(slopes + at, kind.back(z, splat(1)), span);
          store(y + at, kind.of(z), span);
        });
      };
    });
  resources.share_out(shape.rows, [&](Index part, Index begin, Index end) {
    const Product product{{y + begin * outputs, outputs}, {bias, 0}, {x + begin * inputs, inputs},
                          {filter, outputs}, end - begin, outputs, inputs};
    Gemm{scratch.of(part)}(product, {}, [&](Block block) {
      block.top += begin;
      if (activate) activate(block);
    });
  });
}

// `slopes` is null without an activation. With one, `dz` gets the gradient of its input, and may be
// `slopes` itself. `dx` may be null, and so may `dfilter`.
struct Gradients {
  const float *dy, *slopes;
  float *dz, *dx, *dfilter, *dbias;
};

inline void backward(Shape shape, const float* x, const float* filter, Gradients arrays,
                     const Resources& resources) {
  const Index rows = shape.rows, inputs = shape.inputs, outputs = shape.outputs;
  const Scratch scratch(Gemm::kFloats, resources.threads, resources);
  const Operand dz{arrays.slopes ? arrays.dz : arrays.dy, outputs};
  const auto pass_back = [=](Block block) {
    float sums[Gemm::kWidth] = {};
    for_each_value(block, outputs, [&, arrays](Index at, Index c, auto span) INLINED {
      Vector gradient = load(arrays.dy + at, span);
      if (arrays.slopes) store(arrays.dz + at, gradient *= load(arrays.slopes + at, span), span);
      store(sums + (c - block.left), load(sums + (c - block.left)) + gradient);
    });
    add(arrays.dbias + block.left, sums, block.columns);
  };
  clear(arrays.dbias, outputs);
  resources.share_out(outputs, [&](Index part, Index begin, Index end) {
    const Product product{Matrix{arrays.dfilter, outputs}.from(0, begin), {}, {x, 1, inputs},
                          dz.from(0, begin), arrays.dfilter ? inputs : 0, end - begin, rows};
    Gemm{scratch.of(part)}(product, [&](Block block) {
      block.left += begin;
      pass_back(block);
    });
  });
  if (!arrays.dx) return;
  resources.share_out(rows, [&](Index part, Index begin, Index end) {
    Gemm{scratch.of(part)}({{arrays.dx + begin * inputs, inputs}, {}, dz.from(begin, 0),
                            {filter, 1, outputs}, end - begin, inputs, outputs});
  });
}

}  // namespace dense
