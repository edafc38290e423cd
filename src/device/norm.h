// The exact norm of tensors on any device, and their scaling by a factor that may lie there too.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "device/sums.h"

namespace isoshard {

// Scalars, on the accelerator if any of the tensors was on one.
struct QueuedNorm {
  at::Tensor norm;   // fp64
  at::Tensor scale;  // fp64: what clips by the norm.
  at::Tensor narrow_norm;
};

// The state of a p-norm: the sum of |x|^p or, for an infinite p, the largest |x|.
class PowerSum {
 public:
  explicit PowerSum(double power = 2) : power_(power) {}

  void add(const std::vector<at::Tensor>& tensors);

  // What lies on `device` stays there.
  Counts counts(c10::Device device) const;
  void add(const Counts& counts);

  // The CPU does not wait.
  QueuedNorm queue_norm(double max_norm) const;

 private:
  bool has_kernels() const;
  void add_with_kernels(const at::Tensor& values, std::int64_t first, std::int64_t end);
  void add_on_threads(const at::Tensor& values);
  // Returns the tensors that the kernels cannot take.
  std::vector<at::Tensor> add_on_accelerator(const std::vector<at::Tensor>& tensors);
  void add_with_operators(const std::vector<at::Tensor>& tensors);
  void note(double magnitude);
  void note(const at::Tensor& bits);

  // The state's two parts, as integers. The second may be undefined.
  std::vector<std::int64_t> on_cpu() const;
  const at::Tensor& on_device() const;

  double power_;
  TensorSum sum_;
  double largest_ = 0;
  at::Tensor largest_on_device_;  // The bits of a double, which are in its order, with NaN last.
};

// Multiplies in the widened dtype, and rounds once. `factor` is an fp64 scalar. The CPU waits only if that is on an
// accelerator and a tensor is not.
void scale_all(const std::vector<at::Tensor>& tensors, const at::Tensor& factor);

}  // namespace isoshard
