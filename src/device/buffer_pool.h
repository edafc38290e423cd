// The buffers of one rank's transfers. Fresh CPU memory costs a page fault for every 4 KiB, so it is used again.
// Other devices' allocators do that themselves.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace isoshard {

class BufferPool {
 public:
  // A buffer is free again once no tensor refers to it.
  at::Tensor take(std::int64_t bytes, c10::Device device);
  std::int64_t peak_bytes() const { return peak_bytes_; }

 private:
  std::vector<at::Tensor> kept_;
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, std::int64_t>> sizes_;
  std::int64_t peak_bytes_ = 0;
};

}  // namespace isoshard
