// The AdamW update on any device: the CPU's kernels, an accelerator's, or ATen operators that do the same arithmetic.
#pragma once

#include <vector>

#include "isoshard/adamw.h"

namespace isoshard {

// What follows from the options and a step count that the CPU knows.
struct AdamSchedule {
  AdamSchedule(const AdamWOptions& options, double step);

  double decay;
  double root_correction;
  double step_size;
};

// Adds one to a step count, and returns it. The CPU waits if it lies on an accelerator.
double count_step(const at::Tensor& step);

// For parameters on one device and with one widened dtype, of which all or none have AMSGrad's state. Their step counts
// are all on that accelerator, or all equal.
void update_with_operators(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options);

}  // namespace isoshard
