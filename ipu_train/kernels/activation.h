// The activations that other kernels apply. Each lets a NaN pass, so that the update is skipped.
#pragma once

#include <stdexcept>

#include "simd.h"

namespace activation {

constexpr float kLog2E = 1.44269504f;

INLINE Vector magnitude(Vector z) { return (Vector)((Bits)z & 0x7fffffff); }

// e to the power of `z`, which must not be positive: 2^n times the series of what remains.
INLINE Vector exponential(Vector z) {
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // Below this, products of the result would be subnormal, which is slow.
  constexpr float kLeast = -60;
  const Vector shifted = z * kLog2E + kRounder, n = shifted - kRounder;
  const Vector r = z - n * kLn2High - n * kLn2Low;
  Vector series = splat(1.f / 720);
  UNROLL for (const float factorial : {120, 24, 6, 2, 1, 1}) series = series * r + 1 / factorial;
  return z < kLeast ? Vector{} : series * (Vector)(((Bits)shifted + 127) << 23);
}

// 2 to the power of `z`, within 1.1e-4, which is a twentieth of bfloat16's rounding. `z` must be
// below 128.
INLINE Vector rough_power_of_two(Vector z) {
  constexpr float kLeast = -86;  // As in `exponential`.
  const Vector bounded = z < kLeast ? splat(kLeast) : z;
  const Vector shifted = bounded + (kRounder + 127), r = bounded - (shifted - (kRounder + 127));
  const Vector series = ((0.05500911f * r + 0.24221166f) * r + 0.69328299f) * r + 1;
  return series * (Vector)((Bits)shifted << 23);
}

// `of(z)` is the activation, and `back(z, g)` is `g` times its derivative. A backward pass stores
// that product if the activation is `kCostly`, and otherwise computes it twice. With
// `kFromOutput`, `back` may be given `of(z)` in place of `z`.

struct Identity {
  static constexpr bool kCostly = false, kFromOutput = true;
  static INLINE Vector of(Vector z) { return z; }
  static INLINE Vector back(Vector, Vector g) { return g; }
};

struct Relu {
  static constexpr bool kCostly = false, kFromOutput = true;
  static INLINE Vector of(Vector z) { return z < 0 ? Vector{} : z; }
  static INLINE Vector back(Vector z, Vector g) { return z > 0 ? g : Vector{}; }
};

struct Relu6 {
  static constexpr bool kCostly = false, kFromOutput = true;
  static INLINE Vector of(Vector z) { return Relu::of(z > 6 ? splat(6) : z); }
  static INLINE Vector back(Vector z, Vector g) { return z < 6 ? Relu::back(z, g) : Vector{}; }
};

struct HardSwish {
  static constexpr bool kCostly = false, kFromOutput = false;
  static INLINE Vector of(Vector z) { return z * (Relu6::of(z + 3) * (1.f / 6)); }
  static INLINE Vector back(Vector z, Vector g) {
    return z >= 3 ? g : Relu::back(z + 3, g * (z * (1.f / 3) + 0.5f));
  }
};

struct Silu {
  static constexpr bool kCostly = true, kFromOutput = false;
  static INLINE Vector sigmoid(Vector z) {
    const Vector e = exponential(-magnitude(z));
    return (z < 0 ? e : splat(1)) / (1 + e);
  }
  static INLINE Vector of(Vector z) { return z * sigmoid(z); }
  static INLINE Vector back(Vector z, Vector g) {
    const Vector s = sigmoid(z);
    return g * s * (1 + z * (1 - s));
  }
};

// The exact kind, with the normal distribution from Abramowitz and Stegun's formula 26.2.17, which
// is within 7.5e-8.
struct Gelu {
  static constexpr bool kCostly = true, kFromOutput = false;
  static INLINE Vector density(Vector z) { return 0.398942280f * exponential(-0.5f * z * z); }
  static INLINE Vector distribution(Vector z) {
    const Vector t = 1 / (1 + 0.2316419f * magnitude(z));
    Vector series = splat(1.330274429f);
    UNROLL for (const float b : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
      series = series * t + b;
    const Vector tail = density(z) * series * t;
    return z < 0 ? tail : 1 - tail;
  }
  static INLINE Vector of(Vector z) { return z * distribution(z); }
  static INLINE Vector back(Vector z, Vector g) { return g * (distribution(z) + z * density(z)); }
};

// The approximation by tanh, which is `z` times the sigmoid of an odd cubic.
struct TanhGelu {
  static constexpr bool kCostly = true, kFromOutput = false;
  static constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
  static INLINE Vector gate(Vector z) { return Silu::sigmoid(z * (kLinear + kCubic * z * z)); }
  static INLINE Vector of(Vector z) { return z * gate(z); }
  static INLINE Vector back(Vector z, Vector g) {
    const Vector s = gate(z);
    return g * s * (1 + z * (1 - s) * (kLinear + 3 * kCubic * z * z));
  }
};

// Either GELU in half the steps, for a result that is about to be rounded to bfloat16. It is `z`
// times the sigmoid of an odd polynomial, which for the exact kind is fitted to within 3.2e-5.
template <class Kind>
struct RoughGelu {
  static constexpr bool kIsExact = std::is_same_v<Kind, Gelu>;
  static constexpr float kLinear = kIsExact ? 1.59524494f : TanhGelu::kLinear;
  static constexpr float kCubic = kIsExact ? 7.38648655e-2f : TanhGelu::kCubic;
  static constexpr float kQuintic = kIsExact ? -6.8495344e-4f : 0;
  // Beyond this the gate is 0 or 1, and the polynomial would turn back.
  static constexpr float kEdge = 6;

  static INLINE Vector bounded(Vector z) {
    const Vector below = z > kEdge ? splat(kEdge) : z;
    return below < -kEdge ? splat(-kEdge) : below;
  }
  static INLINE Vector gate(Vector z) {
    const Vector square = z * z;
    const Vector factor = (-kLog2E * kQuintic * square - kLog2E * kCubic) * square - kLog2E * kLinear;
    return 1 / (1 + rough_power_of_two(z * factor));
  }
  static INLINE Vector of(Vector z) { return z * gate(bounded(z)); }
  static INLINE Vector back(Vector unbounded, Vector g) {
    const Vector z = bounded(unbounded), s = gate(z), square = z * z;
    const Vector steepness = (5 * kQuintic * square + 3 * kCubic) * square + kLinear;
    return g * (s + z * (s - s * s) * steepness);
  }
};

// The quickest form of an activation whose results are stored as `Element`.
template <class Kind>
auto for_elements(Kind kind) {
  constexpr bool kIsGelu = std::is_same_v<Kind, Gelu> || std::is_same_v<Kind, TanhGelu>;
  if constexpr (kIsGelu && !kIsFloat) return RoughGelu<Kind>{};
  else return kind;
}

// In the order of `ACTIVATIONS` in `norm_ops.py`.
enum Kind { kIdentity, kRelu, kRelu6, kHardSwish, kSilu, kGelu, kTanhGelu };

template <class Use>
void with(Index kind, Use use) {
  switch (kind) {
    case kIdentity: return use(Identity{});
    case kRelu: return use(Relu{});
    case kRelu6: return use(Relu6{});
    case kHardSwish: return use(HardSwish{});
    case kSilu: return use(Silu{});
    case kGelu: return use(Gelu{});
    case kTanhGelu: return use(TanhGelu{});
  }
  throw std::invalid_argument("There is no such activation.");
}

}  // namespace activation
