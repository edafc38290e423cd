// Tells whether two tensors have the same bits without bringing them together.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace isoshard {

// A hash of a plain tensor's elements in row order. It is the same for one build on one kind of device, so it is not
// for files that last. On an accelerator it makes the host wait.
std::uint64_t fingerprint_of(const at::Tensor& tensor);

}  // namespace isoshard
