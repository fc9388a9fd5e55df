// Vectors as wide as the CPU's registers, and loading them from either element type.
#pragma once

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define OUTLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

using Index = std::int64_t;
using Vector = float __attribute__((vector_size(4 * LANES)));
using Bits = std::uint32_t __attribute__((vector_size(4 * LANES)));
using HalfBits = std::uint16_t __attribute__((vector_size(2 * LANES)));

constexpr Index kLanes = LANES;
// Floats in a cache line. Every width of vector divides it.
constexpr Index kLine = 16;

// A type for storage alone: all arithmetic is in float32.
struct Bfloat16 {
  std::uint16_t bits;
};

INLINE Vector load(const float* source) {
  Vector value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

INLINE Vector load(const Bfloat16* source) {
  Bits bits;  // GCC makes one instruction of this loop, and four of `__builtin_convertvector`.
  UNROLL for (int i = 0; i < kLanes; ++i) bits[i] = source[i].bits;
  return (Vector)(bits << 16);
}

INLINE void store(float* target, Vector value) { std::memcpy(target, &value, sizeof value); }

// Rounds to nearest, ties to even. A NaN skips the rounding, which could carry out of it.
INLINE void store(Bfloat16* target, Vector value) {
  const Bits bits = (Bits)value;
  const Bits rounded = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  const HalfBits half = __builtin_convertvector(rounded >> 16, HalfBits);
  std::memcpy(target, &half, sizeof half);
}

INLINE float widened(float value) { return value; }

INLINE float widened(Bfloat16 value) {
  const std::uint32_t bits = std::uint32_t{value.bits} << 16;
  float result;
  std::memcpy(&result, &bits, sizeof result);
  return result;
}

template <class T>
INLINE void read(float* target, const T* source, Index count) {
  if (count < kLanes) {
    for (Index i = 0; i < count; ++i) target[i] = widened(source[i]);
    return;
  }
  // The last vector may overlap the one before.
  const Index last = count - kLanes;
  for (Index i = 0; i < last; i += kLanes) store(target + i, load(source + i));
  store(target + last, load(source + last));
}

// `count` is whole vectors, here and in `add`.
template <class T>
INLINE void write(T* target, const float* source, Index count) {
  for (Index i = 0; i < count; i += kLanes) store(target + i, load(source + i));
}

INLINE void add(float* target, const float* source, Index count) {
  for (Index i = 0; i < count; i += kLanes) store(target + i, load(target + i) + load(source + i));
}

INLINE void clear(float* target, Index count) { std::memset(target, 0, count * sizeof(float)); }

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Fetches memory in slices, between which the caller has arithmetic to do.
class Prefetch {
 public:
  Prefetch(const void* begin, const void* end, Index slices)
      : next_(static_cast<const char*>(begin)),
        end_(static_cast<const char*>(end)),
        lines_(ceil_div(end_ - next_, slices * 4 * kLine)) {}

  INLINE void next_slice() {
    for (Index i = 0; i < lines_ && next_ < end_; ++i, next_ += 4 * kLine)
      __builtin_prefetch(next_, 0, 2);
  }

 private:
  const char *next_, *end_;
  Index lines_;
};

// An odd number of cache lines, so that rows this far apart do not compete for one cache set.
constexpr Index spread(Index floats) { return (ceil_div(floats, kLine) | 1) * kLine; }
