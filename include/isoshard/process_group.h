// The c10d process groups that an engine runs on. Declared here without c10d's slow headers.
#pragma once

#include <c10/core/Device.h>

#include <memory>

namespace c10d {
class ProcessGroup;
}  // namespace c10d

namespace isoshard {

struct ProcessGroups {
  // Carries parameters and gradients on `device`. Null for a single rank.
  std::shared_ptr<c10d::ProcessGroup> data;

  // The same ranks in the same order, able to carry CPU tensors. It may be `data` itself.
  std::shared_ptr<c10d::ProcessGroup> control;

  c10::Device device = c10::kCPU;
};

}  // namespace isoshard
