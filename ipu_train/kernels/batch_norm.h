// Batch norm with the residual sum and the activation that follow it, in as few passes as it takes.
//
// x, y, shortcut and their gradients: [rows, channels], with a row for each pixel of each image
// mean, variance, gamma, beta and their gradients: [channels]
#pragma once

#include <array>
#include <cmath>
#include <vector>

#include "activation.h"
#include "resources.h"

namespace batch_norm {

struct Shape {
  Index rows, channels;
};

struct Norm {
  const float *mean, *variance, *gamma, *beta;
  float epsilon;
  Index activation;

  double inverse_deviation(Index c) const { return 1 / std::sqrt(double{variance[c]} + epsilon); }
};

// Rows are taken this many at a time, while their channels' constants stay in registers.
constexpr Index kGroup = 8;

// The sums over all rows of `terms(channel, span)(offset, offset to fetch)`, as [term][channel].
// Short runs are summed in float32 and those in float64, so the error does not grow with the batch.
template <int kTerms, class Terms>
std::vector<double> column_sums(Shape shape, const Resources& resources, Terms terms) {
  constexpr Index kRun = 32 * kGroup;
  const Index channels = shape.channels, stride = round_up(channels, kLine);
  const Index parts = resources.parts(shape.rows), size = kTerms * stride;
  const Index lead = round_up(64 * kLine, kGroup * channels);
  std::vector<double> totals(parts * size);
  const Scratch runs(size, parts, resources);
  resources.share_out(shape.rows, [&](Index part, Index begin, Index end) {
    float* const run = runs.of(part);
    const Terms own_terms = terms;  // No store can alias a local copy.
    for (Index first = begin; first < end; first += kRun) {
      clear(run, size);
      for (Index row = first; row < std::min(first + kRun, end); row += kGroup) {
        const Index start = row * channels, stop = std::min(row + kGroup, end) * channels;
        // The CPU does not foresee this order, so we fetch a later group meanwhile.
        const Index ahead = std::min(lead, shape.rows * channels - stop);
        for_each_vector(channels, [=, &own_terms](Index c, auto span) INLINED {
          const auto terms_at = own_terms(c, span);
          Vector sums[kTerms] = {};
          for (Index at = start + c; at < stop; at += channels) {
            const std::array<Vector, kTerms> values = terms_at(at, at + ahead);
            UNROLL for (int t = 0; t < kTerms; ++t) sums[t] += values[t];
          }
          UNROLL for (int t = 0; t < kTerms; ++t)
            store(run + t * stride + c, load(run + t * stride + c) + sums[t]);
        });
      }
      for (Index i = 0; i < size; ++i) totals[part * size + i] += run[i];
    }
  });
  std::vector<double> result(kTerms * channels);
  for (Index part = 0; part < parts; ++part)
    for (Index t = 0; t < kTerms; ++t)
      for (Index c = 0; c < channels; ++c)
        result[t * channels + c] += totals[part * size + t * stride + c];
  return result;
}

// Calls `visit(offset, channel, span)` for each vector, in the order of memory.
template <class Visit>
void for_each_value(Shape shape, const Resources& resources, Visit visit) {
  resources.share_out(shape.rows, [&](Index, Index begin, Index end) {
    const Visit own_visit = visit;
    const Index channels = shape.channels;
    for (Index row = begin; row < end; ++row)
      for_each_vector(channels, [&](Index c, auto span) INLINED {
        own_visit(row * channels + c, c, span);
      });
  });
}

// The gradient of a bias.
inline void sum_rows(Shape shape, const Element* x, float* total, const Resources& resources) {
  const auto sums = column_sums<1>(shape, resources, [=](Index, auto span) INLINED {
    return [=](Index at, Index later) INLINED {
      __builtin_prefetch(x + later);
      return std::array<Vector, 1>{load(x + at, span)};
    };
  });
  std::copy(sums.begin(), sums.end(), total);
}

// One pass, about the mean of a few rows, so that a large mean cannot cancel the variance. If that
// guess turns out to be far off, a second pass starts from the mean that the first one found.
inline void moments(Shape shape, const Element* x, float* mean, float* variance,
                    const Resources& resources) {
  const Index channels = shape.channels, samples = std::min<Index>(shape.rows, 16);
  clear(mean, channels);
  for (Index i = 0; i < samples; ++i)
    add(mean, x + (i * (shape.rows - 1) / samples) * channels, channels);
  for (Index c = 0; c < channels; ++c) mean[c] /= samples;
  for (int pass = 0; pass < 2; ++pass) {
    const auto sums = column_sums<2>(shape, resources, [=](Index c, auto span) INLINED {
      return [=, guess = load(mean + c, span)](Index at, Index later) INLINED {
        __builtin_prefetch(x + later);
        const Vector deviation = load(x + at, span) - guess;
        return std::array<Vector, 2>{deviation, deviation * deviation};
      };
    });
    bool was_far = false;
    for (Index c = 0; c < channels; ++c) {
      const double error = sums[c] / shape.rows;
      mean[c] += error;
      variance[c] = std::max(sums[channels + c] / shape.rows - error * error, 0.0);
      was_far |= error * error > 4 * variance[c];
    }
    if (!was_far) return;
  }
}

// What the norm does to one vector of channels.
struct Affine {
  Vector mean, scale, beta;

  INLINE Vector operator()(Vector x) const { return (x - mean) * scale + beta; }
};

class Affines {
 public:
  Affines(const Norm& norm, Index channels, const Resources& resources)
      : mean_(norm.mean), beta_(norm.beta), scale_(resources.scratch(channels)) {
    for (Index c = 0; c < channels; ++c) scale_[c] = norm.gamma[c] * norm.inverse_deviation(c);
  }

  template <class Span>
  INLINE Affine at(Index c, Span span) const {
    return {load(mean_ + c, span), load(scale_ + c, span), load(beta_ + c, span)};
  }

 private:
  const float *mean_, *beta_;
  float* scale_;
};

// y = activation(norm(x) + shortcut). `shortcut` may be null, and `y` may be `x` itself.
inline void forward(Shape shape, const Element* x, const Norm& norm, const Element* shortcut,
                    Element* y, const Resources& resources) {
  const Affines affines(norm, shape.channels, resources);
  activation::with(norm.activation, [&](auto kind) {
    for_each_value(shape, resources, [=](Index at, Index c, auto span) INLINED {
      Vector z = affines.at(c, span)(load(x + at, span));
      if (shortcut) z += load(shortcut + at, span);
      store(y + at, kind.of(z), span);
    });
  });
}

// The arrays of a backward pass. `kept` and `dshortcut` are null unless there is both a shortcut
// and an activation. `kept` is then the output if that will do, since it is in memory anyway, and
// otherwise the shortcut. `dy` may be the same array as `dshortcut`, or as `dx` if that is null.
struct Gradients {
  const Element *x, *kept, *dy;
  Element *dx, *dshortcut;

  // The gradient of the activation's input.
  template <class Kind, class Span>
  INLINE Vector passed(Kind kind, const Affine& affine, Index at, Span span) const {
    const Vector upstream = load(dy + at, span);
    if (Kind::kFromOutput && kept) return kind.back(load(kept + at, span), upstream);
    Vector z = affine(load(x + at, span));
    if (kept) z += load(kept + at, span);
    return kind.back(z, upstream);
  }
};

// For statistics that do not depend on `x`. If the output will do, it takes the place of `x`.
inline void frozen_backward(Shape shape, const Norm& norm, Gradients arrays,
                            const Resources& resources) {
  const Affines affines(norm, shape.channels, resources);
  activation::with(norm.activation, [&](auto kind) {
    for_each_value(shape, resources, [=](Index at, Index c, auto span) INLINED {
      const Affine affine = affines.at(c, span);
      const Vector gradient = kind.kFromOutput
                                  ? kind.back(load(arrays.x + at, span), load(arrays.dy + at, span))
                                  : arrays.passed(kind, affine, at, span);
      if (arrays.dshortcut) store(arrays.dshortcut + at, gradient, span);
      store(arrays.dx + at, gradient * affine.scale, span);
    });
  });
}

// For statistics that are the moments of `x`.
inline void backward(Shape shape, const Norm& norm, Gradients arrays, float* dgamma, float* dbeta,
                     const Resources& resources) {
  const Index channels = shape.channels;
  const Affines affines(norm, channels, resources);
  std::vector<double> sums;
  // Where the first pass leaves the gradient for the second, unless bfloat16 would round it.
  Element* stored = nullptr;
  activation::with(norm.activation, [&](auto kind) {
    if (kIsFloat || kind.kFromOutput) stored = arrays.dshortcut;
    if (kIsFloat && kind.kCostly && !stored) stored = arrays.dx;
    sums = column_sums<2>(shape, resources, [=](Index c, auto span) INLINED {
      return [=, affine = affines.at(c, span)](Index at, Index later) INLINED {
        __builtin_prefetch(arrays.x + later);
        __builtin_prefetch(arrays.dy + later);
        if (arrays.kept) __builtin_prefetch(arrays.kept + later);
        const Vector deviation = load(arrays.x + at, span) - affine.mean;
        const Vector gradient = arrays.passed(kind, affine, at, span);
        if (stored) store(stored + at, gradient, span);
        return std::array<Vector, 2>{gradient, gradient * deviation};
      };
    });
  });
  float *const level = resources.scratch(2 * channels), *const slope = level + channels;
  for (Index c = 0; c < channels; ++c) {
    const double inverse = norm.inverse_deviation(c);
    dbeta[c] = sums[c];
    dgamma[c] = sums[channels + c] * inverse;
    level[c] = sums[c] / shape.rows;
    slope[c] = sums[channels + c] * inverse * inverse / shape.rows;
  }
  if (stored) arrays.dy = stored, arrays.dshortcut = nullptr;
  activation::with(stored ? activation::kIdentity : norm.activation, [&](auto kind) {
    if constexpr (!(kIsFloat && decltype(kind)::kCostly))
      for_each_value(shape, resources, [=](Index at, Index c, auto span) INLINED {
        const Affine affine = affines.at(c, span);
        const Vector deviation = load(arrays.x + at, span) - affine.mean;
        const Vector explained = load(level + c, span) + deviation * load(slope + c, span);
        const Vector gradient = arrays.passed(kind, affine, at, span);
        if (arrays.dshortcut) store(arrays.dshortcut + at, gradient, span);
        store(arrays.dx + at, (gradient - explained) * affine.scale, span);
      });
  });
}

}  // namespace batch_norm
