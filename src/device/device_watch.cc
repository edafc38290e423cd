#include "device/device_watch.h"

#include <ATen/ops/_assert_async.h>

#include <utility>

namespace isoshard {

void DeviceWatch::begin(const std::vector<at::Tensor>& tensors) {
  cancel();
  if (tensors.empty()) return;
  for (const at::Tensor& tensor : tensors) parts_.push_back({.values = tensor});
  fingerprints_ = additive_fingerprints(parts_, tensors.front().device());
}

void DeviceWatch::end(const std::string& unit_name, const char* problem) {
  // CUDA takes a message of up to 254 characters.
  constexpr std::size_t kLongestName = 40;
  const DeviceWatch begun = std::exchange(*this, {});
  if (!begun.fingerprints_.defined()) return;
  const at::Tensor now = additive_fingerprints(begun.parts_, begun.fingerprints_.device());
  at::_assert_async(now.eq(begun.fingerprints_).all(),
                    "isoshard: in unit '" + unit_name.substr(0, kLongestName) + "', " + problem);
}

}  // namespace isoshard
