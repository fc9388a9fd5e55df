// 3x3 convolutions with a quarter of the multiplications. The shapes are those of `direct.h`.
//
// A 4x4 tile of the output needs 6x6 inputs. Once those and the filter are transformed, each of the
// 36 positions is one product of matrices, [tiles, inputs] by [inputs, outputs].
#pragma once

#include "direct.h"

namespace winograd {

// The results come this many channels at a time, so that they are still in the cache when they are
// transformed back.
constexpr Index kGroup = kLanes == 16 ? 64 : 32;
// A wide filter is transformed this many rows of words of a panel at a time.
constexpr Index kRowsAtOnce = 32;

// One matrix [rows, columns] for each position.
template <class T>
struct Stack {
  static constexpr Index kPerFloat = sizeof(float) / sizeof(T);
  Index row_stride, position_stride;
  T* data = nullptr;

  Stack(Index rows, Index columns)
      : row_stride(columns > kGroup ? spread_values(columns) : round_up(columns, kLanes)),
        position_stride(spread_values(rows * row_stride)) {}

  static Index spread_values(Index count) { return kPerFloat * spread(ceil_div(count, kPerFloat)); }

  Index floats() const { return kPositions * position_stride / kPerFloat; }
  Strided<T> matrix(Index position) const {
    return {data + position * position_stride, row_stride};
  }
  Grid<T> grid(Index row) const {
    return {data + row * row_stride, 6 * position_stride, position_stride};
  }
};

// A square of an image's pixels. Those beyond its border point to a spare row.
template <class T, int kSide>
struct Tile {
  T* pixels[kSide][kSide];
  const float* bias;
  // The 4x4 pixels below, which are fetched meanwhile.
  Strided<T> below;

  template <class Span>
  INLINE Vector get(int row, int column, Index channel, Span span) const {
    if (row < 4 && column < 4) __builtin_prefetch(below.at(row, column) + channel);
    return load(pixels[row][column] + channel, span);
  }
  template <class Span>
  INLINE void set(int row, int column, Index channel, Vector value, Span span) const {
    __builtin_prefetch(below.at(row, column) + channel, 1);
    store(pixels[row][column] + channel, value + load(bias + channel, span), span);
  }
};

// A block of the tiles that cover a batch of results, each `height` by `width`.
struct Block {
  Index height, width, first, count;
  bool is_first, is_last;  // In its part of the work.
};

// Images whose corner lies `top` and `left` pixels inside the first tile.
template <class T>
struct Images {
  T* data;
  Index images, height, width, channels, top = 0, left = 0;

  // Calls `visit(number in the block, tile)`. The tiles start at `channel`.
  template <int kSide, class Visit>
  INLINE void for_each_tile(Block block, Index channel, T* spare, Visit visit) const {
    const Index across = ceil_div(block.width, 4), down = ceil_div(block.height, 4);
    Index image = block.first / (across * down), y = block.first / across % down;
    Index x = block.first % across;
    const Index last_square = (images * height - 3) * width - 4;
    Tile<T, kSide> tile;
    tile.below = {spare, 0, 0};
    for (Index number = 0; number < block.count; ++number) {
      for (int i = 0; i < kSide; ++i) {
        const Index row = 4 * y + i - top, column = 4 * x - left;
        const Index start = ((image * height + row) * width + column) * channels + channel;
        const std::uint64_t inside = row >= 0 && row < height ? width : 0;
        UNROLL for (int j = 0; j < kSide; ++j)
          tile.pixels[i][j] =
              std::uint64_t(column + j) < inside ? data + (start + j * channels) : spare;
      }
      const Index below = (image * height + 4 * y + 4) * width + 4 * x;
      if (last_square >= 0)
        tile.below = {data + (std::min(below, last_square) * channels + channel), width * channels,
                      channels};
      visit(number, tile);
      if (++x == across) x = 0, ++y;
      if (y == down) y = 0, ++image;
    }
  }
};

// A filter's gradient [3, 3, inputs, outputs], turned half way round, from one of its entries on.
struct TurnedGradient {
  float* data;
  Index tap_stride;
  bool adds;

  template <class Span>
  INLINE void set(int row, int column, Index channel, Vector value, Span span) const {
    float* target = data + ((8 - 3 * row - column) * tap_stride + channel);
    store(target, adds ? value + load(target, span) : value, span);
  }
};

inline Index tile_count(Index images, Index height, Index width) {
  return images * ceil_div(height, 4) * ceil_div(width, 4);
}

inline bool is_faster(const Convolution& conv) {
  // Transforming a filter costs about as much as multiplying it by this many tiles.
  constexpr Index kFilterCost = 6;
  const Index tiles = tile_count(conv.images, conv.down.outputs, conv.across.outputs);
  return conv.filter_shape().suits_winograd() &&
         kPositions * (tiles + kFilterCost) < 9 * conv.images * conv.out_pixels();
}

// The memory and the steps of one part of the work.
class Worker {
 public:
  // Small blocks stay in the second-level cache. Large ones fetch a wide filter less often.
  static Index block_tiles(const Filter& filter, Index tiles) {
    const Index narrower = std::min(filter.depth, filter.columns);
    if (narrower <= 32) return even_block(tiles, 24, 24);
    return even_block(tiles, narrower <= 64 ? 48 : 84, kBlockRows);
  }

  Worker(const Filter& filter, Index tiles, bool needs_sums, const Resources& resources)
      : filter_(filter),
        inputs_(tiles, filter.depth),
        results_(tiles, std::min(kGroup, filter.columns)),
        upstream_(tiles, std::min(kGroup, filter.columns)),
        sums_(std::min(kGroup, filter.columns), std::min(kGroup, filter.depth)) {
    const Index row = round_up(std::max(filter.depth, filter.columns), kLine);
    const Index panels = filter.positions.rows ? 0 : kPositions * spread(kRowsAtOnce * kPanel);
    const Index spare = std::max(needs_sums ? sums_.floats() : 0, panels);
    const Index paired = kPerWord > 1 ? 2 * words(tiles) * kGroup : 0;
    inputs_.data = as<Factor>(resources.scratch(inputs_.floats()));
    paired_ = as<Word>(resources.scratch(paired));
    results_.data = resources.scratch(results_.floats() + spare + 2 * row);
    upstream_.data = as<Factor>(results_.data);
    sums_.data = results_.data + results_.floats();
    zeros_ = sums_.data + spare;
    discarded_ = zeros_ + row;
    clear(zeros_, row);
  }

  void read(const Images<const Element>& images, Block block) {
    gather<Input>(inputs_, images, block, 0, images.channels);
  }

  // Convolves what was read, for the group of channels from `channel`.
  OUTLINE void write(const Images<Element>& images, Block block, Index channel, const float* bias) {
    const Index count = std::min(kGroup, images.channels - channel);
    for (Index j = 0; j < count; j += kPanel) {
      if (filter_.positions.rows) multiply_transformed(block.count, channel + j, j);
      else transform_and_multiply(block.count, channel + j, j);
    }
    const Stack<float> results = results_;
    const float* const own_bias = bias ? bias + channel : zeros_;
    images.for_each_tile<4>(block, channel, reinterpret_cast<Element*>(discarded_),
                            [=](Index number, auto& tile) INLINED {
                              tile.bias = own_bias;
                              transform<Output>(tile, results.grid(number), count);
                            });
  }

  // The gradient of the filter for a group of channels of `x`, when `dy` was read.
  OUTLINE void add_filter_gradient(const Images<const Element>& x, Block block, Index channel,
                                   float* dfilter) {
    const Index rows = std::min(kGroup, x.channels - channel), outputs = filter_.depth;
    // If one group is the whole filter, its sums can wait for the last block.
    const bool waits = std::max(x.channels, outputs) <= kGroup;
    gather<OutputGradient>(upstream_, x, block, channel, rows);
    for (Index j = 0; j < outputs; j += kGroup) {
      const Index columns = std::min(kGroup, outputs - j);
      for (Index p = 0; p < kPositions; ++p) {
        const Matrix sums = sums_.matrix(p);
        Upcoming upcoming;
        if (p + 1 < kPositions)
          upcoming.add(upstream_.matrix(p + 1).data, block.count * upstream_.row_stride);
        const View<Word> left = by_tiles(upstream_.matrix(p), block.count, rows, 0);
        const View<Word> right = by_tiles(inputs_.matrix(p).from(0, j), block.count, columns, 1);
        multiply({sums, waits && !block.is_first ? sums : Matrix{}, left.transposed(), right, rows,
                  round_up(columns, kLanes), words(block.count)}, upcoming);
      }
      for (Index row = 0; (block.is_last || !waits) && row < rows; ++row) {
        const TurnedGradient target{dfilter + (channel + row) * outputs + j, x.channels * outputs,
                                    !waits && !block.is_first};
        transform<WeightGradient>(target, sums_.grid(row), columns);
      }
    }
  }

 private:
  // [tiles, columns] with words that run along the tiles, in the first or second spare matrix.
  INLINE View<Word> by_tiles(View<Factor> source, Index tiles, Index columns, Index spare) const {
    if (kPerWord == 1) return words_of(source);
    const Strided<Word> target{paired_ + spare * words(tiles) * kGroup, round_up(columns, kLanes)};
    down_columns(target, source, tiles, round_up(columns, kLanes));
    return target;
  }

  template <class Transform>
  OUTLINE void gather(Stack<Factor> stack, const Images<const Element>& images, Block block,
                      Index channel, Index count) const {
    images.for_each_tile<Transform::kFrom>(block, channel, reinterpret_cast<Element*>(zeros_),
                                           [=](Index number, const auto& tile) INLINED {
                                             transform<Transform>(stack.grid(number), tile, count);
                                           });
  }

  // The panel of the filter at `column` gives the results from `place` on.
  void multiply_transformed(Index tiles, Index column, Index place) {
    const Index depth = words(filter_.depth);
    for (Index p = 0; p < kPositions; ++p) {
      const View<Word> panel = filter_.positions.panel(p * depth, column);
      Upcoming upcoming;
      if (p + 1 < kPositions) {
        upcoming.add(panel.at(depth), depth * panel.row_stride);
        upcoming.add(inputs_.matrix(p + 1).data, tiles * inputs_.row_stride);
      }
      multiply_panel({results_.matrix(p).from(0, place), {}, words_of(inputs_.matrix(p)), panel,
                      tiles, panel.row_stride, depth}, upcoming);
    }
  }

  void transform_and_multiply(Index tiles, Index column, Index place) {
    const Index depth = words(filter_.depth), width = filter_.taps.panel(0, column).row_stride;
    const Index stride = spread(kRowsAtOnce * kPanel);
    Word* const panels = as<Word>(sums_.data);
    for (Index k = 0; k < depth; k += kRowsAtOnce) {
      const Index rows = std::min(kRowsAtOnce, depth - k);
      filter_.transform_rows(panels, stride, column, k, rows);
      const bool stays = k + rows < depth;
      const Index next_row = stays ? k + rows : 0;
      const bool moves_on = !stays && column + kPanel < filter_.columns;
      const Index next_column = moves_on ? column + kPanel : column;
      for (Index p = 0; p < kPositions; ++p) {
        // Each of the nine taps is fetched in four slices.
        const View<Word> next = filter_.taps.panel(p / 4 * depth + next_row, next_column);
        const Index slice = std::min(kRowsAtOnce, depth - next_row) * next.row_stride / 4;
        Upcoming upcoming;
        upcoming.add(next.data + p % 4 * slice, slice);
        const Matrix results = results_.matrix(p).from(0, place);
        multiply_panel({results, k ? results : Matrix{}, words_of(inputs_.matrix(p)).from(0, k),
                        {panels + p * stride, width}, tiles, width, rows}, upcoming);
      }
    }
  }

  const Filter& filter_;
  // What was read, [tiles, depth].
  Stack<Factor> inputs_;
  // A group of results, [tiles, group], or in the same memory what the filter's gradient takes.
  Stack<float> results_;
  Stack<Factor> upstream_;
  // A square of that gradient, [group, group]. A wide filter is also transformed into its memory.
  Stack<float> sums_;
  Word* paired_;
  float *zeros_, *discarded_;
};

// Calls `work(worker, part, block)` for the blocks of each part in turn.
template <class Work>
void for_each_block(const Filter& filter, const Images<Element>& results, bool needs_sums,
                    const Resources& resources, Work work) {
  const Index height = results.height, width = results.width;
  const Index tiles = tile_count(results.images, height, width), parts = resources.parts(tiles);
  const Index size = Worker::block_tiles(filter, ceil_div(tiles, parts));
  std::vector<Worker> workers;
  for (Index part = 0; part < parts; ++part)
    workers.emplace_back(filter, size, needs_sums, resources);
  resources.share_out(tiles, [&](Index part, Index begin, Index end) {
    for (Index first = begin; first < end; first += size) {
      const Index count = std::min(size, end - first);
      work(workers[part], part, {height, width, first, count, first == begin, first + size >= end});
    }
  });
}

inline void forward(const Convolution& conv, const Element* x, const Filter& filter,
                    const float* bias, Element* y, const Resources& resources) {
  const Axis down = conv.down, across = conv.across;
  const Images<const Element> xs{
      x, conv.images, down.length, across.length, conv.channels, down.before, across.before};
  const Images<Element> ys{y, conv.images, down.outputs, across.outputs, conv.outputs};
  const auto work = [&](Worker& worker, Index, Block block) {
    worker.read(xs, block);
    for (Index j = 0; j < conv.outputs; j += kGroup) worker.write(ys, block, j, bias);
  };
  for_each_block(filter, ys, false, resources, work);
}

// `dx` is `dy` convolved with the backward filter. The gradient of that filter, with `x` as the
// upstream, is `dfilter` turned half way round. So one transform of `dy` serves both. Either may
// be null.
inline void backward(const Convolution& conv, const Element* x, const Filter& filter,
                     const Element* dy, Element* dx, float* dfilter, const Resources& resources) {
  const Axis down = conv.down, across = conv.across;
  const Index top = 2 - down.before, left = 2 - across.before;
  const Images<const Element> dys{
      dy, conv.images, down.outputs, across.outputs, conv.outputs, top, left};
  const Images<const Element> xs{x, conv.images, down.length, across.length, conv.channels};
  const Images<Element> dxs{dx, conv.images, down.length, across.length, conv.channels};
  const Index parts = resources.parts(tile_count(conv.images, xs.height, xs.width));
  const SharedSum total(dfilter, dfilter ? conv.patch() * conv.outputs : 0, parts, resources);
  const auto work = [&](Worker& worker, Index part, Block block) {
    worker.read(dys, block);
    for (Index j = 0; j < conv.channels; j += kGroup) {
      if (dfilter) worker.add_filter_gradient(xs, block, j, total.of(part));
      if (dx) worker.write(dxs, block, j, nullptr);
    }
  };
  for_each_block(filter, dxs, dfilter, resources, work);
  if (dfilter) total.finish();
}

}  // namespace winograd
