// What a kernel may use while it runs: threads and scratch memory.
#pragma once

#include <functional>
#include <vector>

#include "simd.h"

struct Resources {
  Index threads;
  // Floats that last until the op ends. Call it outside `share_out`.
  std::function<float*(Index)> scratch;

  Index parts(Index count) const { return std::min(threads, count); }

  // Runs `work(part, begin, end)` on even parts of 0..count. The parts are fixed, and callers sum
  // them in order, so a result never depends on timing.
  void share_out(Index count, const std::function<void(Index, Index, Index)>& work) const {
    const Index total = parts(count);
    if (total == 1) return work(0, 0, count);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (Index part = 0; part < total; ++part)
      work(part, count * part / total, count * (part + 1) / total);
  }
};

// Gives a kernel that runs several times on the same shapes the same scratch memory each time.
class Recycling {
 public:
  explicit Recycling(const Resources& resources) : resources_(resources) {}

  Resources again() {
    return {resources_.threads, [this, next = std::size_t{0}](Index floats) mutable {
              if (next == given_.size()) given_.push_back(resources_.scratch(floats));
              return given_[next++];
            }};
  }

 private:
  const Resources& resources_;
  std::vector<float*> given_;
};

// `floats` of scratch memory for each part of the work.
class Scratch {
 public:
  Scratch(Index floats, Index parts, const Resources& resources)
      : stride_(round_up(floats, kLine)), data_(resources.scratch(parts * stride_)) {}

  float* of(Index part) const { return data_ + part * stride_; }

 private:
  Index stride_;
  float* data_;
};

// An array to which every part contributes. The first writes to the array itself.
class SharedSum {
 public:
  SharedSum(float* total, Index floats, Index parts, const Resources& resources)
      : total_(total), floats_(floats), parts_(parts), others_(floats, parts - 1, resources) {}

  float* of(Index part) const { return part ? others_.of(part - 1) : total_; }

  void finish() const {
    for (Index part = 1; part < parts_; ++part) add(total_, of(part), floats_);
  }

 private:
  float* total_;
  Index floats_, parts_;
  Scratch others_;
};

// The size of even blocks that cover `count`, at most about `most`, and a multiple of `multiple`.
inline Index even_block(Index count, Index most, Index multiple) {
  return std::min(round_up(ceil_div(count, ceil_div(count, most)), multiple), count);
}
