// Exact sums over tensors on any device. Each call waits for a device once.
#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>
#include <vector>

#include "kernels/exact_sum.h"

namespace isoshard {

void add_elements(kernels::ExactSum& sum, const std::vector<at::Tensor>& tensors);

// The state of a p-norm: the sum of |x|^p or, for an infinite p, the largest |x|.
class PowerSum {
 public:
  explicit PowerSum(double power = 2) : power_(power) {}

  void add(const std::vector<at::Tensor>& tensors);
  void add(const PowerSum& other);

  double norm() const;

  auto fields() { return std::tie(power_, sum_, largest_); }

 private:
  void add_with_kernels(const at::Tensor& values, std::int64_t first, std::int64_t end);
  void add_on_threads(const at::Tensor& values);
  void add_with_operators(const std::vector<at::Tensor>& tensors);
  void note(double magnitude);

  double power_;
  kernels::ExactSum sum_;
  double largest_ = 0;
};

}  // namespace isoshard
