// The activations that other kernels apply. Each lets a NaN pass, so that the update is skipped.
#pragma once

#include <stdexcept>

#include "simd.h"

namespace activation {

INLINE Vector magnitude(Vector z) { return (Vector)((Bits)z & 0x7fffffff); }

// e to the power of `z`, which must not be positive: 2^n times the series of what remains.
INLINE Vector exponential(Vector z) {
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the lowest bits.
  constexpr float kRounder = 12582912, kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // Below this, products of the result would be subnormal, which is slow.
  constexpr float kLeast = -60;
  const Vector shifted = z * kLog2E + kRounder, n = shifted - kRounder;
  const Vector r = z - n * kLn2High - n * kLn2Low;
  Vector series = splat(1.f / 720);
  UNROLL for (const float factorial : {120, 24, 6, 2, 1, 1}) series = series * r + 1 / factorial;
  return z < kLeast ? Vector{} : series * (Vector)(((Bits)shifted + 127) << 23);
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
