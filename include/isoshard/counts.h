// Integers to combine over ranks. No order of doing so can change the result, so exact sums travel in this form.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

namespace isoshard {

struct Counts {
  std::vector<std::int64_t> on_cpu;
  // Flat int64 on the engine's accelerator, or undefined, which counts as zeros. The CPU does not wait for it.
  at::Tensor on_device;
  // The largest of each, in place of the sum. None may then be negative.
  bool takes_maximum = false;

  // What the integers stand for. Ranks that differ in it get an error that says they "gave `if_different`".
  std::string kind;
  std::string if_different = "different things to add up";
};

}  // namespace isoshard
