// Chooses kernels for the CPU that the program runs on.
#pragma once

#include <vector>

#include "kernels/cpu/kernels.h"

namespace isoshard::kernels {

// The variants that this CPU can run, slowest first.
std::vector<const Kernels*> supported();

const Kernels& fastest();

}  // namespace isoshard::kernels
