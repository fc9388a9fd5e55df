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

// Where one head's tokens lie in an array.
struct Tokens {
  Index count, width, heads;

  // `head` counts through the whole batch.
  template <class T>
  Strided<T> in(T* array, Index head) const {
    return {array + (head / heads * count * heads + head % heads) * width, heads * width};
  }
  // Room for them, in rows that fill whole words.
  template <class T>
  Strided<T> room(const Resources& resources) const {
    const Index stride = round_up(width, kPerWord);
    return {as<T>(resources.scratch(count * stride)), stride};
  }
  template <class Target, class Source>
  void move(Strided<Target> target, Strided<Source> source) const {
    for (Index t = 0; t < count; ++t) copy(target.at(t), source.at(t), width);
  }
};

// One thread's buffers, and its work on one head at a time.
class Head {
 public:
  Head(Shape s, const Resources& resources)
      : shape_(s),
        step_(even_block(s.queries, kQueries, kStrip)),
        multiply_(resources.scratch(Gemm::kFloats)),
        queries_{s.queries, s.key_width, s.heads},
        keys_{s.keys, s.key_width, s.heads},
        values_{s.keys, s.value_width, s.heads},
        results_{s.queries, s.value_width, s.heads},
        query_(queries_.room<Factor>(resources)),
        key_(keys_.room<Factor>(resources)),
        value_(values_.room<Factor>(resources)),
        dy_(results_.room<Factor>(resources)),
        shares_(resources.scratch(step_)),
        y_(results_.room<float>(resources)),
        dquery_(queries_.room<float>(resources)),
        dkey_(keys_.room<float>(resources)),
        dvalue_(values_.room<float>(resources)),
        scores_(by_key<float>(resources)),
        dweights_(by_key<float>(resources)),
        weights_(kPerWord > 1 ? by_key<Factor>(resources) : same(scores_)),
        dscores_(kPerWord > 1 ? by_key<Factor>(resources) : same(dweights_)) {}

  void read(Arrays<const Element> arrays, Index head) const {
    queries_.move(query_, queries_.in(arrays.query, head));
    keys_.move(key_, keys_.in(arrays.key, head));
    values_.move(value_, values_.in(arrays.value, head));
  }

  void forward(Element* y, Index head) const {
    for (Index first = 0; first < shape_.queries; first += step_) {
      const Index rows = std::min(step_, shape_.queries - first);
      weigh(first, rows);
      multiply(y_, {}, weights_, value_, {rows, shape_.value_width, shape_.keys});
      const Strided<Element> results = results_.in(y, head).from(first, 0);
      for (Index i = 0; i < rows; ++i) scale_row(results.at(i), y_.at(i), shares_[i]);
    }
  }

  void backward(const Element* dy, Arrays<Element> gradients, Index head) const {
    const Index keys = shape_.keys, key_width = shape_.key_width, value_width = shape_.value_width;
    results_.move(dy_, results_.in(dy, head));
    for (Index first = 0; first < shape_.queries; first += step_) {
      const Index rows = std::min(step_, shape_.queries - first);
      const View<Factor> upstream = dy_.from(first, 0), query = query_.from(first, 0);
      weigh(first, rows);
      multiply(dweights_, {}, upstream, value_.transposed(), {rows, keys, value_width});
      for (Index i = 0; i < rows; ++i) through_softmax(i);
      multiply(dvalue_, first ? dvalue_ : Matrix{}, weights_.transposed(), upstream,
               {keys, value_width, rows});
      multiply(dkey_, first ? dkey_ : Matrix{}, dscores_.transposed(), query,
               {keys, key_width, rows});
      multiply(dquery_.from(first, 0), {}, dscores_, key_, {rows, key_width, keys});
    }
    queries_.move(queries_.in(gradients.query, head), dquery_);
    keys_.move(keys_.in(gradients.key, head), dkey_);
    values_.move(values_.in(gradients.value, head), dvalue_);
  }

 private:
  // A row for each query of a step, and a column for each key.
  template <class T>
  Strided<T> by_key(const Resources& resources) const {
    constexpr Index kPerFloat = sizeof(float) / sizeof(T);
    const Index floats = spread(ceil_div(shape_.keys, kPerFloat));
    return {as<T>(resources.scratch(step_ * floats)), floats * kPerFloat};
  }

  static Strided<Factor> same(Matrix floats) { return {as<Factor>(floats.data), floats.row_stride}; }

  void multiply(Matrix c, View<float> start, View<Factor> a, View<Factor> b, Extent size) const {
    multiply_(c, start, a, b, size);
  }

  // Gives these queries' weights, short of their shares, in rows that are whole vectors.
  void weigh(Index first, Index rows) const {
    const Index keys = shape_.keys, whole = round_up(keys, kLanes);
    multiply(scores_, {}, query_.from(first, 0), key_.transposed(), {rows, keys, shape_.key_width});
    for (Index i = 0; i < rows; ++i) std::fill(scores_.at(i, keys), scores_.at(i, whole), -INFINITY);
    // Each row's peak is found a turn early, so that nothing waits for it.
    float next_peak = peak(scores_.at(0), whole);
    for (Index i = 0; i < rows; ++i) {
      const float* const row = scores_.at(i);
      Factor* const weights = weights_.at(i);
      const float own_peak = next_peak, scale = shape_.scale;
      if (i + 1 < rows) next_peak = peak(scores_.at(i + 1), whole);
      Vector sums{};
      for (Index c = 0; c < whole; c += kLanes) {
        const Vector weight = power(load(row + c) - own_peak, scale);
        store(weights + c, weight);
        sums += weight;
      }
      shares_[i] = 1 / total(sums);
    }
  }

  static INLINE float peak(const float* row, Index whole) {
    Vector most = load(row);
    for (Index c = kLanes; c < whole; c += kLanes) most = larger(most, load(row + c));
    return across(most, larger);
  }

  static INLINE Vector power(Vector score, float scale) {
    if (kPerWord == 1) return activation::exponential(score * scale);
    return activation::rough_power_of_two(score * (scale * activation::kLog2E));
  }

  INLINE void scale_row(Element* target, const float* row, float factor) const {
    for_each_vector(shape_.value_width, [=](Index c, auto span) INLINED {
      store(target + c, load(row + c, span) * factor, span);
    });
  }

  // Gives a row of weights their share, and turns their gradient into that of the scores.
  void through_softmax(Index row) const {
    Factor *const weights = weights_.at(row), *const dscores = dscores_.at(row);
    const float* const dweights = dweights_.at(row);
    Vector products{}, sums{};
    for_each_vector(shape_.keys, [&](Index c, auto span) INLINED {
      products += load(weights + c) * load(dweights + c, span);
      sums += load(weights + c);
    });
    // The weights are summed again as they were rounded, so that what `dweights` share cancels.
    const float share = 1 / total(sums), mean = total(products) * share, scale = shape_.scale;
    for_each_vector(shape_.keys, [=](Index c, auto span) INLINED {
      const Vector weight = load(weights + c) * share;
      store(dscores + c, weight * (load(dweights + c, span) - mean) * scale);
      store(weights + c, weight);
    });
  }

  const Shape shape_;
  const Index step_;
  const Gemm multiply_;
  const Tokens queries_, keys_, values_, results_;
  const Strided<Factor> query_, key_, value_, dy_;
  // For each query, the factor that makes its weights add up to 1.
  float* const shares_;
  const Matrix y_, dquery_, dkey_, dvalue_, scores_, dweights_;
  // In float32, these two take the place of the two before them.
  const Strided<Factor> weights_, dscores_;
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
    head.forward(y, number);
  });
}

// Each gradient may be the same array as its input.
inline void backward(Shape shape, Arrays<const Element> inputs, const Element* dy,
                     Arrays<Element> gradients, const Resources& resources) {
  for_each_head(shape, inputs, resources, [=](const Head& head, Index number) {
    head.backward(dy, gradients, number);
  });
}

}  // namespace attention
