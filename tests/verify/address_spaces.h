// Metal's names in C++ for OpenCL. Only the address spaces matter: nothing is run.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define METAL_FUNC inline __attribute__((always_inline))
#define device __global
#define constant __constant
#define thread __private

using int32_t = int;
using int64_t = long;
using uint32_t = unsigned int;
using ushort = unsigned short;
using float16_t = half;
using bfloat16_t = short;
using uint3 = unsigned int __attribute__((ext_vector_type(3)));

namespace metal {
float simd_shuffle_xor(float value, ushort mask);
inline float abs(float value) { return __builtin_fabsf(value); }
namespace precise {
float rsqrt(float value);
}
} // namespace metal
