// Just enough JSON writing for a safetensors header and a ledger's lines.
#pragma once

#include <c10/util/StringUtil.h>

#include <array>
#include <cstdio>
#include <string>
#include <vector>

namespace isoshard::json {

inline std::string text(const std::string& value) {
  std::string result = "\"";
  for (const char symbol : value) {
    if (symbol == '"' || symbol == '\\' || static_cast<unsigned char>(symbol) < ' ') {
      std::array<char, 7> escape{};
      std::snprintf(escape.data(), escape.size(), "\\u%04x", static_cast<unsigned char>(symbol));
      result += escape.data();
    } else {
      result += symbol;
    }
  }
  return result + '"';
}

inline std::string member(const std::string& key, const std::string& value) { return text(key) + ':' + value; }
inline std::string object(const std::vector<std::string>& members) { return '{' + c10::Join(",", members) + '}'; }
inline std::string numbers(const std::vector<std::int64_t>& values) { return '[' + c10::Join(",", values) + ']'; }

inline std::string texts(std::vector<std::string> values) {
  for (std::string& value : values) value = text(value);
  return '[' + c10::Join(",", values) + ']';
}

}  // namespace isoshard::json
