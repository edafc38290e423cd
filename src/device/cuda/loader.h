// Compiles the kernels with the NVRTC that torch ships, keeps them on disk, and launches them through CUDA's driver.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "device/cuda/library.h"
#include "device/launcher.h"

namespace isoshard {

// Opens one of torch's own libraries, such as libtorch_cuda.so.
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

// What `compile` gives, which `key` must determine. A damaged file is replaced, and a folder that cannot be written
// costs only time. The folder is ISOSHARD_CACHE, or else `isoshard` in the user's cache.
std::string cached_on_disk(const std::string& key, const std::function<std::string()>& compile);

// Loads the kernels onto a GPU. `current_stream` gives the calling thread's stream, as the driver names it.
Launcher load_with_driver(const Library& driver, int device, std::function<void*()> current_stream);

// Loads them with the machine's driver, to run on torch's streams.
Launcher load_on_cuda(int device);

}  // namespace isoshard
