// The transforms of F(4x4, 3x3), from Lavin and Gray (2016), and applying one to a square.
#pragma once

#include "simd.h"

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

struct Weights {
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

struct WeightGradient {
  static constexpr int kFrom = 6, kTo = 3;
  static INLINE void apply(const Vector* g, Vector* out) {
    const Vector even_a = kAtA * (g[1] + g[2]), even_b = kAtB * (g[3] + g[4]);
    out[0] = kAtZero * g[0] + even_a + even_b;
    out[1] = kAtA * a * (g[1] - g[2]) + kAtB * b * (g[3] - g[4]);
    out[2] = g[5] + aa * even_a + bb * even_b;
  }
};

// A square of rows in memory, each of which is whole vectors.
template <class T>
struct Grid {
  T* data;
  Index row_stride, column_stride;

  template <class Span>
  INLINE Vector get(int row, int column, Index channel, Span) const {
    return load(data + (row * row_stride + column * column_stride + channel));
  }
  template <class Span>
  INLINE void set(int row, int column, Index channel, Vector value, Span) const {
    store(data + (row * row_stride + column * column_stride + channel), value);
  }
};

// With 32 registers, much of the square stays in them.
#if LANES == 8
#define LINES ROLLED
#else
#define LINES UNROLL
#endif

// Along both axes, for each vector of `channels`.
template <class Transform, class Target, class Source>
INLINE void transform(const Target& target, const Source& source, Index channels) {
  for_each_vector(channels, [&](Index c, auto span) INLINED {
    Vector in[Transform::kFrom], out[Transform::kTo], half[Transform::kFrom][Transform::kTo];
    LINES for (int i = 0; i < Transform::kFrom; ++i) {
      UNROLL for (int j = 0; j < Transform::kFrom; ++j) in[j] = source.get(i, j, c, span);
      Transform::apply(in, half[i]);
    }
    LINES for (int j = 0; j < Transform::kTo; ++j) {
      UNROLL for (int i = 0; i < Transform::kFrom; ++i) in[i] = half[i][j];
      Transform::apply(in, out);
      UNROLL for (int i = 0; i < Transform::kTo; ++i) target.set(i, j, c, out[i], span);
    }
  });
}

}  // namespace winograd
