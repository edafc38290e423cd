#include "reduce/exchange_plan.h"

#include <c10/util/accumulate.h>

#include <algorithm>

namespace isoshard {
namespace {

void promote(at::ScalarType& widest, at::ScalarType dtype) {
  widest = widest == kUnused ? dtype : c10::promoteTypes(widest, dtype);
}

Arrangement arrangement_of(const ParameterGroup& group, const Network& network) {
  Arrangement of{group.ranks(), network.ranks_per_host(), group.owners(), group.step().follows_tree()};
  std::vector<at::ScalarType> dtypes;
  for (const auto& parameter : group.parameters()) {
    dtypes.push_back(parameter->stored().requires_grad ? parameter->compute_dtype() : kUnused);
    if (!parameter->stored().requires_grad) continue;
    const at::ScalarType term = parameter->compute_dtype();
    const std::int64_t elements = c10::multiply_integers(parameter->cut_shape());
    of.term_bytes += elements * static_cast<std::int64_t>(c10::elementSize(term));
    of.sum_bytes += elements * static_cast<std::int64_t>(c10::elementSize(parameter->sum_dtype(term)));
  }
  of.needs_flat_cut = group.is_replicated() && is_cut_unevenly(group.layouts().among_owners(dtypes));
  return of;
}

Route route_of(const ParameterGroup& group, const ByRank<ReadyGradients>& ready, bool has_replica_sums,
               const Network& network) {
  if (const int team = ready.front().place.team; team > 1) return {Route::Kind::Staged, team};
  if (has_replica_sums && stages_replica_sums(group)) return {Route::Kind::Staged, group.owners()};
  if (network.sums_natively() || has_replica_sums) {
    return {group.replicas() > 1 ? Route::Kind::Relayed : Route::Kind::Direct, group.owners()};
  }
  Arrangement of = arrangement_of(group, network);
  of.hosts_share_memory =
      network.hosts_share_memory() && ready.all([](const ReadyGradients& each) { return each.packed.empty(); });
  return route_for(of);
}

}  // namespace

bool can_send_touched_rows(const ParameterGroup& group, const Network& network) {
  return route_for(arrangement_of(group, network)).kind != Route::Kind::Staged;
}

bool stages_replica_sums(const ParameterGroup& group) {
  return group.behaviour().sync_replicas && group.replicas() > kMostRelayedReplicas;
}

void connect_route(const ParameterGroup& group, Network& network) {
  if (network.device().is_cpu() || network.sums_natively() || !group.is_trained()) return;
  const int cell = route_for(arrangement_of(group, network)).cell;
  network.shards(cell).connect_pairs(network.device());
  network.replicas(cell).connect_pairs(network.device());
}

ExchangePlan::ExchangePlan(const ParameterGroup& group, ByRank<ReadyGradients> by_rank, const Network& network)
    : ready(std::move(by_rank)),
      has_replica_sums(!ready.all([](const ReadyGradients& each) { return !each.has_replica_sums; })),
      follows_tree(group.step().follows_tree() && !has_replica_sums),
      tree(follows_tree ? group.step().tree() : ReductionTree()),
      route(route_of(group, ready, has_replica_sums, network)),
      grad_dtypes(group.parameters().size(), kUnused),
      sum_dtypes(grad_dtypes) {
  for (const auto& [first, end, theirs] : ready.runs()) {
    creates_graph = creates_graph || theirs.creates_graph;
    for (const auto* dtypes : {&theirs.dtypes, &theirs.earlier_dtypes}) {
      for (std::size_t index = 0; index < dtypes->size(); ++index) {
        if ((*dtypes)[index] == kUnused) continue;
        promote(grad_dtypes[index], group.parameters()[index]->grad_dtype((*dtypes)[index]));
        promote(sum_dtypes[index], group.parameters()[index]->sum_dtype((*dtypes)[index]));
      }
    }
  }
  if (route.kind == Route::Kind::Staged) {
    staged = std::make_shared<StagedPlan>(group.layouts().cut(), ready, tree, sum_dtypes, group.rank(), route.cell);
  } else {
    direct = std::make_shared<DirectPlan>(group, ready);
  }
}

int ExchangePlan::count_senders(std::size_t parameter) const {
  int senders = 0;
  for (const auto& [first, end, theirs] : ready.runs())
    senders += theirs.dtypes[parameter] == kUnused ? 0 : end - first;
  return senders;
}

std::vector<Terms> ExchangePlan::placed(Pieces terms, int first_rank, std::int64_t first) const {
  const std::int64_t span = place().team > 1 ? 1 : place().branch;
  const int level = tree.level_of(span);
  std::vector<Terms> sums(terms.size());
  for (std::size_t index = 0; index < terms.size(); ++index) {
    auto senders = ready.runs().begin();
    int rank = first_rank;
    for (TermRun& run : terms[index]) {
      while (senders->end <= rank || senders->value.dtypes[index] == kUnused) ++senders;
      rank = std::max(rank, senders->first);
      const std::int64_t k = first + (rank - first_rank) * span;
      rank += run.count();
      sums[index].push_back({std::move(run), k, level, /*is_divided=*/level > 0});
    }
  }
  return sums;
}

}  // namespace isoshard
