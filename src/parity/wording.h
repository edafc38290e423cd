// Numbers as the reports write them.
#pragma once

#include <c10/util/StringUtil.h>

#include <iomanip>
#include <string>

namespace isoshard::parity {

inline constexpr const char* kHowToMatch =
    "Stock runs cannot be made to match bit for bit, since they round and add in other orders. Under `isoshard run "
    "--reproducible` they do, given the same micro-batches, dtypes and kind of device.";

inline std::string number(double value) { return c10::str(std::setprecision(value < 1e3 ? 3 : 6), value); }
inline std::string percent(double share) { return c10::str(std::setprecision(share < 0.1 ? 2 : 3), 100 * share, '%'); }

}  // namespace isoshard::parity
