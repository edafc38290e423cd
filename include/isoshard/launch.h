// Finds the other ranks, from what a launcher has set or from a process group that the caller has made.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include "isoshard/process_group.h"
#include "isoshard/settings.h"

namespace isoshard {

// Collective. Joins the ranks of torchrun, mpirun or srun over Gloo. With no launcher it is one rank.
ProcessGroups groups_from_environment(const Settings& settings = Settings::from_environment());

// For a group of any back end. To give HSDP groups of its own, set `subgroup` in the result.
ProcessGroups groups_from(const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::Device device,
                          const Settings& settings = Settings::from_environment());

}  // namespace isoshard
