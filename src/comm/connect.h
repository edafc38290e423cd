// Chooses a transport. All ranks call this together, and all get the same choice or the same error.
#pragma once

#include <memory>

#include "comm/network.h"
#include "isoshard/process_group.h"
#include "isoshard/settings.h"

namespace isoshard {

std::unique_ptr<Network> connect(const ProcessGroups& groups, const Settings& settings);

}  // namespace isoshard
