// Copies one rank's tensors to every rank.
#pragma once

#include <string>
#include <vector>

#include "schedule/mesh.h"

namespace isoshard {

void broadcast(Mesh& mesh, int source, const std::string& purpose, const std::vector<at::Tensor>& tensors);

}  // namespace isoshard
