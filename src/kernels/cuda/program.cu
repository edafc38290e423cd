// The program that NVRTC compiles. It has all that is particular to CUDA, so that the kernels themselves also compile
// for the CPU, where tests/simulator/host_kernels.cc takes this file's place.
#include "kernels/cuda/tables.h"

namespace isoshard::kernels::cuda {

template <typename T>
inline T read(const void* address) {
  __builtin_assume(__isGlobal(address));
  return *static_cast<const T*>(address);
}

template <typename T>
inline void write(void* address, T value) {
  __builtin_assume(__isGlobal(address));
  *static_cast<T*>(address) = value;
}

inline void atomic_add(unsigned* shared, unsigned value) { atomicAdd(shared, value); }
inline void atomic_max(unsigned* shared, unsigned value) { atomicMax(shared, value); }
inline void atomic_add(Count* global, Count value) { atomicAdd(reinterpret_cast<unsigned long long*>(global), value); }
inline void atomic_max(Count* global, Count value) { atomicMax(global, value); }

inline float square_root(float x) { return __fsqrt_rn(x); }
inline double square_root(double x) { return __dsqrt_rn(x); }
inline double multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }

}  // namespace isoshard::kernels::cuda

#include "kernels/cuda/all.h"

using namespace isoshard::kernels::cuda;

template <typename Kernel, int kBytes>
inline void run_block(const Table<Kernel, kBytes>& table) {
  __shared__ Scratch scratch;
#pragma unroll
  for (int phase = 0; phase < Kernel::kPhases; ++phase) {
    if (phase > 0) __syncthreads();
    run_thread(table, blockIdx.x, threadIdx.x, phase, scratch);
  }
}

#define ISOSHARD_EXPORT(Kernel, Size)                                                       \
  extern "C" __global__ void __launch_bounds__(kThreads)                                    \
      isoshard##Kernel##Size(const __grid_constant__ Table<Kernel, k##Size##Table> table) { \
    run_block(table);                                                                       \
  }
#define ISOSHARD_EXPORT_BOTH(Kernel) ISOSHARD_EXPORT(Kernel, Small) ISOSHARD_EXPORT(Kernel, Large)
ISOSHARD_FOR_EACH_KERNEL(ISOSHARD_EXPORT_BOTH)
