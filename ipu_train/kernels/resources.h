// What a kernel may use while it runs: threads and scratch memory.
#pragma once

#include <algorithm>
#include <functional>

#include "simd.h"

struct Resources {
  Index threads;
  // Floats that last until the op ends. Call it outside `share_out`.
  std::function<float*(Index)> scratch;

  Index parts(Index count) const { return std::min(threads, count); }

  // Runs `work(part, begin, end)` on even parts of 0..count. The parts are fixed, and callers sum
  // them in order, so a result never depends on timing.
  template <class Work>
  void share_out(Index count, Work work) const {
    const Index total = parts(count);
    if (total == 1) return work(0, 0, count);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (Index part = 0; part < total; ++part)
      work(part, count * part / total, count * (part + 1) / total);
  }
};
