// Exact sums over tensors on any device. The host waits for a device only when a result is read.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>
#include <vector>

#include "isoshard/counts.h"
#include "kernels/exact_sum.h"

namespace isoshard {

// On a device, it sorts significands into one bin for each sign and exponent. Integer additions are exact in any order,
// so a GPU gives the CPU's result. The bins hold 2^36 elements on each rank.
class TensorSum {
 public:
  void add(double term) { on_host_.add(term); }
  void add(const kernels::ExactSum& sum) { on_host_.add(sum); }
  void add(const std::vector<at::Tensor>& tensors);

  // What lies on `device` stays there.
  Counts counts(c10::Device device) const;
  void add(const Counts& counts);

  kernels::ExactSum total() const;

 private:
  kernels::ExactSum on_host_;
  std::unordered_map<c10::Device, at::Tensor> bins_;
};

// The state of a p-norm: the sum of |x|^p or, for an infinite p, the largest |x|.
class PowerSum {
 public:
  explicit PowerSum(double power = 2) : power_(power) {}

  void add(const std::vector<at::Tensor>& tensors);

  Counts counts(c10::Device device) const;
  void add(const Counts& counts);

  double norm() const;

 private:
  void add_with_kernels(const at::Tensor& values, std::int64_t first, std::int64_t end);
  void add_on_threads(const at::Tensor& values);
  void add_with_operators(const std::vector<at::Tensor>& tensors);
  void note(double magnitude);

  double power_;
  TensorSum sum_;
  double largest_ = 0;
  std::unordered_map<c10::Device, at::Tensor> largest_on_;
};

}  // namespace isoshard
