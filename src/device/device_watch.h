// Checks on an accelerator that some tensors kept their bits. The host cannot learn the answer without waiting, so a
// change fails an assertion on the device, as a bad index does.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "isoshard/fingerprint.h"

namespace isoshard {

class DeviceWatch {
 public:
  // They lie on one device.
  void begin(const std::vector<at::Tensor>& tensors);
  void cancel() { *this = {}; }

  // Does nothing unless a watch has begun. A CUDA graph must capture both ends or neither.
  void end(const std::string& unit_name, const char* problem);

 private:
  std::vector<TensorPart> parts_;
  at::Tensor fingerprints_;
};

}  // namespace isoshard
