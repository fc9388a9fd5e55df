// Layer norm over the last axis. Each row is read from memory once in each direction.
//
// x, y and their gradients: [rows, channels]   gamma, beta and their gradients: [channels]
#pragma once

#include <cmath>

#include "resources.h"

namespace layer_norm {

struct Norm {
  Index rows, channels;
  const float* gamma;
  float epsilon;
};

// Takes the values of a row to a mean of 0 and a variance of 1.
struct Standardizer {
  float mean, inverse_deviation;

  // Meanwhile it fetches a later row of `x`, which has `size` values.
  INLINE Standardizer(const Norm& norm, const Element* x, Index start) {
    const Index channels = norm.channels, size = norm.rows * channels;
    Vector sums{}, squares{};
    for_each_vector(channels, [&](Index c, auto span) INLINED {
      fetch_ahead(x, start + c, size);
      sums += load(x + start + c, span);
    });
    mean = total(sums) / channels;
    for_each_vector(channels, [&](Index c, auto span) INLINED {
      const Vector deviation = within(load(x + start + c, span) - mean, span);
      squares += deviation * deviation;
    });
    inverse_deviation = 1 / std::sqrt(total(squares) / channels + norm.epsilon);
  }

  INLINE Vector operator()(Vector x) const { return (x - mean) * inverse_deviation; }
};

inline void forward(Norm norm, const Element* x, const float* beta, Element* y,
                    const Resources& resources) {
  const Index channels = norm.channels, size = norm.rows * channels;
  resources.share_out(norm.rows, [=](Index, Index begin, Index end) {
    for (Index start = begin * channels; start < end * channels; start += channels) {
      const Standardizer standardize(norm, x, start);
      for_each_vector(channels, [=](Index c, auto span) INLINED {
        const Vector unit = standardize(load(x + start + c, span));
        fetch_ahead(y, start + c, size);
        store(y + start + c, unit * load(norm.gamma + c, span) + load(beta + c, span), span);
      });
    }
  });
}

// Writes a row of `dx`, and adds its terms to the sums for gamma and beta, which are whole vectors.
INLINE void backward_row(const Norm& norm, Index start, const Element* x, const Element* dy,
                         Element* dx, float* dgamma, float* dbeta) {
  const Index channels = norm.channels;
  const Standardizer standardize(norm, x, start);
  Vector sums{}, products{};
  for_each_vector(channels, [&](Index c, auto span) INLINED {
    fetch_ahead(dy, start + c, norm.rows * channels);
    const Vector unit = standardize(load(x + start + c, span));
    const Vector upstream = load(dy + start + c, span);
    const Vector passed = upstream * load(norm.gamma + c, span);
    sums += passed, products += passed * unit;
    store(dgamma + c, load(dgamma + c) + upstream * unit);
    store(dbeta + c, load(dbeta + c) + upstream);
  });
  const float level = total(sums) / channels, slope = total(products) / channels;
  for_each_vector(channels, [&](Index c, auto span) INLINED {
    const Vector passed = load(dy + start + c, span) * load(norm.gamma + c, span);
    const Vector explained = level + slope * standardize(load(x + start + c, span));
    store(dx + start + c, (passed - explained) * standardize.inverse_deviation, span);
  });
}

// `dx` may be `dy` itself.
inline void backward(Norm norm, const Element* x, const Element* dy, Element* dx, float* dgamma,
                     float* dbeta, const Resources& resources) {
  // Rows are summed in runs of this many, to limit the rounding.
  constexpr Index kRun = 256;
  const Index channels = norm.channels, stride = round_up(channels, kLanes);
  const Index parts = resources.parts(norm.rows);
  const SharedSum gammas(dgamma, channels, parts, resources);
  const SharedSum betas(dbeta, channels, parts, resources);
  const Scratch runs(2 * stride, parts, resources);
  resources.share_out(norm.rows, [&](Index part, Index begin, Index end) {
    const Norm own = norm;  // No store can alias a local copy.
    float* const run = runs.of(part);
    clear(gammas.of(part), channels), clear(betas.of(part), channels);
    for (Index first = begin; first < end; first += kRun) {
      clear(run, 2 * stride);
      for (Index row = first; row < std::min(first + kRun, end); ++row)
        backward_row(own, row * channels, x, dy, dx, run, run + stride);
      add(gammas.of(part), run, channels), add(betas.of(part), run + stride, channels);
    }
  });
  gammas.finish(), betas.finish();
}

}  // namespace layer_norm
