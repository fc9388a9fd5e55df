// A convolution's filter, laid out for the products that use it. This happens once an update.
#pragma once

#include "matrix.h"
#include "resources.h"
#include "winograd_transforms.h"

// The filter [height, width, inputs, outputs] has a matrix for each tap. Forwards those are
// [inputs, outputs]. Backwards they are [outputs, inputs] and come in reverse, which is the filter
// that takes `dy` to `dx`.
class Filter {
 public:
  enum Direction { kForward, kBackward };

  struct Shape {
    Index height, width, inputs, outputs;
    bool has_stride;

    // With fewer channels, the transforms cost more than they save. No word may span two taps.
    bool suits_winograd() const {
      const bool has_channels = std::min(inputs, outputs) >= 8 && inputs % kPerWord == 0;
      return height == 3 && width == 3 && !has_stride && has_channels;
    }
  };

  // Of each matrix, in values.
  const Index depth, columns;
  // The taps' matrices, one below the other, and likewise those of Winograd's positions. The second
  // has no rows for a wide filter, which is quicker to transform again than to fetch at four times
  // the size.
  const Packed<Word> taps, positions;

  Filter(Shape shape, Direction direction, float* data)
      : depth(direction == kForward ? shape.inputs : shape.outputs),
        columns(direction == kForward ? shape.outputs : shape.inputs),
        taps{as<Word>(data), words_of_taps(shape, direction), columns},
        positions{data ? taps.data + taps.size() : nullptr,
                  is_transformed(shape) ? winograd::kPositions * words(depth) : 0, columns},
        tap_count_(shape.height * shape.width),
        direction_(direction) {}

  Index floats() const { return taps.size() + positions.size(); }

  void fill(const float* weights) const {
    if (direction_ == kForward) pack<float>(taps, 0, {weights, columns}, tap_count_ * depth);
    for (Index tap = 0; direction_ == kBackward && tap < tap_count_; ++tap) {
      const View<float> source{weights + (tap_count_ - 1 - tap) * depth * columns, 1, depth};
      pack(taps, tap * words(depth), source, depth);
    }
    for (Index j = 0; positions.rows && j < columns; j += kPanel) {
      const Strided<Word> target = positions.panel(0, j);
      transform_rows(target.data, words(depth) * target.row_stride, j, 0, words(depth));
    }
  }

  // Writes `count` rows of the panel at `column` for each of Winograd's positions, `stride` apart.
  void transform_rows(Word* target, Index stride, Index column, Index first, Index count) const {
    // Each value is transformed on its own, so it does not matter which of them share a word.
    const Strided<Factor> source = factors_of(taps.panel(first, column));
    const Index tap = words(depth) * source.row_stride, position = stride * kPerWord;
    winograd::transform<winograd::Weights>(
        winograd::Grid<Factor>{as<Factor>(target), 6 * position, position},
        winograd::Grid<Factor>{source.data, 3 * tap, tap}, count * source.row_stride);
  }

 private:
  // Forwards, a whole patch is multiplied at once. Backwards, each tap is on its own.
  static Index words_of_taps(Shape shape, Direction direction) {
    const Index count = shape.height * shape.width;
    return direction == kForward ? words(count * shape.inputs) : count * words(shape.outputs);
  }

  static bool is_transformed(Shape shape) {
    return shape.suits_winograd() && shape.inputs * shape.outputs <= 256 * 256;
  }

  Index tap_count_;
  Direction direction_;
};
