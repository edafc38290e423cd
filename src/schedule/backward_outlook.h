// What can be told of a backward from its graph, before any of it has run.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "schedule/backward_progress.h"

namespace isoshard {

class BackwardOutlook {
 public:
  // `groups` are all of one mesh's.
  BackwardOutlook(BackwardProgress& progress, const std::vector<ScheduledRef>& groups);

  // Backwards with the same one send the same requests, unless something that the graph hides is different: a nested
  // backward, or a custom function that returns no gradient.
  std::uint64_t signature() const { return signature_; }

  bool reaches(const Parameter& parameter) const { return lookups_.contains(&parameter); }
  // At least as many as the rows that its lookups touch, or zero if that is not known.
  std::int64_t lookups_of(const Parameter& parameter) const { return reaches(parameter) ? lookups_.at(&parameter) : 0; }

 private:
  void add(std::uint64_t word);
  void add_settings(ScheduledGroup& group);

  std::uint64_t signature_ = 1;
  std::unordered_map<const Parameter*, std::int64_t> lookups_;
};

}  // namespace isoshard
