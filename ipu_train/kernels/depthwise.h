// Depthwise convolutions, with one filter for each channel.
//
// x, dx: [images, height, width, channels]   filter, dfilter: [taps, channels]
// y, dy: [images, out height, out width, channels]   bias: [channels], or null
#pragma once

#include "depthwise_planes.h"
#include "depthwise_rows.h"

namespace depthwise {

inline void forward(const Window& window, const Element* x, const float* filter, const float* bias,
                    Element* y, const Resources& resources) {
  if (Planes<5>::suit(window)) return Planes<5>::forward(window, x, filter, bias, y, resources);
  if (Planes<7>::suit(window)) return Planes<7>::forward(window, x, filter, bias, y, resources);
  if (const auto rows = Rows::of(window, resources))
    return resources.share_out(rows->count(), [&](Index, Index begin, Index end) {
      rows->forward(begin, end, x, filter, bias, y);
    });
  const Walk walk(window, Walk::kOutputs);
  const Index channels = window.channels;
  const Index size = window.images * window.out_pixels() * channels;
  resources.share_out(walk.rows(), [&](Index, Index begin, Index end) {
    walk.over(begin, end, x, [=](Index pixel, Links links) INLINED {
      for_each_group(channels, [=](Index c, auto group, auto span) INLINED {
        constexpr int kVectors = decltype(group)::value;
        Vector sums[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v)
          sums[v] = bias ? load(bias + c + v * kLanes, span) : Vector{};
        for (const Link& link : links) {
          const Element* values = x + (links.origin * channels + c) + link.offset;
          const float* weights = filter + c + link.weights;
          UNROLL for (int v = 0; v < kVectors; ++v)
            sums[v] += load(values + v * kLanes, span) * load(weights + v * kLanes, span);
        }
        UNROLL for (int v = 0; v < kVectors; ++v) {
          fetch_ahead(y, pixel * channels + c + v * kLanes, size);
          store(y + pixel * channels + c + v * kLanes, sums[v], span);
        }
      });
    });
  });
}

// Writes these rows of `dx`, and adds their share of `dfilter` to `sums`, whose rows are
// whole vectors.
inline void backward_rows(const Window& window, const Walk& walk, Index begin, Index end,
                          const Element* x, const float* filter, const Element* dy, Element* dx,
                          float* sums) {
  const Index channels = window.channels, stride = round_up(channels, kLanes);
  const Index size = window.images * window.pixels() * channels;
  walk.over(begin, end, dy, [=](Index pixel, Links links) INLINED {
    for_each_group(channels, [=](Index c, auto group, auto span) INLINED {
      constexpr int kVectors = decltype(group)::value;
      const Index at = pixel * channels + c;
      Vector values[kVectors], results[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        fetch_ahead(x, at + v * kLanes, size);
        fetch_ahead(dx, at + v * kLanes, size);
        values[v] = load(x + at + v * kLanes, span), results[v] = Vector{};
      }
      for (const Link link : links) {
        const float* own = filter + c + link.weights;
        const Element* upstreams = dy + (links.origin * channels + c) + link.offset;
        float* gradients = sums + link.tap * stride + c;
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vector upstream = load(upstreams + v * kLanes, span);
          results[v] += upstream * load(own + v * kLanes, span);
          store(gradients + v * kLanes, load(gradients + v * kLanes) + upstream * values[v]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) store(dx + at + v * kLanes, results[v], span);
    });
  });
}

// One pass gives both gradients. `dx` may be `x` itself.
inline void backward(const Window& window, const Element* x, const float* filter,
                     const Element* dy, Element* dx, float* dfilter, const Resources& resources) {
  if (Planes<5>::suit(window))
    return Planes<5>::backward(window, x, filter, dy, dx, dfilter, resources);
  if (Planes<7>::suit(window))
    return Planes<7>::backward(window, x, filter, dy, dx, dfilter, resources);
  // The filter's gradient is summed in runs of about this many pixels, to limit its rounding.
  constexpr Index kRun = 512;
  const Walk walk(window, Walk::kInputs);
  const auto rows = Rows::of(window, resources);
  const Index channels = window.channels, weights = window.taps() * channels;
  const Index parts = resources.parts(walk.rows()), step = ceil_div(kRun, window.across.length);
  const Index stride = round_up(channels, kLanes);
  const SharedSum total(dfilter, weights, parts, resources);
  const Scratch runs(window.taps() * stride, parts, resources);
  resources.share_out(walk.rows(), [&](Index part, Index begin, Index end) {
    float* const run = runs.of(part);
    clear(total.of(part), weights);
    for (Index first = begin; first < end; first += step) {
      const Index stop = std::min(first + step, end);
      clear(run, window.taps() * stride);
      if (rows) rows->backward(first, stop, x, filter, dy, dx, run);
      else backward_rows(window, walk, first, stop, x, filter, dy, dx, run);
      for (Index tap = 0; tap < window.taps(); ++tap)
        add(total.of(part) + tap * channels, run + tap * stride, channels);
    }
  });
  total.finish();
}

}  // namespace depthwise
