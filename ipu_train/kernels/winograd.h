// 3x3 convolutions with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).
//
// A 4x4 tile of the output needs 6x6 inputs. Once those and the filter are transformed, each of the
// 36 positions is one product of matrices, [tiles, inputs] by [inputs, outputs].
#pragma once

#include "direct.h"

namespace winograd {

constexpr Index kPositions = 36;

// The polynomials are evaluated at 0, +-a, +-b and infinity. These points round far less than the
// usual 1 and 2 (Vincent et al., 2017), and their powers are exact in float32.
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
constexpr float kAtZero = 1 / (aa * bb);
constexpr float kAtA = 1 / (2 * aa * (aa - bb)), kAtB = 1 / (2 * bb * (bb - aa));

// The transforms along one axis. A gradient's is the transpose of the one it belongs to.

struct Input {
  static constexpr int kFrom = 6, kTo = 6;
  static INLINE void apply(const Vector* d, Vector* out) {
    const Vector even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const Vector even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    out[0] = even_a - aa * (d[2] - bb * d[0]);
    out[1] = even_a + a * odd_a;
    out[2] = even_a - a * odd_a;
    out[3] = even_b + b * odd_b;
    out[4] = even_b - b * odd_b;
    out[5] = d[5] - bb * d[3] - aa * odd_a;
  }
};

struct Output {
  static constexpr int kFrom = 6, kTo = 4;
  static INLINE void apply(const Vector* m, Vector* out) {
    const Vector even_a = m[1] + m[2], odd_a = m[1] - m[2];
    const Vector even_b = m[3] + m[4], odd_b = m[3] - m[4];
    out[0] = m[0] + even_a + even_b;
    out[1] = a * odd_a + b * odd_b;
    out[2] = aa * even_a + bb * even_b;
    out[3] = m[5] + aa * a * odd_a + bb * b * odd_b;
  }
};

struct OutputGradient {
  static constexpr int kFrom = 4, kTo = 6;
  static INLINE void apply(const Vector* g, Vector* out) {
    const Vector even_a = g[0] + aa * g[2], odd_a = g[1] + aa * g[3];
    const Vector even_b = g[0] + bb * g[2], odd_b = g[1] + bb * g[3];
    out[0] = g[0];
    out[1] = even_a + a * odd_a;
    out[2] = even_a - a * odd_a;
    out[3] = even_b + b * odd_b;
    out[4] = even_b - b * odd_b;
    out[5] = g[3];
  }
};

struct Filter {
  static constexpr int kFrom = 3, kTo = 6;
  static INLINE void apply(const Vector* w, Vector* out) {
    const Vector even_a = kAtA * (w[0] + aa * w[2]), even_b = kAtB * (w[0] + bb * w[2]);
    out[0] = kAtZero * w[0];
    out[1] = even_a + kAtA * a * w[1];
    out[2] = even_a - kAtA * a * w[1];
    out[3] = even_b + kAtB * b * w[1];
    out[4] = even_b - kAtB * b * w[1];
    out[5] = w[2];
  }
};

struct FilterGradient {
  static constexpr int kFrom = 6, kTo = 3;
  static INLINE void apply(const Vector* g, Vector* out) {
    const Vector even_a = kAtA * (g[1] + g[2]), even_b = kAtB * (g[3] + g[4]);
    out[0] = kAtZero * g[0] + even_a + even_b;
    out[1] = kAtA * a * (g[1] - g[2]) + kAtB * b * (g[3] - g[4]);
    out[2] = g[5] + aa * even_a + bb * even_b;
  }
};

// A square of vectors in memory.
template <class T>
struct Grid {
  T* data;
  Index row_stride, column_stride;

  INLINE Vector get(int row, int column, Index channel) const {
    return load(data + (row * row_stride + column * column_stride + channel));
  }
  INLINE void set(int row, int column, Index channel, Vector value) const {
    store(data + (row * row_stride + column * column_stride + channel), value);
  }
  Grid operator+(Index offset) const { return {data + offset, row_stride, column_stride}; }
};

// One that crosses its image's border, beyond which it reads zeros and writes nothing.
template <class T>
struct Clipped {
  Grid<T> grid;
  Index top, bottom, left, right;

  INLINE bool holds(int row, int column) const {
    return row >= top && row < bottom && column >= left && column < right;
  }
  INLINE Vector get(int row, int column, Index channel) const {
    return holds(row, column) ? grid.get(row, column, channel) : Vector{};
  }
  INLINE void set(int row, int column, Index channel, Vector value) const {
    if (holds(row, column)) grid.set(row, column, channel, value);
  }
};

// Along both axes, for each vector of `channels`.
template <class Transform, class Target, class Source>
INLINE void transform(const Target target, const Source source, Index channels) {
  for (Index c = 0; c < channels; c += kLanes) {
    Vector in[Transform::kFrom], out[Transform::kTo], half[Transform::kFrom][Transform::kTo];
    ROLLED for (int i = 0; i < Transform::kFrom; ++i) {
      UNROLL for (int j = 0; j < Transform::kFrom; ++j) in[j] = source.get(i, j, c);
      Transform::apply(in, half[i]);
    }
    ROLLED for (int j = 0; j < Transform::kTo; ++j) {
      UNROLL for (int i = 0; i < Transform::kFrom; ++i) in[i] = half[i][j];
      Transform::apply(in, out);
      UNROLL for (int i = 0; i < Transform::kTo; ++i) target.set(i, j, c, out[i]);
    }
  }
}

// One matrix for each position, and one such stack for each thread.
struct Stack {
  Index row_stride, position_stride;
  float* data;

  Stack(Index rows, Index columns, Index parts, const Resources& resources)
      : row_stride(columns > 4 * kLine ? spread(columns) : columns),
        position_stride(spread(rows * row_stride)),
        data(resources.scratch(parts * floats())) {}

  Index floats() const { return kPositions * position_stride; }
  Stack of(Index part) const {
    Stack stack = *this;
    stack.data += part * floats();
    return stack;
  }
  Matrix matrix(Index position) const { return {data + position * position_stride, row_stride}; }
  Grid<float> grid(Index row) const {
    return {data + row * row_stride, 6 * position_stride, position_stride};
  }
};

// A batch of images as numbered tiles.
template <class T>
struct Tiles {
  const Convolution& conv;
  T* data;
  Index channels;

  template <class Transform>
  void gather(Stack stack, Index first, Index count) const {
    visit<Transform::kFrom>(first, count, [=, channels = channels](Index i, auto tile) {
      transform<Transform>(stack.grid(i), tile, channels);
    });
  }

  void scatter(Stack stack, Index first, Index count) const {
    visit<4>(first, count, [=, channels = channels](Index i, auto tile) {
      transform<Output>(tile, stack.grid(i), channels);
    });
  }

  // The rows of pixels that hold these tiles, to be fetched in one slice for each position.
  Prefetch rows(Index first, Index count) const {
    const Index across = ceil_div(conv.width, 4), down = ceil_div(conv.height, 4);
    const auto start = [&](Index band) {
      band = std::min(band, conv.images * down);
      return data + (band / down * conv.height + band % down * 4) * conv.width * channels;
    };
    return {start(first / across), start(ceil_div(first + count, across)), kPositions};
  }

 private:
  template <int kSide, class Visit>
  __attribute__((noinline, flatten)) void visit(Index first, Index count, Visit visit_tile) const {
    constexpr Index kMargin = (kSide - 4) / 2;
    const Index height = conv.height, width = conv.width;
    const Index across = ceil_div(width, 4), down = ceil_div(height, 4);
    Index image = first / (across * down), y = first / across % down * 4, x = first % across * 4;
    for (Index i = 0; i < count; ++i) {
      const Index top = y - kMargin, left = x - kMargin;
      const Grid<T> grid{data + ((image * height + top) * width + left) * channels,
                         width * channels, channels};
      if (top >= 0 && left >= 0 && top + kSide <= height && left + kSide <= width)
        visit_tile(i, grid);
      else
        visit_tile(i, Clipped<T>{grid, -top, height - top, -left, width - left});
      if ((x += 4) >= width) x = 0, y += 4;
      if (y >= height) y = 0, ++image;
    }
  }
};

inline Index tile_count(const Convolution& conv) {
  return conv.images * ceil_div(conv.height, 4) * ceil_div(conv.width, 4);
}

// As many as keep a block in the second-level cache, until the filter alone overflows it.
inline Index block_tiles(const Convolution& conv) {
  const Index tap = conv.inputs * conv.outputs;
  return std::min<Index>(tap <= 32 * 32 ? 24 : tap <= 64 * 64 ? 48 : 102, tile_count(conv));
}

// Transforming a filter costs about as much as multiplying it by this many tiles.
constexpr Index kFilterCost = 24;

inline bool is_faster(const Convolution& conv) {
  return conv.size == 3 && conv.stride == 1 && conv.top == 1 && conv.left == 1 &&
         conv.inputs % kLine == 0 &&
         kPositions * (tile_count(conv) + kFilterCost) < 9 * conv.images * conv.out_pixels();
}

inline Stack transformed(Grid<const float> filter, Index rows, Index columns,
                         const Resources& resources) {
  const Stack stack(rows, columns, 1, resources);
  resources.share_out(rows, [&](Index, Index begin, Index end) {
    for (Index row = begin; row < end; ++row)
      transform<Filter>(stack.grid(row), filter + row * columns, columns);
  });
  return stack;
}

template <class T>
void forward(const Convolution& conv, const T* x, const float* filter, T* y,
             const Resources& resources) {
  const Index inputs = conv.inputs, outputs = conv.outputs, tap = inputs * outputs;
  const Index block = block_tiles(conv), parts = resources.parts(tile_count(conv));
  const Stack filters = transformed({filter, 3 * tap, tap}, inputs, outputs, resources);
  const Stack all_inputs(block, inputs, parts, resources);
  const Stack all_outputs(block, outputs, parts, resources);
  const Tiles<const T> xs{conv, x, inputs};
  const Tiles<T> ys{conv, y, outputs};

  resources.share_out(tile_count(conv), [&](Index part, Index begin, Index end) {
    const Stack in = all_inputs.of(part), out = all_outputs.of(part);
    for (Index first = begin; first < end; first += block) {
      const Index count = std::min(block, end - first);
      xs.template gather<Input>(in, first, count);
      Prefetch needed[] = {ys.rows(first, count), xs.rows(first + count, count)};
      for (Index p = 0; p < kPositions; ++p) {
        for (Prefetch& memory : needed) memory.next_slice();
        multiply(out.matrix(p), in.matrix(p), filters.matrix(p), count, outputs, inputs);
      }
      ys.scatter(out, first, count);
    }
  });
}

// `dx` is `dy` convolved with the filter turned half way round and transposed. The gradient of that
// filter, with `x` as the upstream, is `dfilter` turned likewise. So one transform of `dy` serves
// both.
template <class T>
void backward(const Convolution& conv, const T* x, const float* filter, const T* dy, T* dx,
              float* dfilter, const Resources& resources) {
  const Index inputs = conv.inputs, outputs = conv.outputs, tap = inputs * outputs;
  const Index block = block_tiles(conv), parts = resources.parts(tile_count(conv));
  // `dfilter` lends its memory until it is computed.
  for (Index i = 0; i < 9; ++i)
    transpose({dfilter + (8 - i) * tap, inputs}, filter + i * tap, inputs, outputs);
  const Stack filters = transformed({dfilter, 3 * tap, tap}, outputs, inputs, resources);
  const Stack all_inputs(block, inputs, parts, resources);
  const Stack all_outputs(block, outputs, parts, resources);
  const Stack all_sums(inputs, outputs, parts, resources);
  const Tiles<const T> xs{conv, x, inputs}, dys{conv, dy, outputs};
  const Tiles<T> dxs{conv, dx, inputs};

  resources.share_out(tile_count(conv), [&](Index part, Index begin, Index end) {
    const Stack in = all_inputs.of(part), out = all_outputs.of(part), sums = all_sums.of(part);
    for (Index first = begin; first < end; first += block) {
      const Index count = std::min(block, end - first);
      dys.template gather<Input>(out, first, count);
      xs.template gather<OutputGradient>(in, first, count);
      Prefetch needed[] = {dxs.rows(first, count), dys.rows(first + count, count),
                           xs.rows(first + count, count)};
      for (Index p = 0; p < kPositions; ++p) {
        for (Prefetch& memory : needed) memory.next_slice();
        multiply(sums.matrix(p), in.matrix(p).transposed(), out.matrix(p), inputs, outputs, count,
                 first > begin);
        multiply(in.matrix(p), out.matrix(p), filters.matrix(p), count, inputs, outputs);
      }
      dxs.scatter(in, first, count);
    }
  });
  const Grid<float> turned{dfilter + 8 * tap, -3 * tap, -tap};
  resources.share_out(inputs, [&](Index, Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      for (Index part = 1; part < parts; ++part)
        for (Index p = 0; p < kPositions; ++p)
          add(all_sums.matrix(p).at(row), all_sums.of(part).matrix(p).at(row), outputs);
      transform<FilterGradient>(turned + row * outputs, all_sums.grid(row), outputs);
    }
  });
}

}  // namespace winograd
