// Causes that no one tensor shows: they are told from which tensors differ, and from the rows of a table.
#pragma once

#include <vector>

#include "parity/expectation.h"

namespace isoshard::parity {

// `verdicts` are by pair, and have their own causes already.
void name_patterns(const Evidence& evidence, const Expectation& expectation, std::vector<Verdict>& verdicts);

}  // namespace isoshard::parity
