// A named range in `torch.profiler` traces. It costs next to nothing while no profiler runs.
#pragma once

#include <ATen/record_function.h>

#include <string>

namespace isoshard {

class TraceRange {
 public:
  explicit TraceRange(const char* activity, const std::string& unit = "") : range_(at::RecordScope::USER_SCOPE) {
    if (!range_.isActive()) return;
    name_ = std::string("isoshard::") + activity + (unit.empty() ? "" : " (" + unit + ")");
    range_.before(name_.c_str());
  }

 private:
  std::string name_;
  at::RecordFunction range_;
};

}  // namespace isoshard
