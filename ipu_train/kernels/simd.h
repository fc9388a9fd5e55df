// Vectors as wide as the CPU's registers, and moving them to and from memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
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

#if LANES == 16 && defined(__AVX512BW__) && defined(__AVX512VL__)
#define HAS_MASKS
#include <immintrin.h>
#ifdef __AVX512BF16__
#define HAS_BFLOAT16
#endif
#endif

using Index = std::int64_t;
using Vector = float __attribute__((vector_size(4 * LANES)));
using Bits = std::uint32_t __attribute__((vector_size(4 * LANES)));
using Integers = std::int32_t __attribute__((vector_size(4 * LANES)));
using HalfBits = std::uint16_t __attribute__((vector_size(2 * LANES)));

constexpr Index kLanes = LANES;
// Floats in a cache line. Every width of vector divides it.
constexpr Index kLine = 16, kLineBytes = 4 * kLine;

// Adding this, 1.5 * 2^23, rounds to a whole number, and leaves that in the lowest bits.
constexpr float kRounder = 12582912;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// An odd number of cache lines, so that rows this far apart do not compete for one cache set.
constexpr Index spread(Index floats) { return (ceil_div(floats, kLine) | 1) * kLine; }

// Only products take it as it is. All other arithmetic is in float32.
struct Bfloat16 {
  std::uint16_t bits;
};

// The type of the activations and their gradients. Each type has a library of its own.
#ifdef BFLOAT16
using Element = Bfloat16;
#else
using Element = float;
#endif
constexpr bool kIsFloat = std::is_same_v<Element, float>;

// How much of a vector lies inside its row: all of it, or its first lanes. The others load as 0.
struct Whole {};
struct Part {
  Index lanes;
};

template <class V, class T>
INLINE V load_bits(const T* source, Whole) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V, class T>
INLINE void store_bits(T* target, V value, Whole) {
  std::memcpy(target, &value, sizeof value);
}

#ifdef HAS_MASKS
template <class V, class T>
INLINE V load_bits(const T* source, Part part) {
  if constexpr (sizeof(T) == 4) return (V)_mm512_maskz_loadu_ps((1 << part.lanes) - 1, source);
  else return (V)_mm256_maskz_loadu_epi16((1 << part.lanes) - 1, source);
}

template <class V, class T>
INLINE void store_bits(T* target, V value, Part part) {
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(target, (1 << part.lanes) - 1, (__m512)value);
  else _mm256_mask_storeu_epi16(target, (1 << part.lanes) - 1, (__m256i)value);
}
#else
template <class V, class T>
OUTLINE V load_some(const T* source, Index lanes) {
  V value{};
  std::memcpy(&value, source, lanes * sizeof(T));
  return value;
}

template <class V, class T>
OUTLINE void store_some(T* target, V value, Index lanes) {
  std::memcpy(target, &value, lanes * sizeof(T));
}

template <class V, class T>
INLINE V load_bits(const T* source, Part part) {
  return part.lanes == kLanes ? load_bits<V>(source, Whole{}) : load_some<V>(source, part.lanes);
}

template <class V, class T>
INLINE void store_bits(T* target, V value, Part part) {
  if (part.lanes == kLanes) store_bits(target, value, Whole{});
  else store_some(target, value, part.lanes);
}
#endif

template <class Span = Whole>
INLINE Vector load(const float* source, Span span = {}) {
  return load_bits<Vector>(source, span);
}

INLINE Bits widened(HalfBits half) {
#ifdef HAS_MASKS
  return (Bits)_mm512_cvtepu16_epi32((__m256i)half);
#else
  Bits bits;  // GCC makes one instruction of this loop, and four of `__builtin_convertvector`.
  UNROLL for (int i = 0; i < kLanes; ++i) bits[i] = half[i];
  return bits;
#endif
}

// To the nearest bfloat16, ties to even.
INLINE HalfBits rounded(Vector value) {
#ifdef HAS_BFLOAT16
  return (HalfBits)_mm512_cvtneps_pbh(value);
#else
  // A NaN skips the rounding, which could carry out of it.
  const Bits bits = (Bits)value;
  const Bits nearest = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(nearest >> 16, HalfBits);
#endif
}

template <class Span = Whole>
INLINE Vector load(const Bfloat16* source, Span span = {}) {
  return (Vector)(widened(load_bits<HalfBits>(source, span)) << 16);
}

template <class Span = Whole>
INLINE void store(float* target, Vector value, Span span = {}) {
  store_bits(target, value, span);
}

template <class Span = Whole>
INLINE void store(Bfloat16* target, Vector value, Span span = {}) {
  store_bits(target, rounded(value), span);
}

INLINE Vector splat(float value) { return value - Vector{}; }

INLINE Part as_part(Whole) { return {kLanes}; }
INLINE Part as_part(Part part) { return part; }

// Zeros in the lanes that lie outside.
INLINE Vector within(Vector value, Whole) { return value; }
INLINE Vector within(Vector value, Part part) {
  Bits lane;
  UNROLL for (int i = 0; i < kLanes; ++i) lane[i] = i;
  return lane < std::uint32_t(part.lanes) ? value : Vector{};
}

// Calls `visit(offset, span)` for each vector of a row of `count` values.
template <class Visit>
INLINE void for_each_vector(Index count, Visit visit) {
  Index at = 0;
  for (; at + kLanes <= count; at += kLanes) visit(at, Whole{});
  if (at < count) visit(at, Part{count - at});
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// The same, up to four vectors at a time: `visit(offset, their number as a Constant, span)`.
template <class Visit>
INLINE void for_each_group(Index count, Visit visit) {
  Index at = 0;
  for (; at + 4 * kLanes <= count; at += 4 * kLanes) visit(at, Constant<4>{}, Whole{});
  if (at + 2 * kLanes <= count) visit(at, Constant<2>{}, Whole{}), at += 2 * kLanes;
  if (at + kLanes <= count) visit(at, Constant<1>{}, Whole{}), at += kLanes;
  if (at < count) visit(at, Constant<1>{}, Part{count - at});
}

// Fetches the value some way after `at`, in an array of `size` that is walked in order.
template <class T>
INLINE void fetch_ahead(const T* data, Index at, Index size) {
  __builtin_prefetch(data + std::min(at + 64 * kLine, size - 1));
}

// The two must not overlap.
template <class Target, class Source>
INLINE void copy(Target* target, const Source* source, Index count) {
  if (count < kLanes) return store(target, load(source, Part{count}), Part{count});
  // Copying some values twice is quicker than copying a part of a vector.
  const Index last = count - kLanes;
  for (Index at = 0; at < last; at += kLanes) store(target + at, load(source + at));
  store(target + last, load(source + last));
}

// The same with nothing to convert, and so twice as many values at a time.
INLINE void copy(Bfloat16* target, const Bfloat16* source, Index count) {
  const auto move = [=](Index at, auto bits, auto span) INLINED {
    store_bits(target + at, load_bits<decltype(bits)>(source + at, span), span);
  };
  if (count < kLanes) return move(0, HalfBits{}, Part{count});
  if (count < 2 * kLanes) {
    move(0, HalfBits{}, Whole{});
    return move(count - kLanes, HalfBits{}, Whole{});
  }
  const Index last = count - 2 * kLanes;
  for (Index at = 0; at < last; at += 2 * kLanes) move(at, Bits{}, Whole{});
  move(last, Bits{}, Whole{});
}

template <class Source>
INLINE void add(float* target, const Source* source, Index count) {
  for_each_vector(count, [=](Index at, auto span) INLINED {
    store(target + at, load(target + at, span) + load(source + at, span), span);
  });
}

template <class T>
INLINE void clear(T* target, Index count) {
  std::memset(target, 0, count * sizeof(T));
}

// The lanes of one half of `a` and of `b`, in turns.
template <int kFrom, int... kLane>
INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Bits{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

constexpr auto larger = [](Vector a, Vector b) INLINED { return a > b ? a : b; };

// Joins all lanes into one value, two at a time.
template <class Join>
INLINE float across(Vector value, Join join) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  UNROLL for (int round = 1; round < kLanes; round *= 2)
    value = join(interleave<0>(value, value, kAll), interleave<kLanes / 2>(value, value, kAll));
  return value[0];
}

INLINE float total(Vector value) {
  return across(value, [](Vector a, Vector b) INLINED { return a + b; });
}

INLINE void transpose(Vector (&square)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vector mixed[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(square[i], square[i + kLanes / 2], kAll);
      mixed[2 * i + 1] = interleave<kLanes / 2>(square[i], square[i + kLanes / 2], kAll);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
}
