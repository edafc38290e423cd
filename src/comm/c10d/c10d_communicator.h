// A transport over the user's c10d process group: Gloo or NCCL, on any number of hosts.
#pragma once

#include <memory>

#include "comm/c10d/c10d_calls.h"
#include "comm/communicator.h"
#include "isoshard/settings.h"

namespace isoshard {

std::unique_ptr<Communicator> make_c10d_communicator(ProcessGroups groups, const Settings& settings);

}  // namespace isoshard
