// Any convolution, as a product of its patches and its filter, a block of pixels at a time.
// The patches of a 1x1 convolution are the pixels themselves, so those are not copied.
//
// x, dx: [images, height, width, inputs]   y, dy: [images, out height, out width, outputs]
// dfilter: [taps, inputs, outputs]   bias: [outputs], or null
#pragma once

#include "filter.h"
#include "window.h"

struct Convolution : Window {
  Index outputs;

  Index patch() const { return taps() * channels; }
  bool is_pointwise() const {
    const auto is_plain = [](const Axis& axis) {
      return axis.size == 1 && axis.stride == 1 && axis.outputs == axis.length;
    };
    return is_plain(down) && is_plain(across);
  }
  Filter::Shape filter_shape() const {
    return {down.size, across.size, channels, outputs, down.stride * across.stride > 1};
  }
};

namespace direct {

// Products are split at this depth, so that a panel of the filter stays in the cache.
constexpr Index kDepth = kLanes == 16 ? 512 : 256;
// A filter of up to this many floats is still there from the block before.
constexpr Index kCachedFilter = 32768;
// A larger one is fetched again for each block of this many pixels.
constexpr Index kBlockPixels = 216;
// A filter's gradient is computed this many rows at a time, whose patches stay in the cache.
constexpr Index kSlice = 240;

// Calls `visit(place in the patches, offset in the images, count)` for each run of a patch that
// lies inside its image, after `padded(patch)` if some of the patch does not.
template <class Visit, class Padded>
INLINE void for_each_run(const Convolution& conv, Matrix patches, Index first, Index count,
                         Visit visit, Padded padded) {
  const Axis down = conv.down, across = conv.across;
  const Index inputs = conv.channels, step = across.stride * inputs;
  const Index last_inside = (across.length + across.before - across.size) / across.stride;
  Index image = first / conv.out_pixels(), y = first / across.outputs % down.outputs;
  Index x = first % across.outputs;
  for (Index pixel = 0; pixel < count;) {
    const Index top = down.first_tap(y), bottom = down.end_tap(y);
    const Index left = across.first_tap(x), width = across.end_tap(x) - left;
    // The patches between the left and the right border are all alike.
    const Index end = width < across.size ? x + 1 : std::min(last_inside + 1, across.outputs);
    const Index alike = std::min(end - x, count - pixel);
    if (bottom - top < down.size || width < across.size)
      for (Index n = 0; n < alike; ++n) padded(patches.at(pixel + n));
    const Index corner = (image * down.length + down.start(y)) * across.length + across.start(x);
    for (Index i = top; width > 0 && i < bottom; ++i) {
      const Index place = (i * across.size + left) * inputs;
      const Index offset = (corner + i * across.length + left) * inputs;
      for (Index n = 0; n < alike; ++n)
        visit(patches.at(pixel + n) + place, offset + n * step, width * inputs);
    }
    pixel += alike;
    if ((x += alike) == across.outputs) x = 0, ++y;
    if (y == down.outputs) y = 0, ++image;
  }
}

// Rows of activations as floats: in place, or else converted into `spare`.
inline Operand as_floats(const float* rows, Index, Index width, Matrix) { return {rows, width}; }
inline Operand as_floats(const Bfloat16* rows, Index count, Index width, Matrix spare) {
  for (Index i = 0; i < count; ++i) copy(spare.at(i), rows + i * width, width);
  return spare;
}

// Has `fill(matrix)` write rows of activations: in place, or else by way of `spare`.
template <class Fill>
void fill_rows(float* rows, Index, Index width, Matrix, Fill fill) {
  fill(Matrix{rows, width});
}
template <class Fill>
void fill_rows(Bfloat16* rows, Index count, Index width, Matrix spare, Fill fill) {
  fill(spare);
  for (Index i = 0; i < count; ++i) copy(rows + i * width, spare.at(i), width);
}

inline Operand patches_of(const Convolution& conv, const Element* x, Index first, Index count,
                          Matrix spare) {
  const Index patch = conv.patch();
  if (conv.is_pointwise()) return as_floats(x + first * patch, count, patch, spare);
  for_each_run(
      conv, spare, first, count,
      [x](float* run, Index offset, Index length) INLINED { copy(run, x + offset, length); },
      [patch](float* row) { clear(row, patch); });
  return spare;
}

// With a small filter, writing `c` takes longer than computing it. So it is written in the order of
// memory, a few rows at a time, while the next rows are fetched.
inline void multiply_by_small_filter(Matrix c, Operand start, Operand a, Index count,
                                     const Packed<float>& b, Index first_row, Index depth,
                                     Upcoming& later) {
  constexpr Index kRows = 2 * kBlockRows;
  for (Index i = 0; i < count; i += kRows) {
    const Index rows = std::min(kRows, count - i), next_rows = std::min(kRows, count - i - rows);
    Upcoming upcoming(&later);
    if (next_rows) upcoming.add(c.at(i + rows), (next_rows - 1) * c.row_stride + b.columns);
    for (Index j = 0; j < b.columns; j += kPanel)
      multiply_panel({c.from(i, j), start.from(i, j), a.from(i, 0), b.panel(first_row, j), rows,
                      std::min(kPanel, b.columns - j), depth}, upcoming);
  }
}

// c [count, columns] = start + a [count, depth] times `depth` rows of `b` from `first_row`.
inline void multiply_by_filter(Matrix c, Operand start, Operand a, Index count,
                               const Packed<float>& b, Index first_row, Index depth,
                               Upcoming& later) {
  if (b.floats() <= kCachedFilter && b.columns > kPanel && depth <= kDepth)
    return multiply_by_small_filter(c, start, a, count, b, first_row, depth, later);
  const Index step = even_block(depth, kDepth, 1);
  for (Index j = 0; j < b.columns; j += kPanel)
    for (Index k = 0; k < depth; k += step) {
      const Matrix panel = b.panel(first_row + k, j), own = c.from(0, j);
      Upcoming upcoming(&later);
      const Index next_k = k + step < depth ? k + step : 0, next_j = next_k ? j : j + kPanel;
      if (next_j < b.columns && b.floats() > kCachedFilter) {
        const Matrix next = b.panel(first_row + next_k, next_j);
        upcoming.add(next.data, std::min(step, depth - next_k) * next.row_stride);
      }
      multiply_panel({own, k ? own : start.from(0, j), a.from(0, k), panel, count,
                      std::min(kPanel, b.columns - j), std::min(step, depth - k)}, upcoming);
    }
}

// For each part, a block of patches and one of outputs, and room to gather a part of each.
struct Blocks {
  Index pixels, patch_stride, output_stride;
  Scratch memory;

  Blocks(const Convolution& conv, Index all_pixels, Index parts, const Resources& resources)
      : pixels(even_block(ceil_div(all_pixels, parts), kBlockPixels, 24)),
        patch_stride(kIsFloat && conv.is_pointwise() ? 0 : spread(conv.patch())),
        output_stride(kIsFloat ? 0 : spread(conv.outputs)),
        memory(pixels * (patch_stride + output_stride + kPanel + kSlice), parts, resources) {}

  Matrix patches(Index part) const { return {memory.of(part), patch_stride}; }
  Matrix outputs(Index part) const { return {patches(part).at(pixels), output_stride}; }
  Matrix panel(Index part) const { return {outputs(part).at(pixels), kPanel}; }
  Matrix slice(Index part) const { return {panel(part).at(pixels), kSlice}; }
};

inline void forward(const Convolution& conv, const Element* x, const Filter& filter,
                    const float* bias, Element* y, const Resources& resources) {
  const Index pixels = conv.images * conv.out_pixels(), outputs = conv.outputs;
  const Blocks blocks(conv, pixels, resources.parts(pixels), resources);
  resources.share_out(pixels, [&](Index part, Index begin, Index end) {
    for (Index first = begin; first < end; first += blocks.pixels) {
      const Index count = std::min(blocks.pixels, end - first);
      const Operand patches = patches_of(conv, x, first, count, blocks.patches(part));
      Upcoming later;
      const Index next = first + count, next_count = std::min(count, end - next);
      if (conv.is_pointwise()) later.add(x + next * conv.channels, next_count * conv.channels);
      fill_rows(y + first * outputs, count, outputs, blocks.outputs(part), [&](Matrix results) {
        multiply_by_filter(results, {bias, 0}, patches, count, filter.taps, 0, conv.patch(), later);
      });
    }
  });
}

// sums [patch, outputs] = start + patches' [patch, count] upstream [count, outputs].
inline void add_filter_gradient(const Convolution& conv, Matrix sums, Operand start,
                                Operand patches, Operand upstream, Index count, Matrix panel,
                                Matrix slice, Upcoming& later) {
  // Rows are gathered if they are so far apart that they would evict each other from the cache,
  // and a panel's also if they are not whole vectors.
  const Index apart = upstream.row_stride;
  const bool gathers_panel = conv.outputs % kLanes || apart > 12 * kLine || apart == 8 * kLine;
  const bool gathers_slice = patches.row_stride % (32 * kLine) == 0 && conv.outputs > kPanel;
  const Index step = even_block(conv.patch(), kSlice, 48);
  for (Index top = 0; top < conv.patch(); top += step) {
    const Index rows = std::min(step, conv.patch() - top);
    for (Index i = 0; gathers_slice && i < count; ++i) copy(slice.at(i), patches.at(i, top), rows);
    const Operand left = gathers_slice ? slice : patches.from(0, top);
    for (Index j = 0; j < conv.outputs; j += kPanel) {
      const Index columns = std::min(kPanel, conv.outputs - j);
      for (Index i = 0; gathers_panel && i < count; ++i)
        for_each_vector(columns, [=](Index c, auto span) INLINED {
          store(panel.at(i, c), load(upstream.data + (i * apart + j + c), span));
        });
      multiply_panel({sums.from(top, j), start.from(top, j), left.transposed(),
                      gathers_panel ? panel : upstream.from(0, j), rows, columns, count}, later);
    }
  }
}

// `dx` or `dfilter` may be null. Parts are whole images, since the patches of one image overlap.
inline void backward(const Convolution& conv, const Element* x, const Filter& filter,
                     const Element* dy, Element* dx, float* dfilter, const Resources& resources) {
  const Index inputs = conv.channels, outputs = conv.outputs, image = conv.pixels() * inputs;
  const Index parts = resources.parts(conv.images);
  const Blocks blocks(conv, conv.images * conv.out_pixels(), parts, resources);
  const SharedSum total(dfilter, dfilter ? conv.patch() * outputs : 0, parts, resources);
  const bool scatters = dx && !conv.is_pointwise();
  float* const dx_sums =
      kIsFloat ? reinterpret_cast<float*>(dx) : resources.scratch(scatters * conv.images * image);

  resources.share_out(conv.images, [&](Index part, Index first_image, Index end_image) {
    const Index begin = first_image * conv.out_pixels(), end = end_image * conv.out_pixels();
    const Matrix spare = blocks.patches(part);
    Index cleared = first_image;
    for (Index first = begin; first < end; first += blocks.pixels) {
      const Index count = std::min(blocks.pixels, end - first);
      const Operand upstream =
          as_floats(dy + first * outputs, count, outputs, blocks.outputs(part));
      Upcoming later;
      if (conv.is_pointwise() && dfilter) later.add(x + first * inputs, count * inputs);
      later.add(dy + (first + count) * outputs, std::min(count, end - first - count) * outputs);
      if (scatters) {
        for (Index tap = 0; tap < conv.taps(); ++tap)
          multiply_by_filter(spare.from(0, tap * inputs), {}, upstream, count, filter.taps,
                             (conv.taps() - 1 - tap) * outputs, outputs, later);
        for (; cleared * conv.out_pixels() < first + count; ++cleared)
          clear(dx_sums + cleared * image, image);
        for_each_run(
            conv, spare, first, count,
            [=](float* run, Index at, Index length) INLINED { add(dx_sums + at, run, length); },
            [](float*) {});
      } else if (dx) {
        fill_rows(dx + first * inputs, count, inputs, spare, [&](Matrix results) {
          multiply_by_filter(results, {}, upstream, count, filter.taps, 0, outputs, later);
        });
      }
      if (!dfilter) continue;
      const Matrix sums{total.of(part), outputs};
      add_filter_gradient(conv, sums, first > begin ? sums : Matrix{},
                          patches_of(conv, x, first, count, spare), upstream, count,
                          blocks.panel(part), blocks.slice(part), later);
    }
    const Index offset = first_image * image;
    if (scatters && !kIsFloat)
      copy(dx + offset, dx_sums + offset, (end_image - first_image) * image);
  });
  if (dfilter) total.finish();
}

}  // namespace direct
