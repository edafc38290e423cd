// The exception that isoshard throws.
#pragma once

#include <c10/util/StringUtil.h>

#include <stdexcept>

namespace isoshard {

// Its message names the cause and the fix. Python sees it as a `RuntimeError`.
class Error : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Error(const char* first, const Parts&... rest)
      : std::runtime_error(c10::str("isoshard: ", first, rest...)) {}
};

}  // namespace isoshard
