// Copies rank 0's tensors to every rank.
#pragma once

#include <string>
#include <vector>

#include "schedule/coordinator.h"

namespace isoshard {

void broadcast(Coordinator& coordinator, const std::string& purpose, const std::vector<at::Tensor>& tensors);

}  // namespace isoshard
