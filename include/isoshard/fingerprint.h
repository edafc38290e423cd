// Tells whether two tensors have the same bits without bringing them together.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace isoshard {

// A hash of a plain tensor's elements in row order. It is the same for one build on one kind of device, so it is not
// for files that last. On an accelerator it makes the CPU wait.
std::uint64_t fingerprint_of(const at::Tensor& tensor);

struct TensorPart {
  at::Tensor values;  // Undefined counts as empty.
  // Where it lies in the whole tensor. Both are empty if it is the whole.
  std::vector<std::int64_t> offsets;
  std::vector<std::int64_t> whole_shape;
  double divisor = 1;  // Of floating-point values, once they are widened.
};

// One int64 for each part, on the `device` where all lie. The CPU does not wait for them. Only the low 32 bits count,
// and in those the parts of a tensor add up to the whole, however it is cut. Ledgers hold them, so they never change.
at::Tensor additive_fingerprints(const std::vector<TensorPart>& parts, c10::Device device);

}  // namespace isoshard
