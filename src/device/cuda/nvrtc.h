// Compiles the kernels with the NVRTC that torch ships.
#pragma once

#include <string>

#include "device/cuda/library.h"

namespace isoshard {

// One of torch's own, such as libtorch_cuda.so.
Library open_torch_library(const std::string& name);

struct CompiledKernels {
  std::string cubin;
  std::string ptx;
  std::string log;  // With each kernel's use of registers.
};

// `architecture` is 90 for sm_90. It needs no GPU.
CompiledKernels compile_kernels(int architecture);

// All that the result depends on: the compiler, its options and the source.
std::string describe_compilation(int architecture);

}  // namespace isoshard
