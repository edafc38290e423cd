#include "isoshard/precision.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "isoshard/error.h"

namespace isoshard {
namespace {

bool is_castable(c10::ScalarType dtype) {
  return dtype == c10::kDouble || dtype == c10::kFloat || dtype == c10::kBFloat16 || dtype == c10::kHalf;
}

bool matches_any(const std::string& pattern, const std::vector<std::string>& names) {
  return std::ranges::any_of(
      names, [&](const std::string& name) { return ::fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0; });
}

// The fewest edits that make the pattern match some stretch of the name.
std::size_t edits_to_match(const std::string& pattern, const std::string& name) {
  std::vector<std::size_t> edits(name.size() + 1, 0);
  for (const char symbol : pattern) {
    std::vector<std::size_t> next(edits.size(), edits[0] + (symbol == '*' ? 0 : 1));
    for (std::size_t end = 1; end < edits.size(); ++end) {
      const std::size_t replace = edits[end - 1] + (symbol == name[end - 1] || symbol == '?' ? 0 : 1);
      next[end] =
          symbol == '*' ? std::min(edits[end], next[end - 1]) : std::min({replace, edits[end] + 1, next[end - 1] + 1});
    }
    edits = std::move(next);
  }
  return *std::ranges::min_element(edits);
}

}  // namespace

void Precision::validate() const {
  const auto check = [](const std::string& what, std::optional<c10::ScalarType> dtype) {
    if (dtype && !is_castable(*dtype)) {
      throw Error("", what, " is ", dtype_name(*dtype), ". Use float64, float32, bfloat16, float16 or None.");
    }
  };
  check("param_dtype", param_dtype);
  check("reduce_dtype", reduce_dtype);
  check("grad_dtype", grad_dtype);
  for (const Override& entry : overrides) check("the override for '" + entry.pattern + "'", entry.dtype);
}

c10::ScalarType Precision::compute_dtype(const std::vector<std::string>& names, c10::ScalarType stored) const {
  if (!is_castable(stored)) return stored;
  for (const Override& entry : overrides) {
    if (matches_any(entry.pattern, names)) return entry.dtype.value_or(stored);
  }
  return param_dtype.value_or(stored);
}

void require_match(const std::string& pattern, const std::vector<std::string>& names) {
  if (matches_any(pattern, names)) return;
  std::set<std::pair<std::size_t, std::string>> by_distance;
  for (const std::string& name : names) by_distance.emplace(edits_to_match(pattern, name), name);
  std::string nearest;
  int count = 0;
  for (auto entry = by_distance.begin(); entry != by_distance.end() && count < 3; ++entry, ++count) {
    nearest += (count == 0 ? " The nearest names are '" : ", '") + entry->second + "'";
  }
  throw Error("the override '", pattern, "' matches no parameter.", nearest, nearest.empty() ? "" : ".",
              " A pattern must match the whole name within the wrapped module; '*' stands for any text.");
}

std::string dtype_name(c10::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

}  // namespace isoshard
