// Batch norm with the residual sum and the ReLU that follow it, in as few passes as it takes.
#pragma once

#include <array>
#include <cmath>
#include <vector>

#include "resources.h"

namespace batch_norm {

// Activations as a matrix: one row for each pixel of each image.
struct Shape {
  Index rows, channels;
};

struct Statistics {
  const float *mean, *variance, *gamma;
  float epsilon;

  double inverse_deviation(Index c) const { return 1 / std::sqrt(double{variance[c]} + epsilon); }
};

// The sums over all rows of `terms(offset, channel)`, as [term][channel]. Short runs are summed in
// float32 and those in float64, so the error does not grow with the batch.
template <int kTerms, class Terms>
std::vector<double> column_sums(Shape shape, const Resources& resources, Terms terms) {
  constexpr Index kGroup = 8, kRun = 32 * kGroup;
  const Index channels = shape.channels, size = kTerms * channels;
  const Index parts = resources.parts(shape.rows), stride = spread(size);
  std::vector<double> totals(parts * stride);
  float* runs = resources.scratch(parts * stride);
  resources.share_out(shape.rows, [&](Index part, Index begin, Index end) {
    float* run = runs + part * stride;
    const Terms terms_here = terms;  // No store can alias a local copy.
    for (Index first = begin; first < end; first += kRun) {
      clear(run, size);
      for (Index row = first; row < std::min(first + kRun, end); row += kGroup) {
        const Index stop = std::min(row + kGroup, end) * channels;
        for (Index c = 0; c < channels; c += kLanes) {
          Vector sums[kTerms] = {};
          for (Index at = row * channels + c; at < stop; at += channels) {
            const std::array<Vector, kTerms> values = terms_here(at, c);
            UNROLL for (int t = 0; t < kTerms; ++t) sums[t] += values[t];
          }
          UNROLL for (int t = 0; t < kTerms; ++t)
            store(run + t * channels + c, load(run + t * channels + c) + sums[t]);
        }
      }
      for (Index i = 0; i < size; ++i) totals[part * stride + i] += run[i];
    }
  });
  for (Index part = 1; part < parts; ++part)
    for (Index i = 0; i < size; ++i) totals[i] += totals[part * stride + i];
  return totals;
}

template <class Visit>
void for_each_vector(Shape shape, const Resources& resources, Visit visit) {
  resources.share_out(shape.rows, [=](Index, Index begin, Index end) {
    const Visit visit_here = visit;
    const Index channels = shape.channels;
    for (Index row = begin; row < end; ++row)
      for (Index c = 0; c < channels; c += kLanes) visit_here(row * channels + c, c);
  });
}

// In two passes, so that a large mean cannot cancel the variance. The second refines the mean too.
template <class T>
void moments(Shape shape, const T* x, float* mean, float* variance, const Resources& resources) {
  const auto sums = column_sums<1>(
      shape, resources, [=](Index at, Index) { return std::array<Vector, 1>{load(x + at)}; });
  for (Index c = 0; c < shape.channels; ++c) mean[c] = sums[c] / shape.rows;
  const auto about_mean = column_sums<2>(shape, resources, [=](Index at, Index c) {
    const Vector deviation = load(x + at) - load(mean + c);
    return std::array<Vector, 2>{deviation, deviation * deviation};
  });
  for (Index c = 0; c < shape.channels; ++c) {
    const double error = about_mean[c] / shape.rows;
    mean[c] += error;
    variance[c] = std::max(about_mean[shape.channels + c] / shape.rows - error * error, 0.0);
  }
}

// `shortcut` may be null.
template <class T>
void forward(Shape shape, const T* x, Statistics statistics, const float* beta, const T* shortcut,
             bool relu, T* y, const Resources& resources) {
  const float* mean = statistics.mean;
  float* scale = resources.scratch(shape.channels);
  for (Index c = 0; c < shape.channels; ++c)
    scale[c] = statistics.gamma[c] * statistics.inverse_deviation(c);
  for_each_vector(shape, resources, [=](Index at, Index c) {
    Vector value = (load(x + at) - load(mean + c)) * load(scale + c) + load(beta + c);
    if (shortcut) value += load(shortcut + at);
    if (relu) value = value < 0 ? Vector{} : value;  // A NaN passes, so that the update is skipped.
    store(y + at, value);
  });
}

// For statistics that are the moments of `x`. `dshortcut` may be null.
template <class T>
void backward(Shape shape, const T* x, Statistics statistics, const T* y, const T* dy, bool relu,
              T* dx, float* dgamma, float* dbeta, T* dshortcut, const Resources& resources) {
  const Index channels = shape.channels;
  const float* mean = statistics.mean;
  T* passed = dshortcut ? dshortcut : dx;
  const auto sums = column_sums<2>(shape, resources, [=](Index at, Index c) {
    Vector gradient = load(dy + at);
    if (relu) gradient = load(y + at) > 0 ? gradient : Vector{};
    store(passed + at, gradient);
    return std::array<Vector, 2>{gradient, gradient * (load(x + at) - load(mean + c))};
  });
  float *scale = resources.scratch(3 * channels), *level = scale + channels;
  float* slope = level + channels;
  for (Index c = 0; c < channels; ++c) {
    const double inverse = statistics.inverse_deviation(c);
    dbeta[c] = sums[c];
    dgamma[c] = sums[channels + c] * inverse;
    scale[c] = statistics.gamma[c] * inverse;
    level[c] = sums[c] / shape.rows;
    slope[c] = sums[channels + c] * inverse * inverse / shape.rows;
  }
  for_each_vector(shape, resources, [=](Index at, Index c) {
    const Vector explained = load(level + c) + (load(x + at) - load(mean + c)) * load(slope + c);
    store(dx + at, (load(passed + at) - explained) * load(scale + c));
  });
}

}  // namespace batch_norm
