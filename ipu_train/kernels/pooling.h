// Max and average pooling.
//
// x, dx: [images, height, width, channels]   y, dy: [images, out height, out width, channels]
// winners: [images, out height, out width, channels rounded up to whole cache lines]
#pragma once

#include <limits>

#include "window.h"

namespace pooling {

// The tap that had the maximum, or this if the padding had it.
using Winner = std::uint8_t;
constexpr Index kPadding = std::numeric_limits<Winner>::max();
using Winners = Winner __attribute__((vector_size(LANES)));

inline Index winners_per_pixel(const Window& window) { return round_up(window.channels, kLine); }

// The first of equal values wins, and so does a NaN. Padding counts only if it is made of zeros.
inline void maximum(const Window& window, bool pads_with_zeros, const Element* x, Element* y,
                    Winner* winners, const Resources& resources) {
  const Walk walk(window, Walk::kOutputs);
  const Index channels = window.channels, stride = winners_per_pixel(window), taps = window.taps();
  resources.share_out(walk.rows(), [&](Index, Index begin, Index end) {
    walk.over(begin, end, x, [=](Index pixel, Links links) INLINED {
      const bool sees_zero = pads_with_zeros && links.count < taps;
      const Vector least = splat(sees_zero ? 0 : -std::numeric_limits<float>::infinity());
      for_each_group(channels, [=](Index c, auto group, auto span) INLINED {
        constexpr int kVectors = decltype(group)::value;
        Vector best[kVectors];
        Bits winner[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) best[v] = least, winner[v] = Bits{} + kPadding;
        for (const Link& link : links) {
          const Element* values = x + (links.origin * channels + c) + link.offset;
          const Bits tap = Bits{} + std::uint32_t(link.tap);
          UNROLL for (int v = 0; v < kVectors; ++v) {
            const Vector value = load(values + v * kLanes, span);
            winner[v] = value > best[v] ? tap : winner[v];
            best[v] = value > best[v] ? value : best[v];
            best[v] = value != value ? value : best[v];
          }
        }
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Index at = c + v * kLanes;
          store(y + pixel * channels + at, best[v], span);
          const Winners narrow = __builtin_convertvector(winner[v], Winners);
          store_bits(winners + pixel * stride + at, narrow, Whole{});
        }
      });
    });
  });
}

// Gives each input the sum of `share(output, tap, channel, upstream)` over the outputs above it.
template <class Share>
INLINE void hand_back(const Window& window, const Element* dy, Element* dx,
                      const Resources& resources, Share share) {
  const Walk walk(window, Walk::kInputs);
  const Index channels = window.channels, size = window.images * window.pixels() * channels;
  resources.share_out(walk.rows(), [&](Index, Index begin, Index end) {
    walk.over(begin, end, dy, [=](Index pixel, Links links) INLINED {
      for_each_group(channels, [=](Index c, auto group, auto span) INLINED {
        constexpr int kVectors = decltype(group)::value;
        Vector sums[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = Vector{};
        for (const Link& link : links)
          UNROLL for (int v = 0; v < kVectors; ++v) {
            const Index output = links.origin + link.pixel, at = c + v * kLanes;
            sums[v] += share(output, link.tap, at, load(dy + output * channels + at, span));
          }
        UNROLL for (int v = 0; v < kVectors; ++v) {
          fetch_ahead(dx, pixel * channels + c + v * kLanes, size);
          store(dx + pixel * channels + c + v * kLanes, sums[v], span);
        }
      });
    });
  });
}

inline void maximum_backward(const Window& window, const Winner* winners, const Element* dy,
                             Element* dx, const Resources& resources) {
  const Index stride = winners_per_pixel(window);
  const auto share = [=](Index output, Index tap, Index c, Vector upstream) INLINED {
    const Winner* own = winners + output * stride + c;
    Bits winner;
    UNROLL for (int i = 0; i < kLanes; ++i) winner[i] = own[i];
    return winner == std::uint32_t(tap) ? upstream : Vector{};
  };
  hand_back(window, dy, dx, resources, share);
}

// Padding does not count.
inline void average(const Window& window, const Element* x, Element* y,
                    const Resources& resources) {
  // A large window is summed in runs of pixels, which stay in the cache and limit the rounding.
  constexpr Index kRun = 32;
  const Walk walk(window, Walk::kOutputs);
  const Index channels = window.channels;
  const Scratch totals(channels, resources.parts(walk.rows()), resources);
  resources.share_out(walk.rows(), [&](Index part, Index begin, Index end) {
    float* const total = totals.of(part);
    walk.over(begin, end, x, [=](Index pixel, Links links) INLINED {
      const float weight = 1.f / links.count;
      for (Index first = 0; first < links.count; first += kRun) {
        const Links run{links.origin, links.first + first, std::min(kRun, links.count - first)};
        for_each_vector(channels, [=](Index c, auto span) INLINED {
          Vector sum{};
          for (const Link& link : run)
            sum += load(x + run.origin * channels + c + link.offset, span);
          if (first) sum += load(total + c);
          if (first + kRun < links.count) store(total + c, sum);
          else store(y + pixel * channels + c, sum * weight, span);
        });
      }
    });
  });
}

inline void average_backward(const Window& window, const Element* dy, Element* dx,
                             const Resources& resources) {
  float* const weights = resources.scratch(window.images * window.out_pixels());
  const auto covered = [](Axis axis, Index i) { return axis.end_tap(i) - axis.first_tap(i); };
  float* next = weights;
  for (Index image = 0; image < window.images; ++image)
    for (Index i = 0; i < window.down.outputs; ++i)
      for (Index j = 0; j < window.across.outputs; ++j)
        *next++ = 1.f / (covered(window.down, i) * covered(window.across, j));
  hand_back(window, dy, dx, resources, [=](Index output, Index, Index, Vector upstream) INLINED {
    return upstream * weights[output];
  });
}

}  // namespace pooling
