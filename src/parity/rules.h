// Names the cause of one parameter's difference, and its fix.
#pragma once

#include "parity/evidence.h"
#include "parity/expectation.h"

namespace isoshard::parity {

// Fills in the verdict's cause, confidence, explanation, fix and factor. `any_weights_differ` is for the whole run.
void name_cause(const Pair& pair, const Evidence& evidence, const Expectation& expectation, bool any_weights_differ,
                Verdict& verdict);

}  // namespace isoshard::parity
