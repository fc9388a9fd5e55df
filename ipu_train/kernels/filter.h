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
    if (direction_ == kForward) pack(weights);
    else pack_transposed(weights);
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

  void pack(const float* weights) const {
    constexpr Index kRows = 16;  // A few at a time, so that reads and writes both come in runs.
    for (Index top = 0; top < taps.rows; top += kRows)
      for (Index j = 0; j < columns; j += kPanel) {
        const Matrix panel = taps.panel(0, j);
        for (Index row = top; row < std::min(top + kRows, taps.rows); ++row)
          for_each_vector(std::min(kPanel, columns - j), [=](Index c, auto span) INLINED {
            store(panel.at(row, c), load(weights + row * columns + j + c, span));
          });
      }
  }

  void pack_transposed(const float* weights) const {
    const Index count = taps.rows / depth;
    for (Index tap = 0; tap < count; ++tap)
      for (Index j = 0; j < columns; j += kLanes) {
        const Matrix target = taps.panel(tap * depth, j / kPanel * kPanel).from(0, j % kPanel);
        const float* source = weights + ((count - 1 - tap) * columns + j) * depth;
        const Index present = std::min(kLanes, columns - j);
        for_each_vector(depth, [=](Index k, auto span) INLINED {
          Vector square[kLanes];
          for (Index i = 0; i < kLanes; ++i)
            square[i] = i < present ? load(source + i * depth + k, span) : Vector{};
          transpose(square);
          const Index rows = std::min(kLanes, depth - k);
          for (Index i = 0; i < rows; ++i) store(target.at(k + i), square[i]);
        });
      }
  }

  Direction direction_;
};
