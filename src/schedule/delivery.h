// Tensors from any rank to any other, in one all-to-all.
#pragma once

#include <vector>

#include "comm/network.h"
#include "isoshard/engine.h"

namespace isoshard {

// Collective. See `Engine::deliver`.
void deliver(Network& network, const std::vector<Delivery>& sent, const std::vector<Delivery>& received);

}  // namespace isoshard
