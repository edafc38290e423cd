// Chooses a transport. All ranks call this together, and all get the same choice or the same error.
#pragma once

#include <memory>

#include "comm/communicator.h"
#include "comm/roll_call.h"
#include "isoshard/process_group.h"
#include "isoshard/settings.h"

namespace isoshard {

struct Connection {
  std::unique_ptr<Communicator> transport;
  RollCall roll_call;
};

Connection connect(const ProcessGroups& groups, const Settings& settings);

}  // namespace isoshard
