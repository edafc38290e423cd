// One forward of one unit, as the stretch of autograd nodes that it made.
#pragma once

#include <memory>

#include "autograd/torch_internals.h"
#include "schedule/scheduled_group.h"

namespace isoshard {

struct Call {
  std::weak_ptr<ScheduledGroup> group;
  std::uint64_t thread = 0;
  internals::Sequence begin = 0;
  internals::Sequence end = 0;

  // The latest node that gathers the unit before it runs.
  internals::Sequence hooked = internals::kUnordered;
};

}  // namespace isoshard
