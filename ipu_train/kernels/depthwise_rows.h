// The commonest depthwise window, a row of pixels at a time: 3x3, stride 1, and padded by one.
// For one vector of channels the window slides along the row, so the weights or their gradients
// stay in registers. `depthwise.h` gives the shapes.
#pragma once

#include <array>
#include <optional>

#include "window.h"

namespace depthwise {

class Rows {
 public:
  // Nothing for any other window.
  static std::optional<Rows> of(const Window& window, const Resources& resources) {
    for (const Axis& axis : {window.down, window.across})
      if (axis.size != 3 || axis.stride != 1 || axis.before != 1 || axis.outputs != axis.length)
        return std::nullopt;
    return Rows(window, resources);
  }

  // Of all images together.
  Index count() const { return count_; }

  void forward(Index begin, Index end, const Element* x, const float* filter, const float* bias,
               Element* y) const {
    for (Index row = begin; row < end; ++row) convolve<false>(row, x, filter, bias, y);
  }

  // As `backward_rows` in `depthwise.h`. A row of `x` is used up before that of `dx` is written.
  void backward(Index begin, Index end, const Element* x, const float* filter, const Element* dy,
                Element* dx, float* sums) const {
    for (Index row = begin; row < end; ++row) {
      add_filter_gradient(row, x, dy, sums);
      convolve<true>(row, dy, filter, nullptr, dx);
    }
  }

 private:
  Rows(const Window& window, const Resources& resources)
      : height_(window.down.length),
        count_(window.images * height_),
        channels_(window.channels),
        length_(window.across.length * channels_),
        zeros_(reinterpret_cast<Element*>(resources.scratch(length_))) {
    clear(zeros_, length_);
  }

  // The rows above, at and below this one.
  std::array<const Element*, 3> around(const Element* images, Index row) const {
    const Element* const level = images + row * length_;
    const Index y = row % height_;
    return {y ? level - length_ : zeros_, level, y + 1 < height_ ? level + length_ : zeros_};
  }

  const Element* row_or_last(const Element* images, Index row) const {
    return images + std::min(row, count_ - 1) * length_;
  }

  // The CPU does not foresee our order, so each whole vector fetches as much of a later row.
  static INLINE void fetch(const Element*& next, Whole) {
    __builtin_prefetch(next, 0, 2);
    next += kLanes;
  }
  static INLINE void fetch(const Element*&, Part) {}

  // The reversed filter takes `dy` to `dx`.
  template <bool kIsReversed>
  OUTLINE void convolve(Index row, const Element* source, const float* filter, const float* bias,
                        Element* target) const {
    const Index channels = channels_, length = length_;
    const auto sources = around(source, row);
    const Element* next_source = row_or_last(source, row + 2);
    const Element* next_target = row_or_last(target, row + 1);
    Element* const own = target + row * length;
    for_each_vector(channels, [&](Index c, auto span) INLINED {
      Vector weights[9];
      UNROLL for (int i = 0; i < 9; ++i)
        weights[i] = load(filter + (kIsReversed ? 8 - i : i) * channels + c, span);
      const Vector start = bias ? load(bias + c, span) : Vector{};
      // The sums of the three pixels that a column belongs to.
      Vector left = start, here = start;
      for (Index at = c; at < length; at += channels) {
        fetch(next_source, span), fetch(next_target, span);
        Vector right = start;
        UNROLL for (int i = 0; i < 3; ++i) {
          const Vector value = load(sources[i] + at, span);
          left += value * weights[3 * i + 2];
          here += value * weights[3 * i + 1];
          right += value * weights[3 * i];
        }
        if (at > c) store(own + (at - channels), left, span);
        left = here, here = right;
      }
      store(own + (length - channels + c), left, span);
    });
  }

  OUTLINE void add_filter_gradient(Index row, const Element* x, const Element* dy,
                                   float* sums) const {
    const Index channels = channels_, length = length_;
    const auto upstreams = around(dy, row);
    const Element *const own = x + row * length, *next = row_or_last(x, row + 1);
    for_each_vector(channels, [&](Index c, auto span) INLINED {
      Vector taps[9] = {}, left{}, here = load(own + c, span);
      const auto add_column = [&](Index at, Vector right) INLINED {
        fetch(next, span);
        UNROLL for (int i = 0; i < 3; ++i) {
          const Vector upstream = load(upstreams[2 - i] + at, span);
          taps[3 * i] += upstream * left;
          taps[3 * i + 1] += upstream * here;
          taps[3 * i + 2] += upstream * right;
        }
        left = here, here = right;
      };
      for (Index at = c + channels; at < length; at += channels)
        add_column(at - channels, load(own + at, span));
      add_column(length - channels + c, Vector{});
      UNROLL for (int i = 0; i < 9; ++i) {
        float* const sum = sums + i * round_up(channels, kLanes) + c;
        store(sum, load(sum) + taps[i]);
      }
    });
  }

  // `length_` is the number of values in a row.
  Index height_, count_, channels_, length_;
  Element* zeros_;
};

}  // namespace depthwise
