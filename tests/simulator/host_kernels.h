// The text of src/kernels/cuda/, compiled for the host. A launch runs every thread of every block in turn.
// It needs no torch, so that it can be built under the sanitizers in seconds.
#pragma once

#include <cstddef>

namespace host_kernels {

// Is told of every access to a device's global memory.
class Watcher {
 public:
  virtual ~Watcher() = default;
  virtual void note(const void* address, std::size_t bytes, bool writes) = 0;
};

// Throws if there is no such kernel, or if an access is not aligned as a GPU needs. `watcher` may be null.
void launch(const char* kernel, unsigned blocks, const void* table, Watcher* watcher);

}  // namespace host_kernels
