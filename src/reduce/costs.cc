#include "reduce/costs.h"

#include <ATen/core/functional.h>

#include <map>

#include "comm/network.h"
#include "device/bytes.h"
#include "reduce/route.h"
#include "reduce/staged.h"

namespace isoshard {
namespace {

at::ScalarType planned_term_dtype(const PlannedParameter& p) {
  return p.is_table ? widened(p.compute_dtype) : p.compute_dtype;
}

// With no padding.
std::int64_t count_bytes(const PlannedUnit& unit, const PlannedUnit::DtypeOf& dtype_of) {
  const Layout layout = unit.layout(dtype_of);
  std::int64_t bytes = 0;
  for (std::size_t index = 0; index < layout.parameters(); ++index) bytes += layout.in_whole(index).size;
  return bytes;
}

double whole_bytes_in(const PlannedUnit& unit, const PlannedUnit::DtypeOf& dtype_of) {
  return static_cast<double>(count_bytes(unit, dtype_of));
}

// All ranks together have `bytes`, of which each gives an equal part to every rank of its group.
void add_all_to_all(Cost& cost, double bytes, int count, int stride, const PlannedJob& job) {
  const int on_one_host = count_on_one_host(count, stride, job.ranks_per_host);
  cost.within_hosts += bytes * (on_one_host - 1) / count;
  cost.between_hosts += bytes * (count - on_one_host) / count;
  cost.hops += count > 1 ? 1 : 0;
}

void add_own_part(Cost& cost, const Splits& splits) {
  cost.sent += splits.sent_starts.back() - splits.sent.front();
  cost.buffers += splits.sent_starts.back() + splits.received_starts.back();
}

// One unit's exchanges in one job. They differ only by their places in the tree.
class Reductions {
 public:
  Reductions(const PlannedUnit& unit, const PlannedJob& job, const Turn& turn)
      : unit_(unit),
        job_(job),
        replicas_(job.ranks / unit.shards),
        term_dtype_(turn.team == 1 && turn.branch > 1 ? planned_sum_dtype : planned_term_dtype),
        term_bytes_(whole_bytes_in(unit, term_dtype_)),
        sum_bytes_(whole_bytes_in(unit, planned_sum_dtype)),
        route_(
            turn.team > 1
                ? Route{Route::Kind::Staged, turn.team}
                : route_for({job.ranks, job.ranks_per_host, unit.shards,
                             !job.tree.is_left_fold() || job.is_reproducible, false,
                             count_bytes(unit, &PlannedParameter::compute_dtype), count_bytes(unit, planned_sum_dtype),
                             unit.is_replicated && is_cut_unevenly(unit.layout(&PlannedParameter::compute_dtype))})) {}

  // Rank 0's part takes the real tables, and so is counted only on request.
  Cost of_exchange(const TreePlace& place, bool counts_own_part) const {
    Cost cost;
    add_all_to_all(cost, term_bytes_ * job_.ranks, route_.cell, 1, job_);
    if (route_.kind == Route::Kind::Staged && counts_own_part) add_own_stages(cost, place);
    if (route_.kind != Route::Kind::Staged) add_own_direct_exchange(cost);
    if (!place.ends_branch) return cost;
    if (route_.kind == Route::Kind::Relayed) {
      add_relay(cost);
      return cost;
    }
    if (route_.cell < job_.ranks) add_crossing(cost, place);
    if (count_copies() > 1) add_spread(cost);
    return cost;
  }

 private:
  // The ranks that need each element of the result.
  int count_copies() const { return unit_.is_replicated ? job_.ranks : replicas_; }

  void add_own_direct_exchange(Cost& cost) const {
    const Layout layout = unit_.layout(term_dtype_);
    for (int owner = 1; owner < layout.ranks(); ++owner) cost.sent += layout.parcel_bytes(owner);
    cost.buffers += cost.sent + layout.parcel_bytes(0) * (layout.ranks() - 1);
  }

  void add_own_stages(Cost& cost, const TreePlace& place) const {
    auto shapes = c10::fmap(unit_.parameters, [](const PlannedParameter& p) { return extent_of(p.shape, at::kByte); });
    ByRank<ReadyGradients> ready;
    ready.add(0, job_.ranks, {.dtypes = c10::fmap(unit_.parameters, term_dtype_), .place = place});
    const StagedPlan plan(Cut(std::move(shapes), job_.ranks / count_copies(), count_copies()), ready, job_.tree,
                          c10::fmap(unit_.parameters, planned_sum_dtype), 0, route_.cell);
    add_own_part(cost, plan.within_cell());
    if (plan.between_cells() == nullptr) return;
    add_own_part(cost, *plan.between_cells());
    if (!job_.tree.is_left_fold()) cost.buffers += plan.between_cells()->sent_starts.back();  // Before they are packed.
  }

  void add_crossing(Cost& cost, const TreePlace& place) const {
    const int cells = job_.ranks / route_.cell;
    double bytes = 0;
    for (int cell = 0; cell < cells; ++cell) {
      for (const Branch& branch : branches_of_cell(job_.tree, place, cell, route_.cell)) {
        bytes += branch.is_folded ? sum_bytes_ : term_bytes_;
      }
    }
    add_all_to_all(cost, bytes, cells, route_.cell, job_);
  }

  void add_spread(Cost& cost) const {
    Layout layout = unit_.layout(&PlannedParameter::stored_dtype);
    if (route_.kind == Route::Kind::Staged) {
      std::vector<Extent> shards;
      for (std::size_t index = 0; index < layout.parameters(); ++index) {
        const auto width = static_cast<std::int64_t>(c10::elementSize(unit_.parameters[index].stored_dtype));
        shards.push_back(
            {(unit_.is_replicated ? layout.in_whole(index) : layout.piece_in_whole(index, 0)).size / width, width});
      }
      layout = Layout(std::move(shards), count_copies());
    }
    const Cost gather = cost_of_gather(layout, job_.ranks / layout.ranks(), job_, /*may_use_ring=*/false);
    cost.within_hosts += gather.within_hosts;
    cost.between_hosts += gather.between_hosts;
    cost.sent_to_spread += gather.sent;
    cost.buffers += gather.buffers;
    cost.hops += gather.hops;
  }

  // The sum goes through the replicas, and the last sends the result to the others.
  void add_relay(Cost& cost) const {
    const int on_one_host = count_on_one_host(replicas_, unit_.shards, job_.ranks_per_host);
    const int hosts = replicas_ / on_one_host;
    const double result_bytes = whole_bytes_in(unit_, &PlannedParameter::stored_dtype);
    cost.between_hosts += sum_bytes_ * (hosts - 1) + result_bytes * (replicas_ - on_one_host);
    cost.within_hosts += sum_bytes_ * (replicas_ - hosts) + result_bytes * (on_one_host - 1);
    const std::int64_t own = unit_.layout(planned_sum_dtype).parcel_bytes(0);
    cost.sent += own;
    cost.buffers += own * (replicas_ + 1);
    cost.hops += replicas_;
  }

  const PlannedUnit& unit_;
  const PlannedJob& job_;
  int replicas_;
  PlannedUnit::DtypeOf term_dtype_;
  double term_bytes_;
  double sum_bytes_;
  Route route_;
};

// The sums that wait once a step has come to k: an open branch for each level from `first_level` up to `end_level`.
int count_open(const ReductionTree& tree, int first_level, int end_level, std::int64_t k) {
  int count = 0;
  for (int level = first_level; level < end_level; ++level)
    count += k % tree.span(level + 1) >= tree.span(level) ? 1 : 0;
  return count;
}

// The most at any turn. A dealt branch is added up by its rank or its host, and the rest by each piece's owner.
std::int64_t hidden_sums_of(const PlannedUnit& unit, const PlannedJob& job, const std::vector<Turn>& turns) {
  if (job.tree.is_left_fold() && !job.is_reproducible) return 0;
  const Layout sums = unit.layout(planned_sum_dtype);
  const bool is_rounded = sums.whole_bytes() != unit.layout(&PlannedParameter::stored_dtype).whole_bytes();
  const std::int64_t piece = sums.parcel_bytes(0) / (job.ranks / unit.shards);
  const int dealt_level = job.tree.level_of(turns.front().branch);
  std::int64_t most = 0;
  std::int64_t of_owner = 0;
  for (const Turn& turn : turns) {
    const std::int64_t end = turn.first_of_all(0) + turn.branch * (job.ranks / turn.team);
    const bool is_closed = turn.ends_step && job.is_reproducible;
    const int count =
        is_closed ? 1 : count_open(job.tree, 0, job.tree.levels(), end) + (end >= job.tree.period() ? 1 : 0);
    // `.grad` shows a single sum as it is.
    if (turn.ends_branch) of_owner = count > 1 || is_rounded ? piece * count : 0;
    const int open = turn.ends_branch ? 0 : count_open(job.tree, 0, dealt_level, turn.micro_batch + turn.team);
    most = std::max(most, of_owner + sums.whole_bytes() / turn.team * open);
  }
  return most;
}

}  // namespace

PlannedUnit::PlannedUnit(std::vector<PlannedParameter> uncut, int shards, bool is_replicated)
    : parameters(std::move(uncut)), shards(shards), is_replicated(is_replicated) {
  for (PlannedParameter& parameter : parameters) {
    if (is_replicated) continue;
    // Every owner keeps a scalar.
    if (parameter.shape.empty()) parameter.shape = {shards};
    if (parameter.is_cut_evenly)
      std::swap(parameter.shape[0], parameter.shape[even_cut_dimension(parameter.shape, shards)]);
  }
}

Layout PlannedUnit::layout(const DtypeOf& dtype_of) const {
  return {c10::fmap(parameters, [&](const PlannedParameter& p) { return extent_of(p.shape, dtype_of(p)); }), shards};
}

at::ScalarType planned_sum_dtype(const PlannedParameter& parameter) {
  return widened(c10::promoteTypes(parameter.stored_dtype, parameter.compute_dtype));
}

Cost cost_of_gather(const Layout& layout, int stride, const PlannedJob& job, bool may_use_ring) {
  const int count = layout.ranks();
  const int on_one_host = count_on_one_host(count, stride, job.ranks_per_host);
  const int hosts = count / on_one_host;
  const std::int64_t padded = layout.parcel_bytes(0) * count;
  const int groups = job.ranks / count;
  const bool has_two_levels = on_one_host > 1 && hosts > 1;
  if (job.is_on_gpus && count > 1 && count < kFewestGpusInTwoLevels && (may_use_ring || !has_two_levels)) {
    const double crossing = ring_bytes_between_hosts(static_cast<double>(padded), count, stride, job);
    return {.within_hosts = static_cast<double>(padded) * (count - 1) * groups - crossing,
            .between_hosts = crossing,
            .sent = layout.gather_bytes(0),
            .buffers = padded,
            .hops = 1};
  }
  const auto bytes = static_cast<double>(has_two_levels ? padded : layout.whole_bytes()) * groups;
  return {.within_hosts = bytes * hosts * (on_one_host - 1),
          .between_hosts = bytes * (hosts - 1),
          .sent = layout.gather_bytes(0),
          .buffers = count == 1 ? 0 : padded + (has_two_levels ? padded / on_one_host : 0),
          .hops = (on_one_host > 1 ? 1 : 0) + (hosts > 1 ? 1 : 0)};
}

double ring_bytes_between_hosts(double bytes, int count, int stride, const PlannedJob& job) {
  const int hosts = count / count_on_one_host(count, stride, job.ranks_per_host);
  const int rings = job.ranks / count;
  return hosts == 1 ? 0 : bytes * (count - 1) / count * hosts * rings;
}

Cost cost_of_reductions(const PlannedUnit& unit, const PlannedJob& job, const std::vector<Turn>& turns) {
  const Reductions reductions(unit, job, turns.front());
  const auto place_of = [&](const Turn& turn) {
    return TreePlace{turn.first_of_all(0) % job.tree.period_for(turn.branch * (job.ranks / turn.team)), turn.branch,
                     turn.team, turn.ends_branch};
  };
  std::map<std::pair<std::int64_t, bool>, Cost> by_place;
  Cost step = reductions.of_exchange(place_of(turns.back()), /*counts_own_part=*/true);
  step.within_hosts = step.between_hosts = 0;
  for (const Turn& turn : turns) {
    if (turn.team == 1 && !turn.ends_branch) continue;
    const auto [entry, is_new] = by_place.try_emplace({place_of(turn).first, turn.ends_branch});
    if (is_new) entry->second = reductions.of_exchange(place_of(turn), /*counts_own_part=*/false);
    step.within_hosts += entry->second.within_hosts;
    step.between_hosts += entry->second.between_hosts;
  }
  step.buffers += unit.layout(planned_term_dtype).whole_bytes();
  step.hidden_sums = hidden_sums_of(unit, job, turns);
  return step;
}

}  // namespace isoshard
