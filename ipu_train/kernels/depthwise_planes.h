// Large depthwise windows with a stride of 1. One vector of channels of one image is gathered into
// a plane with its padding, where a few neighbouring pixels share each load. `depthwise.h` gives
// the shapes.
#pragma once

#include "window.h"

namespace depthwise {

// For windows that are `kSize` wide.
template <int kSize>
class Planes {
 public:
  static bool suit(const Window& window) {
    return window.across.size == kSize && window.down.stride * window.across.stride == 1;
  }

  static void forward(const Window& window, const Element* x, const float* filter,
                      const float* bias, Element* y, const Resources& resources) {
    const Planes planes(window, resources);
    resources.share_out(window.images, [&](Index part, Index begin, Index end) {
      for (Index image = begin; image < end; ++image)
        for_each_vector(window.channels, [&](Index c, auto span) INLINED {
          const Part lanes = as_part(span);
          planes.gather_source(part, image, x + c, lanes);
          planes.convolve(part, image, filter + c, window.channels, bias ? bias + c : bias, y + c,
                          lanes);
        });
    });
  }

  // `dx` may be `x` itself.
  static void backward(const Window& window, const Element* x, const float* filter,
                       const Element* dy, Element* dx, float* dfilter, const Resources& resources) {
    const Index channels = window.channels, weights = window.taps() * channels;
    const Index last = weights - channels;
    // The reversed filter takes `dy` to `dx`.
    const auto reversed = [](const Axis& axis) {
      return Axis{axis.outputs, axis.length, axis.size, 1, axis.size - 1 - axis.before};
    };
    const Planes planes({window.images, channels, reversed(window.down), reversed(window.across)},
                        resources);
    const SharedSum total(dfilter, weights, resources.parts(window.images), resources);
    resources.share_out(window.images, [&](Index part, Index begin, Index end) {
      clear(total.of(part), weights);
      for (Index image = begin; image < end; ++image)
        for_each_vector(channels, [&](Index c, auto span) INLINED {
          const Part lanes = as_part(span);
          planes.gather_source(part, image, dy + c, lanes);
          planes.correlate(part, image, x + c, total.of(part) + last + c, -channels, lanes);
          planes.convolve(part, image, filter + last + c, -channels, nullptr, dx + c, lanes);
        });
    });
    total.finish();
  }

 private:
  // Pixels of a row that are computed together.
  static constexpr int kPixels = 8;

  Planes(const Window& window, const Resources& resources)
      : window_(window),
        width_(round_up(window.across.outputs, kPixels)),
        source_row_((width_ + kSize - 1) * kLanes),
        source_floats_(window.down.length * source_row_),
        scratch_(source_floats_ + (window.down.outputs * width_ + window.taps()) * kLanes,
                 resources.parts(window.images), resources) {
    for (Index part = 0; part < resources.parts(window.images); ++part)
      clear(scratch_.of(part), source_floats_ + window.down.outputs * width_ * kLanes);
  }

  // The padding at the sides stays zero, and that above and below is skipped.
  OUTLINE void gather_source(Index part, Index image, const Element* images, Part lanes) const {
    const Index channels = window_.channels, length = window_.across.length;
    const Index before = window_.across.before, end = std::min(length, width_ + kSize - 1 - before);
    for (Index row = 0; row < window_.down.length; ++row) {
      const Element* const source = images + (image * window_.pixels() + row * length) * channels;
      float* const target = scratch_.of(part) + row * source_row_;
      for (Index i = std::max<Index>(-before, 0); i < end; ++i)
        store(target + (before + i) * kLanes, load(source + i * channels, lanes));
    }
  }

  // The taps are `apart` floats from each other.
  OUTLINE void convolve(Index part, Index image, const float* filter, Index apart,
                        const float* bias, Element* images, Part lanes) const {
    const Axis down = window_.down;
    const Index channels = window_.channels, length = window_.across.outputs, stride = source_row_;
    float* const plane = scratch_.of(part);
    float* const weights = plane + source_floats_ + down.outputs * width_ * kLanes;
    for (Index tap = 0; tap < window_.taps(); ++tap)
      store(weights + tap * kLanes, load(filter + tap * apart, lanes));
    const Vector start = bias ? load(bias, lanes) : Vector{};
    for (Index row = 0; row < down.outputs; ++row)
      for (Index left = 0; left < length; left += kPixels) {
        Element* const target = images + ((image * down.outputs + row) * length + left) * channels;
        Vector sums[kPixels];
        UNROLL for (int n = 0; n < kPixels; ++n) {
          sums[n] = start;
          __builtin_prefetch(target + (length + n) * channels, 1);
        }
        for (Index i = down.first_tap(row), end = down.end_tap(row); i < end; ++i) {
          const float* const source = plane + (down.start(row) + i) * stride + left * kLanes;
          UNROLL for (int j = 0; j < kSize; ++j)
            UNROLL for (int n = 0; n < kPixels; ++n)
              sums[n] += load(source + (n + j) * kLanes) * load(weights + (i * kSize + j) * kLanes);
        }
        UNROLL for (int n = 0; n < kPixels; ++n)
          if (left + n < length) store(target + n * channels, sums[n], lanes);
      }
  }

  // Adds to each tap of `sums` the products of `images`, which have the outputs' shape, with what
  // that tap sees of the source.
  OUTLINE void correlate(Index part, Index image, const Element* images, float* sums, Index apart,
                         Part lanes) const {
    const Axis down = window_.down;
    const Index channels = window_.channels, length = window_.across.outputs, width = width_;
    float *const plane = scratch_.of(part), *const own = plane + source_floats_;
    for (Index row = 0; row < down.outputs; ++row)
      for (Index i = 0; i < length; ++i)
        store(own + (row * width + i) * kLanes,
              load(images + ((image * down.outputs + row) * length + i) * channels, lanes));
    for (Index i = 0; i < down.size; ++i) {
      Vector taps[kSize] = {};
      const Index end = std::min(down.outputs, down.length + down.before - i);
      for (Index row = std::max<Index>(down.before - i, 0); row < end; ++row)
        for (Index left = 0; left < width; left += kPixels) {
          const float* const source = plane + (down.start(row) + i) * source_row_ + left * kLanes;
          const float* const pixels = own + (row * width + left) * kLanes;
          UNROLL for (int n = 0; n < kPixels; ++n)
            UNROLL for (int j = 0; j < kSize; ++j)
              taps[j] += load(pixels + n * kLanes) * load(source + (n + j) * kLanes);
        }
      UNROLL for (int j = 0; j < kSize; ++j) {
        float* const sum = sums + (i * kSize + j) * apart;
        store(sum, load(sum, lanes) + taps[j], lanes);
      }
    }
  }

  Window window_;
  // Outputs in a row, in whole blocks; and floats in a row of the source's plane, and in all of it.
  Index width_, source_row_, source_floats_;
  Scratch scratch_;
};

}  // namespace depthwise
