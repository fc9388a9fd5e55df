// What a product multiplies: words of 32 bits, each holding neighbours along the summed axis.
//
// A word is one float32, two bfloat16 or four int8. The CPU multiplies two vectors of any of them
// in the same time, so one tile of registers and one layout of the operands serve all three.
#pragma once

#include "simd.h"

struct Pair {
  Bfloat16 values[2];
};

// A left operand's are unsigned, and a right one's signed.
struct Quad {
  std::uint8_t values[4];
};

// The values and the words that this library multiplies, but for `quantized.h`.
#ifdef BFLOAT16_PRODUCTS
using Factor = Bfloat16;
using Word = Pair;
#else
using Factor = float;
using Word = float;
#endif

constexpr Index kPerWord = sizeof(Word) / sizeof(Factor);

constexpr Index words(Index values) { return ceil_div(values, kPerWord); }

// `add(sums, left, right)` adds the dot product of each lane's two words to that lane's sum. A CPU
// that lacks the instruction gets the same result more slowly, which is how it is tested there.
template <class W>
struct Arithmetic;

template <>
struct Arithmetic<float> {
  using Sums = Vector;
  static INLINE Sums add(Sums sums, Bits left, Bits right) {
    return sums + (Vector)left * (Vector)right;
  }
};

template <>
struct Arithmetic<Pair> {
  using Sums = Vector;
  static INLINE Sums add(Sums sums, Bits left, Bits right) {
#ifdef HAS_BFLOAT16
    return _mm512_dpbf16_ps(sums, (__m512bh)right, (__m512bh)left);
#else
    sums += (Vector)(left & 0xffff0000) * (Vector)(right & 0xffff0000);
    return sums + (Vector)(left << 16) * (Vector)(right << 16);
#endif
  }
};

template <>
struct Arithmetic<Quad> {
  using Sums = Bits;
  static INLINE Sums add(Sums sums, Bits left, Bits right) {
#if defined(HAS_MASKS) && defined(__AVX512VNNI__)
    // With the intrinsic, GCC 12 copies each sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
#else
    UNROLL for (int shift = 0; shift < 32; shift += 8)
      sums += (left << shift >> 24) * (Bits)((Integers)(right << shift) >> 24);
#endif
    return sums;
  }
};

// One word in every lane.
template <class W>
INLINE Bits broadcast(const W* word) {
#ifdef HAS_MASKS
  // As a float, it goes from memory to all lanes at once.
  return (Bits)_mm512_set1_ps(load_bits<float>(word, Whole{}));
#else
  return load_bits<std::uint32_t>(word, Whole{}) + Bits{};
#endif
}

// Factors, each in the low bits of its lane.
template <class T, class Span>
INLINE Bits load_factors(const T* source, Span span) {
  if constexpr (kPerWord == 1) return (Bits)load(source, span);
  else if constexpr (std::is_same_v<T, Bfloat16>) return widened(load_bits<HalfBits>(source, span));
  else return widened(rounded(load(source, span)));
}

// A word for each column, from the first of `rows` rows that lie `stride` apart.
template <class T, class Span>
INLINE Bits words_down(const T* source, Index stride, Index rows, Span span) {
  const Bits first = load_factors(source, span);
  return kPerWord > 1 && rows > 1 ? first | load_factors(source + stride, span) << 16 : first;
}

// The words of the first of `count` values in a row. Zeros follow the last value.
template <class T>
INLINE Bits words_along(const T* source, Index count) {
  constexpr Index kValues = kPerWord * kLanes;
  if (std::is_same_v<T, Factor> && count >= kValues) return load_bits<Bits>(source, Whole{});
  Factor factors[kValues];
  UNROLL for (Index at = 0; at < kValues; at += kLanes) {
    const Index lanes = std::min(count - at, kLanes);
    store(factors + at, lanes > 0 ? load(source + at, Part{lanes}) : Vector{});
  }
  return load_bits<Bits>(factors, Whole{});
}

// The same memory, as another type. It is only ever read and written with `memcpy`.
template <class T>
T* as(void* memory) {
  return static_cast<T*>(memory);
}
