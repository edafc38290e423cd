// Which dtype each parameter computes in, and how its gradient is summed.
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string>
#include <vector>

namespace isoshard {

struct Override {
  std::string pattern;                   // A glob on the parameter's name within its unit.
  std::optional<c10::ScalarType> dtype;  // Unset keeps the stored dtype.
};

struct Precision {
  std::optional<c10::ScalarType> param_dtype;   // Unset keeps each stored dtype.
  std::optional<c10::ScalarType> reduce_dtype;  // A narrow one rounds the running total after each backward.
  std::vector<Override> overrides;              // The first that matches wins.
  std::optional<c10::ScalarType> grad_dtype;    // A cast copy accepts a gradient this wide from autograd.

  // Throws unless every dtype here is fp64, fp32, bf16 or fp16.
  void validate() const;

  // A tied parameter has several names. Integers, bools, 8-bit floats and complex numbers are never cast.
  c10::ScalarType compute_dtype(const std::vector<std::string>& names, c10::ScalarType stored) const;
};

// Throws, and suggests near names, if the pattern matches none of the names.
void require_match(const std::string& pattern, const std::vector<std::string>& names);

// The name that Python gives the dtype, such as "bfloat16".
std::string dtype_name(c10::ScalarType dtype);

}  // namespace isoshard
