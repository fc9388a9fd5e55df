// Grouped convolutions. A few groups at a time are gathered and run as one plain convolution, whose
// filter is zero between the groups, so that narrow groups fill the vectors too.
//
// filter, dfilter: [taps, inputs of one group, outputs]. `direct.h` gives the other shapes.
#pragma once

#include "convolution.h"
#include "depthwise.h"

namespace grouped {

// In bfloat16, a group's few channels would not average out the rounding of Winograd's method.
constexpr auto kForward = kPerWord > 1 ? direct::forward : convolution::forward;
constexpr auto kBackward = kPerWord > 1 ? direct::backward : convolution::backward;

// `count` neighbouring groups as one convolution, with room for its arrays.
class Bundle {
 public:
  Bundle(const Convolution& whole, Index groups, Filter::Direction direction,
         const Resources& resources)
      : whole_(whole),
        inputs_(whole.channels / groups),
        outputs_(whole.outputs / groups),
        count(count_for(groups, outputs_)),
        conv{{whole.images, count * inputs_, whole.down, whole.across}, count * outputs_},
        x(elements(conv.pixels() * conv.channels, resources)),
        y(elements(conv.out_pixels() * conv.outputs, resources)),
        weights(resources.scratch(conv.patch() * conv.outputs)),
        filter(conv.filter_shape(), direction,
               resources.scratch(Filter(conv.filter_shape(), direction, nullptr).floats())) {}

  // Each of these calls `move(place in the bundle, place in the whole array, length)`, for the
  // bundle that starts at group `first`.
  template <class Move>
  void over_inputs(Index first, Move move) const {
    for (Index pixel = 0; pixel < conv.images * conv.pixels(); ++pixel)
      move(pixel * conv.channels, pixel * whole_.channels + first * inputs_, conv.channels);
  }
  template <class Move>
  void over_outputs(Index first, Move move) const {
    for (Index pixel = 0; pixel < conv.images * conv.out_pixels(); ++pixel)
      move(pixel * conv.outputs, pixel * whole_.outputs + first * outputs_, conv.outputs);
  }
  template <class Move>
  void over_weights(Index first, Move move) const {
    for (Index row = 0; row < conv.patch(); ++row) {
      const Index tap = row / conv.channels, group = row % conv.channels / inputs_;
      const Index source = (tap * inputs_ + row % inputs_) * whole_.outputs;
      move(row * conv.outputs + group * outputs_, source + (first + group) * outputs_, outputs_);
    }
  }

  void read(Index first, const Element* images, const float* all_weights) const {
    over_inputs(first, [&](Index own, Index at, Index n) { copy(x + own, images + at, n); });
    clear(weights, conv.patch() * conv.outputs);
    over_weights(first,
                 [&](Index own, Index at, Index n) { copy(weights + own, all_weights + at, n); });
    filter.fill(weights);
  }

 private:
  static Index count_for(Index groups, Index outputs) {
    Index count = std::clamp<Index>(2 * kLanes / outputs, 1, groups);
    while (groups % count) --count;
    return count;
  }

  Element* elements(Index per_image, const Resources& resources) const {
    return reinterpret_cast<Element*>(resources.scratch(conv.images * per_image));
  }

  const Convolution whole_;
  // Of one group.
  const Index inputs_, outputs_;

 public:
  const Index count;
  const Convolution conv;
  Element *const x, *const y;
  float* const weights;
  const Filter filter;
};

inline bool is_depthwise(const Convolution& conv, Index groups) {
  return groups == conv.channels && groups == conv.outputs;
}

inline void forward(const Convolution& conv, Index groups, const Element* x, const float* filter,
                    const float* bias, Element* y, const Resources& resources) {
  if (is_depthwise(conv, groups)) return depthwise::forward(conv, x, filter, bias, y, resources);
  const Bundle bundle(conv, groups, Filter::kForward, resources);
  Recycling recycling(resources);
  for (Index first = 0; first < groups; first += bundle.count) {
    bundle.read(first, x, filter);
    const float* own_bias = bias ? bias + first * conv.outputs / groups : bias;
    kForward(bundle.conv, bundle.x, bundle.filter, own_bias, bundle.y, recycling.again());
    bundle.over_outputs(first,
                        [&](Index own, Index at, Index n) { copy(y + at, bundle.y + own, n); });
  }
}

// `dx` may be `x` itself.
inline void backward(const Convolution& conv, Index groups, const Element* x, const float* filter,
                     const Element* dy, Element* dx, float* dfilter, const Resources& resources) {
  if (is_depthwise(conv, groups))
    return depthwise::backward(conv, x, filter, dy, dx, dfilter, resources);
  const Bundle bundle(conv, groups, Filter::kBackward, resources);
  const auto own_dx = reinterpret_cast<Element*>(
      resources.scratch(conv.images * conv.pixels() * bundle.conv.channels));
  Recycling recycling(resources);
  for (Index first = 0; first < groups; first += bundle.count) {
    bundle.read(first, x, filter);
    bundle.over_outputs(first,
                        [&](Index own, Index at, Index n) { copy(bundle.y + own, dy + at, n); });
    kBackward(bundle.conv, bundle.x, bundle.filter, bundle.y, own_dx, bundle.weights,
              recycling.again());
    bundle.over_inputs(first,
                       [&](Index own, Index at, Index n) { copy(dx + at, own_dx + own, n); });
    bundle.over_weights(
        first, [&](Index own, Index at, Index n) { copy(dfilter + at, bundle.weights + own, n); });
  }
}

}  // namespace grouped
