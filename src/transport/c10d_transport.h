// A transport over the user's c10d process group: Gloo or NCCL, on any number of hosts.
#pragma once

#include <memory>

#include "transport/c10d_calls.h"
#include "transport/transport.h"

namespace isoshard {

std::unique_ptr<Transport> make_c10d_transport(ProcessGroups groups, c10d_calls::Timeout timeout);

}  // namespace isoshard
