// Scaled dot-product attention, a head at a time. The backward pass computes the weights again, so
// memory grows with the number of tokens and not with its square.
//
// query, y: [batch, queries, heads, width]   key, value: [batch, keys, heads, width]
// A gradient has the shape of its array. `value` and `y` may have a width of their own.
#pragma once

#include <cmath>

#include "activation.h"
#include "gemm.h"

namespace attention {

struct Shape {
  Index batch, heads, queries, keys, key_width, value_width;
  float scale;
};

template <class T>
struct Arrays {
  T *query, *key, *value;
};

// Queries are taken at most this many at a time, so that their weights stay in the cache.
constexpr Index kQueries = 288;

// One head's tokens of one array, as floats.
struct Tokens {
  Matrix floats;
  Index count, width, heads;

  // `head` counts through the whole batch.
  Index offset(Index head, Index token) const {
    return ((head / heads * count + token) * heads + head % heads) * width;
  }
  void read(const Element* array, Index head) const {
    const Element* const first = array + offset(head, 0);
    for (Index t = 0; t < count; ++t) copy(floats.at(t), first + t * heads * width, width);
  }
  void write(Element* array, Index head) const {
    Element* const first = array + offset(head, 0);
    for (Index t = 0; t < count; ++t) copy(first + t * heads * width, floats.at(t), width);
  }
};

// What one thread works in.
struct Head {
  const Shape shape;
  const Index step;
  const Gemm multiply;
  // The second of each holds gradients.
  Tokens query[2], key[2], value[2], y;
  Matrix weights[2];

  Head(Shape s, const Resources& resources)
      : shape(s),
        step(even_block(s.queries, kQueries, Gemm::kStrip)),
        multiply(resources.scratch(Gemm::kFloats)) {
    const auto tokens = [&](Index count, Index width) {
      return Tokens{{resources.scratch(count * width), width}, count, width, s.heads};
    };
    for (int i = 0; i < 2; ++i) {
      query[i] = tokens(s.queries, s.key_width);
      key[i] = tokens(s.keys, s.key_width);
      value[i] = tokens(s.keys, s.value_width);
      weights[i] = {resources.scratch(step * spread(s.keys)), spread(s.keys)};
    }
    y = tokens(s.queries, s.value_width);
  }

  void read(Arrays<const Element> arrays, Index head) const {
    query[0].read(arrays.query, head), key[0].read(arrays.key, head);
    value[0].read(arrays.value, head);
  }

  // The softmax of these queries' scores, in rows that zeros fill up to whole vectors.
  void weigh(Index first, Index rows) const {
    const Index keys = shape.keys, whole = round_up(keys, kLanes);
    const float scale = shape.scale;
    multiply({weights[0], {}, query[0].floats.from(first, 0), key[0].floats.transposed(), rows,
              keys, shape.key_width});
    for (Index i = 0; i < rows; ++i)
      std::fill(weights[0].at(i, keys), weights[0].at(i, whole), -INFINITY);
    for (Index i = 0; i < rows; ++i) {
      float* const row = weights[0].at(i);
      Vector most = load(row), sums{};
      for (Index c = kLanes; c < whole; c += kLanes) most = larger(most, load(row + c));
      const float peak = across(most, larger);
      for (Index c = 0; c < whole; c += kLanes) {
        const Vector power = activation::exponential((load(row + c) - peak) * scale);
        store(row + c, power), sums += power;
      }
      const float share = 1 / total(sums);
      for (Index c = 0; c < whole; c += kLanes) store(row + c, load(row + c) * share);
    }
  }

  void forward() const {
    for (Index first = 0; first < shape.queries; first += step) {
      const Index rows = std::min(step, shape.queries - first);
      weigh(first, rows);
      multiply({y.floats.from(first, 0), {}, weights[0], value[0].floats, rows, shape.value_width,
                shape.keys});
    }
  }

  // `y` holds its gradient.
  void backward() const {
    const Index keys = shape.keys;
    for (Index first = 0; first < shape.queries; first += step) {
      const Index rows = std::min(step, shape.queries - first);
      const Matrix dy = y.floats.from(first, 0), dscores = weights[1];
      weigh(first, rows);
      multiply({dscores, {}, dy, value[0].floats.transposed(), rows, keys, shape.value_width});
      for (Index i = 0; i < rows; ++i) through_softmax(weights[0].at(i), dscores.at(i));
      const auto add_to = [&](const Tokens& sums, Matrix left, Matrix right) {
        multiply({sums.floats, first ? sums.floats : Matrix{}, left.transposed(), right, keys,
                  sums.width, rows});
      };
      add_to(value[1], weights[0], dy);
      add_to(key[1], dscores, query[0].floats.from(first, 0));
      multiply({query[1].floats.from(first, 0), {}, dscores, key[0].floats, rows, shape.key_width,
                keys});
    }
  }

  // Turns the gradient of a row of weights into that of its scores.
  void through_softmax(const float* row, float* gradient) const {
    Vector sums{};
    for_each_vector(shape.keys, [&](Index c, auto span) INLINED {
      sums += load(row + c) * load(gradient + c, span);
    });
    const float mean = total(sums), scale = shape.scale;
    for_each_vector(shape.keys, [=](Index c, auto span) INLINED {
      store(gradient + c, load(row + c) * (load(gradient + c, span) - mean) * scale);
    });
  }
};

// Calls `visit(head, its number)` once the head has read its queries, keys and values.
template <class Visit>
void for_each_head(Shape shape, Arrays<const Element> inputs, const Resources& resources,
                   Visit visit) {
  const Index count = shape.batch * shape.heads;
  std::vector<Head> heads;
  for (Index part = 0; part < resources.parts(count); ++part) heads.emplace_back(shape, resources);
  resources.share_out(count, [&](Index part, Index begin, Index end) {
    for (Index number = begin; number < end; ++number) {
      heads[part].read(inputs, number);
      visit(heads[part], number);
    }
  });
}

// The scale must be positive.
inline void forward(Shape shape, Arrays<const Element> inputs, Element* y,
                    const Resources& resources) {
  for_each_head(shape, inputs, resources, [=](const Head& head, Index number) {
    head.forward();
    head.y.write(y, number);
  });
}

// Each gradient may be the same array as its input.
inline void backward(Shape shape, Arrays<const Element> inputs, const Element* dy,
                     Arrays<Element> gradients, const Resources& resources) {
  for_each_head(shape, inputs, resources, [=](const Head& head, Index number) {
    head.y.read(dy, number);
    head.backward();
    head.query[1].write(gradients.query, number), head.key[1].write(gradients.key, number);
    head.value[1].write(gradients.value, number);
  });
}

}  // namespace attention
