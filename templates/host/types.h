// The GPU types that kernels use, in plain C++.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

struct uint3 {
  uint32_t x, y, z;
};

namespace host {

// A thread's coordinates, under Metal's names.
struct Thread {
  uint3 thread_position_in_grid, threads_per_grid;
  uint3 thread_position_in_threadgroup, threads_per_threadgroup;
  uint3 threadgroup_position_in_grid;
  uint32_t thread_index_in_simdgroup;
};

using Kernel = void (*)(void** buffers, const Thread& coordinates);

float shuffle_xor(float value, uint32_t mask);

// A 16-bit float with this many fraction bits, rounded to nearest even.
template <int fraction_bits>
struct Short {
  static constexpr int bias = (1 << (14 - fraction_bits)) - 1;
  static constexpr int infinity = (2 * bias + 1) << fraction_bits;
  uint16_t bits;

  void round_from(float value) {
    const int exponent = isfinite(value) && value != 0 ? ilogbf(value) : 1 - bias;
    const int scale = exponent > 1 - bias ? exponent : 1 - bias;
    int magnitude = isnan(value) ? 0x7fff : infinity;
    if (isfinite(value) && scale <= bias) {
      const int steps = (int)rintf(ldexpf(fabsf(value), fraction_bits - scale));
      magnitude = ((scale + bias - 1) << fraction_bits) + steps;
    }
    bits = (signbit(value) && !isnan(value) ? 0x8000 : 0) | magnitude;
  }

  operator float() const {
    const int magnitude = bits & 0x7fff, exponent = magnitude >> fraction_bits;
    const int scale = exponent ? exponent : 1;
    const int steps = magnitude - ((scale - 1) << fraction_bits);
    const float finite = ldexpf(steps, scale - bias - fraction_bits);
    const float value = magnitude < infinity ? finite : magnitude == infinity ? INFINITY : NAN;
    return bits & 0x8000 ? -value : value;
  }
};

struct Half : Short<10> {
  Half() = default;
  Half(float value) { round_from(value); }
};

// Explicit, because Metal has no implicit conversion from float to bfloat.
struct BFloat : Short<7> {
  BFloat() = default;
  explicit BFloat(float value) { round_from(value); }
};

} // namespace host
