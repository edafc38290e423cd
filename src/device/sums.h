// Exact sums over tensors on any device. The CPU waits for a device only when it reads a result.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "isoshard/counts.h"
#include "kernels/exact_sum.h"

namespace isoshard {

// Calls `body` with all the elements, flat, a few million at a time. Small tensors share a slice.
void for_each_slice(const std::vector<at::Tensor>& tensors, const std::function<void(const at::Tensor&)>& body);

// On an accelerator it keeps the integers of kernels/formats.h. Their additions are exact in any order, so a GPU gives
// the CPU's result.
class TensorSum {
 public:
  void add(double term) { on_cpu_.add(term); }
  void add(const kernels::ExactSum& sum) { on_cpu_.add(sum); }
  void add(const std::vector<at::Tensor>& tensors);

  // What lies on `device` stays there.
  Counts counts(c10::Device device) const;
  void add(const Counts& counts);

  // The CPU waits.
  kernels::ExactSum total() const;

  // The two parts of the total. The second is undefined if nothing has been added on an accelerator.
  const kernels::ExactSum& on_cpu() const { return on_cpu_; }
  const at::Tensor& on_device() const { return on_device_; }
  // For a kernel to add to. They lie where they first did.
  const at::Tensor& integers_on(c10::Device device);

 private:
  void add_integers(const at::Tensor& integers);

  kernels::ExactSum on_cpu_;
  at::Tensor on_device_;
};

// As `ExactSum::value`, for the integers of a sum that is not negative. It is a scalar on their device.
at::Tensor rounded_with_operators(const at::Tensor& integers);

}  // namespace isoshard
