// Enough of CUDA, and of MLX's device headers, to compile a kernel as C++.
#include "types.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline

#define threadIdx host::current.thread_position_in_threadgroup
#define blockDim host::current.threads_per_threadgroup
#define blockIdx host::current.threadgroup_position_in_grid

using __half = host::Half;
using __nv_bfloat16 = host::BFloat;

template <typename T>
struct PerAxis {
  T values[10];
  const T& operator[](int axis) const { return values[axis]; }
};
using Shape = PerAxis<int32_t>;
using Strides = PerAxis<int64_t>;

__attribute__((always_inline)) inline float
__shfl_xor_sync(uint32_t members, float value, int mask) {
  const uint32_t lane = host::current.thread_index_in_simdgroup;
  if (!(members >> lane & members >> (lane ^ mask) & 1)) host::fail("a shuffle leaves its mask");
  return host::shuffle_xor(value, mask);
}
