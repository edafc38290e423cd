#include "kernels/cpu/kernels.h"

namespace isoshard::kernels {

extern const Kernels portable;
#if defined(__x86_64__)
extern const Kernels avx2;
extern const Kernels avx512;
#endif

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> variants{&portable};
#if defined(__x86_64__)
  // Every CPU with AVX2 also has the F16C conversions.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) variants.push_back(&avx2);
  if (__builtin_cpu_supports("avx512f")) variants.push_back(&avx512);
#endif
  return variants;
}

const Kernels& fastest() {
  static const Kernels& chosen = *supported().back();
  return chosen;
}

}  // namespace isoshard::kernels
