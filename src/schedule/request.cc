#include "schedule/request.h"

#include <algorithm>

namespace isoshard {

std::string activity_of(const Request& request) {
  const std::string unit = "unit '" + request.subject + "'";
  switch (request.purpose) {
    case Purpose::Enrol: return "setting up " + unit;
    case Purpose::Gather: return "gathering " + unit + " for a forward";
    case Purpose::EndForward: return "at the end of the forward of " + unit;
    case Purpose::Share: return "in " + request.subject;
    case Purpose::Backward: break;
  }
  if (request.stage == BackwardStage::Sharing) return "in " + request.subject + " during a backward";
  return request.subject.empty() ? "at the end of a backward" : "in the backward of " + unit;
}

std::vector<std::string> messages_of(const Requests& requests) {
  std::vector<std::string> messages;
  for (const auto& [first, end, request] : requests.runs())
    messages.insert(messages.end(), end - first, request.message);
  return messages;
}

bool all_need_the_same(const Requests& requests) {
  return requests.all([&](const Request& request) { return request.needed == requests.front().needed; });
}

std::vector<GroupId> agreed_prefetch(const Requests& requests) {
  std::vector<GroupId> groups;
  for (const GatherRequest& wanted : requests.front().prefetch) {
    const auto wants = [&](const Request& r) { return std::ranges::count(r.prefetch, wanted) > 0; };
    if (requests.all(wants)) groups.push_back(wanted.id);
  }
  return groups;
}

}  // namespace isoshard
