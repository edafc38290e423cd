// Finds the other ranks, from what a launcher has set or from a process group that the caller has made.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include "isoshard/process_group.h"
#include "isoshard/settings.h"

namespace isoshard {

// Collective. Joins the ranks of torchrun, mpirun or srun over Gloo. With no launcher it is one rank. Gloo copies an
// accelerator's tensors through the CPU, so for speed on GPUs, bring NCCL's group.
ProcessGroups groups_from_environment(c10::Device device = c10::kCPU,
                                      const Settings& settings = Settings::from_environment());

// Makes one of this host's accelerators the current one, by the launcher's rank, and returns it. Ranks share them if
// there are too few. It is the CPU if there is none, or if the program does not link LibTorch's library for it.
c10::Device take_device();

// For a group of any back end. To give HSDP groups of its own, set `subgroup` in the result.
ProcessGroups groups_from(const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::Device device);

}  // namespace isoshard
