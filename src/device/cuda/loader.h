// Compiles the kernels with the NVRTC that torch ships, keeps them on disk, and launches them through CUDA's driver.
#pragma once

#include <dlfcn.h>

#include <array>
#include <climits>
#include <filesystem>
#include <functional>
#include <stdexcept>
#include <string>

#include "device/launcher.h"

namespace isoshard {

// A shared library that is opened while the program runs, so that the build needs neither it nor its headers. It is
// never closed.
class Library {
 public:
  explicit Library(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
    if (handle_ == nullptr) throw std::runtime_error(dlerror());
  }

  std::filesystem::path folder() const {
    std::array<char, PATH_MAX> origin{};
    if (dlinfo(handle_, RTLD_DI_ORIGIN, origin.data()) != 0) throw std::runtime_error(dlerror());
    return origin.data();
  }

  // The libraries that it depends on are searched too.
  bool has(const char* name) const { return dlsym(handle_, name) != nullptr; }

  template <typename Signature>
  Signature* function(const char* name) const {
    void* const address = dlsym(handle_, name);
    if (address == nullptr) throw std::runtime_error(dlerror());
    return reinterpret_cast<Signature*>(address);
  }

 private:
  void* handle_;
};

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
