// Numbers as the reports write them.
#pragma once

#include <c10/util/StringUtil.h>

#include <iomanip>
#include <string>

namespace isoshard::parity {

inline std::string number(double value) { return c10::str(std::setprecision(value < 1e3 ? 3 : 6), value); }
inline std::string percent(double share) { return c10::str(std::setprecision(share < 0.1 ? 2 : 3), 100 * share, '%'); }

}  // namespace isoshard::parity
