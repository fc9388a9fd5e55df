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

    // With fewer channels, the transforms cost more than they save.
    bool suits_winograd() const {
      return height == 3 && width == 3 && !has_stride && std::min(inputs, outputs) >= 8;
    }
  };

  // Of each matrix.
  const Index depth, columns;
  // The taps' matrices, one below the other, and likewise those of Winograd's positions. The second
  // has no rows for a wide filter, which is quicker to transform again than to fetch at four times
  // the size.
  const Packed<float> taps, positions;

  Filter(Shape shape, Direction direction, float* data)
      : depth(direction == kForward ? shape.inputs : shape.outputs),
        columns(direction == kForward ? shape.outputs : shape.inputs),
        taps{data, shape.height * shape.width * depth, columns},
        positions{data ? data + taps.floats() : data,
                  is_transformed(shape) ? winograd::kPositions * depth : 0, columns},
        direction_(direction) {}

  Index floats() const { return taps.floats() + positions.floats(); }

  void fill(const float* weights) const {
    if (direction_ == kForward) pack(taps, 0, {weights, columns}, taps.rows);
    for (Index top = 0; direction_ == kBackward && top < taps.rows; top += depth)
      pack(taps, top, {weights + (taps.rows - depth - top) * columns, 1, depth}, depth);
    for (Index j = 0; positions.rows && j < columns; j += kPanel) {
      const Matrix target = positions.panel(0, j);
      transform_rows(target.data, depth * target.row_stride, j, 0, depth);
    }
  }

  // Writes `count` rows of the panel at `column` for each of Winograd's positions, `stride` apart.
  void transform_rows(float* target, Index stride, Index column, Index first, Index count) const {
    const Matrix source = taps.panel(first, column);
    const Index tap = depth * source.row_stride;
    winograd::transform<winograd::Weights>(winograd::Grid<float>{target, 6 * stride, stride},
                                           winograd::Grid<float>{source.data, 3 * tap, tap},
                                           count * source.row_stride);
  }

 private:
  static bool is_transformed(Shape shape) {
    return shape.suits_winograd() && shape.inputs * shape.outputs <= 256 * 256;
  }

  Direction direction_;
};
