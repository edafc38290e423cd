#include "isoshard/plan.h"

#include <ATen/core/functional.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "isoshard/error.h"
#include "reduce/costs.h"

namespace isoshard {
namespace {

// The parameter, its gradient and two moments.
constexpr int kCopies = 4;

// From NCCL's issue 1685: 3.3 GB on each of a host's eight H100s. With more peers it gives each fewer channels.
constexpr std::int64_t kBytesForAPeer = 448 << 20;
constexpr int kMostPeers = 7;

struct Sharding {
  const char* name;
  int shards;
  bool is_replicated = false;
  bool reshards = true;
};

std::int64_t first_ranks_bytes(const Layout& layout) {
  std::int64_t bytes = 0;
  for (const ByteRange& piece : layout.pieces_in_parcel(0)) bytes += piece.size;
  return bytes;
}

void require_plannable(const PlannedJob& job) {
  if (job.ranks < 1 || job.ranks > kMostPlannedRanks || job.shards < 1 || job.ranks % job.shards != 0) {
    throw Error("cannot plan ", job.shards, " shards on ", job.ranks, " ranks. Give from 1 to ", kMostPlannedRanks,
                " ranks, and a number of shards that divides them.");
  }
  if (job.ranks_per_host < 1 || job.ranks % job.ranks_per_host != 0) {
    throw Error("cannot plan ", job.ranks, " ranks on hosts of ", job.ranks_per_host,
                ". Give a number of ranks per host that divides them.");
  }
  if (job.micro_batches < 1 || job.micro_batches > kMostPlannedMicroBatches) {
    throw Error("cannot plan ", job.micro_batches, " micro-batches in a step. Give from 1 to ",
                kMostPlannedMicroBatches, ".");
  }
}

std::vector<Turn> turns_of_first_rank(const PlannedJob& job, const Sharding& sharding) {
  const bool has_fillers = job.micro_batches % job.ranks != 0;
  const Deal deal(job.is_reproducible && has_fillers ? ReductionTree() : job.tree, job.micro_batches, job.ranks,
                  job.ranks_per_host, job.is_reproducible && !sharding.is_replicated ? sharding.shards : 1);
  std::vector<Turn> turns(deal.turns());
  for (std::int64_t index = 0; index < deal.turns(); ++index) turns[index] = deal.turn_of(deal.micro_batch(0, index));
  return turns;
}

class Planner {
 public:
  Planner(const PlannedJob& job, Sharding sharding)
      : job_(job), sharding_(sharding), turns_(turns_of_first_rank(job, sharding)), plan_{sharding.name} {}

  Plan plan(const PlannedModel& units) {
    Cost reductions;
    for (auto parameters = units.begin(); parameters != units.end(); ++parameters) {
      const PlannedUnit unit(*parameters, sharding_.shards, sharding_.is_replicated);
      // A model's blocks are mostly alike, and the tables of a large job take a while.
      if (parameters == units.begin() || *parameters != parameters[-1]) {
        reductions = cost_of_reductions(unit, job_, turns_);
      }
      add_reductions(unit, reductions);
      sharding_.is_replicated ? add_replica(unit) : add_shards(unit, /*is_root=*/parameters + 1 == units.end());
    }
    const int hosts = job_.ranks / job_.ranks_per_host;
    plan_.gathered += largest_block_;
    plan_.buffers += gather_buffers_;
    plan_.connections = job_.is_on_gpus ? kBytesForAPeer * std::min(job_.ranks_per_host - 1, kMostPeers) : 0;
    plan_.within_host = std::llround(within_hosts_ / hosts);
    plan_.between_hosts = std::llround(between_hosts_ / hosts);
    plan_.ring_between_hosts = std::llround(ring_ / hosts);
    return plan_;
  }

 private:
  double count_turns() const { return static_cast<double>(turns_.size()); }

  void add_reductions(const PlannedUnit& unit, const Cost& cost) {
    plan_.exchange_bytes += cost.sent;
    plan_.gather_bytes += cost.sent_to_spread;
    // Each stage of one exchange runs beside the next unit's earlier stage.
    plan_.buffers = std::max(plan_.buffers, cost.buffers);
    plan_.hidden_sums += cost.hidden_sums;
    plan_.hops = std::max(plan_.hops, cost.hops);
    within_hosts_ += cost.within_hosts;
    between_hosts_ += cost.between_hosts;

    const auto sum = static_cast<double>(unit.layout(planned_sum_dtype).whole_bytes());
    const int shards = sharding_.is_replicated ? 1 : sharding_.shards;
    ring_ += count_turns() * ring_bytes_between_hosts(sum, shards, 1, job_) +
             2 * ring_bytes_between_hosts(sum / shards, job_.ranks / shards, shards, job_);
  }

  void add_replica(const PlannedUnit& unit) {
    const Layout stored = unit.layout(&PlannedParameter::stored_dtype);
    const Layout computed = unit.layout(&PlannedParameter::compute_dtype);
    for (std::size_t index = 0; index < stored.parameters(); ++index) {
      const PlannedParameter& parameter = unit.parameters[index];
      plan_.stored += kCopies * stored.in_whole(index).size;
      if (parameter.compute_dtype != parameter.stored_dtype) plan_.gathered += aligned(computed.in_whole(index).size);
    }
  }

  void add_shards(const PlannedUnit& unit, bool is_root) {
    const Layout gathered = unit.layout(&PlannedParameter::compute_dtype);
    const Layout stored = unit.layout(&PlannedParameter::stored_dtype);
    const bool stays = !sharding_.reshards || is_root;
    const int gathers = stays ? 1 : 2;
    const Cost cost = cost_of_gather(gathered, 1, job_, /*may_use_ring=*/true);
    plan_.stored += kCopies * first_ranks_bytes(stored);
    plan_.gathered += stays ? gathered.whole_bytes() : 0;
    largest_block_ = std::max(largest_block_, stays ? 0 : gathered.whole_bytes());
    gather_buffers_ = std::max(gather_buffers_, cost.buffers);
    plan_.gather_bytes += gathers * cost.sent;
    within_hosts_ += count_turns() * gathers * cost.within_hosts;
    between_hosts_ += count_turns() * gathers * cost.between_hosts;
    ring_ += count_turns() * gathers *
             ring_bytes_between_hosts(static_cast<double>(gathered.whole_bytes()), sharding_.shards, 1, job_);
  }

  const PlannedJob& job_;
  Sharding sharding_;
  std::vector<Turn> turns_;
  Plan plan_;
  std::int64_t largest_block_ = 0;
  std::int64_t gather_buffers_ = 0;
  double within_hosts_ = 0;
  double between_hosts_ = 0;
  double ring_ = 0;
};

// A host is the first level. With accumulation, its whole part of the step is one branch.
ReductionTree tree_that_fits(const PlannedJob& job, bool defers) {
  const std::int64_t turns = (job.micro_batches + job.ranks - 1) / job.ranks;
  if (job.ranks == job.ranks_per_host) return {};
  if (!defers || turns == 1) return job.ranks_per_host == 1 ? ReductionTree() : ReductionTree({job.ranks_per_host});
  return job.ranks_per_host == 1 ? ReductionTree({turns}) : ReductionTree({job.ranks_per_host, turns});
}

// The first rank's part of the parameters, over an even share.
double imbalance_of(const PlannedModel& units, int shards) {
  double first = 0;
  double all = 0;
  for (const auto& parameters : units) {
    const Layout layout = PlannedUnit(parameters, shards, false).layout(&PlannedParameter::stored_dtype);
    first += static_cast<double>(first_ranks_bytes(layout));
    all += static_cast<double>(layout.whole_bytes());
  }
  return all == 0 ? 1 : first * shards / all;
}

}  // namespace

std::vector<Plan> plan(const PlannedModel& units, const PlannedJob& job) {
  require_plannable(job);
  std::vector<Sharding> shardings{{.name = "replicate", .shards = job.ranks, .is_replicated = true},
                                  {.name = "zero2", .shards = job.ranks, .reshards = false},
                                  {.name = "full", .shards = job.ranks}};
  if (job.shards < job.ranks) shardings.push_back({"hsdp", job.shards});
  return c10::fmap(shardings, [&](const Sharding& sharding) { return Planner(job, sharding).plan(units); });
}

Recommendation recommend(const PlannedModel& units, const PlannedJob& job, std::int64_t device_bytes) {
  require_plannable(job);
  const auto cost = [](const Recommendation& each) {
    return std::tuple(!each.fits, each.fits ? each.plan.between_hosts : 0, each.plan.total());
  };
  std::vector<Recommendation> choices;
  for (int shards = job.ranks_per_host; shards <= job.ranks; shards += job.ranks_per_host) {
    if (job.ranks % shards != 0) continue;
    for (const bool defers : {false, true}) {
      PlannedJob other = job;
      other.shards = shards;
      other.tree = job.is_reproducible ? job.tree : tree_that_fits(job, defers);
      if (defers && other.tree == choices.back().job.tree) continue;
      const Plan result = Planner(other, {shards < job.ranks ? "hsdp" : "full", shards}).plan(units);
      choices.push_back({other, result, result.total() <= device_bytes / 4 * 3});
    }
  }
  return *std::ranges::min_element(choices, [&](auto& a, auto& b) { return cost(a) < cost(b); });
}

std::vector<std::string> warnings_about(const PlannedModel& units, const PlannedJob& job) {
  constexpr double kMostImbalance = 1.2;
  require_plannable(job);
  std::vector<std::string> warnings;
  for (const int shards : job.shards < job.ranks ? std::vector{job.ranks, job.shards} : std::vector{job.ranks}) {
    if (const double imbalance = imbalance_of(units, shards); imbalance > kMostImbalance) {
      warnings.push_back(c10::str("Cut into ", shards, " shards, the first holds ", std::round(10 * imbalance) / 10,
                                  " times an even share, since the parameters' dimensions are too short for that. ",
                                  "Use HSDP with fewer shards."));
    }
  }
  if (job.shards % job.ranks_per_host != 0 && job.ranks_per_host % job.shards != 0) {
    warnings.push_back(c10::str("Replicas of ", job.shards, " shards straddle hosts of ", job.ranks_per_host,
                                " ranks. Use a divisor or a multiple of the host's size."));
  }
  const bool has_hosts = 1 < job.ranks_per_host && job.ranks_per_host < job.ranks;
  if (has_hosts && job.tree.is_left_fold()) {
    warnings.push_back(c10::str("With no reduction tree, no host may add up its own ", job.ranks_per_host,
                                " gradients before they cross. Declare one."));
  } else if (has_hosts && job.tree.period() % job.ranks_per_host != 0) {
    warnings.push_back(c10::str("The branches of the tree ", job.tree.text(), " do not fill hosts of ",
                                job.ranks_per_host, " ranks, so each host sends several sums."));
  }
  return warnings;
}

}  // namespace isoshard
