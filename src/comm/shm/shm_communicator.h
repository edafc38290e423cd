// For CPU ranks on one host. Ranks write their pieces into one shared buffer and all compute straight from it, so the
// host holds one gathered copy of a unit, not one a rank.
#pragma once

#include <memory>

#include "comm/communicator.h"
#include "comm/control.h"
#include "comm/shm/segment.h"
#include "isoshard/settings.h"

namespace isoshard::shm {

struct Channels {
  std::unique_ptr<Control> control;
  std::unique_ptr<Communicator> world;
};

Channels open_channels(const std::shared_ptr<Segment>& segment, int rank, int ranks, std::shared_ptr<Meter> meter,
                       const Settings& settings, int first_rank = 0);

}  // namespace isoshard::shm
