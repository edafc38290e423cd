// The buffers of one rank's transfers. Fresh CPU memory costs a page fault for every 4 KiB, so it is used again.
// A step that repeats so gets the same addresses. Other devices' allocators lend idle buffers to the activations, so
// theirs are kept only on request.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

#include "device/bytes.h"
#include "device/side_stream.h"

namespace isoshard {

class BufferPool {
 public:
  explicit BufferPool(bool keeps_device_buffers) : keeps_device_buffers_(keeps_device_buffers) {}

  // A buffer is free again once no tensor refers to it. As in torch's allocators, it goes back to its own stream.
  at::Tensor take(std::int64_t bytes, c10::Device device) {
    const auto is_free = [](const at::Tensor& buffer) { return buffer.storage().use_count() == 1; };
    std::vector<at::Tensor>& kept = kept_[current_stream(device)];
    const at::Tensor* best = nullptr;
    for (const at::Tensor& buffer : kept) {
      const bool fits = buffer.numel() >= bytes && buffer.numel() <= 2 * bytes;
      if (fits && is_free(buffer) && (best == nullptr || buffer.numel() < best->numel())) best = &buffer;
    }
    if (best != nullptr) return view_bytes(*best, {0, bytes});

    // As much goes as comes, so the pool grows only when all of it is in use.
    std::int64_t to_free = bytes;
    std::erase_if(kept, [&](const at::Tensor& buffer) {
      const bool goes = to_free > 0 && is_free(buffer);
      if (goes) to_free -= buffer.numel();
      return goes;
    });
    const at::Tensor buffer = allocate_bytes(bytes, device);
    if (device.is_cpu() || keeps_device_buffers_) kept.push_back(buffer);

    std::erase_if(sizes_, [](const auto& entry) { return entry.first.expired(); });
    sizes_.emplace_back(buffer.storage().getWeakStorageImpl(), bytes);
    std::int64_t total = 0;
    for (const auto& entry : sizes_) total += entry.second;
    peak_bytes_ = std::max(peak_bytes_, total);
    return view_bytes(buffer, {0, bytes});
  }

  std::int64_t peak_bytes() const { return peak_bytes_; }

 private:
  bool keeps_device_buffers_;
  std::unordered_map<c10::Stream, std::vector<at::Tensor>> kept_;
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, std::int64_t>> sizes_;
  std::int64_t peak_bytes_ = 0;
};

}  // namespace isoshard
