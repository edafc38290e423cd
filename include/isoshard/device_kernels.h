// isoshard's own kernels on an accelerator. Where they cannot be used, ATen's operators give the same bits.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace isoshard {

// Empty if the kernels are in use on this accelerator. The first use compiles them and checks them against ATen.
std::string why_no_kernels(c10::Device device);

// By this process, on any device. ATen's operators are not counted.
std::int64_t count_launches();

// One kernel's work on made-up values, which are the same on every device.
struct KernelTrial {
  std::string name;
  std::int64_t bytes;  // That one run reads and writes.
  std::function<std::vector<at::Tensor>()> run;
};

std::vector<KernelTrial> kernel_trials(c10::Device device, std::int64_t elements);

}  // namespace isoshard
