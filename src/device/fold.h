// The cast, the scale and the ordered fold on tensors: vectorised kernels where they apply, and otherwise (GPUs, fp64,
// complex numbers) ATen operators that do the same arithmetic.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace isoshard {

// `to` is contiguous, and has as many elements as `from`.
void cast_into(const at::Tensor& from, const at::Tensor& to);

// Copies between the host and a device that do not wait for pinned memory. The host must wait for a `Fence` before it
// touches that memory again.
at::Tensor fetched_to(c10::Device device, const at::Tensor& tensor);
void queue_copy(const at::Tensor& from, const at::Tensor& to);

// fp32, or the dtype itself if that is wider.
at::ScalarType widened(at::ScalarType dtype);

// Multiplies in the widened dtype, and rounds once.
void scale_in_place(const at::Tensor& values, double factor);

struct FoldRule {
  double divisor = 1;
  std::optional<at::ScalarType> reduce_dtype;
};

// Rules 2 to 4 of docs/numerics.md. All tensors are flat and contiguous, and there is at least one term.
// `previous` is undefined or the gradient that is already there, which may be `total` itself.
void fold_into(const std::vector<at::Tensor>& terms, const at::Tensor& previous, const FoldRule& rule,
               const at::Tensor& total);

}  // namespace isoshard
