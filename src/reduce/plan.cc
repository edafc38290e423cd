#include "isoshard/plan.h"

#include <algorithm>
#include <functional>

#include "device/bytes.h"
#include "device/fold.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

using PlannedUnit = std::vector<PlannedParameter>;
using DtypeOf = std::function<at::ScalarType(const PlannedParameter&)>;

// The parameter, its gradient and two moments.
constexpr int kCopies = 4;

at::ScalarType gradient_dtype(const PlannedParameter& p) {
  return p.is_table ? widened(p.compute_dtype) : p.compute_dtype;
}

Layout planned_layout(const PlannedUnit& unit, const DtypeOf& dtype_of, int owners, bool is_replicated = false) {
  std::vector<Extent> extents;
  for (const PlannedParameter& parameter : unit) {
    const bool is_kept_by_all = parameter.shape.empty() && !is_replicated;
    extents.push_back(
        extent_of(is_kept_by_all ? std::vector<std::int64_t>{owners} : parameter.shape, dtype_of(parameter)));
  }
  return {std::move(extents), owners};
}

std::int64_t first_ranks_bytes(const Layout& layout) {
  std::int64_t bytes = 0;
  for (const ByteRange& piece : layout.pieces_in_parcel(0)) bytes += piece.size;
  return bytes;
}

std::int64_t bytes_to_other_owners(const Layout& layout) {
  std::int64_t bytes = 0;
  for (int owner = 1; owner < layout.ranks(); ++owner) bytes += layout.parcel_bytes(owner);
  return bytes;
}

Plan plan_replicas(const std::vector<PlannedUnit>& units, int ranks) {
  Plan result{"replicate"};
  for (const PlannedUnit& unit : units) {
    PlannedUnit cast;
    std::copy_if(unit.begin(), unit.end(), std::back_inserter(cast),
                 [](const PlannedParameter& p) { return p.compute_dtype != p.stored_dtype; });
    result.stored += kCopies * first_ranks_bytes(planned_layout(unit, &PlannedParameter::stored_dtype, 1));
    result.gathered += planned_layout(cast, &PlannedParameter::compute_dtype, 1).whole_bytes();
    result.gather_bytes += planned_layout(unit, &PlannedParameter::stored_dtype, ranks, true).gather_bytes(0);
    result.exchange_bytes += bytes_to_other_owners(planned_layout(unit, gradient_dtype, ranks, true));
  }
  return result;
}

Plan plan_shards(const char* name, const std::vector<PlannedUnit>& units, int shards, bool reshards, bool relays) {
  Plan result{name};
  std::int64_t largest_block = 0;
  for (const PlannedUnit& unit : units) {
    const Layout gathered = planned_layout(unit, &PlannedParameter::compute_dtype, shards);
    const bool stays = !reshards || &unit == &units.back();
    result.stored += kCopies * first_ranks_bytes(planned_layout(unit, &PlannedParameter::stored_dtype, shards));
    result.gathered += stays ? gathered.whole_bytes() : 0;
    largest_block = std::max(largest_block, stays ? 0 : gathered.whole_bytes());
    result.gather_bytes += (stays ? 1 : 2) * gathered.gather_bytes(0);
    result.exchange_bytes += bytes_to_other_owners(planned_layout(unit, gradient_dtype, shards));
    const auto sum_dtype = [](const PlannedParameter& p) {
      return widened(c10::promoteTypes(p.stored_dtype, p.compute_dtype));
    };
    if (relays) result.exchange_bytes += planned_layout(unit, sum_dtype, shards).parcel_bytes(0);
  }
  result.gathered += largest_block;
  return result;
}

}  // namespace

std::vector<Plan> plan(const std::vector<PlannedUnit>& units, int ranks, int shards) {
  if (ranks < 1 || ranks > kMostPlannedRanks || shards < 1 || ranks % shards != 0) {
    throw Error("cannot plan ", shards, " shards on ", ranks, " ranks. Give from 1 to ", kMostPlannedRanks,
                " ranks, and a number of shards that divides them.");
  }
  std::vector<Plan> plans{plan_replicas(units, ranks), plan_shards("zero2", units, ranks, false, false),
                          plan_shards("full", units, ranks, true, false)};
  if (shards < ranks) plans.push_back(plan_shards("hsdp", units, shards, true, true));
  return plans;
}

}  // namespace isoshard
