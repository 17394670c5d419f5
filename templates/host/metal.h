// Enough of the Metal Shading Language to compile a kernel as C++.
#include "types.h"

using uint = unsigned int;
using ushort = unsigned short;

using float16_t = host::Half;
using bfloat16_t = host::BFloat;

#define METAL_FUNC inline
#define device
#define constant
#define thread

namespace metal {

__attribute__((always_inline)) inline float simd_shuffle_xor(float value, ushort mask) {
  return host::shuffle_xor(value, mask);
}

inline float abs(float value) { return fabsf(value); }

namespace precise {
inline float rsqrt(float value) { return 1.0f / sqrtf(value); }
} // namespace precise

} // namespace metal

using namespace metal;

#pragma GCC poison double
