// The buffers of one rank's transfers. Fresh CPU memory costs a page fault for every 4 KiB, so it is used again.
// A step that repeats so gets the same addresses. Other devices' allocators lend idle buffers to the activations, so
// theirs are kept only on request.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

namespace isoshard {

class BufferPool {
 public:
  explicit BufferPool(bool keeps_device_buffers) : keeps_device_buffers_(keeps_device_buffers) {}

  // A buffer is free again once no tensor refers to it. As in torch's allocators, it goes back to its own stream.
  at::Tensor take(std::int64_t bytes, c10::Device device);
  std::int64_t peak_bytes() const { return peak_bytes_; }

 private:
  bool keeps_device_buffers_;
  std::unordered_map<c10::Stream, std::vector<at::Tensor>> kept_;
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, std::int64_t>> sizes_;
  std::int64_t peak_bytes_ = 0;
};

}  // namespace isoshard
