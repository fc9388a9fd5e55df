// A chain of elementwise operations in float32, such as an update rule.
//
// It runs a block at a time, so each array passes through memory once and not once for each step.
#pragma once

#include <cmath>

#include "resources.h"

namespace elementwise {

// As `OPERATIONS` in `elementwise_ops.py`.
enum Operation { kAdd, kSubtract, kMultiply, kDivide, kDivideNoNan, kNegate, kSquare, kRoot, kCount };

// Values are numbered: first the operands, and then the result of each step.
struct Step {
  std::int32_t operation, left, right;
};

struct Operand {
  const float* data;
  bool is_scalar;
};

// Where a value goes, which may be the array of an operand.
struct Result {
  Index value;
  float* data;
};

constexpr Index kBlock = 16 * kLine, kLead = 2 * kBlock;

INLINE Vector root(Vector x) {
#ifdef HAS_MASKS
  return _mm512_sqrt_ps(x);
#else
  UNROLL for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
#endif
}

// Runs one step on up to a block of values. Meanwhile it fetches a block from `upcoming` on.
inline void apply(Index operation, const float* left, const float* right, float* out, Index count,
                  const float* upcoming) {
  const auto each = [=](auto function) INLINED {
    for_each_vector(count, [=](Index at, auto span) INLINED {
      __builtin_prefetch(upcoming + at);
      store(out + at, function(load(left + at, span), load(right + at, span)));
    });
  };
  switch (operation) {
    case kAdd: return each([](Vector a, Vector b) { return a + b; });
    case kSubtract: return each([](Vector a, Vector b) { return a - b; });
    case kMultiply: return each([](Vector a, Vector b) { return a * b; });
    case kDivide: return each([](Vector a, Vector b) { return a / b; });
    case kDivideNoNan: return each([](Vector a, Vector b) { return b == 0 ? Vector{} : a / b; });
    case kNegate: return each([](Vector a, Vector) { return -a; });
    case kSquare: return each([](Vector a, Vector) { return a * a; });
    case kRoot: return each([](Vector a, Vector) { return root(a); });
  }
}

// The arrays have `size` values each. Every result is that of a step.
inline void run(Index size, const std::vector<Operand>& operands, const std::vector<Step>& steps,
                const std::vector<Result>& results, const Resources& resources) {
  const Index given = operands.size(), values = given + steps.size();
  const Index blocks = ceil_div(size, kBlock);
  const Scratch scratch(values * kBlock, resources.parts(blocks), resources);
  std::vector<const float*> arrays;
  for (const Operand& operand : operands)
    if (!operand.is_scalar) arrays.push_back(operand.data);
  for (const Result& result : results) arrays.push_back(result.data);
  resources.share_out(blocks, [&](Index part, Index begin, Index end) {
    const auto buffer = [&](Index value) { return scratch.of(part) + value * kBlock; };
    for (Index value = 0; value < given; ++value)
      if (operands[value].is_scalar) std::fill_n(buffer(value), kBlock, *operands[value].data);
    for (Index at = begin * kBlock; at < std::min(end * kBlock, size); at += kBlock) {
      const Index count = std::min(kBlock, size - at);
      const auto block_of = [&](Index value) -> const float* {
        const bool is_array = value < given && !operands[value].is_scalar;
        return is_array ? operands[value].data + at : buffer(value);
      };
      const Index ahead = std::min(at + kLead, size - count);
      for (std::size_t number = 0; number < steps.size(); ++number) {
        const auto [operation, left, right] = steps[number];
        // Each step fetches one array, so that the memory is busy all the time.
        const float* const upcoming = arrays[number * arrays.size() / steps.size()] + ahead;
        apply(operation, block_of(left), block_of(right), buffer(given + number), count, upcoming);
      }
      for (const Result& result : results) copy(result.data + at, buffer(result.value), count);
    }
  });
}

// `out` may be either term.
inline void sum(Index size, const Element* x, const Element* y, Element* out,
                const Resources& resources) {
  resources.share_out(size, [=](Index, Index begin, Index end) {
    for_each_vector(end - begin, [=](Index offset, auto span) INLINED {
      const Index at = begin + offset;
      fetch_ahead(x, at, size);
      fetch_ahead(y, at, size);
      store(out + at, load(x + at, span) + load(y + at, span), span);
    });
  });
}

}  // namespace elementwise
