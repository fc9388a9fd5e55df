// A window that slides over images [images, height, width, channels], as in a convolution.
#pragma once

#include <vector>

#include "resources.h"

// Output `i` covers the `size` positions from `i * stride - before`. Some may be padding.
struct Axis {
  Index length, outputs, size, stride, before;

  Index start(Index output) const { return output * stride - before; }
  Index first_tap(Index output) const { return std::clamp<Index>(-start(output), 0, size); }
  Index end_tap(Index output) const { return std::clamp<Index>(length - start(output), 0, size); }
};

struct Window {
  Index images, channels;
  Axis down, across;

  Index taps() const { return down.size * across.size; }
  Index pixels() const { return down.length * across.length; }
  Index out_pixels() const { return down.outputs * across.outputs; }
};

// Joins a pixel to one on the other side of the window.
struct Link {
  // How far that one is from the origin of the links, and the number of the tap between the two.
  Index pixel, tap;
  // The same, times the channels.
  Index offset, weights;
};

struct Links {
  Index origin;  // The number of a pixel in the batch.
  const Link* first;
  Index count;

  const Link* begin() const { return first; }
  const Link* end() const { return first + count; }
};

// Goes through the pixels of the outputs or of the inputs, and gives each one's links. Away from
// the borders those repeat, so each pattern is worked out once.
class Walk {
 public:
  enum Side { kOutputs, kInputs };

  OUTLINE Walk(const Window& window, Side side)
      : images_(window.images),
        down_(window.down, side),
        across_(window.across, side),
        other_row_(across_.other_length * window.channels),
        lead_(other_row_ * (window.down.size - window.down.before)) {
    for (const Pattern& down : down_.patterns)
      for (const Pattern& across : across_.patterns) {
        starts_.push_back(links_.size());
        for (const auto& [row, tap_row] : down)
          for (const auto& [column, tap_column] : across) {
            const Index pixel = row * across_.other_length + column;
            const Index tap = tap_row * window.across.size + tap_column;
            links_.push_back({pixel, tap, pixel * window.channels, tap * window.channels});
          }
      }
    starts_.push_back(links_.size());
  }

  // Of all images together.
  Index rows() const { return images_ * down_.places.size(); }

  // Calls `visit(pixel, links)` for each pixel of these rows. Meanwhile it fetches the rows of
  // `other`, the array on the other side, that come next.
  template <class Visit>
  INLINE void over(Index begin, Index end, const Element* other, Visit visit) const {
    const Index height = down_.places.size(), width = across_.places.size();
    const Place* const columns = across_.places.data();
    const Link* const links = links_.data();
    constexpr Index kStep = kLineBytes / sizeof(Element);
    const Index image = down_.other_length * other_row_, total = images_ * image;
    const Index share = ceil_div(image, height * width);
    for (Index row = begin; row < end; ++row) {
      Index fetched = row * image / height + lead_, due = fetched;
      const Place down = down_.places[row % height];
      const Index origin = (row / height * down_.other_length + down.origin) * across_.other_length;
      const Index* const starts = &starts_[down.pattern * across_.patterns.size()];
      for (Index x = 0; x < width; ++x) {
        for (due = std::min(due + share, total); fetched < due; fetched += kStep)
          __builtin_prefetch(other + fetched, 0, 2);
        const Index* own = starts + columns[x].pattern;
        visit(row * width + x, Links{origin + columns[x].origin, links + own[0], own[1] - own[0]});
      }
    }
  }

 private:
  // The distance and the tap of each link along one axis.
  using Pattern = std::vector<std::pair<Index, Index>>;

  struct Place {
    Index origin, pattern;
  };

  struct Line {
    Index other_length;
    std::vector<Place> places;
    std::vector<Pattern> patterns;

    OUTLINE Line(const Axis& axis, Side side)
        : other_length(side == kOutputs ? axis.length : axis.outputs) {
      std::vector<Pattern> all(side == kOutputs ? axis.outputs : axis.length);
      for (Index output = 0; output < axis.outputs; ++output)
        for (Index tap = axis.first_tap(output); tap < axis.end_tap(output); ++tap) {
          const Index input = axis.start(output) + tap;
          if (side == kOutputs) all[output].push_back({input, tap});
          else all[input].push_back({output, tap});
        }
      for (Pattern& pattern : all) {
        const Index origin = pattern.empty() ? 0 : pattern[0].first;
        for (auto& link : pattern) link.first -= origin;
        const auto found = std::find(patterns.begin(), patterns.end(), pattern);
        const Index number = found - patterns.begin();
        if (number == Index(patterns.size())) patterns.push_back(pattern);
        places.push_back({origin, number});
      }
    }
  };

  Index images_;
  Line down_, across_;
  Index other_row_, lead_;
  // The links of each pair of patterns, and where each pair's start.
  std::vector<Link> links_;
  std::vector<Index> starts_;
};
