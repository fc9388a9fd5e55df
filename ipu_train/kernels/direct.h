// Any convolution, as a product of its patches and its filter, a block of pixels at a time.
#pragma once

#include <type_traits>

#include "matrix.h"
#include "resources.h"

// Images are channels-last, and the filter is [size, size, inputs, outputs].
struct Convolution {
  Index images, height, width, inputs;
  Index out_height, out_width, outputs;
  Index size, stride, top, left;

  Index patch() const { return size * size * inputs; }
  Index out_pixels() const { return out_height * out_width; }
  Index image_floats() const { return height * width * inputs; }
};

namespace direct {

// A small filter stays in the cache, and then the block should too. A large one is fetched again
// for each block.
inline Index block_pixels(const Convolution& conv) {
  return conv.patch() * conv.outputs <= 32768 ? 96 : 216;
}

// Calls `visit(row of patches, offset in the images, count)` for each run of a patch that lies
// inside its image, after `padded(patch, count)` if some of the patch does not.
template <class Visit, class Padded>
INLINE void for_each_run(const Convolution& conv, Matrix patches, Index first, Index count,
                         Visit visit, Padded padded) {
  const auto [_, height, width, inputs, out_height, out_width, outputs, size, stride, top, left] =
      conv;
  Index image = first / (out_height * out_width), y = first / out_width % out_height;
  Index x = first % out_width;
  for (Index pixel = 0; pixel < count; ++pixel) {
    const Index row = y * stride - top, column = x * stride - left;
    const Index first_row = std::max<Index>(-row, 0), end_row = std::min(size, height - row);
    const Index begin = std::max<Index>(-column, 0), end = std::min(size, width - column);
    if (end_row - first_row < size || end - begin < size) padded(patches.at(pixel), conv.patch());
    float* run = patches.at(pixel, (first_row * size + begin) * inputs);
    Index offset = ((image * height + row + first_row) * width + column + begin) * inputs;
    for (Index i = first_row; i < end_row; ++i, run += size * inputs, offset += width * inputs)
      visit(run, offset, (end - begin) * inputs);
    if (++x == out_width) x = 0, ++y;
    if (y == out_height) y = 0, ++image;
  }
}

template <class T>
OUTLINE void gather(const Convolution& conv, Matrix patches, const T* x, Index first, Index count) {
  const auto copy = [x](float* run, Index offset, Index length) { read(run, x + offset, length); };
  for_each_run(conv, patches, first, count, copy, clear);
}

inline void scatter(const Convolution& conv, Matrix patches, float* dx, Index first, Index count) {
  const auto sum = [dx](float* run, Index offset, Index length) { add(dx + offset, run, length); };
  for_each_run(conv, patches, first, count, sum, [](float*, Index) {});
}

// For each thread, a block of patches and one of outputs.
struct Blocks {
  Index pixels, patch_stride, output_stride;
  float* memory;

  Blocks(const Convolution& conv, Index parts, const Resources& resources)
      : pixels(block_pixels(conv)),
        patch_stride(spread(conv.patch())),
        output_stride(spread(conv.outputs)),
        memory(resources.scratch(parts * pixels * (patch_stride + output_stride))) {}

  Matrix patches(Index part) const {
    return {memory + part * pixels * (patch_stride + output_stride), patch_stride};
  }
  Matrix outputs(Index part) const { return {patches(part).at(pixels), output_stride}; }
};

template <class T>
void forward(const Convolution& conv, const T* x, float* filter, T* y, const Resources& resources) {
  const Index pixels = conv.images * conv.out_pixels(), outputs = conv.outputs;
  const Blocks blocks(conv, resources.parts(pixels), resources);
  resources.share_out(pixels, [&](Index part, Index begin, Index end) {
    const Matrix patches = blocks.patches(part), results = blocks.outputs(part);
    for (Index first = begin; first < end; first += blocks.pixels) {
      const Index count = std::min(blocks.pixels, end - first);
      gather(conv, patches, x, first, count);
      multiply(results, patches, {filter, outputs}, count, outputs, conv.patch());
      for (Index i = 0; i < count; ++i) write(y + (first + i) * outputs, results.at(i), outputs);
    }
  });
}

// `dx` may be null. Threads take whole images, since the patches of one image overlap.
template <class T>
void backward(const Convolution& conv, const T* x, const float* filter, const T* dy, T* dx,
              float* dfilter, const Resources& resources) {
  const Index patch = conv.patch(), outputs = conv.outputs, image = conv.image_floats();
  const Index parts = resources.parts(conv.images), weights = patch * outputs;
  const Blocks blocks(conv, parts, resources);
  float* other_dfilters = resources.scratch((parts - 1) * weights);
  const Matrix transposed{resources.scratch(dx ? outputs * spread(patch) : 0), spread(patch)};
  if (dx) transpose(transposed, filter, patch, outputs);
  float* dx_sums;
  if constexpr (std::is_same_v<T, float>) dx_sums = dx;
  else dx_sums = resources.scratch(dx ? conv.images * image : 0);

  resources.share_out(conv.images, [&](Index part, Index first_image, Index end_image) {
    const Matrix patches = blocks.patches(part), upstream = blocks.outputs(part);
    const Matrix sums{part ? other_dfilters + (part - 1) * weights : dfilter, outputs};
    const Index begin = first_image * conv.out_pixels(), end = end_image * conv.out_pixels();
    const Index offset = first_image * image, floats = (end_image - first_image) * image;
    if (dx) clear(dx_sums + offset, floats);
    for (Index first = begin; first < end; first += blocks.pixels) {
      const Index count = std::min(blocks.pixels, end - first);
      gather(conv, patches, x, first, count);
      for (Index i = 0; i < count; ++i) read(upstream.at(i), dy + (first + i) * outputs, outputs);
      multiply(sums, patches.transposed(), upstream, patch, outputs, count, first > begin);
      if (!dx) continue;
      multiply(patches, upstream, transposed, count, patch, outputs);
      scatter(conv, patches, dx_sums, first, count);
    }
    if (dx && !std::is_same_v<T, float>) write(dx + offset, dx_sums + offset, floats);
  });
  for (Index part = 1; part < parts; ++part)
    add(dfilter, other_dfilters + (part - 1) * weights, weights);
}

}  // namespace direct
