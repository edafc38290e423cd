// The c10d process groups that an engine runs on. Declared here without c10d's slow headers.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <vector>

namespace c10d {
class ProcessGroup;
}  // namespace c10d

namespace isoshard {

struct ProcessGroups {
  // Carries parameters and gradients on `device`. Null for a single rank.
  std::shared_ptr<c10d::ProcessGroup> data;

  // The same ranks in the same order, able to carry CPU tensors, or null. The ranks use it, or else `data`, to tell
  // each other where the engine's own control channel is.
  std::shared_ptr<c10d::ProcessGroup> control;

  c10::Device device = c10::kCPU;

  // Gives a group like `data` for some of its ranks, such as an HSDP replica or a host. Those ranks call it together.
  // If it is empty or gives null, their transfers run on `data`, and so wait for all ranks. If it is empty, hosts are
  // not told apart.
  std::function<std::shared_ptr<c10d::ProcessGroup>(const std::vector<int>& ranks)> subgroup;
};

}  // namespace isoshard
