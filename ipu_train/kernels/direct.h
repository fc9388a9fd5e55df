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

// Products are split at this depth in words, so that a panel of the filter stays in the cache.
constexpr Index kDepth = kLanes == 16 ? 512 : 256;
// A filter of up to this many words is still there from the block before.
constexpr Index kCachedFilter = 32768;
// A larger one is fetched again for each block of this many pixels.
constexpr Index kBlockPixels = 216;
// A filter's gradient is computed this many rows at a time, whose patches stay in the cache.
constexpr Index kSlice = 240;

// Calls `visit(place in the patches, offset in the images, count)` for each run of a patch that
// lies inside its image, after `padded(patch)` if some of the patch does not.
template <class T, class Visit, class Padded>
INLINE void for_each_run(const Convolution& conv, Strided<T> patches, Index first, Index count,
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

// These pixels' patches, as factors that fill whole words.
inline View<Word> patches_of(const Convolution& conv, const Element* x, Index first, Index count,
                             Strided<Word> spare) {
  const Index patch = conv.patch();
  if (conv.is_pointwise()) return along_rows<Element>({x + first * patch, patch}, count, patch, spare);
  const Strided<Factor> patches = factors_of(spare);
  for (Index i = 0; patch % kPerWord && i < count; ++i) clear(patches.at(i, patch), 1);
  for_each_run(
      conv, patches, first, count,
      [x](Factor* run, Index offset, Index length) INLINED { copy(run, x + offset, length); },
      [patch](Factor* row) { clear(row, patch); });
  return spare;
}

// `depth` rows of words of a filter, from `first` on.
struct FilterRows {
  const Packed<Word>& all;
  Index first, depth;
};

// With a small filter, writing `c` takes longer than computing it. So it is written in the order of
// memory, a few rows at a time, while the next rows are fetched.
template <class T>
void multiply_by_small_filter(Strided<T> c, View<float> start, View<Word> a, Index count,
                              FilterRows b, Upcoming& later) {
  constexpr Index kRows = 2 * kBlockRows;
  const Index columns = b.all.columns;
  for (Index i = 0; i < count; i += kRows) {
    const Index rows = std::min(kRows, count - i), next_rows = std::min(kRows, count - i - rows);
    Upcoming upcoming(&later);
    if (next_rows) upcoming.add(c.at(i + rows), (next_rows - 1) * c.row_stride + columns);
    for (Index j = 0; j < columns; j += kPanel)
      multiply_panel({c.from(i, j), start.from(i, j), a.from(i, 0), b.all.panel(b.first, j), rows,
                      std::min(kPanel, columns - j), b.depth}, upcoming);
  }
}

// c [count, columns] = start + a b. The unfinished sums of a panel wait in `partial`.
template <class T>
void multiply_by_filter(Strided<T> c, View<float> start, View<Word> a, Index count, FilterRows b,
                        Matrix partial, Upcoming& later) {
  const Index columns = b.all.columns, depth = b.depth;
  const bool is_cached = b.all.size() <= kCachedFilter;
  if (is_cached && columns > kPanel && depth <= kDepth)
    return multiply_by_small_filter(c, start, a, count, b, later);
  const Index step = even_block(depth, kDepth, 1);
  for (Index j = 0; j < columns; j += kPanel)
    for (Index k = 0; k < depth; k += step) {
      const bool is_last = k + step >= depth;
      Upcoming upcoming(&later);
      const Index next_k = is_last ? 0 : k + step, next_j = is_last ? j + kPanel : j;
      if (next_j < columns && !is_cached) {
        const View<Word> next = b.all.panel(b.first + next_k, next_j);
        upcoming.add(next.data, std::min(step, depth - next_k) * next.row_stride);
      }
      multiply_panel({is_last ? Target(c.from(0, j)) : Target(partial),
                      k ? partial : start.from(0, j), a.from(0, k), b.all.panel(b.first + k, j),
                      count, std::min(kPanel, columns - j), std::min(step, depth - k)}, upcoming);
    }
}

// For each part, a block of patches and one of outputs, and room to gather a part of each.
struct Blocks {
  Index pixels, patch_stride, output_stride;
  Scratch memory;

  Blocks(const Convolution& conv, Index all_pixels, Index parts, const Resources& resources)
      : pixels(even_block(ceil_div(all_pixels, parts), kBlockPixels, 24)),
        patch_stride(conv.is_pointwise() && are_words<Element>(conv.channels)
                         ? 0
                         : spread(conv.patch())),
        output_stride(are_words<Element>(conv.outputs) ? 0 : spread(words(conv.outputs))),
        memory(pixels * (patch_stride + output_stride + kPanel + kSlice), parts, resources) {}

  // The patches' gradients are floats, in the same place.
  template <class T = Word>
  Strided<T> patches(Index part) const {
    return {as<T>(memory.of(part)), patch_stride};
  }
  Strided<Word> outputs(Index part) const { return {patches(part).at(pixels), output_stride}; }
  // It holds partial sums, or a panel of the outputs' gradient.
  template <class T = Word>
  Strided<T> panel(Index part) const {
    return {as<T>(outputs(part).at(pixels)), kPanel};
  }
  Strided<Word> slice(Index part) const { return {panel(part).at(pixels), kSlice}; }
};

inline void forward(const Convolution& conv, const Element* x, const Filter& filter,
                    const float* bias, Element* y, const Resources& resources) {
  const Index pixels = conv.images * conv.out_pixels(), outputs = conv.outputs;
  const Blocks blocks(conv, pixels, resources.parts(pixels), resources);
  resources.share_out(pixels, [&](Index part, Index begin, Index end) {
    for (Index first = begin; first < end; first += blocks.pixels) {
      const Index count = std::min(blocks.pixels, end - first);
      const View<Word> patches = patches_of(conv, x, first, count, blocks.patches(part));
      Upcoming later;
      const Index next = first + count, next_count = std::min(count, end - next);
      if (conv.is_pointwise()) later.add(x + next * conv.channels, next_count * conv.channels);
      multiply_by_filter<Element>({y + first * outputs, outputs}, {bias, 0}, patches, count,
                                  {filter.taps, 0, filter.taps.rows}, blocks.panel<float>(part),
                                  later);
    }
  });
}

// sums [patch, outputs] = start + patches' [patch, count] upstream [count, outputs].
inline void add_filter_gradient(const Convolution& conv, Matrix sums, View<float> start,
                                View<Word> patches, View<Word> upstream, Index count,
                                Strided<Word> panel, Strided<Word> slice, Upcoming& later) {
  // Rows are gathered if their words must run the other way, or if they are so far apart that they
  // would evict each other from the cache, and a panel's also if they are not whole vectors.
  const Index apart = upstream.row_stride;
  const bool gathers_panel =
      kPerWord > 1 || conv.outputs % kLanes || apart > 12 * kLine || apart == 8 * kLine;
  const bool gathers_slice =
      kPerWord > 1 || (patches.row_stride % (32 * kLine) == 0 && conv.outputs > kPanel);
  const Index step = even_block(conv.patch(), kSlice, 48);
  for (Index top = 0; top < conv.patch(); top += step) {
    const Index rows = std::min(step, conv.patch() - top);
    if (gathers_slice) down_columns(slice, factors_of(patches).from(0, top), count, rows);
    const View<Word> left = gathers_slice ? slice : patches.from(0, top);
    for (Index j = 0; j < conv.outputs; j += kPanel) {
      const Index columns = std::min(kPanel, conv.outputs - j);
      if (gathers_panel) down_columns(panel, factors_of(upstream).from(0, j), count, columns);
      multiply_panel({sums.from(top, j), start.from(top, j), left.transposed(),
                      gathers_panel ? panel : upstream.from(0, j), rows, columns, words(count)},
                     later);
    }
  }
}

// Adds the gradients of patches to that of their images, a block of pixels at a time.
//
// The sums are floats. For bfloat16 only the images that a block touches have them, and an image is
// rounded once it is complete.
class Scatter {
 public:
  // Images whose sums may be unfinished at one time.
  static Index open_images(const Convolution& conv, Index block_pixels) {
    return kIsFloat ? 0 : std::min(block_pixels / conv.out_pixels() + 2, conv.images);
  }

  Scatter(const Convolution& conv, Element* dx, float* spare, Index first_image)
      : conv_(conv),
        size_(conv.pixels() * conv.channels),
        dx_(dx),
        spare_(spare),
        first_(first_image),
        end_(first_image) {}

  void operator()(Matrix patches, Index first, Index count) {
    float* const sums = kIsFloat ? as<float>(dx_ + first_ * size_) : spare_;
    const Index origin = first_ * size_;
    for (; end_ * conv_.out_pixels() < first + count; ++end_)
      clear(sums + (end_ - first_) * size_, size_);
    for_each_run(
        conv_, patches, first, count,
        [=](float* run, Index at, Index length) INLINED { add(sums + (at - origin), run, length); },
        [](float*) {});
    const Index finished = (first + count) / conv_.out_pixels() - first_;
    if (kIsFloat || !finished) return;
    copy(dx_ + origin, sums, finished * size_);
    first_ += finished;
    if (first_ < end_) copy(sums, sums + finished * size_, size_);
  }

 private:
  const Convolution& conv_;
  const Index size_;
  Element* const dx_;
  float* const spare_;
  // The images that have sums.
  Index first_, end_;
};

// `dx` or `dfilter` may be null. Parts are whole images, since the patches of one image overlap.
inline void backward(const Convolution& conv, const Element* x, const Filter& filter,
                     const Element* dy, Element* dx, float* dfilter, const Resources& resources) {
  const Index inputs = conv.channels, outputs = conv.outputs, depth = words(outputs);
  const Index parts = resources.parts(conv.images);
  const Blocks blocks(conv, conv.images * conv.out_pixels(), parts, resources);
  const SharedSum total(dfilter, dfilter ? conv.patch() * outputs : 0, parts, resources);
  const bool scatters = dx && !conv.is_pointwise();
  const Index open_images = scatters ? Scatter::open_images(conv, blocks.pixels) : 0;
  const Scratch dx_sums(open_images * conv.pixels() * inputs, parts, resources);

  resources.share_out(conv.images, [&](Index part, Index first_image, Index end_image) {
    const Index begin = first_image * conv.out_pixels(), end = end_image * conv.out_pixels();
    const Matrix dpatches = blocks.patches<float>(part), partial = blocks.panel<float>(part);
    Scatter scatter(conv, dx, dx_sums.of(part), first_image);
    for (Index first = begin; first < end; first += blocks.pixels) {
      const Index count = std::min(blocks.pixels, end - first);
      const View<Word> upstream = along_rows<Element>({dy + first * outputs, outputs}, count,
                                                      outputs, blocks.outputs(part));
      Upcoming later;
      if (conv.is_pointwise() && dfilter) later.add(x + first * inputs, count * inputs);
      later.add(dy + (first + count) * outputs, std::min(count, end - first - count) * outputs);
      if (scatters) {
        for (Index tap = 0; tap < conv.taps(); ++tap)
          multiply_by_filter(dpatches.from(0, tap * inputs), {}, upstream, count,
                             {filter.taps, (conv.taps() - 1 - tap) * depth, depth}, partial, later);
        scatter(dpatches, first, count);
      } else if (dx) {
        multiply_by_filter<Element>({dx + first * inputs, inputs}, {}, upstream, count,
                                    {filter.taps, 0, depth}, partial, later);
      }
      if (!dfilter) continue;
      const Matrix sums{total.of(part), outputs};
      add_filter_gradient(conv, sums, first > begin ? sums : Matrix{},
                          patches_of(conv, x, first, count, blocks.patches(part)), upstream, count,
                          blocks.panel(part), blocks.slice(part), later);
    }
  });
  if (dfilter) total.finish();
}

}  // namespace direct
