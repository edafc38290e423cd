// A transport for CPU ranks on one host. Ranks write their pieces into one shared buffer and all compute straight
// from it, so the host holds one gathered copy of a unit, not one a rank.
#pragma once

#include <memory>

#include "comm/communicator.h"
#include "comm/shm/segment.h"
#include "isoshard/settings.h"

namespace isoshard::shm {

std::unique_ptr<Communicator> make_communicator(std::shared_ptr<Segment> segment, int rank, int ranks,
                                                const Settings& settings);

}  // namespace isoshard::shm
