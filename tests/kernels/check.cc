// Runs every kernel on random shapes, beside a plain version in float64. It needs no TensorFlow, so
// it can run under a sanitizer or an emulator. Each array has exactly its own size.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <random>

#include "batch_norm.h"
#include "convolution.h"
#include "depthwise.h"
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

template <class T>
struct Array {
  std::vector<T> values;

  explicit Array(Index count) : values(count) {
    std::normal_distribution<float> normal(0.3, 1);
    for (T& value : values) store(&value, splat(normal(generator)), Part{1});
  }
  double operator[](Index i) const { return load(&values[i], Part{1})[0]; }
  operator T*() { return values.data(); }

  void expect(const Exact& exact, const char* what) const {
    double largest = 1, error = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      largest = std::max(largest, std::abs(exact[i]));
      if (!(std::abs((*this)[i] - exact[i]) <= error)) error = std::abs((*this)[i] - exact[i]);
      if (std::isnan(error)) break;
    }
    if (error <= largest * (sizeof(T) == 4 ? 1e-5 : 1. / 256)) return;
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

void check_convolution(const Convolution& conv, bool is_depthwise) {
  const Index inputs = conv.channels, outputs = conv.outputs, rows = is_depthwise ? 1 : inputs;
  const Index xs = conv.images * conv.pixels() * inputs, ws = conv.taps() * rows * outputs;
  const Index ys = conv.images * conv.out_pixels() * outputs;
  Array<Element> x(xs), dx(xs), y(ys), dy(ys);
  Array<float> w(ws), dw(ws), bias(outputs);
  const bool has_bias = pick(0, 1);
  Exact exact_y(ys), exact_dx(xs), exact_dw(ws), plain_x(xs), plain_dy(ys);
  for (Index i = 0; i < xs; ++i) plain_x[i] = x[i];
  for (Index i = 0; i < ys; ++i) plain_dy[i] = dy[i], exact_y[i] = has_bias * bias[i % outputs];
  for_each_tap(conv, [&](Index to, Index from, Index tap) {
    for (Index i = 0; i < rows; ++i)
      for (Index j = 0; j < outputs; ++j) {
        const Index in = from * inputs + (is_depthwise ? j : i), out = to * outputs + j;
        const Index weight = (tap * rows + i) * outputs + j;
        exact_y[out] += plain_x[in] * w.values[weight];
        exact_dx[in] += plain_dy[out] * w.values[weight];
        exact_dw[weight] += plain_x[in] * plain_dy[out];
      }
  });
  const auto prepared = [&](Filter::Direction direction) {
    const Index floats = Filter(conv.filter_shape(), direction, nullptr).floats();
    const Filter filter(conv.filter_shape(), direction, scratch.emplace_back(floats, NAN).data());
    filter.fill(w);
    return filter;
  };
  const Resources resources = some_threads();
  const float* added = has_bias ? bias.values.data() : nullptr;
  if (is_depthwise) {
    depthwise::forward(conv, x, w, added, y, resources);
    const bool in_place = pick(0, 1);
    if (in_place) dx = x;
    depthwise::backward(conv, in_place ? dx : x, w, dy, dx, dw, resources);
  } else {
    convolution::forward(conv, x, prepared(Filter::kForward), added, y, resources);
    const Filter filter = prepared(Filter::kBackward);
    const bool at_once = pick(0, 2);
    convolution::backward(conv, x, filter, dy, dx, at_once ? dw.values.data() : nullptr, resources);
    if (!at_once) convolution::backward(conv, x, filter, dy, nullptr, dw, resources);
  }
  y.expect(exact_y, "a convolution");
  dx.expect(exact_dx, "the gradient of its images");
  dw.expect(exact_dw, "the gradient of its filter");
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
                        z * std::erfc(-z / std::sqrt(2)) / 2};
  return all[kind];
}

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
    // Near a kink, rounding decides the derivative.
    for (const double kink : {-3, 0, 3, 6})
      if (std::abs(z - kink) < 0.05) dy.values[i] = Element{};
    exact_y[i] = activated(kind, z);
    passed[i] = dy[i] * (activated(kind, z + 1e-6) - activated(kind, z - 1e-6)) / 2e-6;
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

int main(int, char** arguments) {
  const auto channels = [] { return one_of({1, 3, 8, 13, 16, 24, 32, 50, 64, 70}); };
  for (number = 0; number < std::atoi(arguments[1]); ++number) {
    const auto any_axis = [] { return some_axis(pick(1, 4), pick(1, 3), 2, 12); };
    const auto winograds = [] { return some_axis(3, 1, 3, 14); };
    const auto plain = [] { return some_axis(1, 1, 0, 12); };
    const auto kept = [](Index length) { return Axis{length, length, 3, 1, 1}; };
    const auto pooled = [](Index size) { return some_axis(size, pick(1, 3), size - 1, 12); };
    const Index images = pick(1, 6), own = channels();
    check_convolution({{images, own, any_axis(), any_axis()}, channels()}, false);
    check_convolution({{images, own, winograds(), winograds()}, channels()}, false);
    check_convolution({{images, own, plain(), plain()}, channels()}, false);
    check_convolution({{images, own, any_axis(), any_axis()}, own}, true);
    check_convolution({{images, own, kept(pick(1, 12)), kept(pick(1, 12))}, own}, true);
    check_pooling({images, own, pooled(one_of({1, 2, 3, 7})), pooled(one_of({1, 2, 3, 7}))});
    check_batch_norm({pick(1, 600), own}, number % 6, pick(0, 1), pick(0, 1));
  }
  // A filter too wide to be kept transformed, a product too deep for one step, gathered patches.
  check_convolution({{4, 263, {7, 7, 3, 1, 1}, {8, 8, 3, 1, 1}}, 277}, false);
  check_convolution({{2, 531, {3, 3, 1, 1, 0}, {3, 3, 1, 1, 0}}, 519}, false);
  check_convolution({{2, 512, {3, 3, 1, 1, 0}, {3, 3, 1, 1, 0}}, 70}, false);
  std::printf("%d cases agree in vectors of %d.\n", number, LANES);
}
