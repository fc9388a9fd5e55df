// Runs every kernel on random shapes, beside a plain version in float64. It needs no TensorFlow, so
// it can run under a sanitizer or an emulator. Each array has exactly its own size.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <random>

#include "attention.h"
#include "batch_norm.h"
#include "dense.h"
#include "elementwise.h"
#include "grouped.h"
#include "layer_norm.h"
#include "pooling.h"

using Exact = std::vector<double>;

std::mt19937 generator;
std::list<std::vector<float>> scratch;
int number;

Index pick(Index least, Index most) { return least + generator() % (most - least + 1); }

Index one_of(std::initializer_list<Index> values) {
  return values.begin()[pick(0, values.size() - 1)];
}

Resources some_threads() {
  scratch.clear();
  // Nothing may count on scratch memory to start as zeros.
  return {one_of({1, 1, 2, 3}), [](Index n) { return scratch.emplace_back(n, NAN).data(); }};
}

// Of the largest value: a few dozen roundings in float32, and one to bfloat16.
constexpr double kFloat = 1e-5, kRounded = 1. / 256;
// Where an operand is itself a result, it has been rounded before it is multiplied.
constexpr double kIntermediate = kIsFloat ? 0 : kRounded;
// Winograd's transforms enlarge the rounding of both operands, eight times at a tile's corners.
constexpr double kTransformed = kPerWord > 1 ? 8 * kRounded : 0;

template <class T>
struct Array {
  std::vector<T> values;

  explicit Array(Index count) : values(count) {
    std::normal_distribution<float> normal(0.3, 1);
    for (T& value : values) store(&value, splat(normal(generator)), Part{1});
  }
  double operator[](Index i) const { return load(&values[i], Part{1})[0]; }
  operator T*() { return values.data(); }

  // Leaves a product nothing to round.
  void round_to_factors() {
    for (T& value : values) {
      Factor factor;
      store(&factor, splat(value), Part{1});
      value = load(&factor, Part{1})[0];
    }
  }

  void expect(const Exact& exact, const char* what, double more_rounding = 0) const {
    double largest = 1, error = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      largest = std::max(largest, std::abs(exact[i]));
      if (!(std::abs((*this)[i] - exact[i]) <= error)) error = std::abs((*this)[i] - exact[i]);
      if (std::isnan(error)) break;
    }
    if (error <= largest * ((sizeof(T) == 4 ? kFloat : kRounded) + more_rounding)) return;
    std::printf("Case %d: %s is off by %g of %g.\n", number, what, error, largest);
    std::exit(1);
  }
};

Axis some_axis(Index size, Index stride, Index most_padding, Index longest) {
  const Index before = pick(0, most_padding), after = pick(0, most_padding);
  const Index length = std::max(pick(1, longest), size - before - after);
  return {length, (before + length + after - size) / stride + 1, size, stride, before};
}

// Calls `visit(output pixel, input pixel, tap)`.
template <class Visit>
void for_each_tap(const Window& w, Visit visit) {
  for (Index pixel = 0; pixel < w.images * w.out_pixels(); ++pixel)
    for (Index tap = 0; tap < w.taps(); ++tap) {
      const Index top = w.down.start(pixel / w.across.outputs % w.down.outputs);
      const Index row = top + tap / w.across.size;
      const Index column = w.across.start(pixel % w.across.outputs) + tap % w.across.size;
      if (row >= 0 && row < w.down.length && column >= 0 && column < w.across.length)
        visit(pixel, pixel / w.out_pixels() * w.pixels() + row * w.across.length + column, tap);
    }
}

Filter prepared(Filter::Shape shape, Filter::Direction direction, const float* weights) {
  const Index floats = Filter(shape, direction, nullptr).floats();
  const Filter filter(shape, direction, scratch.emplace_back(floats, NAN).data());
  filter.fill(weights);
  return filter;
}

void check_convolution(const Convolution& conv, Index groups = 1) {
  const Index inputs = conv.channels, outputs = conv.outputs, rows = inputs / groups;
  const Index xs = conv.images * conv.pixels() * inputs, ws = conv.taps() * rows * outputs;
  const Index ys = conv.images * conv.out_pixels() * outputs;
  Array<Element> x(xs), dx(xs), y(ys), dy(ys);
  Array<float> w(ws), dw(ws), bias(outputs);
  w.round_to_factors();
  const bool has_bias = pick(0, 1);
  Exact exact_y(ys), exact_dx(xs), exact_dw(ws), plain_x(xs), plain_dy(ys);
  for (Index i = 0; i < xs; ++i) plain_x[i] = x[i];
  for (Index i = 0; i < ys; ++i) plain_dy[i] = dy[i], exact_y[i] = has_bias * bias[i % outputs];
  for_each_tap(conv, [&](Index to, Index from, Index tap) {
    for (Index i = 0; i < rows; ++i)
      for (Index j = 0; j < outputs; ++j) {
        const Index in = from * inputs + j * groups / outputs * rows + i, out = to * outputs + j;
        const Index weight = (tap * rows + i) * outputs + j;
        exact_y[out] += plain_x[in] * w.values[weight];
        exact_dx[in] += plain_dy[out] * w.values[weight];
        exact_dw[weight] += plain_x[in] * plain_dy[out];
      }
  });
  const Resources resources = some_threads();
  const float* added = has_bias ? bias.values.data() : nullptr;
  if (groups > 1) {
    grouped::forward(conv, groups, x, w, added, y, resources);
    const bool in_place = pick(0, 1);
    if (in_place) dx = x;
    grouped::backward(conv, groups, in_place ? dx : x, w, dy, dx, dw, resources);
  } else {
    convolution::forward(conv, x, prepared(conv.filter_shape(), Filter::kForward, w), added, y,
                         resources);
    const Filter filter = prepared(conv.filter_shape(), Filter::kBackward, w);
    const bool at_once = pick(0, 2);
    convolution::backward(conv, x, filter, dy, dx, at_once ? dw.values.data() : nullptr, resources);
    if (!at_once) convolution::backward(conv, x, filter, dy, nullptr, dw, resources);
  }
  const bool is_transformed = winograd::is_faster(conv) && groups == 1;
  const double more_rounding = is_transformed ? kTransformed : 0;
  y.expect(exact_y, "a convolution", more_rounding);
  dx.expect(exact_dx, "the gradient of its images", more_rounding);
  dw.expect(exact_dw, "the gradient of its filter", more_rounding);
}

void check_pooling(const Window& window) {
  const Index channels = window.channels, pixels = window.images * window.out_pixels();
  const Index xs = window.images * window.pixels() * channels, ys = pixels * channels;
  Array<Element> x(xs), dx(xs), y(ys), dy(ys);
  Exact most(ys, -INFINITY), mean(ys), most_dx(xs), mean_dx(xs), count(pixels);
  std::vector<Index> source(ys);
  for_each_tap(window, [&](Index to, Index, Index) { ++count[to]; });
  for_each_tap(window, [&](Index to, Index from, Index) {
    for (Index in = from * channels, out = to * channels; in < (from + 1) * channels; ++in, ++out) {
      if (x[in] > most[out]) most[out] = x[in], source[out] = in;
      mean[out] += x[in] / count[to];
      mean_dx[in] += dy[out] / count[to];
    }
  });
  for (Index out = 0; out < ys; ++out) most_dx[source[out]] += dy[out];
  const Resources resources = some_threads();
  std::vector<pooling::Winner> winners(pixels * pooling::winners_per_pixel(window));
  pooling::maximum(window, false, x, y, winners.data(), resources);
  pooling::maximum_backward(window, winners.data(), dy, dx, resources);
  y.expect(most, "a max pool");
  dx.expect(most_dx, "its gradient");
  pooling::average(window, x, y, resources);
  pooling::average_backward(window, dy, dx, resources);
  y.expect(mean, "an average pool");
  dx.expect(mean_dx, "its gradient");
}

double activated(Index kind, double z) {
  const double all[] = {z, std::max(z, 0.), std::clamp(z, 0., 6.),
                        z * std::clamp(z + 3, 0., 6.) / 6, z / (1 + std::exp(-z)),
                        z * std::erfc(-z / std::sqrt(2)) / 2,
                        z * (1 + std::tanh(std::sqrt(2 / M_PI) * (z + 0.044715 * z * z * z))) / 2};
  return all[kind];
}

double slope(Index kind, double z) {
  return (activated(kind, z + 1e-6) - activated(kind, z - 1e-6)) / 2e-6;
}

// There, rounding decides the derivative.
bool is_near_a_kink(double z) { return std::abs(std::remainder(z, 3)) < 0.05 && z > -4 && z < 7; }

void check_batch_norm(batch_norm::Shape shape, Index kind, bool has_shortcut, bool frozen) {
  const auto [rows, channels] = shape;
  const Index size = rows * channels;
  Array<Element> x(size), shortcut(size), y(size), dy(size), dx(size), dshortcut(size);
  Array<float> mean(channels), variance(channels), gamma(channels), beta(channels);
  Array<float> dgamma(channels), dbeta(channels), total(channels);
  Exact means(channels), variances(channels), sums(channels), products(channels), totals(channels);
  Exact unit(size), exact_y(size), passed(size), exact_dx(size);
  for (Index i = 0; i < size; ++i) means[i % channels] += x[i] / rows, totals[i % channels] += x[i];
  for (Index i = 0; i < size; ++i)
    variances[i % channels] += std::pow(x[i] - means[i % channels], 2) / rows;
  const auto deviation = [&](Index c) { return std::sqrt(variances[c] + 0.125); };
  for (Index i = 0, c = 0; i < size; c = ++i % channels) {
    unit[i] = (x[i] - means[c]) / deviation(c);
    const double z = unit[i] * gamma[c] + beta[c] + has_shortcut * shortcut[i];
    if (is_near_a_kink(z)) dy.values[i] = Element{};
    exact_y[i] = activated(kind, z);
    passed[i] = dy[i] * slope(kind, z);
    sums[c] += passed[i], products[c] += passed[i] * unit[i];
  }
  for (Index i = 0, c = 0; i < size; c = ++i % channels) {
    const double explained = frozen ? 0 : (sums[c] + unit[i] * products[c]) / rows;
    exact_dx[i] = (passed[i] - explained) * gamma[c] / deviation(c);
  }

  const Resources resources = some_threads();
  const batch_norm::Norm norm{mean, variance, gamma, beta, 0.125, kind};
  batch_norm::sum_rows(shape, x, total, resources);
  batch_norm::moments(shape, x, mean, variance, resources);
  const Element* added = has_shortcut ? shortcut.values.data() : nullptr;
  batch_norm::forward(shape, x, norm, added, y, resources);
  total.expect(totals, "a sum of pixels");
  mean.expect(means, "a mean");
  variance.expect(variances, "a variance");
  y.expect(exact_y, "a batch norm");
  const bool from_output = kind <= activation::kRelu6, keeps = has_shortcut && kind;
  batch_norm::Gradients arrays{frozen && from_output ? y : x, nullptr, dy, dx, nullptr};
  if (keeps) arrays.kept = from_output ? y : shortcut, arrays.dshortcut = dshortcut;
  if (frozen) batch_norm::frozen_backward(shape, norm, arrays, resources);
  else batch_norm::backward(shape, norm, arrays, dgamma, dbeta, resources);
  dx.expect(exact_dx, "the gradient of its images");
  if (keeps) dshortcut.expect(passed, "the gradient of its shortcut");
  if (!frozen) dgamma.expect(products, "gamma's gradient"), dbeta.expect(sums, "beta's gradient");
}

template <class Kernel>
Kernel scaled(dense::Shape shape, const float* weights) {
  const Index floats = Kernel(shape.inputs, shape.outputs, nullptr).floats();
  const Kernel kernel(shape.inputs, shape.outputs, scratch.emplace_back(floats, NAN).data());
  kernel.fill(weights);
  return kernel;
}

void check_dense(dense::Shape shape, Index kind) {
  const auto [rows, inputs, outputs] = shape;
  Array<Element> x(rows * inputs), dx(rows * inputs);
  Array<Element> y(rows * outputs), dy(rows * outputs), slopes(rows * outputs);
  Array<float> w(inputs * outputs), dw(inputs * outputs), bias(outputs), dbias(outputs);
  for (float& weight : w.values) weight /= std::sqrt(inputs);
  w.round_to_factors();
  Exact exact_y(rows * outputs), exact_dx(rows * inputs), exact_dw(inputs * outputs);
  Exact exact_dbias(outputs);
  for (Index at = 0; at < rows * outputs; ++at) {
    const Index first = at / outputs * inputs, j = at % outputs;
    double z = bias[j];
    for (Index i = 0; i < inputs; ++i) z += x[first + i] * w.values[i * outputs + j];
    if (is_near_a_kink(z)) dy.values[at] = Element{};
    const double passed = dy[at] * slope(kind, z);
    exact_y[at] = activated(kind, z), exact_dbias[j] += passed;
    for (Index i = 0; i < inputs; ++i) {
      exact_dx[first + i] += passed * w.values[i * outputs + j];
      exact_dw[i * outputs + j] += passed * x[first + i];
    }
  }
  const Resources resources = some_threads();
  Element* const kept = kind ? slopes.values.data() : nullptr;
  dense::multiply(x, rows, prepared(shape.filter_shape(), Filter::kForward, w),
                  {y, outputs, bias, kind, kept}, resources);
  const bool accumulates = number % 2;
  for (Index i = 0; accumulates && i < inputs * outputs; ++i) exact_dw[i] += dw[i];
  dense::backward(shape, x, prepared(shape.filter_shape(), Filter::kBackward, w),
                  {dy, kept, kept, dx, dw, dbias, accumulates ? dw.values.data() : nullptr},
                  resources);
  // The slopes are rounded, and so is their product with `dy`, in terms that may cancel.
  const double more_rounding = kind ? 3 * kIntermediate : 0;
  y.expect(exact_y, "a dense layer");
  dx.expect(exact_dx, "the gradient of its inputs", more_rounding);
  dw.expect(exact_dw, "the gradient of its kernel", more_rounding);
  dbias.expect(exact_dbias, "that of its bias", more_rounding);

  dense::multiply(x, shape, scaled<quantized::Kernel>(shape, w), {y, outputs, bias, kind}, resources);
  // Each operand is off by up to half a level, and the activation may leave only small values.
  y.expect(exact_y, "a dense layer in int8", 8. / 127);
  if (!kIsFloat) return;
  dense::multiply(x, shape, scaled<paired::Kernel>(shape, w), {y, outputs, bias, kind}, resources);
  y.expect(exact_y, "a dense layer in pairs");
}

void check_sum(Index size) {
  Array<Element> x(size), y(size);
  Exact exact(size);
  for (Index i = 0; i < size; ++i) exact[i] = x[i] + y[i];
  elementwise::sum(size, x, y, x, some_threads());
  x.expect(exact, "a sum");
}

void check_layer_norm(Index rows, Index channels) {
  const Index size = rows * channels;
  Array<Element> x(size), y(size), dy(size), dx(size);
  Array<float> gamma(channels), beta(channels), dgamma(channels), dbeta(channels);
  Exact exact_y(size), exact_dx(size), sums(channels), products(channels), unit(channels);
  for (Index start = 0; start < size; start += channels) {
    double mean = 0, variance = 0.125, level = 0, tilt = 0;
    for (Index c = 0; c < channels; ++c) mean += x[start + c] / channels;
    for (Index c = 0; c < channels; ++c) variance += std::pow(x[start + c] - mean, 2) / channels;
    for (Index c = 0, i = start; c < channels; ++c, ++i) {
      unit[c] = (x[i] - mean) / std::sqrt(variance);
      exact_y[i] = unit[c] * gamma[c] + beta[c];
      sums[c] += dy[i], products[c] += dy[i] * unit[c];
      level += dy[i] * gamma[c] / channels, tilt += dy[i] * gamma[c] * unit[c] / channels;
    }
    for (Index c = 0, i = start; c < channels; ++c, ++i)
      exact_dx[i] = (dy[i] * gamma[c] - level - tilt * unit[c]) / std::sqrt(variance);
  }
  const Resources resources = some_threads();
  const layer_norm::Norm norm{rows, channels, gamma, 0.125};
  layer_norm::forward(norm, x, beta, y, resources);
  layer_norm::backward(norm, x, dy, dx, dgamma, dbeta, resources);
  y.expect(exact_y, "a layer norm");
  dx.expect(exact_dx, "the gradient of its inputs");
  dgamma.expect(products, "gamma's gradient"), dbeta.expect(sums, "beta's gradient");
}

void check_attention(attention::Shape s) {
  const Index queries = s.batch * s.queries * s.heads, keys = s.batch * s.keys * s.heads;
  const Index width = s.key_width, wide = s.value_width;
  Array<Element> q(queries * width), k(keys * width), v(keys * wide), y(queries * wide);
  Array<Element> dq(queries * width), dk(keys * width), dv(keys * wide), dy(queries * wide);
  Exact exact_y(queries * wide), exact_dq(queries * width), exact_dk(keys * width);
  Exact exact_dv(keys * wide);
  for (Index i = 0; i < queries; ++i) {
    const auto key = [&](Index t) {
      return (i / s.heads / s.queries * s.keys + t) * s.heads + i % s.heads;
    };
    Exact scores(s.keys), dweights(s.keys);
    double sum = 0, mean = 0;
    for (Index t = 0; t < s.keys; ++t) {
      for (Index c = 0; c < width; ++c) scores[t] += q[i * width + c] * k[key(t) * width + c];
      for (Index c = 0; c < wide; ++c) dweights[t] += dy[i * wide + c] * v[key(t) * wide + c];
      sum += std::exp(s.scale * scores[t]), mean += std::exp(s.scale * scores[t]) * dweights[t];
    }
    for (Index t = 0; t < s.keys; ++t) {
      const double weight = std::exp(s.scale * scores[t]) / sum;
      const double dscore = s.scale * weight * (dweights[t] - mean / sum);
      for (Index c = 0, own = i * wide, other = key(t) * wide; c < wide; ++c, ++own, ++other)
        exact_y[own] += weight * v[other], exact_dv[other] += weight * dy[own];
      for (Index c = 0, own = i * width, other = key(t) * width; c < width; ++c, ++own, ++other)
        exact_dq[own] += dscore * k[other], exact_dk[other] += dscore * q[own];
    }
  }
  const Resources resources = some_threads();
  attention::forward(s, {q, k, v}, y, resources);
  attention::backward(s, {q, k, v}, dy, {dq, dk, dv}, resources);
  const double more_rounding = kPerWord > 1 ? kIntermediate : 0;
  y.expect(exact_y, "attention", more_rounding);
  dq.expect(exact_dq, "the queries' gradient", more_rounding);
  dk.expect(exact_dk, "the keys' gradient", more_rounding);
  dv.expect(exact_dv, "the values' gradient", more_rounding);
}

int main(int, char** arguments) {
  const auto channels = [] { return one_of({1, 3, 8, 13, 16, 24, 32, 50, 64, 70}); };
  for (number = 0; number < std::atoi(arguments[1]); ++number) {
    const auto any_axis = [] { return some_axis(pick(1, 4), pick(1, 3), 2, 12); };
    const auto winograds = [] { return some_axis(3, 1, 3, 14); };
    const auto plain = [] { return some_axis(1, 1, 0, 12); };
    const auto kept = [](Index length) { return Axis{length, length, 3, 1, 1}; };
    const auto pooled = [](Index size) { return some_axis(size, pick(1, 3), size - 1, 12); };
    const Index images = pick(1, 6), own = channels();
    check_convolution({{images, own, any_axis(), any_axis()}, channels()});
    check_convolution({{images, own, winograds(), winograds()}, channels()});
    check_convolution({{images, own, plain(), plain()}, channels()});
    check_convolution({{images, own, any_axis(), any_axis()}, own}, own);
    check_convolution({{images, own, kept(pick(1, 12)), kept(pick(1, 12))}, own}, own);
    const auto large = [](Index size) { return some_axis(size, 1, size, 12); };
    check_convolution({{images, own, large(pick(1, 7)), large(one_of({5, 7}))}, own}, own);
    const Index groups = pick(2, 7), inputs = groups * pick(1, 5);
    check_convolution({{images, inputs, any_axis(), any_axis()}, groups * pick(1, 9)}, groups);
    check_dense({pick(1, 50), own, channels()}, number % 7);
    check_layer_norm(pick(1, 300), own);
    check_attention({pick(1, 2), pick(1, 3), pick(1, 20), pick(1, 20), own, channels(), 0.2});
    check_pooling({images, own, pooled(one_of({1, 2, 3, 7})), pooled(one_of({1, 2, 3, 7}))});
    check_batch_norm({pick(1, 600), own}, number % 7, pick(0, 1), pick(0, 1));
  }
  // A filter too wide to be kept transformed, a product too deep for one step, gathered patches.
  check_convolution({{4, 263, {7, 7, 3, 1, 1}, {8, 8, 3, 1, 1}}, 277});
  check_convolution({{2, 531, {3, 3, 1, 1, 0}, {3, 3, 1, 1, 0}}, 519});
  check_convolution({{2, 512, {3, 3, 1, 1, 0}, {3, 3, 1, 1, 0}}, 70});
  // Several blocks along each axis.
  check_dense({391, 397, 7}, activation::kGelu), check_dense({13, 203, 389}, activation::kSilu);
  check_dense({790, 19, 7}, activation::kIdentity), check_dense({14, 1201, 131}, activation::kRelu);
  check_attention({1, 1, 301, 205, 5, 3, 0.5});
  for (const Index size : {1, 16, 67, 1031}) check_sum(size);
  std::printf("%d cases agree in vectors of %d.\n", number, LANES);
}
