// The exception that isoshard throws.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace isoshard {

// Its message names the cause and the fix. Python sees it as a `RuntimeError`.
class Error : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Error(const char* first, const Parts&... rest) : std::runtime_error(join("isoshard: ", first, rest...)) {}

 private:
  template <typename... Parts>
  static std::string join(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
  }
};

}  // namespace isoshard
