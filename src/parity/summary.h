// Puts the worst verdicts first, and says in plain words what they add up to.
#pragma once

#include "isoshard/comparison.h"

namespace isoshard::parity {

void summarise(Diagnosis& diagnosis);

}  // namespace isoshard::parity
